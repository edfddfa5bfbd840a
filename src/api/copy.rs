//! The peer copy. One thread makes all copies, each as soon as its events have happened, so events of any device or
//! context can be waited for, and a copy that waits holds up no other.

use super::events::{Event, POLL_INTERVAL, Route, Signal, State};
use super::opencl::{ClMem, opencl};
use super::{Code, Failure, Outcome, caught, entry, handle};
use crate::device::opencl::MemoryObject;
use crate::device::{self, Backend};
use crate::engine::{self, Buffer, DeviceAddress, Engine, Place};
use crossbeam_channel::{Receiver, Sender};
use std::ffi::c_void;
use std::sync::{Arc, LazyLock, OnceLock};

struct Job {
    after: Vec<Arc<Signal>>,
    copy: Box<dyn FnOnce() -> device::Result<Route> + Send>,
    done: Arc<Signal>,
}

impl Job {
    /// An event that failed fails the copy too.
    fn may_start(&self) -> Outcome<bool> {
        let is_over = |signal: &Arc<Signal>| signal.state().map(|state| !matches!(state, State::Pending));
        self.after.iter().try_fold(true, |all, signal| Ok(all & is_over(signal)?)).map_err(|Failure(code, message)| {
            Failure(code, format!("the copy was not made, as an event in its wait list failed: {message}"))
        })
    }

    fn run(self) {
        let (may_start, Job { after, copy, done }) = (self.may_start(), self);
        let outcome = caught(|| may_start.and_then(|_| Ok(copy()?)));
        // Before the end shows, after which the application may release its runtime.
        drop(after);
        if let Signal::Copy(done) = &*done {
            done.get_or_init(|| outcome);
        }
    }
}

fn serve(submitted: &Receiver<Job>) {
    let mut waiting = Vec::<Job>::new();
    loop {
        match waiting.iter().position(|job| job.may_start().unwrap_or(true)) {
            Some(ready) => waiting.remove(ready).run(),
            None if waiting.is_empty() => waiting.extend(submitted.recv()),
            None => waiting.extend(submitted.recv_timeout(POLL_INTERVAL)),
        }
    }
}

/// # Safety
/// `wait_list` is null or has `wait_count` events.
unsafe fn submit(
    copy: impl FnOnce() -> device::Result<Route> + Send + 'static,
    wait_count: usize,
    wait_list: *const Event,
    done: Option<&mut Event>,
) -> Outcome {
    static COPIER: LazyLock<std::io::Result<Sender<Job>>> = LazyLock::new(|| {
        let (sender, submitted) = crossbeam_channel::unbounded();
        std::thread::Builder::new().name("ferry-copy".into()).spawn(move || serve(&submitted)).map(|_| sender)
    });
    let event = |index| {
        handle(wait_list, "wait_list")?;
        // SAFETY: the caller's promise.
        Signal::find(unsafe { *wait_list.add(index) })
    };
    let after: Vec<_> = (0..wait_count).map(event).collect::<Outcome<_>>()?;
    if after.is_empty() && done.is_none() {
        // Waking the thread would take longer than most copies.
        return Ok(copy().map(drop)?);
    }
    let no_thread =
        |why: &dyn std::fmt::Display| Failure(Code::Unavailable, format!("there is no thread to copy: {why}"));
    let signal = Arc::new(Signal::Copy(OnceLock::new()));
    let job = Job { after, copy: Box::new(copy), done: signal.clone() };
    COPIER.as_ref().map_err(|error| no_thread(error))?.send(job).map_err(|error| no_thread(&error))?;
    let Some(done) = done else { return signal.wait() };
    *done = signal.publish();
    Ok(())
}

fn check_range(name: &str, offset: usize, bytes: usize, size: usize) -> Outcome {
    offset.checked_add(bytes).filter(|end| *end <= size).map(drop).ok_or_else(|| {
        Failure(Code::OutOfRange, format!("{bytes} bytes from offset {offset} reach past the {size} bytes of `{name}`"))
    })
}

/// The starts are within one piece of memory.
fn check_apart(to: usize, from: usize, bytes: usize) -> Outcome {
    let shared = bytes.saturating_sub(to.abs_diff(from));
    let overlap =
        || Failure(Code::Overlap, format!("the two ends overlap by {shared} bytes. Copy by way of a third buffer"));
    (shared == 0).then_some(()).ok_or_else(overlap)
}

