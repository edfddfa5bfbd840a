//! What a job printed, and assertions about the path that its messages took.

use std::fmt::{self, Debug, Display};
use std::ops::RangeBounds;
use std::process::{Command, ExitStatus};

const STATS_PREFIX: &str = "ferry: rank=";
const COUNTS_PREFIX: &str = "ferry-emulator: rank=";

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    ranks: usize,
    command: String,
}

impl Outcome {
    pub(super) fn of(command: &mut Command, ranks: usize) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        // Open MPI ends some of its own messages with a null byte.
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).replace('\0', "");
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(text);
        Self { status: output.status, stdout, stderr, ranks, command: format!("{command:?}") }
    }

    /// A value on the one line of stderr that a rank starts with `prefix`.
    #[track_caller]
    fn reported(&self, prefix: &str, rank: usize, key: &str) -> Option<u64> {
        let start = format!("{prefix}{rank} ");
        let lines: Vec<_> = self.stderr.lines().filter_map(|line| line.strip_prefix(&start)).collect();
        let [line] = lines[..] else { panic!("{} lines start with {start:?}\n{self}", lines.len()) };
        line.split_whitespace().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
    }

    /// A value on one rank's stats line.
    #[track_caller]
    pub fn stat(&self, rank: usize, key: &str) -> u64 {
        let value = self.reported(STATS_PREFIX, rank, key);
        let Some(value) = value else { panic!("rank {rank} has no number for {key}\n{self}") };
        value
    }

    /// Asserts how often every rank called a function of the emulator, which must have `TRACE=counts`.
    #[track_caller]
    pub fn each_called(&self, function: &str, range: impl RangeBounds<u64> + Debug) -> &Self {
        for rank in 0..self.ranks {
            let calls = self.reported(COUNTS_PREFIX, rank, function).unwrap_or(0);
            assert!(range.contains(&calls), "rank {rank} called {function} {calls} times, outside {range:?}\n{self}");
        }
        self
    }

    /// The most bytes that any of the emulator's links has carried one way, under `TRACE=counts`.
    pub fn busiest_link(&self) -> u64 {
        let mut links = std::collections::BTreeMap::<_, u64>::new();
        for (link, bytes) in
            self.stderr.split_whitespace().filter_map(|word| word.strip_prefix("link_")?.split_once('='))
        {
            *links.entry(link).or_default() += bytes.parse::<u64>().unwrap();
        }
        links.into_values().max().unwrap_or(0)
    }

    /// Asserts the range of a value on one rank.
    #[track_caller]
    pub fn rank_has(&self, rank: usize, key: &str, range: impl RangeBounds<u64> + Debug) -> &Self {
        let value = self.stat(rank, key);
        assert!(range.contains(&value), "rank {rank} has {key}={value}, outside {range:?}\n{self}");
        self
    }

    /// Asserts the range of a value on every rank.
    #[track_caller]
    pub fn each_has(&self, key: &str, range: impl RangeBounds<u64> + Debug + Clone) -> &Self {
        for rank in 0..self.ranks {
            self.rank_has(rank, key, range.clone());
        }
        self
    }

    /// Asserts the range of a value summed over the ranks.
    #[track_caller]
    pub fn total_is(&self, key: &str, range: impl RangeBounds<u64> + Debug) -> &Self {
        let total = (0..self.ranks).map(|rank| self.stat(rank, key)).sum();
        assert!(range.contains(&total), "the ranks have {key}={total} in all, outside {range:?}\n{self}");
        self
    }

    /// A value that the program printed as `key=value`.
    #[track_caller]
    pub fn figure(&self, key: &str) -> i64 {
        let value = |pair: &str| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok();
        let Some(value) = self.stdout.split_whitespace().find_map(value) else { panic!("no figure for {key}\n{self}") };
        value
    }

    /// Asserts the range of such a value.
    #[track_caller]
    pub fn printed(&self, key: &str, range: impl RangeBounds<i64> + Debug) -> &Self {
        assert!(range.contains(&self.figure(key)), "{key} is outside {range:?}\n{self}");
        self
    }

    /// What ferry said, apart from its stats.
    pub fn messages(&self) -> Vec<&str> {
        self.stderr.lines().filter(|line| line.starts_with("ferry:") && !line.starts_with(STATS_PREFIX)).collect()
    }

    #[track_caller]
    pub fn said_nothing(&self) -> &Self {
        assert!(self.messages().is_empty(), "ferry had something to say\n{self}");
        self
    }

    /// Asserts that ferry gave one message, which has this text.
    #[track_caller]
    pub fn said_only(&self, text: &str) -> &Self {
        let is_only = matches!(self.messages()[..], [only] if only.contains(text));
        assert!(is_only, "ferry should have said only {text:?}\n{self}");
        self
    }
}

impl Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}\n{}\n--- stdout\n{}--- stderr\n{}", self.command, self.status, self.stdout, self.stderr)
    }
}
