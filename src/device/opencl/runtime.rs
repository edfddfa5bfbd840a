//! `Runtime` for OpenCL. A stream or function belongs to the device that was entered when it was made.

use super::context::DeviceContext;
use super::library::create;
use super::program::{self, Kernel};
use super::queue::{CommandQueue, Latest};
use super::ranges::{Kind, Range};
use super::{OpenCl, refuse};
use crate::device::kernels::Source;
use crate::device::*;
use opencl_sys::CL_MEM_READ_WRITE;
use std::cell::Cell;
use std::ffi::CStr;
use std::path::Path;
use std::sync::Arc;

thread_local! {
    /// OpenCL has no current device of its own.
    static SELECTED: Cell<Option<&'static DeviceContext>> = const { Cell::new(None) };
}

impl OpenCl {
    fn current(&self) -> Result<&'static DeviceContext> {
        let owner = SELECTED.get().or_else(|| self.devices.read().first().copied());
        owner.ok_or_else(|| Error::Unavailable("no OpenCL context is attached".into()))
    }

    fn queue(&self, stream: Stream) -> Result<Arc<CommandQueue>> {
        self.current()?.queues.get(stream.0)
    }

    /// The device memory that one end of a copy lies in, if any. OpenCL would take what overruns it for host memory.
    fn end(&self, address: usize, bytes: usize) -> Result<Option<Range>> {
        match self.range_at(address) {
            Some(range @ Range { base, size, .. }) if !range.allocation().contains(address, bytes) => {
                refuse(format!("{bytes} bytes at {address:#x} overrun the {size} bytes of device memory at {base:#x}"))
            }
            range => Ok(range),
        }
    }
}

/// A blocking copy between host memory and a range, or within the range's context.
///
/// # Safety
/// An end in host memory is valid for `bytes`.
unsafe fn copy_at(range: Range, to: usize, from: usize, bytes: usize) -> Result<()> {
    let queue = range.owner.plain_queue()?;
    // SAFETY: the caller's promise lasts until the queue is done.
    unsafe { range.owner.copy(&queue, to, from, bytes, range.is_usm()) }.and_then(|()| queue.finish())
}

impl Runtime for OpenCl {
    fn backend(&self) -> Backend {
        Backend::OpenCl
    }

    fn version(&self) -> (u32, u32) {
        self.hardware.read().iter().filter_map(|hardware| hardware.version()).max().unwrap_or_default()
    }

    fn library_path(&self) -> &Path {
        &self.library
    }

    fn pinned_allocator(&self) -> Result<&dyn PinnedAllocator> {
        Ok(self)
    }
}

impl Devices for OpenCl {
    fn device_count(&self) -> Result<i32> {
        Ok(self.hardware.read().len() as i32)
    }

    fn describe(&self, ordinal: i32) -> Result<DeviceInfo> {
        Ok(self.hardware(ordinal)?.describe(ordinal))
    }

    fn can_access_peer(&self, ordinal: i32, peer: i32) -> Result<bool> {
        Ok(self.hardware(ordinal)?.has_peer(self.hardware(peer)?))
    }

    fn enable_peer_access(&self, peer: Device) -> Result<bool> {
        Ok(self.current()?.context == self.owner(peer)?.context)
    }

    fn open_device(&self, ordinal: i32) -> Result<Device> {
        let find = || self.devices.read().iter().map(|owner| owner.device()).find(|device| device.ordinal == ordinal);
        if find().is_none() {
            let device = self.hardware(ordinal)?.id;
            let context = create!(self.api, clCreateContext(0, 1, &device, 0, 0))?;
            // SAFETY: it was just made, and is never released.
            unsafe { self.attach(context) }?;
        }
        find().ok_or_else(|| Error::Unavailable("its OpenCL context has been detached".into()))
    }

    fn current_device(&self) -> Option<Device> {
        self.current().ok().map(DeviceContext::device)
    }

    fn select(&self, device: Device) -> Result<Option<Device>> {
        // With nothing selected before, the way back is to a device that no owner has.
        let nothing = Device { ordinal: 0, context: 0 };
        Ok(Some(SELECTED.replace(Some(self.owner(device)?)).map_or(nothing, DeviceContext::device)))
    }

    fn restore(&self, previous: Device) {
        SELECTED.set((previous.context != 0).then(|| self.owner(previous).ok()).flatten());
    }

    /// The application's own queues are out of reach.
    fn synchronize_device(&self) -> Result<()> {
        self.current()?.finish_all()
    }
}

impl Memory for OpenCl {
    fn locate(&self, address: usize) -> Option<Allocation> {
        self.range_at(address).map(|range| range.allocation())
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let owner = self.current()?;
        // SAFETY: it takes no pointer.
        match unsafe { (self.api.clSVMAlloc)(owner.context, CL_MEM_READ_WRITE, bytes, 0) } {
            0 => refuse(format!("clSVMAlloc has no room for {bytes} bytes")),
            base => self.add_range(owner, base, bytes, Kind::Own).map(|()| base),
        }
    }

