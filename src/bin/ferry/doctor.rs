//! `ferry doctor`: what is here, what will work, and how to mend what will not.

mod node;

use anyhow::{Result, bail, ensure};
use ferry::device::opencl::{self, OpenCl};
use ferry::device::{self, Backend, Runtime, kernels};
use serde::Serialize;
use serde_json::json;

use self::node::Node;
use crate::bench::job::PLAIN;
use crate::bench::job::{self, Outcome, Setup};
use crate::bench::point_to_point::LATENCY;
use crate::contender::Contender;
use crate::open_mpi::{Inventory, OpenMpi};

const EXPLAIN: &str = "Run your job with `--mca accelerator_ferry_verbose 1` to see why.";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Not there, and not needed.
    Absent,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    status: Status,
    detail: String,
    cure: Option<&'static str>,
}

#[derive(Default)]
struct Report {
    findings: Vec<Finding>,
    has_gpu: bool,
    has_opencl: bool,
    node: Node,
}

pub fn run(as_json: bool) -> Result<()> {
    let mut report = Report::default();
    let installation = report.examine_open_mpi();
    report.examine_runtimes();
    if let Some((mpi, inventory)) = installation {
        report.examine_settings(&inventory);
        if let Err(error) = report.try_a_job(&mpi, &inventory) {
            report.add("peer to peer", Status::Error, format!("{error:#}"), None);
        }
        if let Err(error) = report.try_collectives(&mpi, &inventory) {
            report.add("collectives", Status::Error, format!("{error:#}"), None);
        }
        if let Err(error) = report.examine_network(&mpi, &inventory) {
            report.add("between nodes", Status::Error, format!("{error:#}"), None);
        }
        if let Err(error) = report.try_an_opencl_job(&mpi, &inventory) {
            let status =
                if job::has_gpu(Backend::OpenCl) && !has_gpu_with_ipc() { Status::Error } else { Status::Warning };
            report.add("opencl job", status, format!("{error:#}"), Some("Check the OpenCL runtime with clinfo."));
        }
    }

    let is_sound = report.findings.iter().all(|finding| finding.status != Status::Error);
    if as_json {
        println!(
            "{:#}",
            json!({ "gpu_ready": is_sound && report.has_gpu, "findings": report.findings, "node": report.node })
        );
    } else {
        report.findings.iter().for_each(Finding::print);
        print!("\n{}", report.node);
    }
    ensure!(is_sound, "this machine is not ready. The report says why");
    Ok(())
}

impl Finding {
    fn print(&self) {
        let status = match self.status {
            Status::Ok => "ok",
            Status::Absent => "-",
            Status::Warning => "warning",
            Status::Error => "ERROR",
        };
        println!("{status:<8} {:<16} {}", self.subject, self.detail);
        if let Some(cure) = self.cure {
            println!("{:26}{cure}", "");
        }
    }
}

impl Report {
    fn add(&mut self, subject: &str, status: Status, detail: String, cure: Option<&'static str>) {
        self.findings.push(Finding { subject: subject.into(), status, detail, cure });
    }

    fn ok(&mut self, subject: &str, detail: String) {
        self.add(subject, Status::Ok, detail, None);
    }

    fn warn(&mut self, subject: &str, detail: String, cure: &'static str) {
        self.add(subject, Status::Warning, detail, Some(cure));
    }

    /// The installation, if it loads ferry.
    fn examine_open_mpi(&mut self) -> Option<(OpenMpi, Inventory)> {
        // These errors name their own cures.
        let mpi =
            OpenMpi::find().map_err(|error| self.add("Open MPI", Status::Error, format!("{error:#}"), None)).ok()?;
        self.ok("Open MPI", format!("{} at {}", mpi.version, mpi.mpirun.display()));
        let inventory =
            mpi.inventory().map_err(|error| self.add("components", Status::Error, format!("{error:#}"), None)).ok()?;

        if inventory.has_component("accelerator/ferry") {
            let all = ["accelerator/ferry", "coll/ferry", "osc/ferry"].into_iter();
            self.ok("components", all.filter(|name| inventory.has_component(name)).collect::<Vec<_>>().join(", "));
            crate::install::library().into_iter().for_each(|path| self.ok("library", path.display().to_string()));
            return Some((mpi, inventory));
        }
        let cure = "`ferry run --mca mca_base_component_show_load_errors all -n 1 ompi_info` says why.";
        let detail = format!("Open MPI does not load ferry. {}", inventory.complaints);
        self.add("components", Status::Error, detail, Some(cure));
        None
    }

    fn examine_settings(&mut self, inventory: &Inventory) {
        const CURE: &str = "Remove the setting from your environment or ~/.openmpi/mca-params.conf.";
        for (framework, needed) in [("accelerator", "ferry"), ("btl", "sm"), ("btl", "self")] {
            let list = inventory.parameter(framework).unwrap_or_default();
            let is_named = list.trim_start_matches('^').split(',').any(|name| name == needed);
            if !list.is_empty() && is_named == list.starts_with('^') {
                self.warn("settings", format!("{framework}={list} leaves out {needed}, which ferry needs"), CURE);
            }
        }
    }

