//! `ferry run --bind-gpu`. mpirun starts each rank through this, on its cores and before the program can start a runtime.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use ferry::device::{self, Backend, DeviceInfo};
use ferry::{explain, settings, warn};
use serde::{Deserialize, Serialize};

use crate::topology::Topology;

const AGENT: &str = "PRTE_MCA_odls_base_exec_agent";
/// Only a rank that has died keeps the others waiting this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A GPU as one rank sees it. A rank's list is by its own ordinals.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Candidate {
    identity: u64,
    distance: u32,
}

/// The variable that has mpirun start each rank through `run`.
pub fn agent() -> Result<(&'static str, String)> {
    let command = env::current_exe()?;
    let text = command.to_str().filter(|text| !text.contains(' ')).with_context(|| {
        format!(
            "--bind-gpu cannot start {command:?}, as mpirun splits that at spaces. Install ferry in a plainer folder"
        )
    })?;
    Ok((AGENT, format!("{text} bind-rank -- {}", env::var(AGENT).unwrap_or_default())))
}

/// Becomes the program. Placement is only for speed, so the program runs without it if need be.
pub fn run(words: &[OsString]) -> Result<()> {
    for setting in [&settings::BACKEND, &settings::VERBOSE] {
        // The component complains about a bad value.
        let _ = env::var(format!("OMPI_MCA_accelerator_ferry_{}", setting.name)).map(|text| setting.set(&text));
    }
    let variables = choose().inspect_err(|error| warn!("--bind-gpu leaves a rank unbound: {error:#}."));
    let error = Command::new(&words[0]).args(&words[1..]).envs(variables.unwrap_or_default()).exec();
    Err(error).with_context(|| format!("cannot run {:?}", words[0]))
}

fn choose() -> Result<Vec<(&'static str, String)>> {
    let number =
        |name| env::var(name).ok().and_then(|text| text.parse().ok()).with_context(|| format!("{name} is not set"));
    let (rank, ranks) = (number("OMPI_COMM_WORLD_LOCAL_RANK")?, number("OMPI_COMM_WORLD_LOCAL_SIZE")?);
    let (backend, gpus) = visible_gpus().unzip();
    let (gpus, topology, cores) = (gpus.unwrap_or_default(), Topology::read(), own_cores());
    let candidate = |gpu: &DeviceInfo| Candidate {
        identity: gpu.identity,
        distance: topology.distance_from_cores(&cores, &topology.place(gpu.pci)),
    };
    // A rank with no GPU takes part too, since the others wait for it.
    let all = exchange(rank, ranks, &gpus.iter().map(candidate).collect::<Vec<_>>())?;
    let ordinal = assign(&all).get(rank).copied().flatten().context("it sees no GPU. `ferry doctor` says why")?;
    explain!("local rank {rank} is bound to {} at {}", gpus[ordinal].name, gpus[ordinal].pci);

    let mut variables =
        Vec::from_iter(gpus[ordinal].pci.is_known().then(|| ("FERRY_GPU", gpus[ordinal].pci.to_string())));
    let lists: &[_] = match backend {
        // HIP obeys CUDA's variable where its own is not set.
        Some(Backend::Hip) => &["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
        Some(Backend::Cuda) => &["CUDA_VISIBLE_DEVICES"],
        _ => &[],
    };
    let given = lists.iter().find_map(|name| env::var(name).ok());
    variables.extend(lists.first().map(|name| (*name, with_first(given.as_deref(), gpus.len(), ordinal))));
    Ok(variables)
}

fn visible_gpus() -> Option<(Backend, Vec<DeviceInfo>)> {
    let wanted = settings::BACKEND.text();
    Backend::ALL.into_iter().filter(|backend| wanted == "auto" || wanted == backend.name()).find_map(|backend| {
        let runtime = device::load(backend).ok()?;
        let gpus = (0..runtime.device_count().ok()?).map(|ordinal| runtime.describe(ordinal).ok());
        gpus.collect::<Option<Vec<_>>>().filter(|gpus| !gpus.is_empty()).map(|gpus| (backend, gpus))
    })
}

fn own_cores() -> Vec<usize> {
    // SAFETY: the set is plain bits, the call writes no more than its size, and the numbers are within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|core| libc::CPU_ISSET(*core, &set)).collect()
    }
}

