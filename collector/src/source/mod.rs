//! Where events come from. Each source yields them in time order.

pub mod live;
