//! What an OpenCL device is and offers. Each extension is used only where the device advertises it.

use super::library::{Api, call, info, info_list, text};
use crate::device::{DeviceInfo, PciAddress, Result, StreamChoice, StreamLimits};
use opencl_sys::*;
use std::ffi::CStr;
use std::hash::BuildHasher;

// AMD's values, which Khronos's headers lack.
const DEVICE_PEER_COUNT: u32 = 0x4088;
const DEVICE_PEERS: u32 = 0x4089;
const DEVICE_REAL_TIME_QUEUES: u32 = 0x404d;
const DEVICE_REAL_TIME_UNITS: u32 = 0x404e;
const DEVICE_REAL_TIME_GRANULARITY: u32 = 0x403a;
const DEVICE_SEMAPHORES: u32 = 0xf050;
const DEVICE_SEMAPHORE_BYTES: u32 = 0xf051;
const QUEUE_REAL_TIME_UNITS: u64 = 0x404f;
const QUEUE_MEDIUM_PRIORITY: u64 = 0x4050;
const TOPOLOGY_IS_PCIE: u8 = 1;

const AMD_QUERIES: &str = "cl_amd_device_attribute_query";
const NVIDIA_QUERIES: &str = "cl_nv_device_attribute_query";
pub const PEER_COPY: &str = "cl_amd_copy_buffer_p2p";
pub const SUGGESTED_SIZE: &str = "cl_khr_suggested_local_work_size";
pub const USM: &str = "cl_intel_unified_shared_memory";
const PCI_ADDRESS: &str = "cl_khr_pci_bus_info";
const PRIORITY_HINTS: &str = "cl_khr_priority_hints";
pub const USED_EXTENSIONS: [&str; 7] =
    [USM, PCI_ADDRESS, AMD_QUERIES, NVIDIA_QUERIES, PEER_COPY, PRIORITY_HINTS, SUGGESTED_SIZE];

pub struct Hardware {
    pub api: &'static Api,
    pub id: usize,
    extensions: String,
}

impl Hardware {
    pub fn new(api: &'static Api, id: usize) -> Hardware {
        let mut hardware = Hardware { api, id, extensions: String::new() };
        hardware.extensions = hardware.text(CL_DEVICE_EXTENSIONS);
        hardware
    }

