//! 6.0's entries for sharing memory and events between processes. They serve Open MPI's own components, such as smcuda;
//! ferry's own messages do not go through them. The caller provides each object's storage, and destructs it.

use super::entry::{BAD_PARAM, Failure, Outcome, allocation_at, check_device, entry, required_engine};
use super::events::{EVENTS, EventState};
use crate::device::{self, Backend, IpcHandle};
use crate::engine::{Engine, Release, Urgency};
use crate::ompi::abi::*;
use crate::ompi::{self, Ompi};
use crate::ompi::{interposed, object::Subclass};
use crate::settings;
use parking_lot::Mutex;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A memory handle's `dev_ptr`: the address at which it is open, or zero.
struct Mapping(AtomicUsize);

static MEMORY_HANDLES: Subclass<Mapping> = Subclass::in_last_field(interposed::MEMORY_HANDLE_CLASS);
static EVENT_HANDLES: Subclass<()> = Subclass::new(interposed::EVENT_HANDLE_CLASS);
/// The GPU on which each mapping was opened, for which its handle has no room.
static OPENED_ON: Mutex<Vec<(usize, &'static Engine, IpcHandle)>> = Mutex::new(Vec::new());

/// HIP can give a new allocation the handle of a freed one, and leaves these bytes unused. They carry the buffer's id, so
/// that such handles compare unequal.
const HIP_SPARE_BYTES: std::ops::RangeFrom<usize> = 56..;

impl Drop for Mapping {
    fn drop(&mut self) {
        let address = std::mem::take(self.0.get_mut());
        let opened = OPENED_ON.lock().extract_if(.., |(opened, ..)| *opened == address).next();
        if let Some((base, engine, handle)) = opened {
            engine.release_later(Release::Mapping { base, handle });
            engine.release_if_idle(Urgency::High);
        }
    }
}

/// Makes an object of `class` in the caller's storage.
///
/// # Safety
/// `place` is null or has room for the class that `parent` names.
unsafe fn construct<Value>(class: &Subclass<Value>, parent: &str, place: *mut Object, value: Value) -> Outcome {
    let find = |ompi: &'static Ompi| Some((ompi, ompi.symbol(parent)?));
    let (ompi, parent) = ompi::get().and_then(find).filter(|_| !place.is_null()).ok_or(BAD_PARAM)?;
    // SAFETY: the caller's promise, and each class has one parent.
    unsafe { class.construct(ompi, parent.cast(), place, value) };
    Ok(())
}

/// # Safety
/// `handle` is null or has room for a memory handle.
unsafe fn fill_memory_handle(handle: *mut IpcObject, bytes: IpcHandle) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        construct(&MEMORY_HANDLES, "opal_accelerator_ipc_handle_t_class", handle.cast(), Mapping(0.into()))?;
        ((*handle).size, (*handle).bytes) = (size_of_val(&bytes), bytes.0);
    }
    Ok(())
}

/// # Safety
/// `handle` is null or has room for an event handle.
unsafe fn fill_event_handle(handle: *mut IpcObject, bytes: IpcHandle) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        construct(&EVENT_HANDLES, "opal_accelerator_ipc_event_handle_t_class", handle.cast(), ())?;
        ((*handle).size, (*handle).bytes) = (size_of_val(&bytes), bytes.0);
    }
    Ok(())
}

pub extern "C" fn is_ipc_enabled() -> bool {
    settings::IPC.is_on()
}

/// The handle stands for the whole allocation, wherever in it the address lies.
pub unsafe extern "C" fn get_ipc_handle(ordinal: c_int, address: usize, handle: *mut IpcObject) -> c_int {
    entry(|| {
        let allocation = allocation_at(ordinal, address)?;
        let engine = Engine::of(&allocation)?;
        let mut bytes = engine.call(|runtime| runtime.ipc()?.export(allocation.base))?;
        if engine.runtime.backend() == Backend::Hip {
            bytes.0[HIP_SPARE_BYTES].copy_from_slice(&allocation.id.to_ne_bytes());
        }
        // SAFETY: the caller gives the storage.
        unsafe { fill_memory_handle(handle, bytes) }
    })
}

pub unsafe extern "C" fn import_ipc_handle(ordinal: c_int, bytes: Option<&IpcBytes>, handle: *mut IpcObject) -> c_int {
    entry(|| {
        check_device(ordinal)?;
        // SAFETY: the caller gives the storage.
        unsafe { fill_memory_handle(handle, IpcHandle(*bytes.ok_or(BAD_PARAM)?)) }
    })
}

pub unsafe extern "C" fn open_ipc_handle(ordinal: c_int, handle: *mut IpcObject, base: Option<&mut usize>) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let (mapping, base) = unsafe { MEMORY_HANDLES.value(handle.cast()) }.zip(base).ok_or(BAD_PARAM)?;
        if mapping.0.load(Relaxed) != 0 {
            return Err(Failure(ERR_WOULD_BLOCK));
        }
        // SAFETY: its class shows what it is.
        let mut bytes = IpcHandle(unsafe { (*handle).bytes });
        let engine = required_engine(ordinal)?;
        if engine.runtime.backend() == Backend::Hip {
            bytes.0[HIP_SPARE_BYTES].fill(0);
        }
        engine.release_if_idle(Urgency::High);
        if engine.is_closing(|closing| *closing == bytes) {
            return Err(Failure(ERR_WOULD_BLOCK));
        }
        *base = match engine.call(|runtime| runtime.ipc()?.open_mapping(&bytes)) {
            Err(device::Error::Call { code: device::driver::ALREADY_MAPPED, .. }) => Err(Failure(ERR_WOULD_BLOCK)),
            opened => opened.map_err(Failure::from),
        }?;
        OPENED_ON.lock().push((*base, engine, bytes));
        mapping.0.store(*base, Relaxed);
        Ok(())
    })
}

pub extern "C" fn compare_ipc_handles(first: Option<&IpcBytes>, second: Option<&IpcBytes>) -> c_int {
    first.zip(second).map_or(ERR_BAD_PARAM, |(first, second)| (first != second).into())
}

pub unsafe extern "C" fn get_ipc_event_handle(event: *mut HandleObject, handle: *mut IpcObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let (engine, event) = unsafe { EventState::of(event) }?.shared()?;
        let bytes = engine.call(|runtime| runtime.ipc()?.export_event(event))?;
        // SAFETY: the caller gives the storage.
        unsafe { fill_event_handle(handle, bytes) }
    })
}

pub unsafe extern "C" fn import_ipc_event_handle(bytes: Option<&IpcBytes>, handle: *mut IpcObject) -> c_int {
    // SAFETY: the caller gives the storage.
    entry(|| unsafe { fill_event_handle(handle, IpcHandle(*bytes.ok_or(BAD_PARAM)?)) })
}

pub unsafe extern "C" fn open_ipc_event_handle(handle: *mut IpcObject, event: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object, whose class shows what it is.
        let bytes = unsafe { EVENT_HANDLES.value(handle.cast()).map(|()| IpcHandle((*handle).bytes)) };
        let bytes = bytes.ok_or(BAD_PARAM)?;
        let state = EventState::opened(|runtime| runtime.ipc()?.open_event(&bytes))?;
        // SAFETY: the caller gives the storage.
        unsafe { construct(&EVENTS, "opal_accelerator_event_t_class", event.cast(), state) }
    })
}
