//! The Open MPI on PATH.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};

use crate::launch;

const CURE: &str =
    "Put the bin folder of Open MPI 5 or 6 first on PATH (`conda install -c conda-forge openmpi=5` installs one)";

pub struct OpenMpi {
    pub mpirun: PathBuf,
    pub version: String,
    /// Where the real mpirun and its fellow tools are, whatever links lead there.
    bin: PathBuf,
    configuration: OnceLock<String>,
}

impl OpenMpi {
    pub fn find() -> Result<Self> {
        // pip puts both commands in one folder, which need not be on PATH.
        let beside = || which::which(std::env::current_exe().ok()?.with_file_name("mpirun")).ok();
        let Some(mpirun) = which::which("mpirun").ok().or_else(beside) else {
            bail!("there is no mpirun on PATH. {CURE}")
        };
        let output = Command::new(&mpirun).arg("--version").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}", mpirun.display()))?;
        let banner = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let version = match supported_version(&banner) {
            Ok(version) => version.to_owned(),
            Err(found) => bail!("{} is {found}, and ferry needs Open MPI 5 or 6. {CURE}", mpirun.display()),
        };
        let bin = mpirun.canonicalize()?.with_file_name("");
        Ok(Self { mpirun, version, bin, configuration: OnceLock::new() })
    }

    /// The `ompi_info` of this installation, with parsable output.
    fn info_command(&self) -> Command {
        let mut command = Command::new(self.bin.join("ompi_info"));
        command.arg("--parsable").stdin(Stdio::null());
        command
    }

    /// What this installation holds once ferry is on its component path.
    pub fn inventory(&self) -> Result<Inventory> {
        let output = self.info_command().arg("--all").envs(launch::environment(self, false, &[])?).output();
        let output =
            output.with_context(|| format!("cannot run ompi_info, which belongs in {}", self.bin.display()))?;
        let complaints = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        ensure!(output.status.success(), "ompi_info failed ({}): {complaints}", output.status);
        Ok(Inventory { listing: String::from_utf8_lossy(&output.stdout).into_owned(), complaints })
    }

    /// A fact about how this installation was built. ompi_info takes about as long as a small job, so callers first look
    /// at the files.
    fn configured(&self, key: &str) -> Option<&str> {
        let listing = self.configuration.get_or_init(|| {
            let output = self.info_command().args(["--config", "--path", "sysconfdir"]).output();
            output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
        });
        listing.lines().find_map(|line| line.strip_prefix(key))
    }

    /// Those that the compiler wrapper adds, if there is one.
    pub fn compile_flags(&self) -> Option<String> {
        let output = Command::new(self.mpirun.with_file_name("mpicc")).arg("--showme:compile").output().ok()?;
        String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
    }

    /// The site's parameter file.
    pub fn site_file(&self) -> Option<PathBuf> {
        const NAME: &str = "openmpi-mca-params.conf";
        let usual = Some(self.bin.join("../etc").join(NAME)).filter(|usual| usual.is_file());
        usual.or_else(|| self.configured("path:sysconfdir:").map(|etc| PathBuf::from(etc).join(NAME)))
    }
}

/// The output of `ompi_info --all --parsable`.
pub struct Inventory {
    listing: String,
    pub complaints: String,
}

impl Inventory {
    /// What follows `key:` on the first line that starts so.
    pub fn value(&self, key: &str) -> Option<&str> {
        self.listing.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
    }

    /// `name` is as in `btl/sm`.
    pub fn has_component(&self, name: &str) -> bool {
        self.value(&format!("mca:{}:version", name.replace('/', ":"))).is_some()
    }

    /// The value in force.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        let key = format!(":param:{name}:value:");
        self.listing.lines().find_map(|line| Some(line.split_once(&key)?.1.trim_matches('"')))
    }
}

/// The version in the output of `mpirun --version`, or what that mpirun is instead.
fn supported_version(banner: &str) -> Result<&str, String> {
    let version_after = |marker| banner.split_once(marker)?.1.split_whitespace().next();
    if let Some(version) = version_after("(Open MPI)").or_else(|| version_after("(OpenRTE)")) {
        let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
        return if major >= Some(5) { Ok(version) } else { Err(format!("Open MPI {version}")) };
    }
    if banner.contains("HYDRA") {
        return Err(format!("MPICH {}", version_after("Version:").unwrap_or("or a relative")));
    }
    Err(format!("not a working Open MPI (its --version says {:?})", banner.trim().lines().next().unwrap_or_default()))
}
