//! The osc component. It takes every window, lets a stock component make it, and replaces some of its entries.
//!
//! Ranks so agree whatever memory they bring. The stock component sees an empty window where the memory is on a device, and keeps
//! epochs, locks, info keys and host targets. ferry completes its own operations before it passes on a fence, complete, unlock or flush.

use super::guard_or_abort;
use crate::ompi::Release;
use crate::ompi::abi::{Component, ERR_NOT_AVAILABLE, SUCCESS};
use crate::ompi::osc::*;
use crate::window::Window;
use crate::{ompi, window};
use std::ffi::c_int;

/// Above every component that moves data. It is the same on all ranks, whatever memory they bring.
const PRIORITY: c_int = c_int::MAX - 1;

/// Mutable only so that it lies in writable memory, as Open MPI expects of a component.
#[unsafe(export_name = "mca_osc_ferry_component")]
pub static mut COMPONENT: OscComponent = OscComponent {
    base: Component::new("ompi", "osc", framework_version(Release::V5), register),
    data: [0; _],
    init,
    query,
    select,
    finalize,
};

extern "C" fn register() -> c_int {
    if super::guard(None, ompi::get).is_none() {
        return ERR_NOT_AVAILABLE;
    }
    // SAFETY: Open MPI registers components on one thread, and reads the version afterwards.
    unsafe { COMPONENT.base.framework_version = framework_version(Release::current()) };
    SUCCESS
}

/// Active messages rely on device messages, so ferry's windows need its accelerator.
extern "C" fn init(_: bool, _: bool) -> c_int {
    if super::component::is_selected() { SUCCESS } else { ERR_NOT_AVAILABLE }
}

extern "C" fn query(_: Win, _: *mut usize, _: usize, _: Count, _: usize, _: usize, _: c_int) -> c_int {
    PRIORITY
}

extern "C" fn finalize() -> c_int {
    SUCCESS
}

/// Other ranks may wait for any of these calls.
#[inline]
fn run(body: impl FnOnce() -> Outcome) -> c_int {
    guard_or_abort(body).err().unwrap_or(SUCCESS)
}

unsafe extern "C" fn select(
    win: Win,
    base: *mut usize,
    bytes: usize,
    unit: Count,
    comm: usize,
    info: usize,
    flavor: c_int,
    model: *mut c_int,
) -> c_int {
    // SAFETY: the arguments are Open MPI's, and the window has a module once it is created.
    run(|| unsafe {
        Window::create(&Creation { win, base, bytes, unit, comm: Comm::new(comm), info, flavor, model })?;
        decorate(&mut *win.table());
        Ok(())
    })
}

/// Defines each entry as a function whose body has the window's state at hand, and `decorate`, which installs them.
macro_rules! entries {
    ($window:ident; $(fn $name:ident($($argument:ident: $type:ty),*; $win:ident $(, $last:ident: $last_type:ty)?) $body:block)*) => {
        $(unsafe extern "C" fn $name($($argument: $type,)* $win: Win $(, $last: $last_type)?) -> c_int {
            // SAFETY: only ferry's windows have this entry, and MPI lends the buffers until the operation completes.
            run(|| unsafe {
                let $window = Window::of($win);
                $body
            })
        })*

        fn decorate(table: &mut Table) {
            let (attach, detach) = (table.attach.and(Some(attach as _)), table.detach.and(Some(detach as _)));
            *table = Table { attach, detach, free, $($name,)* ..*table };
        }
    };
}

/// # Safety
/// As for `Data::new`.
#[inline]
unsafe fn data(address: usize, count: Count, datatype: Type) -> Data {
    // SAFETY: the caller's promise.
    unsafe { Data::new(address, count.get(), datatype) }
}

