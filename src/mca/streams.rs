//! The accelerator module's streams and events. ob1 makes hundreds inside MPI_Init, before the application has chosen a
//! device, so each gets its handle at its first use.

use super::accelerator::{BAD_PARAM, Failure, Outcome, Transfer, check_device, chosen_gpu, copy_with_stand_in, entry};
use super::hooks::Installed;
use crate::device::{self, Event, Gpu, Runtime, Stream};
use crate::ompi::abi::*;
use crate::ompi::object::Subclass;
use crate::ompi::{self, Ompi};
use parking_lot::Mutex;
use std::ffi::c_int;

/// A runtime's handle, once there is one.
struct Lazy<Handle: Copy> {
    made: Mutex<Option<(&'static Gpu, Handle)>>,
    destroy: fn(&dyn Runtime, Handle) -> device::Result<()>,
}

impl<Handle: Copy> Lazy<Handle> {
    fn new(destroy: fn(&dyn Runtime, Handle) -> device::Result<()>) -> Self {
        Lazy { made: Mutex::new(None), destroy }
    }

    /// A handle does not survive a reset of its device.
    fn get(&self) -> Option<(&'static Gpu, Handle)> {
        self.made.lock().filter(|(gpu, _)| gpu.is_alive())
    }

    /// Makes the handle on `gpu`, unless there is one that `suits`.
    fn get_or_make(
        &self,
        gpu: &'static Gpu,
        suits: impl Fn(&Gpu) -> bool,
        make: fn(&dyn Runtime) -> device::Result<Handle>,
    ) -> Outcome<(&'static Gpu, Handle)> {
        let mut made = self.made.lock();
        if let Some(usable) = made.filter(|(old, _)| old.is_alive() && suits(old)) {
            return Ok(usable);
        }
        self.discard(made.take());
        let _entered = gpu.enter()?;
        Ok(*made.insert((gpu, make(gpu.runtime)?)))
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
        self.discard(self.made.lock().take());
    }
}

struct StreamState {
    ordinal: c_int,
    stream: Lazy<Stream>,
    /// ob1 makes its first stream after the BTLs are chosen and releases it before they close.
    _hooks: Option<Installed>,
}

static STREAMS: Subclass<StreamState> = Subclass::new(c"ferry_stream_t");
static EVENTS: Subclass<Lazy<Event>> = Subclass::new(c"ferry_event_t");

fn create(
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
        let stream = Lazy::new(|runtime, stream| runtime.destroy_stream(stream));
        // SAFETY: the parent is always the stream class.
        unsafe {
            STREAMS.create(ompi, ompi.stream_class, StreamState { ordinal, stream, _hooks: Installed::once(ompi) })
        }
    })
}

pub extern "C" fn create_event(ordinal: c_int, event: Option<&mut *mut HandleObject>) -> c_int {
    // SAFETY: the parent is always the event class.
    create(ordinal, event, |ompi| unsafe {
        EVENTS.create(ompi, ompi.event_class, Lazy::new(|runtime, event| runtime.destroy_event(event)))
    })
}

pub unsafe extern "C" fn record_event(ordinal: c_int, event: *mut HandleObject, stream: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds both objects.
        let (event, state) =
            unsafe { EVENTS.value(event.cast()).zip(STREAMS.value(stream.cast())) }.ok_or(BAD_PARAM)?;
        check_device(ordinal)?;
        let Some((gpu, stream)) = state.stream.get() else {
            // Nothing has been put on the stream, so the event has happened.
            event.discard(event.made.lock().take());
            return Ok(());
        };
        let (_, event) = event.get_or_make(gpu, |old| std::ptr::eq(old, gpu), |runtime| runtime.create_event())?;
        let _entered = gpu.enter()?;
        Ok(gpu.runtime.record_event(event, stream)?)
    })
}

pub unsafe extern "C" fn query_event(ordinal: c_int, event: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let event = unsafe { EVENTS.value(event.cast()) }.ok_or(BAD_PARAM)?;
        check_device(ordinal)?;
        let Some((gpu, event)) = event.get() else { return Ok(()) };
        let _entered = gpu.enter()?;
        gpu.runtime.has_happened(event)?.then_some(()).ok_or(Failure(ERR_RESOURCE_BUSY))
    })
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
        let state = unsafe { STREAMS.value(stream.cast()) }.ok_or(BAD_PARAM)?;
        // SAFETY: the caller gives valid buffers.
        if let Some(copied) = unsafe { copy_with_stand_in(to, from, bytes) } {
            return copied;
        }
        let transfer = Transfer::check([to_ordinal, from_ordinal], to, from, direction)?;
        let gpu = if state.ordinal == NO_DEVICE_ID { transfer.gpu()? } else { chosen_gpu(state.ordinal)? };
        let Some(gpu) = gpu.or(state.stream.get().map(|(gpu, _)| gpu)) else {
            // SAFETY: the caller gives valid buffers. Both are on the host, and no earlier work is there to wait for.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) };
            return Ok(());
        };
        let (gpu, stream) = state.stream.get_or_make(gpu, |_| true, |runtime| runtime.create_stream())?;
        let _entered = gpu.enter()?;
        transfer.count(bytes);
        // SAFETY: the caller keeps the buffers valid until a later event has happened.
        Ok(unsafe { gpu.runtime.copy_async(to, from, bytes, stream) }?)
    })
}
