//! Sends and receives on their way into the site's PML. It gets a device buffer as it is, packed, or staged.

use super::call::{self, Action, Call};
use super::pmls::{self, Pmls};
use super::proxy::{self, Proxy};
use super::{bounce, forward, mtl, polling};
use crate::datatype::Elements;
use crate::device::{self, Result};
use crate::engine::{Block, Place};
use crate::mca::stand_in;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::coll::Outcome;
use crate::ompi::coll::request::Request;
use crate::ompi::pieces::SEND_BUFFERED;
use crate::ompi::pml::ANY_SOURCE;
use crate::{settings, stats};
use std::ffi::c_int;

/// As far as that shows without a look at the allocation.
#[inline(always)]
fn goes_as_it_is(pmls: &Pmls, call: &Call) -> bool {
    let Elements { address, datatype, .. } = call.data;
    // A buffered send is copied at once, in a way that knows device memory.
    if call.data.bytes() == 0 || call.action == Action::Send(SEND_BUFFERED) {
        return true;
    }
    let takes_any = || {
        device::has_met_a_buffer()
            && !settings::AWAIT_DEFAULT_STREAM.or_auto(false)
            && device::runtime().is_some_and(|runtime| pmls.takes(runtime.backend()))
    };
    match datatype.is_plain() {
        _ if stand_in::is_stand_in(address) => false,
        true => device::is_plainly_host(address) || takes_any() || device::classify(address).is_none(),
        // mtl/ofi never unpacks a probed message.
        false => pmls.mtl.is_none(),
    }
}

/// # Safety
/// The call is valid, and the site's PML can take its data.
#[inline(always)]
unsafe fn start_as_it_is(pmls: &Pmls, call: &Call) -> Outcome<*mut Request> {
    // SAFETY: the caller's promise.
    unsafe { pmls.mtl.map_or_else(|| call.start(&pmls.site), |mtl| mtl::start(mtl, call)) }
}

/// # Safety
/// The call is valid, and the site's PML serves its peer.
#[inline]
pub unsafe fn start(call: &Call) -> Outcome<*mut Request> {
    let pmls = pmls::get();
    stats::SITE_PML_MESSAGES.add(1);
    // Which PML a wildcard concerns shows only when it is matched.
    (call.peer != ANY_SOURCE).then(|| polling::note_call(true));
    // SAFETY: the caller's promise.
    unsafe { if goes_as_it_is(pmls, call) { start_as_it_is(pmls, call) } else { start_in_other_memory(pmls, call) } }
}

/// The blocking form.
///
/// # Safety
/// As for `start`, and the status is null or can be written.
#[inline]
pub unsafe fn run(call: &Call, status: *mut usize) -> c_int {
    let pmls = pmls::get();
    stats::SITE_PML_MESSAGES.add(1);
    polling::note_call(true);
    // SAFETY: the caller's promise.
    unsafe {
        match pmls.mtl {
            _ if !goes_as_it_is(pmls, call) => call::wait(start_in_other_memory(pmls, call), status),
            // mtl/ofi's blocking send makes only its own progress, so peers on this node could wait for ever.
            Some(mtl) => call::wait(mtl::start(mtl, call), status),
            None => call.run(&pmls.site, status),
        }
    }
}

enum Memory {
    /// The data's own bytes.
    InPlace(usize),
    Bounce(Block),
}

/// # Safety
/// The data is valid, and not empty.
unsafe fn choose_memory(pmls: &Pmls, data: &Elements) -> Result<Memory> {
    let bytes = data.bytes();
    if !data.is_contiguous() {
        return bounce::on_host(None, bytes).map(Memory::Bounce);
    }
    // SAFETY: the caller's promise.
    let buffer = unsafe { stand_in::buffer_without_wait(data.address, bytes) }?;
    let taken = buffer.engine().filter(|engine| pmls.takes(engine.runtime.backend()));
    match (*buffer.place(), taken) {
        (Place::Host(address), _) => Ok(Memory::InPlace(address)),
        (Place::Device(at), Some(engine)) => {
            let followed = settings::AWAIT_DEFAULT_STREAM.or_auto(false).then(|| engine.await_default_stream());
            followed.transpose().map(|_| Memory::InPlace(at.address))
        }
        _ => {
            let scratch = taken.and_then(|engine| engine.scratch(bytes));
            scratch.map_or_else(|| bounce::on_host(buffer.engine(), bytes), Ok).map(Memory::Bounce)
        }
    }
}

/// A send is packed before it returns, since later ones to the peer must follow it.
///
/// # Safety
/// As for `start`.
#[inline(never)]
unsafe fn start_in_other_memory(pmls: &Pmls, call: &Call) -> Outcome<*mut Request> {
    let bytes = call.data.bytes();
    stand_in::await_stream(call.data.address).map_err(|_| MPI_ERR_OTHER)?;
    // SAFETY: the caller's promise. The bounce buffer lives as long as the inner request.
    unsafe {
        let start_at = |address| start_as_it_is(pmls, &Call { data: Elements::of_bytes(address, bytes), ..*call });
        let block = match bounce::reported(choose_memory(pmls, &call.data))? {
            Memory::InPlace(address) => return start_at(address),
            Memory::Bounce(block) => block,
        };
        if call.is_send() {
            bounce::exchange(true, &call.data, block.address(), bytes)?;
        }
        let proxy = Proxy::new(call, proxy::cancel_soon, None)?;
        let inner = start_at(block.address()).inspect_err(|_| proxy.discard())?;
        forward::forward(proxy, Ok(inner), Some(block), None);
        Ok(proxy.0)
    }
}
