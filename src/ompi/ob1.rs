//! pml/ob1: its requests and wire headers, and how to make it complete a request whose data ferry has moved.

use super::abi::{MPI_ERR_OTHER, Object, SUCCESS};
use super::btl::{Arrival, Descriptor, Endpoint, Module, Segment, SendCallback};
use super::{Ompi, Release};
use memoffset::offset_of;
use std::ffi::{CStr, c_int, c_void};
use std::ptr;

pub const TAG_MATCH: u8 = 65;
pub const TAG_RENDEZVOUS: u8 = 66;
pub const TAG_ACK: u8 = 68;
pub const TAG_FRAGMENT: u8 = 70;
/// Those that start a message: eager, by rendezvous, to be fetched, and the first on a session's communicator.
pub const MATCHED_TAGS: [u8; 4] = [TAG_MATCH, TAG_RENDEZVOUS, TAG_FETCH, TAG_EXTENDED_ID];
pub const TAG_FETCH: u8 = 67;
pub const TAG_EXTENDED_ID: u8 = 74;
pub const MATCH_HEADER_BYTES: usize = 14;

/// From the end of a communicator's mutex to its hints.
pub const ASSERTIONS_AFTER_MUTEX: usize = 68;
/// 5.0 accepts this hint but never acts on it.
pub const ALLOWS_OVERTAKING: u32 = 8;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RendezvousHeader {
    /// The tag, then flags, communicator, source, MPI tag and sequence number: a match header.
    pub envelope: [u8; 16],
    pub message_bytes: u64,
    /// ob1 gives this back in its ACK without looking at it.
    pub send_request: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct AckHeader {
    tag: u8,
    pub flags: u8,
    padding: [u8; 6],
    pub send_request: u64,
    /// Null if the communicator was revoked.
    pub receive_request: *mut Request,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FragmentHeader {
    pub tag: [u8; 8],
    pub offset: u64,
    pub send_request: u64,
    pub receive_request: *mut Request,
}

/// The receiver's index of a message's communicator, if the sender knows it.
///
/// # Safety
/// The header has arrived with this one of `MATCHED_TAGS`.
#[inline]
pub unsafe fn communicator_index(tag: u8, header: *const u8) -> Option<u16> {
    // SAFETY: it follows the tag and the flags.
    (tag != TAG_EXTENDED_ID).then(|| unsafe { header.add(2).cast::<u16>().read_unaligned() })
}

/// The front of `opal_datatype_t`.
#[repr(C)]
pub struct Datatype {
    object: Object,
    pub flags: u16,
    pub size: usize,
    pub true_lower_bound: isize,
}

pub const DATATYPE_COMMITTED: u16 = 0x4;
pub const DATATYPE_CONTIGUOUS: u16 = 0x10;
pub const DATATYPE_NO_GAPS: u16 = 0x20;

impl Datatype {
    /// Whether so many elements are one run of bytes.
    #[inline]
    pub fn is_contiguous(&self, count: usize) -> bool {
        let enough = if count == 1 { DATATYPE_NO_GAPS | DATATYPE_CONTIGUOUS } else { DATATYPE_NO_GAPS };
        self.flags & enough != 0
    }
}

/// `opal_convertor_t` at 6.0's size. 5.0's is a word longer, and has its fields in another order.
#[repr(C)]
pub struct Convertor {
    object: Object,
    fields: [u32; 64],
}

impl Convertor {
    pub const fn size(release: Release) -> usize {
        release.pick(280, 272)
    }

    pub const fn flags_offset(release: Release) -> usize {
        release.pick(20, 112)
    }

    pub const fn on_device_flag(release: Release) -> u32 {
        release.pick(0x0040_0000, 0x1000_0000)
    }

    #[inline]
    fn flags(&self) -> u32 {
        self.fields[(Self::flags_offset(Release::current()) - offset_of!(Convertor, fields)) / size_of::<u32>()]
    }

    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.flags() & Self::on_device_flag(Release::current()) != 0
    }

    /// Whether each element is one run of bytes. Packing can then stop at any byte.
    pub fn is_contiguous(&self) -> bool {
        self.flags() & u32::from(DATATYPE_CONTIGUOUS | DATATYPE_NO_GAPS) != 0
    }
}

/// `mca_pml_base_request_t`, the front of ob1's send and receive requests.
#[repr(C)]
pub struct Request {
    before_source: [u32; 16],
    /// A receive has it once it is matched.
    pub source: c_int,
    matched_tag: c_int,
    pub error: c_int,
    before_communicator: [u32; 25],
    pub communicator: usize,
    pub datatype: *const Datatype,
    pub convertor: Convertor,
    /// After the rest of a longer convertor: the address, the count, the peer and tag, and the process.
    tail: [usize; 5],
}

impl Request {
    pub const fn size(release: Release) -> usize {
        Self::address_offset(release) + size_of::<[usize; 5]>()
    }

    pub const fn address_offset(release: Release) -> usize {
        offset_of!(Request, convertor) + Convertor::size(release)
    }

    #[inline]
    fn after_convertor(&self, index: usize) -> usize {
        self.tail[(Self::address_offset(Release::current()) - offset_of!(Request, tail)) / size_of::<usize>() + index]
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.after_convertor(0)
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.after_convertor(1)
    }

    /// The rank that a send is addressed to.
    pub fn target(&self) -> c_int {
        self.after_convertor(2) as c_int
    }

    /// The address of the peer's `ompi_proc_t`.
    pub fn process(&self) -> usize {
        self.after_convertor(3)
    }

    /// On such a communicator ob1 counts a rendezvous only at its receiver. No later message with a negative tag, which
    /// is that of a collective or a piece, is then ever matched.
    #[inline]
    pub fn may_be_overtaken(&self) -> bool {
        // SAFETY: a request holds a reference to its communicator, whose size was checked at start-up.
        let assertions = |ompi: &Ompi| unsafe { *((self.communicator + ompi.assertions_offset()) as *const u32) };
        Release::current() == Release::V6 && super::get().map_or(0, assertions) & ALLOWS_OVERTAKING != 0
    }

    /// The size of the message, or the room in the receive.
    pub fn bytes(&self) -> usize {
        // SAFETY: a request holds a reference to its datatype.
        self.count() * unsafe { (*self.datatype).size }
    }

    /// The first byte of the data, if it is all in one piece.
    pub fn contiguous_start(&self) -> Option<usize> {
        // SAFETY: a request holds a reference to its datatype.
        let datatype = unsafe { &*self.datatype };
        datatype.is_contiguous(self.count()).then(|| self.address().wrapping_add_signed(datatype.true_lower_bound))
    }
}

/// What ob1 passes along with a `get`.
#[repr(C)]
pub struct RdmaFragment {
    object: Object,
    before_request: [usize; 19],
    pub request: *mut Request,
}

impl RdmaFragment {
    pub const SIZE: usize = 480;

    /// The receive behind a `get`, if it is ob1 that asks.
    ///
    /// # Safety
    /// `callback_data` is null or points to an OPAL object, as it does for ob1 and osc/rdma.
    pub unsafe fn identify(callback_data: *mut c_void) -> Option<*mut Request> {
        // SAFETY: the caller's promise.
        let class = unsafe { callback_data.cast::<Object>().as_ref()?.class.as_ref()? };
        // SAFETY: a class has a name, and this one says what the object is.
        unsafe {
            let is_ob1 = class.size == Self::SIZE && CStr::from_ptr(class.name) == c"mca_pml_ob1_rdma_frag_t";
            is_ob1.then(|| (*callback_data.cast::<RdmaFragment>()).request)
        }
    }
}

/// A send whose first descriptor ob1 has handed over and not yet heard back about.
#[derive(Clone, Copy)]
pub struct HeldSend {
    pub module: *mut Module,
    pub endpoint: Endpoint,
    pub request: *mut Request,
    pub callback: SendCallback,
    pub context: usize,
    /// ob1 believes that the data went with the header, and expects no ACK.
    pub is_eager: bool,
}

/// A receive that ob1 has matched with a rendezvous header.
#[derive(Clone, Copy)]
pub struct MatchedReceive {
    pub module: *mut Module,
    pub request: *mut Request,
    pub message_bytes: usize,
}

// SAFETY: ob1's requests may be completed from any thread.
unsafe impl Send for HeldSend {}
// SAFETY: as above.
unsafe impl Send for MatchedReceive {}

impl HeldSend {
    /// Tells ob1 that its descriptor has gone, with this much data behind the header.
    ///
    /// # Safety
    /// Called once, on a live request.
    pub unsafe fn report_sent(&self, data_bytes: usize) {
        let mut segment = Segment { address: ptr::null_mut(), length: size_of::<RendezvousHeader>() + data_bytes };
        let mut descriptor = Descriptor {
            free_list_item: [0; 7],
            segments: &raw mut segment,
            segment_count: 1,
            callback: None,
            callback_data: self.request.cast(),
            context: self.context,
            flags: 0,
            order: 0,
        };
        // SAFETY: ob1's callbacks read the lengths, the data and the context, and keep nothing.
        unsafe { (self.callback)(self.module, self.endpoint, &raw mut descriptor, SUCCESS) };
    }
}

impl Ompi {
    /// A communicator starts with a subscriber and a mutex, whose size is the C library's choice.
    pub(super) fn assertions_offset(&self) -> usize {
        // SAFETY: they are Open MPI's classes.
        unsafe { (*self.subscriber_class).size + (*self.mutex_class).size + ASSERTIONS_AFTER_MUTEX }
    }

    /// Gives ob1 a header as if a BTL had received it, with `data_bytes` that ob1 will count and not read.
    ///
    /// # Safety
    /// The requests in the header are live and expect it.
    unsafe fn deliver<Header>(&self, module: *mut Module, tag: u8, header: &mut Header, data_bytes: usize) {
        let segments = [
            Segment { address: ptr::from_mut(header).cast(), length: size_of::<Header>() },
            Segment { address: ptr::null_mut(), length: data_bytes },
        ];
        let arrival =
            Arrival { endpoint: Endpoint(0), segments: segments.as_ptr(), segment_count: 2, tag, callback_data: 0 };
        // SAFETY: the table has an entry for every tag, and the caller's promise covers the call.
        unsafe { (*self.triggers.add(tag.into())).callback.map(|callback| callback(module, &arrival)) };
    }

    /// # Safety
    /// Called once for a send, instead of `report_sent`.
    pub unsafe fn complete_send(&self, send: &HeldSend, succeeded: bool) {
        // SAFETY: the request lives until the last step. A rendezvous ends when all its bytes count as sent and an ACK
        // asks for the rest, which is nothing.
        unsafe {
            if !succeeded {
                (*send.request).error = MPI_ERR_OTHER;
            }
            let bytes = (*send.request).bytes();
            send.report_sent(bytes);
            if !send.is_eager {
                let mut ack = AckHeader {
                    tag: TAG_ACK,
                    flags: 0,
                    padding: [0; _],
                    send_request: send.request as u64,
                    receive_request: ptr::dangling_mut(),
                    offset: bytes as u64,
                    bytes: 0,
                };
                self.deliver(send.module, TAG_ACK, &mut ack, 0);
            }
        }
    }

    /// ob1 then sets the count, and MPI_ERR_TRUNCATE if the message was too long.
    ///
    /// # Safety
    /// Called once for a receive.
    pub unsafe fn complete_receive(&self, receive: &MatchedReceive, succeeded: bool) {
        // ob1 counts a fragment that lies past the end of the buffer, and copies none of it.
        let tag = [TAG_FRAGMENT, 0, 0, 0, 0, 0, 0, 0];
        let mut header = FragmentHeader { tag, offset: u64::MAX, send_request: 0, receive_request: receive.request };
        // SAFETY: the request lives until it is completed here.
        unsafe {
            if !succeeded {
                (*receive.request).error = MPI_ERR_OTHER;
            }
            self.deliver(receive.module, TAG_FRAGMENT, &mut header, receive.message_bytes);
        }
    }

    /// Has Open MPI pack or unpack the next bytes of a request, one block at a time, and returns how many it did.
    /// Packing stops short rather than split an element.
    ///
    /// # Safety
    /// The convertor is prepared, and `data` is valid for `bytes`.
    pub unsafe fn convert(
        &self,
        convertor: *mut Convertor,
        is_send: bool,
        data: *mut u8,
        mut bytes: usize,
    ) -> Option<usize> {
        let mut piece = libc::iovec { iov_base: data.cast(), iov_len: bytes };
        // SAFETY: the caller's promise.
        let status =
            unsafe { (if is_send { self.pack } else { self.unpack })(convertor, &mut piece, &mut 1, &mut bytes) };
        (status >= 0 && bytes > 0).then_some(bytes)
    }
}
