//! Moves device messages between the ranks of a node, once MPI has matched the two ends.
//!
//! The caller's requests are opaque here. No lock is held while one is completed, since that may start further messages.

pub mod descriptor;
mod direct;
mod fifo;
mod ordered;
mod receive;
mod receives;
mod sends;
mod unmatched;

pub use descriptor::DescriptorId;
pub use ordered::StreamOrder;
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
    /// It goes on through the FIFO.
    Staged,
    /// It goes on as steps on a stream.
    Ordered,
    /// An ordered send must offer its data another way.
    Refused,
    /// A send has nothing to do until its receiver has news.
    Asleep,
}

fn report_failure(error: &crate::device::Error) {
    crate::warn!(
        "a device message failed: {error}. Check that its buffer is still allocated and as long as the message."
    );
}

/// For one end of a message that has passed through a pipeline.
fn count_staged(pipeline: &crate::engine::Pipeline, bytes: usize, cause: crate::trace::slow::Cause) {
    let in_ring = pipeline.ring_bytes.min(bytes);
    cause.add(bytes - in_ring);
    crate::stats::STAGED_BYTES.add(bytes - in_ring);
    crate::stats::PIPELINED_BYTES.add(pipeline.queued_bytes);
    crate::stats::IPC_BYTES.add(in_ring);
    crate::stats::BOUNCED_BYTES.add(in_ring);
}
