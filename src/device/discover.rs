//! Finds the runtime that the application uses. Inside an MPI job ferry neither loads nor starts one: allocations are
//! known only to the copy of the library that made them, and a start settles which devices are visible. The exception is
//! memory from HSA, which any HIP beside it can copy.

use super::cuda::Cuda;
use super::driver::{Driver, NOT_MINE};
use super::heap::{self, is_in_heap_or_stack};
use super::hip::Hip;
use super::hsa::Hsa;
use super::known_host;
use super::opencl::OpenCl;
use super::symbols::Lookup;
use super::unanswered::require_host_memory;
use super::{Allocation, Backend, Error, Result, Runtime};
use crate::{explain, loaded, settings, warn};
use libloading::os::unix::Library;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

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
/// Its SVM may come from malloc.
const OPENCL: u8 = 3;

/// A library of Open MPI's has started HSA, so that start says nothing of HIP's.
static MPI_HAS_STARTED_HSA: AtomicBool = AtomicBool::new(false);
static IS_HIP_LOADED: AtomicBool = AtomicBool::new(false);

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

/// `None` if it is not usable, or is HIP without a device.
fn usable(bound: Result<&'static dyn Runtime>) -> Option<&'static dyn Runtime> {
    let complain = |error| warn!("{}. Device buffers will not work.", UNUSABLE.get_or_init(|| error));
    // Counting devices would start CUDA in a process that only has it loaded.
    bound.map_err(complain).ok().filter(|runtime| {
        runtime.backend() == Backend::Cuda
            || match runtime.device_count() {
                Ok(count) => count > 0,
                // Any other failure does not show that the application has no device memory.
                Err(error) => !matches!(error, Error::Call { code, .. } if NOT_MINE.contains(&code)),
            }
    })
}

/// Makes a runtime a candidate if its library is loaded. That starts HIP.
#[cold]
fn admit(backend: Backend) {
    let candidate = &CANDIDATES[backend as usize];
    if candidate.get().is_none()
        && let Some(bound) = bind_loaded(backend)
    {
        let _ = candidate.set(usable(bound));
    }
}

#[cold]
fn admit_hip_beside(hsa: &Hsa) {
    admit(Backend::Hip);
    CANDIDATES[Backend::Hip as usize].get_or_init(|| {
        let names = library_names(Backend::Hip).1.iter();
        let mut paths = names.clone().map(|name| hsa.path.with_file_name(name)).chain(names.map(PathBuf::from));
        // SAFETY: a GPU runtime's initialisers have no preconditions.
        let found =
            paths.find_map(|path| Some((std::mem::ManuallyDrop::new(unsafe { Library::new(&path) }.ok()?), path)));
        usable(match found {
            Some((library, path)) => bind(Backend::Hip, &|name| loaded::symbol(&library, name), path),
            None => Err(Error::Unavailable(format!(
                "ferry moves HSA's memory with HIP, and there is no libamdhip64 beside {}. Install it",
                hsa.path.display()
            ))),
        })
    });
}

/// Makes HIP a candidate once it has started, or once `address` is in a GPU's memory.
fn watch_hsa(address: Option<usize>) {
    let Some(hsa) = Hsa::found().filter(|_| CANDIDATES[Backend::Hip as usize].get().is_none()) else { return };
    let may_be_hips = IS_HIP_LOADED.load(Ordering::Relaxed) && !MPI_HAS_STARTED_HSA.load(Ordering::Relaxed);
    if (may_be_hips && hsa.has_started()) || address.is_some_and(|address| hsa.is_gpu_memory(address)) {
        admit_hip_beside(hsa);
    }
}

pub fn has_hsa_started() -> bool {
    Hsa::search().is_some_and(Hsa::has_started)
}

/// Call after Open MPI has chosen its transports, with what `has_hsa_started` said before.
pub fn note_who_started_hsa(had_started: bool) {
    MPI_HAS_STARTED_HSA.fetch_or(!had_started && has_hsa_started(), Ordering::Relaxed);
}

fn note_runtime(finding: u8) {
    heap::find_bounds();
    FINDING.fetch_max(finding, Ordering::Relaxed);
}

#[cold]
fn search(generation: u64) {
    admit(Backend::Cuda);
    IS_HIP_LOADED.store(loaded::library(library_names(Backend::Hip).0).is_some(), Ordering::Relaxed);
    if Hsa::search().is_none() {
        admit(Backend::Hip);
    }
    if Hsa::found().is_some() || CANDIDATES.iter().any(|candidate| candidate.get().is_some()) {
        note_runtime(SOME_RUNTIME);
    } else if generation == 0 {
        FINDING.fetch_max(NO_RUNTIME, Ordering::Relaxed);
    }
    SEARCHED_GENERATION.store(generation, Ordering::Release);
}

fn is_allowed(backend: Backend) -> bool {
    settings::BACKEND.word().is_none_or(|wanted| wanted == backend.name())
}

/// Those that can be asked without starting them.
#[inline]
fn candidates(address: Option<usize>) -> impl Iterator<Item = &'static dyn Runtime> {
    let generation = loaded::generation();
    if generation != SEARCHED_GENERATION.load(Ordering::Acquire) {
        search(generation);
    }
    watch_hsa(address);
    CANDIDATES.iter().filter_map(|candidate| *candidate.get()?)
}

