//! The links between the devices, and the bytes that this process has sent over each, in each direction.

use crate::settings::SETTINGS;
use parking_lot::Mutex;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// A link for each pair.
    Mesh,
    /// A link for each device.
    Switch,
    /// PCIe: two switches with half of the devices each, and one link between them.
    Tree,
}

static CARRIED: Mutex<BTreeMap<(String, String), usize>> = Mutex::new(BTreeMap::new());

/// The ends of the links from one physical device to another.
pub fn path(from: usize, to: usize) -> Vec<String> {
    let switch_of =
        |device| format!("switch{}", usize::from(SETTINGS.links == Layout::Tree && 2 * device >= SETTINGS.devices));
    let switches = [switch_of(from), switch_of(to)].into_iter().filter(|_| SETTINGS.links != Layout::Mesh);
    let mut path: Vec<_> = [from.to_string()].into_iter().chain(switches).chain([to.to_string()]).collect();
    path.dedup();
    path
}

pub fn count(from: usize, to: usize, bytes: usize) {
    if from != to {
        for link in path(from, to).windows(2) {
            *CARRIED.lock().entry((link[0].clone(), link[1].clone())).or_default() += bytes;
        }
    }
}

pub fn counts() -> Vec<String> {
    CARRIED.lock().iter().map(|((from, to), bytes)| format!("link_{from}_{to}={bytes}")).collect()
}
