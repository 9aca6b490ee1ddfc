//! The I/O around [`coordination`](super::coordination): sessions between the leader and its members, the report
//! that the operator reads, and the fence that enforces the lease.

mod fence;
mod follow;
mod lead;
mod reporter;
pub mod status;
mod uplink;

pub use fence::Fence;
pub use reporter::Reporter;
pub use uplink::Uplink;
