//! hiprtc. The kernels were compiled with the emulator, so a program's code object is only a placeholder.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::call::{Array, Out, Text, api};
use crate::error::{Error, Result, require};
use crate::handles::Handle;
use crate::settings::SETTINGS;

pub const CODE_OBJECT: &str = "ferry emulator code object";
const INVALID_INPUT: Error = Error(3);
const INVALID_PROGRAM: Error = Error(4);
const COMPILATION: Error = Error(6);

/// Whether each program has been compiled. Programs belong to no device.
static PROGRAMS: Mutex<BTreeMap<Handle, bool>> = Mutex::new(BTreeMap::new());

fn code(program: Handle) -> Result<&'static str> {
    require(PROGRAMS.lock().get(&program) == Some(&true), INVALID_PROGRAM).map(|()| CODE_OBJECT)
}

fn log(program: Handle) -> Result<&'static str> {
    let compiled = *PROGRAMS.lock().get(&program).ok_or(INVALID_PROGRAM)?;
    Ok(if compiled { "" } else { "the emulator has not compiled this program" })
}

fn write_size(out: &Out<usize>, text: &str) -> Result {
    out.set(text.len() + 1).or(Err(INVALID_INPUT))
}

fn write_text(out: &Out<u8>, text: &str) -> Result {
    out.set_text(text, i32::MAX).or(Err(INVALID_INPUT))
}

api! { Standalone:
    fn hiprtcCreateProgram(
        out: Out<Handle>, source: Text, _name: Text, _count: i32, _headers: Array<Text>, _header_names: Array<Text>,
    ) {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let program = NEXT.fetch_add(1, Relaxed);
        source.get().and_then(|_| out.set(program)).or(Err(INVALID_INPUT))?;
        PROGRAMS.lock().insert(program, false);
        Ok(())
    }

    /// Before ROCm 7, hiprtc finds the device's architecture only where ROCm's development package is installed.
    fn hiprtcCompileProgram(program: Handle, count: u32, options: Array<Text>) {
        let options = options.get(count as usize).unwrap_or_default().iter();
        let mut targets = options.filter_map(|option| option.get().ok()?.to_str().ok()?.strip_prefix("--offload-arch="));
        let is_own = |target| SETTINGS.architecture.starts_with(target);
        require(targets.next().map_or(SETTINGS.rocm >= 7, is_own), COMPILATION)?;
        *PROGRAMS.lock().get_mut(&program).ok_or(INVALID_PROGRAM)? = true;
        Ok(())
    }

    fn hiprtcGetCodeSize(program: Handle, out: Out<usize>) {
        write_size(&out, code(program)?)
    }

    fn hiprtcGetCode(program: Handle, out: Out<u8>) {
        write_text(&out, code(program)?)
    }

    fn hiprtcGetProgramLogSize(program: Handle, out: Out<usize>) {
        write_size(&out, log(program)?)
    }

    fn hiprtcGetProgramLog(program: Handle, out: Out<u8>) {
        write_text(&out, log(program)?)
    }

    fn hiprtcDestroyProgram(program: Array<Handle>) {
        PROGRAMS.lock().remove(&program.get(1).or(Err(INVALID_INPUT))?[0]).map(drop).ok_or(INVALID_PROGRAM)
    }
}
