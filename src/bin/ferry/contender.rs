//! Who takes part in a comparison: ferry, variants of it, and the stock transports present.

use std::env;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use ferry::device::Backend;
use serde::Serialize;

use crate::open_mpi::{Inventory, OpenMpi};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Memory {
    Cuda,
    Rocm,
    #[value(skip)]
    Opencl,
    Host,
}

impl From<Backend> for Memory {
    fn from(backend: Backend) -> Self {
        match backend {
            Backend::Cuda => Self::Cuda,
            Backend::Hip => Self::Rocm,
            Backend::OpenCl => Self::Opencl,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Ferry,
    Peer,
    /// The driver alone, with no MPI.
    Floor,
}

#[derive(Serialize)]
pub struct Contender {
    pub name: String,
    pub role: Role,
    pub collectives_only: bool,
    /// Takes mpirun's arguments.
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Choice {
    /// Use the emulated GPU, which no stock transport supports
    #[arg(long)]
    pub emulate: bool,
    /// Who takes part [default: all that are present, but `sm` only where it is the stock choice]
    #[arg(long, value_delimiter = ',', value_name = "NAMES", value_parser = tidy_name)]
    contenders: Vec<String>,
    /// Add ferry with these MCA settings, as in 'ipc=0 btl=self,sm'; may be repeated
    #[arg(long, value_name = "SETTINGS")]
    variant: Vec<String>,
}

fn tidy_name(typed: &str) -> Result<String> {
    Ok(typed.trim().to_lowercase())
}

struct Peer {
    name: &'static str,
    /// Where it runs without being asked for. `sm` stages device memory, which takes very long.
    usual_for: &'static [Memory],
    also_for: &'static [Memory],
    component: &'static str,
    collectives_only: bool,
    flags: &'static [&'static str],
}

const ANY: &[Memory] = &[Memory::Cuda, Memory::Rocm, Memory::Host];
const UCX_FLAGS: &str = "--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";

const PEERS: &[Peer] = &[
    Peer {
        name: "sm",
        usual_for: &[Memory::Rocm, Memory::Host],
        also_for: &[Memory::Cuda],
        component: "btl/sm",
        collectives_only: false,
        flags: &["--mca pml ob1 --mca btl self,sm"],
    },
    Peer {
        name: "smcuda",
        usual_for: &[Memory::Cuda],
        also_for: &[],
        component: "btl/smcuda",
        collectives_only: false,
        flags: &["--mca pml ob1 --mca btl self,smcuda"],
    },
    Peer {
        name: "ucx",
        usual_for: ANY,
        also_for: &[],
        component: "pml/ucx",
        collectives_only: false,
        flags: &[UCX_FLAGS],
    },
    Peer {
        name: "ucc",
        usual_for: ANY,
        also_for: &[],
        component: "coll/ucc",
        collectives_only: true,
        flags: &[UCX_FLAGS, "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100"],
    },
];

impl Peer {
    fn contender(&self, memory: Memory) -> Contender {
        let variables = match memory {
            Memory::Cuda => "OMPI_MCA_opal_cuda_support=1 UCX_TLS=self,sm,cuda",
            Memory::Rocm => "UCX_TLS=self,sm,rocm",
            Memory::Host | Memory::Opencl => "OMPI_MCA_accelerator=null UCX_TLS=self,sm",
        };
        // The shell may hold the exports of `ferry env`.
        let stock = "env -u OMPI_MCA_opal_mca_base_component_path -u OMPI_MCA_accelerator -u OMPI_MCA_btl";
        let parts = [stock, variables, "mpirun --allow-run-as-root"].into_iter().chain(self.flags.iter().copied());
        Contender {
            name: self.name.into(),
            role: Role::Peer,
            collectives_only: self.collectives_only,
            command: parts.flat_map(str::split_whitespace).map(String::from).collect(),
        }
    }
}

impl Contender {
    /// ferry with these MCA settings, which spaces separate.
    pub fn ferry(emulate: bool, settings: &str, inventory: &Inventory) -> Result<Self> {
        const PREFIX: &str = "accelerator_ferry_";
        // Comparisons stay on one node, where btl/tcp has no use for the real interfaces and may complain about them.
        let mut command = vec!["env".into(), "OMPI_MCA_btl_tcp_if_include=lo".into()];
        command.extend([env::current_exe()?.to_string_lossy().into_owned(), "run".into()]);
        command.extend(emulate.then(|| "--emulate".into()));
        command.extend(["--allow-run-as-root", "-x", "OMPI_MCA_accelerator_ferry_stats=1"].map(String::from));
        let mut label = Vec::new();
        for setting in settings.split_whitespace() {
            let (name, value) = setting.split_once('=').with_context(|| format!("{setting:?} is not NAME=VALUE"))?;
            // Open MPI ignores a name that it does not know, and the variant would be plain ferry in disguise.
            let full_name =
                [format!("{PREFIX}{name}"), name.into()].into_iter().find(|name| inventory.parameter(name).is_some());
            let full_name =
                full_name.with_context(|| format!("{name:?} is no MCA parameter. `ompi_info --all` lists them"))?;
            command.extend(["--mca".into(), full_name, value.into()]);
            label.push(setting.trim_start_matches(PREFIX));
        }
        let name = if label.is_empty() { "ferry".into() } else { label.join(" ") };
        Ok(Self { name, role: Role::Ferry, collectives_only: false, command })
    }
}

impl Choice {
    pub fn includes(&self, name: &str) -> bool {
        self.contenders.is_empty() || self.contenders.iter().any(|chosen| chosen == name)
    }

    /// `others` names the contenders that the caller adds.
    pub fn resolve(&self, inventory: &Inventory, memory: Memory, others: &[&str]) -> Result<Vec<Contender>> {
        let stock_support = match memory {
            Memory::Host => true,
            Memory::Opencl => false,
            _ if self.emulate => false,
            Memory::Cuda => inventory.has_component("accelerator/cuda"),
            Memory::Rocm => inventory.has_component("accelerator/rocm"),
        };
        let suits = |peer: &&Peer| peer.usual_for.contains(&memory) || peer.also_for.contains(&memory);
        let present: Vec<_> = PEERS
            .iter()
            .filter(suits)
            .filter(|peer| stock_support && inventory.has_component(peer.component))
            .collect();

        let names: Vec<_> =
            ["ferry"].iter().chain(others).copied().chain(present.iter().map(|peer| peer.name)).collect();
        if let Some(absent) = self.contenders.iter().find(|name| !names.contains(&name.as_str())) {
            bail!("there is no contender {absent:?} for this Open MPI and device. Choose from {}", names.join(", "));
        }

        let plain = self.includes("ferry").then_some("");
        let variants = plain.into_iter().chain(self.variant.iter().map(String::as_str));
        let mut all =
            variants.map(|settings| Contender::ferry(self.emulate, settings, inventory)).collect::<Result<Vec<_>>>()?;
        let wanted = |peer: &&Peer| {
            self.includes(peer.name) && (peer.usual_for.contains(&memory) || !self.contenders.is_empty())
        };
        all.extend(present.into_iter().filter(wanted).map(|peer| peer.contender(memory)));
        Ok(all)
    }
}

/// For scripts/osu, which so needs no table of its own.
pub fn print_json(choice: &Choice, memory: Memory) -> Result<()> {
    let contenders = choice.resolve(&OpenMpi::find()?.inventory()?, memory, &[])?;
    println!("{}", serde_json::to_string(&contenders)?);
    Ok(())
}
