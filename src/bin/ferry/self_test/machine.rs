//! The runtime and devices, as a rank sees them.

use anyhow::{Context, Result};
use ferry::device::{self, Backend};
use serde::{Deserialize, Serialize};

use crate::bench::job::Setup;

/// The check under whose name a process describes the machine.
pub const QUESTION: &str = "machine";

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub runtime: String,
    pub devices: Vec<Device>,
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub pci: String,
    pub multiprocessors: u32,
    pub large_bar: bool,
    pub flush_register: bool,
    /// The other devices whose memory it can address.
    pub peers: Vec<i32>,
}

impl Machine {
    /// Asks another process, since the emulator is loaded only there.
    pub fn ask(setup: &Setup) -> Result<Machine> {
        let outcome = setup.start(&setup.driver(), 1, &["self-test-rank", QUESTION, setup.backend.name()], || ())?;
        let answer = outcome.said.iter().find_map(|line| serde_json::from_str(line).ok());
        let machine = answer.filter(|machine: &Machine| !machine.devices.is_empty());
        let trouble = || Vec::from_iter(outcome.said.iter().chain(&outcome.bad_end).map(String::as_str)).join(" | ");
        machine.with_context(|| format!("cannot list the devices: {}. `ferry doctor` may say why", trouble()))
    }

    pub fn look(backend: Backend) -> Result<Machine> {
        let runtime = device::load(backend)?;
        let (count, (major, minor)) = (runtime.device_count()?, runtime.version());
        let describe = |ordinal| {
            let info = runtime.describe(ordinal)?;
            let is_peer = |peer: &i32| *peer != ordinal && runtime.can_access_peer(ordinal, *peer).unwrap_or(false);
            Ok(Device {
                name: info.name,
                pci: info.pci.to_string(),
                multiprocessors: info.multiprocessors,
                large_bar: info.large_bar,
                flush_register: info.flush_register.is_some(),
                peers: (0..count).filter(is_peer).collect(),
            })
        };
        let devices = (0..count).map(describe).collect::<Result<_>>()?;
        Ok(Machine { runtime: format!("{} {major}.{minor}", backend.name()), devices })
    }

    /// Whether each of the devices that so many ranks take reaches all the others.
    pub fn links(&self, ranks: usize) -> bool {
        let used = ranks.min(self.devices.len());
        self.devices[..used]
            .iter()
            .all(|device| device.peers.iter().filter(|peer| **peer < used as i32).count() == used - 1)
    }
}
