//! The two PMLs, once both run, and what the site's can do.

use crate::device::{self, Backend};
use crate::ompi::pml::Table;
use crate::ompi::{Ompi, btl, mtl};
use crate::settings;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub struct Pmls {
    pub ob1: Table,
    pub site: Table,
    /// As in `pml/ucx`.
    pub name: String,
    /// If the site's is pml/cm.
    pub mtl: Option<&'static mtl::Module>,
    /// Those whose memory it says that it takes.
    pub backends: Vec<Backend>,
    pub has_threads: bool,
    /// Of a communicator's index.
    pub index_offset: usize,
}

static CURRENT: AtomicPtr<Pmls> = AtomicPtr::new(std::ptr::null_mut());

/// Each start of MPI leaks one, so that references stay valid.
pub fn set(pmls: Option<Pmls>) {
    CURRENT.store(pmls.map(|pmls| Box::into_raw(Box::new(pmls))).unwrap_or_default(), Relaxed);
}

#[inline(always)]
pub fn current() -> Option<&'static Pmls> {
    // SAFETY: it is null or leaked.
    unsafe { CURRENT.load(Relaxed).as_ref() }
}

/// For the entries of the table that joins both.
#[inline(always)]
pub fn get() -> &'static Pmls {
    current().expect("both PMLs run")
}

impl Pmls {
    #[inline]
    pub fn takes(&self, backend: Backend) -> bool {
        backend != Backend::OpenCl && settings::SITE_PML_DEVICE.or_auto(self.backends.contains(&backend))
    }
}

pub fn mtl_takes(backend: Backend) -> bool {
    current().is_some_and(|pmls| pmls.mtl.is_some() && pmls.takes(backend))
}

/// What carries messages between nodes, in ferry's care. Call once the PMLs have met the job's processes.
pub fn describe(ompi: &Ompi) -> String {
    let Some(pmls) = current() else {
        let networks = ompi.btls().map(|(name, _)| name).filter(|name| btl::NETWORKS.contains(name));
        let mut names: Vec<_> = networks.map(|name| format!("btl/{}", name.to_string_lossy())).collect();
        names.dedup();
        let names = if names.is_empty() { "no network".into() } else { names.join(" and ") };
        return format!("pml/ob1 with {names}; device buffers are staged through the host");
    };

    match device::expected_backend() {
        Some(backend) if pmls.takes(backend) => format!("{}, which takes {} buffers", pmls.name, backend.name()),
        Some(backend) => format!("{}; {} buffers are staged through the host", pmls.name, backend.name()),
        None => pmls.name.clone(),
    }
}
