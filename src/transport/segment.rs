//! The memory that a rank shares with the others on its node.
//!
//! It is a System V segment that is marked for removal at once: no name outlives the job, no file system has to have
//! room, and its id fits in a message header. Only the pages that are touched take memory.

use super::frees::Frees;
use super::parking::Parking;
use super::staging::StagingArea;
use super::ticket::{Inbox, TICKETS, Ticket};
use crate::device::{Board, Line};
use std::cell::UnsafeCell;
use std::hash::BuildHasher;
use std::io;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// The most GPUs that one rank can use.
pub const BOARDS: usize = 32;

/// Bytes that ranks take turns to use, under a protocol that says whose turn it is.
#[repr(C, align(4096))]
pub struct SharedBytes<const N: usize>(UnsafeCell<[u8; N]>);

impl<const N: usize> SharedBytes<N> {
    /// # Safety
    /// It is this rank's turn for as long as the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the protocol gives the exclusion")]
    pub unsafe fn borrow(&self) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.0.get() }
    }
}

/// All zero is a valid start.
#[repr(C)]
pub struct Segment {
    key: AtomicU64,
    pub inbox: Inbox,
    /// When this rank last used its GPU, as far as ferry can tell.
    pub gpu_used_at: Line,
    /// Not zero once the rank has ended its use of MPI.
    pub has_left: Line,
    pub boards: [Board; BOARDS],
    pub frees: Frees,
    pub staging: StagingArea,
    pub tickets: [Ticket; TICKETS],
    pub parking: Parking,
}

// SAFETY: what is not atomic is used in turns, which the atomics order.
unsafe impl Sync for Segment {}

/// Names a segment on this node. The top bit is set, which no pointer's is, and the low bits are left for a ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct SegmentKey(pub u64);

const ID_SHIFT: u32 = TICKETS.ilog2();
const NONCE_SHIFT: u32 = ID_SHIFT + 31;

impl SegmentKey {
    /// Ranks in separate IPC namespaces have the same ids for different segments. The nonce tells them apart: the
    /// kernel numbers live namespaces densely, whereas so few random bits would collide somewhere in a large job.
    fn new(id: i32) -> SegmentKey {
        let namespace = std::fs::metadata("/proc/self/ns/ipc").map(|namespace| namespace.ino());
        let nonce = namespace.unwrap_or_else(|_| std::hash::RandomState::new().hash_one(id));
        SegmentKey(1 << 63 | nonce << NONCE_SHIFT | (id as u64) << ID_SHIFT)
    }

    fn id(self) -> i32 {
        (self.0 >> ID_SHIFT) as i32 & i32::MAX
    }
}

/// A segment in this process's address space.
pub struct Attached<Layout>(NonNull<Layout>);

// SAFETY: it is a shared reference, with a detach that any thread may make.
unsafe impl<Layout: Sync> Send for Attached<Layout> {}
// SAFETY: as above.
unsafe impl<Layout: Sync> Sync for Attached<Layout> {}

impl<Layout> Deref for Attached<Layout> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        // SAFETY: `attach` is called only for a segment that holds a `Layout`, and that stays mapped until the drop.
        unsafe { self.0.as_ref() }
    }
}

impl<Layout> Drop for Attached<Layout> {
    fn drop(&mut self) {
        // SAFETY: references into the segment borrow from `self`.
        unsafe { libc::shmdt(self.0.as_ptr().cast()) };
    }
}

fn attach<Layout>(id: i32) -> io::Result<Arc<Attached<Layout>>> {
    // SAFETY: the kernel picks the address.
    let address = unsafe { libc::shmat(id, std::ptr::null(), 0) };
    let segment =
        NonNull::new(address.cast()).filter(|_| address as isize != -1).ok_or_else(io::Error::last_os_error)?;
    // SAFETY: it changes no contents. A core dump would touch every page.
    unsafe { libc::madvise(address, size_of::<Layout>(), libc::MADV_DONTDUMP) };
    Ok(Arc::new(Attached(segment)))
}

// SAFETY: any bytes are a valid `Segment`.
unsafe impl Shared for Segment {
    fn key_word(&self) -> &AtomicU64 {
        &self.key
    }
}

/// The layout of a kind of segment.
///
/// # Safety
/// It is valid when all zero, and after any process has used it.
pub unsafe trait Shared: Sized + 'static {
    fn key_word(&self) -> &AtomicU64;

    fn create() -> io::Result<Arc<Attached<Self>>> {
        // SAFETY: it takes no pointer.
        let id = unsafe {
            libc::shmget(libc::IPC_PRIVATE, size_of::<Self>(), libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600)
        };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let segment = attach::<Self>(id);
        // SAFETY: this command takes no buffer. Linux still lets peers attach until the last one has gone.
        unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
        segment.inspect(|segment| segment.key_word().store(SegmentKey::new(id).0, Release))
    }

    fn open(key: SegmentKey) -> io::Result<Arc<Attached<Self>>> {
        let foreign = || io::Error::other("it is in another IPC namespace, or belongs to another version of ferry");
        // SAFETY: the struct is plain numbers, and the call fills it or leaves it zero.
        let status = unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            libc::shmctl(key.id(), libc::IPC_STAT, &mut status);
            status
        };
        // In another namespace the id may be that of anybody's segment.
        if status.shm_segsz != size_of::<Self>() || status.shm_perm.mode & 0o077 != 0 {
            return Err(foreign());
        }
        let segment = attach::<Self>(key.id())?;
        if segment.key() == key { Ok(segment) } else { Err(foreign()) }
    }

    fn key(&self) -> SegmentKey {
        SegmentKey(self.key_word().load(Acquire))
    }
}
