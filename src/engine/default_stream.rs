//! The application's default stream, as far as it can be asked and waited for beside a graph capture.

use super::Engine;
use crate::device::{Allocation, Result, Stream};
use crate::settings;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

impl Engine {
    /// Makes sure that what the application has copied to an allocation has arrived.
    #[inline]
    pub(super) fn prepare_for(&self, allocation: &Allocation) -> Result<()> {
        /// Recent buffer ids. Forgetting one only repeats the work.
        static PREPARED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];
        let slot = &PREPARED[allocation.id as usize % PREPARED.len()];
        if slot.load(Relaxed) != allocation.id
            && self.call(|runtime| runtime.default_stream().map(|it| it.make_copies_synchronous(allocation))).is_ok()
        {
            slot.store(allocation.id, Relaxed);
        }
        if settings::AWAIT_DEFAULT_STREAM.or_auto(false) { self.await_default_stream() } else { Ok(()) }
    }

    /// Never true again once it has been false, since another thread could begin its next capture just after the question.
    fn may_use_default_stream(&self) -> bool {
        if self.runtime.default_stream().is_ok_and(|stream| !stream.is_usable()) {
            self.captures_blocking_streams.store(true, Relaxed);
        }
        !self.captures_blocking_streams.load(Relaxed)
    }

    /// Whether the default stream or a blocking one has unfinished work. `None` if that cannot be asked.
    pub fn is_default_stream_busy(&self) -> Option<bool> {
        if self.runtime.default_stream().is_err() {
            return Some(false);
        }
        let _entered = self.enter().ok()?;
        self.may_use_default_stream().then(|| self.runtime.is_stream_idle(Stream::default()).ok())?.map(|idle| !idle)
    }

    /// Blocks until the default stream's work so far has ended.
    pub fn await_default_stream(&self) -> Result<()> {
        self.call(|runtime| {
            if self.may_use_default_stream() {
                return runtime.synchronize(Stream::default());
            }
            let (stream, event) = (runtime.default_stream()?.create_blocking_stream()?, runtime.create_event()?);
            let waited = runtime.record_event(event, stream).and_then(|()| runtime.synchronize(stream));
            waited.and(runtime.destroy_event(event)).and(runtime.destroy_stream(stream))
        })
    }
}
