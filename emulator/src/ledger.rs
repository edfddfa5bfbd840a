//! The memory of the job's devices: blocks of one sparse file, and a table at its start of who holds each.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::{io, process};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::error::{Error, Result, fault, require};
use crate::job::Job;
use crate::settings::{MAX_DEVICES, SETTINGS};

/// Allocations are rounded up to this, which is a multiple of every page size.
pub const GRANULE: usize = if cfg!(target_arch = "x86_64") { 4096 } else { 65536 };
/// Stands in for a physical device where a block is shared host memory.
pub const HOST: usize = MAX_DEVICES;

const MAX_PROCESSES: usize = 512;
const MAX_BLOCKS: usize = 1 << 20;
/// The byte whose file lock guards the table. A process shows that it lives by locking the byte at its index.
const TABLE_LOCK: usize = MAX_PROCESSES;
const FIRST_OFFSET: usize = size_of::<Table>().next_multiple_of(GRANULE);
/// Offsets are never reused, and only touched pages cost memory.
const FILE_BYTES: u64 = 1 << 62;

/// A set of processes, by their indices.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
struct Processes([u64; MAX_PROCESSES / 64]);

impl Processes {
    fn contains(&self, process: usize) -> bool {
        self.0[process / 64] >> (process % 64) & 1 == 1
    }

    fn insert(&mut self, process: usize) {
        self.0[process / 64] |= 1 << (process % 64);
    }

    fn remove(&mut self, process: usize) {
        self.0[process / 64] &= !(1 << (process % 64));
    }
}

/// What an IPC handle says about a block.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Export {
    pub process: usize,
    pub address: usize,
    /// The block's offset in the file, or 0 where handles do not tell reused addresses apart.
    pub serial: usize,
    pub bytes: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Entry {
    holders: Processes,
    owner: usize,
    physical: usize,
    offset: usize,
    bytes: usize,
    export: Export,
}

#[repr(C)]
struct Table {
    members: Processes,
    used: [usize; HOST + 1],
    issued_bytes: usize,
    /// No entry before this one is free.
    first_free: usize,
    /// No entry from this one on was ever used.
    end: usize,
    entries: [Entry; MAX_BLOCKS],
}

struct Ledger {
    job: Job,
    table: MmapRaw,
    process: usize,
    /// How many `Block`s of this process refer to each entry.
    references: Mutex<BTreeMap<usize, usize>>,
}

static LEDGER: LazyLock<Ledger> = LazyLock::new(|| {
    Ledger::open().unwrap_or_else(|error| {
        fault(format_args!("cannot set up device memory: {error}; it needs /proc, and no limit on file size"))
    })
});

/// Applies a lock command to one byte. The kernel drops such locks when their process dies.
fn lock_byte(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<libc::flock> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: the lock commands take a pointer to a `flock`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock)
}

impl Ledger {
    fn open() -> io::Result<Self> {
        let job = Job::join(FILE_BYTES)?;
        let table = MmapOptions::new().len(size_of::<Table>()).map_raw(&job.file)?;
        let process = (0..MAX_PROCESSES)
            .find(|&process| lock_byte(&job.file, libc::F_OFD_SETLK, libc::F_WRLCK, process).is_ok())
            .ok_or_else(|| io::Error::other(format!("the job has more than {MAX_PROCESSES} processes")))?;
        let ledger = Self { job, table, process, references: Mutex::default() };
        ledger.locked(|table, _| {
            ledger.evict(table, process);
            table.members.insert(process);
        });
        Ok(ledger)
    }

    fn locked<T>(&self, action: impl FnOnce(&mut Table, &mut BTreeMap<usize, usize>) -> T) -> T {
        let set_lock = |kind| {
            lock_byte(&self.job.file, libc::F_OFD_SETLKW, kind, TABLE_LOCK)
                .unwrap_or_else(|error| fault(format_args!("cannot lock the table of device memory: {error}")))
        };
        let mut references = self.references.lock();
        set_lock(libc::F_WRLCK);
        // SAFETY: the mapping holds a table, any bytes are a valid one, and the two locks exclude everyone else.
        let result = action(unsafe { &mut *self.table.as_mut_ptr().cast() }, &mut references);
        set_lock(libc::F_UNLCK);
        result
    }

