//! Modules and launches. Every module offers all kernels that were compiled into the process.

use std::sync::{Arc, Weak};

use super::properties::MAX_THREADS_PER_BLOCK;
use super::rtc::CODE_OBJECT;
use crate::call::{Array, Out, Text, api};
use crate::device::Device;
use crate::error::{Error, Result, require};
use crate::grid::{Launch, MAX_THREADS};
use crate::handles::{Handle, Handles};
use crate::kernel::{self, Kernel};
use crate::stream::{Stream, stall_device};

struct Module {
    device: Device,
}

struct Function {
    module: Weak<Module>,
    kernel: Arc<Kernel>,
}

static MODULES: Handles<Module> = Handles::new(Error::INVALID_HANDLE);
static FUNCTIONS: Handles<Function> = Handles::new(Error::INVALID_HANDLE);

pub fn unload_all_on(device: Device) {
    MODULES.remove_all_on(device);
}

fn launch(function: Handle, grid: [u32; 3], block: [u32; 3], stream: Handle, parameters: &Array<Array<u8>>) -> Result {
    let (function, stream) = (FUNCTIONS.get(function)?, Stream::get(stream)?);
    let device = function.module.upgrade().ok_or(Error::INVALID_HANDLE)?.device;
    require(device == stream.device(), Error::INVALID_HANDLE)?;
    // The kernels' dialect has one dimension.
    let ([blocks, 1, 1], [threads, 1, 1]) = (grid, block) else { return Err(Error::INVALID_CONFIGURATION) };
    let fits = threads <= MAX_THREADS_PER_BLOCK as u32 && blocks.checked_mul(threads).is_some_and(|total| total > 0);
    require(fits, Error::INVALID_VALUE)?;
    let arguments = parameters.get(1)?[0].get(function.kernel.argument_bytes)?.into();
    let launch =
        Launch { kernel: function.kernel.clone(), device, blocks, threads: threads.min(MAX_THREADS), arguments };
    stream.enqueue(move || launch.run()).map(drop)
}

api! { Runtime:
    fn hipModuleLoadData(out: Out<Handle>, image: Text) {
        require(image.get()?.to_bytes() == CODE_OBJECT.as_bytes(), Error::INVALID_IMAGE)?;
        stall_device(Device::current());
        out.set_with(|| Ok(MODULES.insert(Arc::new(Module { device: Device::current() }))))
    }

    fn hipModuleUnload(module: Handle) {
        MODULES.remove(module).map(drop)
    }

    fn hipModuleGetFunction(out: Out<Handle>, module: Handle, name: Text) {
        let module = Arc::downgrade(&MODULES.get(module)?);
        let kernel = kernel::find(name.get()?).ok_or(Error::NOT_FOUND)?;
        out.set_with(|| Ok(FUNCTIONS.insert(Arc::new(Function { module, kernel }))))
    }

    fn hipModuleLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _dynamic_shared_bytes: u32, stream: Handle, parameters: Array<Array<u8>>, extra: usize,
    ) {
        require(extra == 0, Error::NOT_SUPPORTED)?;
        launch(function, [grid_x, grid_y, grid_z], [block_x, block_y, block_z], stream, &parameters)
    }
}
