//! The work that the application has put on the default stream before a call, and not waited for.

use crate::engine::{Completion, Engine, SharedCompletion};
use crate::{settings, warn};
use arrayvec::ArrayVec;

/// Further GPUs of one call are waited for at once.
const MOST_GPUS: usize = 2;

#[derive(Default)]
pub struct EarlierWork {
    completions: ArrayVec<Completion, MOST_GPUS>,
    last_engine: Option<&'static Engine>,
    has_failed: bool,
}

impl EarlierWork {
    pub fn on(engines: impl IntoIterator<Item = &'static Engine>) -> EarlierWork {
        let mut work = EarlierWork::default();
        if EarlierWork::is_awaited() {
            engines.into_iter().for_each(|engine| work.add(engine));
        }
        work
    }

    #[inline]
    pub fn is_awaited() -> bool {
        settings::AWAIT_DEFAULT_STREAM.or_auto(true)
    }

    fn add(&mut self, engine: &'static Engine) {
        if self.last_engine.replace(engine) == Some(engine) || engine.is_default_stream_busy() == Some(false) {
            return;
        }
        if let Some(Ok(completion)) = (!self.completions.is_full()).then(|| engine.default_stream_completion()) {
            self.completions.push(completion);
            super::note_gpu_use(engine);
            super::flush();
        } else if let Err(error) = engine.await_default_stream() {
            warn!("the default stream cannot be waited for: {error}. Look for a fault in an earlier kernel.");
            self.has_failed = true;
        }
    }

    /// For other ranks and their GPUs to wait for, if one completion stands for all of it.
    pub fn completion(&self) -> Option<SharedCompletion> {
        match &self.completions[..] {
            [only] if !self.has_failed => only.share().get(),
            _ => None,
        }
    }

    /// Whether it succeeded, once it has ended.
    pub fn outcome(&self) -> Option<bool> {
        let has_failed =
            || self.has_failed || self.completions.iter().any(|completion| completion.flags().has_failed());
        self.completions.iter().all(|completion| completion.outcome().is_some()).then(|| !has_failed())
    }
}
