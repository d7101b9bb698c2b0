//! Orders the work of a device's streams by the memory that it uses, and releases what that work needed once
//! it has ended. Only this module takes the schedule lock.

mod hazards;
mod scheduler;

pub(crate) use hazards::{Index, TimelineId, TimelineKind};
pub(crate) use scheduler::{Scheduler, Session, Timeline, Use};
