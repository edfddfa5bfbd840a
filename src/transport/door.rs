//! Lets a peer read this rank's twins straight from its address space, which saves their copy into the segment.

use crate::device::{Error, Result};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};

/// All zero until its owner has a twin.
#[repr(C)]
pub struct Door {
    /// A process id means the same only within one namespace.
    namespace: AtomicU64,
    process: AtomicI32,
    /// An address to try, since a driver's pinned memory may be closed to other processes even where the heap is not.
    sample: AtomicUsize,
}

fn own_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/pid").ok().map(|namespace| namespace.ino())
}

impl Door {
    /// For the owner.
    pub fn open(&self, twin: usize) {
        if self.sample.load(Relaxed) == 0 {
            self.namespace.store(own_namespace().unwrap_or(0), Relaxed);
            self.process.store(std::process::id() as i32, Relaxed);
            self.sample.store(twin, Release);
        }
    }

    pub fn is_open(&self) -> bool {
        self.sample.load(Acquire) != 0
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
        let (twin, door) = ([7u8], Door { namespace: 0.into(), process: 0.into(), sample: 0.into() });
        door.open(twin.as_ptr() as usize);
        assert!(door.admits());
        door.namespace.fetch_add(1, Relaxed);
        assert!(!door.admits());
    }
}
