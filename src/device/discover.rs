//! Finds the runtime that the application uses. Inside an MPI job ferry loads none itself: allocations are known
//! only to the copy of the library that made them.

use super::cuda::Cuda;
use super::driver::{Driver, Lookup, NOT_MINE};
use super::hip::Hip;
use super::known_host;
use super::opencl::OpenCl;
use super::runtime::{Allocation, Backend, Error, Result, Runtime};
use super::unanswered::require_host_memory;
use crate::{explain, loaded, settings, warn};
use libloading::os::unix::Library;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

/// The runtime that first owned a buffer.
static IN_USE: OnceLock<&'static dyn Runtime> = OnceLock::new();
/// OpenCL is never looked for: its presence says nothing of any address, until the application attaches a context.
const SOUGHT: [Backend; 2] = [Backend::Hip, Backend::Cuda];
/// For each of those whose library is loaded: its runtime, if usable.
static CANDIDATES: [OnceLock<Option<&'static dyn Runtime>>; SOUGHT.len()] = [const { OnceLock::new() }; _];
/// Why a runtime that is loaded cannot be asked.
static UNUSABLE: OnceLock<Error> = OnceLock::new();
static SEARCHED_GENERATION: AtomicU64 = AtomicU64::new(NEVER_SEARCHED);
const NEVER_SEARCHED: u64 = u64::MAX;
/// Lets a process without a GPU runtime answer for any address in three loads. It only grows, so threads cannot undo it.
static FINDING: AtomicU8 = AtomicU8::new(0);
const NO_RUNTIME: u8 = 1;
const SOME_RUNTIME: u8 = 2;

fn library_names(backend: Backend) -> (&'static str, &'static [&'static str]) {
    match backend {
        Backend::Hip => {
            let versioned = &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];
            ("libamdhip64", versioned)
        }
        Backend::Cuda => ("libcuda.so", &["libcuda.so.1"]),
        Backend::OpenCl => unreachable!("OpenCl::get finds its own library"),
    }
}

fn bind(backend: Backend, lookup: Lookup, path: PathBuf) -> Result<&'static dyn Runtime> {
    Ok(match backend {
        Backend::Hip => Box::leak(Box::new(Driver::<Hip>::load(lookup, path)?)),
        Backend::Cuda => Box::leak(Box::new(Driver::<Cuda>::load(lookup, path)?)),
        Backend::OpenCl => OpenCl::get()?,
    })
}

fn bind_loaded(backend: Backend) -> Option<Result<&'static dyn Runtime>> {
    #[cfg(feature = "link-hip")]
    if backend == Backend::Hip {
        let path = loaded::library(library_names(backend).0).map(|(_, path)| path);
        return Some(bind(backend, &super::linked_hip::lookup, path.unwrap_or_default()));
    }
    let (library, path) = loaded::library(library_names(backend).0)?;
    let library = std::mem::ManuallyDrop::new(library);
    Some(bind(backend, &|name| loaded::symbol(&library, name), path))
}

/// Loads a runtime from the library path, for tools that are their own application.
pub fn load(backend: Backend) -> Result<&'static dyn Runtime> {
    if backend == Backend::OpenCl {
        return Ok(OpenCl::get()?);
    }
    let names = library_names(backend).1;
    // SAFETY: a GPU runtime's initialisers have no preconditions.
    let _keep_loaded = names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
    bind_loaded(backend).unwrap_or_else(|| Err(Error::Unavailable(format!("{} is not on the library path", names[0]))))
}

#[cold]
fn search(generation: u64) {
    let wanted = settings::BACKEND.text();
    for (backend, candidate) in SOUGHT.into_iter().zip(&CANDIDATES) {
        if candidate.get().is_some() || (wanted != "auto" && wanted != backend.name()) {
            continue;
        }
        if let Some(runtime) = bind_loaded(backend) {
            let complain = |error| warn!("{}. Device buffers will not work.", UNUSABLE.get_or_init(|| error));
            let runtime = runtime.map_err(complain).ok();
            // Counting devices would start CUDA in a process that only has it loaded; HIP starts on any query anyway.
            let has_devices = |runtime: &&dyn Runtime| {
                backend == Backend::Cuda
                    || match runtime.device_count() {
                        Ok(count) => count > 0,
                        // Any other failure does not show that the application has no device memory.
                        Err(error) => !matches!(error, Error::Call { code, .. } if NOT_MINE.contains(&code)),
                    }
            };
            let _ = candidate.set(runtime.filter(has_devices));
        }
    }
    if CANDIDATES.iter().any(|candidate| candidate.get().is_some()) {
        FINDING.store(SOME_RUNTIME, Ordering::Relaxed);
    } else if generation == 0 {
        FINDING.fetch_max(NO_RUNTIME, Ordering::Relaxed);
    }
    SEARCHED_GENERATION.store(generation, Ordering::Release);
}

