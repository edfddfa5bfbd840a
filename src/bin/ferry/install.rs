//! Gives ferry's libraries the file names that Open MPI and HIP programs look for.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs, os};

use anyhow::{Context, Result, ensure};

const COMPONENT_NAMES: &[&str] = &["mca_accelerator_ferry.so", "mca_osc_ferry.so"];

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
];

/// The folder to put on Open MPI's component path.
pub fn component_folder() -> Result<PathBuf> {
    folder_of_links("components", &library("libferry.so")?, COMPONENT_NAMES)
}

/// The library to preload into an Open MPI that loads no component files.
pub fn preload() -> Result<PathBuf> {
    Ok(folder_of_links("preload", &library("libferry.so")?, &[PRELOAD_NAME])?.join(PRELOAD_NAME))
}

/// The folder to put on the loader's path, for the emulator to stand in for ROCm.
pub fn emulator_folder() -> Result<PathBuf> {
    folder_of_links("emulator", &library("libamdhip64.so")?, EMULATOR_NAMES)
}

fn library(file_name: &str) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name(file_name);
    ensure!(
        path.is_file(),
        "{} is missing. It belongs beside the ferry command; `cargo build --release --workspace` puts it there",
        path.display()
    );
    Ok(path)
}

/// A folder is named after its contents, so no link is ever replaced and jobs that start together cannot disagree.
fn folder_of_links(kind: &str, target: &Path, names: &[&str]) -> Result<PathBuf> {
    const CURE: &str = "Set XDG_CACHE_HOME to a writable folder";
    let mut contents = DefaultHasher::new();
    (target, names).hash(&mut contents);
    let cache = dirs::cache_dir().with_context(|| format!("this user has no home folder. {CURE}"))?;
    let folder = cache.join(format!("ferry/{kind}-{:016x}", contents.finish()));
    ensure!(
        !folder.to_string_lossy().contains([':', ';']),
        "{} cannot go on a search path, as it contains ':' or ';'. {CURE} with neither",
        folder.display()
    );
    link_all(&folder, target, names)
        .map_err(|error| anyhow::anyhow!("cannot write to {}: {error}. {CURE}", folder.display()))?;
    Ok(folder)
}

fn link_all(folder: &Path, target: &Path, names: &[&str]) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    names.iter().try_for_each(|name| match os::unix::fs::symlink(target, folder.join(name)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    })
}