    fn examine_runtimes(&mut self) {
        for backend in Backend::ALL {
            match device::load(backend) {
                Ok(runtime) => self.examine_runtime(runtime),
                Err(error) => self.add(backend.name(), Status::Absent, error.to_string(), None),
            }
        }
        if !self.has_gpu {
            let cure =
                "If there is one, put its runtime's folder on LD_LIBRARY_PATH. `ferry run --emulate` needs none.";
            self.warn("GPU", "none found, so jobs run as if ferry were absent".into(), cure);
        }
    }

    fn examine_runtime(&mut self, runtime: &'static dyn Runtime) {
        let (name, (major, minor)) = (runtime.backend().name(), runtime.version());
        let found = format!("{major}.{minor} at {}", runtime.library_path().display());
        let count = match runtime.device_count() {
            Ok(count @ 1..) => count,
            none => {
                let why = none.map_or_else(|error| error.to_string(), |_| "it has no device".into());
                let cure = match runtime.backend() {
                    Backend::Hip => "Check ROCR_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES, and your access to /dev/kfd.",
                    Backend::Cuda => "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists the GPU.",
                    // Many machines have the loader and nothing behind it.
                    Backend::OpenCl => return self.add(name, Status::Absent, format!("{why} with SVM"), None),
                };
                return self.warn(name, format!("{found}, but {why}"), cure);
            }
        };
        self.has_gpu |= job::has_gpu(runtime.backend());
        self.has_opencl |= runtime.backend() == Backend::OpenCl;
        self.ok(name, found);
        for ordinal in 0..count {
            let subject = format!("{name} device {ordinal}");
            if let Err(error) = self.examine_device(runtime, &subject, ordinal, count) {
                self.add(&subject, Status::Error, error.to_string(), Some("Check the GPU with the vendor's tools."));
            }
        }
        match load_kernels(runtime) {
            Ok(()) => self.ok("kernels", format!("they load on {name} device 0")),
            Err(error) => {
                let cure = match runtime.backend() {
                    Backend::Hip => "Install the hiprtc and comgr of this ROCm.",
                    Backend::Cuda => "Update the NVIDIA driver.",
                    Backend::OpenCl => "Install the compiler of this OpenCL runtime.",
                };
                self.warn("kernels", format!("{error}. The runtime's slower copies are used instead"), cure);
            }
        }
    }

    fn examine_device(
        &mut self,
        runtime: &'static dyn Runtime,
        subject: &str,
        ordinal: i32,
        count: i32,
    ) -> device::Result<()> {
        let info = runtime.describe(ordinal)?;
        let bar = if info.large_bar { ", CPU-mapped (large BAR)" } else { "" };
        let sharing = if info.time_sliced { ", processes take turns on it" } else { "" };
        let address = if info.pci.is_known() { format!(" at {}", info.pci) } else { String::new() };
        self.ok(subject, format!("{}{address}{bar}{sharing}", info.name));
        // It takes a context, which is slow to make on every GPU of a large node.
        if ordinal == 0 {
            let _entered = runtime.enter(runtime.open_device(ordinal)?)?;
            self.ok(subject, runtime.stream_limits()?.to_string());
        }
        let (mut reached, mut unreachable) = (Vec::new(), Vec::new());
        for peer in (0..count).filter(|&peer| peer != ordinal) {
            match runtime.can_access_peer(ordinal, peer)? {
                true => reached.push(peer),
                false => unreachable.push(peer.to_string()),
            }
        }
        self.node.add(runtime.backend(), ordinal, &info, reached, runtime.link(ordinal));
        if runtime.backend() == Backend::OpenCl {
            // Its messages are staged whatever it reaches.
            return OpenCl::get()?.hardware(ordinal).map(|hardware| self.list_extensions(subject, hardware));
        }
        if !unreachable.is_empty() {
            let detail = format!("no peer access to device {}, so those messages are staged", unreachable.join(", "));
            self.warn(
                subject,
                detail,
                "Enable large BAR in the firmware, and check the PCIe topology, ACS and the IOMMU.",
            );
        }
        Ok(())
    }

    fn list_extensions(&mut self, subject: &str, hardware: &opencl::Hardware) {
        let used: Vec<_> = opencl::USED_EXTENSIONS.into_iter().filter(|name| hardware.offers(name)).collect();
        if !used.is_empty() {
            self.ok(subject, format!("ferry uses {}", used.join(", ")));
        }
        if let queues @ 1.. = hardware.real_time_queues() {
            self.ok(subject, format!("{queues} real-time queues"));
        }
        if let Some((count, bytes)) = hardware.semaphores() {
            self.ok(subject, format!("cl_amd_semaphore: at most {count} of {bytes} bytes each. ferry uses none"));
        }
    }