fn device_end(name: &str, pointer: *const c_void, offset: usize, bytes: usize) -> Outcome<DeviceAddress> {
    let address = handle(pointer, name)?;
    let allocation = device::locate(address).ok_or_else(|| {
        let cure = "OpenCL's SVM must be given to ferry_opencl_register";
        Failure(Code::InvalidArgument, format!("`{name}` ({address:#x}) is not device memory. {cure}"))
    })?;
    check_range(name, offset, bytes, allocation.base + allocation.size - address)?;
    Ok(DeviceAddress { engine: Engine::of(&allocation)?, allocation, address: address + offset })
}

/// # Safety
/// Both ends hold `bytes`.
unsafe fn copy_peer(to: DeviceAddress, from: DeviceAddress, bytes: usize) -> device::Result<Route> {
    let (target, source) = (to.engine, from.engine);
    // SAFETY: the caller's promise.
    let [to, from] = [to, from].map(|at| unsafe { Buffer::new(Place::Device(at), bytes) });
    if target != source && !target.call(|runtime| runtime.enable_peer_access(source.device))? {
        return to.stage_from(&from).map(|()| Route::Staged);
    }
    let is_local = target == source || target.runtime.backend() == Backend::OpenCl;
    engine::copy(&to, &from).map(|_| if is_local { Route::Local } else { Route::Peer })
}

/// Copies between device memory of HIP, CUDA, or OpenCL (SVM and USM), on the same or on different devices, once all
/// events of `wait_list` have happened. It stores an event for the end of the copy in `done`, or blocks until then if
/// that is null. The copy is in no order with other work.
///
/// # Safety
/// `wait_list` has `wait_count` events, and both buffers stay allocated until the copy has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_copy_peer(
    from: *const c_void,
    to: *mut c_void,
    from_offset: usize,
    to_offset: usize,
    bytes: usize,
    wait_count: usize,
    wait_list: *const Event,
    done: Option<&mut Event>,
) -> Code {
    entry("ferry_copy_peer", || {
        let from = device_end("from", from, from_offset, bytes)?;
        let to = device_end("to", to, to_offset, bytes)?;
        check_apart(to.address, from.address, bytes)?;
        // SAFETY: each end lies in its GPU's memory, and the caller's promise covers the rest.
        unsafe { submit(move || copy_peer(to, from, bytes), wait_count, wait_list, done) }
    })
}

/// As `ferry_copy_peer`, between buffers of attached contexts. Each is taken to live on its context's first device.
///
/// # Safety
/// `wait_list` has `wait_count` events, and each buffer is live or null. ferry retains them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferry_opencl_copy_peer(
    from: *mut ClMem,
    to: *mut ClMem,
    from_offset: usize,
    to_offset: usize,
    bytes: usize,
    wait_count: usize,
    wait_list: *const Event,
    done: Option<&mut Event>,
) -> Code {
    entry("ferry_opencl_copy_peer", || {
        let end = |name, buffer: *mut ClMem, offset| {
            // SAFETY: the caller's promise.
            let buffer = unsafe { MemoryObject::retain(opencl()?, handle(buffer, name)?) }?.ok_or_else(|| {
                let cure = "Call ferry_opencl_attach first";
                Failure(Code::InvalidArgument, format!("the context of `{name}` is not attached. {cure}"))
            })?;
            check_range(name, offset, bytes, buffer.size).map(|()| buffer)
        };
        let (from, to) = (end("from", from, from_offset)?, end("to", to, to_offset)?);
        if from.root.0 == to.root.0 {
            check_apart(to.root.1 + to_offset, from.root.1 + from_offset, bytes)?;
        }
        // OpenCL refuses a copy of nothing.
        let copy = move || {
            if bytes == 0 || to.copy_from(to_offset, &from, from_offset, bytes)? {
                return Ok(if bytes == 0 || to.shares_context_with(&from) { Route::Local } else { Route::Peer });
            }
            let fetch = |at, chunk: &mut [u8]| from.read(from_offset + at, chunk);
            engine::relay(Engine::on(from.device()).ok(), bytes, fetch, |at, chunk| to.write(to_offset + at, chunk))
                .map(|()| Route::Staged)
        };
        // SAFETY: the caller's promise.
        unsafe { submit(copy, wait_count, wait_list, done) }
    })
}
