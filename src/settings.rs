//! The tunable values. Each is an MCA parameter `accelerator_ferry_<name>`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
enum Kind {
    /// A whole number in this range, with an optional k, m or g.
    Number(u64, u64),
    Switch,
    /// A switch that ferry sets by the hardware unless the user does.
    AutoSwitch,
    /// A switch, or 2 for more.
    Detail,
    /// A signed number, or auto.
    Level,
    /// The value is an index into these words.
    Choice(&'static [&'static str]),
}

const AUTO: u64 = 2;
const AUTO_LEVEL: u64 = 1 << 63;
const ANY: Kind = Kind::Number(0, u64::MAX);

pub struct Setting {
    pub name: &'static str,
    pub help: &'static str,
    kind: Kind,
    value: AtomicU64,
}

impl Setting {
    #[inline]
    pub fn get(&self) -> u64 {
        self.value.load(Relaxed)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.get() as usize
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.get() != 0
    }

    /// An auto switch, given what `auto` means here.
    #[inline]
    pub fn or_auto(&self, auto: bool) -> bool {
        if self.get() == AUTO { auto } else { self.is_on() }
    }

    /// A choice, unless it is the first, which is auto.
    pub fn word(&self) -> Option<&'static str> {
        let Kind::Choice(words) = self.kind else { return None };
        Some(words[self.bytes()]).filter(|_| self.is_on())
    }

    /// A level, unless it is auto.
    pub fn level(&self) -> Option<i32> {
        (self.get() != AUTO_LEVEL).then(|| self.get() as i32)
    }

    /// The value as a user would type it.
    pub fn text(&self) -> String {
        match self.kind {
            Kind::Choice(words) => words[self.bytes()].into(),
            Kind::AutoSwitch if self.get() == AUTO => "auto".into(),
            Kind::Level => self.level().map_or("auto".into(), |level| level.to_string()),
            _ => self.get().to_string(),
        }
    }

    /// Takes the user's text. A bad one leaves the value as it was and gives the message to print.
    pub fn set(&self, text: &str) -> Result<(), String> {
        let value = self.kind.parse(&text.trim().to_ascii_lowercase()).ok_or_else(|| {
            let (name, wanted, kept) = (self.name, self.kind.describe(), self.text());
            format!("accelerator_ferry_{name} is \"{text}\", which is not valid. Set it to {wanted}. Using {kept}.")
        })?;
        self.value.store(value, Relaxed);
        Ok(())
    }
}

impl Kind {
    fn parse(self, text: &str) -> Option<u64> {
        match (self, text) {
            (Kind::Number(low, high), _) => parse_number(text).filter(|number| (low..=high).contains(number)),
            (Kind::Choice(words), _) => words.iter().position(|word| *word == text).map(|index| index as u64),
            (Kind::Level, "auto") => Some(AUTO_LEVEL),
            (Kind::Level, _) => text.parse::<i32>().ok().map(|level| level as u64),
            (Kind::AutoSwitch, "auto") => Some(AUTO),
            (Kind::Detail, "2") => Some(2),
            (_, "true" | "yes" | "on" | "enabled") => Some(1),
            (_, "false" | "no" | "off" | "disabled") => Some(0),
            // Open MPI's users give verbosity as a level, such as 100.
            _ => text.parse::<u64>().ok().map(|number| u64::from(number != 0)),
        }
    }

    fn describe(self) -> String {
        match self {
            Kind::Number(0, u64::MAX) => "a whole number, such as 4096 or 4k".into(),
            Kind::Number(low, high) => format!("a whole number from {low} to {high}"),
            Kind::Level => "auto, or a whole number such as -1".into(),
            Kind::Switch => "0 or 1".into(),
            Kind::Detail => "0, 1 or 2".into(),
            Kind::AutoSwitch => "auto, 0 or 1".into(),
            Kind::Choice(words) => format!("one of {}", words.join(", ")),
        }
    }
}

