//! The work that the application has put on the default stream before a call, and not waited for.

use super::{Completion, Watch, with_node};
use crate::device::{Gpu, Status};
use crate::{settings, warn};
use arrayvec::ArrayVec;

/// Further GPUs of one call are waited for at once.
const MOST_GPUS: usize = 2;

#[derive(Default)]
pub struct EarlierWork {
    marks: ArrayVec<(Completion, Watch), MOST_GPUS>,
    last_gpu: Option<&'static Gpu>,
    has_failed: bool,
}

impl EarlierWork {
    pub fn on(gpus: impl IntoIterator<Item = &'static Gpu>) -> EarlierWork {
        let mut work = EarlierWork::default();
        if EarlierWork::is_awaited() {
            gpus.into_iter().for_each(|gpu| work.add(gpu));
        }
        work
    }

    #[inline]
    pub fn is_awaited() -> bool {
        settings::AWAIT_DEFAULT_STREAM.or_auto(true)
    }

    fn add(&mut self, gpu: &'static Gpu) {
        let is_known = self.last_gpu.replace(gpu).is_some_and(|last| std::ptr::eq(last, gpu));
        if is_known || !gpu.runtime.shares_memory() || gpu.is_default_stream_busy() == Some(false) {
            return;
        }
        let mark = || {
            with_node(|node| {
                let completion = node.mark_default_stream(gpu).ok()?;
                Some((completion, node.find(&completion)?))
            })
        };
        if let Some(mark) = (!self.marks.is_full()).then(mark).flatten().flatten() {
            self.marks.push(mark);
        } else if let Err(error) = gpu.await_default_stream() {
            warn!("the default stream cannot be waited for: {error}. Look for a fault in an earlier kernel.");
            self.has_failed = true;
        }
    }

    /// For other ranks and their GPUs to wait for, if one completion stands for all of it.
    pub fn completion(&self) -> Option<Completion> {
        match &self.marks[..] {
            [(only, _)] if !self.has_failed => Some(*only),
            _ => None,
        }
    }

    /// Whether it succeeded, once it has ended.
    pub fn outcome(&self) -> Option<bool> {
        let mut watches = self.marks.iter().map(|(_, watch)| watch);
        watches
            .clone()
            .all(|watch| watch.status() != Status::Pending)
            .then(|| !self.has_failed && !watches.any(Watch::has_failed))
    }
}
