//! Processes: where they run, which a communicator sends to, and what they have published through PMIx.

use super::Ompi;
use super::abi::{ListItem, Object, SUCCESS};
use super::coll::comm;
use std::ffi::{CStr, c_char, c_int};

/// The front of `opal_proc_t`.
#[repr(C)]
pub struct Process {
    item: ListItem,
    pub job: u32,
    pub rank: u32,
    architecture: u32,
    pub locality: u16,
}

pub const ON_NODE: u16 = 0xc;

impl Process {
    pub fn is_on_node(&self) -> bool {
        self.locality & ON_NODE == ON_NODE
    }
}

/// The front of a group that lists its members.
#[repr(C)]
pub struct Group {
    object: Object,
    pub size: c_int,
    rank_and_index: [c_int; 2],
    /// An odd one only encodes a name. Those are of this job, and on other nodes.
    pub members: *const usize,
}

#[repr(C)]
pub struct PmixName {
    pub namespace: [u8; 256],
    pub rank: u32,
}

#[repr(C)]
pub struct PmixValue {
    pub kind: u16,
    /// A flag is its first byte.
    pub data: [u64; 3],
}

pub const PMIX_BOOL: u16 = 1;
pub const PMIX_GLOBAL: u8 = 3;

/// The front of `opal_process_info`.
#[repr(C)]
pub struct OwnInfo {
    name: [u32; 2],
    pmix_name: PmixName,
    launch_and_folders: [usize; 4],
    pub local_peers: u32,
}

/// How far before a communicator's hints its index and its flags lie.
pub const INDEX_BEFORE_ASSERTIONS: usize = 12;
pub const FLAGS_BEFORE_ASSERTIONS: usize = 4;
/// It has the same index on all ranks.
pub const HAS_GLOBAL_INDEX: u32 = 0x1_0000;

impl Ompi {
    pub fn is_job_on_one_node(&self) -> bool {
        // SAFETY: it is Open MPI's variable.
        (self.world_size)() as u32 <= 1 + unsafe { (*self.own_info).local_peers }
    }

    /// Whether some groups do not list their members.
    pub fn has_sparse_groups(&self) -> bool {
        // SAFETY: it is a C bool.
        self.symbol("ompi_use_sparse_group_storage").is_some_and(|flag| unsafe { *flag.cast::<bool>() })
    }

    /// # Safety
    /// MPI has started.
    pub unsafe fn own_job(&self) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { (*(*self.own_process as *const Process)).job }
    }

    /// Where in a communicator its index is, which is unique in this process.
    pub fn index_offset(&self) -> usize {
        self.assertions_offset() - INDEX_BEFORE_ASSERTIONS
    }

    /// # Safety
    /// The communicator is live.
    pub unsafe fn has_global_index(&self, comm: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { *((comm + self.assertions_offset() - FLAGS_BEFORE_ASSERTIONS) as *const u32) & HAS_GLOBAL_INDEX != 0 }
    }

    /// Asks about each rank that a communicator sends to. `None` is a process of this job on another node.
    ///
    /// # Safety
    /// The communicator is live, and groups are not sparse.
    pub unsafe fn map_peers<Answer>(&self, comm: usize, ask: impl Fn(Option<&Process>) -> Answer) -> Vec<Answer> {
        let mut handle = 0;
        // SAFETY: the caller's promise.
        unsafe {
            (if comm::is_inter(comm) { self.remote_group } else { self.comm_group })(comm, &mut handle);
            let Group { size, members, .. } = *(handle as *const Group);
            let member = |rank| Some(*members.add(rank)).filter(|member| member % 2 == 0);
            let answers = (0..size as usize).map(|rank| ask(member(rank).map(|at| &*(at as *const Process)))).collect();
            (self.group_free)(&mut handle);
            answers
        }
    }

    /// Other processes can read the flag once Open MPI has exchanged addresses.
    pub fn publish(&self, key: &CStr, flag: bool) {
        // SAFETY: PMIx copies both. If it fails, readers find nothing.
        unsafe {
            (self.pmix_put)(PMIX_GLOBAL, key.as_ptr(), &PmixValue { kind: PMIX_BOOL, data: [flag.into(), 0, 0] })
        };
    }

    pub fn published(&self, process: &Process, key: &CStr) -> Option<bool> {
        let (mut name, mut value) = (PmixName { namespace: [0; _], rank: process.rank }, std::ptr::null_mut());
        // SAFETY: the name has PMIx's size, and a flag's value is one block from malloc.
        unsafe {
            (self.namespace_of)(name.namespace.as_mut_ptr().cast::<c_char>(), process.job);
            ((self.pmix_get)(&name, key.as_ptr(), 0, 0, &mut value) == SUCCESS).then_some(())?;
            let flag = value.as_ref().map(|value| value.data[0] as u8 != 0);
            libc::free(value.cast());
            flag
        }
    }
}
