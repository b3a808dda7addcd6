//! Gives up the privileges that sampling no longer needs.
