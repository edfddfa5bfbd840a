//! Completes each proxy when the PML's request behind it has completed.

use super::bounce;
use super::proxy::Proxy;
use crate::engine::Block;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::Outcome;
use crate::ompi::coll::request::{COMPLETED, Request, Status};
use crate::ompi::progress;
use crate::worklist::Worklist;
use std::sync::atomic::Ordering::Acquire;

struct Forwarded {
    proxy: Proxy,
    inner: *mut Request,
    /// What the inner request has in place of the proxy's buffer.
    bounce: Option<Block>,
    has_cancelled: bool,
    sequel: Option<Sequel>,
}

/// Hears of the inner request's end, and may give another in its place.
pub type Sequel = unsafe fn(Proxy, &Status) -> Option<Outcome<*mut Request>>;

// SAFETY: any thread may free a request.
unsafe impl Send for Forwarded {}

/// Polled, since setting a request's callback races with its completion in another thread.
static FORWARDED: Worklist<Forwarded> = Worklist::new();

/// # Safety
/// The proxy is under way, and the inner request is the caller's.
pub unsafe fn forward(proxy: Proxy, inner: Outcome<*mut Request>, bounce: Option<Block>, sequel: Option<Sequel>) {
    match inner {
        Ok(inner) => {
            let mut item = Some(Forwarded { proxy, inner, bounce, has_cancelled: false, sequel });
            step(&mut item);
            item.inspect(|_| progress::start()).into_iter().for_each(|item| FORWARDED.push(item));
        }
        // SAFETY: the caller's promise.
        Err(error) => unsafe { proxy.complete(Status { error, ..Status::default() }) },
    }
}

fn step(item: &mut Option<Forwarded>) -> bool {
    // SAFETY: the item owns the inner request, and holds the proxy, which holds the buffer's datatype.
    unsafe {
        if let Some(item) = item.as_mut().filter(|item| !item.has_cancelled && item.proxy.is_cancelled()) {
            item.has_cancelled = true;
            ((*item.inner).cancel)(item.inner, 1);
        }
        let is_complete = |item: &mut Forwarded| (*item.inner).complete.load(Acquire) == COMPLETED;
        let Some(Forwarded { proxy, mut inner, bounce, sequel, .. }) = item.take_if(is_complete) else { return false };
        let (call, mut status) = (proxy.call(), (*inner).status);
        ((*inner).free)(&mut inner);
        if let Some(bounce) = bounce.filter(|_| !call.is_send() && status.error == SUCCESS && status.is_cancelled == 0)
        {
            let unpacked = bounce::exchange(false, &call.data, bounce.address(), status.bytes.min(call.data.bytes()));
            status.error = unpacked.err().unwrap_or(SUCCESS);
        }
        match sequel.and_then(|sequel| sequel(proxy, &status)) {
            Some(next) => forward(proxy, next, None, None),
            None => proxy.complete(status),
        }
    }
    true
}

#[inline]
pub fn progress() -> bool {
    FORWARDED.poll(step)
}

/// The PML may still use the bounce buffers, and the communicators have gone.
pub fn shut_down() {
    FORWARDED.take_all().leak();
}
