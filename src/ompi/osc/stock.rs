//! A window of a stock component, with ferry's entries and state laid over it.

use super::{Access, Comm, Count, Data, Kind, OscComponent, Outcome, RmaRequest, Table, checked, mpi};
use crate::ompi::abi::{Class, ERR_NOT_AVAILABLE, Object};
use crate::ompi::framework::Listed;
use crate::warn;
use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const FLAVOR_CREATE: c_int = 1;
pub const FLAVOR_DYNAMIC: c_int = 3;
/// The module is the last field but one of a window, whatever comes before.
pub const MODULE_FROM_END: usize = 16;

/// An `MPI_Win`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Win(pub(super) usize);

/// A window has no field to spare, so it gets a copy of its class that is followed by ferry's state.
#[repr(C)]
struct OwnClass {
    class: Class,
    shared_class: *const Class,
    state: *mut (),
}

impl Win {
    fn object(self) -> *mut Object {
        self.0 as *mut Object
    }

    /// # Safety
    /// A component has been selected for the window.
    pub unsafe fn table(self) -> *mut Table {
        // SAFETY: the caller's promise.
        unsafe { *((self.0 + (*(*self.object()).class).size - MODULE_FROM_END) as *const *mut Table) }
    }

    /// # Safety
    /// No other thread uses the window.
    pub unsafe fn set_state<State>(self, state: Box<State>) {
        // SAFETY: the copy shares the lists of constructors and destructors, which outlive every window.
        unsafe {
            let (shared_class, state) = ((*self.object()).class, Box::into_raw(state).cast());
            let own = Box::new(OwnClass { class: shared_class.read(), shared_class, state });
            (*self.object()).class = Box::into_raw(own).cast();
        }
    }

    /// # Safety
    /// The window has a state of this type, and keeps it while the reference is used.
    #[inline]
    pub unsafe fn state<State>(self) -> &'static State {
        // SAFETY: the caller's promise.
        unsafe { &*(*(*self.object()).class.cast::<OwnClass>()).state.cast() }
    }

    /// # Safety
    /// The window has a state of this type, to which no reference is left.
    pub unsafe fn take_state<State>(self) -> Box<State> {
        // SAFETY: the caller's promise.
        unsafe {
            let own = Box::from_raw((*self.object()).class.cast::<OwnClass>().cast_mut());
            (*self.object()).class = own.shared_class;
            Box::from_raw(own.state.cast())
        }
    }
}

/// The arguments with which a window is made.
pub struct Creation {
    pub win: Win,
    /// Holds the base of a created window, and receives that of an allocated one.
    pub base: *mut usize,
    pub bytes: usize,
    pub unit: Count,
    pub comm: Comm,
    pub info: usize,
    pub flavor: c_int,
    pub model: *mut c_int,
}

impl Creation {
    pub fn is_dynamic(&self) -> bool {
        self.flavor == FLAVOR_DYNAMIC
    }

    /// The memory that the application brings, if it does.
    pub fn given_base(&self) -> Option<usize> {
        // SAFETY: this flavour has a base.
        (self.flavor == FLAVOR_CREATE).then(|| unsafe { *self.base })
    }

    /// Makes the window with the component that Open MPI would pick without ferry. With `hides_memory` that sees an
    /// empty window on this rank. `has_device` says whether any rank hides its memory.
    pub fn select_stock(&self, hides_memory: bool, has_device: bool) -> Outcome<Stock> {
        let mut nowhere = 0;
        let (base, bytes) = if hides_memory { (&raw mut nowhere, 0) } else { (self.base, self.bytes) };
        let Creation { win, unit, comm, info, flavor, model, .. } = *self;
        if has_device {
            // osc/rdma would take every rank's window to be as empty as this one's.
            // SAFETY: the info is the window's own copy.
            checked(unsafe { (mpi().set_info)(info, c"same_size".as_ptr(), c"false".as_ptr()) })?;
        }
        // Where osc/ucx cannot run at all, it prints an error each time that it is asked.
        static IS_UCX_UNAVAILABLE: AtomicBool = AtomicBool::new(false);
        let is_ucx = |stock| name(stock) == c"ucx";
        let with_priority = |stock: &'static OscComponent| {
            // SAFETY: these are the arguments that Open MPI would pass.
            let priority = unsafe { (stock.query)(win, base, bytes, unit, comm.0, info, flavor) };
            IS_UCX_UNAVAILABLE.fetch_or(priority == ERR_NOT_AVAILABLE && is_ucx(stock), Relaxed);
            (priority >= 0).then_some((priority, stock))
        };
        let candidates = stock_components()
            .filter(|stock| !(is_ucx(stock) && IS_UCX_UNAVAILABLE.load(Relaxed)))
            .filter_map(with_priority);
        // A rank that waits in osc/ucx for a lock or a post serves no active messages, so it comes last.
        let Some((_, best)) = candidates.min_by_key(|(priority, stock)| (has_device && is_ucx(stock), -priority))
        else {
            warn!(
                "no stock osc component takes this window, and ferry needs one. Use --mca osc ferry,sm,rdma or no list."
            );
            return Err(ERR_NOT_AVAILABLE);
        };
        // SAFETY: as above.
        checked(unsafe { (best.select)(win, base, bytes, unit, comm.0, info, flavor, model) })?;
        let takes_empty_put = !self.is_dynamic() || !is_ucx(best);
        // SAFETY: it has just been selected.
        Ok(Stock { win, table: unsafe { *win.table() }, takes_empty_put })
    }
}

