//! What a kernel calls while it runs: the other half of include/host_dialect.h.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use corosensei::Yielder;
use parking_lot::Mutex;

use crate::call::Text;
use crate::device::Device;
use crate::error::fault;
use crate::links;
use crate::memory::{self, GARBAGE, REMOVALS, Region};
use crate::settings::SETTINGS;

const WINDOWS: usize = 8;
/// The smaller of what AMD and NVIDIA allow a kernel to declare.
pub const MAX_SHARED_BYTES: usize = 48 << 10;

pub struct Kernel {
    pub name: CString,
    pub entry: extern "C" fn(*const u8),
    pub argument_bytes: usize,
}

static KERNELS: Mutex<Vec<Arc<Kernel>>> = Mutex::new(Vec::new());

pub fn find(name: &CStr) -> Option<Arc<Kernel>> {
    KERNELS.lock().iter().find(|kernel| *kernel.name == *name).cloned()
}

/// Why a fiber gave way.
#[derive(Clone, Copy, PartialEq)]
pub enum Pause {
    Yield,
    Barrier { line: u32 },
}

/// A region that the kernel has used lately, which it translates without calling us.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Window {
    start: usize,
    bytes: usize,
    backing: usize,
}

/// `struct emulator_context`.
#[repr(C)]
struct Context {
    thread: Cell<u32>,
    threads: Cell<u32>,
    block: Cell<u32>,
    blocks: Cell<u32>,
    removals: &'static AtomicU64,
    removals_seen: Cell<u64>,
    windows: [Cell<Window>; WINDOWS],
}

struct Running {
    kernel: Arc<Kernel>,
    device: Device,
    next_window: usize,
    /// By buffer id. Keeps every pointer that the kernel was given valid, whatever other threads free.
    used: BTreeMap<u32, Arc<Region>>,
    /// By block.
    shared: BTreeMap<u32, Vec<u128>>,
}

thread_local! {
    static CONTEXT: Context = const {
        Context {
            thread: Cell::new(0),
            threads: Cell::new(0),
            block: Cell::new(0),
            blocks: Cell::new(0),
            removals: &REMOVALS,
            removals_seen: Cell::new(0),
            windows: [const { Cell::new(Window { start: 0, bytes: 0, backing: 0 }) }; WINDOWS],
        }
    };
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
    /// Belongs to the fiber that runs now.
    static YIELDER: Cell<*const Yielder<(), Pause>> = const { Cell::new(ptr::null()) };
}

impl Context {
    fn forget_windows(&self) {
        self.windows.iter().for_each(|window| window.set(Window::default()));
    }
}

fn with_running<T>(action: impl FnOnce(&mut Running) -> T) -> T {
    RUNNING.with_borrow_mut(|running| action(running.as_mut().expect("only kernels call this")))
}

/// Runs `schedule` with this thread set up for one launch.
pub fn during_launch(kernel: Arc<Kernel>, device: Device, blocks: u32, threads: u32, schedule: impl FnOnce()) {
    CONTEXT.with(|context| {
        context.blocks.set(blocks);
        context.threads.set(threads);
        context.forget_windows();
    });
    RUNNING.set(Some(Running { kernel, device, next_window: 0, used: BTreeMap::new(), shared: BTreeMap::new() }));
    schedule();
    RUNNING.set(None);
}

/// Says which of the kernel's threads is about to be resumed.
pub fn switch_to(block: u32, thread: u32) {
    CONTEXT.with(|context| {
        context.block.set(block);
        context.thread.set(thread);
    });
}

pub fn run_fiber(yielder: &Yielder<(), Pause>, entry: extern "C" fn(*const u8), arguments: &[u8]) {
    YIELDER.set(yielder);
    entry(arguments.as_ptr());
}

pub fn end_block(block: u32) {
    with_running(|running| running.shared.remove(&block));
}

