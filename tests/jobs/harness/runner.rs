//! Runs the tests. Rust's own runner cannot skip a test once it has started, and would count it as passed.

use std::cell::RefCell;
use std::process::ExitCode;
use std::{env, panic};

use clap::{ArgAction, CommandFactory, FromArgMatches};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use parking_lot::Mutex;

/// Each with its path, which starts with the crate's name.
#[linkme::distributed_slice]
pub static TESTS: [(&str, fn())];

/// What `#[test]` adds after its function.
macro_rules! register_test {
    ($name:ident) => {
        const _: () = {
            #[linkme::distributed_slice($crate::harness::runner::TESTS)]
            static TEST: (&str, fn()) = (concat!(module_path!(), "::", stringify!($name)), $name);
        };
    };
}

thread_local! {
    /// Of the test that this thread is running.
    static REASONS_TO_SKIP: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    /// What its panic said. `None` in any other thread.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

static SKIPPED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The current test, or a part of it, cannot run here. Unless it fails, it counts as skipped.
pub fn announce_skip(reason: &str) {
    REASONS_TO_SKIP.with_borrow_mut(|reasons| reasons.push(reason.into()));
}

fn run(name: &str, test: fn()) -> Result<Completion, Failed> {
    PANIC.set(Some(String::new()));
    let (outcome, message, reasons) = (panic::catch_unwind(test), PANIC.take(), REASONS_TO_SKIP.take());
    outcome.map_err(|_| message.unwrap_or_default())?;
    if reasons.is_empty() {
        return Ok(Completion::Completed);
    }
    SKIPPED.lock().push(format!("skipped {name}: {}", reasons.join("; ")));
    Ok(Completion::ignored_with(reasons.join("; ")))
}

/// As Rust's own runner reads them. libtest-mimic alone takes only one filter, and ignores RUST_TEST_THREADS.
fn arguments<'a>(names: impl Iterator<Item = &'a str>) -> Arguments {
    let matches = Arguments::command().mut_arg("filter", |filter| filter.action(ArgAction::Append)).get_matches();
    let filters: Vec<String> = matches.get_many("filter").into_iter().flatten().cloned().collect();
    let given = Arguments::from_arg_matches(&matches).unwrap();
    let is_among = |name: &str, patterns: &[String]| {
        patterns.iter().any(|pattern| if given.exact { name == pattern } else { name.contains(pattern) })
    };
    let is_left_out = |name: &&str| is_among(name, &given.skip) || !(filters.is_empty() || is_among(name, &filters));
    let skip = names.filter(is_left_out).map(String::from).collect();
    let test_threads = given.test_threads.or_else(|| env::var("RUST_TEST_THREADS").ok()?.parse().ok());
    Arguments { filter: None, exact: true, skip, test_threads, ..given }
}

pub fn main() -> ExitCode {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        PANIC.with_borrow_mut(|kept| kept.as_mut().map_or_else(|| print(info), |kept| *kept = info.to_string()));
    }));
    let mut tests: Vec<_> = TESTS.iter().map(|(path, test)| (path.split_once("::").unwrap().1, *test)).collect();
    tests.sort_by_key(|(name, _)| *name);
    let arguments = arguments(tests.iter().map(|(name, _)| *name));
    let trials = tests.into_iter().map(|(name, test)| Trial::ignorable_test(name, move || run(name, test)));
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    SKIPPED.lock().iter().for_each(|line| println!("{line}"));
    conclusion.exit_code()
}
