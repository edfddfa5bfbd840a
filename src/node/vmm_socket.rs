//! Passes the file descriptors of VMM chunks to peers, over a Unix socket.
//!
//! A thread answers, so that a matched copy does not wait for the owner to call MPI. `pidfd_getfd` would need none, but
//! containers and Yama forbid it, and the open files would keep freed memory taken.

use crate::device::{Error, IpcHandle, Result};
use crate::shm::SegmentKey;
use arrayvec::ArrayVec;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(super) const MOST_CHUNKS: usize = 64;
/// The owner's runtime may hold its thread up until a kernel ends, and that kernel may wait for this message.
const PATIENCE: Duration = Duration::from_secs(1);

/// Each with the size of its chunk.
pub(super) type Files = ArrayVec<(OwnedFd, usize), MOST_CHUNKS>;
type Control = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MOST_CHUNKS))];

/// It is abstract, so no name outlives the job.
fn address_of(owner: SegmentKey) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ferry-{:x}", owner.0))
}

/// An abstract socket has no permissions, so both ends check the other's user.
fn prepare(stream: UnixStream) -> io::Result<UnixStream> {
    if rustix::net::sockopt::socket_peercred(&stream)?.uid != rustix::process::geteuid() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(Some(PATIENCE)).map(|()| stream)
}

fn failure(error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Error::Busy,
        _ => Error::Unavailable(format!("file descriptors cannot be passed: {error}")),
    }
}

/// From the first call on, answers requests for as long as the process lives.
pub(super) fn serve(open: fn(&IpcHandle) -> Option<Files>) -> Result<()> {
    static STARTED: OnceLock<io::Result<()>> = OnceLock::new();
    let start = || {
        let own = super::own().ok_or(ErrorKind::NotFound)?;
        let listener = UnixListener::bind_addr(&address_of(own.key())?)?;
        let run = move || {
            // A peer that gets no answer takes another route.
            listener.incoming().map_while(io::Result::ok).for_each(|stream| drop(answer(stream, open)));
            own.vmm_is_refused.0.store(1, Relaxed);
        };
        std::thread::Builder::new().name("ferry-vmm".into()).spawn(run).map(drop)
    };
    STARTED.get_or_init(start).as_ref().map(drop).map_err(failure)
}

fn answer(stream: UnixStream, open: fn(&IpcHandle) -> Option<Files>) -> io::Result<()> {
    let (mut stream, mut handle) = (prepare(stream)?, IpcHandle([0; _]));
    stream.read_exact(&mut handle.0)?;
    let chunks = open(&handle).ok_or(ErrorKind::NotFound)?;
    let (files, sizes): (Vec<_>, Vec<_>) = chunks.iter().map(|(file, size)| (file.as_fd(), *size)).unzip();
    let mut room: Control = [MaybeUninit::uninit(); _];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let sizes = [IoSlice::new(bytemuck::cast_slice::<usize, u8>(&sizes))];
    Ok(retry_on_intr(|| rustix::net::sendmsg(&stream, &sizes, &mut control, SendFlags::NOSIGNAL)).map(drop)?)
}

/// `Error::Busy` means that the owner has not answered in time.
pub(super) fn fetch(owner: SegmentKey, handle: &IpcHandle) -> Result<Files> {
    let ask = || -> io::Result<Files> {
        let stream = prepare(UnixStream::connect_addr(&address_of(owner)?)?)?;
        retry_on_intr(|| rustix::net::send(&stream, &handle.0, SendFlags::NOSIGNAL))?;
        let (mut sizes, mut room): ([usize; MOST_CHUNKS], Control) = ([0; _], [MaybeUninit::uninit(); _]);
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let mut data = [IoSliceMut::new(bytemuck::cast_slice_mut(&mut sizes))];
        // A retry after each signal would never time out.
        rustix::net::recvmsg(&stream, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(files)) => Ok(files.zip(sizes).collect()),
            _ => Err(io::Error::other("the owner has sent none, or ulimit -n is reached")),
        }
    };
    ask().map_err(|error| failure(&error))
}
