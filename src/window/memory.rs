//! Where an access lands: what every rank knows of the others' memory.

use super::directory::Directory;
use crate::engine::DeviceAddress;
use crate::node::{self, SharedAddress};
use crate::ompi::osc::{Access, Comm, Creation, Data, ERR_RANK, ERR_RMA_RANGE, Outcome};
use crate::warn;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// A rank's part of a window, or one attachment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Region {
    pub base: usize,
    pub bytes: usize,
}

impl Region {
    /// Whether it holds a span around an address.
    #[inline]
    pub fn holds(&self, address: i128, span: &Range<i128>) -> bool {
        self.base as i128 <= address + span.start && address + span.end <= self.base as i128 + self.bytes as i128
    }
}

/// How peers on the node reach device memory at an address, if they can.
pub fn share(address: usize) -> SharedAddress {
    let at = DeviceAddress::locate(address).and_then(Result::ok);
    at.map_or_else(SharedAddress::zeroed, |at| node::share(&at))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    region: Region,
    unit: u32,
    is_on_device: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Neighbour {
    rank: i64,
    /// Of its part.
    start: SharedAddress,
}

#[derive(Default)]
pub struct Memory {
    /// By rank, and empty in a dynamic window.
    parts: Vec<Part>,
    pub directory: Option<Directory>,
    /// Carries the active messages of a window that has device memory, or may get some.
    pub comm: Option<Comm>,
    /// The ranks of this node, in ascending order.
    neighbours: Vec<Neighbour>,
}

pub enum Place {
    /// Or in a dynamic window, anywhere but in attached device memory.
    Host,
    Device {
        comm: Comm,
        /// With the target's own address.
        data: Data,
        /// The same address, if the target is on this node.
        shared: Option<SharedAddress>,
    },
}

impl Memory {
    /// Collective.
    pub fn gather(creation: &Creation, is_on_device: bool) -> Outcome<Memory> {
        let region = Region { base: creation.given_base().unwrap_or(0), bytes: creation.bytes };
        let own = Part { region, unit: creation.unit.get() as u32, is_on_device: is_on_device.into() };
        let parts = if creation.is_dynamic() { Vec::new() } else { creation.comm.gather_all(own)? };
        Ok(Memory { parts, ..Memory::default() })
    }

    pub fn has_device_part(&self) -> bool {
        self.parts.iter().any(|part| part.is_on_device != 0)
    }

    /// Collective. Sets up what an access to device memory needs.
    pub fn connect(&mut self, creation: &Creation) -> Outcome {
        if creation.is_dynamic() || self.has_device_part() {
            let start = share(creation.given_base().unwrap_or(0));
            let comm = *self.comm.insert(creation.comm.private_copy()?);
            self.neighbours = comm.gather_on_node(Neighbour { rank: comm.rank().into(), start })?;
            self.directory = creation.is_dynamic().then(|| Directory::new(comm)).transpose()?;
        }
        Ok(())
    }

    /// Collective.
    pub fn free(self) -> Outcome {
        let outcome = self.directory.map_or(Ok(()), Directory::free);
        // SAFETY: the window is the last to use its communicator.
        outcome.and(self.comm.map_or(Ok(()), |comm| unsafe { comm.free() }))
    }

    /// Whether any rank is known to have, or to have had, device memory in the window.
    #[inline]
    pub fn has_device(&self) -> bool {
        self.directory.as_ref().map_or(self.comm.is_some(), Directory::has_device)
    }

    #[inline]
    pub fn find(&self, access: &Access) -> Outcome<Place> {
        let (rank, target) = (access.rank, &access.target);
        let (address, is_on_device, attachment) = match &self.directory {
            Some(directory) => {
                let attachment = directory.find(rank, target)?;
                (target.address(), attachment.is_some(), attachment)
            }
            None => {
                let Part { region, unit, is_on_device } = *self.parts.get(rank as usize).ok_or(ERR_RANK)?;
                let offset = target.address() as isize as i128 * i128::from(unit);
                let (address, span) = (region.base as i128 + offset, target.span());
                if !region.holds(address, &span) {
                    let (first, end, bytes) = (offset + span.start, offset + span.end, region.bytes);
                    warn!(
                        "an access to bytes {first} to {end} is outside rank {rank}'s window of {bytes}. \
                         Check the displacement, which counts units of {unit}, and the target's count and datatype."
                    );
                    return Err(ERR_RMA_RANGE);
                }
                (address as usize, is_on_device != 0, None)
            }
        };
        let Some(comm) = self.comm.filter(|_| is_on_device) else { return Ok(Place::Host) };
        let index = self.neighbours.binary_search_by_key(&rank.into(), |neighbour| neighbour.rank).ok();
        let shared = index.map(|index| SharedAddress { address, ..attachment.unwrap_or(self.neighbours[index].start) });
        // SAFETY: it is in the target's window, and is only used there or through a mapping.
        Ok(Place::Device { comm, data: unsafe { target.at(address) }, shared })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_region_holds_a_span_if_it_holds_each_byte(
            base in prop_oneof![0..8usize, usize::MAX - 16..usize::MAX - 8],
            bytes in 0..8usize,
            (offset, start, length) in (-4..12i128, -6..6i128, 1..6i128),
        ) {
            let address = base as i128 + offset;
            let is_inside = |byte| usize::try_from(address + byte).is_ok_and(|byte| (base..base + bytes).contains(&byte));
            let span = start..start + length;
            prop_assert_eq!(Region { base, bytes }.holds(address, &span), span.clone().all(is_inside));
        }
    }
}
