//! Resources whose release waits for the whole device, and so is put off until that is idle.

use super::{Engine, Urgency};
use crate::device::IpcHandle;
use crate::explain;

pub enum Release {
    Mapping {
        base: usize,
        handle: IpcHandle,
    },
    Chunks {
        base: usize,
        bytes: usize,
    },
    /// With whatever keeps the pages mapped until then.
    Pinned(usize, Box<dyn Send>),
}

impl Engine {
    /// It happens at a later `release_if_idle`.
    pub fn release_later(&self, release: Release) {
        if self.is_alive() {
            self.unreleased.lock().push(release);
        }
    }

    pub fn release_if_idle(&self, urgency: Urgency) {
        if self.unreleased.lock().is_empty() || (self.is_alive() && !self.is_idle(urgency)) {
            return;
        }
        let due = std::mem::take(&mut *self.unreleased.lock());
        let Some(Ok(_entered)) = self.is_alive().then(|| self.enter()) else { return };
        for release in due {
            let released = match &release {
                Release::Mapping { base, .. } => self.runtime.ipc().and_then(|ipc| ipc.close_mapping(*base)),
                Release::Chunks { base, bytes } => self.runtime.vmm().and_then(|vmm| vmm.unmap_chunks(*base, *bytes)),
                Release::Pinned(address, _) => self.runtime.pinning().and_then(|it| it.unpin(*address)),
            };
            released.unwrap_or_else(|error| explain!("some memory stays taken: {error}"));
        }
    }

    /// Whether a mapping whose handle fulfils `condition` waits to be closed.
    pub fn is_closing(&self, condition: impl Fn(&IpcHandle) -> bool) -> bool {
        self.unreleased
            .lock()
            .iter()
            .any(|release| matches!(release, Release::Mapping { handle, .. } if condition(handle)))
    }
}

pub fn release_on_idle_gpus(urgency: Urgency) {
    Engine::all().for_each(|engine| engine.release_if_idle(urgency));
}
