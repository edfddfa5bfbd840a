//! What to do when the runtime fails to say where an address lies. Open MPI has no way to hear of that, and the CPU
//! would crash on a device address, with no word of the cause.

use super::Error;
use crate::warn;

/// Asks the kernel, which reads the word around the address and reports a fault instead of raising one.
pub fn cpu_can_read(address: usize) -> bool {
    let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: a futex wait only reads, and this one returns at once.
    let status = unsafe {
        libc::syscall(libc::SYS_futex, address & !3, libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, 1, &no_wait)
    };
    status == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// Returns only if the address can pass for host memory.
#[cold]
pub fn require_host_memory(address: usize, error: &Error) {
    if !cpu_can_read(address) {
        warn!(
            "ending the job, since the GPU runtime cannot tell where {address:#x} lies: {error}. \
             Look for a fault in an earlier kernel, and check the GPU's health."
        );
        std::process::abort();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_bad_address_is_told_from_a_good_one() {
        for word in [0_u32, 1] {
            assert!(super::cpu_can_read(&raw const word as usize + 1));
        }
        assert!(!super::cpu_can_read(64));
    }
}
