//! Orders the work of a device's streams by the memory that it uses, follows failures through that memory, and releases
//! the work's resources once it has ended. Only this module takes the schedule lock.
//!
//! - O1: the lock is held from decoding a call's operands until its commands are queued. Storage that is freed and
//!   reused meanwhile can be used again only by a later submission, which is ordered after this one.
//! - O2: a block, a queue or host memory is released only once its work is known to have ended.
//! - O3: nothing waits under the lock. A call that must wait between two of its commands takes a lease.
//!
//! | File | Job |
//! |---|---|
//! | `uses.rs`, `hazards.rs` | the memory that a command uses; the last uses of each byte of a block |
//! | `blocks.rs` | driver buffers, their sub-buffers, and who holds parts of them |
//! | `track.rs`, `state.rs` | the state of one queue, and of all |
//! | `order.rs` | makes a submission wait for its conflicts |
//! | `progress.rs` | finds the submissions that have ended, and releases their resources |
//! | `damage.rs`, `settle.rs` | which memory failed work has left wrong, and which streams must report it |
//! | `copy_queues.rs`, `transfers.rs` | the queues of moves; following a transfer until its outcome is known |
//! | `in_turn.rs` | runs the commands of a call that takes several |
//! | `quarantine.rs` | keeps freed space that is still busy from other streams |
//! | `operation.rs`, `tracing.rs`, `timing.rs`, `clocks.rs` | describe a submission, time it, trace it once it has ended, and read the device's clock |
//! | `scheduler.rs`, `session.rs` | the waits outside the lock; the calls under it |

mod address_leases;
mod blocks;
mod clocks;
mod copy_queues;
mod damage;
mod hazards;
mod in_turn;
mod operation;
mod order;
mod progress;
mod quarantine;
mod scheduler;
mod session;
mod settle;
mod state;
mod timing;
mod tracing;
mod track;
mod transfers;
mod uses;

pub(crate) use copy_queues::CopyQueues;
pub(crate) use damage::{Fault, Stride, Verdict};
pub(crate) use in_turn::{Rest, broke_off, run_in_turn};
pub(crate) use operation::{Launch, Operation};
pub(crate) use scheduler::{Scheduler, Timeline};
pub(crate) use session::{Hold, Session};
pub(crate) use track::{Completion, Marker, Receipt, TimelineKind};
pub(crate) use uses::{Index, Reach, TimelineId, Use};
