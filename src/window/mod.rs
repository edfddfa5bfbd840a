//! One-sided communication with device memory. docs/one-sided.md has the design.
//!
//! Every window belongs to a stock component, which keeps the epochs and the locks and serves targets in host memory.
//! ferry lies over it: it serves targets in device memory, and stages device buffers for the stock component.

mod copies;
mod directory;
mod memory;
mod order;
mod origin;
mod reduce;
mod server;
mod staging;

use crate::device::{self, Gpu};
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::osc::{self, *};
use crate::transport::EarlierWork;
use memory::{Memory, Parts, Place};
use origin::Origin;
use parking_lot::{Mutex, Once};
use server::Server;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// How many windows have a server.
static SERVERS: AtomicUsize = AtomicUsize::new(0);
/// The windows that have ever needed progress. Whoever holds the lock makes it, so that it never nests.
static WATCHED: Mutex<Vec<&'static Window>> = Mutex::new(Vec::new());

pub struct Window {
    pub stock: Stock,
    memory: Memory,
    origin: Mutex<Origin>,
    /// Once this rank has device memory in the window.
    server: Mutex<Option<Server>>,
    /// Until then, synchronisation is the stock component's alone.
    is_watched: AtomicBool,
    anchored: Once,
    /// Those that this rank's part of the window is on.
    gpus: Mutex<Vec<&'static Gpu>>,
    /// Has `progress` called from then on.
    start_progress: fn(),
}

fn is_on_device(data: &Data) -> bool {
    data.first_byte().and_then(device::locate).is_some()
}

fn follow(earlier: EarlierWork) -> Outcome {
    loop {
        match earlier.outcome() {
            Some(succeeded) => return succeeded.then_some(()).ok_or(MPI_ERR_OTHER),
            None => osc::progress(),
        }
    }
}

/// Whether other ranks may send this one orders.
#[inline]
pub fn has_servers() -> bool {
    SERVERS.load(Relaxed) > 0
}

/// Moves every window's work on, and returns whether any did.
pub fn progress() -> bool {
    WATCHED.try_lock().is_some_and(|watched| {
        watched.iter().fold(false, |has_moved, window| {
            let has_served =
                window.server.try_lock().is_some_and(|mut server| server.as_mut().is_some_and(Server::poll));
            has_moved | has_served | window.origin.try_lock().is_some_and(|mut origin| origin.poll())
        })
    })
}

impl Window {
    /// Collective. The window is given to `creation.win`, whose entries the caller replaces.
    pub fn create(creation: &Creation, start_progress: fn()) -> Outcome {
        let allocation = creation.given_base().and_then(device::locate);
        let (is_on_device, gpu) = (allocation.is_some(), allocation.and_then(|allocation| Gpu::of(&allocation).ok()));
        // A failed GPU shows at the first access, which unlike this call no other rank waits for.
        let _ = follow(EarlierWork::on(gpu));
        let parts = Parts::gather(creation, is_on_device)?;
        let stock = creation.select_stock(is_on_device, parts.has_device())?;
        // SAFETY: the window is not the application's yet.
        let undo = |_: &c_int| _ = unsafe { (stock.table.free)(stock.win) };
        let memory = Memory::new(creation, parts).inspect_err(undo)?;
        let (origin, server, is_watched, anchored) = Default::default();
        let gpus = Mutex::new(Vec::from_iter(gpu));
        // SAFETY: as above.
        let window = unsafe {
            stock.win.set_state(Box::new(Window {
                stock,
                memory,
                origin,
                server,
                is_watched,
                anchored,
                gpus,
                start_progress,
            }));
            Window::of(stock.win)
        };
        if is_on_device {
            window.start_serving();
        }
        Ok(())
    }

