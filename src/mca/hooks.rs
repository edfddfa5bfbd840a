//! The hooks on the `sm` and `self` BTLs. Host data passes straight through.
//!
//! A device send leaves as a rendezvous header, in which a descriptor's id stands for the send request. ob1 matches
//! it like any other and answers with an ACK that names the receive. That ACK is caught before it leaves the receiver,
//! and ferry takes over. If it does not, the ACK travels on and the sender falls back to ob1's own protocol.

use super::messages::backlog::{self, Link, Outgoing};
use super::{acks, guard_or_abort, messages, network, pml};
use crate::ompi::abi::{ERR_OUT_OF_RESOURCE, ERROR, SUCCESS};
use crate::ompi::btl::*;
use crate::ompi::ob1::*;
use crate::ompi::{Ompi, interposed::LOCAL_PATHS};
use crate::p2p::RequestToSend;
use crate::{device, explain};
use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const BTLS: [&CStr; 2] = [c"sm", c"self"];
const SELF: usize = 1;
static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

const RENDEZVOUS_BYTES: usize = size_of::<RendezvousHeader>();

/// The hooks stay until this is dropped.
pub struct Installed([Option<*mut Module>; 2]);

impl Installed {
    /// `None` if they are there already, or if neither BTL is in use.
    pub fn once(ompi: &Ompi) -> Option<Installed> {
        let modules = BTLS.map(|name| ompi.btl_module(name));
        if modules == [None; 2] || IS_INSTALLED.swap(true, Relaxed) {
            return None;
        }
        if modules[0].is_none() {
            explain!("btl/sm is not in use, so device messages to other ranks are staged");
            crate::ordered::note_unreachable_peer();
        }
        // SAFETY: this is inside MPI_Init, so no message is under way.
        unsafe {
            modules[0].inspect(|module| install::<0>(&mut (**module).data_path));
            modules[1].inspect(|module| install::<1>(&mut (**module).data_path));
            pml::wrap_once_selected(ompi);
            acks::watch(ompi);
            network::btls::install(ompi);
        }
        Some(Installed(modules))
    }
}

fn install<const BTL: usize>(path: &mut DataPath) {
    LOCAL_PATHS[BTL].save(Box::leak(Box::new(*path)));
    let get = path.get.map(|_| get::<BTL> as GetFn);
    *path = DataPath {
        prepare_source: prepare_source::<BTL>,
        send: send::<BTL>,
        send_inline: send_inline::<BTL, false>,
        get,
        ..*path
    };
}

impl Drop for Installed {
    fn drop(&mut self) {
        for (module, saved) in self.0.iter().zip(&LOCAL_PATHS).filter_map(|(module, saved)| module.zip(Some(saved))) {
            // SAFETY: the BTLs are still open, their entries were saved, and no message is under way.
            let (path, stock) = unsafe { (&mut (*module).data_path, saved.stock()) };
            *path = DataPath { get: path.get.and(stock.get), ..*stock };
        }
        IS_INSTALLED.store(false, Relaxed);
        pml::forget_ob1();
    }
}

#[inline(always)]
fn stock<const BTL: usize>() -> &'static DataPath {
    // SAFETY: it is set before the hooks that call this are installed.
    unsafe { LOCAL_PATHS[BTL].stock() }
}

/// `self` passes small host data as a second segment, which ob1 counts as one byte. A posted device receive that is too
/// short would then not get its MPI_ERR_TRUNCATE.
///
/// # Safety
/// A convertor comes with any data.
#[inline(always)]
unsafe fn must_copy_behind_header<const BTL: usize>(convertor: *const Convertor, data_bytes: usize) -> bool {
    // SAFETY: the caller's promise.
    BTL == SELF && data_bytes > 0 && device::has_met_a_buffer() && unsafe { !(*convertor).is_on_device() }
}

