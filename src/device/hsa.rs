//! HSA, the layer beneath HIP. Unlike HIP it can be asked about an address without being started, and it knows the memory
//! of programs that never load HIP, such as those with OpenMP offload.

use super::symbols::functions;
use crate::loaded;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::OnceLock;

functions!(Api {
    pointer_info: ["hsa_amd_pointer_info"](usize, &mut PointerInfo, usize, usize, usize);
    agent_info: ["hsa_agent_get_info"](u64, c_int, &mut u32);
});

/// The front of `hsa_amd_pointer_info_t`. HSA fills no more than `size` bytes.
#[derive(Default)]
#[repr(C)]
pub struct PointerInfo {
    size: u32,
    pub kind: u32,
    range_and_user_data: [usize; 4],
    pub owner: u64,
}

pub const NOT_INITIALIZED: c_int = 0x100b;
pub const POINTER_IS_UNKNOWN: u32 = 0;
pub const AGENT_DEVICE_TYPE: c_int = 17;
pub const DEVICE_IS_GPU: u32 = 1;

pub struct Hsa {
    api: Api,
    /// Of the library through which it was found, which lies beside HIP's.
    pub path: PathBuf,
}

static FOUND: OnceLock<Hsa> = OnceLock::new();

impl Hsa {
    /// Looks among the loaded libraries, and those that HIP depends on.
    pub fn search() -> Option<&'static Hsa> {
        Hsa::found().or_else(|| {
            let (library, path) = loaded::library("libhsa-runtime64").or_else(|| loaded::library("libamdhip64"))?;
            let api = Api::load(&|name| loaded::symbol(&library, name), 0).ok()?;
            std::mem::forget(library);
            Some(FOUND.get_or_init(|| Hsa { api, path }))
        })
    }

    pub fn found() -> Option<&'static Hsa> {
        FOUND.get()
    }

    /// `None` until something has started HSA, as HIP's first call does.
    fn describe(&self, address: usize) -> Option<PointerInfo> {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..PointerInfo::default() };
        // SAFETY: it fills the struct, and does not touch the address.
        let status = unsafe { (self.api.pointer_info.function)(address, &mut info, 0, 0, 0) };
        (status != NOT_INITIALIZED).then_some(info)
    }

    pub fn has_started(&self) -> bool {
        self.describe(std::ptr::from_ref(self) as usize).is_some()
    }

    pub fn is_gpu_memory(&self, address: usize) -> bool {
        let Some(info) = self.describe(address).filter(|info| info.kind != POINTER_IS_UNKNOWN) else { return false };
        let mut device_type = 0;
        // SAFETY: that attribute has 32 bits.
        unsafe { (self.api.agent_info.function)(info.owner, AGENT_DEVICE_TYPE, &mut device_type) };
        device_type == DEVICE_IS_GPU
    }
}
