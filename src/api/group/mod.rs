//! Collectives over the streams of several devices.
//!
//! | File | Job |
//! |---|---|
//! | `driver.rs`, `member.rs` | the calls for the whole group, and for one member |
//! | `rendezvous.rs` | gathers the members' calls, so that one thread can queue them all |
//! | `call.rs`; `reduce.rs`, `combine.cl` | a call's parameters; the kernels that combine elements |
//! | `team.rs` | hands a call to the ring, or to the bridge if the group spans processes |
//! | `ring.rs`; `processes/` | checks a call, and queues its chunks; the same across processes |
//! | `rank.rs` | one member's streams, and its part in each step |

mod call;
mod driver;
mod member;
mod processes;
mod rank;
mod reduce;
mod rendezvous;
mod ring;
mod team;

pub use driver::Group;
pub use member::Member;
pub use processes::Transport;
pub use reduce::{Reduce, Reducible};