    fn try_an_opencl_job(&mut self, mpi: &OpenMpi, inventory: &Inventory) -> Result<()> {
        if self.has_opencl {
            let setup = Setup::on(Some(Backend::OpenCl), mpi, inventory, false, 1, 60)?;
            let ferry = Contender::ferry(false, "backend=opencl", inventory)?;
            if let Some(failure) = setup.run(&ferry, &LATENCY, PLAIN, 2, &[1 << 20], || ())?.failure {
                bail!("a job of two ranks failed: {failure}");
            }
            self.ok("opencl job", "two ranks moved 1 MiB of SVM through the host, data checked".into());
        }
        Ok(())
    }

    /// Only a job shows which PML Open MPI chooses here.
    fn examine_network(&mut self, mpi: &OpenMpi, inventory: &Inventory) -> Result<()> {
        const SUBJECT: &str = "between nodes";
        const CURE: &str =
            "If the network has GPUDirect RDMA, use an Open MPI whose UCX or libfabric was built for this GPU.";
        let emulate = !has_gpu_with_ipc();
        let setup = Setup::on(None, mpi, inventory, emulate, 1, 60)?;
        let ferry = Contender::ferry(emulate, "start_site_pml=1 verbose=1", inventory)?;
        let outcome = setup.run(&ferry, &LATENCY, PLAIN, 2, &[8], || ())?;
        let said = |start| outcome.said.iter().find_map(|line| line.strip_prefix("ferry: ")?.strip_prefix(start));
        let carrier = said("between nodes: ").or_else(|| said("point-to-point messages are left to "));
        match (carrier, &outcome.failure) {
            (_, Some(failure)) => bail!("a job that starts the site's PML failed: {failure}"),
            (Some(carrier), _) if !emulate && carrier.contains("staged") && !carrier.starts_with("pml/ob1") => {
                self.warn(SUBJECT, carrier.into(), CURE)
            }
            (carrier, _) => self.ok(SUBJECT, carrier.unwrap_or("a PML that ferry does not know").into()),
        }
        Ok(())
    }

    /// The site's files and the user's decide which components a collective passes through.
    fn try_collectives(&mut self, mpi: &OpenMpi, inventory: &Inventory) -> Result<()> {
        const SUBJECT: &str = "collectives";
        const CURE: &str =
            "Look for coll and accelerator_ferry settings in your environment and Open MPI's parameter files.";
        let emulate = !has_gpu_with_ipc();
        let setup = Setup::on(None, mpi, inventory, emulate, 1, 60)?;
        let arguments = ["self-test-rank", "reduction-and-gather", setup.backend.name()];
        let outcome = setup.start(&Contender::ferry(emulate, "", inventory)?, 2, &arguments, || ())?;
        let job =
            format!("a reduction and a gather of device buffers{}", if emulate { " on the emulator" } else { "" });
        match &outcome.failure {
            Some(failure) => self.add(SUBJECT, Status::Error, format!("{job} failed: {failure}"), Some(CURE)),
            None if has_counted(&outcome, "direct_collectives=") => self.ok(SUBJECT, format!("{job}, data checked")),
            None => self.warn(SUBJECT, format!("{job} were right, but went through the host"), CURE),
        }
        Ok(())
    }

    /// Only a real job shows that Open MPI's layouts are known and that the runtime shares memory between processes.
    fn try_a_job(&mut self, mpi: &OpenMpi, inventory: &Inventory) -> Result<()> {
        const SUBJECT: &str = "peer to peer";

        let emulate = !has_gpu_with_ipc();
        let setup = Setup::on(None, mpi, inventory, emulate, 1, 60)?;
        let outcome = setup.run(&Contender::ferry(emulate, "", inventory)?, &LATENCY, PLAIN, 2, &[1 << 20], || ())?;
        let place = if emulate { " on the emulator" } else { "" };
        match &outcome.failure {
            Some(failure) => {
                self.add(SUBJECT, Status::Error, format!("a job of two ranks{place} failed: {failure}"), Some(EXPLAIN))
            }
            None if has_counted(&outcome, "ipc_bytes=") => {
                self.ok(SUBJECT, format!("two ranks{place} moved 1 MiB device to device, data checked"))
            }
            None => {
                self.warn(SUBJECT, format!("two ranks{place} moved 1 MiB correctly, but through the host"), EXPLAIN)
            }
        }
        Ok(())
    }
}

fn has_gpu_with_ipc() -> bool {
    [Backend::Hip, Backend::Cuda].into_iter().any(job::has_gpu)
}

fn load_kernels(runtime: &'static dyn Runtime) -> device::Result<()> {
    let _entered = runtime.enter(runtime.open_device(0)?)?;
    runtime.load_module(runtime.compile(if runtime.ipc().is_ok() { &kernels::COPY } else { &kernels::PACK })?).map(drop)
}

fn has_counted(outcome: &Outcome, key: &str) -> bool {
    let mut pairs = outcome.stats.iter().flat_map(|line| line.split_whitespace());
    pairs.any(|pair| pair.strip_prefix(key).is_some_and(|count| count != "0"))
}
