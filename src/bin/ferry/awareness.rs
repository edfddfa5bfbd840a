//! The variables by which applications and their builds learn that this MPI takes device buffers.

use std::env;
use std::path::Path;

use anyhow::Result;
use ferry::device::Backend;

use crate::install;
use crate::launch::{Environment, prepend};
use crate::open_mpi::OpenMpi;

const HIP_HEADER: &str = include_str!("../../../emulator/include/hip/hip_runtime_api.h");

/// The one that the user has named, as on a login node, or else the one whose driver is here.
pub fn gpu_at_hand(emulate: bool, named: Option<&str>) -> Option<Backend> {
    let named =
        Backend::ALL.into_iter().find(|it| named.is_some_and(|name| name.trim().eq_ignore_ascii_case(it.name())));
    let drivers = [(Backend::Cuda, "/dev/nvidiactl"), (Backend::Hip, "/dev/kfd")];
    let present = || drivers.into_iter().find(|(_, file)| Path::new(file).exists()).map(|(backend, _)| backend);
    named.or(emulate.then_some(Backend::Hip)).or_else(present).filter(|backend| *backend != Backend::OpenCl)
}

fn vendor_name(backend: Backend) -> &'static str {
    if backend == Backend::Hip { "ROCM" } else { "CUDA" }
}

/// For GROMACS and MPI.jl. The user's own values stay.
pub fn for_jobs(backend: Backend) -> Environment {
    let wanted = [("GMX_FORCE_GPU_AWARE_MPI".into(), "1"), (format!("JULIA_MPI_HAS_{}", vendor_name(backend)), "true")];
    wanted.map(|(name, value): (String, _)| (name.clone(), env::var(name).unwrap_or(value.into()))).into()
}

/// Puts a `mpi-ext.h` that says yes before Open MPI's, and the emulator's header and library where a compiler looks.
pub fn for_builds(mpi: &OpenMpi, backend: Backend, emulate: bool) -> Result<Environment> {
    let name = format!("MPIX_{}_AWARE_SUPPORT", vendor_name(backend));
    let text = format!("#pragma GCC system_header\n#include_next <mpi-ext.h>\n#undef {name}\n#define {name} 1\n");
    let extensions = install::header_folder("mpi-ext.h", &text)?;
    let hip = emulate.then(|| install::header_folder("hip/hip_runtime_api.h", HIP_HEADER)).transpose()?;
    let theirs = |name| env::var(name).unwrap_or_default();
    let headers = hip.iter().chain([&extensions]).try_fold(theirs("CPATH"), |path, folder| prepend(folder, &path))?;
    let mut variables = vec![("CPATH".into(), headers)];
    if emulate {
        variables.push(("LIBRARY_PATH".into(), prepend(&install::emulator_folder()?, &theirs("LIBRARY_PATH"))?));
    }

    // The wrappers' own -I comes before CPATH, and this variable replaces it.
    let own = format!("-I{}", extensions.display());
    match env::var("OMPI_CPPFLAGS").ok().or_else(|| mpi.compile_flags()) {
        Some(flags) if !own.contains(' ') => {
            let others = flags.split_whitespace().filter(|flag| *flag != own);
            variables
                .push(("OMPI_CPPFLAGS".into(), [own.as_str()].into_iter().chain(others).collect::<Vec<_>>().join(" ")));
        }
        Some(_) => println!(
            "# mpicc cannot take a folder with a space, so it will not see {name}. Set XDG_CACHE_HOME to another."
        ),
        None => {}
    }
    Ok(variables)
}
