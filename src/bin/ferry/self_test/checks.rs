//! The checks: what each runs, where, with which settings, and what the statistics must then show.

use anyhow::{Context, Result};

use super::machine::Machine;
use super::rank::Rank;
use super::{collectives, messages, windows};

pub struct Check {
    pub name: &'static str,
    pub about: &'static str,
    /// Fails if any data is wrong.
    pub exercise: fn(&Rank) -> Result<()>,
    pub ranks: Ranks,
    pub settings: &'static str,
    pub route: &'static [Sign],
}

#[derive(Clone, Copy)]
pub enum Ranks {
    OnOneDevice(usize),
    /// Two on a device whose memory the CPU can address.
    OnLargeBar,
    /// They take the devices in turn.
    Apart(usize),
    OnEveryDevice,
}

/// What a counter shows, summed over the ranks, when the data takes the intended path.
#[derive(Clone, Copy)]
pub enum Sign {
    Some(&'static str),
    None(&'static str),
    AtMost(&'static str, u64),
}

impl Check {
    /// How many ranks the check takes, or else what the machine lacks for it.
    pub fn ranks_on(&self, machine: &Machine) -> Result<usize, &'static str> {
        match self.ranks {
            Ranks::OnOneDevice(ranks) => Ok(ranks),
            Ranks::OnLargeBar if machine.devices[0].large_bar => Ok(2),
            Ranks::OnLargeBar => Err("the CPU cannot address this device's memory"),
            _ if machine.devices.len() < 2 => Err("there is only one device"),
            Ranks::Apart(ranks) => Ok(ranks),
            Ranks::OnEveryDevice => Ok(machine.devices.len()),
        }
    }

    pub fn spans_devices(&self) -> bool {
        matches!(self.ranks, Ranks::Apart(_) | Ranks::OnEveryDevice)
    }
}

pub fn named(typed: &str) -> Result<&'static Check> {
    let check = CHECKS.iter().find(|check| check.name.eq_ignore_ascii_case(typed.trim()));
    check.with_context(|| format!("choose from {}", Vec::from_iter(CHECKS.iter().map(|check| check.name)).join(", ")))
}

const IPC: Sign = Sign::Some("ipc_bytes");
const STAGED: Sign = Sign::Some("staged_bytes");
/// A send of up to 4 KiB goes through the host if its receive is late.
const LITTLE_STAGED: Sign = Sign::AtMost("staged_bytes", 1 << 20);
const BY_KERNEL: &[Sign] = &[IPC, LITTLE_STAGED, Sign::Some("launches")];
const BY_RUNTIME: &[Sign] = &[IPC, LITTLE_STAGED, Sign::Some("driver_copies")];
const BY_RESIDENT: &[Sign] = &[IPC, LITTLE_STAGED, Sign::Some("resident_launches"), Sign::None("driver_copies")];
const BY_LAYOUT: &[Sign] = &[IPC, LITTLE_STAGED, Sign::Some("packed_bytes"), Sign::Some("tables")];
const DIRECT: &[Sign] = &[Sign::Some("direct_collectives"), Sign::None("staged_reductions")];
const BY_WINDOW: &[Sign] = &[IPC, Sign::Some("window_orders"), Sign::Some("window_reduced_bytes")];
const TWO: Ranks = Ranks::OnOneDevice(2);
const THREE: Ranks = Ranks::OnOneDevice(3);
const APART: Ranks = Ranks::Apart(2);

macro_rules! checks {
    ($($name:literal: $exercise:path, $ranks:expr, $settings:literal, $route:expr, $about:literal;)*) => {
        pub const CHECKS: &[Check] = &[$(Check {
            name: $name, about: $about, exercise: $exercise, ranks: $ranks, settings: $settings, route: $route,
        }),*];
    };
}

checks! {
    "messages": messages::all_sizes, TWO, "", BY_KERNEL, "device to device, with the defaults";
    "copy-kernel": messages::all_sizes, TWO, "resident=0 hand_over=0",
        &[IPC, LITTLE_STAGED, Sign::Some("launches"), Sign::None("resident_launches")], "a launch for each batch";
    "runtime-copies": messages::all_sizes, TWO, "kernels=0",
        &[IPC, LITTLE_STAGED, Sign::Some("driver_copies"), Sign::None("launches")], "without ferry's kernels";
    "long-messages": messages::long, TWO, "", BY_RUNTIME, "past the copy kernel's limit";
    "resident": messages::stream, TWO, "resident=1 hand_over=0 linger_us=2000", BY_RESIDENT,
        "a kernel that waits for the next message";
    "hand-over": messages::stream, TWO, "resident=0 hand_over=1 take_back_us=1000000",
        &[IPC, LITTLE_STAGED, Sign::Some("served_for_peer")], "the sender issues the copies";
    "resident-hand-over": messages::all_sizes, TWO, "resident=1 hand_over=1",
        &[IPC, LITTLE_STAGED, Sign::Some("resident_launches")], "both together";
    "to-self": messages::all_sizes, Ranks::OnOneDevice(1), "", BY_KERNEL, "within one rank";
    "parked": messages::before_their_receives, TWO, "", &[Sign::Some("parked")], "small sends with no receive yet";
    "staged": messages::all_sizes, TWO, "ipc=0", &[STAGED, Sign::None("ipc_bytes")], "through host memory";
    "host-memory": messages::with_host_memory, TWO, "memcpyH2D_limit=0 memcpyD2H_limit=0",
        &[IPC, STAGED, Sign::None("bar_bytes")], "from and to pageable and pinned memory";
    "large-bar": messages::with_host_memory, Ranks::OnLargeBar, "ipc=0", &[Sign::Some("bar_bytes")],
        "the CPU copies device memory";
    "managed-memory": messages::with_managed_memory, TWO, "", &[IPC], "which has no IPC handle";
    "pool-memory": messages::with_pool_memory, TWO, "", &[], "stream-ordered allocations, by either route";
    "small-allocations": messages::from_small_allocations, TWO, "", &[IPC, Sign::None("staged_bytes")],
        "which share a block of the driver's";
    "freed-memory": messages::from_new_allocations, TWO, "", &[IPC, LITTLE_STAGED, Sign::Some("ipc_closes")],
        "a new allocation for each message";
    "datatypes": messages::of_datatypes, TWO, "", BY_LAYOUT, "a subarray and an indexed type, by kernel";
    "reductions": collectives::reductions, THREE, "", DIRECT, "by kernel";
    "staged-reductions": collectives::reductions, THREE, "ipc=0",
        &[Sign::Some("staged_reductions"), Sign::None("direct_collectives")], "on the host";
    "collective-copies": collectives::copies, THREE, "", DIRECT, "Bcast, Allgather and Alltoall";
    "reduction-and-gather": collectives::reduction_and_gather, TWO, "", &[], "by whichever route the settings give";
    "one-sided": windows::accesses, TWO, "", BY_WINDOW, "Put, Get and Accumulate";
    "peer-messages": messages::all_sizes, Ranks::OnEveryDevice, "", BY_KERNEL, "a ring of all devices";
    "peer-bandwidth": super::pairs::measure, Ranks::OnEveryDevice, "", &[IPC, LITTLE_STAGED], "of each pair, in messages of 16 MiB";
    "peer-long-messages": messages::long, APART, "", BY_RUNTIME, "between two devices";
    "peer-resident": messages::stream, APART, "resident=1 linger_us=2000", BY_RESIDENT, "between two devices";
    "peer-datatypes": messages::of_datatypes, APART, "", BY_LAYOUT, "between two devices";
    "peer-reductions": collectives::reductions, Ranks::Apart(3), "", DIRECT, "across devices";
    "peer-collective-copies": collectives::copies, Ranks::Apart(3), "", DIRECT, "across devices";
    "peer-one-sided": windows::accesses, APART, "", BY_WINDOW, "writes into another device";
}
