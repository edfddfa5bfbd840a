//! Command queues and events that behave as streams and their reusable events do.

use super::library::{Api, call, check, create, info};
use crate::device::Result;
use opencl_sys::*;
use parking_lot::Mutex;

/// A counted reference to a `cl_event`.
pub struct Command {
    api: &'static Api,
    event: usize,
}

impl Command {
    pub fn retain(api: &'static Api, event: usize) -> Result<Command> {
        call!(api, clRetainEvent(event)).map(|()| Command { api, event })
    }

    pub fn has_ended(&self) -> Result<bool> {
        let status: i32 = info(self.api.clGetEventInfo, self.event, CL_EVENT_COMMAND_EXECUTION_STATUS)?;
        check("an OpenCL command", status.min(CL_COMPLETE)).map(|()| status == CL_COMPLETE)
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = call!(self.api, clReleaseEvent(self.event));
    }
}

/// The latest of a series of commands.
#[derive(Default)]
pub struct Latest(Mutex<Option<Command>>);

impl Latest {
    pub fn has_ended(&self) -> Result<bool> {
        self.0.lock().as_ref().map_or(Ok(true), Command::has_ended)
    }

    pub fn wait(&self) -> Result<()> {
        self.0.lock().as_ref().map_or(Ok(()), |command| call!(command.api, clWaitForEvents(1, &command.event)))
    }

    pub fn forget_if_ended(&self) {
        self.0.lock().take_if(|command| command.has_ended().unwrap_or(true));
    }
}

/// In order. It keeps the event of its latest command, so that recording an event enqueues nothing.
pub struct CommandQueue {
    api: &'static Api,
    pub handle: usize,
    pub is_real_time: bool,
    latest: Latest,
}

impl CommandQueue {
    pub fn new(api: &'static Api, context: usize, device: usize, property: Option<[u64; 2]>) -> Result<CommandQueue> {
        let [name, value] = property.unwrap_or_default();
        let properties = [name, value, 0];
        let handle = create!(api, clCreateCommandQueueWithProperties(context, device, properties.as_ptr()))?;
        Ok(CommandQueue { api, handle, is_real_time: false, latest: Latest::default() })
    }

    /// `command` is given the queue, and the place for its event.
    pub fn enqueue(&self, command: impl FnOnce(usize, &mut usize) -> Result<()>) -> Result<()> {
        let (mut latest, mut event) = (self.latest.0.lock(), 0);
        command(self.handle, &mut event)?;
        *latest = Some(Command { api: self.api, event });
        Ok(())
    }

    /// Starts what is queued, since OpenCL may hold it back for ever.
    pub fn record(&self, event: &Latest) -> Result<()> {
        let latest = self.latest.0.lock().as_ref().map(|latest| Command::retain(self.api, latest.event));
        *event.0.lock() = latest.transpose()?;
        call!(self.api, clFlush(self.handle))
    }

    pub fn is_idle(&self) -> Result<bool> {
        call!(self.api, clFlush(self.handle)).and_then(|()| self.latest.has_ended())
    }

    /// `clFinish` would succeed even after a command that failed, and on NVIDIA's runtime takes longer.
    pub fn finish(&self) -> Result<()> {
        let latest = Latest::default();
        let waited = self.record(&latest).and_then(|()| latest.wait());
        // The command's own status says more than that of the wait.
        latest.has_ended().and(waited)
    }
}

impl Drop for CommandQueue {
    fn drop(&mut self) {
        // At worst it leaks.
        let _ = call!(self.api, clReleaseCommandQueue(self.handle));
    }
}
