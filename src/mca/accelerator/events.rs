//! The accelerator module's events, which like streams get their handles at their first use.

use super::entry::{BAD_PARAM, Failure, Outcome, check_device, chosen_engine, entry, required_engine};
use super::streams::{AnyStream, Lazy, create};
use crate::device::{self, Event, Runtime};
use crate::engine::Engine;
use crate::ompi::abi::*;
use crate::ompi::{interposed, object::Subclass};
use std::ffi::c_int;

pub struct EventState {
    ordinal: c_int,
    event: Lazy<Event>,
    /// Other processes may hold the handle, so it is never replaced.
    is_shared: bool,
}

/// An event opened from another process lives in the caller's storage, which has room for one pointer.
pub static EVENTS: Subclass<Box<EventState>> = Subclass::in_last_field(interposed::EVENT_CLASS);

impl EventState {
    fn new(ordinal: c_int, is_shared: bool) -> Box<Self> {
        Box::new(EventState { ordinal, event: Lazy::new(|runtime, event| runtime.destroy_event(event)), is_shared })
    }

    /// Another process's event, which `open` makes on the GPU in use.
    pub fn opened(open: impl FnOnce(&dyn Runtime) -> device::Result<Event>) -> Outcome<Box<Self>> {
        let state = EventState::new(NO_DEVICE_ID, true);
        state.event.get_or_make(required_engine(NO_DEVICE_ID)?, |_| true, open)?;
        Ok(state)
    }

    /// The handle of an event that was created for sharing.
    pub fn shared(&self) -> Outcome<(&'static Engine, Event)> {
        if !self.is_shared {
            return Err(BAD_PARAM);
        }
        self.event.get().map_or_else(|| self.on(required_engine(self.ordinal)?), Ok)
    }

    fn on(&self, engine: &'static Engine) -> Outcome<(&'static Engine, Event)> {
        let make = |runtime: &dyn Runtime| match self.is_shared {
            true => runtime.ipc()?.create_shared_event(),
            false => runtime.create_event(),
        };
        self.event.get_or_make(engine, |old| self.is_shared || std::ptr::eq(old, engine), make)
    }

    /// # Safety
    /// The caller holds the object, if there is one.
    pub unsafe fn of<'a>(event: *mut HandleObject) -> Outcome<&'a EventState> {
        // SAFETY: the caller's promise.
        Ok(unsafe { EVENTS.value(event.cast()) }.ok_or(BAD_PARAM)?)
    }
}

/// 5.0's entry.
pub extern "C" fn create_local_event(ordinal: c_int, event: Option<&mut *mut HandleObject>) -> c_int {
    create_event(ordinal, event, false)
}

pub extern "C" fn create_event(ordinal: c_int, event: Option<&mut *mut HandleObject>, is_shared: bool) -> c_int {
    // SAFETY: the parent is always the event class.
    create(ordinal, event, |ompi| unsafe { EVENTS.create(ompi, ompi.event_class, EventState::new(ordinal, is_shared)) })
}

pub unsafe extern "C" fn record_event(ordinal: c_int, event: *mut HandleObject, stream: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds both objects.
        let (state, stream) = unsafe { (EventState::of(event)?, AnyStream::of(stream)?) };
        check_device(ordinal)?;
        let shared = state.event.get().filter(|_| state.is_shared);
        let used = match shared {
            Some((engine, _)) => Some(stream.on(engine)?),
            None => stream.if_used(ordinal)?,
        };
        let Some((engine, stream)) = used else {
            // Nothing has been put on the stream, so the event has happened.
            state.event.forget();
            return Ok(());
        };
        let (_, event) = state.on(engine)?;
        Ok(engine.call(|runtime| runtime.record_event(event, stream))?)
    })
}

pub unsafe extern "C" fn query_event(ordinal: c_int, event: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds the object.
        let state = unsafe { EventState::of(event) }?;
        check_device(ordinal)?;
        let Some((engine, event)) = state.event.get() else { return Ok(()) };
        let _entered = engine.enter()?;
        engine.runtime.has_happened(event)?.then_some(()).ok_or(Failure(ERR_RESOURCE_BUSY))
    })
}

pub unsafe extern "C" fn wait_event(ordinal: c_int, event: *mut HandleObject, stream: *mut HandleObject) -> c_int {
    entry(|| {
        // SAFETY: the caller holds both objects.
        let (state, stream) = unsafe { (EventState::of(event)?, AnyStream::of(stream)?) };
        check_device(ordinal)?;
        let Some((owner, event)) = state.event.get() else { return Ok(()) };
        let (engine, stream) = stream.on(chosen_engine(ordinal)?.unwrap_or(owner))?;
        Ok(engine.call(|runtime| runtime.wait_for_event(stream, event))?)
    })
}
