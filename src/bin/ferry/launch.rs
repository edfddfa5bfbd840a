//! `ferry run` and `ferry env`: the environment that loads ferry into Open MPI.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::mca::{ENVIRONMENT_PREFIX, Settings};
use crate::open_mpi::OpenMpi;
use crate::{awareness, install};

/// The long name of `mca_base_component_path`. mpirun hands the short one on to PMIx, which then complains about every
/// file in the folders and loses its own plug-ins. Open MPI looks for the long name first.
const COMPONENT_PATH: &str = "opal_mca_base_component_path";
const STOCK_COMPONENT_PATH: &str = "SYSTEM_DEFAULT:USER_DEFAULT";
/// The variables that mpirun hands to ranks on other nodes. Unlike `-x`, this covers every program of a job, and works
/// from the environment.
const FORWARDED: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const STOCK_FORWARDED: &str = "OMPI_*,OPAL_*";

const BACKEND: &str = "accelerator_ferry_backend";

pub type Environment = Vec<(String, String)>;

/// Becomes mpirun, so that signals and the exit status are mpirun's own.
pub fn run(emulate: bool, bind_gpu: bool, mut arguments: Vec<OsString>) -> Result<()> {
    let (emulate, bind_gpu) =
        (take_option(&mut arguments, "--emulate") | emulate, take_option(&mut arguments, "--bind-gpu") | bind_gpu);
    let arguments = &arguments;
    let mpi = OpenMpi::find()?;
    let agent = bind_gpu.then(crate::bind::agent).transpose()?;
    let variables = environment(&mpi, emulate, arguments)?;
    let caches = without_cuda_caches(&mpi, arguments, &variables);
    // An absolute argv[0] would act as --prefix.
    let error =
        Command::new(&mpi.mpirun).arg0("mpirun").args(arguments).envs(agent).envs(variables).envs(caches).exec();
    Err(error).with_context(|| format!("cannot run {}", mpi.mpirun.display()))
}

/// Takes one of ferry's options from among mpirun's, and returns whether it was there.
fn take_option(arguments: &mut Vec<OsString>, option: &str) -> bool {
    /// Those whose value could be the name of a program too.
    const WITH_VALUES: [(&str, usize); 14] = [
        ("mca", 2),
        ("gmca", 2),
        ("omca", 2),
        ("prtemca", 2),
        ("pmixmca", 2),
        ("x", 1),
        ("H", 1),
        ("host", 1),
        ("hostfile", 1),
        ("machinefile", 1),
        ("map-by", 1),
        ("rank-by", 1),
        ("output", 1),
        ("tune", 1),
    ];
    let (mut index, before) = (0, arguments.len());
    while let Some(word) = arguments.get(index).map(|word| word.to_string_lossy()) {
        if word == option {
            arguments.remove(index);
        } else if word == "--"
            || (!word.starts_with('-') && (which::which(&*word).is_ok() || which::which(format!("./{word}")).is_ok()))
        {
            break;
        } else {
            let known =
                WITH_VALUES.iter().find(|(name, _)| word.starts_with('-') && word.trim_start_matches('-') == *name);
            index += 1 + known.map_or(0, |(_, values)| *values);
        }
    }
    arguments.len() < before
}

pub fn print_exports(emulate: bool) -> Result<()> {
    let mpi = OpenMpi::find()?;
    let gpu = awareness::gpu_at_hand(emulate, Settings::of_user(&[]).get(BACKEND));
    let for_builds = gpu.map(|backend| awareness::for_builds(&mpi, backend, emulate)).transpose()?;
    for (name, value) in environment(&mpi, emulate, &[])?.into_iter().chain(for_builds.into_iter().flatten()) {
        println!("export {name}={}", shlex::try_quote(&value)?);
    }
    Ok(())
}

