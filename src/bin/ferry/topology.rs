//! The node as Linux describes it: NUMA nodes, and where PCI devices are among them.

use ferry::device::links;
use std::fs;
use std::path::{Path, PathBuf};

use ferry::device::PciAddress;
use serde::Serialize;

/// Linux's distance from a NUMA node to itself.
const LOCAL_DISTANCE: u32 = 10;

#[derive(Serialize)]
pub struct NumaNode {
    pub number: u32,
    /// As Linux lists them, such as `0-15,32-47`.
    pub cores: String,
    /// To each node, in the order of their numbers.
    #[serde(skip)]
    distances: Vec<u32>,
}

/// Where a PCI device is. Either part may be unknown, as in a virtual machine.
#[derive(Default, Serialize)]
pub struct Place {
    pub numa_node: Option<u32>,
    /// The host bridge, the bridges below it, and the device.
    #[serde(skip)]
    chain: Vec<String>,
}

#[derive(Serialize)]
pub struct Card {
    /// Its RDMA and network interfaces.
    pub names: Vec<String>,
    pub pci: String,
    #[serde(flatten)]
    pub place: Place,
}

pub struct Topology {
    root: PathBuf,
    pub numa_nodes: Vec<NumaNode>,
}

fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// Names and paths, sorted.
fn entries(folder: PathBuf) -> Vec<(String, PathBuf)> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let mut all: Vec<_> = all.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect();
    all.sort();
    all
}

impl NumaNode {
    fn has_core(&self, core: usize) -> bool {
        self.cores.split(',').any(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse().is_ok_and(|first: usize| first <= core) && last.parse().is_ok_and(|last: usize| core <= last)
        })
    }
}

impl Place {
    /// Of the PCI device that a folder of sysfs is, or lies within.
    fn of(folder: &Path) -> Option<Place> {
        let (real, name) = (folder.canonicalize().ok()?, |path: &Path| Some(path.file_name()?.to_str()?.to_owned()));
        let device = real.ancestors().find(|path| name(path).is_some_and(|name| PciAddress::parse(&name).is_some()))?;
        let chain = links::pci_chain(device);
        Some(Place { numa_node: read(device.join("numa_node")).parse().ok(), chain })
    }

    fn common_bridges(&self, other: &Place) -> usize {
        self.chain.iter().zip(&other.chain).take_while(|(own, theirs)| own == theirs).count()
    }

    /// What two devices have in common, in words.
    pub fn relation(&self, other: &Place) -> &'static str {
        match (self.common_bridges(other), self.numa_node.zip(other.numa_node)) {
            (2.., _) => "same PCIe switch",
            (1, _) => "same host bridge",
            (_, Some((own, theirs))) if own == theirs => "same NUMA node",
            (_, Some(_)) => "another NUMA node",
            (_, None) => "distance unknown",
        }
    }
}

impl Topology {
    pub fn read() -> Topology {
        let root = links::sysfs();
        let node = |(name, folder): (String, PathBuf)| {
            let distances = read(folder.join("distance")).split_whitespace().flat_map(str::parse).collect();
            Some(NumaNode {
                number: name.strip_prefix("node")?.parse().ok()?,
                cores: read(folder.join("cpulist")),
                distances,
            })
        };
        let mut numa_nodes: Vec<_> = entries(root.join("devices/system/node")).into_iter().filter_map(node).collect();
        numa_nodes.sort_by_key(|node| node.number);
        Topology { root, numa_nodes }
    }

    pub fn place(&self, pci: PciAddress) -> Place {
        let folder = pci.is_known().then(|| links::folder_of(pci));
        self.completed(folder.and_then(|folder| Place::of(&folder)).unwrap_or_default())
    }

    /// Linux names no node for a device where there is only one.
    fn completed(&self, place: Place) -> Place {
        match &self.numa_nodes[..] {
            [only] => Place { numa_node: Some(only.number), ..place },
            _ => place,
        }
    }

    pub fn cards(&self) -> Vec<Card> {
        let mut cards = Vec::<Card>::new();
        for (name, folder) in
            ["class/infiniband", "class/net"].into_iter().flat_map(|class| entries(self.root.join(class)))
        {
            let Some(place) = Place::of(&folder.join("device")) else { continue };
            let pci = place.chain.last().cloned().unwrap_or_default();
            match cards.iter_mut().find(|card| card.pci == pci) {
                Some(card) => card.names.push(name),
                None => cards.push(Card { names: vec![name], pci, place: self.completed(place) }),
            }
        }
        cards
    }

    /// What is unknown counts as near.
    fn distance(&self, from: Option<u32>, to: Option<u32>) -> u32 {
        let index = |number| self.numa_nodes.iter().position(|node| Some(node.number) == number);
        let known = index(from).zip(index(to)).and_then(|(from, to)| self.numa_nodes[from].distances.get(to));
        known.copied().unwrap_or(LOCAL_DISTANCE)
    }

    /// The mean over the cores.
    pub fn distance_from_cores(&self, cores: &[usize], to: &Place) -> u32 {
        let node_of = |core| self.numa_nodes.iter().find(|node| node.has_core(core)).map(|node| node.number);
        let sum: u32 = cores.iter().map(|core| self.distance(node_of(*core), to.numa_node)).sum();
        sum / cores.len().max(1) as u32
    }

    pub fn nearest<'a>(&self, cards: &'a [Card], to: &Place) -> Vec<&'a Card> {
        let remoteness = |card: &Card| {
            (std::cmp::Reverse(card.place.common_bridges(to)), self.distance(card.place.numa_node, to.numa_node))
        };
        let least = cards.iter().map(remoteness).min();
        cards.iter().filter(|card| Some(remoteness(card)) == least).collect()
    }
}
