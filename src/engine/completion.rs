//! The end of queued work, on any GPU of the node.

use super::Engine;
use crate::device::{Error, Result};
use crate::shm::{Attached, Flags, MOST_ENGINES, Process, SegmentKey, Sequence, Status};
use bytemuck::{Pod, Zeroable};

pub struct Completion {
    issuer: Issuer,
    sequence: Sequence,
}

enum Issuer {
    Own(&'static Engine),
    /// With the index of its engine.
    Peer(Attached<Process>, usize),
}

/// A completion as other processes can use it. All zero stands for none.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SharedCompletion {
    pub owner: SegmentKey,
    engine: usize,
    sequence: Sequence,
}

impl SharedCompletion {
    pub fn get(self) -> Option<SharedCompletion> {
        (self.owner.0 != 0).then_some(self)
    }

    /// `None` if it is corrupt.
    #[inline]
    pub fn attach(&self, owner: Attached<Process>) -> Option<Completion> {
        (self.engine < MOST_ENGINES)
            .then(|| Completion { issuer: Issuer::Peer(owner, self.engine), sequence: self.sequence })
    }
}

impl Completion {
    #[inline]
    pub(super) fn new(engine: &'static Engine, sequence: Sequence) -> Completion {
        Completion { issuer: Issuer::Own(engine), sequence }
    }

    #[inline]
    pub fn flags(&self) -> &Flags {
        match &self.issuer {
            Issuer::Own(engine) => engine.queue().flags,
            Issuer::Peer(process, index) => &process.flags[*index],
        }
    }

    #[inline]
    pub fn sequence(&self) -> Sequence {
        self.sequence
    }

    #[inline]
    pub fn status(&self) -> Status {
        if let Issuer::Own(engine) = self.issuer {
            engine.retire_events(self.sequence.flag);
        }
        self.flags().status(self.sequence)
    }

    /// Whether the work succeeded, once it has ended.
    #[inline]
    pub fn outcome(&self) -> Option<bool> {
        Some(self.status()).filter(|status| *status != Status::Pending).map(|status| status == Status::Done)
    }

    /// Blocks, for this process's own work that depends on nothing else.
    pub fn wait(&self) -> Result<()> {
        super::flush();
        for polls in (1_u64..).take_while(|_| self.outcome().is_none()) {
            if polls.is_multiple_of(1024) {
                super::check_health();
                std::thread::yield_now();
            }
        }
        (self.outcome() == Some(true))
            .then_some(())
            .ok_or_else(|| Error::Unavailable("a copy on its device failed".into()))
    }

    /// In a process without a segment it stands for none.
    #[inline]
    pub fn share(&self) -> SharedCompletion {
        let (owner, engine) = match &self.issuer {
            Issuer::Own(engine) => (Process::own().map_or(SegmentKey(0), Attached::key), engine.index),
            Issuer::Peer(process, index) => (process.key(), *index),
        };
        SharedCompletion { owner, engine, sequence: self.sequence }
    }
}
