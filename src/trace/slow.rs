//! Device data that went through the host when it need not have, and the notice of that at the end of MPI.

use crate::settings;
use bytemuck::Contiguous;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Contiguous)]
#[repr(u8)]
pub enum Cause {
    /// Staging was the only way, as it is to a host buffer.
    None,
    IpcOff,
    NoPeerAccess,
    OpenFailed,
    DeviceFull,
    TimeSliced,
    NoSharedMemory,
    Network,
    SitePml,
    Reduction,
}

static BYTES: [AtomicU64; Cause::MAX_VALUE as usize + 1] = [const { AtomicU64::new(0) }; _];

impl Cause {
    pub fn add(self, bytes: usize) {
        BYTES[self as usize].fetch_add(bytes as u64, Relaxed);
    }

    fn why_and_cure(self, is_amd: bool) -> Option<[&'static str; 2]> {
        let by_vendor = |amd, nvidia| if is_amd { amd } else { nvidia };
        Some(match self {
            Cause::None => return None,
            Cause::IpcOff => ["accelerator_ferry_ipc is 0", "Set it to 1"],
            Cause::NoPeerAccess => [
                "the ranks' GPUs cannot reach each other",
                by_vendor(
                    "Give no rank its own ROCR_VISIBLE_DEVICES or Slurm --gpu-bind, and check `rocm-smi --showtopoaccess`",
                    "Give no rank its own CUDA_VISIBLE_DEVICES or Slurm --gpu-bind, and check `nvidia-smi topo -p2p r`",
                ),
            ],
            Cause::OpenFailed => [
                "a peer's memory could not be mapped",
                by_vendor(
                    "Try the other value of HSA_ENABLE_IPC_MODE_LEGACY, and let containers share IPC and process namespaces",
                    "Let containers share IPC and process namespaces, and run all ranks under MPS or none",
                ),
            ],
            Cause::DeviceFull => [
                "the memory has no IPC handle, and ferry got no device memory to pass it through",
                by_vendor(
                    "Use hipMalloc, or leave accelerator_ferry_scratch_bytes free on the GPU",
                    "Use cudaMalloc, or leave accelerator_ferry_scratch_bytes free on the GPU",
                ),
            ],
            Cause::TimeSliced => [
                "ranks take turns on one GPU",
                by_vendor(
                    "Run one rank for each GPU",
                    "Run one rank for each GPU, or start MPS with `nvidia-cuda-mps-control -d`",
                ),
            ],
            Cause::NoSharedMemory => [
                "ferry has no shared memory with some ranks of the node",
                "Put sm in the list of BTLs, and let containers share their IPC namespace",
            ],
            Cause::Network => [
                "ob1's network cannot take device memory",
                by_vendor(
                    "With an RDMA network, use pml/ucx or pml/cm built for ROCm",
                    "With an RDMA network, use pml/ucx or pml/cm built for CUDA",
                ),
            ],
            Cause::SitePml => [
                "the site's PML does not take this memory",
                by_vendor(
                    "Use a UCX or libfabric that was built for ROCm",
                    "Use a UCX or libfabric that was built for CUDA",
                ),
            ],
            Cause::Reduction => [
                "reductions ran on the CPU",
                "Use predefined operators and types, and device buffers on all ranks; accelerator_ferry_verbose=1 names other causes",
            ],
        })
    }
}

/// Gives the total, and the cause that has the most of it.
pub fn notice(is_amd: bool) -> Option<String> {
    let causes = (0..=Cause::MAX_VALUE).filter_map(Cause::from_integer);
    let slow = causes.filter_map(|cause| Some((BYTES[cause as usize].swap(0, Relaxed), cause.why_and_cure(is_amd)?)));
    let slow: Vec<_> = slow.collect();
    let (total, limit) = (slow.iter().map(|(bytes, _)| bytes).sum::<u64>(), settings::SLOW_NOTICE_BYTES.get());
    let (most, [why, cure]) = slow.into_iter().max().filter(|_| limit > 0 && total > limit)?;
    let mostly = if most < total { "mostly " } else { "" };
    Some(format!("{} MiB of rank 0's device data went through the host, {mostly}since {why}. {cure}.", total >> 20))
}
