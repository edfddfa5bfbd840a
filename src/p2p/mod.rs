//! Moves device messages between the ranks of a node, once MPI has matched the two ends.
//!
//! The caller's requests are opaque here. No lock is held while one is completed, since that may start further messages.

pub mod descriptor;
mod direct;
mod fifo;
mod receives;
mod sends;
mod unmatched;

pub use descriptor::DescriptorId;
pub use receives::Receives;
pub use sends::Sends;
pub use unmatched::RequestToSend;

/// What one look at a message has come to.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Waiting,
    Moved,
    /// With whether it succeeded.
    Ended(bool),
    /// It goes on through host memory.
    Staged,
    /// A send has nothing to do until its receiver has news.
    Asleep,
}

fn report_failure(error: &crate::device::Error) {
    crate::warn!(
        "a device message failed: {error}. Check that its buffer is still allocated and as long as the message."
    );
}
