//! One device of one attached context, and all that ferry has made there.

use super::alias::Aliases;
use super::hardware::{Hardware, USM};
use super::library::{Api, CopyMemory, call, check, create};
use super::program::Kernel;
use super::queue::CommandQueue;
use crate::device::{Device, Error, Result, Stream, StreamChoice};
use crate::explain;
use opencl_sys::*;
use parking_lot::{Mutex, RwLock};
use slab::Slab;
use std::ffi::c_void;
use std::sync::Arc;

pub type QueryUsm = unsafe extern "C" fn(usize, usize, u32, usize, *mut c_void, usize) -> i32;

/// What a stream's, event's or function's handle is an index into. A stale handle gives an error.
pub struct Table<Value>(RwLock<Slab<Arc<Value>>>);

impl<Value> Default for Table<Value> {
    fn default() -> Self {
        Table(RwLock::default())
    }
}

impl<Value> Table<Value> {
    pub fn insert(&self, value: Value) -> usize {
        self.0.write().insert(Arc::new(value))
    }

    pub fn get(&self, handle: usize) -> Result<Arc<Value>> {
        let detached = || Error::Unavailable("its OpenCL context has been detached".into());
        self.0.read().get(handle).cloned().ok_or_else(detached)
    }

    pub fn remove(&self, handle: usize) {
        self.0.write().try_remove(handle);
    }

    pub fn all(&self) -> Vec<Arc<Value>> {
        self.0.read().iter().map(|(_, value)| value.clone()).collect()
    }

    fn clear(&self) {
        self.0.write().clear();
    }
}

/// They are leaked, so the address of one names it for good.
pub struct DeviceContext {
    pub api: &'static Api,
    pub context: usize,
    pub hardware: &'static Hardware,
    ordinal: i32,
    pub query_usm: Option<QueryUsm>,
    copy_usm: Option<CopyMemory>,
    /// The first is a plain queue, which stands for the null stream.
    pub queues: Table<CommandQueue>,
    pub kernels: Table<Kernel>,
    pub programs: Mutex<Vec<usize>>,
    /// Buffers, and where they are mapped.
    pinned: Mutex<Vec<(usize, usize)>>,
    pub aliases: Aliases,
}

impl DeviceContext {
    pub fn new(context: usize, hardware: &'static Hardware, ordinal: i32) -> Result<&'static DeviceContext> {
        let (api, queues) = (hardware.api, Table::default());
        queues.insert(CommandQueue::new(api, context, hardware.id, None)?);
        call!(api, clRetainContext(context))?;
        // SAFETY: the fields' types are the functions' signatures.
        let (query_usm, copy_usm) = unsafe {
            (hardware.function(USM, c"clGetMemAllocInfoINTEL"), hardware.function(USM, c"clEnqueueMemcpyINTEL"))
        };
        let (kernels, programs, pinned, aliases) = Default::default();
        let owner = DeviceContext {
            api,
            context,
            hardware,
            ordinal,
            query_usm,
            copy_usm,
            queues,
            kernels,
            programs,
            pinned,
            aliases,
        };
        Ok(Box::leak(Box::new(owner)))
    }

    pub fn device(&'static self) -> Device {
        Device { ordinal: self.ordinal, context: std::ptr::from_ref(self) as usize }
    }

    pub fn plain_queue(&self) -> Result<Arc<CommandQueue>> {
        self.queues.get(Stream::default().0)
    }

    pub fn create_stream(&self) -> Result<Stream> {
        let mut choice = StreamChoice::within(&self.hardware.stream_limits(), self.ordinal);
        let most = self.hardware.real_time_queues() as usize;
        if choice.units > 0 && self.queues.all().iter().filter(|queue| queue.is_real_time).count() >= most {
            explain!("a stream has no compute units of its own: device {} has {most} real-time queues", self.ordinal);
            choice.units = 0;
        }
        let create = |property| CommandQueue::new(self.api, self.context, self.hardware.id, property);
        let queue = match create(self.hardware.queue_property(choice)) {
            Ok(mut queue) => {
                queue.is_real_time = choice.units > 0;
                queue
            }
            Err(error) => {
                explain!("a stream has no priority and no compute units of its own: {error}");
                create(None)?
            }
        };
        Ok(Stream(self.queues.insert(queue)))
    }

    pub fn finish_all(&self) -> Result<()> {
        self.queues.all().iter().try_for_each(|queue| queue.finish())
    }

    /// # Safety
    /// Each end is this context's, or host memory that is valid until the queue has done the copy.
    pub unsafe fn copy(&self, queue: &CommandQueue, to: usize, from: usize, bytes: usize, is_usm: bool) -> Result<()> {
        let (name, copy) = match self.copy_usm.filter(|_| is_usm) {
            Some(copy) => ("clEnqueueMemcpyINTEL", copy),
            None => ("clEnqueueSVMMemcpy", self.api.clEnqueueSVMMemcpy),
        };
        // SAFETY: the caller's promise.
        queue.enqueue(|queue, event| check(name, unsafe { copy(queue, CL_FALSE, to, from, bytes, 0, 0, event) }))
    }

    /// Mapping such a buffer is the only way to pinned memory on NVIDIA's runtime.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        let queue = self.plain_queue()?;
        let (flags, access) = (CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, CL_MAP_READ | CL_MAP_WRITE);
        let buffer = create!(self.api, clCreateBuffer(self.context, flags, bytes, 0))?;
        create!(self.api, clEnqueueMapBuffer(queue.handle, buffer, CL_TRUE, access, 0, bytes, 0, 0, 0))
            .inspect(|address| self.pinned.lock().push((buffer, *address)))
            .inspect_err(|_| drop(call!(self.api, clReleaseMemObject(buffer))))
    }

    /// Gives back every reference to the context. At worst something leaks.
    pub fn close(&self) {
        for (buffer, address) in self.pinned.lock().drain(..) {
            let unmap =
                |queue, event: &mut _| call!(self.api, clEnqueueUnmapMemObject(queue, buffer, address, 0, 0, event));
            let _ = self.plain_queue().and_then(|queue| queue.enqueue(unmap).and_then(|()| queue.finish()));
            let _ = call!(self.api, clReleaseMemObject(buffer));
        }
        self.kernels.clear();
        self.programs.lock().drain(..).for_each(|program| drop(call!(self.api, clReleaseProgram(program))));
        self.queues.clear();
        let _ = call!(self.api, clReleaseContext(self.context));
    }
}
