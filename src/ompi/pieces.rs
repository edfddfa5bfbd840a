//! What it takes to move a part of one of ob1's messages as host messages of its own, and to account for it.

use super::abi::SUCCESS;
use super::btl::{Descriptor, Endpoint, FLAG_BTL_OWNS, Module, NO_ORDER, SendCallback};
use super::coll::{Status, request};
use super::datatype::Type;
use super::ob1::{FragmentHeader, HeldSend, RendezvousHeader, Request};
use super::{Ompi, Release};
use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;

/// Flags of an ACK that ob1 neither sets nor reads. The receiver can take pieces, and its buffer is on a device.
pub const ACK_TAKES_PIECES: u8 = 0x80;
pub const ACK_TO_DEVICE: u8 = 0x40;
/// The header is in network byte order, so the peer is a different kind of machine.
pub const FLAG_FOREIGN: u8 = 0x02;

/// One of the BTL tags that Open MPI leaves to others.
pub const TAG_NOTICE: u8 = 0xf1;
/// Pieces have this MPI tag or one of the next 2^24. No wildcard matches them, and no collective counts down so far.
pub const FIRST_PIECE_TAG: c_int = -c_int::MAX;
/// Those of ferry's own collectives follow. UCX and libfabric keep only 24 or 22 bits, which must read as negative too.
const FIRST_COLLECTIVE_TAG: c_int = c_int::MIN + 0x02a0_0000;
const TAGS_PER_USE: c_int = 1 << 18;

/// Each numbers its collectives by itself.
#[derive(Clone, Copy)]
pub enum TagUse {
    Ordered,
    Direct,
    ByNode,
}

/// The first of two tags. A persistent collective keeps its own while the numbers of the others wrap around.
pub fn collective_tag(tag_use: TagUse, is_persistent: bool, number: u64) -> c_int {
    FIRST_COLLECTIVE_TAG
        + tag_use as c_int * TAGS_PER_USE
        + ((number << 2 | u64::from(is_persistent) << 1) % TAGS_PER_USE as u64) as c_int
}

pub fn is_ordered_tag(tag: c_int) -> bool {
    (FIRST_COLLECTIVE_TAG..FIRST_COLLECTIVE_TAG + TAGS_PER_USE).contains(&tag)
}

pub const SEND_BUFFERED: c_int = 2;
pub const SEND_STANDARD: c_int = 4;

/// The rank at the other end of a request, and the communicator on which it has that rank.
#[derive(Clone, Copy)]
pub struct Channel {
    communicator: usize,
    rank: c_int,
}

/// A host message under way.
pub struct Piece(usize);

impl Piece {
    /// `None` while it is under way, and then the bytes that it had. A failed one had none.
    ///
    /// # Safety
    /// Not called again after it has returned a number.
    pub unsafe fn test(&mut self, ompi: &Ompi) -> Option<usize> {
        // SAFETY: the request is live. Waiting for a complete one only frees it, where MPI_Test would enter progress.
        unsafe {
            ((*(self.0 as *const request::Request)).complete.load(Acquire) == request::COMPLETED).then(|| {
                let mut status = Status::default();
                if (ompi.wait)(&mut self.0, (&raw mut status) as usize) == SUCCESS { status.bytes } else { 0 }
            })
        }
    }
}

/// A word of what a send or a receive request has beyond their common front.
///
/// # Safety
/// The request is live, and has that word.
unsafe fn word_after(request: *const Request, index: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { *request.byte_add(Request::size(Release::current())).cast::<usize>().add(index) }
}

pub const MATCHED_BYTES_WORD: usize = 0;
pub const SEND_MODE_WORD: usize = 2;

/// The length of the message that a receive has matched.
///
/// # Safety
/// It is a live receive.
pub unsafe fn matched_bytes(receive: *const Request) -> usize {
    // SAFETY: the caller's promise.
    unsafe { word_after(receive, MATCHED_BYTES_WORD) }
}

