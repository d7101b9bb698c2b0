//! Predicts when each allocation will be used next, so that the one needed last can be evicted. It knows no device.
//!
//! Time counts uses. `history.rs` predicts the wait after one use, and `order.rs` sorts the allocations by that.

mod history;
mod order;

pub(crate) use order::{Forecast, UsageId};