    fn release(&self, table: &mut Table, index: usize, process: usize) {
        let entry = &mut table.entries[index];
        entry.holders.remove(process);
        if entry.owner == process {
            entry.export = Export::default();
        }
        if entry.holders == Processes::default() {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: the call takes no pointer, and nobody holds the range any more.
            unsafe { libc::fallocate(self.job.file.as_raw_fd(), mode, entry.offset as i64, entry.bytes as i64) };
            table.used[entry.physical] -= entry.bytes;
            table.first_free = table.first_free.min(index);
        }
    }

    /// Releases what a process that has ended still held.
    fn evict(&self, table: &mut Table, process: usize) {
        for index in 0..table.end {
            if table.entries[index].holders.contains(process) {
                self.release(table, index, process);
            }
        }
        table.members.remove(process);
    }

    fn evict_the_dead(&self, table: &mut Table) {
        let members = table.members;
        for process in (0..MAX_PROCESSES).filter(|&process| process != self.process && members.contains(process)) {
            let holder = lock_byte(&self.job.file, libc::F_OFD_GETLK, libc::F_WRLCK, process);
            if holder.is_ok_and(|lock| i32::from(lock.l_type) == libc::F_UNLCK) {
                self.evict(table, process);
            }
        }
    }
}

impl Table {
    fn free_bytes(&self, physical: usize) -> usize {
        if physical == HOST { usize::MAX } else { SETTINGS.memory.saturating_sub(self.used[physical]) }
    }
}

pub fn free_bytes(physical: usize) -> usize {
    LEDGER.locked(|table, _| {
        LEDGER.evict_the_dead(table);
        table.free_bytes(physical)
    })
}

/// Keeps a block of memory alive and counted.
pub struct Block {
    index: usize,
    offset: usize,
    pub bytes: usize,
    pub physical: usize,
    /// It is a VMM chunk that was made with a handle type.
    pub has_handle_type: bool,
}

impl Block {
    pub fn allocate(physical: usize, bytes: usize) -> Result<Self> {
        let bytes = bytes.checked_next_multiple_of(GRANULE).ok_or(Error::OUT_OF_MEMORY)?;
        LEDGER.locked(|table, references| {
            if table.free_bytes(physical) < bytes {
                LEDGER.evict_the_dead(table);
                require(table.free_bytes(physical) >= bytes, Error::OUT_OF_MEMORY)?;
            }
            let index = (table.first_free..MAX_BLOCKS)
                .find(|&index| table.entries[index].holders == Processes::default())
                .ok_or(Error::OUT_OF_MEMORY)?;
            let offset = FIRST_OFFSET + table.issued_bytes;
            table.issued_bytes += bytes;
            table.used[physical] += bytes;
            table.first_free = index + 1;
            table.end = table.end.max(index + 1);
            table.entries[index] = Entry { owner: LEDGER.process, physical, offset, bytes, ..Entry::default() };
            Ok(Self::hold(table, references, index))
        })
    }

    /// Fails once the exporter has freed the block or ended, and for a block of another job.
    pub fn import(export: &Export) -> Option<Self> {
        LEDGER.locked(|table, references| {
            LEDGER.evict_the_dead(table);
            let index = table.entries[..table.end].iter().position(|entry| entry.export == *export)?;
            (export.process != 0).then(|| Self::hold(table, references, index))
        })
    }

    fn hold(table: &mut Table, references: &mut BTreeMap<usize, usize>, index: usize) -> Self {
        let entry = &mut table.entries[index];
        entry.holders.insert(LEDGER.process);
        *references.entry(index).or_default() += 1;
        Self { index, offset: entry.offset, bytes: entry.bytes, physical: entry.physical, has_handle_type: false }
    }

    /// Lets other processes import the block. `unique` says whether a later block at this address gets another handle.
    pub fn export(&self, address: usize, bytes: usize, unique: bool) -> Export {
        let serial = if unique { self.offset } else { 0 };
        let export = Export { process: process::id() as usize, address, serial, bytes };
        LEDGER.locked(|table, _| table.entries[self.index].export = export);
        export
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.offset == other.offset
    }

    pub fn map(&self) -> Result<MmapRaw> {
        let mapping = MmapOptions::new().offset(self.offset as u64).len(self.bytes).map_raw(&LEDGER.job.file);
        mapping.map_err(|_| Error::OUT_OF_MEMORY)
    }

    /// The descriptor and offset to map the block from.
    pub fn location(&self) -> (i32, i64) {
        (LEDGER.job.file.as_raw_fd(), self.offset as i64)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        LEDGER.locked(|table, references| match references.remove(&self.index) {
            Some(count) if count > 1 => _ = references.insert(self.index, count - 1),
            _ => LEDGER.release(table, self.index, LEDGER.process),
        });
    }
}
