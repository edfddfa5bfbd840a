//! Lets a peer read this rank's twins straight from its address space, which saves their copy into the segment.

use crate::device::{Error, Result};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

/// All zero until its owner has a twin.
#[derive(Default)]
#[repr(C)]
pub struct Door {
    /// A process id means the same only within one namespace.
    namespace: AtomicU64,
    process: AtomicI32,
    /// An address to try, since a driver's pinned memory may be closed to other processes even where the heap is not.
    sample: AtomicUsize,
    /// The GPU whose memory that is. A trial holds only for one edition, and another GPU begins a new one.
    gpu: AtomicUsize,
    edition: AtomicU64,
}

fn own_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/pid").ok().map(|namespace| namespace.ino())
}

impl Door {
    /// For the owner, with a twin that it is about to use. Returns the edition.
    pub fn open(&self, gpu: usize, twin: usize) -> u64 {
        if self.gpu.load(Relaxed) != gpu {
            self.gpu.store(gpu, Relaxed);
            self.namespace.store(own_namespace().unwrap_or(0), Relaxed);
            self.process.store(std::process::id() as i32, Relaxed);
            self.sample.store(twin, Relaxed);
            self.edition.fetch_add(1, Release);
        }
        self.edition()
    }

    /// Zero while the door is shut.
    pub fn edition(&self) -> u64 {
        self.edition.load(Acquire)
    }

    /// Of an open door. It takes system calls, so callers remember the answer.
    pub fn admits(&self) -> bool {
        own_namespace() == Some(self.namespace.load(Relaxed)) && self.read(self.sample.load(Relaxed), &mut [0]).is_ok()
    }

    pub fn read(&self, from: usize, data: &mut [u8]) -> Result<()> {
        let [to, from] = [data.as_mut_ptr() as usize, from]
            .map(|address| libc::iovec { iov_base: address as *mut _, iov_len: data.len() });
        // SAFETY: it writes only to `data`, and the kernel checks the other end.
        match unsafe { libc::process_vm_readv(self.process.load(Relaxed), &to, 1, &from, 1, 0) } {
            read if read == data.len() as isize => Ok(()),
            _ => Err(Error::Unavailable(
                "the sender's memory cannot be read (accelerator_ferry_staging_pull=0 avoids that)".into(),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_id_of_another_namespace_is_not_trusted() {
        let (twin, door) = ([7u8], Door::default());
        door.open(1, twin.as_ptr() as usize);
        assert!(door.admits());
        door.namespace.fetch_add(1, Relaxed);
        assert!(!door.admits());
    }

    #[test]
    fn another_gpu_needs_another_trial() {
        let (twin, door) = ([7u8], Door::default());
        let first = door.open(1, twin.as_ptr() as usize);
        assert!(door.open(1, 8) == first && door.admits());
        assert!(door.open(2, 8) != first && !door.admits());
    }
}
