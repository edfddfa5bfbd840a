//! The MCA settings that are in force before ferry adds its own.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs};

pub const ENVIRONMENT_PREFIX: &str = "OMPI_MCA_";

/// Names and values, of which the last with a given name counts.
#[derive(Default)]
pub struct Settings(Vec<(String, String)>);

impl Settings {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rev().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// A file that cannot be read sets nothing, as in Open MPI.
    pub fn of_file(path: &Path) -> Self {
        Self::parse(&String::from_utf8_lossy(&fs::read(path).unwrap_or_default()))
    }

    pub fn of_arguments(arguments: &[OsString]) -> Self {
        Self::of_words(&arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>())
    }

    /// What the user has set in the environment and in files, which an exported default would override.
    pub fn of_user(arguments: &[OsString]) -> Self {
        let exported = env::vars_os().filter_map(|(key, value)| {
            Some((key.to_str()?.strip_prefix(ENVIRONMENT_PREFIX)?.to_owned(), value.into_string().ok()?))
        });
        let exported = Self(exported.collect());
        let given = Self::of_arguments(arguments);
        let listed = given.get("mca_base_param_files").or(exported.get("mca_base_param_files"));
        let tuned = arguments.windows(2).filter(|pair| pair[0] == "--tune" || pair[0] == "-tune");
        let tuned = tuned.filter_map(|pair| pair[1].to_str());

        let mut all =
            env::home_dir().map(|home| Self::of_file(&home.join(".openmpi/mca-params.conf"))).unwrap_or_default();
        for file in listed.into_iter().chain(tuned).flat_map(|list| list.rsplit(',')) {
            all.0.extend(Self::of_file(Path::new(file)).0);
        }
        all.0.extend(exported.0);
        all
    }

    /// Lines are `name = value`, or mpirun options.
    fn parse(text: &str) -> Self {
        let mut all = Self::default();
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
            if line.starts_with('-') {
                all.0.extend(Self::of_words(&shlex::split(line).unwrap_or_default()).0);
            } else if let Some((name, value)) = line.split_once('=') {
                all.0.push((name.trim().to_owned(), value.trim().to_owned()));
            }
        }
        all
    }

    fn of_words(words: &[String]) -> Self {
        let setting_at = |start: usize| match &words[start..] {
            [flag, name, value, ..]
                if matches!(flag.strip_prefix('-')?.trim_start_matches('-'), "mca" | "gmca" | "omca") =>
            {
                Some((name.clone(), value.clone()))
            }
            [flag, assignment, ..] if flag == "-x" => {
                let (name, value) = assignment.strip_prefix(ENVIRONMENT_PREFIX)?.split_once('=')?;
                Some((name.to_owned(), value.to_owned()))
            }
            _ => None,
        };
        Self((0..words.len()).filter_map(setting_at).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_spelling_gives_the_last_value(name in "[a-z_]{1,9}", value in "[a-z^,/=]{1,9}", gap in "[ \t]{0,3}", noise in "\\PC*") {
            for line in [
                format!("{gap}{name}{gap}={gap}{value}{gap}"),
                format!("{gap}--mca {name} {gap}{value}"),
                format!("-x OMPI_MCA_{name}={value}"),
            ] {
                let settings = Settings::parse(&format!("{noise}\n{name} = earlier\n{line}\r\n{gap}# {name} = comment\n"));
                prop_assert_eq!(settings.get(&name), Some(value.as_str()));
            }
        }
    }
}
