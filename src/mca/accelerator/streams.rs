//! The accelerator module's streams. ob1 makes its streams and hundreds of events inside MPI_Init, before the application
//! has chosen a device, so each gets its handle at its first use.

use super::entry::*;
use super::memory::{copy, ends};
use crate::device::{self, Runtime, Stream};
use crate::engine::{Engine, pieces};
use crate::mca::ordered;
use crate::mca::{hooks::Installed, stand_in::is_stand_in, support};
use crate::ompi::abi::*;
use crate::ompi::{self, Ompi};
use crate::ompi::{interposed, object::Subclass};

use parking_lot::Mutex;
use std::ffi::c_int;

/// The most device memory that an overlapping move on a stream borrows.
const MOVE_SCRATCH_BYTES: usize = 16 << 20;

/// A runtime's handle, once there is one.
pub struct Lazy<Handle: Copy> {
    made: Mutex<Option<(&'static Engine, Handle)>>,
    destroy: fn(&dyn Runtime, Handle) -> device::Result<()>,
}

impl<Handle: Copy> Lazy<Handle> {
    pub fn new(destroy: fn(&dyn Runtime, Handle) -> device::Result<()>) -> Self {
        Lazy { made: Mutex::new(None), destroy }
    }

    /// A handle does not survive a reset of its device.
    pub fn get(&self) -> Option<(&'static Engine, Handle)> {
        self.made.lock().filter(|(engine, _)| engine.is_alive())
    }

    /// Makes the handle on `engine`, unless there is one that `suits`.
    pub fn get_or_make(
        &self,
        engine: &'static Engine,
        suits: impl Fn(&Engine) -> bool,
        make: impl FnOnce(&dyn Runtime) -> device::Result<Handle>,
    ) -> Outcome<(&'static Engine, Handle)> {
        let mut made = self.made.lock();
        if let Some(usable) = made.filter(|(old, _)| old.is_alive() && suits(old)) {
            return Ok(usable);
        }
        self.discard(made.take());
        let _entered = engine.enter()?;
        Ok(*made.insert((engine, make(engine.runtime)?)))
    }

    pub fn forget(&self) {
        self.discard(self.made.lock().take());
    }

    fn discard(&self, made: Option<(&'static Engine, Handle)>) {
        if let Some((engine, handle)) = made.filter(|(engine, _)| engine.is_alive()) {
            // At worst a handle leaks.
            let _ = engine.enter().and_then(|_entered| (self.destroy)(engine.runtime, handle));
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
    pub fn if_used(self, ordinal: c_int) -> Outcome<Option<(&'static Engine, Stream)>> {
        match self {
            AnyStream::Default => Ok(chosen_engine(ordinal)?.map(|engine| (engine, Stream::default()))),
            AnyStream::Created(state) => Ok(state.stream.get()),
        }
    }

    /// A stream that has no GPU yet, and was not created for one, takes this one.
    pub fn on(self, engine: &'static Engine) -> Outcome<(&'static Engine, Stream)> {
        let AnyStream::Created(state) = self else { return Ok((engine, Stream::default())) };
        let engine = if state.ordinal == NO_DEVICE_ID { engine } else { required_engine(state.ordinal)? };
        state.stream.get_or_make(engine, |_| true, |runtime| runtime.create_stream())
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
        // smcuda makes a stream too, while the BTLs are still being chosen.
        let chosen = Some(ompi).filter(|ompi| ompi.has_chosen_btls()).inspect(|ompi| support::declare(ompi));
        let stream = Lazy::new(|runtime, stream| runtime.destroy_stream(stream));
        // SAFETY: the parent is always the stream class.
        unsafe {
            STREAMS.create(
                ompi,
                ompi.stream_class,
                StreamState { ordinal, stream, _hooks: chosen.and_then(Installed::once) },
            )
        }
    })
}

pub unsafe extern "C" fn sync_stream(stream: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let used = unsafe { AnyStream::of(stream) }?.if_used(NO_DEVICE_ID)?;
        Ok(used.map_or(Ok(()), |(engine, stream)| engine.call(|runtime| runtime.synchronize(stream)))?)
    })
}

/// The ends may overlap, so it serves as `mem_copy_async` too.
pub unsafe extern "C" fn mem_move_async(
    to_ordinal: c_int,
    from_ordinal: c_int,
    to: usize,
    from: usize,
    bytes: usize,
    stream: *mut HandleObject,
    direction: c_int,
) -> c_int {
    entry(|| {
        if ordered::refuse_write(to) {
            return Ok(());
        }
        // SAFETY: the caller holds the object, and gives valid buffers.
        let (stream, ends) =
            unsafe { (AnyStream::of(stream)?, ends([to_ordinal, from_ordinal], to, from, bytes, direction)?) };
        let ([target, source], overlaps) = (ends.each_ref().map(|end| end.engine()), to.abs_diff(from) < bytes);
        let used = match target.or(source) {
            _ if is_stand_in(to) || is_stand_in(from) => None,
            Some(engine) => Some(stream.on(engine)?),
            None => stream.if_used(NO_DEVICE_ID)?,
        };
        let Some((engine, stream)) = used else { return copy(&ends) };
        let (_entered, runtime, piece) = (engine.enter()?, engine.runtime, bytes.min(MOVE_SCRATCH_BYTES));
        // SAFETY: the caller keeps the buffers valid until a later event has happened.
        let queue = |to, from, bytes| unsafe { runtime.copy_async(to, from, bytes, stream) };
        if !overlaps && queue(to, from, bytes).is_ok() {
            super::memory::count_staged(if target.is_some() == source.is_some() { 0 } else { bytes });
            return Ok(());
        }
        if overlaps
            && target.is_some()
            && let Ok(scratch) = runtime.allocate_on(stream, piece)
        {
            let pass = |(at, bytes)| queue(scratch, from + at, bytes).and_then(|()| queue(to + at, scratch, bytes));
            return Ok(pieces(to, from, bytes, piece).try_for_each(pass).and(runtime.free_on(stream, scratch))?);
        }
        // The copy is made now, after the stream's earlier work.
        runtime.synchronize(stream)?;
        copy(&ends)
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
        let (engine, stream) = unsafe { AnyStream::of(stream) }?.on(required_engine(ordinal)?)?;
        let _entered = engine.enter()?;
        let allocated = engine.runtime.allocate_on(stream, bytes).map_err(Failure::from);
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
        let (engine, stream) = stream.on(Engine::of(&allocation_at(ordinal, address)?)?)?;
        Ok(engine.call(|runtime| runtime.free_on(stream, address))?)
    })
}