/// The half that `EXAMINES` is a function apart, so that a short host message costs a few tests and a jump.
#[inline(never)]
unsafe extern "C" fn send_inline<const BTL: usize, const EXAMINES: bool>(
    module: *mut Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    header: *const u8,
    header_bytes: usize,
    data_bytes: usize,
    order: u8,
    flags: u32,
    tag: u8,
    descriptor: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: a convertor comes with any data, the tag says what the header is, and the arguments are the entry's own.
    unsafe {
        if !EXAMINES {
            let is_on_device = || data_bytes > 0 && (*convertor).is_on_device();
            let concerns_ferry = tag == TAG_ACK
                || !descriptor.is_null()
                || (device::has_met_a_buffer() && (BTL == SELF || !backlog::is_empty() || is_on_device()));
            let entry = if concerns_ferry { send_inline::<BTL, true> } else { stock::<BTL>().send_inline };
            return entry(module, endpoint, convertor, header, header_bytes, data_bytes, order, flags, tag, descriptor);
        }
        // Refused here, ob1 makes a request and comes to `prepare_source`. A buffered send, which asks for a descriptor,
        // has no such second way.
        if data_bytes > 0 && (*convertor).is_on_device() && tag == TAG_MATCH && descriptor.is_null() {
            return ERR_OUT_OF_RESOURCE;
        }
        if tag == TAG_ACK && guard_or_abort(|| messages::accept(module, &header.cast::<AckHeader>().read_unaligned())) {
            return SUCCESS;
        }
        let status = if backlog::holds_up(endpoint) {
            descriptor.as_mut().into_iter().for_each(|descriptor| *descriptor = ptr::null_mut());
            ERR_OUT_OF_RESOURCE
        } else if tag == TAG_MATCH
            && must_copy_behind_header::<BTL>(convertor, data_bytes)
            && let Some(whole) =
                with_host_data(module, endpoint, convertor, order, header_bytes, data_bytes, flags | FLAG_BTL_OWNS)
        {
            (*(*whole).segments).address.copy_from(header, header_bytes);
            (stock::<BTL>().send)(module, endpoint, whole, tag).min(SUCCESS)
        } else {
            let stock = stock::<BTL>().send_inline;
            stock(module, endpoint, convertor, header, header_bytes, data_bytes, order, flags, tag, descriptor)
        };
        // Without a descriptor ob1 would keep the send on its own list, where the backlog overtakes it.
        if let Some(refused) = descriptor.as_mut().filter(|given| status == ERR_OUT_OF_RESOURCE && given.is_null()) {
            *refused = ((*module).allocate)(module, endpoint, order, header_bytes + data_bytes, flags);
        }
        status
    }
}

/// Keeps device data out of the first descriptor of a small send, which `send` then recognises by its length.
unsafe extern "C" fn prepare_source<const BTL: usize>(
    module: *mut Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    order: u8,
    header_bytes: usize,
    data_bytes: &mut usize,
    flags: u32,
) -> *mut Descriptor {
    let is_first = flags & FLAG_ALWAYS_CALL_BACK == 0 && matches!(header_bytes, MATCH_HEADER_BYTES | RENDEZVOUS_BYTES);
    // SAFETY: the arguments are ob1's, and a descriptor has a segment.
    unsafe {
        if header_bytes == MATCH_HEADER_BYTES
            && must_copy_behind_header::<BTL>(convertor, *data_bytes)
            && let Some(whole) = with_host_data(module, endpoint, convertor, order, header_bytes, *data_bytes, flags)
        {
            return whole;
        }
        if !((*convertor).is_on_device() && is_first) {
            let stock = stock::<BTL>().prepare_source;
            return stock(module, endpoint, convertor, order, header_bytes, data_bytes, flags);
        }
        if BTL != SELF && !backlog::has_room(module, endpoint) {
            return ptr::null_mut();
        }
        if header_bytes == RENDEZVOUS_BYTES {
            *data_bytes = 0;
        }
        // There is room for the data, in case it goes the stock way after all.
        let descriptor = ((*module).allocate)(module, endpoint, order, RENDEZVOUS_BYTES + *data_bytes, flags);
        descriptor.as_ref().inspect(|descriptor| (*descriptor.segments).length = header_bytes);
        descriptor
    }
}