entries! {
    window;
    fn put(from: usize, n: Count, own: Type, rank: c_int, at: isize, count: Count, theirs: Type; win) {
        window.access(&Access::transfer(Kind::Put, data(from, n, own), rank, data(at as usize, count, theirs)))
    }
    fn rput(from: usize, n: Count, own: Type, rank: c_int, at: isize, count: Count, theirs: Type; win, request: *mut usize) {
        let target = data(at as usize, count, theirs);
        window.access(&Access::transfer(Kind::Put, data(from, n, own), rank, target).with_request(request))
    }
    fn get(to: usize, n: Count, own: Type, rank: c_int, at: isize, count: Count, theirs: Type; win) {
        window.access(&Access::transfer(Kind::Get, data(to, n, own), rank, data(at as usize, count, theirs)))
    }
    fn rget(to: usize, n: Count, own: Type, rank: c_int, at: isize, count: Count, theirs: Type; win, request: *mut usize) {
        let target = data(at as usize, count, theirs);
        window.access(&Access::transfer(Kind::Get, data(to, n, own), rank, target).with_request(request))
    }
    fn accumulate(from: usize, n: Count, own: Type, rank: c_int, at: isize, count: Count, theirs: Type, op: Operator; win) {
        window.access(&Access::transfer(Kind::Accumulate(op), data(from, n, own), rank, data(at as usize, count, theirs)))
    }
    fn raccumulate(
        from: usize, n: Count, own: Type, rank: c_int, at: isize, count: Count, theirs: Type, op: Operator;
        win, request: *mut usize
    ) {
        let target = data(at as usize, count, theirs);
        window.access(&Access::transfer(Kind::Accumulate(op), data(from, n, own), rank, target).with_request(request))
    }
    fn get_accumulate(
        from: usize, from_count: Count, from_type: Type, to: usize, to_count: Count, to_type: Type,
        rank: c_int, at: isize, count: Count, theirs: Type, op: Operator; win
    ) {
        let (origin, result) = (data(from, from_count, from_type), data(to, to_count, to_type));
        window.access(&Access::fetch(Kind::GetAccumulate(op), origin, result, rank, data(at as usize, count, theirs)))
    }
    fn rget_accumulate(
        from: usize, from_count: Count, from_type: Type, to: usize, to_count: Count, to_type: Type,
        rank: c_int, at: isize, count: Count, theirs: Type, op: Operator; win, request: *mut usize
    ) {
        let (origin, result) = (data(from, from_count, from_type), data(to, to_count, to_type));
        let access = Access::fetch(Kind::GetAccumulate(op), origin, result, rank, data(at as usize, count, theirs));
        window.access(&access.with_request(request))
    }
    fn fetch_and_op(from: usize, to: usize, datatype: Type, rank: c_int, at: isize, op: Operator; win) {
        let [origin, result, target] = [from, to, at as usize].map(|address| Data::new(address, 1, datatype));
        window.access(&Access::fetch(Kind::FetchAndOp(op), origin, result, rank, target))
    }
    fn compare_and_swap(from: usize, compare: usize, to: usize, datatype: Type, rank: c_int, at: isize; win) {
        let [origin, compare, result, target] =
            [from, compare, to, at as usize].map(|address| Data::new(address, 1, datatype));
        let mut access = Access::fetch(Kind::CompareAndSwap, origin, result, rank, target);
        access.compare = compare;
        window.access(&access)
    }

    fn fence(assertions: c_int; win) {
        let followed = window.follow_default_stream();
        window.synchronize(None, |stock| checked((stock.fence)(assertions, win))).and(followed)
    }
    fn post(group: usize, assertions: c_int; win) {
        let followed = window.follow_default_stream();
        checked((window.stock.table.post)(group, assertions, win)).and(followed)
    }
    fn complete(; win) { window.synchronize(None, |stock| checked((stock.complete)(win))) }
    fn unlock(rank: c_int; win) {
        let followed = if window.is_own_rank(rank) { window.follow_default_stream() } else { Ok(()) };
        window.synchronize(Some(rank), |stock| checked((stock.unlock)(rank, win))).and(followed)
    }
    fn unlock_all(; win) {
        let followed = window.follow_default_stream();
        window.synchronize(None, |stock| checked((stock.unlock_all)(win))).and(followed)
    }
    fn flush(rank: c_int; win) { window.synchronize(Some(rank), |stock| checked((stock.flush)(rank, win))) }
    fn flush_all(; win) { window.synchronize(None, |stock| checked((stock.flush_all)(win))) }
    fn flush_local(rank: c_int; win) { window.synchronize(Some(rank), |stock| checked((stock.flush_local)(rank, win))) }
    fn flush_local_all(; win) { window.synchronize(None, |stock| checked((stock.flush_local_all)(win))) }
    fn sync(; win) {
        window.serve();
        window.follow_default_stream().and(checked((window.stock.table.sync)(win)))
    }
    fn wait(; win) {
        // osc/ucx's wait makes only its own progress, so it would serve no active message.
        let (stock, mut has_ended) = (&window.stock.table, 0);
        while has_ended == 0 && window::has_servers() {
            window.serve();
            checked((stock.test)(win, &mut has_ended))?;
        }
        if has_ended == 0 { checked((stock.wait)(win)) } else { Ok(()) }
    }
    fn test(; win, has_ended: *mut c_int) {
        window.serve();
        checked((window.stock.table.test)(win, has_ended))
    }
}

unsafe extern "C" fn attach(win: Win, base: usize, bytes: usize) -> c_int {
    // SAFETY: only ferry's windows have this entry, and the arguments are Open MPI's.
    run(|| unsafe {
        let window = Window::of(win);
        let stock = || checked(window.stock.table.attach.map_or(ERR_NOT_AVAILABLE, |attach| attach(win, base, bytes)));
        window.attach(base, bytes).unwrap_or_else(stock)
    })
}

unsafe extern "C" fn detach(win: Win, base: usize) -> c_int {
    // SAFETY: as in `attach`.
    run(|| unsafe {
        let window = Window::of(win);
        let stock = || checked(window.stock.table.detach.map_or(ERR_NOT_AVAILABLE, |detach| detach(win, base)));
        if window.detach(base) { Ok(()) } else { stock() }
    })
}

unsafe extern "C" fn free(win: Win) -> c_int {
    // SAFETY: only ferry's windows have this entry, and it is the last to be called.
    run(|| unsafe {
        let (stock, outcome) = Window::close(win);
        *win.table() = stock.table;
        // osc/rdma crashes on a fragment that btl/sm hands back after the free, and a poll takes only 31 of them.
        drain();
        checked((stock.table.free)(win)).and(outcome)
    })
}
