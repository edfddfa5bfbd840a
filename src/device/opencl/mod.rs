//! OpenCL as a `Runtime`, over the contexts that the application attaches. Device memory is SVM or USM.

mod alias;
mod buffer;
mod hardware;
mod library;
mod program;
mod queue;
mod ranges;
mod runtime;
mod site;

pub use buffer::MemoryObject;
pub use hardware::{Hardware, USED_EXTENSIONS};
pub use queue::Command;

use super::{Device, Error, Result};
use crate::loaded;
use libloading::os::unix::Library;
use library::{Api, info, info_list};
use opencl_sys::*;
use parking_lot::RwLock;
use queue::Latest;
use ranges::{Kind, Range, RangeMap};
use site::{Site, Table};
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
    sites: RwLock<Vec<&'static Site>>,
    ranges: RwLock<RangeMap<Range>>,
    last_id: AtomicU64,
    /// Not in the sites, since a stream of one device may wait for an event of another.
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
        let (sites, ranges, last_id) = (RwLock::default(), RwLock::new(RangeMap::new()), AtomicU64::new(0));
        Ok(OpenCl { api, library, hardware, sites, ranges, last_id, events: Table::default() })
    }

    pub fn hardware(&self, ordinal: i32) -> Result<&'static Hardware> {
        let found = usize::try_from(ordinal).ok().and_then(|index| self.hardware.read().get(index).copied());
        found.ok_or_else(|| Error::Unavailable(format!("there is no OpenCL device {ordinal}")))
    }

    /// The `cl_context` of a device of this back end.
    pub fn context_of(&self, device: Device) -> Result<usize> {
        self.site(device).map(|site| site.context)
    }

    fn site(&self, device: Device) -> Result<&'static Site> {
        let found = self.sites.read().iter().copied().find(|site| site.device() == device);
        found.ok_or_else(|| Error::Unavailable("its OpenCL context has been detached".into()))
    }

    /// A `device` of zero is the context's first.
    fn site_of(&self, context: usize, device: usize) -> Option<&'static Site> {
        let is_wanted = |site: &&Site| site.context == context && (device == 0 || site.hardware.id == device);
        self.sites.read().iter().copied().find(is_wanted)
    }

    /// Does nothing to a context that is attached.
    ///
    /// # Safety
    /// `context` is a live `cl_context`.
    pub unsafe fn attach(&self, context: usize) -> Result<()> {
        let (mut sites, mut known) = (self.sites.write(), self.hardware.write());
        if sites.iter().any(|site| site.context == context) {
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
                Site::new(context, known[ordinal], ordinal as i32).map(|site| made.push(site))
            });
        opened.inspect_err(|_| made.iter().for_each(|site| site.close())).map(|()| sites.extend(made))
    }

    /// To the rest of ferry this is a device reset: the allocation that it watches is gone.
    pub fn detach(&self, context: usize) -> Result<()> {
        let sites: Vec<_> = self.sites.write().extract_if(.., |site| site.context == context).collect();
        if sites.is_empty() {
            return refuse("the context is not attached".into());
        }
        // What follows is all that can be done about a failure.
        sites.iter().for_each(|site| drop(site.finish_all()));
        sites.iter().for_each(|site| site.aliases.clear());
        let ranges = self.ranges.write().take_all(|range| range.site.context == context);
        for range in ranges.iter().filter(|range| range.kind == Kind::Own) {
            // SAFETY: ferry allocated it, and its queues are idle.
            unsafe { (self.api.clSVMFree)(context, range.base) };
        }
        // An event that has happened is as good as one never recorded, and holds on to its context.
        self.events.all().iter().for_each(|event| event.forget_if_ended());
        sites.iter().for_each(|site| site.close());
        Ok(())
    }

    /// A `device` of zero is the context's first.
    pub fn register(&self, context: usize, device: usize, base: usize, size: usize) -> Result<()> {
        match self.site_of(context, device) {
            Some(site) => self.add_range(site, base, size, Kind::Registered),
            None if self.site_of(context, 0).is_some() => refuse("the device is not one of the context's".into()),
            None => refuse("the context is not attached. Call ferry_opencl_attach first".into()),
        }
    }

    fn add_range(&self, site: &'static Site, base: usize, size: usize, kind: Kind) -> Result<()> {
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
        ranges.insert(base, last, Range { base, size, id: self.last_id.fetch_add(1, Relaxed) + 1, kind, site });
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
        range.site.aliases.forget(&range);
        Ok(range)
    }

    #[inline]
    fn range_at(&self, address: usize) -> Option<Range> {
        let registered = self.ranges.read().find(address, address).copied();
        registered.or_else(|| Range::of_usm(&self.sites.read(), address))
    }

    /// An event of the application's. `None` if its context is not attached.
    ///
    /// # Safety
    /// `event` is a live `cl_event`.
    pub unsafe fn retain_event(&self, event: usize) -> Result<Option<Command>> {
        let ask = |name| info::<usize>(self.api.clGetEventInfo, event, name);
        if self.site_of(ask(CL_EVENT_CONTEXT)?, 0).is_none() {
            return Ok(None);
        }
        // Polling an event does not start its command. A user event has no queue.
        if let queue @ 1.. = ask(CL_EVENT_COMMAND_QUEUE)? {
            library::call!(self.api, clFlush(queue))?;
        }
        Command::retain(self.api, event).map(Some)
    }
}