pub fn kernel_fault(message: impl Display) -> ! {
    let (name, device) = with_running(|running| (running.kernel.name.clone(), running.device.ordinal()));
    let (block, thread) = CONTEXT.with(|context| (context.block.get(), context.thread.get()));
    fault(format_args!("kernel {name:?} on device {device}, block {block}, thread {thread}: {message}"))
}

fn pause(reason: Pause) {
    let yielder = YIELDER.get();
    // SAFETY: only kernels call this, and a fiber sets its own yielder whenever it starts or resumes.
    unsafe { &*yielder }.suspend(reason);
    YIELDER.set(yielder);
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_register(name: Text, entry: extern "C" fn(*const u8), argument_bytes: usize) {
    let name = name.get().expect("KERNEL passes a literal").to_owned();
    KERNELS.lock().push(Arc::new(Kernel { name, entry, argument_bytes }));
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_context() -> *const Context {
    CONTEXT.with(ptr::from_ref)
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_translate(address: usize, bytes: usize, alignment: usize) -> usize {
    if bytes == 0 {
        return address;
    }
    let illegal = |why: &str| -> ! { kernel_fault(format_args!("access to {bytes} bytes at {address:#x}, {why}")) };
    if !address.is_multiple_of(alignment) {
        illegal(&format!("which is not aligned to {alignment}"));
    }
    let removals = REMOVALS.load(SeqCst);
    let Some(region) = memory::find(address) else { illegal("which is neither device nor pinned memory") };
    if region.on_device(address) != address {
        illegal("which is the host's address of registered memory; ask hipHostGetDevicePointer");
    }
    if !region.holds(address, bytes) {
        illegal(&format!("past the end of the {} bytes at {:#x}", region.bytes, region.start));
    }
    let device = with_running(|running| running.device);
    if !region.is_mapped_on(device) {
        illegal(&format!("on device {}, without peer access", region.device.ordinal()));
    }
    if SETTINGS.is_radeon() && region.block.as_ref().is_some_and(|block| block.physical != device.physical()) {
        illegal("on another Radeon, whose memory it may see stale");
    }
    let window = Window { start: region.start, bytes: region.bytes, backing: region.backing() };
    let slot = with_running(|running| {
        running.used.insert(region.id, region);
        running.next_window += 1;
        (running.next_window - 1) % WINDOWS
    });
    CONTEXT.with(|context| {
        if context.removals_seen.replace(removals) != removals {
            context.forget_windows();
        }
        context.windows[slot].set(window);
    });
    window.backing + (address - window.start)
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_count(address: usize, bytes: usize, is_written: u32) {
    if let Some(owner) = memory::find(address).and_then(|region| Some(region.block.as_ref()?.physical)) {
        let own = with_running(|running| running.device.physical());
        if is_written != 0 { links::count(own, owner, bytes) } else { links::count(owner, own, bytes) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_block_shared(bytes: usize) -> *mut u128 {
    if bytes > MAX_SHARED_BYTES {
        kernel_fault(format_args!("{bytes} bytes of shared memory, where a block has {MAX_SHARED_BYTES}"));
    }
    let block = CONTEXT.with(|context| context.block.get());
    let garbage = || vec![u128::from_ne_bytes([GARBAGE; 16]); bytes.div_ceil(16)];
    let (storage, words) = with_running(|running| {
        let storage = running.shared.entry(block).or_insert_with(garbage);
        (storage.as_mut_ptr(), storage.len())
    });
    if words != bytes.div_ceil(16) {
        kernel_fault("more than one BLOCK_SHARED");
    }
    storage
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_barrier(line: u32) {
    pause(Pause::Barrier { line });
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_yield() {
    pause(Pause::Yield);
}

#[unsafe(no_mangle)]
extern "C" fn ferry_emulator_now() -> u64 {
    // A GPU's clock has been running for a while, and has nothing to do with the host's.
    const UPTIME_NS: u64 = 1 << 40;
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    UPTIME_NS + START.elapsed().as_nanos() as u64
}
