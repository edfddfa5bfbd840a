//! HSA, the layer beneath HIP, as far as a program needs it to have device memory without HIP, as OpenMP offload does.
//!
//! The CPU's agent has the handle 1, and a GPU's is 2 more than its number. Each GPU has one pool, with its own handle.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::call::{Array, Out, api};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::ledger::Block;
use crate::memory::{self, Kind, Span};
use crate::settings::SETTINGS;

const INVALID_ARGUMENT: Error = Error(0x1001);
const INVALID_AGENT: Error = Error(0x1004);
const OUT_OF_RESOURCES: Error = Error(0x1008);
const NOT_INITIALIZED: Error = Error(0x100b);

const CPU_AGENT: usize = 1;
const FIRST_GPU_AGENT: usize = 2;

static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// The front of `hsa_amd_pointer_info_t`.
#[repr(C)]
#[derive(Default)]
struct PointerInfo {
    size: u32,
    kind: u32,
    agent_base: usize,
    host_base: usize,
    bytes: usize,
    user_data: usize,
    owner: usize,
}

type Visit = extern "C" fn(usize, usize) -> i32;

fn require_start() -> Result {
    require((IS_STARTED.load(Relaxed) || Device::are_listed()) && SETTINGS.devices > 0, NOT_INITIALIZED)
}

fn physical_of(agent: usize) -> Result<usize> {
    agent.checked_sub(FIRST_GPU_AGENT).filter(|physical| *physical < SETTINGS.devices).ok_or(INVALID_AGENT)
}

fn visit_each(handles: impl IntoIterator<Item = usize>, visit: Option<Visit>, data: usize) -> Result {
    let visit = visit.ok_or(INVALID_ARGUMENT)?;
    handles
        .into_iter()
        .map(|handle| visit(handle, data))
        .find(|code| *code != 0)
        .map_or(Ok(()), |code| Err(Error(code)))
}

api! { Hsa:
    fn hsa_init() {
        require(SETTINGS.devices > 0, OUT_OF_RESOURCES).map(|()| IS_STARTED.store(true, Relaxed))
    }

    fn hsa_iterate_agents(visit: Option<Visit>, data: usize) {
        require_start()?;
        visit_each(CPU_AGENT..FIRST_GPU_AGENT + SETTINGS.devices, visit, data)
    }

    /// It knows only the attribute that tells a GPU from the CPU.
    fn hsa_agent_get_info(agent: usize, attribute: u32, out: Out<u32>) {
        const DEVICE_TYPE: u32 = 17;
        require_start().and(require(attribute == DEVICE_TYPE, INVALID_ARGUMENT))?;
        out.set(if agent == CPU_AGENT { 0 } else { physical_of(agent).and(Ok(1))? })
    }

    fn hsa_amd_agent_iterate_memory_pools(agent: usize, visit: Option<Visit>, data: usize) {
        require_start()?;
        visit_each(physical_of(agent).ok().and(Some(agent)), visit, data)
    }

    fn hsa_amd_memory_pool_allocate(pool: usize, bytes: usize, _flags: u32, out: Out<usize>) {
        require_start()?;
        let block = Block::allocate(physical_of(pool)?, bytes).or(Err(OUT_OF_RESOURCES))?;
        out.set_with(|| memory::map_block(Kind::Hsa, block, bytes, 0))
    }

    fn hsa_amd_memory_pool_free(address: usize) {
        memory::find_start(address, &[Kind::Hsa]).ok_or(INVALID_ARGUMENT)?.remove()
    }

    fn hsa_memory_copy(to: usize, from: usize, bytes: usize) {
        require_start()?;
        let (to, from) = Span::new(to, bytes).ok().zip(Span::new(from, bytes).ok()).ok_or(INVALID_ARGUMENT)?;
        // SAFETY: the spans were checked and keep their memory mapped; pageable memory is the waiting caller's.
        unsafe { to.pointer().copy_from(from.pointer(), bytes) };
        Ok(())
    }

    /// Managed memory is plain pages that migrate, of which HSA keeps no record.
    fn hsa_amd_pointer_info(address: usize, info: Array<PointerInfo>, _allocate: usize, _count: usize, _agents: usize) {
        require_start()?;
        let size = size_of::<PointerInfo>() as u32;
        require(info.get(1)?[0].size >= size, INVALID_ARGUMENT)?;
        let Some(region) = memory::find(address).filter(|region| region.kind != Kind::Managed) else {
            return info.as_out().set(PointerInfo { size, ..PointerInfo::default() });
        };
        let owner = region.block.as_ref().map_or(CPU_AGENT, |block| FIRST_GPU_AGENT + block.physical);
        let (agent_base, bytes) = (region.start, region.bytes);
        info.as_out().set(PointerInfo { size, kind: 1, agent_base, bytes, owner, ..PointerInfo::default() })
    }
}
