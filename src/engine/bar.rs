//! Small copies by the CPU, where a large BAR maps device memory into the process.

use super::Engine;
use crate::device::Allocation;
use crate::stats;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// Only ordinary allocations are promised a CPU mapping. They are also the ones that have an IPC handle, which tells
/// them from pool and VMM memory.
pub fn is_mapped(engine: &Engine, allocation: &Allocation, address: usize, bytes: usize) -> bool {
    /// Recent answers, as twice the buffer id plus one if mapped.
    static ANSWERS: [AtomicU64; 256] = [const { AtomicU64::new(0) }; _];
    if !engine.info.large_bar || allocation.is_managed || bytes == 0 || !allocation.contains(address, bytes) {
        return false;
    }
    let slot = &ANSWERS[allocation.id as usize % ANSWERS.len()];
    let mut answer = slot.load(Ordering::Relaxed);
    if answer >> 1 != allocation.id {
        let is_ordinary = engine.call(|runtime| runtime.ipc()?.export(allocation.base)).is_ok();
        answer = allocation.id << 1 | u64::from(is_ordinary);
        slot.store(answer, Ordering::Relaxed);
    }
    answer & 1 == 1
}

/// The mapping is write-combining, which an ordinary locked instruction is not promised to drain.
fn drain_stores() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_mfence()
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier has no preconditions.
    unsafe {
        std::arch::asm!("dsb sy", options(nostack, preserves_flags))
    };
    fence(Ordering::SeqCst);
}

/// # Safety
/// `is_mapped` holds for the range.
pub unsafe fn write(engine: &Engine, to: usize, data: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(data.as_ptr(), to as *mut u8, data.len()) };
    drain_stores();
    if let Some(register) = engine.info.flush_register {
        // SAFETY: the runtime mapped this register for this use.
        unsafe { (register as *mut u32).write_volatile(1) };
        drain_stores();
    }
    // SAFETY: the last byte of the range. A read cannot pass the writes on the bus, so they have landed after it.
    unsafe { ((to + data.len() - 1) as *const u8).read_volatile() };
    stats::BAR_BYTES.add(data.len());
}

/// # Safety
/// `is_mapped` holds for the range.
pub unsafe fn read(from: usize, data: &mut [u8]) {
    drain_stores();
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(from as *const u8, data.as_mut_ptr(), data.len()) };
    stats::BAR_BYTES.add(data.len());
}
