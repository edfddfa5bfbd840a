//! The shared libraries that are already in this process.

use libloading::os::unix::{Library, RTLD_LAZY};
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Calls `visit` for each loaded object until it returns true.
fn visit_objects<Visit: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: Visit) {
    unsafe extern "C" fn call<Visit: FnMut(&libc::dl_phdr_info) -> bool>(
        object: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid object, and `visit` is the closure below.
        unsafe { (*visit.cast::<Visit>())(&*object).into() }
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call::<Visit>), (&raw mut visit).cast()) };
}

pub fn paths() -> Vec<PathBuf> {
    let mut paths = Vec::new();
    visit_objects(|object| {
        // SAFETY: the loader gives every object a name, empty for the program itself.
        paths.push(OsStr::from_bytes(unsafe { CStr::from_ptr(object.dlpi_name) }.to_bytes()).into());
        false
    });
    paths
}

/// A handle on the library at `path` if it is loaded, even with RTLD_LOCAL.
pub fn reopen(path: &OsStr) -> Option<Library> {
    // SAFETY: RTLD_NOLOAD loads nothing, so no initialiser runs.
    unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// The first loaded library whose file name starts with `prefix`.
pub fn library(prefix: &str) -> Option<(Library, PathBuf)> {
    let is_wanted =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()));
    paths().into_iter().filter(is_wanted).find_map(|path| Some((reopen(path.as_os_str())?, path)))
}

pub fn symbol(library: &Library, name: &str) -> Option<*mut c_void> {
    // SAFETY: only the address is taken.
    unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok().map(|symbol| symbol.into_raw())
}

/// The definition of a function that ferry's own hides. A library that was loaded with RTLD_LOCAL is found by its name.
pub fn next_definition(name: &str, library_prefix: &str) -> Option<*mut c_void> {
    let text = std::ffi::CString::new(name).ok()?;
    // SAFETY: only the address is taken.
    let next = ptr::NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, text.as_ptr()) });
    next.map(ptr::NonNull::as_ptr).or_else(|| symbol(&library(library_prefix)?.0, name))
}

/// Fails if another copy of ferry's library is loaded, which knows nothing of what the application tells this one.
pub fn check_for_second_copy() -> Result<(), String> {
    let object_at = |address: *const c_void| {
        // SAFETY: the struct is plain pointers, and the call fills it or leaves it zero.
        unsafe {
            let mut object: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut object);
            object.dli_fbase
        }
    };
    let is_other_copy = |path: &PathBuf| {
        let function = reopen(path.as_os_str()).and_then(|library| symbol(&library, "ferry_version"));
        function.is_some_and(|function| object_at(function) != object_at(ANCHOR.as_ptr().cast()))
    };
    let names_ferry = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().contains("ferry"));
    paths().into_iter().filter(names_ferry).find(is_other_copy).map_or(Ok(()), |copy| {
        Err(format!(
            "{} is a second copy of ferry in this process, so MPI cannot know the program's OpenCL memory. \
             Link the program with the library that `ferry doctor` names",
            copy.display()
        ))
    })
}

/// The public head of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _address_name_and_dynamic_section: [usize; 3],
    next: AtomicPtr<LinkMap>,
}

/// The library that was last in the loader's list at the first call of `generation`.
static ANCHOR: AtomicPtr<LinkMap> = AtomicPtr::new(ptr::null_mut());

/// A number that changes when a library that stays loaded is added. Every host message asks, so until that
/// happens it is two loads, where asking the loader takes a lock.
#[inline]
pub fn generation() -> u64 {
    if has_not_changed() { 0 } else { count_loads() }
}

/// Whether `generation` is zero.
#[inline(always)]
pub fn has_not_changed() -> bool {
    // SAFETY: the anchor's library is never unloaded.
    unsafe { ANCHOR.load(Relaxed).as_ref() }.is_some_and(|anchor| anchor.next.load(Relaxed).is_null())
}

fn count_loads() -> u64 {
    static ANCHORED: std::sync::Once = std::sync::Once::new();
    ANCHORED.call_once(|| {
        let Some(last) = paths().pop().and_then(|path| reopen(path.as_os_str())) else { return };
        let mut map = ptr::null_mut::<LinkMap>();
        // SAFETY: the request writes one pointer. The handle is leaked, which keeps the library loaded.
        unsafe { libc::dlinfo(last.into_raw(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) };
        ANCHOR.store(map, Relaxed);
    });
    let mut loads = 0;
    visit_objects(|object| {
        loads = object.dlpi_adds;
        true
    });
    loads
}
