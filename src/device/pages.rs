//! Where a page of managed memory is now, which no runtime tells.

use std::sync::LazyLock;

fn is_resident(address: usize) -> bool {
    let mut state = 0;
    // SAFETY: the call reads no memory, and writes one byte for the one page.
    unsafe {
        let page = address - address % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        libc::mincore(page as _, 1, &mut state) == 0 && state & 1 == 1
    }
}

/// Whether the CPU has the page mapped. The driver unmaps a page that moves to a GPU.
pub fn cpu_has_page(address: usize) -> bool {
    /// Some sandboxes call every page resident.
    static CAN_TELL: LazyLock<bool> = LazyLock::new(|| {
        memmap2::MmapMut::map_anon(1).is_ok_and(|untouched| !is_resident(untouched.as_ptr() as usize))
    });
    *CAN_TELL && is_resident(address)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cpu_has_a_page_once_it_has_touched_it() {
        let mut page = memmap2::MmapMut::map_anon(1).unwrap();
        assert!(!super::is_resident(page.as_ptr() as usize + 9));
        page[0] = 1;
        assert!(super::cpu_has_page(page.as_ptr() as usize + 9));
    }
}
