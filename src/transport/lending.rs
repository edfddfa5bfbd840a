//! How collectives, windows and the network pipeline reach the node, which the process's transport owns.

use super::Node;
use std::sync::OnceLock;

/// Calls its argument with the node, unless there can be none.
type Lender = fn(&mut dyn FnMut(&mut Node));

static LENDER: OnceLock<Lender> = OnceLock::new();

pub fn set_lender(lender: Lender) {
    LENDER.get_or_init(|| lender);
}

/// Lends the node's resources, and afterwards starts what `work` has queued. `None` if there are none.
/// `work` must not call into MPI.
#[inline]
pub fn with_node<Value>(work: impl FnOnce(&mut Node) -> Value) -> Option<Value> {
    let (mut work, mut value) = (Some(work), None);
    LENDER.get()?(&mut |node| value = work.take().map(|work| work(node)));
    value
}
