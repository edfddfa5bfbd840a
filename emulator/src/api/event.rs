//! Events.

use crate::call::{Out, api};
use crate::error::{Error, require};
use crate::event::{EVENTS, Event, Recording};
use crate::handles::Handle;
use crate::settings::SETTINGS;
use crate::stream::{Stream, ready_if};

api! { Runtime:
    fn hipEventCreate(out: Out<Handle>) {
        out.set_with(|| Ok(EVENTS.insert(Event::new(0)?)))
    }

    fn hipEventCreateWithFlags(out: Out<Handle>, flags: u32) {
        out.set_with(|| Ok(EVENTS.insert(Event::new(flags)?)))
    }

    fn hipEventDestroy(event: Handle) {
        EVENTS.remove(event).map(drop)
    }

    fn hipEventRecord(event: Handle, stream: Handle) {
        EVENTS.get(event)?.record(&*Stream::get(stream)?)
    }

    fn hipEventQuery(event: Handle) {
        ready_if(EVENTS.get(event)?.latest().is_none_or(|recording| recording.is_reached()))
    }

    fn hipEventSynchronize(event: Handle) {
        EVENTS.get(event)?.latest().iter().for_each(Recording::wait);
        Ok(())
    }

    fn hipEventElapsedTime(milliseconds: Out<f32>, start: Handle, stop: Handle) {
        let (start, stop) = (EVENTS.get(start)?.time()?, EVENTS.get(stop)?.time()?);
        // Each difference saturates at zero, so at most one of them counts.
        milliseconds.set(1e3 * ((stop - start).as_secs_f32() - (start - stop).as_secs_f32()))
    }

    fn hipStreamWaitEvent(stream: Handle, event: Handle, flags: u32) {
        require(flags == 0, Error::INVALID_VALUE)?;
        let stream = Stream::get(stream)?;
        match EVENTS.get(event)?.latest() {
            // Up to ROCm 6 it is the host that waits for an interprocess event.
            Some(recording @ Recording::Shared(..)) if SETTINGS.rocm < 7 => recording.wait(),
            Some(recording) => _ = stream.enqueue(move || recording.wait())?,
            None => {}
        }
        Ok(())
    }
}
