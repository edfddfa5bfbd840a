//! The emulated machine, as the environment describes it.

use std::env;
use std::sync::LazyLock;
use std::time::Duration;

use crate::call::CALLS;
use crate::error::{Error, report};
use crate::links::Layout;

pub const MAX_DEVICES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Trace {
    Off,
    Calls,
    Counts,
}

/// Makes calls `first..=last` of a function fail, counting from 1.
pub struct Failure {
    pub function: &'static str,
    pub first: u64,
    pub last: u64,
    pub rank: Option<u32>,
    pub error: Error,
}

pub struct Settings {
    pub rocm: u32,
    pub is_rocm_7_14: bool,
    pub large_bar: bool,
    pub memory: usize,
    pub delay: Duration,
    pub trace: Trace,
    pub failures: Vec<Failure>,
    pub rank: u32,
    pub devices: usize,
    pub architecture: String,
    /// Whether one physical device can reach another's memory.
    pub peers: Vec<Vec<bool>>,
    pub links: Layout,
    /// Whether the memory of a hidden device can be mapped.
    pub opens_hidden: bool,
    /// A physical device whose memory reads as garbage from the others.
    pub garbled: Option<usize>,
}

impl Settings {
    /// From gfx10 on. An Instinct's name starts with gfx9.
    pub fn is_radeon(&self) -> bool {
        self.architecture.starts_with("gfx1")
    }
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let devices = setting("DEVICES", "2", &format!("a number from 0 to {MAX_DEVICES}"), |text| {
        text.parse().ok().filter(|&count| count <= MAX_DEVICES)
    });
    let peers = format!("all, none, or {devices} rows of {devices} digits 0 or 1, with commas between the rows");
    let failures = "a list of function[:call[+]][@rank][=code] for functions that the emulator exports, \
                    such as hipIpcOpenMemHandle,hipMalloc:3+@1";
    let (rocm, is_rocm_7_14) = setting("ROCM", "6", "5, 6, 7 or 7.14", |text| match text {
        "7.14" => Some((7, true)),
        _ => Some((text.parse().ok().filter(|major| (5..=7).contains(major))?, false)),
    });
    Settings {
        rocm,
        is_rocm_7_14,
        large_bar: setting("LARGE_BAR", "0", "0 or 1", parse_switch),
        memory: setting("MEMORY", "64G", "a size such as 512M or 64G", |text| {
            parse_size::Config::new().with_binary().parse_size(text).ok()?.try_into().ok()
        }),
        delay: setting("DELAY_US", "0", "a number of microseconds", |text| {
            text.parse().ok().map(Duration::from_micros)
        }),
        trace: setting("TRACE", "0", "0, calls or counts", |text| match text {
            "calls" => Some(Trace::Calls),
            "counts" => Some(Trace::Counts),
            _ => parse_switch(text).map(|on| if on { Trace::Calls } else { Trace::Off }),
        }),
        failures: setting("FAIL", "", failures, |text| text.split_terminator(',').map(parse_failure).collect()),
        rank: ["OMPI_COMM_WORLD_RANK", "PMIX_RANK"]
            .iter()
            .find_map(|name| env::var(name).ok()?.parse().ok())
            .unwrap_or(0),
        devices,
        architecture: setting("ARCHITECTURE", "gfx90a:sramecc+:xnack-", "a name such as gfx942 or gfx1100", |text| {
            (text.starts_with("gfx") && text.len() < 256).then(|| text.to_owned())
        }),
        peers: setting("PEERS", "all", &peers, |text| parse_peers(text, devices)),
        links: setting("LINKS", "mesh", "mesh, switch or tree", |text| match text {
            "mesh" => Some(Layout::Mesh),
            "switch" => Some(Layout::Switch),
            _ => (text == "tree").then_some(Layout::Tree),
        }),
        opens_hidden: setting("OPENS_HIDDEN", "0", "0 or 1", parse_switch),
        garbled: setting("GARBLED", "none", "none, or the number of a device", |text| {
            if text == "none" { Some(None) } else { text.parse().ok().map(Some) }
        }),
    }
});

