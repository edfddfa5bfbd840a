//! The drawing of the node: GPUs and network cards under their NUMA nodes.

use std::collections::BTreeSet;
use std::fmt;

use ferry::device::{Backend, DeviceInfo};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::topology::{Card, Place, Topology};
use ferry::device::links::Link;

#[derive(Serialize)]
struct Gpu {
    backend: &'static str,
    ordinal: i32,
    name: String,
    pci: Option<String>,
    #[serde(flatten)]
    place: Place,
    nearest_cards: Vec<String>,
    /// What it has in common with those cards.
    card_relation: Option<&'static str>,
    /// The ordinals of the devices that it copies to directly.
    reaches: Vec<i32>,
    /// To the other GPUs.
    links: Option<&'static str>,
}

pub struct Node {
    topology: Topology,
    cards: Vec<Card>,
    gpus: Vec<Gpu>,
}

impl Default for Node {
    fn default() -> Self {
        let topology = Topology::read();
        Node { cards: topology.cards(), topology, gpus: Vec::new() }
    }
}

impl Node {
    pub fn add(&mut self, backend: Backend, ordinal: i32, info: &DeviceInfo, reaches: Vec<i32>, link: Link) {
        let place = self.topology.place(info.pci);
        let nearest = if info.pci.is_known() { self.topology.nearest(&self.cards, &place) } else { Vec::new() };
        self.gpus.push(Gpu {
            backend: backend.name(),
            ordinal,
            name: info.name.clone(),
            pci: info.pci.is_known().then(|| info.pci.to_string()),
            nearest_cards: nearest.iter().map(|card| card.names[0].clone()).collect(),
            card_relation: nearest.first().map(|card| card.place.relation(&place)),
            place,
            reaches,
            links: match (link, backend) {
                (Link::Unknown, _) => None,
                (Link::Pcie, _) => Some("PCIe"),
                (Link::Mesh, Backend::Cuda) => Some("NVLink"),
                (Link::Mesh, _) => Some("an xGMI mesh"),
                (Link::Switch, _) => Some("a switch"),
            },
        });
    }
}

impl Serialize for Node {
    fn serialize<Out: Serializer>(&self, out: Out) -> Result<Out::Ok, Out::Error> {
        json!({ "numa_nodes": self.topology.numa_nodes, "gpus": self.gpus, "cards": self.cards }).serialize(out)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (label, pci) = (format!("{} {}", self.backend, self.ordinal), self.pci.as_deref().unwrap_or("no address"));
        let peers: Vec<_> = self.reaches.iter().map(i32::to_string).collect();
        let peers = if peers.is_empty() { "no other".into() } else { peers.join(", ") };
        write!(out, "{pci:<12}  {label:<9} {}; reaches {peers}", self.name)?;
        self.links.map_or(Ok(()), |links| write!(out, " over {links}"))?;
        let cards = self.nearest_cards.join(", ");
        self.card_relation.map_or(Ok(()), |relation| write!(out, "; nearest card {cards} ({relation})"))
    }
}

impl fmt::Display for Node {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let gpus = self.gpus.iter().map(|gpu| (gpu.place.numa_node, gpu.to_string()));
        let card =
            |card: &Card| (card.place.numa_node, format!("{}  {:<9} {}", card.pci, "network", card.names.join(", ")));
        let devices: BTreeSet<_> = gpus.chain(self.cards.iter().map(card)).collect();
        for node in self.topology.numa_nodes.iter().map(Some).chain([None]) {
            let number = node.map(|node| node.number);
            let lines: Vec<_> = devices.iter().filter(|(at, _)| *at == number).map(|(_, line)| line).collect();
            match node {
                Some(node) if !node.cores.is_empty() => {
                    writeln!(out, "NUMA node {}, cores {}", node.number, node.cores)?
                }
                _ if lines.is_empty() => {}
                Some(node) => writeln!(out, "NUMA node {}, no cores", node.number)?,
                None => writeln!(out, "NUMA node unknown")?,
            }
            for (index, line) in lines.iter().enumerate() {
                writeln!(out, "{}── {line}", if index + 1 < lines.len() { '├' } else { '└' })?;
            }
        }
        Ok(())
    }
}