    /// Waits for ferry's queues, as the other runtimes wait for the device.
    fn free(&self, address: usize) -> Result<()> {
        let owner = self.remove_range(address, Kind::Own)?.owner;
        owner.finish_all()?;
        // SAFETY: ferry allocated it, and nothing is using it.
        unsafe { (self.api.clSVMFree)(owner.context, address) };
        Ok(())
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise lasts until the stream is done.
        unsafe { self.copy_async(to, from, bytes, Stream::default()) }?;
        self.synchronize(Stream::default())
    }

    /// Blocks when an end is in another context than the stream, to which its address would mean host memory.
    unsafe fn copy_async(&self, to: usize, from: usize, bytes: usize, stream: Stream) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let (owner, queue) = (self.current()?, self.queue(stream)?);
        let ends = [self.end(to, bytes)?, self.end(from, bytes)?];
        if ends.iter().flatten().all(|range| range.owner.context == owner.context) {
            // SAFETY: the caller's promise.
            return unsafe { owner.copy(&queue, to, from, bytes, ends.iter().flatten().any(Range::is_usm)) };
        }
        queue.finish()?;
        match ends {
            [Some(_), Some(_)] => Err(Error::Unsupported("copy between two contexts")),
            // SAFETY: the caller's promise.
            _ => ends.into_iter().flatten().try_for_each(|range| unsafe { copy_at(range, to, from, bytes) }),
        }
    }

    unsafe fn upload_rows(&self, to: usize, from: usize, row_bytes: usize, stream: Stream) -> Result<()> {
        let owner = self.current()?;
        // Among several devices the runtime might move a buffer, where it would leave SVM alone.
        let is_alone = self.devices.read().iter().filter(|other| other.context == owner.context).count() == 1;
        match self
            .end(to, 2 * row_bytes)?
            .filter(|range| is_alone && !range.is_usm() && std::ptr::eq(range.owner, owner))
        {
            // SAFETY: the caller's promise.
            Some(range) => unsafe { owner.aliases.write_rows(&range, &*self.queue(stream)?, to, from, row_bytes) },
            None => Err(Error::Unsupported("copy rows into this memory")),
        }
    }
}

impl Streams for OpenCl {
    fn stream_limits(&self) -> Result<StreamLimits> {
        Ok(self.current()?.hardware.stream_limits())
    }

    fn create_stream(&self) -> Result<Stream> {
        self.current()?.create_stream()
    }

    fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.current().map(|owner| owner.queues.remove(stream.0))
    }

    fn is_stream_idle(&self, stream: Stream) -> Result<bool> {
        self.queue(stream)?.is_idle()
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.queue(stream)?.finish()
    }

    fn create_event(&self) -> Result<Event> {
        Ok(Event(self.events.insert(Latest::default())))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        self.events.remove(event.0);
        Ok(())
    }

    fn record_event(&self, event: Event, stream: Stream) -> Result<()> {
        self.queue(stream)?.record(&*self.events.get(event.0)?)
    }

    fn has_happened(&self, event: Event) -> Result<bool> {
        self.events.get(event.0)?.has_ended()
    }

    /// Blocks, since the event may be of another context.
    fn wait_for_event(&self, _stream: Stream, event: Event) -> Result<()> {
        self.events.get(event.0)?.wait()
    }
}

impl Kernels for OpenCl {
    fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        Ok(source.opencl_text().into())
    }

    fn load_module(&self, image: Vec<u8>) -> Result<Module> {
        program::build(self.current()?, &image).map(Module)
    }

    fn find_kernel(&self, module: Module, name: &CStr) -> Result<Function> {
        let owner = self.current()?;
        Ok(Function(owner.kernels.insert(Kernel::new(owner, module.0, name)?)))
    }

    /// Addresses travel as plain words, so every word that points into device memory has that memory named to OpenCL.
    /// Naming too much does no harm.
    unsafe fn launch(&self, kernel: Function, grid: Grid, args: *const [u8], stream: Stream) -> Result<()> {
        const LOWEST_ADDRESS: usize = 1 << 16;
        let owner = self.current()?;
        // SAFETY: within the struct, which is aligned for its addresses. The read is volatile as it may meet padding.
        let word = |index| unsafe { args.cast::<usize>().add(index).read_volatile() };
        let addresses = (0..args.len() / size_of::<usize>()).map(word).filter(|word| *word >= LOWEST_ADDRESS);
        let ranges =
            addresses.filter_map(|word| self.range_at(word)).filter(|range| range.owner.context == owner.context);
        // SAFETY: the caller's promise.
        unsafe { owner.kernels.get(kernel.0)?.launch(&*self.queue(stream)?, grid, args, ranges) }
    }
}

impl PinnedAllocator for OpenCl {
    fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        self.current()?.allocate_pinned(bytes)
    }
}