fn name(component: &OscComponent) -> &CStr {
    CStr::from_bytes_until_nul(&component.base.name).unwrap_or_default()
}

/// Without osc/monitoring, which would select ferry in turn.
fn stock_components() -> impl Iterator<Item = &'static OscComponent> {
    // SAFETY: the list does not change while windows can be made.
    let items = unsafe { (*mpi().osc_framework).components.items::<Listed>() };
    // SAFETY: it holds that framework's components.
    let components = items.map(|listed| unsafe { &*listed.component.cast::<OscComponent>() });
    components.filter(|component| ![c"ferry", c"monitoring"].contains(&name(component)))
}

/// The entries that the stock component gave a window.
#[derive(Clone, Copy)]
pub struct Stock {
    pub win: Win,
    pub table: Table,
    /// osc/ucx looks for an attached region even when there is no data.
    takes_empty_put: bool,
}

impl Stock {
    #[inline]
    pub fn issue(&self, access: &Access) -> Outcome {
        let Access { kind, origin, compare, result, rank, target, request } = *access;
        let (table, win, at) = (&self.table, self.win, target.address() as isize);
        let parts = |data: Data| (data.address(), Count(data.count()), data.datatype());
        let (from, from_count, from_type) = parts(origin);
        let (to, to_count, to_type) = parts(result);
        let (_, count, datatype) = parts(target);
        // SAFETY: whoever made each `Data` vouches for it.
        checked(unsafe {
            match (kind, request.is_null()) {
                (Kind::Put, true) => (table.put)(from, from_count, from_type, rank, at, count, datatype, win),
                (Kind::Put, _) => (table.rput)(from, from_count, from_type, rank, at, count, datatype, win, request),
                (Kind::Get, true) => (table.get)(to, to_count, to_type, rank, at, count, datatype, win),
                (Kind::Get, _) => (table.rget)(to, to_count, to_type, rank, at, count, datatype, win, request),
                (Kind::Accumulate(op), true) => {
                    (table.accumulate)(from, from_count, from_type, rank, at, count, datatype, op, win)
                }
                (Kind::Accumulate(op), _) => {
                    (table.raccumulate)(from, from_count, from_type, rank, at, count, datatype, op, win, request)
                }
                (Kind::GetAccumulate(op), true) => (table.get_accumulate)(
                    from, from_count, from_type, to, to_count, to_type, rank, at, count, datatype, op, win,
                ),
                (Kind::GetAccumulate(op), _) => (table.rget_accumulate)(
                    from, from_count, from_type, to, to_count, to_type, rank, at, count, datatype, op, win, request,
                ),
                (Kind::FetchAndOp(op), _) => (table.fetch_and_op)(from, to, datatype, rank, at, op, win),
                (Kind::CompareAndSwap, _) => {
                    (table.compare_and_swap)(from, compare.address(), to, datatype, rank, at, win)
                }
            }
        })
    }

    /// An access without data. Its place may be in device memory, which the component must not look for.
    pub fn issue_empty(&self, access: &Access) -> Outcome {
        if !self.takes_empty_put {
            return RmaRequest::start(access)?.complete(Ok(()));
        }
        let [origin, result, target] = [access.origin, access.result, access.target].map(Data::emptied);
        self.issue(&Access { origin, result, target, ..*access })
    }

    /// A Put of nothing: it fails outside an epoch, and takes a lock that the component had put off.
    #[inline]
    pub fn check_epoch(&self, access: &Access) -> Outcome {
        if !self.takes_empty_put {
            return Ok(());
        }
        // SAFETY: there is no data.
        self.issue(&Access::new(Kind::Put, access.rank, unsafe { access.target.emptied().at(0) }))
    }

    /// Attaches a page that nobody uses. When osc/rdma finds no region at all on another node it fails with the window's
    /// mutex held, which stops the origin's other threads for good.
    pub fn attach_unused_page(&self) {
        #[repr(align(4096))]
        struct Page(AtomicBool);
        static UNUSED: Page = Page(AtomicBool::new(false));
        if let Some(attach) = self.table.attach.filter(|_| self.takes_empty_put) {
            // SAFETY: the page outlives the window. If the window is full, it has regions anyway.
            unsafe { attach(self.win, UNUSED.0.as_ptr() as usize, 1) };
        }
    }

    /// Opens an epoch on all ranks, in a window in which none takes a lock.
    pub fn open_all(&self) -> Outcome {
        const MODE_NOCHECK: c_int = 1;
        // SAFETY: the window is live.
        checked(unsafe { (self.table.lock_all)(MODE_NOCHECK, self.win) })
    }

    /// Reads from a window whose unit is a byte, and waits for the data.
    pub fn read<Plain: bytemuck::Pod>(&self, rank: c_int, offset: usize, into: &mut [Plain]) -> Outcome {
        // SAFETY: the flush ends the use of `into`.
        unsafe {
            let result = Data::of_slice(into);
            self.issue(&Access { result, ..Access::new(Kind::Get, rank, result.at(offset)) })?;
            checked((self.table.flush_local)(rank, self.win))
        }
    }

    /// Ends the epoch of `open_all` and frees the window.
    ///
    /// # Safety
    /// It is not used again.
    pub unsafe fn close(mut self) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { checked((self.table.unlock_all)(self.win)).and(checked((mpi().win_free)(&mut self.win.0))) }
    }
}