/// # Safety
/// It is a live send.
pub unsafe fn is_buffered(send: *const Request) -> bool {
    // SAFETY: the caller's promise.
    unsafe { word_after(send, SEND_MODE_WORD) as c_int == SEND_BUFFERED }
}

/// # Safety
/// It is a live persistent send, which is about to start.
pub unsafe fn set_mode(send: *mut Request, mode: c_int) {
    // SAFETY: the caller's promise.
    unsafe { *send.byte_add(Request::size(Release::current())).cast::<usize>().add(SEND_MODE_WORD).cast() = mode };
}

impl Channel {
    pub fn of_send(send: &Request) -> Channel {
        Channel { communicator: send.communicator, rank: send.target() }
    }

    pub fn of_receive(receive: &Request) -> Channel {
        Channel { communicator: receive.communicator, rank: receive.source }
    }

    /// # Safety
    /// The communicator is live, and so are the bytes until the piece is complete.
    pub unsafe fn send(self, ompi: &Ompi, address: usize, bytes: usize, tag: c_int) -> Option<Piece> {
        let (Channel { communicator, rank }, byte, mut request) = (self, Type::byte(), 0);
        // SAFETY: the caller's promise. MPI_Isend would refuse the tag.
        let status =
            unsafe { ((*ompi.pml).isend)(address, bytes, byte, rank, tag, SEND_STANDARD, communicator, &mut request) };
        (status == SUCCESS).then_some(Piece(request))
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn receive(self, ompi: &Ompi, address: usize, bytes: usize, tag: c_int) -> Option<Piece> {
        let (Channel { communicator, rank }, byte, mut request) = (self, Type::byte(), 0);
        // SAFETY: the caller's promise.
        let status = unsafe { ((*ompi.pml).irecv)(address, bytes, byte, rank, tag, communicator, &mut request) };
        (status == SUCCESS).then_some(Piece(request))
    }
}

/// One of ob1's fragments as it passed by. Its callback is the only way to tell ob1 that more bytes have gone.
#[derive(Clone, Copy)]
pub struct SeenFragment(HeldSend);

impl SeenFragment {
    /// # Safety
    /// The descriptor is one of ob1's fragments, on its way into this BTL.
    pub unsafe fn new(module: *mut Module, endpoint: Endpoint, descriptor: &Descriptor) -> Option<SeenFragment> {
        let (request, context) = (descriptor.callback_data.cast::<Request>(), descriptor.context);
        let held = |callback: SendCallback| HeldSend { module, endpoint, request, callback, context, is_eager: false };
        descriptor.callback.map(held).map(SeenFragment)
    }

    /// Sends `notice` the way that the fragment went. False if the BTL has no room now.
    ///
    /// # Safety
    /// The request is live.
    pub unsafe fn follow_with<Notice>(&self, notice: Notice) -> bool {
        let HeldSend { module, endpoint, .. } = self.0;
        // SAFETY: the module is open while messages are pending, and the descriptor has the room that was asked for.
        unsafe {
            let descriptor = ((*module).allocate)(module, endpoint, NO_ORDER, size_of::<Notice>(), FLAG_BTL_OWNS);
            let Some(room) = descriptor.as_mut() else { return false };
            extern "C" fn ignore(_: *mut Module, _: Endpoint, _: *mut Descriptor, _: c_int) {}
            (*room.segments).address.cast::<Notice>().write_unaligned(notice);
            room.callback = Some(ignore);
            let is_sent = ((*module).data_path.send)(module, endpoint, descriptor, TAG_NOTICE) >= 0;
            if !is_sent {
                ((*module).free)(module, descriptor);
            }
            is_sent
        }
    }

    /// Counts bytes as sent, which completes the request if they were the last.
    ///
    /// # Safety
    /// ob1 was never asked to send them, and they are counted once.
    pub unsafe fn count_as_sent(&self, bytes: usize) {
        const { assert!(size_of::<FragmentHeader>() == size_of::<RendezvousHeader>()) };
        // SAFETY: the request waits for these bytes.
        unsafe { self.0.report_sent(bytes) };
    }
}
