//! How a GPU is linked to the others of its node. Linux and NVML know of GPUs that the runtime hides.

use super::PciAddress;
use bytemuck::{Contiguous, Pod, Zeroable};
use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_uint};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Contiguous)]
#[repr(u8)]
pub enum Link {
    Unknown,
    Pcie,
    /// NVLink or xGMI, with a link to each peer.
    Mesh,
    Switch,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Links {
    kind: u64,
    /// Names for the PCIe root port above the GPU, and for its NUMA node.
    pub bridges: [u64; 2],
}

/// `FERRY_SYSFS` names a copy of another machine's /sys.
pub fn sysfs() -> PathBuf {
    std::env::var_os("FERRY_SYSFS").map_or("/sys".into(), PathBuf::from)
}

pub fn folder_of(pci: PciAddress) -> PathBuf {
    sysfs().join(format!("bus/pci/devices/{pci}"))
}

/// The host bridge, the bridges below it, and last the device whose real folder this is.
pub fn pci_chain(folder: &Path) -> Vec<String> {
    let names = folder.ancestors().map_while(|path| path.file_name()?.to_str());
    let mut chain: Vec<_> = names.take_while(|name| name.contains(':')).map(String::from).collect();
    chain.reverse();
    chain
}

impl Links {
    pub fn new(kind: Link, pci: PciAddress) -> Links {
        let folder = folder_of(pci).canonicalize().unwrap_or_default();
        let (port, numa_node) =
            (pci_chain(&folder).into_iter().nth(1), std::fs::read_to_string(folder.join("numa_node")).ok());
        Links { kind: kind as u64, bridges: [port, numa_node].map(|name| rustc_hash::FxBuildHasher.hash_one(name)) }
    }

    pub fn kind(self) -> Link {
        Link::from_integer(self.kind as u8).unwrap_or(Link::Unknown)
    }
}

/// Of an AMD GPU whose peers are hidden.
pub(super) fn ask_linux(pci: PciAddress) -> Link {
    match folder_of(pci) {
        folder if folder.join("xgmi_hive_info").exists() => Link::Mesh,
        folder if folder.exists() => Link::Pcie,
        _ => Link::Unknown,
    }
}

pub(super) fn ask_nvml(pci: PciAddress) -> Option<Link> {
    const MOST_LINKS: c_uint = 18;
    const REMOTE_IS_SWITCH: c_int = 2;
    type OfLink = unsafe extern "C" fn(usize, c_uint, &mut c_int) -> c_int;
    // SAFETY: those are NVML's signatures. It stays loaded, since it may have started a thread.
    unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new("libnvidia-ml.so.1").ok()?);
        let [start, stop] = [&b"nvmlInit_v2"[..], b"nvmlShutdown"]
            .map(|name| library.get::<unsafe extern "C" fn() -> c_int>(name).ok());
        let find = library
            .get::<unsafe extern "C" fn(*const c_char, &mut usize) -> c_int>(b"nvmlDeviceGetHandleByPciBusId_v2")
            .ok()?;
        let (state, remote) = (
            library.get::<OfLink>(b"nvmlDeviceGetNvLinkState").ok()?,
            library.get::<OfLink>(b"nvmlDeviceGetNvLinkRemoteDeviceType").ok()?,
        );
        let (address, stop, mut device, mut answer) = (CString::new(pci.to_string()).ok()?, stop?, 0, 0);
        (start?() == 0).then_some(())?;
        let link = (find(address.as_ptr(), &mut device) == 0).then(|| {
            match (0..MOST_LINKS).find(|link| state(device, *link, &mut answer) == 0 && answer != 0) {
                Some(link) if remote(device, link, &mut answer) == 0 && answer == REMOTE_IS_SWITCH => Link::Switch,
                Some(_) => Link::Mesh,
                None => Link::Pcie,
            }
        });
        stop();
        link
    }
}
