//! Gives ferry's libraries the file names that Open MPI and HIP programs look for.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, os};

use anyhow::{Context, Result, anyhow, ensure};

const COMPONENT_NAMES: &[&str] = &["mca_accelerator_ferry.so", "mca_coll_ferry.so", "mca_osc_ferry.so"];

const PRELOAD_NAME: &str = "libferry.so";

const EMULATOR_NAMES: &[&str] = &[
    "libamdhip64.so",
    "libamdhip64.so.5",
    "libamdhip64.so.6",
    "libamdhip64.so.7",
    "libhiprtc.so",
    "libhiprtc.so.5",
    "libhiprtc.so.6",
    "libhiprtc.so.7",
    "libhsa-runtime64.so",
    "libhsa-runtime64.so.1",
];

const CURE: &str = "Set XDG_CACHE_HOME to a writable folder";

/// A library is taken from beside the command, as in cargo's build folder, or else from inside it.
struct Library {
    file_name: &'static str,
    embedded: &'static [u8],
}

static FERRY: Library = Library { file_name: "libferry.so", embedded: ferry_embed::shared_library!(ferry) };
static EMULATOR: Library = Library { file_name: "libamdhip64.so", embedded: ferry_embed::shared_library!(amdhip64) };

/// The folder to put on Open MPI's component path.
pub fn component_folder() -> Result<PathBuf> {
    folder_of_links("components", &FERRY.path()?, COMPONENT_NAMES)
}

/// The file that Open MPI loads, which a program that calls ferry.h must link with.
pub fn library() -> Result<PathBuf> {
    FERRY.path()
}

/// The library to preload, for MPI's profiling interface and for an Open MPI that loads no component files.
pub fn preload() -> Result<PathBuf> {
    Ok(folder_of_links("preload", &FERRY.path()?, &[PRELOAD_NAME])?.join(PRELOAD_NAME))
}

/// The folder to put on the loader's path, for the emulator to stand in for ROCm.
pub fn emulator_folder() -> Result<PathBuf> {
    folder_of_links("emulator", &EMULATOR.path()?, EMULATOR_NAMES)
}

/// A folder for the compiler's path, with one header.
pub fn header_folder(name: &str, text: &str) -> Result<PathBuf> {
    cached_folder("include", (name, text), |folder| {
        let path = folder.join(name);
        fs::create_dir_all(path.with_file_name("")).and_then(|()| write_once(&path, text.as_bytes()))
    })
}

impl Library {
    fn path(&self) -> Result<PathBuf> {
        let beside = env::current_exe()?.with_file_name(self.file_name);
        if beside.is_file() {
            return Ok(beside);
        }
        ensure!(
            !self.embedded.is_empty(),
            "{} is missing. It belongs beside the ferry command; `cargo build --release --workspace` puts it there",
            beside.display()
        );
        Ok(cached_folder("library", self.embedded, |folder| write_once(&folder.join(self.file_name), self.embedded))?
            .join(self.file_name))
    }
}

/// The file appears whole or not at all. It is never replaced, which over NFS would kill the ranks that run it.
fn write_once(path: &Path, contents: &[u8]) -> io::Result<()> {
    let is_whole = || fs::metadata(path).map(|found| found.len() == contents.len() as u64);
    if is_whole().unwrap_or(false) {
        return Ok(());
    }
    let mut unfinished = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    unfinished.write_all(contents)?;
    unfinished.as_file().sync_all()?;
    match unfinished.persist_noclobber(path) {
        Ok(_) => Ok(()),
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        Err(_) if is_whole()? => Ok(()),
        // Something has damaged it, so no rank is running it.
        Err(failure) => Ok(failure.file.persist(path).map(drop)?),
    }
}

fn folder_of_links(kind: &str, target: &Path, names: &[&str]) -> Result<PathBuf> {
    cached_folder(kind, (target, names), |folder| {
        names.iter().try_for_each(|name| match os::unix::fs::symlink(target, folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        })
    })
}

/// A folder is named after its contents, so jobs that start together cannot disagree about them.
fn cached_folder(kind: &str, contents: impl Hash, fill: impl FnOnce(&Path) -> io::Result<()>) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    contents.hash(&mut hasher);
    let cache = dirs::cache_dir().with_context(|| format!("this user has no home folder. {CURE}"))?;
    let folder = cache.join(format!("ferry/{kind}-{:016x}", hasher.finish()));
    ensure!(
        !folder.to_string_lossy().contains([':', ';']),
        "{} cannot go on a search path, as it contains ':' or ';'. {CURE} with neither",
        folder.display()
    );
    let filled = fs::create_dir_all(&folder).and_then(|()| fill(&folder));
    filled.map_err(|error| anyhow!("cannot write to {}: {error}. {CURE}", folder.display()))?;
    Ok(folder)
}