/// The lists of all ranks of the node, by way of the job's session folder, which mpirun removes.
fn exchange(rank: usize, ranks: usize, own: &[Candidate]) -> Result<Vec<Vec<Candidate>>> {
    let session = env::var_os("PMIX_SERVER_TMPDIR").context("mpirun has named no session folder")?;
    let job = env::var("PMIX_NAMESPACE").unwrap_or_default();
    let file = |rank: usize| PathBuf::from(&session).join(format!("ferry-gpus.{job}.{rank}"));
    fs::write(file(rank), serde_json::to_vec(own)?).with_context(|| format!("cannot write {:?}", file(rank)))?;
    let start = Instant::now();
    let list_of = |rank| loop {
        // A file that is half written does not parse.
        if let Some(list) = fs::read(file(rank)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(list);
        }
        ensure!(start.elapsed() < PATIENCE, "local rank {rank} has not said which GPUs it sees");
        thread::sleep(Duration::from_millis(5));
    };
    (0..ranks).map(list_of).collect()
}

/// Each rank's GPU, by its own ordinal. In each round every GPU takes one rank, and the nearest pairs go first.
fn assign(lists: &[Vec<Candidate>]) -> Vec<Option<usize>> {
    let mut pairs = Vec::new();
    for (rank, list) in lists.iter().enumerate() {
        pairs.extend(list.iter().enumerate().map(|(ordinal, gpu)| (gpu.distance, rank, ordinal, gpu.identity)));
    }
    pairs.sort();
    let mut chosen = vec![None; lists.len()];
    while !pairs.is_empty() {
        let mut taken = BTreeSet::new();
        for &(_, rank, ordinal, identity) in &pairs {
            if chosen[rank].is_none() && taken.insert(identity) {
                chosen[rank] = Some(ordinal);
            }
        }
        pairs.retain(|(_, rank, ..)| chosen[*rank].is_none());
    }
    chosen
}

/// A list of visible devices, turned so that `first` is device 0. The others stay, or IPC could not reach them.
fn with_first(given: Option<&str>, count: usize, first: usize) -> String {
    let named = given.map(|list| list.split(',').map(|name| name.trim().to_owned()).take(count).collect::<Vec<_>>());
    let mut names = named.filter(|names| names.len() == count).unwrap_or((0..count).map(|n| n.to_string()).collect());
    names.rotate_left(first);
    names.join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The GPU of each rank, from the sockets of GPUs and ranks. Each rank numbers the GPUs in its own way.
    fn place(gpus: &[u8], ranks: &[u8]) -> Vec<usize> {
        let list = |(rank, socket): (usize, &u8)| -> Vec<_> {
            let in_own_order = (0..gpus.len()).map(|ordinal| (ordinal + rank) % gpus.len());
            let distance = |gpu: usize| if gpus[gpu] == *socket { 10 } else { 21 };
            in_own_order.map(|gpu| Candidate { identity: gpu as u64, distance: distance(gpu) }).collect()
        };
        let lists: Vec<_> = ranks.iter().enumerate().map(list).collect();
        assign(&lists).iter().zip(&lists).map(|(ordinal, list)| list[ordinal.unwrap()].identity as usize).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranks_are_spread_evenly(gpus in prop::collection::vec(0..3u8, 1..9), ranks in prop::collection::vec(0..3u8, 1..30)) {
            let chosen = place(&gpus, &ranks);
            let loads = (0..gpus.len()).map(|gpu| chosen.iter().filter(|own| **own == gpu).count());
            prop_assert!(loads.clone().max().unwrap() - loads.min().unwrap() <= 1);
        }

        #[test]
        fn all_are_near_when_each_socket_has_its_share_of_ranks(
            (gpus, ranks) in (prop::collection::vec(0..3u8, 1..9), 1..4usize)
                .prop_flat_map(|(gpus, each)| (Just(gpus.clone()), Just(gpus.repeat(each)).prop_shuffle()))
        ) {
            prop_assert_eq!(place(&gpus, &ranks).iter().map(|gpu| gpus[*gpu]).collect::<Vec<_>>(), ranks);
        }
    }

    #[test]
    fn the_users_list_is_turned_and_keeps_its_members() {
        assert_eq!(with_first(None, 3, 1), "1,2,0");
        assert_eq!(with_first(Some("GPU-b, 5,-1,2"), 2, 1), "5,GPU-b");
    }
}
