//! System V segments, marked for removal at once: no name outlives the job, no file system has to have room, and an id
//! fits in a message header. Only the pages that are touched take memory.

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use std::hash::BuildHasher;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, Weak};

/// The largest that the processor's kernels use. Pinning takes whole pages, and cannot take one twice.
pub const PAGE_BYTES: usize = if cfg!(target_arch = "aarch64") { 64 << 10 } else { 4 << 10 };

/// The layout of a kind of segment.
///
/// # Safety
/// Any bytes are a valid value, all of it is atomic, and it needs no more alignment than 4 KiB.
pub unsafe trait Shared: Sync + 'static {}

/// Names a segment on this node, unless it is zero. The top bit is set, which no pointer's is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct SegmentKey(pub u64);

impl SegmentKey {
    /// The low bits are zero, and can hold an index into the segment.
    pub const INDEX_BITS: u32 = 17;

    /// Ranks in separate IPC namespaces have the same ids for different segments. The nonce tells them apart: the
    /// kernel numbers live namespaces densely, whereas so few random bits would collide somewhere in a large job.
    fn new(id: i32) -> SegmentKey {
        let namespace = std::fs::metadata("/proc/self/ns/ipc").map(|namespace| namespace.ino());
        let nonce = namespace.unwrap_or_else(|_| std::hash::RandomState::new().hash_one(id));
        SegmentKey(1 << 63 | (nonce << 31 | id as u64) << Self::INDEX_BITS)
    }

    fn id(self) -> i32 {
        (self.0 >> Self::INDEX_BITS) as i32 & i32::MAX
    }
}

/// A page with the key and the size of the layout, then the layout, then a tail of plain bytes.
struct Segment {
    key: SegmentKey,
    range: Range<usize>,
}

/// So that a segment is attached once, and is still found after its owner has exited.
static SEGMENTS: Mutex<Vec<Weak<Segment>>> = Mutex::new(Vec::new());

impl Segment {
    fn attach(key: SegmentKey, bytes: usize) -> io::Result<Arc<Segment>> {
        // SAFETY: the kernel picks the address.
        let address = unsafe { libc::shmat(key.id(), std::ptr::null(), 0) };
        if address as isize == -1 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: it changes no contents. A core dump would touch every page.
        unsafe { libc::madvise(address, bytes, libc::MADV_DONTDUMP) };
        let segment = Arc::new(Segment { key, range: address as usize..address as usize + bytes });
        let mut segments = SEGMENTS.lock();
        segments.retain(|old| old.strong_count() > 0);
        segments.push(Arc::downgrade(&segment));
        Ok(segment)
    }

    fn header(&self) -> &[AtomicU64; 2] {
        // SAFETY: a segment is at least a page long, and stays attached until it is dropped.
        unsafe { &*(self.range.start as *const _) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: references into the segment borrow from `self`.
        unsafe { libc::shmdt(self.range.start as *const _) };
    }
}

/// A segment in this process's address space. It is detached with the last clone.
pub struct Attached<Layout>(Arc<Segment>, PhantomData<fn() -> Layout>);

impl<Layout> Clone for Attached<Layout> {
    fn clone(&self) -> Self {
        Attached(self.0.clone(), PhantomData)
    }
}

impl<Layout: Shared> Deref for Attached<Layout> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        // SAFETY: both constructors see to the length, and any bytes are valid.
        unsafe { &*((self.0.range.start + PAGE_BYTES) as *const Layout) }
    }
}

impl<Layout: Shared> Attached<Layout> {
    const TAIL_OFFSET: usize = PAGE_BYTES + size_of::<Layout>().next_multiple_of(PAGE_BYTES);

    /// It starts as all zero.
    pub fn create(tail_bytes: usize) -> io::Result<Self> {
        let bytes = Self::TAIL_OFFSET + tail_bytes;
        // SAFETY: it takes no pointer.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, bytes, libc::IPC_CREAT | libc::SHM_NORESERVE | 0o600) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let segment = Segment::attach(SegmentKey::new(id), bytes);
        // SAFETY: this command takes no buffer. Linux still lets peers attach until the last one has gone.
        unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
        let segment = segment?;
        segment.header()[0].store(segment.key.0, Release);
        segment.header()[1].store(size_of::<Layout>() as u64, Release);
        Ok(Attached(segment, PhantomData))
    }

    pub fn open(key: SegmentKey) -> io::Result<Self> {
        let foreign = || io::Error::other("it is in another IPC namespace, or belongs to another version of ferry");
        let attach = || {
            // SAFETY: the struct is plain numbers, and the call fills it or leaves it zero.
            let status = unsafe {
                let mut status: libc::shmid_ds = std::mem::zeroed();
                libc::shmctl(key.id(), libc::IPC_STAT, &mut status);
                status
            };
            // In another namespace the id may be that of anybody's segment.
            let may_be_ferrys = status.shm_segsz >= Self::TAIL_OFFSET && status.shm_perm.mode & 0o077 == 0;
            if may_be_ferrys { Segment::attach(key, status.shm_segsz) } else { Err(foreign()) }
        };
        let known = SEGMENTS.lock().iter().filter_map(Weak::upgrade).find(|segment| segment.key == key);
        let segment = known.map_or_else(attach, Ok)?;
        let header = segment.header().each_ref().map(|word| word.load(Acquire));
        let is_right = header == [key.0, size_of::<Layout>() as u64] && segment.range.len() >= Self::TAIL_OFFSET;
        if is_right { Ok(Attached(segment, PhantomData)) } else { Err(foreign()) }
    }

    #[inline]
    pub fn key(&self) -> SegmentKey {
        self.0.key
    }

    /// The addresses of the tail.
    pub fn tail(&self) -> Range<usize> {
        self.0.range.start + Self::TAIL_OFFSET..self.0.range.end
    }

    /// The address of a part of the tail, if it is one.
    pub fn in_tail(&self, offset: usize, bytes: usize) -> Option<usize> {
        (offset.checked_add(bytes)? <= self.tail().len()).then(|| self.tail().start + offset)
    }
}
