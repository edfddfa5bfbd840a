//! One-sided communication with device memory.
//!
//! Every window belongs to a stock component, which keeps the epochs and the locks and serves targets in host memory.
//! ferry adds to it: it serves targets in device memory, and stages device buffers for the stock component.
//!
//! An **active message** is a header and a few MPI messages on a private communicator, so its device data travels as any
//! device message does. The target serves it whenever it is inside MPI. It applies accumulates one at a time, and those of one
//! origin in the order of their issue. Contiguous ones of at least `window_kernel_bytes` run in the reduction kernel
//! (`window_reduced_bytes` counts them); the rest are read to the host, reduced there and written back.
//!
//! At creation the ranks exchange the bounds of their memory, and those of a node their IPC handles. For a dynamic window
//! each rank lists its device attachments in a second, small window of host memory. An origin keeps a copy of the list and
//! checks its version at each access, so a detached address is never used. With its first device attachment a rank also
//! attaches an unused page to osc/rdma, which keeps a mutex locked if it finds no region at all.
//!
//! Progress visits only the **active** windows, so an idle one costs nothing. A window becomes active when its rank starts an
//! operation, or when the completion callback of its persistent receive reports a header. It stays so until its work has ended.

mod copies;
mod directory;
mod memory;
mod message;
mod origin;
mod reduce;
mod server;
mod staging;

use crate::engine::Engine;
use crate::node::EarlierWork;
use crate::ompi::abi::MPI_ERR_OTHER;
use crate::ompi::osc::{self, *};
use crate::{device, ompi};
use memory::{Memory, Place};
use origin::Origin;
use parking_lot::{Mutex, Once};
use server::Server;
use staging::is_on_device;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

/// How many windows have a server.
static SERVERS: AtomicUsize = AtomicUsize::new(0);
/// How many windows are active: they have work for `progress`.
static ACTIVE: AtomicUsize = AtomicUsize::new(0);
/// The active windows that `progress` has not seen yet.
static ACTIVATED: Mutex<Vec<&'static Window>> = Mutex::new(Vec::new());

pub struct Window {
    pub stock: Stock,
    memory: Memory,
    origin: Mutex<Origin>,
    /// Once this rank has device memory in the window. While the window is active, only `progress` uses it.
    server: Mutex<Option<Server>>,
    server_started: Once,
    /// Whether this rank has used device memory with it. Until then, synchronisation is the stock component's alone.
    uses_device: AtomicBool,
    /// The calls of `activate` since it was last idle.
    activations: AtomicUsize,
    /// Of the GPUs that this rank's part of the window is on.
    engines: Mutex<Vec<&'static Engine>>,
}

/// Makes progress until work on a GPU has ended.
fn wait_for(outcome: impl Fn() -> Option<bool>) -> Outcome {
    while outcome().is_none() {
        osc::progress();
    }
    outcome().filter(|succeeded| *succeeded).map(drop).ok_or(MPI_ERR_OTHER)
}

fn follow(earlier: EarlierWork) -> Outcome {
    wait_for(|| earlier.outcome())
}

/// Whether other ranks may send this one active messages.
#[inline]
pub fn has_servers() -> bool {
    SERVERS.load(Relaxed) > 0
}

/// Moves the active windows' work on, and returns whether any did.
#[inline]
pub fn progress() -> bool {
    ACTIVE.load(Relaxed) > 0 && poll_active()
}

#[inline(never)]
fn poll_active() -> bool {
    // Nobody waits for this lock. A nested call or another thread's returns at once, so accumulates run one at a time.
    static POLLED: Mutex<Vec<&'static Window>> = Mutex::new(Vec::new());
    let Some(mut windows) = POLLED.try_lock() else { return false };
    windows.append(&mut ACTIVATED.lock());
    let mut has_moved = false;
    windows.retain(|window| {
        let activations = window.activations.load(Acquire);
        let is_server_idle = window.server.lock().as_mut().is_none_or(|server| {
            has_moved |= server.poll();
            server.is_idle()
        });
        let is_origin_idle = window.origin.try_lock().is_some_and(|mut origin| {
            has_moved |= Origin::poll(&mut origin);
            origin.is_idle()
        });
        // The exchange fails if work has come meanwhile. After a success, another thread may free the window.
        let is_idle = is_server_idle && is_origin_idle;
        let stays = !is_idle || window.activations.compare_exchange(activations, 0, Release, Relaxed).is_err();
        if !stays {
            ACTIVE.fetch_sub(1, Relaxed);
        }
        stays
    });
    has_moved
}