#[inline]
fn candidates() -> impl Iterator<Item = &'static dyn Runtime> {
    let generation = loaded::generation();
    if generation != SEARCHED_GENERATION.load(Ordering::Acquire) {
        search(generation);
    }
    CANDIDATES.iter().filter_map(|candidate| *candidate.get()?)
}

#[cold]
fn settle_on(runtime: &'static dyn Runtime) -> &'static dyn Runtime {
    FINDING.store(SOME_RUNTIME, Ordering::Relaxed);
    *IN_USE.get_or_init(|| {
        let ((major, minor), path) = (runtime.version(), runtime.library_path().display());
        explain!("back end {} {major}.{minor}, from {path}", runtime.backend().name());
        runtime
    })
}

/// Makes this the runtime of the process, unless the parameters or an earlier buffer have chosen another.
pub fn adopt(runtime: &'static dyn Runtime) -> Result<()> {
    let (name, wanted) = (runtime.backend().name(), settings::BACKEND.text());
    let chosen = if wanted == "auto" || wanted == name { settle_on(runtime).backend().name() } else { &wanted };
    (chosen == name).then_some(()).ok_or_else(|| {
        Error::Unavailable(format!(
            "this process uses {chosen}, and ferry serves one runtime in a process. Set accelerator_ferry_backend to {name}"
        ))
    })
}

/// True only if every address is the host's. It may be false until the first question about one.
#[inline(always)]
pub fn has_no_runtime() -> bool {
    FINDING.load(Ordering::Relaxed) == NO_RUNTIME && loaded::has_not_changed()
}

/// Whether an address is the host's, as far as that shows without asking a runtime.
#[inline(always)]
pub fn is_plainly_host(address: usize) -> bool {
    has_no_runtime() || address == 0 || known_host::contains(address)
}

#[inline(always)]
fn ask<Answer>(address: usize, question: impl Fn(&dyn Runtime) -> Option<Answer>) -> Option<Answer> {
    if is_plainly_host(address) {
        return None;
    }
    match IN_USE.get() {
        Some(runtime) => question(*runtime),
        None => ask_candidates(address, question),
    }
}

#[inline(never)]
fn ask_candidates<Answer>(address: usize, question: impl Fn(&dyn Runtime) -> Option<Answer>) -> Option<Answer> {
    candidates().find_map(|runtime| question(runtime).inspect(|_| _ = settle_on(runtime))).or_else(|| {
        UNUSABLE.get().inspect(|error| require_host_memory(address, error));
        None
    })
}

/// The device allocation around an address, or `None` for host memory.
#[inline]
pub fn locate(address: usize) -> Option<Allocation> {
    ask(address, |runtime| runtime.locate(address))
}

/// The device of an address and whether it is managed, or `None` for host memory. Cheaper than `locate`.
#[inline]
pub fn classify(address: usize) -> Option<(i32, bool)> {
    ask(address, |runtime| runtime.classify(address))
}

/// False in a process that has never given MPI a device buffer.
#[inline]
pub fn has_met_a_buffer() -> bool {
    IN_USE.get().is_some()
}

/// The runtime of the application: the one that has owned a buffer, else one that has a device selected.
pub fn runtime() -> Option<&'static dyn Runtime> {
    IN_USE.get().copied().or_else(|| candidates().find(|runtime| runtime.current_device().is_some()).map(settle_on))
}

/// As `runtime`, for questions about devices, which a loaded runtime can answer before the application uses it.
pub fn any_runtime() -> Option<&'static dyn Runtime> {
    runtime().or_else(|| candidates().find(|runtime| runtime.device_count().is_ok_and(|count| count > 0)))
}

/// The back end that will serve this process's buffers, as far as that shows without starting a runtime. Applications ask
/// before their first GPU call, and in Python before any runtime is loaded.
pub fn expected_backend() -> Option<Backend> {
    let wanted = settings::BACKEND.text();
    let with_driver = || {
        let nodes = [(Backend::Cuda, "/dev/nvidiactl"), (Backend::Hip, "/dev/kfd")];
        let is_allowed = |backend: Backend| wanted == "auto" || wanted == backend.name();
        nodes
            .into_iter()
            .find_map(|(backend, node)| (is_allowed(backend) && Path::new(node).exists()).then_some(backend))
    };
    let is_unloaded = |backend: &Backend| CANDIDATES[*backend as usize].get().is_none();
    let named = || SOUGHT.into_iter().filter(is_unloaded).find(|backend| wanted == backend.name());
    // Not `candidates`: MPI_Init has libraries left to load, and any load after the first `generation` slows it for good.
    search(NEVER_SEARCHED);
    let loaded = IN_USE.get().copied().or_else(|| CANDIDATES.iter().find_map(|candidate| *candidate.get()?));
    loaded.map(|runtime| runtime.backend()).or_else(with_driver).or_else(named)
}
