//! Ranges for NVTX and ROCTx, if a profiler listens.

use crate::loaded;
use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Profiler {
    start: unsafe extern "C" fn(*const c_char) -> u64,
    end: unsafe extern "C" fn(u64),
}

impl Profiler {
    pub fn find() -> Option<Profiler> {
        let [start, end] = nvtx().or_else(roctx)?;
        // SAFETY: both libraries' functions have these types, and are never unloaded.
        unsafe {
            use std::mem::transmute;
            Some(Profiler {
                start: transmute::<usize, unsafe extern "C" fn(*const c_char) -> u64>(start),
                end: transmute::<usize, unsafe extern "C" fn(u64)>(end),
            })
        }
    }

    pub fn start(&self, name: &CStr) -> u64 {
        // SAFETY: it is a C string.
        unsafe { (self.start)(name.as_ptr()) }
    }

    pub fn end(&self, range: u64) {
        // SAFETY: any thread may end a range.
        unsafe { (self.end)(range) }
    }
}

/// rocprofv3 names itself in this variable, and may leave the library for the application to load.
fn roctx() -> Option<[usize; 2]> {
    const NAMES: [&str; 2] = ["librocprofiler-sdk-roctx.so", "libroctx64.so"];
    let is_profiled = ["ROCP_TOOL_LIBRARIES", "HSA_TOOLS_LIB"].iter().any(|name| std::env::var_os(name).is_some());
    is_profiled.then_some(())?;
    // SAFETY: their initialisers have no preconditions.
    let load = |name: &&str| unsafe { Library::new(name) }.ok();
    let found = NAMES.iter().find_map(|name| loaded::library(name)).map(|(library, _)| library);
    let library = std::mem::ManuallyDrop::new(found.or_else(|| NAMES.iter().find_map(load))?);
    Some([loaded::symbol(&library, "roctxRangeStartA")? as usize, loaded::symbol(&library, "roctxRangeStop")? as usize])
}

/// NVTX has no library. The profiler's own is given a table of places for each module of the interface, and writes its
/// functions there.
fn nvtx() -> Option<[usize; 2]> {
    const CALLBACKS: u32 = 1;
    const CORE: usize = 1;
    const MODULES: usize = 7;
    const PLACES: usize = 24;
    const RANGE_START_AND_END: [usize; 2] = [5, 7];
    static FUNCTIONS: [[AtomicUsize; PLACES]; MODULES] = [const { [const { AtomicUsize::new(0) }; _] }; _];

    #[repr(C)]
    struct Callbacks(usize, extern "C" fn(c_uint, Option<&mut *const *mut usize>, Option<&mut c_uint>) -> c_int);

    extern "C" fn module(number: c_uint, table: Option<&mut *const *mut usize>, length: Option<&mut c_uint>) -> c_int {
        let Some(functions) = FUNCTIONS.get(number as usize).filter(|_| number > 0) else { return 0 };
        let places = functions.iter().map(AtomicUsize::as_ptr).chain([std::ptr::null_mut()]);
        table.into_iter().zip([places]).for_each(|(table, places)| *table = places.collect::<Vec<_>>().leak().as_ptr());
        length.into_iter().for_each(|length| *length = PLACES as c_uint);
        1
    }

    extern "C" fn export_table(id: u32) -> *const c_void {
        static TABLE: Callbacks = Callbacks(size_of::<Callbacks>(), module);
        if id == CALLBACKS { (&raw const TABLE).cast() } else { std::ptr::null() }
    }

    let path = std::env::var_os("NVTX_INJECTION64_PATH")?;
    // SAFETY: the profiler has named that library for this purpose, and its entry has this type.
    let has_started = unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new(path).ok()?);
        library.get::<extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int>(b"InitializeInjectionNvtx2").ok()?(
            export_table,
        )
    };
    Some(RANGE_START_AND_END.map(|place| FUNCTIONS[CORE][place].load(Relaxed)))
        .filter(|found| has_started != 0 && !found.contains(&0))
}