#[cold]
fn settle_on(runtime: &'static dyn Runtime) -> &'static dyn Runtime {
    note_runtime(if runtime.backend() == Backend::OpenCl { OPENCL } else { SOME_RUNTIME });
    *IN_USE.get_or_init(|| {
        let ((major, minor), path) = (runtime.version(), runtime.library_path().display());
        let name = runtime.backend().name();
        explain!("back end {name} {major}.{minor}, from {path}");
        if !is_allowed(runtime.backend()) {
            let wanted = settings::BACKEND.text();
            warn!(
                "accelerator_ferry_backend is {wanted}, but this program's buffers are {name}'s. Using {name}. \
                 Remove the setting."
            );
        }
        runtime
    })
}

/// Makes this the runtime of the process, unless the parameters or an earlier buffer have chosen another.
pub fn adopt(runtime: &'static dyn Runtime) -> Result<()> {
    let (name, wanted) = (runtime.backend().name(), settings::BACKEND.text());
    let chosen = if is_allowed(runtime.backend()) { settle_on(runtime).backend().name() } else { &wanted };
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
    has_no_runtime()
        || address == 0
        || known_host::contains(address)
        || (FINDING.load(Ordering::Relaxed) == SOME_RUNTIME && is_in_heap_or_stack(address))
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
    candidates(Some(address)).find_map(|runtime| question(runtime).inspect(|_| _ = settle_on(runtime))).or_else(|| {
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
    let is_used = |runtime: &&dyn Runtime| is_allowed(runtime.backend()) && runtime.current_device().is_some();
    IN_USE.get().copied().or_else(|| candidates(None).find(is_used).map(settle_on))
}

/// As `runtime`, for questions about devices, which start a loaded runtime before the application uses it.
pub fn any_runtime() -> Option<&'static dyn Runtime> {
    runtime().or_else(|| {
        admit(Backend::Hip);
        candidates(None)
            .find(|runtime| is_allowed(runtime.backend()) && runtime.device_count().is_ok_and(|count| count > 0))
    })
}

/// The back end that will serve this process's buffers, as far as that shows without starting a runtime. Applications ask
/// before their first GPU call, and in Python before any runtime is loaded.
pub fn expected_backend() -> Option<Backend> {
    // Not `candidates`: MPI_Init has libraries left to load, and any load after the first `generation` slows it for good.
    search(NEVER_SEARCHED);
    watch_hsa(None);
    let allowed = || SOUGHT.into_iter().filter(|backend| is_allowed(*backend));
    let bound = |backend: Backend| CANDIDATES[backend as usize].get();
    let has_driver = |backend: &Backend| Path::new(["/dev/kfd", "/dev/nvidiactl"][*backend as usize]).exists();
    let is_ready = |backend: &Backend| match bound(*backend) {
        Some(runtime) => runtime.is_some(),
        None => *backend == Backend::Hip && Hsa::found().is_some() && has_driver(backend),
    };
    let named = || allowed().find(|backend| settings::BACKEND.word().is_some() && bound(*backend).is_none());
    let in_use = IN_USE.get().map(|runtime| runtime.backend());
    in_use.or_else(|| allowed().find(is_ready)).or_else(|| allowed().rfind(has_driver)).or_else(named)
}
