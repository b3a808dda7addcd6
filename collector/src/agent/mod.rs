//! Profiles a host for as long as it runs.

mod outlet;
