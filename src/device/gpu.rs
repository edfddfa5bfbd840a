//! What ferry holds on each GPU that the application uses, made at its first buffer.

use super::idle::{Idleness, Urgency};
use super::kernels::Source;
use super::peer::relay;
use super::release::Release;
use super::runtime::*;
use super::shuttle::Shuttle;
use super::unanswered::cpu_can_read;
use super::{bar, discover};
use crate::{explain, settings, stats, warn};
use parking_lot::{Mutex, RwLock};
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub struct Gpu {
    pub runtime: &'static dyn Runtime,
    pub device: Device,
    pub info: DeviceInfo,
    /// Identities of the other visible devices whose memory this one can address.
    reachable: Vec<u64>,
    /// For blocking copies.
    stream: Stream,
    /// A small allocation that a device reset takes away with ferry's streams and modules.
    witness: Option<Allocation>,
    was_reset: AtomicBool,
    /// The newest buffer id seen. A buffer made after a reset is newer still.
    newest_id: AtomicU64,
    modules: Mutex<Vec<(&'static str, Result<Module>)>>,
    shuttle: Option<Shuttle>,
    idleness: Mutex<Idleness>,
    pub(super) unreleased: Mutex<Vec<Release>>,
    /// The application has been seen to capture a blocking stream.
    captures_blocking_streams: AtomicBool,
}

/// Entries are leaked: one for each device, and one more for each reset.
static GPUS: RwLock<Vec<&'static Gpu>> = RwLock::new(Vec::new());

const WITNESS_BYTES: usize = 256;
/// A plain upload of these sizes waits for this process's turn on a time-sliced GPU, and need not.
const IN_TURN_UPLOADS: std::ops::Range<usize> = 2..32 << 10;

impl Gpu {
    /// The GPU that owns an allocation. Every use of an application's buffer begins here.
    pub fn of(allocation: &Allocation) -> Result<&'static Gpu> {
        // Without a range there is no id either.
        let is_new = |gpu: &Gpu| allocation.id > gpu.newest_id.load(Relaxed) || allocation.size == 0;
        let gpu = match Gpu::find(allocation.device) {
            Some(gpu) if !is_new(gpu) => gpu,
            _ => {
                let gpu = Gpu::on(allocation.device)?;
                gpu.newest_id.fetch_max(allocation.id, Relaxed);
                gpu
            }
        };
        gpu.welcome(allocation);
        if settings::AWAIT_DEFAULT_STREAM.or_auto(false) {
            gpu.await_default_stream()?;
        }
        Ok(gpu)
    }

    /// The GPU that this thread has selected, or else any that ferry has met.
    pub fn current() -> Option<&'static Gpu> {
        discover::runtime()?.current_device().map_or_else(Gpu::any_in_use, |device| Gpu::on(device).ok())
    }

    /// Any GPU that the application is known to use. HIP has a current device even in a program that uses none.
    pub fn any_in_use() -> Option<&'static Gpu> {
        let met = GPUS.read().iter().copied().find(|gpu| gpu.is_alive());
        met.or_else(|| Gpu::on(discover::runtime()?.current_device().filter(|device| device.context != 0)?).ok())
    }

    pub fn on(device: Device) -> Result<&'static Gpu> {
        if let Some(gpu) = Gpu::find(device).filter(|gpu| gpu.is_alive()) {
            return Ok(gpu);
        }
        let runtime = discover::any_runtime().ok_or_else(|| Error::Unavailable("no GPU runtime is loaded".into()))?;
        let mut gpus = GPUS.write();
        gpus.retain(|gpu| !gpu.was_reset());
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.device == device) {
            return Ok(gpu);
        }
        // Open MPI aborts on what follows from this without saying why.
        let complain = |error: &_| warn!("device {} cannot be used: {error}. Check the GPU's health.", device.ordinal);
        let gpu = Box::leak(Box::new(Gpu::open(runtime, device).inspect_err(complain)?));
        gpus.push(gpu);
        Ok(gpu)
    }

    pub(super) fn for_each(visit: impl FnMut(&'static Gpu)) {
        (0..).map_while(|index| GPUS.read().get(index).copied()).for_each(visit);
    }

    fn find(device: Device) -> Option<&'static Gpu> {
        GPUS.read().iter().copied().find(|gpu| gpu.device == device && !gpu.was_reset())
    }

    #[cold]
    fn open(runtime: &'static dyn Runtime, device: Device) -> Result<Gpu> {
        let _entered = runtime.enter(device)?;
        let info = runtime.describe(device.ordinal)?;
        let is_reachable =
            |peer: &i32| *peer != device.ordinal && runtime.can_access_peer(device.ordinal, *peer).unwrap_or(false);
        let peers = (0..runtime.device_count().unwrap_or(0)).filter(is_reachable);
        let reachable = peers.filter_map(|peer| Some(runtime.describe(peer).ok()?.identity)).collect();
        let witness = runtime.allocate(WITNESS_BYTES).ok().and_then(|address| runtime.locate(address));
        let witness = witness.filter(|witness| witness.size > 0);
        stats::DEVICE_BYTES.add(WITNESS_BYTES);
        explain!(
            "device {} is {} at {}{}",
            device.ordinal,
            info.name,
            info.pci,
            if info.time_sliced { ", time-sliced" } else { "" }
        );
        // The null stream serves too, though it waits for the application's work.
        let stream = witness.and_then(|_| runtime.create_stream().ok()).unwrap_or_default();
        let (was_reset, newest_id) = (AtomicBool::new(false), AtomicU64::new(0));
        let shuttle = Shuttle::new(runtime);
        Ok(Gpu {
            runtime,
            device,
            info,
            reachable,
            stream,
            witness,
            was_reset,
            newest_id,
            modules: Mutex::default(),
            idleness: Mutex::default(),
            unreleased: Mutex::default(),
            captures_blocking_streams: AtomicBool::new(false),
            shuttle,
        })
    }

    /// Does what is needed once for each allocation. The table forgets, which only repeats the work.
    fn welcome(&self, allocation: &Allocation) {
        static WELCOMED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];
        let slot = &WELCOMED[allocation.id as usize % WELCOMED.len()];
        if slot.load(Relaxed) != allocation.id
            && let Ok(_entered) = self.enter()
        {
            self.runtime.make_copies_synchronous(allocation);
            slot.store(allocation.id, Relaxed);
        }
    }

    /// As last seen; `is_alive` looks.
    pub fn was_reset(&self) -> bool {
        self.was_reset.load(Relaxed)
    }

    /// False once the application has reset the device: ferry's handles must then never be used again.
    pub fn is_alive(&self) -> bool {
        // An empty range means that the runtime did not answer, which is no reset.
        let is_gone = |witness: Allocation| {
            self.runtime.locate(witness.base).is_none_or(|found| found.size > 0 && found.id != witness.id)
        };
        if !self.was_reset() && self.witness.is_some_and(is_gone) {
            self.was_reset.store(true, Relaxed);
        }
        !self.was_reset()
    }

    /// Whether handles may be kept on this GPU: only if a reset would be noticed.
    pub fn can_keep_handles(&self) -> bool {
        self.witness.is_some()
    }

    pub fn enter(&self) -> Result<Entered<'static>> {
        self.runtime.enter(self.device)
    }

    pub(super) fn is_idle(&self, urgency: Urgency) -> bool {
        self.enter().map_or(true, |_entered| self.idleness.lock().check(self.runtime, self.device, urgency))
    }

    /// Never true again once it has been false, since another thread could begin its next capture just after the question.
    fn may_use_default_stream(&self) -> bool {
        if !self.runtime.is_default_stream_usable() {
            self.captures_blocking_streams.store(true, Relaxed);
        }
        !self.captures_blocking_streams.load(Relaxed)
    }

    /// Whether the default stream or a blocking one has unfinished work. `None` if that cannot be asked.
    pub fn is_default_stream_busy(&self) -> Option<bool> {
        let _entered = self.enter().ok()?;
        self.may_use_default_stream()
            .then(|| self.runtime.is_stream_idle(Stream::default()).ok())?
            .map(|is_idle| !is_idle)
    }

    /// Blocks until the default stream's work so far has ended.
    pub fn await_default_stream(&self) -> Result<()> {
        let _entered = self.enter()?;
        if self.may_use_default_stream() {
            return self.runtime.synchronize(Stream::default());
        }
        let (stream, event) = (self.runtime.create_blocking_stream()?, self.runtime.create_event()?);
        let waited = self.runtime.record_event(event, stream).and_then(|()| self.runtime.synchronize(stream));
        waited.and(self.runtime.destroy_event(event)).and(self.runtime.destroy_stream(stream))
    }

    /// Whether kernels here may use the memory of the GPU with this identity, if it is within reach.
    pub fn runs_kernels_on(&self, identity: u64) -> bool {
        identity == self.info.identity || !self.info.caches_peer_memory
    }

    pub fn reaches(&self, identity: u64) -> bool {
        identity == self.info.identity || self.reachable.contains(&identity)
    }

    /// Device memory for ferry's own use, counted in the stats.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let _entered = self.enter()?;
        self.runtime.allocate(bytes).inspect(|_| stats::DEVICE_BYTES.add(bytes))
    }

    /// Pins host memory of ferry's own, counted in the stats, and returns the address that kernels use for it.
    pub fn pin(&self, address: usize, bytes: usize) -> Result<usize> {
        let _entered = self.enter()?;
        self.runtime.pin(address, bytes).inspect(|_| stats::PINNED_BYTES.add(bytes))
    }

    /// As `Runtime::allocate_pinned`, counted in the stats.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        let _entered = self.enter()?;
        let address = self.runtime.allocate_pinned(bytes)?;
        stats::PINNED_BYTES.add(bytes);
        self.shuttle.iter().for_each(|shuttle| shuttle.note_pinned(address..address + bytes));
        Ok(address)
    }

    /// A module is loaded once, and a failure other than `Error::Busy` is remembered. Callers keep the function.
    pub fn kernel(&self, source: &'static Source, name: &CStr) -> Result<Function> {
        if !settings::KERNELS.is_on() || !self.can_keep_handles() {
            return Err(Error::Unavailable("kernels are off".into()));
        }
        let _entered = self.enter()?;
        let mut modules = self.modules.lock();
        if let Some((_, module)) = modules.iter().find(|(loaded, _)| *loaded == source.name) {
            return self.runtime.find_kernel(module.clone()?, name);
        }
        // Twice, since the compiler takes long enough for another thread to launch something.
        let require_idle = || self.is_idle(Urgency::Low).then_some(()).ok_or(Error::Busy);
        let image = require_idle().map(|()| self.runtime.compile(source))?;
        require_idle()?;
        let module = image.and_then(|image| self.runtime.load_module(image));
        modules.push((source.name, module.clone()));
        self.runtime.find_kernel(module?, name).inspect(|_| self.idleness.lock().retire_work(self.runtime))
    }

    /// # Safety
    /// `Args` is the struct that the kernel takes, and the memory that it names stays valid while the kernel runs.
    pub unsafe fn launch<Args>(&self, kernel: Function, grid: Grid, args: &Args, stream: Stream) -> Result<()> {
        let _entered = self.enter()?;
        stats::LAUNCHES.add(1);
        // SAFETY: the caller's promise.
        unsafe { self.runtime.launch(kernel, grid, bytes_of(args), stream) }
    }

    /// Copies in any direction, and returns when the data has arrived.
    ///
    /// # Safety
    /// An end in host memory is valid for `bytes`.
    pub unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise lasts until the stream is done.
        let queue = |to, from, bytes| unsafe { self.runtime.copy_async(to, from, bytes, self.stream) };
        // SAFETY: the caller's promise.
        let block = || unsafe { self.runtime.copy(to, from, bytes) };
        if !settings::MEMCPY_ASYNC.is_on() && block().is_ok() {
            return Ok(());
        }
        if queue(to, from, bytes).is_ok() {
            return self.runtime.synchronize(self.stream);
        }
        // The blocking copy comes last, since it waits for the default stream and invalidates captures.
        // SAFETY: the caller's promise.
        if unsafe { self.copy_through_own_memory(to, from, bytes) }.is_some() { Ok(()) } else { block() }
    }

    /// The runtimes refuse host memory of which only a part is registered. `None` if this does not help.
    ///
    /// # Safety
    /// As for `copy`, and the GPU is entered.
    unsafe fn copy_through_own_memory(&self, to: usize, from: usize, bytes: usize) -> Option<()> {
        let is_host = |address| {
            self.runtime.locate(address).is_none() && cpu_can_read(address) && cpu_can_read(address + bytes - 1)
        };
        let [is_to_host, is_from_host] = Some([to, from].map(is_host)).filter(|ends| ends.contains(&true))?;
        // SAFETY: each chunk is within the caller's bytes, and the stream is waited for.
        let copy = |to: usize, from: usize, bytes, is_host| unsafe {
            if is_host {
                (to as *mut u8).copy_from(from as _, bytes);
                return Ok(());
            }
            self.runtime.copy_async(to, from, bytes, self.stream).and_then(|()| self.runtime.synchronize(self.stream))
        };
        let through = |done, chunk: &mut [u8]| {
            let own = chunk.as_mut_ptr() as usize;
            copy(own, from + done, chunk.len(), is_from_host)
                .and_then(|()| copy(to + done, own, chunk.len(), is_to_host))
        };
        relay(bytes, through).ok()
    }

    /// Returns when the rows have arrived.
    ///
    /// # Safety
    /// An end in host memory is valid for its rows.
    pub unsafe fn copy_rows(&self, rows: &Rows) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller's promise lasts until the stream is done.
        unsafe { self.runtime.copy_rows(rows, self.stream) }.and_then(|()| self.runtime.synchronize(self.stream))
    }

    /// Writes host data to an allocation of this process.
    pub fn write(&self, allocation: &Allocation, to: usize, data: &[u8]) -> Result<()> {
        if data.len() <= settings::H2D_LIMIT.bytes() && bar::is_mapped(self, allocation, to, data.len()) {
            // SAFETY: the range is mapped to the CPU.
            unsafe { bar::write(self, to, data) };
            return Ok(());
        }
        let shuttled = self.shuttle.as_ref().and_then(|shuttle| shuttle.load(data));
        let (from, bytes) = (shuttled.as_deref().unwrap_or(data).as_ptr() as usize, data.len());
        if settings::MEMCPY_ASYNC.is_on() && self.uploads_in_turn(allocation, bytes) {
            let _entered = self.enter()?;
            // SAFETY: the host end is a slice, which outlives the wait.
            if unsafe { self.start_upload(allocation, to, from, bytes, self.stream) }.is_ok() {
                return self.runtime.synchronize(self.stream);
            }
        }
        // SAFETY: the host end is a slice.
        unsafe { self.copy(to, from, bytes) }
    }

    fn uploads_in_turn(&self, allocation: &Allocation, bytes: usize) -> bool {
        self.info.time_sliced && IN_TURN_UPLOADS.contains(&bytes) && !allocation.is_managed
    }

    /// Queues an upload that does not wait for this process's turn on the GPU, which must be entered.
    ///
    /// # Safety
    /// As for `Runtime::copy_async`.
    pub unsafe fn start_upload(
        &self,
        allocation: &Allocation,
        to: usize,
        from: usize,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        if self.uploads_in_turn(allocation, bytes) {
            // SAFETY: the caller's promise. The rows below lie within its bytes.
            let rows =
                |at: usize, row_bytes| unsafe { self.runtime.upload_rows(to + at, from + at, row_bytes, stream) };
            if rows(0, bytes / 2).is_ok() {
                if bytes.is_multiple_of(2) || rows(bytes - 2, 1).is_ok() {
                    return Ok(());
                }
                // The caller takes an error to mean that nothing is under way.
                self.runtime.synchronize(stream)?;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.runtime.copy_async(to, from, bytes, stream) }
    }

    /// Reads an allocation of this process into host memory.
    pub fn read(&self, allocation: &Allocation, from: usize, data: &mut [u8]) -> Result<()> {
        if data.len() <= settings::D2H_LIMIT.bytes() && bar::is_mapped(self, allocation, from, data.len()) {
            // SAFETY: the range is mapped to the CPU.
            unsafe { bar::read(from, data) };
            return Ok(());
        }
        if let Some(read) = self.shuttle.as_ref().and_then(|shuttle| shuttle.read(self, from, data)) {
            return read;
        }
        // SAFETY: the host end is a slice.
        unsafe { self.copy(data.as_mut_ptr() as usize, from, data.len()) }
    }
}
