//! OpenCL as a `Runtime`, over the contexts that the application attaches. Device memory is SVM or USM.

mod alias;
mod buffer;
mod context;
mod hardware;
mod library;
mod program;
mod queue;
mod ranges;
mod runtime;

pub use buffer::MemoryObject;
pub use hardware::{Hardware, USED_EXTENSIONS};
pub use queue::Command;

use super::{Device, Error, Result};
use crate::loaded;
use context::{DeviceContext, Table};
use libloading::os::unix::Library;
use library::{Api, info, info_list};
use opencl_sys::*;
use parking_lot::RwLock;
use queue::Latest;
use ranges::{Kind, Range, RangeMap};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const LOADER: &str = "libOpenCL.so.1";

pub struct OpenCl {
    api: &'static Api,
    library: PathBuf,
    /// By ordinal. A device that `Hardware::all` leaves out is added when it is attached.
    hardware: RwLock<Vec<&'static Hardware>>,
    /// Those of one context follow each other, in the order of its devices.
    devices: RwLock<Vec<&'static DeviceContext>>,
    ranges: RwLock<RangeMap<Range>>,
    last_id: AtomicU64,
    /// Not in the devices, since a stream of one device may wait for an event of another.
    events: Table<Latest>,
}

fn refuse<Value>(message: String) -> Result<Value> {
    Err(Error::Unavailable(message))
}

impl OpenCl {
    /// Through the loader that the process has, or else the one on the library path.
    pub fn get() -> Result<&'static OpenCl> {
        static OPENCL: OnceLock<Result<OpenCl>> = OnceLock::new();
        OPENCL.get_or_init(OpenCl::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<OpenCl> {
        let find = || loaded::library("libOpenCL");
        // SAFETY: the loader's initialisers have no preconditions.
        let _keep_loaded = find().is_none().then(|| unsafe { Library::new(LOADER) });
        let Some((loader, library)) = find() else { return refuse(format!("{LOADER} is not on the library path")) };
        let loader = std::mem::ManuallyDrop::new(loader);
        let api = &*Box::leak(Box::new(Api::load(&|name| loaded::symbol(&loader, name))?));
        let hardware = RwLock::new(Hardware::all(api).leak().iter().collect());
        let (devices, ranges, last_id) = (RwLock::default(), RwLock::new(RangeMap::new()), AtomicU64::new(0));
        Ok(OpenCl { api, library, hardware, devices, ranges, last_id, events: Table::default() })
    }

    pub fn hardware(&self, ordinal: i32) -> Result<&'static Hardware> {
        let found = usize::try_from(ordinal).ok().and_then(|index| self.hardware.read().get(index).copied());
        found.ok_or_else(|| Error::Unavailable(format!("there is no OpenCL device {ordinal}")))
    }

    /// The `cl_context` of a device of this back end.
    pub fn context_of(&self, device: Device) -> Result<usize> {
        self.owner(device).map(|owner| owner.context)
    }

