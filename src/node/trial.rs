//! The trial of the way to another GPU, once for each pair. A runtime may open the memory of a GPU that it hides, and may
//! report peer access that ACS or an IOMMU has broken.

use super::SharedAddress;
use crate::engine::{DeviceAddress, Engine, Release, Verdict};
use crate::{explain, warn};

/// Shows the pattern of a GPU to the peers, before they learn of any other memory there.
pub(super) fn publish(engine: &'static Engine, share: impl FnOnce(&DeviceAddress) -> SharedAddress) {
    if let Some(((at, true), own)) = engine.pattern().zip(super::own()) {
        own.patterns[engine.index].set(bytemuck::cast(share(&at)));
    }
}

/// Whether an engine may map memory on the GPU of this address.
#[inline]
pub(super) fn passes(engine: &'static Engine, shared: &SharedAddress) -> bool {
    match engine.verdict(shared.gpu) {
        Verdict::Works => true,
        Verdict::Refused => {
            static EXPLAINED: std::sync::Once = std::sync::Once::new();
            EXPLAINED.call_once(|| explain!("staging: device {} has no way to a peer's GPU", engine.device.ordinal));
            false
        }
        verdict => {
            let works = try_once(engine, shared, verdict == Verdict::Hidden);
            engine.set_verdict(shared.gpu, if works { Verdict::Works } else { Verdict::Refused });
            works
        }
    }
}

/// Without a pattern, each allocation is left to its own open.
#[cold]
fn try_once(engine: &'static Engine, shared: &SharedAddress, is_hidden: bool) -> bool {
    let is_on_that_gpu =
        |pattern: &SharedAddress| pattern.gpu == shared.gpu && pattern.can_be_mapped(pattern.size.max(1));
    let find =
        |owner: &crate::shm::Process| owner.patterns.iter().map(|it| bytemuck::cast(it.get())).find(is_on_that_gpu);
    let Some(SharedAddress { handle, .. }) = super::peer(shared.owner).and_then(|owner| find(&owner)) else {
        return true;
    };
    let base = match engine.call(|runtime| runtime.ipc()?.open_mapping(&handle)) {
        Ok(base) => base,
        Err(_) if !is_hidden => return true,
        Err(error) => {
            warn!(
                "data between GPUs is staged through the host, since this rank may not use the others' GPUs: {error}. Under Slurm \
                 add --gres-flags=allow-task-sharing, or replace --gpus-per-task and --gpu-bind by --gpus-per-node."
            );
            return false;
        }
    };
    // SAFETY: the peer has published it as its pattern.
    let tried = unsafe { engine.try_pattern(base) };
    engine.release_later(Release::Mapping { base, handle });
    if matches!(tried, Ok(false)) {
        warn!(
            "data between two GPUs is staged through the host, since a direct copy garbles it. Turn off PCIe ACS, or boot with iommu=pt."
        );
    }
    tried.unwrap_or(!is_hidden)
}