    /// # Safety
    /// `create` made the window, and it is not freed while the reference is used.
    #[inline]
    pub unsafe fn of(win: Win) -> &'static Window {
        // SAFETY: the caller's promise.
        unsafe { win.state() }
    }

    /// Collective. Returns the stock window, which the caller frees.
    ///
    /// # Safety
    /// `create` made the window, and nothing uses it any more.
    pub unsafe fn close(win: Win) -> (Stock, Outcome) {
        // SAFETY: the caller's promise.
        let window = unsafe { Window::of(win) };
        let unwatch = || WATCHED.lock().retain(|watched| !std::ptr::eq(*watched, window));
        if osc::has_ended() {
            unwatch();
            // SAFETY: the list held the last other reference. The state stays, since a receive may be posted into it.
            return (Box::leak(unsafe { win.take_state::<Window>() }).stock, Ok(()));
        }
        // Past the barrier, every order has been answered.
        let outcome = window.synchronize(None, |_| Ok(())).and(window.memory.comm().map_or(Ok(()), Comm::barrier));
        while window.server.lock().as_ref().is_some_and(Server::is_busy) {
            osc::progress();
        }
        unwatch();
        // SAFETY: the list held the last other reference.
        let Window { stock, memory, server, .. } = *unsafe { win.take_state() };
        if server.into_inner().is_some() {
            SERVERS.fetch_sub(1, Relaxed);
        }
        (stock, outcome.and(memory.free()))
    }

    #[inline]
    fn watch(&'static self) {
        if !self.is_watched.load(Relaxed) && !self.is_watched.swap(true, Relaxed) {
            WATCHED.lock().push(self);
            (self.start_progress)();
        }
    }

    fn start_serving(&'static self) {
        if let Some(comm) = self.memory.comm() {
            self.server.lock().get_or_insert_with(|| {
                SERVERS.fetch_add(1, Relaxed);
                Server::new(comm)
            });
            self.watch();
        }
    }

    /// `None` leaves the region to the stock component.
    pub fn attach(&'static self, base: usize, bytes: usize) -> Option<Outcome> {
        let (directory, allocation) = self.memory.directory().zip(device::locate(base))?;
        if let Ok(gpu) = Gpu::of(&allocation) {
            let mut gpus = self.gpus.lock();
            gpus.retain(|known| !std::ptr::eq(*known, gpu) && !known.was_reset());
            gpus.push(gpu);
        }
        self.anchored.call_once(|| self.stock.attach_anchor());
        self.start_serving();
        Some(self.follow_default_stream().and_then(|()| directory.attach(base, bytes)))
    }

    /// For the calls that open this rank's memory to others.
    #[inline]
    pub fn follow_default_stream(&self) -> Outcome {
        if !self.is_watched.load(Relaxed) {
            return Ok(());
        }
        let earlier = EarlierWork::on(self.gpus.lock().iter().copied());
        follow(earlier)
    }

    pub fn is_own_rank(&self, rank: c_int) -> bool {
        self.memory.comm().is_some_and(|comm| comm.rank() == rank)
    }

    /// Returns whether the region was in device memory.
    pub fn detach(&self, base: usize) -> bool {
        self.memory.directory().is_some_and(|directory| directory.detach(base))
    }

    #[inline]
    pub fn access(&'static self, access: &Access) -> Outcome {
        if access.target.bytes() == 0 {
            return self.stock.issue_empty(access);
        }
        if !self.memory.has_met_device() && !access.buffers().into_iter().any(is_on_device) {
            // A dynamic window looks for device memory only once the stock component has not found an address.
            let outcome = self.stock.issue(access);
            if outcome.is_ok() || !self.memory.directory().is_some_and(|directory| directory.lists(access)) {
                return outcome;
            }
        }
        self.route(access)
    }

    fn route(&'static self, access: &Access) -> Outcome {
        let Place::Device { comm, data, shared } = self.memory.find(access)? else {
            if !access.buffers().into_iter().any(is_on_device) {
                return self.stock.issue(access);
            }
            self.watch();
            return origin::stage(&self.origin, &self.stock, access);
        };
        self.stock.check_epoch(access)?;
        check_buffers(access)?;
        self.watch();
        let access = Access { target: data, ..*access };
        if let Some(shared) = shared
            && origin::copy(&self.origin, &access, &shared)
        {
            return Ok(());
        }
        origin::send_order(&self.origin, comm, &access)
    }

    /// Completes the operations on one rank, or on all, around the stock call that does the same for its own.
    #[inline]
    pub fn synchronize(&self, rank: Option<c_int>, stock_call: impl FnOnce(&Table) -> Outcome) -> Outcome {
        if !self.is_watched.load(Relaxed) {
            self.serve();
            return stock_call(&self.stock.table);
        }
        let horizon = origin::wait_for(&self.origin, rank);
        stock_call(&self.stock.table)?;
        self.origin.lock().finish(rank, horizon)
    }

    /// For calls with which a rank may poll a window. What it waits for may depend on an order in another one.
    #[inline]
    pub fn serve(&self) {
        if self.is_watched.load(Relaxed) || has_servers() {
            osc::progress();
        }
    }
}

/// What MPI's own checks let through, but would fail in the middle of a transfer.
#[inline]
fn check_buffers(access: &Access) -> Outcome {
    let is_fetch = !matches!(access.kind, Kind::Put | Kind::Accumulate(_));
    if access.origin.bytes() > access.target.bytes() || (is_fetch && access.target.bytes() > access.result.bytes()) {
        Err(ERR_TRUNCATE)
    } else if access.buffers().iter().any(|data| data.first_byte() == Some(0)) {
        Err(ERR_BUFFER)
    } else if access.operator().is_some_and(|operator| !(1..=Operator::NO_OP).contains(&operator.number())) {
        Err(ERR_OP)
    } else {
        Ok(())
    }
}