/// The physical device behind each ordinal. As in HIP, the first call of any function settles that.
pub fn visible_devices() -> Vec<usize> {
    let lists = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"].iter().filter_map(|name| env::var(name).ok());
    lists.fold((0..SETTINGS.devices).collect(), |devices, list| select_devices(&devices, &list))
}

/// Reads `FERRY_EMULATOR_<name>`, ignoring case and spaces. A bad value ends the process: an error code
/// would only make the caller carry on without a GPU.
fn setting<T>(name: &str, default: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> T {
    let given = env::var_os(format!("FERRY_EMULATOR_{name}")).unwrap_or_default();
    let text = given.to_string_lossy().to_lowercase().replace(char::is_whitespace, "");
    parse(if text.is_empty() { default } else { &text }).unwrap_or_else(|| {
        report(format_args!("FERRY_EMULATOR_{name} is {given:?}; set it to {expected}"));
        // SAFETY: no precondition. Exit handlers are skipped because they may call HIP and wait for these settings.
        unsafe { libc::_exit(2) }
    })
}

fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    }
}

fn parse_peers(text: &str, devices: usize) -> Option<Vec<Vec<bool>>> {
    let uniform = match text {
        "all" => Some(true),
        "none" => Some(false),
        _ => parse_switch(text),
    };
    if let Some(linked) = uniform {
        return Some(vec![vec![linked; devices]; devices]);
    }
    let parse_row = |row: &str| row.chars().map(|digit| Some(digit.to_digit(2)? == 1)).collect();
    let rows: Vec<Vec<bool>> = text.split(',').map(parse_row).collect::<Option<_>>()?;
    (rows.len() == devices && rows.iter().all(|row| row.len() == devices)).then_some(rows)
}

fn parse_failure(text: &str) -> Option<Failure> {
    let split = |text, separator| match str::split_once(text, separator) {
        Some((head, tail)) => (head, Some(tail)),
        None => (text, None),
    };
    let (text, code) = split(text, '=');
    let (text, rank) = split(text, '@');
    let (name, calls) = split(text, ':');
    let function = CALLS.iter().find(|call| call.name.eq_ignore_ascii_case(name))?.name;
    let calls = calls.unwrap_or("1+");
    let first = calls.strip_suffix('+').unwrap_or(calls).parse().ok().filter(|&first| first > 0)?;
    Some(Failure {
        function,
        first,
        last: if calls.ends_with('+') { u64::MAX } else { first },
        rank: rank.map(str::parse).transpose().ok()?,
        error: match code {
            Some(code) => Error(code.parse().ok().filter(|&code| code >= 0)?),
            None => usual_error(function),
        },
    })
}

/// What the function is most likely to return when it fails on hardware.
pub fn usual_error(function: &str) -> Error {
    const HIPRTC_COMPILATION: Error = Error(6);
    match function {
        "hipIpcOpenMemHandle" => Error::INVALID_DEVICE_POINTER,
        "hipIpcGetMemHandle" | "hipHostRegister" => Error::INVALID_VALUE,
        "hipModuleLoadData" => Error::INVALID_IMAGE,
        _ if function.starts_with("hiprtc") => HIPRTC_COMPILATION,
        _ if ["Malloc", "Alloc", "Create"].iter().any(|verb| function.contains(verb)) => Error::OUT_OF_MEMORY,
        _ => Error::UNKNOWN,
    }
}

/// Applies a visibility list. As on hardware, the list ends at its first entry that names no device.
fn select_devices(devices: &[usize], list: &str) -> Vec<usize> {
    let mut selected = Vec::new();
    for entry in list.split(',') {
        match entry.trim().parse().ok().and_then(|index: usize| devices.get(index)) {
            Some(device) if !selected.contains(device) => selected.push(*device),
            _ => break,
        }
    }
    selected
}
