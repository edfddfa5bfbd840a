//! The accelerator module's streams. ob1 makes its streams and hundreds of events inside MPI_Init, before the application
//! has chosen a device, so each gets its handle at its first use.

use super::entry::*;
use super::memory::{Transfer, copy_with_stand_in, mem_move, pieces};
use crate::device::{self, Gpu, Runtime, Stream};
use crate::mca::{hooks::Installed, support};
use crate::ompi::abi::*;
use crate::ompi::{self, Ompi};
use crate::ompi::{interposed, object::Subclass};
use parking_lot::Mutex;
use std::ffi::c_int;

/// The most device memory that an overlapping move on a stream borrows.
const MOVE_SCRATCH_BYTES: usize = 16 << 20;

/// A runtime's handle, once there is one.
pub struct Lazy<Handle: Copy> {
    made: Mutex<Option<(&'static Gpu, Handle)>>,
    destroy: fn(&dyn Runtime, Handle) -> device::Result<()>,
}

impl<Handle: Copy> Lazy<Handle> {
    pub fn new(destroy: fn(&dyn Runtime, Handle) -> device::Result<()>) -> Self {
        Lazy { made: Mutex::new(None), destroy }
    }

    /// A handle does not survive a reset of its device.
    pub fn get(&self) -> Option<(&'static Gpu, Handle)> {
        self.made.lock().filter(|(gpu, _)| gpu.is_alive())
    }

    /// Makes the handle on `gpu`, unless there is one that `suits`.
    pub fn get_or_make(
        &self,
        gpu: &'static Gpu,
        suits: impl Fn(&Gpu) -> bool,
        make: impl FnOnce(&dyn Runtime) -> device::Result<Handle>,
    ) -> Outcome<(&'static Gpu, Handle)> {
        let mut made = self.made.lock();
        if let Some(usable) = made.filter(|(old, _)| old.is_alive() && suits(old)) {
            return Ok(usable);
        }
        self.discard(made.take());
        let _entered = gpu.enter()?;
        Ok(*made.insert((gpu, make(gpu.runtime)?)))
    }

    pub fn forget(&self) {
        self.discard(self.made.lock().take());
    }

    fn discard(&self, made: Option<(&'static Gpu, Handle)>) {
        if let Some((gpu, handle)) = made.filter(|(gpu, _)| gpu.is_alive()) {
            // At worst a handle leaks.
            let _ = gpu.enter().and_then(|_entered| (self.destroy)(gpu.runtime, handle));
        }
    }
}

impl<Handle: Copy> Drop for Lazy<Handle> {
    fn drop(&mut self) {
        self.forget();
    }
}

pub struct StreamState {
    ordinal: c_int,
    stream: Lazy<Stream>,
    /// ob1 makes its first stream after the BTLs are chosen and releases it before they close.
    _hooks: Option<Installed>,
}

static STREAMS: Subclass<StreamState> = Subclass::new(interposed::STREAM_CLASS);

#[derive(Clone, Copy)]
pub enum AnyStream<'a> {
    /// The runtime's own, of whichever GPU the call concerns.
    Default,
    Created(&'a StreamState),
}

impl AnyStream<'_> {
    /// # Safety
    /// The caller holds the object, if there is one.
    pub unsafe fn of(stream: *mut HandleObject) -> Outcome<Self> {
        if stream as usize == DEFAULT_STREAM {
            return Ok(AnyStream::Default);
        }
        // SAFETY: the caller's promise.
        unsafe { STREAMS.value(stream.cast()) }.map(AnyStream::Created).ok_or(BAD_PARAM)
    }

    /// `None` if there can be no work on the stream.
    pub fn if_used(self, ordinal: c_int) -> Outcome<Option<(&'static Gpu, Stream)>> {
        match self {
            AnyStream::Default => Ok(chosen_gpu(ordinal)?.map(|gpu| (gpu, Stream::default()))),
            AnyStream::Created(state) => Ok(state.stream.get()),
        }
    }

    /// A stream that has no GPU yet, and was not created for one, takes this one.
    pub fn on(self, gpu: &'static Gpu) -> Outcome<(&'static Gpu, Stream)> {
        let AnyStream::Created(state) = self else { return Ok((gpu, Stream::default())) };
        let gpu = if state.ordinal == NO_DEVICE_ID { gpu } else { required_gpu(state.ordinal)? };
        state.stream.get_or_make(gpu, |_| true, |runtime| runtime.create_stream())
    }