    /// The devices that have SVM, on all platforms. Where there are GPUs, other kinds are left out.
    pub fn all(api: &'static Api) -> Vec<Hardware> {
        // Both calls fail when there is nothing to list.
        let listed = |get: &dyn Fn(u32, *mut usize, &mut u32) -> Result<()>| {
            let (mut ids, mut count) = ([0; 256], 0);
            get(ids.len() as u32, ids.as_mut_ptr(), &mut count)
                .map_or(Vec::new(), |()| ids.into_iter().take(count as usize).collect())
        };
        let platforms = listed(&|room, ids, count| call!(api, clGetPlatformIDs(room, ids, count)));
        let devices = platforms.into_iter().flat_map(|platform| {
            listed(&|room, ids, count| call!(api, clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, ids, count)))
        });
        let mut all: Vec<_> = devices.map(|id| Hardware::new(api, id)).filter(Hardware::has_svm).collect();
        if all.iter().any(Hardware::is_gpu) {
            all.retain(Hardware::is_gpu);
        }
        all
    }

    /// Zero where the device has no answer.
    fn number<Value: Default>(&self, name: u32) -> Value {
        info(self.api.clGetDeviceInfo, self.id, name).unwrap_or_default()
    }

    fn text(&self, name: u32) -> String {
        text(&info_list(self.api.clGetDeviceInfo, self.id, name).unwrap_or_default())
    }

    pub fn name(&self) -> String {
        self.text(CL_DEVICE_NAME)
    }

    pub fn version(&self) -> Option<(u32, u32)> {
        let text = self.text(CL_DEVICE_VERSION);
        let (major, minor) = text.split(' ').nth(1)?.split_once('.')?;
        major.parse().ok().zip(minor.parse().ok())
    }

    pub fn is_gpu(&self) -> bool {
        self.number::<u64>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU != 0
    }

    pub fn has_svm(&self) -> bool {
        self.number::<u64>(CL_DEVICE_SVM_CAPABILITIES) != 0
    }

    pub fn offers(&self, extension: &str) -> bool {
        self.extensions.split_whitespace().any(|offered| offered == extension)
    }

    /// # Safety
    /// `Signature` is the function's type.
    pub unsafe fn function<Signature: Copy>(&self, extension: &str, name: &CStr) -> Option<Signature> {
        let (find, platform) = (self.api.clGetExtensionFunctionAddressForPlatform, self.number(CL_DEVICE_PLATFORM));
        // SAFETY: it only looks the name up.
        let address = self.offers(extension).then(|| unsafe { find(platform, name.as_ptr()) })?;
        // SAFETY: the caller's promise. A function pointer is one word.
        (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
    }

    fn pci_address(&self) -> PciAddress {
        if self.offers(PCI_ADDRESS) {
            let [domain, bus, device, function]: [u32; 4] = self.number(CL_DEVICE_PCI_BUS_INFO_KHR);
            return PciAddress { domain, bus: bus as u8, device: device as u8, function: function as u8 };
        }
        match self.offers(AMD_QUERIES).then(|| self.number::<[u8; 24]>(CL_DEVICE_TOPOLOGY_AMD)) {
            // It has no field for the domain.
            Some([TOPOLOGY_IS_PCIE, .., bus, device, function]) => PciAddress { domain: 0, bus, device, function },
            _ => PciAddress::default(),
        }
    }

    /// `ordinal` tells devices apart only where they have no PCI address.
    pub fn describe(&self, ordinal: i32) -> DeviceInfo {
        let (name, pci) = (self.name(), self.pci_address());
        let uuid = self.offers("cl_khr_device_uuid").then(|| self.number::<[u8; 16]>(CL_DEVICE_UUID_KHR));
        let identity = (&name, pci.to_string(), uuid, (!pci.is_known()).then_some(ordinal));
        DeviceInfo {
            identity: rustc_hash::FxBuildHasher.hash_one(identity),
            name,
            pci,
            multiprocessors: self.number(CL_DEVICE_MAX_COMPUTE_UNITS),
            large_bar: false,
            flush_register: None,
            // NVIDIA's OpenCL does not run under MPS.
            caches_peer_memory: false,
            time_sliced: self.offers(NVIDIA_QUERIES),
        }
    }

    pub fn has_peer(&self, other: &Hardware) -> bool {
        if !self.offers(PEER_COPY) {
            return false;
        }
        // AMD's runtime refuses a query for the size of the list.
        let mut peers = vec![0usize; self.number::<u32>(DEVICE_PEER_COUNT) as usize];
        let (room, place) = (size_of_val(&*peers), peers.as_mut_ptr().cast());
        call!(self.api, clGetDeviceInfo(self.id, DEVICE_PEERS, room, place, std::ptr::null_mut())).is_ok()
            && peers.contains(&other.id)
    }

    /// The most real-time queues at a time.
    pub fn real_time_queues(&self) -> u32 {
        if self.offers(AMD_QUERIES) { self.number(DEVICE_REAL_TIME_QUEUES) } else { 0 }
    }

    /// The most semaphores, and the bytes of each.
    pub fn semaphores(&self) -> Option<(u32, usize)> {
        self.offers("cl_amd_semaphore").then(|| (self.number(DEVICE_SEMAPHORES), self.number(DEVICE_SEMAPHORE_BYTES)))
    }

    /// Priorities are numbered as on HIP.
    pub fn stream_limits(&self) -> StreamLimits {
        if self.real_time_queues() > 0 {
            let (most_units, step) = (self.number(DEVICE_REAL_TIME_UNITS), self.number(DEVICE_REAL_TIME_GRANULARITY));
            return StreamLimits { priorities: -1..=0, most_units, unit_step: u32::max(step, 1) };
        }
        let priorities = if self.offers(PRIORITY_HINTS) { -1..=1 } else { 0..=0 };
        StreamLimits { priorities, most_units: 0, unit_step: 1 }
    }

    /// The property that asks for a choice within `stream_limits`, if it takes one.
    pub fn queue_property(&self, choice: StreamChoice) -> Option<[u64; 2]> {
        match choice {
            StreamChoice { units: units @ 1.., .. } => Some([QUEUE_REAL_TIME_UNITS, units.into()]),
            StreamChoice { priority: 0, .. } => None,
            // Any other value would be taken for a number of units.
            _ if self.real_time_queues() > 0 => Some([QUEUE_MEDIUM_PRIORITY, 0]),
            StreamChoice { priority: ..0, .. } => Some([CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_HIGH_KHR.into()]),
            _ => Some([CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_LOW_KHR.into()]),
        }
    }
}