impl Window {
    /// Collective. The window is given to `creation.win`, whose entries the caller replaces.
    pub fn create(creation: &Creation) -> Outcome {
        let allocation = creation.given_base().and_then(device::locate);
        let (is_on_device, engine) =
            (allocation.is_some(), allocation.and_then(|allocation| Engine::of(&allocation).ok()));
        // A failed GPU shows at the first access, which unlike this call no other rank waits for.
        let _ = follow(EarlierWork::on(engine));
        let mut memory = Memory::gather(creation, is_on_device)?;
        let stock = creation.select_stock(is_on_device, memory.has_device_part())?;
        // SAFETY: the window is not the application's yet.
        let undo = |_: &c_int| _ = unsafe { (stock.table.free)(stock.win) };
        memory.connect(creation).inspect_err(undo)?;
        let (origin, server, server_started, uses_device, activations) = Default::default();
        let engines = Mutex::new(Vec::from_iter(engine));
        let window = Window { stock, memory, origin, server, server_started, uses_device, activations, engines };
        // SAFETY: as above.
        let window = unsafe {
            stock.win.set_state(Box::new(window));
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
        if osc::has_ended() {
            // MPI can no longer end the requests, so they and the window stay. `progress` will find it idle.
            std::mem::forget((window.server.lock().take(), std::mem::take(&mut *window.origin.lock())));
            // SAFETY: the state is leaked, so references to it stay valid.
            return (Box::leak(unsafe { win.take_state::<Window>() }).stock, Ok(()));
        }
        // Past the barrier, every active message has its reply.
        let outcome = window.synchronize(None, |_| Ok(())).and(window.memory.comm.map_or(Ok(()), Comm::barrier));
        window.wait_until_idle();
        let server = window.server.lock().take();
        SERVERS.fetch_sub(server.is_some().into(), Relaxed);
        // Cancelling the listener activates the window once more.
        drop(server);
        window.wait_until_idle();
        // SAFETY: nothing refers to an idle window without a server.
        let Window { stock, memory, .. } = *unsafe { win.take_state() };
        (stock, outcome.and(memory.free()))
    }

    /// Has `progress` visit the window until it is idle.
    fn activate(&'static self) {
        if self.activations.fetch_add(1, AcqRel) == 0 {
            ACTIVE.fetch_add(1, Relaxed);
            ACTIVATED.lock().push(self);
        }
    }

    fn wait_until_idle(&self) {
        while self.activations.load(Acquire) > 0 {
            osc::progress();
        }
    }

    #[inline]
    fn use_device(&self) {
        if !self.uses_device.load(Relaxed) && !self.uses_device.swap(true, Relaxed) {
            ompi::progress::start();
        }
    }

    fn start_serving(&'static self) {
        let Some(comm) = self.memory.comm else { return };
        self.server_started.call_once(|| {
            if self.memory.directory.is_some() {
                self.stock.attach_unused_page();
            }
            let listener = Listener::new(message::HEADER_TAG, comm, Box::new(|| self.activate()));
            *self.server.lock() = Some(Server::new(comm, listener.unwrap_or_else(|code| end_job(code))));
            SERVERS.fetch_add(1, Relaxed);
            self.use_device();
            // A header may have come before `progress` could see the server.
            self.activate();
        });
    }

    /// `None` leaves the region to the stock component.
    pub fn attach(&'static self, base: usize, bytes: usize) -> Option<Outcome> {
        let (directory, allocation) = self.memory.directory.as_ref().zip(device::locate(base))?;
        if let Ok(engine) = Engine::of(&allocation) {
            let mut engines = self.engines.lock();
            engines.retain(|known| !known.was_reset());
            if !engines.contains(&engine) {
                engines.push(engine);
            }
        }
        self.start_serving();
        Some(self.follow_default_stream().and_then(|()| directory.attach(base, bytes)))
    }

    /// For the calls that open this rank's memory to others.
    #[inline]
    pub fn follow_default_stream(&self) -> Outcome {
        if !self.uses_device.load(Relaxed) {
            return Ok(());
        }
        // `on` may wait, so the lock is held only to read each entry.
        follow(EarlierWork::on((0..).map_while(|index| self.engines.lock().get(index).copied())))
    }

    pub fn is_own_rank(&self, rank: c_int) -> bool {
        self.memory.comm.is_some_and(|comm| comm.rank() == rank)
    }

    /// Returns whether the region was in device memory.
    pub fn detach(&self, base: usize) -> bool {
        self.memory.directory.as_ref().is_some_and(|directory| directory.detach(base))
    }

    #[inline]
    pub fn access(&'static self, access: &Access) -> Outcome {
        if access.target.bytes() == 0 {
            return self.stock.issue_empty(access);
        }
        if !self.memory.has_device() && !access.buffers().into_iter().any(is_on_device) {
            // A dynamic window looks for device memory only once the stock component has not found an address.
            let outcome = self.stock.issue(access);
            if outcome.is_ok() || !self.memory.directory.as_ref().is_some_and(|directory| directory.lists(access)) {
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
            self.use_device();
            return self.stage(*access, RmaRequest::start(access)?);
        };
        self.stock.check_epoch(access)?;
        check_buffers(access)?;
        self.use_device();
        let (mut access, mut request) = (*access, RmaRequest::start(access)?);
        access.target = data;
        match &shared {
            Some(shared) if self.copy(&access, shared, &mut request).is_some() => Ok(()),
            _ => self.send(comm, &access, request),
        }
    }

    /// Completes the operations on one rank, or on all, around the stock call that does the same for its own.
    #[inline]
    pub fn synchronize(&self, rank: Option<c_int>, stock_call: impl FnOnce(&Table) -> Outcome) -> Outcome {
        if !self.uses_device.load(Relaxed) {
            self.serve();
            return stock_call(&self.stock.table);
        }
        self.flush(rank, || stock_call(&self.stock.table))
    }

    /// For calls with which a rank may poll a window. What it waits for may depend on an active message in another one.
    #[inline]
    pub fn serve(&self) {
        if self.uses_device.load(Relaxed) || has_servers() {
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
    } else if access.operator().is_some_and(|operator| Operator::predefined(operator.number()).is_none()) {
        Err(ERR_OP)
    } else {
        Ok(())
    }
}