    fn synchronize(self) -> Outcome {
        let Some((gpu, stream)) = self.if_used(NO_DEVICE_ID)? else { return Ok(()) };
        let _entered = gpu.enter()?;
        Ok(gpu.runtime.synchronize(stream)?)
    }
}

pub fn create(
    ordinal: c_int,
    created: Option<&mut *mut HandleObject>,
    make: impl FnOnce(&'static Ompi) -> Option<*mut Object>,
) -> c_int {
    entry(|| {
        let created = created.ok_or(BAD_PARAM)?;
        check_device(ordinal)?;
        *created = ompi::get().and_then(make).ok_or(Failure(ERR_OUT_OF_RESOURCE))?.cast();
        Ok(())
    })
}

pub extern "C" fn create_stream(ordinal: c_int, stream: Option<&mut *mut HandleObject>) -> c_int {
    create(ordinal, stream, |ompi| {
        support::declare(ompi);
        let stream = Lazy::new(|runtime, stream| runtime.destroy_stream(stream));
        // SAFETY: the parent is always the stream class.
        unsafe {
            STREAMS.create(ompi, ompi.stream_class, StreamState { ordinal, stream, _hooks: Installed::once(ompi) })
        }
    })
}

pub unsafe extern "C" fn sync_stream(stream: *mut HandleObject) -> c_int {
    // SAFETY: the caller holds the object.
    entry(|| unsafe { AnyStream::of(stream) }?.synchronize())
}

pub unsafe extern "C" fn mem_copy_async(
    to_ordinal: c_int,
    from_ordinal: c_int,
    to: usize,
    from: usize,
    bytes: usize,
    stream: *mut HandleObject,
    direction: c_int,
) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let stream = unsafe { AnyStream::of(stream) }?;
        // SAFETY: the caller gives valid buffers.
        if let Some(copied) = unsafe { copy_with_stand_in(to, from, bytes) } {
            return copied;
        }
        let transfer = Transfer::check([to_ordinal, from_ordinal], to, from, direction)?;
        let used = match transfer.gpu()? {
            Some(gpu) => Some(stream.on(gpu)?),
            None => stream.if_used(NO_DEVICE_ID)?,
        };
        let Some((gpu, stream)) = used else {
            // SAFETY: the caller gives valid buffers. Both are on the host, and no earlier work is there to wait for.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) };
            return Ok(());
        };
        let _entered = gpu.enter()?;
        transfer.count(bytes);
        // SAFETY: the caller keeps the buffers valid until a later event has happened.
        let queued = unsafe { gpu.runtime.copy_async(to, from, bytes, stream) };
        // SAFETY: as above.
        Ok(queued.or_else(|_| gpu.runtime.synchronize(stream).and_then(|()| unsafe { gpu.copy(to, from, bytes) }))?)
    })
}

pub unsafe extern "C" fn mem_move_async(
    to_ordinal: c_int,
    from_ordinal: c_int,
    to: usize,
    from: usize,
    bytes: usize,
    stream: *mut HandleObject,
    direction: c_int,
) -> c_int {
    if to.abs_diff(from) >= bytes {
        // SAFETY: the caller's arguments, for ends that do not overlap.
        return unsafe { mem_copy_async(to_ordinal, from_ordinal, to, from, bytes, stream, direction) };
    }
    entry(|| {
        // SAFETY: the caller holds the object.
        let stream = unsafe { AnyStream::of(stream) }?;
        if let Some(gpu) = Transfer::check([to_ordinal, from_ordinal], to, from, direction)?.gpu()? {
            let (gpu, stream) = stream.on(gpu)?;
            let (_entered, runtime, piece) = (gpu.enter()?, gpu.runtime, bytes.min(MOVE_SCRATCH_BYTES));
            if let Ok(scratch) = runtime.allocate_on(stream, piece) {
                // SAFETY: all three lie in device memory.
                let queued = pieces(to, from, bytes, piece).try_for_each(|(offset, length)| unsafe {
                    runtime.copy_async(scratch, from + offset, length, stream)?;
                    runtime.copy_async(to + offset, scratch, length, stream)
                });
                return Ok(queued.and(runtime.free_on(stream, scratch))?);
            }
        }
        // Host memory, or no scratch to be had: the move is made now, after the stream's earlier work.
        stream.synchronize()?;
        // SAFETY: the caller's arguments.
        match unsafe { mem_move(to_ordinal, from_ordinal, to, from, bytes, direction) } {
            SUCCESS => Ok(()),
            code => Err(Failure(code)),
        }
    })
}

pub unsafe extern "C" fn mem_alloc_stream(
    ordinal: c_int,
    address: Option<&mut usize>,
    bytes: usize,
    stream: *mut HandleObject,
) -> c_int {
    entry(|| {
        let address = address.filter(|_| bytes > 0).ok_or(BAD_PARAM)?;
        // SAFETY: the caller holds the object.
        let (gpu, stream) = unsafe { AnyStream::of(stream) }?.on(required_gpu(ordinal)?)?;
        let _entered = gpu.enter()?;
        let allocated = gpu.runtime.allocate_on(stream, bytes).map_err(Failure::from);
        *address = allocated.map_err(|_| Failure(ERR_OUT_OF_RESOURCE))?;
        Ok(())
    })
}

pub unsafe extern "C" fn mem_release_stream(ordinal: c_int, address: usize, stream: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let stream = unsafe { AnyStream::of(stream) }?;
        if address == 0 {
            return check_device(ordinal);
        }
        let (gpu, stream) = stream.on(Gpu::of(&allocation_at(ordinal, address)?)?)?;
        let _entered = gpu.enter()?;
        Ok(gpu.runtime.free_on(stream, address)?)
    })
}