/// The variables to add for a job with these mpirun arguments.
pub fn environment(mpi: &OpenMpi, emulate: bool, arguments: &[OsString]) -> Result<Environment> {
    let given = Settings::of_arguments(arguments);
    let user = Settings::of_user(arguments);
    let site = mpi.site_file().map(|file| Settings::of_file(&file)).unwrap_or_default();

    let mut defaults = vec![("accelerator", "ferry".into()), ("btl", without_smcuda(site.get("btl")))];
    if emulate {
        defaults.push((BACKEND, "hip".into()));
    }
    // mpirun itself lets its arguments override the environment.
    defaults.retain(|(name, default)| user.get(name).is_none_or(|chosen| chosen == default));
    // A module file that chooses another PML often turns off the BTLs, since that PML needs none.
    let pml = [&given, &user, &site].into_iter().find_map(|settings| settings.get("pml"));
    if let Some(btls) = user.get("btl").filter(|_| pml.is_some_and(|pml| matches!(pml.trim(), "ucx" | "cm"))) {
        defaults.push(("btl", without_smcuda(Some(btls))));
    }

    let chosen_path = [&given, &user, &site]
        .into_iter()
        .find_map(|settings| settings.get("mca_base_component_path").or(settings.get(COMPONENT_PATH)));
    let path = prepend(&install::component_folder()?, chosen_path.unwrap_or(STOCK_COMPONENT_PATH))?;

    let settings = [(COMPONENT_PATH, path)].into_iter().chain(defaults);
    let mut variables: Environment =
        settings.map(|(name, value)| (format!("{ENVIRONMENT_PREFIX}{name}"), value)).collect();
    let mut library_folders = Vec::from_iter(emulate.then(install::emulator_folder).transpose()?);
    let mut library = install::preload()?;
    // The loader splits this list at spaces too, so such a path is left to the search.
    if library.to_string_lossy().contains(' ') {
        library_folders.extend(library.parent().map(Path::to_owned));
        library = library.file_name().unwrap_or_default().into();
    }
    // Last, since sanitizers and profilers must come first.
    variables.push(with_last("LD_PRELOAD", &[':', ' '], &library.to_string_lossy()));
    // Else a program that is linked with the sanitizer refuses to start behind a preloaded library.
    variables.push(with_last("ASAN_OPTIONS", &[':'], "verify_asan_link_order=0"));
    if !library_folders.is_empty() {
        let theirs = env::var("LD_LIBRARY_PATH").unwrap_or_default();
        let path = library_folders.iter().try_fold(theirs, |path, folder| prepend(folder, &path))?;
        variables.push(("LD_LIBRARY_PATH".into(), path));
    }
    variables.extend(
        awareness::gpu_at_hand(emulate, given.get(BACKEND).or(user.get(BACKEND)))
            .into_iter()
            .flat_map(awareness::for_jobs),
    );
    let others = variables.iter().map(|(name, _)| name.as_str()).filter(|name| !name.starts_with(ENVIRONMENT_PREFIX));
    let wanted: Vec<_> = others.chain(emulate.then_some("FERRY_EMULATOR_*")).collect();
    let theirs = env::var(FORWARDED).unwrap_or(STOCK_FORWARDED.into());
    let others = theirs.split(',').filter(|other| !other.is_empty() && !wanted.contains(other));
    variables.push((FORWARDED.into(), others.chain(wanted.iter().copied()).collect::<Vec<_>>().join(",")));
    Ok(variables)
}

/// A variable that is a list, with `ours` once, at its end.
fn with_last(name: &str, separators: &[char], ours: &str) -> (String, String) {
    let theirs = env::var(name).unwrap_or_default();
    let others = theirs.split(separators).filter(|other| !other.is_empty() && *other != ours);
    (name.into(), others.chain([ours]).collect::<Vec<_>>().join(":"))
}

/// smcuda's two caches load CUDA's driver into every rank, which ferry must then ask about each host buffer. smcuda cannot
/// start without them, so this is left out of `ferry env`, whose later jobs may choose any BTL.
fn without_cuda_caches(mpi: &OpenMpi, arguments: &[OsString], variables: &Environment) -> Option<(String, String)> {
    let site = mpi.site_file().map(|file| Settings::of_file(&file)).unwrap_or_default();
    let layers = [Settings::of_arguments(arguments), Settings::of_user(arguments), site];
    let ours = variables.iter().find(|(name, _)| *name == format!("{ENVIRONMENT_PREFIX}btl"));
    let btls = layers[0].get("btl").or(layers[1].get("btl")).or(ours.map(|(_, btls)| btls.as_str()))?.trim();
    let is_needed = btls.is_empty() || btls.starts_with('^') != btls.contains("smcuda");
    // 6.0's smsc/accelerator, which runs only if it is given a priority, uses them too.
    let sets = |name| layers.iter().any(|settings| settings.get(name).is_some());
    let is_chosen = sets("rcache") || sets("smsc_accelerator_priority");
    (!is_needed && !is_chosen).then(|| (format!("{ENVIRONMENT_PREFIX}rcache"), "^gpusm,rgpusm".into()))
}

/// Ours goes first, as Open MPI stops its search at a folder that does not exist.
pub fn prepend(folder: &Path, path: &str) -> Result<String> {
    let folder =
        folder.to_str().with_context(|| format!("{folder:?} is not UTF-8. Set XDG_CACHE_HOME to a folder that is"))?;
    let others = path.split(':').filter(|other| !other.is_empty() && *other != folder);
    Ok([folder].into_iter().chain(others).collect::<Vec<_>>().join(":"))
}

/// The site's choice of BTLs, changed so that `sm`, which ferry builds on, serves the node.
fn without_smcuda(site: Option<&str>) -> String {
    let site = site.filter(|list| !list.is_empty()).unwrap_or("^");
    let (sign, added) = if site.starts_with('^') { ("^", "smcuda") } else { ("", "self,sm") };
    let names = site.trim_start_matches('^').split(',').map(str::trim);
    let kept = names.filter(|name| !matches!(*name, "" | "self" | "sm" | "vader" | "smcuda"));
    format!("{sign}{}", kept.chain([added]).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use super::without_smcuda;

    #[test]
    fn the_sites_other_btl_choices_are_kept() {
        assert_eq!(without_smcuda(None), "^smcuda");
        assert_eq!(without_smcuda(Some("^uct, ofi,vader")), "^uct,ofi,smcuda");
        assert_eq!(without_smcuda(Some("self,smcuda,tcp")), "tcp,self,sm");
    }
}
