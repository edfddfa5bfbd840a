//! The C library's heap and the main thread's stack. HIP and CUDA never put device or managed memory there, so most short
//! host buffers need no question to the runtime, which takes as long as their message.

use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Linux keeps other mappings at least this far below the main thread's stack.
const GUARD_GAP: usize = 1 << 20;

/// Both ranges are empty until `find_bounds`. A lazy value would make every caller save its registers.
static HEAP_START: AtomicUsize = AtomicUsize::new(usize::MAX);
static STACK_TOP: AtomicUsize = AtomicUsize::new(0);

#[cold]
pub fn find_bounds() {
    static FOUND: Once = Once::new();
    FOUND.call_once(|| {
        let (end, maps) = (heap_end(), std::fs::read("/proc/self/maps").unwrap_or_default());
        // Under Valgrind the kernel's heap is not the program's.
        let heap = find_heap(&String::from_utf8_lossy(&maps)).filter(|heap| (heap.start..=heap.end).contains(&end));
        heap.inspect(|heap| HEAP_START.store(heap.start, Relaxed));
        // SAFETY: it only reads the auxiliary vector. The kernel has put these bytes at the top of the stack.
        STACK_TOP.store(unsafe { libc::getauxval(libc::AT_RANDOM) } as usize, Relaxed);
    });
}

unsafe extern "C" {
    /// glibc's record of the heap's end. `sbrk(0)` has the same, but takes most of a microsecond once UCX has hooked it.
    safe static __curbrk: AtomicUsize;
}

#[inline]
fn heap_end() -> usize {
    __curbrk.load(Relaxed)
}

/// It has several lines once a part is pinned.
fn find_heap(maps: &str) -> Option<Range<usize>> {
    let range_of = |line: &str| {
        let [range, _, _, _, _, "[heap]"] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let (start, end) = range.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    maps.lines().filter_map(range_of).reduce(|first, next| first.start..next.end)
}

#[inline]
pub fn is_in_heap_or_stack(address: usize) -> bool {
    let (stack_top, frame) = (STACK_TOP.load(Relaxed), &raw const address as usize);
    ((frame..stack_top).contains(&address) && stack_top - frame < GUARD_GAP)
        || (HEAP_START.load(Relaxed)..heap_end()).contains(&address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_mapping_is_in_neither_whichever_thread_asks() {
        find_bounds();
        let above_thread = memmap2::MmapMut::map_anon(1 << 24).unwrap();
        let address = above_thread.as_ptr() as usize;
        assert!(
            !is_in_heap_or_stack(address) && !std::thread::spawn(move || is_in_heap_or_stack(address)).join().unwrap()
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_heap_spans_its_lines_and_no_file(start in 1..1usize << 46, pieces in 0..4usize) {
            let line = |at: usize, name: &str| format!("{at:08x}-{:08x} rw-p 00000000 00:00 0     {name}\n", at + 4096);
            let heap: String = (0..pieces).map(|piece| line(start + 4096 * piece, "[heap]")).collect();
            let maps = line(0, "/a [heap]") + &line(0, "") + &heap + &line(1 << 47, "[stack]");
            prop_assert_eq!(find_heap(&maps), (pieces > 0).then_some(start..start + 4096 * pieces));
        }
    }
}