    fn owner(&self, device: Device) -> Result<&'static DeviceContext> {
        let found = self.devices.read().iter().copied().find(|owner| owner.device() == device);
        found.ok_or_else(|| Error::Unavailable("its OpenCL context has been detached".into()))
    }

    /// A `device` of zero is the context's first.
    fn device_in(&self, context: usize, device: usize) -> Option<&'static DeviceContext> {
        let is_wanted =
            |owner: &&DeviceContext| owner.context == context && (device == 0 || owner.hardware.id == device);
        self.devices.read().iter().copied().find(is_wanted)
    }

    /// Does nothing to a context that is attached.
    ///
    /// # Safety
    /// `context` is a live `cl_context`.
    pub unsafe fn attach(&self, context: usize) -> Result<()> {
        let (mut devices, mut known) = (self.devices.write(), self.hardware.write());
        if devices.iter().any(|owner| owner.context == context) {
            return Ok(());
        }
        let mut made = Vec::new();
        let opened =
            info_list(self.api.clGetContextInfo, context, CL_CONTEXT_DEVICES)?.into_iter().try_for_each(|id| {
                let hardware = Hardware::new(self.api, id);
                if !hardware.has_svm() {
                    return refuse(format!(
                        "{} has no shared virtual memory. Attach a context without it",
                        hardware.name()
                    ));
                }
                let ordinal = known.iter().position(|other| other.id == id).unwrap_or_else(|| {
                    known.push(Box::leak(Box::new(hardware)));
                    known.len() - 1
                });
                DeviceContext::new(context, known[ordinal], ordinal as i32).map(|owner| made.push(owner))
            });
        opened.inspect_err(|_| made.iter().for_each(|owner| owner.close())).map(|()| devices.extend(made))
    }

    /// To the rest of ferry this is a device reset: the allocation that it watches is gone.
    pub fn detach(&self, context: usize) -> Result<()> {
        let devices: Vec<_> = self.devices.write().extract_if(.., |owner| owner.context == context).collect();
        if devices.is_empty() {
            return refuse("the context is not attached".into());
        }
        // What follows is all that can be done about a failure.
        devices.iter().for_each(|owner| drop(owner.finish_all()));
        devices.iter().for_each(|owner| owner.aliases.clear());
        let ranges = self.ranges.write().take_all(|range| range.owner.context == context);
        for range in ranges.iter().filter(|range| range.kind == Kind::Own) {
            // SAFETY: ferry allocated it, and its queues are idle.
            unsafe { (self.api.clSVMFree)(context, range.base) };
        }
        // An event that has happened is as good as one never recorded, and holds on to its context.
        self.events.all().iter().for_each(|event| event.forget_if_ended());
        devices.iter().for_each(|owner| owner.close());
        Ok(())
    }

    /// A `device` of zero is the context's first.
    pub fn register(&self, context: usize, device: usize, base: usize, size: usize) -> Result<()> {
        match self.device_in(context, device) {
            Some(owner) => self.add_range(owner, base, size, Kind::Registered),
            None if self.device_in(context, 0).is_some() => refuse("the device is not one of the context's".into()),
            None => refuse("the context is not attached. Call ferry_opencl_attach first".into()),
        }
    }

    fn add_range(&self, owner: &'static DeviceContext, base: usize, size: usize, kind: Kind) -> Result<()> {
        let Some(last) = size.checked_sub(1).and_then(|more| base.checked_add(more)).filter(|_| base != 0) else {
            return refuse(format!("{size} bytes at {base:#x} are no range of memory"));
        };
        let mut ranges = self.ranges.write();
        if let Some(Range { base: other, size: its_size, .. }) = ranges.find(base, last) {
            return refuse(format!(
                "{size} bytes at {base:#x} overlap the {its_size} registered at {other:#x}. \
                 Call ferry_opencl_unregister before clSVMFree"
            ));
        }
        ranges.insert(base, last, Range { base, size, id: self.last_id.fetch_add(1, Relaxed) + 1, kind, owner });
        Ok(())
    }

    pub fn unregister(&self, base: usize) -> Result<()> {
        self.remove_range(base, Kind::Registered).map(drop)
    }

    fn remove_range(&self, base: usize, kind: Kind) -> Result<Range> {
        let mut ranges = self.ranges.write();
        let found = ranges.find(base, base).copied().filter(|range| range.base == base && range.kind == kind);
        let unknown = || Error::Unavailable(format!("no registered range starts at {base:#x}"));
        let range = found.ok_or_else(unknown)?;
        ranges.remove(base);
        range.owner.aliases.forget(&range);
        Ok(range)
    }

    #[inline]
    fn range_at(&self, address: usize) -> Option<Range> {
        let registered = self.ranges.read().find(address, address).copied();
        registered.or_else(|| Range::of_usm(&self.devices.read(), address))
    }

    /// An event of the application's. `None` if its context is not attached.
    ///
    /// # Safety
    /// `event` is a live `cl_event`.
    pub unsafe fn retain_event(&self, event: usize) -> Result<Option<Command>> {
        let ask = |name| info::<usize>(self.api.clGetEventInfo, event, name);
        if self.device_in(ask(CL_EVENT_CONTEXT)?, 0).is_none() {
            return Ok(None);
        }
        // Polling an event does not start its command. A user event has no queue.
        if let queue @ 1.. = ask(CL_EVENT_COMMAND_QUEUE)? {
            library::call!(self.api, clFlush(queue))?;
        }
        Command::retain(self.api, event).map(Some)
    }
}
