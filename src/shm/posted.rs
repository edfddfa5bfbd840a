//! The words and values that shared memory is made of.

use bytemuck::Pod;
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, Ordering, Ordering::Relaxed};

/// A word on a cache line of its own.
#[repr(C, align(128))]
pub struct Line(pub AtomicU64);

/// A value that one process writes before it changes a state word, and another reads after it has seen the change.
/// Out of turn, a reader gets a mix of old and new words.
#[repr(C, align(8))]
pub struct Posted<Value>(UnsafeCell<Value>);

// SAFETY: every access is atomic.
unsafe impl<Value: Pod> Sync for Posted<Value> {}

impl<Value: Pod> Posted<Value> {
    fn words(&self) -> &[AtomicU64] {
        const { assert!(size_of::<Value>().is_multiple_of(8) && align_of::<Value>() == 8) };
        // SAFETY: the cell is that many aligned words, without padding.
        unsafe { std::slice::from_raw_parts(self.0.get().cast(), size_of::<Value>() / 8) }
    }

    #[inline]
    pub fn set(&self, value: Value) {
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&value));
        self.words().iter().zip(words).for_each(|(shared, word)| shared.store(*word, Relaxed));
    }

    /// For a value that seldom changes, which then stays in its reader's cache.
    #[inline]
    pub fn update(&self, value: Value) {
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&value));
        let changed = self.words().iter().zip(words).filter(|(shared, word)| shared.load(Relaxed) != **word);
        changed.for_each(|(shared, word)| shared.store(*word, Relaxed));
    }

    #[inline]
    pub fn get(&self) -> Value {
        let mut value = Value::zeroed();
        let words: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut value));
        self.words().iter().zip(words).for_each(|(shared, word)| *word = shared.load(Relaxed));
        value
    }
}

/// An atomic word. The protocols are generic over it, so that tests/models.rs can run them under a model checker.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    /// Acquires and releases.
    fn replace_if(&self, current: u64, new: u64) -> bool;
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn replace_if(&self, current: u64, new: u64) -> bool {
        self.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    #[inline]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
        // That fence orders only for other CPUs, and a GPU is in the outer shareable domain.
        #[cfg(target_arch = "aarch64")]
        if order == Ordering::SeqCst {
            // SAFETY: a barrier has no preconditions.
            unsafe { std::arch::asm!("dmb osh", options(nostack, preserves_flags)) };
        }
    }
}

/// For a word that is about to be read and then written. Asking for both at once saves a trip to the other rank's cache.
#[inline]
pub fn prefetch_to_write<Shared>(shared: &Shared) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which older processors take as no operation.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) shared, options(nostack, preserves_flags, readonly))
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) shared, options(nostack, preserves_flags, readonly))
    };
}
