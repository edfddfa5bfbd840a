//! Whether a GPU is idle, found without waiting for it.
//!
//! Loading a module, closing a mapping, freeing and unpinning all wait for every kernel of the process, and on CUDA hold up
//! its launches and copies meanwhile. A kernel that waits for a message would never end. So they are done only when the
//! GPU has just been seen idle.
//!
//! | While the GPU is busy | Instead |
//! |---|---|
//! | The copy kernel is not loaded yet | The runtime copies |
//! | The datatype kernel is not | The runtime copies rows |
//! | The reduction kernel is not | The CPU reduces, with the same source and so the same bits |
//! | A peer has freed mapped memory | It stays taken. A new allocation that has the old one's handle is staged |
//! | A peer's VMM chunks are not mapped yet, on HIP | The message is staged |
//!
//! | Runtime | How ferry sees that the GPU is idle |
//! |---|---|
//! | CUDA 12.5 or later, in a program that has made no graph | An event on the whole context, which would end a capture |
//! | CUDA otherwise | A thread unloads an empty module, the one waiting call that holds up nobody. Eight are loaded at an idle moment |
//! | HIP | A thread frees one byte |

use super::Engine;
use crate::device::{Device, Event, IdleProbes, Runtime};
use crate::settings;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// After a look in vain, which has cost its caller `idle_wait_us`.
const PAUSE: Duration = Duration::from_millis(50);
/// Where only an idle GPU can make sentinels, so many are kept. The pause grows fourfold with each that is spent.
const STOCK: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// Looks only now and then while the GPU is busy.
    Low,
    /// A peer may need its memory back as soon as this call returns.
    High,
}

/// Ends when the work that the device had at its start has ended.
enum Probe {
    Event(Event),
    /// A thread releases a sentinel, and then drops its end of this.
    Release(Receiver<()>),
}

impl Probe {
    fn ends_within(&self, runtime: &dyn Runtime, patience: Duration) -> bool {
        match self {
            Probe::Release(thread) => thread.recv_timeout(patience) != Err(RecvTimeoutError::Timeout),
            Probe::Event(event) => {
                let start = Instant::now();
                // A GPU that has failed runs nothing any more.
                let has_ended = || runtime.has_happened(*event).unwrap_or(true);
                while !has_ended() {
                    if start.elapsed() >= patience {
                        return false;
                    }
                }
                true
            }
        }
    }
}

#[derive(Default)]
pub struct Idleness {
    event: Option<Event>,
    /// `None` until there has been a chance to make them.
    stock: Option<Vec<usize>>,
    unfinished: Option<Probe>,
    next_look: Option<Instant>,
}

impl Engine {
    /// Where there is no way to look, it counts as idle. While another thread looks, it does not.
    pub fn is_idle(&self, urgency: Urgency) -> bool {
        let Ok((probes, _entered)) = self.runtime.idle_probes().and_then(|probes| Ok((probes, self.enter()?))) else {
            return true;
        };
        self.idleness.try_lock().is_some_and(|mut idleness| idleness.check(self, probes, urgency))
    }
}

impl Idleness {
    fn check(
        &mut self,
        &Engine { runtime, device, .. }: &Engine,
        probes: &'static dyn IdleProbes,
        urgency: Urgency,
    ) -> bool {
        let (is_urgent, patience) = (urgency == Urgency::High, Duration::from_micros(settings::IDLE_WAIT_US.get()));
        let is_early = self.next_look.is_some_and(|time| Instant::now() < time);
        let is_still_busy = |probe: &Probe| !probe.ends_within(runtime, Duration::ZERO);
        if (is_early && !(is_urgent && self.spent() < STOCK / 2)) || self.unfinished.as_ref().is_some_and(is_still_busy)
        {
            return false;
        }
        // The end of an older probe says nothing of work that was launched since.
        self.unfinished = None;
        match self.start(runtime, probes, device) {
            Some(probe) if !probe.ends_within(runtime, patience) => {
                (self.unfinished, self.next_look) =
                    (Some(probe), Some(Instant::now() + PAUSE * (1 << (2 * self.spent()))));
                return false;
            }
            None if self.spent() == STOCK && !is_urgent => return false,
            _ => self.next_look = None,
        }
        if probes.sentinels_need_idle_device() {
            let stock = self.stock.get_or_insert_default();
            stock.extend((stock.len()..STOCK).map_while(|_| probes.create_sentinel().ok()));
        }
        true
    }

    /// For a device that has just been idle. CUDA keeps its own work for a module on record until a device synchronise, and
    /// until then takes a microsecond longer to say that the default stream is idle.
    pub fn retire_work(&self, runtime: &dyn Runtime) {
        // Where the event is allowed, no capture can be under way.
        if self.event.is_some_and(|event| runtime.idle_probes().and_then(|it| it.record_device_event(event)).is_ok()) {
            let _ = runtime.synchronize_device();
        }
    }

    fn spent(&self) -> usize {
        self.stock.as_ref().map_or(0, |stock| STOCK - stock.len())
    }

    fn start(
        &mut self,
        runtime: &'static dyn Runtime,
        probes: &'static dyn IdleProbes,
        device: Device,
    ) -> Option<Probe> {
        let sentinel = if probes.sentinels_need_idle_device() {
            self.event = self.event.or_else(|| runtime.create_event().ok());
            if let Some(event) = self.event.filter(|event| probes.record_device_event(*event).is_ok()) {
                return Some(Probe::Event(event));
            }
            self.stock.as_mut()?.pop()?
        } else {
            probes.create_sentinel().ok()?
        };
        let (running, ended) = crossbeam_channel::bounded(0);
        let release = move || {
            // After a failure the call that follows waits, as it would have without this.
            let _ = runtime.enter(device).and_then(|_entered| probes.release_sentinel(sentinel));
            drop(running);
        };
        std::thread::Builder::new().name("ferry-idle".into()).spawn(release).ok().map(|_| Probe::Release(ended))
    }
}
