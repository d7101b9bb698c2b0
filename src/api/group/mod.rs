//! Collectives over the streams of several devices.
//!
//! | File | Job |
//! |---|---|
//! | `driver.rs`, `member.rs` | the calls for the whole group, and for one member |
//! | `rendezvous.rs` | gathers the members' calls, so that one thread can queue them all |
//! | `call.rs`; `reduce.rs`, `combine.cl` | a call's parameters; the kernels that combine elements |
//! | `ring.rs` | checks a call, and queues its chunks |
//! | `rank.rs` | one member's streams, and its part in each step |

mod call;
mod driver;
mod member;
mod rank;
mod reduce;
mod rendezvous;
mod ring;

pub use driver::Group;
pub use member::Member;
pub use reduce::{Reduce, Reducible};
