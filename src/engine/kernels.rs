//! An engine's kernels, each loaded at its first use.

use super::{Engine, Urgency};
use crate::device::{Error, Function, Grid, Result, Stream, bytes_of, kernels};
use crate::{explain, settings, stats};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};

#[derive(Clone, Copy)]
pub enum Kernel {
    Copy,
    Pack,
    Reduce,
    Steps,
    /// It is loaded with `Steps`.
    FewSteps,
}

#[derive(Default)]
pub(super) struct Loaded {
    functions: [OnceLock<Result<Function>>; 5],
    is_loading: [AtomicBool; 5],
}

impl Engine {
    /// After `Error::Busy` it is worth asking again: the GPU was not idle, or another thread is loading the kernel.
    #[inline]
    pub fn kernel(&self, kernel: Kernel) -> Result<Function> {
        self.kernels.functions[kernel as usize].get().cloned().unwrap_or_else(|| self.load_once(kernel))
    }

    #[inline]
    pub fn has_loaded(&self, kernel: Kernel) -> bool {
        matches!(self.kernels.functions[kernel as usize].get(), Some(Ok(_)))
    }

    #[cold]
    fn load_once(&self, kernel: Kernel) -> Result<Function> {
        let (kept, is_loading) = (&self.kernels.functions[kernel as usize], &self.kernels.is_loading[kernel as usize]);
        if is_loading.swap(true, Acquire) {
            return Err(Error::Busy);
        }
        let loaded = self.load(kernel);
        match &loaded {
            Err(Error::Busy) => is_loading.store(false, Release),
            _ => _ = kept.set(loaded.clone()),
        }
        loaded
    }

    fn load(&self, kernel: Kernel) -> Result<Function> {
        let (source, name, fallback) = match kernel {
            Kernel::Copy => (&kernels::COPY, c"copy_ring", "the runtime makes every copy"),
            Kernel::Pack => (&kernels::PACK, c"pack_copy", "datatypes take one copy a block"),
            Kernel::Reduce => (&kernels::REDUCE, c"reduce", "reductions are staged"),
            Kernel::Steps | Kernel::FewSteps => {
                (&kernels::STEPS, c"run_steps", "ordered calls wait for their stream, and some reductions are staged")
            }
        };
        if !settings::KERNELS.is_on() {
            return Err(Error::Unsupported("run ferry's kernels under accelerator_ferry_kernels=0"));
        }
        // Twice, since the compiler takes long enough for another thread to launch something.
        let require_idle = || self.is_idle(Urgency::Low).then_some(()).ok_or(Error::Busy);
        let loaded = self.call(|runtime| {
            self.can_keep_handles().then_some(()).ok_or_else(|| Error::Unavailable("the device is full".into()))?;
            let image = require_idle().and_then(|()| runtime.compile(source))?;
            let module = require_idle().and_then(|()| runtime.load_module(image))?;
            let function = runtime.find_kernel(module, name)?;
            if matches!(kernel, Kernel::Steps) {
                let _ = self.kernels.functions[Kernel::FewSteps as usize]
                    .set(Ok(runtime.find_kernel(module, c"run_few_steps")?));
            }
            self.idleness.try_lock().inspect(|idleness| idleness.retire_work(runtime));
            Ok(function)
        });
        if let Some(error) = loaded.as_ref().err().filter(|error| !matches!(error, Error::Busy)) {
            explain!("{fallback}, since the {} kernel is not usable: {error}", source.name);
        }
        loaded
    }

    /// # Safety
    /// `Args` is the struct that the kernel takes, and the memory that it names stays valid while the kernel runs.
    pub(super) unsafe fn launch<Args>(&self, kernel: Kernel, grid: Grid, args: &Args, stream: Stream) -> Result<()> {
        let function = self.kernel(kernel)?;
        stats::LAUNCHES.add(1);
        // SAFETY: the caller's promise.
        self.call(|runtime| unsafe { runtime.launch(function, grid, bytes_of(args), stream) })
    }
}