unsafe extern "C" fn send<const BTL: usize>(
    module: *mut Module,
    endpoint: Endpoint,
    descriptor: *mut Descriptor,
    tag: u8,
) -> c_int {
    // SAFETY: the descriptor is the caller's. Under these tags it is ob1's, and its callback data is a send request.
    unsafe {
        let Segment { address: header, length } = *(*descriptor).segments;
        let link = Link { stock: stock::<BTL>(), module, endpoint };
        match (tag, length) {
            (TAG_ACK, _)
                if guard_or_abort(|| messages::accept(module, &header.cast::<AckHeader>().read_unaligned())) =>
            {
                return ((*module).free)(module, descriptor);
            }
            (TAG_MATCH, MATCH_HEADER_BYTES) | (TAG_RENDEZVOUS, RENDEZVOUS_BYTES)
                if (*descriptor).segment_count == 1 =>
            {
                let request = (*descriptor).callback_data.cast::<Request>();
                if (*request).convertor.is_on_device() && (*request).bytes() > 0 {
                    return guard_or_abort(|| send_from_device(link, descriptor, tag));
                }
            }
            _ => {}
        }
        link.send_descriptor(descriptor, tag)
    }
}

/// # Safety
/// The descriptor is the first of one of ob1's device sends, and holds only its header.
unsafe fn send_from_device(link @ Link { module, endpoint, .. }: Link, descriptor: *mut Descriptor, tag: u8) -> c_int {
    // SAFETY: the caller's promise.
    let (first, segment) = unsafe { (&mut *descriptor, &mut *(*descriptor).segments) };
    let Some(callback) = first.callback else { return ERROR };
    let (request, is_eager) = (first.callback_data.cast::<Request>(), tag == TAG_MATCH);
    // SAFETY: the request is live, and only this thread knows of it so far.
    let bytes = unsafe { (*request).bytes() };
    // SAFETY: as above.
    let Some(RequestToSend { id, enclosed }) = (unsafe {
        messages::start_send(HeldSend { module, endpoint, request, callback, context: first.context, is_eager })
    }) else {
        // SAFETY: `prepare_source` left room for the data of an eager send. A rendezvous is valid without any.
        return unsafe {
            if is_eager
                && messages::pack_next(request as usize, segment.address.add(segment.length), bytes) != Some(bytes)
            {
                return ERROR;
            }
            segment.length += if is_eager { bytes } else { 0 };
            link.send_descriptor(descriptor, tag)
        };
    };
    // SAFETY: the descriptor has room for this header, which starts as a match header does. It has served its purpose
    // then, and ferry calls back in the BTL's place.
    unsafe {
        *segment.address = TAG_RENDEZVOUS;
        let RendezvousHeader { envelope, .. } = segment.address.cast::<RendezvousHeader>().read_unaligned();
        ((*module).free)(module, descriptor);
        let header = RendezvousHeader { envelope, message_bytes: bytes as u64, send_request: id.0 };
        // A send that completed while this waits in the backlog would need its rank to call MPI again.
        link.send(Outgoing::RequestToSend(header, enclosed), |id| messages::SENDS.hold(id, true));
    }
    SUCCESS
}

/// A long message from host memory. The stock `get` would aim the CPU at a device address.
unsafe extern "C" fn get<const BTL: usize>(
    module: *mut Module,
    endpoint: Endpoint,
    local: usize,
    remote: u64,
    local_handle: usize,
    remote_handle: usize,
    bytes: usize,
    flags: c_int,
    order: c_int,
    callback: GetCallback,
    context: usize,
    callback_data: *mut c_void,
) -> c_int {
    extern "C" fn ignore(_: *mut Module, _: Endpoint, _: usize, _: usize, _: usize, _: *mut c_void, _: c_int) {}
    let Some(get) = stock::<BTL>().get else { return ERROR };
    // SAFETY: these are the caller's arguments, or a part of its range and a chunk that long. Both BTLs finish a get
    // before they return.
    unsafe {
        let read = |to, from, bytes, callback, context, data| {
            get(module, endpoint, to, from, local_handle, remote_handle, bytes, flags, order, callback, context, data)
        };
        let Some(request) =
            RdmaFragment::identify(callback_data).filter(|request| (**request).convertor.is_on_device())
        else {
            return read(local, remote, bytes, callback, context, callback_data);
        };
        let fetch = |offset: usize, chunk: &mut [u8]| {
            let (to, from) = (chunk.as_mut_ptr() as usize, remote + offset as u64);
            read(to, from, chunk.len(), ignore, 0, ptr::null_mut()) == SUCCESS
        };
        // After an error ob1 has the sender send the data instead.
        if !guard_or_abort(|| messages::receive_from_host(request, local, bytes, fetch)) {
            return ERROR;
        }
        callback(module, endpoint, local, local_handle, context, callback_data, SUCCESS);
    }
    SUCCESS
}