fn parse_number(text: &str) -> Option<u64> {
    if let Some(hexadecimal) = text.strip_prefix("0x") {
        return u64::from_str_radix(hexadecimal, 16).ok();
    }
    let (digits, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let scale: u64 = match unit.trim_start() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(scale)
}

macro_rules! settings {
    ($($constant:ident $name:literal: $kind:expr, $default:expr, $help:literal;)*) => {
        $(#[doc = $help]
        pub static $constant: Setting = Setting { name: $name, help: $help, kind: $kind, value: AtomicU64::new($default) };)*
        pub static ALL: &[&Setting] = &[$(&$constant),*];
    };
}

settings! {
    H2D_LIMIT "memcpyH2D_limit": ANY, 1 << 20,
        "Up to this many bytes the CPU writes to device memory directly, where that memory is CPU-mapped (large BAR)";
    D2H_LIMIT "memcpyD2H_limit": ANY, 1024,
        "Up to this many bytes the CPU reads device memory directly, where that memory is CPU-mapped (large BAR)";
    MEMCPY_ASYNC "memcpy_async": Kind::Switch, 1,
        "1: blocking copies are an async copy on ferry's stream and a wait; 0: the runtime's blocking copy";
    VERBOSE "verbose": Kind::Switch, 0, "Say what was selected, and why a buffer left the fast path";
    BACKEND "backend": Kind::Choice(&["auto", "hip", "cuda", "opencl"]), 0,
        "The GPU runtime: hip, cuda, opencl, or auto for the one that the application uses";
    IPC "ipc": Kind::Switch, 1, "0 stages every message through host memory";
    VMM_IPC "vmm_ipc": Kind::AutoSwitch, AUTO,
        "Whether peers map VMM memory by file descriptor. auto: on CUDA; 1: also on ROCm 7.14 or later";
    AWAIT_DEFAULT_STREAM "await_default_stream": Kind::AutoSwitch, AUTO,
        "What follows the default stream's work. auto: collectives, and calls that open a window's memory; 1: everything; 0: nothing";
    IDLE_WAIT_US "idle_wait_us": Kind::Number(0, 60_000_000), 5000,
        "Microseconds for which a call waits for an idle GPU, to load a kernel or close a mapping, before it puts that off";
    STATS "stats": Kind::Detail, 0, "At finalize, 1 prints a line of counters for each rank, and 2 a table by route as well";
    SLOW_NOTICE_BYTES "slow_notice_bytes": ANY, 64 << 20,
        "Rank 0 says at finalize if more of its device data than this took a slow route. 0 keeps it quiet";
    KERNELS "kernels": Kind::Switch, 1, "0 leaves all copies to the runtime and loads none of ferry's kernels";
    KERNEL_LIMIT "kernel_limit": Kind::Number(0, 1 << 30), 16 << 20,
        "Messages of up to this many bytes go through the copy kernel, longer ones through the runtime's copy";
    BLOCK_BYTES "block_bytes": Kind::Number(128, 1 << 30), 16 << 10,
        "The copy kernel gives a message one block of threads for this many bytes";
    PACK_BLOCKS "pack_blocks": Kind::Number(1, 1024), 8,
        "The datatype kernel starts at most this many blocks of threads for each multiprocessor";
    TABLE_BYTES "table_bytes": Kind::Number(1 << 10, 1 << 40), 16 << 20,
        "Device memory for the tables of irregular datatypes, taken when the first is used";
    SCRATCH_BYTES "scratch_bytes": Kind::Number(0, 1 << 40), 64 << 20,
        "The most device memory that ferry takes on a GPU, as it needs it. Without enough, data is staged through the host";
    SLICED_STAGE_BYTES "sliced_stage_bytes": ANY, 4 << 20,
        "Where ranks take turns on one GPU, shorter messages take a further copy if that saves a turn. The same on all ranks";
    FUSE_US "fuse_us": Kind::Number(0, 1_000_000), 50,
        "Microseconds for which a stream-ordered operation waits for others to be matched, so that one launch serves them all";
    RESIDENT "resident": Kind::AutoSwitch, AUTO,
        "Keep the copy kernel running while messages keep coming, and let reductions signal their own end. auto: on for CUDA, off for HIP";
    LINGER_US "linger_us": Kind::Number(1, 10_000), 30, "Microseconds for which an idle resident kernel waits for a message";
    RESIDENT_US "resident_us": Kind::Number(1, 1_000_000), 800,
        "Microseconds after which a resident kernel makes way, so that a device synchronise in another thread returns";
    BUSY_LINGER_US "busy_linger_us": Kind::Number(0, 1_000_000), 2000,
        "On a GPU so full that launches wait, the resident kernel stays for twice that wait, and at most this many microseconds";
    HAND_OVER "hand_over": Kind::AutoSwitch, AUTO,
        "Of two ranks on one GPU, the one that used it last issues the copies of both. auto: on where processes take turns on the GPU";
    COLL_PRIORITY "coll_priority": Kind::Number(0, 100), 90,
        "0 turns ferry's collectives off. With any other value they come before the stock ones. On or off alike on all ranks";
    DIRECT_COPIES "direct_copies": Kind::Switch, 1,
        "0 leaves the collectives that only move data to the stock algorithms, over ferry's point-to-point";
    REDUCE_PIECE "reduce_piece": Kind::Number(1, 1 << 30), 4 << 20,
        "A staged reduction goes through host memory in pieces of this many bytes. The same on all ranks";
    REDUCE_BY_ALLTOALL "reduce_fold": ANY, 8 << 20,
        "On OpenCL, from this many bytes on, a blocking reduction is computed by kernel, unless ranks take turns on one GPU";
    REDUCE_SPLIT "reduce_split": ANY, 256 << 10,
        "From this many bytes on, each GPU does a share of a reduction, and data is relayed where that suits the links. The same on all ranks";
    REDUCE_BY_NODE "reduce_by_node": ANY, 512 << 10,
        "From this many bytes on, a reduction or broadcast crosses the network once for each node, and an allgather from an eighth of it. The same on all ranks";
    ABSENCE_US "absence_us": ANY, 50,
        "A rank that comes to a collective after this many microseconds outside MPI counts as its GPU's last user, and issues the work";
    TAKE_BACK_US "take_back_us": Kind::Number(0, 1_000_000), 100,
        "Microseconds after which a rank issues a copy that it had handed to its peer";
    EAGER_WAIT_US "park_us": Kind::Number(0, 1_000_000), 100,
        "Microseconds after which a small send that no receive has matched is copied to host memory and completes";
    WINDOW_BATCH "window_batch": Kind::Number(1, 256), 16, "Puts and Gets that follow each other closely start in batches of this many";
    WINDOW_KERNEL_BYTES "window_kernel_bytes": Kind::Number(1, u64::MAX), 4096,
        "From this many bytes on, a contiguous accumulate into device memory is reduced on the GPU";
    STREAM_PRIORITY "stream_priority": Kind::Level, AUTO_LEVEL,
        "The priority of ferry's streams, where lower is more urgent and the application usually has 0. auto: the most urgent";
    COMPUTE_UNITS "compute_units": Kind::Number(0, 1 << 16), 0,
        "Compute units for ferry's streams: a CU mask on HIP, a real-time queue on AMD's OpenCL. 0 shares them all";
    STAGING_PIECE "staging_piece": Kind::Number(4 << 10, 512 << 10), 64 << 10,
        "A staged message is cut into pieces of at least this many bytes (on OpenCL, four times as many), whose copies overlap";
    STAGING_PULL "staging_pull": Kind::Switch, 1,
        "On OpenCL, a receiver reads its sender's pinned memory by cross-memory attach where it may. 0 copies through shared memory";
    BESIDE_PML "beside_pml": Kind::Switch, 1,
        "1: where Open MPI would choose pml/ucx or pml/cm, that serves only other nodes; 0: it carries every message. The same on all ranks";
    START_SITE_PML "start_site_pml": Kind::Switch, 0,
        "1 starts that PML in a job on one node too, for processes on other nodes that it spawns or connects to";
    SITE_PML_DEVICE "site_pml_device": Kind::AutoSwitch, AUTO,
        "1 gives that PML device buffers as they are, and 0 stages them through the host. auto: as the PML says";
    NETWORK_FRAGMENTS "network_fragments": ANY, 4,
        "A device message between nodes is pipelined if it is longer than this many of the network's fragments";
    NETWORK_PIECE_BYTES "network_piece_bytes": Kind::Number(4096, 1 << 28), 1 << 20,
        "The longest piece in which a pipelined message crosses the network";
    NETWORK_PIPELINES "network_lanes": Kind::Number(0, 1024), 4,
        "Messages between nodes that pass pinned memory at a time. Each takes room for four pieces";
    MAPPING_LIMIT "mapping_limit": Kind::Number(1, 1 << 20), 16384, "The most allocations of peers that a rank keeps mapped";
}

/// The message for a variable whose name starts as ferry's do, and is none of them.
pub fn check_name(variable: &str) -> Option<String> {
    const PREFIX: &str = "accelerator_ferry_";
    let typed = variable
        .get(..PREFIX.len())
        .filter(|start| start.eq_ignore_ascii_case(PREFIX))
        .map(|_| &variable[PREFIX.len()..])?;
    let likeness = |name: &&str| strsim::jaro_winkler(&name.to_lowercase(), &typed.to_lowercase());
    let nearest =
        ALL.iter().map(|setting| setting.name).max_by(|one, other| likeness(one).total_cmp(&likeness(other)))?;
    (variable.strip_prefix(PREFIX) != Some(nearest))
        .then(|| format!("there is no parameter {variable}. The nearest is {PREFIX}{nearest}."))
}

/// These also answer to the names of Open MPI's rocm component.
pub static STOCK_NAMED: [&Setting; 4] = [&H2D_LIMIT, &D2H_LIMIT, &MEMCPY_ASYNC, &VERBOSE];

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn setting(kind: Kind) -> Setting {
        Setting { name: "example", help: "", kind, value: AtomicU64::new(1) }
    }

    #[test]
    fn a_bad_value_is_named_and_changes_nothing() {
        let limit = setting(Kind::Number(1, 10));
        for text in ["", "ten", "-1", "0", "11", "1.5", "99999999999999999999"] {
            let message = limit.set(text).unwrap_err();
            assert!(message.contains(&format!("example is \"{text}\"")) && message.contains("1 to 10"), "{message}");
            assert_eq!(limit.get(), 1);
        }
    }

    #[test]
    fn only_mistyped_names_get_the_nearest() {
        assert!(ALL.iter().all(|setting| check_name(&format!("accelerator_ferry_{}", setting.name)).is_none()));
        assert_eq!(check_name("accelerator_cuda_stat"), None);
        for (typed, meant) in [
            ("accelerator_ferry_stat", "stats"),
            ("ACCELERATOR_FERRY_IPC", "ipc"),
            ("accelerator_ferry_lingerus", "linger_us"),
        ] {
            assert!(check_name(typed).unwrap().ends_with(&format!("_{meant}.")), "{typed}");
        }
    }

    #[test]
    fn words_are_read_in_any_case() {
        let (backend, switch) = (setting(BACKEND.kind), setting(Kind::AutoSwitch));
        backend.set(" CUDA ").unwrap();
        assert_eq!(backend.text(), "cuda");
        for (text, when_auto_is_off, when_auto_is_on) in
            [("Auto", false, true), ("2", true, true), ("No", false, false)]
        {
            switch.set(text).unwrap();
            assert_eq!((switch.or_auto(false), switch.or_auto(true)), (when_auto_is_off, when_auto_is_on));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn sizes_are_read_as_people_type_them(number in 0..1u64 << 30, power in 0..4usize, gap in " ?", upper: bool) {
            let text = format!(" {number}{gap}{}", ["", "k", "mb", "gib"][power]);
            let size = setting(ANY);
            size.set(&if upper { text.to_uppercase() } else { text }).unwrap();
            prop_assert_eq!(size.get(), number << (10 * power));
        }
    }
}
