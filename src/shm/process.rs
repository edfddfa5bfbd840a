//! The segment in which a process shows itself to the others on its node. Its tail is the memory of staged chunks.

use super::frees::Frees;
use super::{Attached, Flags, Line, Posted, Shared};
use crate::device::{Error, Result};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

/// The most GPU contexts that a process can use at a time.
pub const MOST_ENGINES: usize = 256;
const TAIL_BYTES: usize = 512 << 20;

#[repr(C)]
pub struct Process {
    /// First, so that each starts a page.
    pub flags: [Flags; MOST_ENGINES],
    /// A process id means the same only within one namespace.
    namespace: Posted<u64>,
    id: Posted<u64>,
    /// The top of the stack of sends whose receivers have news.
    pub inbox: Line,
    /// When the process last used its GPU, as far as ferry can tell.
    pub gpu_used_at: Line,
    /// Not zero once the process has ended its use of MPI.
    pub has_left: Line,
    /// Not zero once it has proved impossible to map the process's VMM chunks.
    pub vmm_is_refused: Line,
    pub frees: Frees,
    /// For each engine, the `SharedAddress` of the memory with which peers try the way to its GPU.
    pub patterns: [Posted<[u64; 15]>; MOST_ENGINES],
}

// SAFETY: it is made of atomic words.
unsafe impl Shared for Process {}

static OWN: OnceLock<io::Result<Attached<Process>>> = OnceLock::new();

fn own_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

impl Process {
    /// Made at the first call, and kept until the process exits.
    #[inline]
    pub fn own() -> std::result::Result<&'static Attached<Process>, &'static io::Error> {
        let introduce = |own: &Attached<Process>| {
            own.namespace.set(own_namespace());
            own.id.set(std::process::id().into());
        };
        OWN.get_or_init(|| Attached::create(TAIL_BYTES).inspect(introduce)).as_ref()
    }

    pub fn has_left(&self) -> bool {
        self.has_left.0.load(std::sync::atomic::Ordering::Acquire) != 0
    }

    /// Whether `read` works for an address. A driver's pinned memory may be closed to others even where the heap is not.
    pub fn can_read(&self, address: usize) -> bool {
        own_namespace() != 0 && own_namespace() == self.namespace.get() && self.read(address, &mut [0]).is_ok()
    }

    /// Reads the process's private memory, by cross-memory attach.
    pub fn read(&self, from: usize, data: &mut [u8]) -> Result<()> {
        let [to, from] = [data.as_mut_ptr() as usize, from]
            .map(|address| libc::iovec { iov_base: address as *mut _, iov_len: data.len() });
        // SAFETY: it writes only to `data`, and the kernel checks the other end.
        let read = unsafe { libc::process_vm_readv(self.id.get() as i32, &to, 1, &from, 1, 0) };
        (read == data.len() as isize).then_some(()).ok_or_else(|| {
            Error::Unavailable(
                "the sender's memory cannot be read (accelerator_ferry_staging_pull=0 avoids that)".into(),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_id_of_another_namespace_is_not_trusted() {
        let (byte, other) = (7u8, Attached::<Process>::create(0).unwrap());
        other.id.set(std::process::id().into());
        other.namespace.set(own_namespace());
        assert!(other.can_read(&raw const byte as usize) && !other.can_read(8));
        other.namespace.set(own_namespace() + 1);
        assert!(!other.can_read(&raw const byte as usize));
    }
}
