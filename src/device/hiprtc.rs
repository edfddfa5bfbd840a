//! Compiles ferry's kernels for an AMD GPU at run time.

use super::kernels::Source;
use super::symbols::{call, functions};
use super::{Error, Result};
use crate::loaded;
use libloading::os::unix::Library;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr;

functions!(Api {
    create: ["hiprtcCreateProgram"](&mut usize, *const c_char, *const c_char, c_int, *const u8, *const u8);
    compile: ["hiprtcCompileProgram"](usize, c_int, *const *const c_char);
    log_size: ["hiprtcGetProgramLogSize"](usize, &mut usize);
    log: ["hiprtcGetProgramLog"](usize, *mut u8);
    code_size: ["hiprtcGetCodeSize"](usize, &mut usize);
    code: ["hiprtcGetCode"](usize, *mut u8);
    destroy: ["hiprtcDestroyProgram"](&mut usize);
});

pub struct Compiler(Api);

impl Compiler {
    /// The compiler of the ROCm that `runtime` belongs to. Before ROCm 7 the runtime library holds one itself.
    pub fn beside(runtime: &Path, major: u32) -> Result<Compiler> {
        let name = format!("libhiprtc.so.{major}");
        let candidates =
            [runtime.into(), runtime.with_file_name(&name), runtime.with_file_name("libhiprtc.so"), name.into()];
        let api = candidates.iter().find_map(|path| {
            // SAFETY: these are ROCm's own libraries, made to be loaded beside the runtime.
            let library = unsafe { Library::new(path) }.ok()?;
            let api = Api::load(&|name| loaded::symbol(&library, name), 0).ok()?;
            std::mem::forget(library);
            Some(api)
        });
        api.map(Compiler)
            .ok_or_else(|| Error::Unavailable(format!("there is no libhiprtc beside {}", runtime.display())))
    }

    /// Without a target among the options, compiles for the current device.
    pub fn compile(&self, source: &Source, options: &[&CStr]) -> Result<Vec<u8>> {
        let text = CString::new(source.text()).map_err(|error| Error::Unavailable(error.to_string()))?;
        let options: Vec<_> =
            [c"-O3", c"-ffp-contract=off"].iter().chain(options).map(|option| option.as_ptr()).collect();
        let mut program = 0;
        call!(self, self.0.create, &mut program, text.as_ptr(), c"ferry.hip".as_ptr(), 0, ptr::null(), ptr::null())?;
        let code = match call!(self, self.0.compile, program, options.len() as c_int, options.as_ptr()) {
            Ok(()) => self.code(program),
            Err(error) => Err(Error::Unavailable(format!("{error}: {}", self.log(program).unwrap_or_default()))),
        };
        call!(self, self.0.destroy, &mut program).and(code)
    }

    fn code(&self, program: usize) -> Result<Vec<u8>> {
        let mut size = 0;
        call!(self, self.0.code_size, program, &mut size)?;
        let mut code = vec![0; size];
        call!(self, self.0.code, program, code.as_mut_ptr()).map(|()| code)
    }

    fn log(&self, program: usize) -> Result<String> {
        let mut size = 0;
        call!(self, self.0.log_size, program, &mut size)?;
        let mut log = vec![0; size + 1];
        call!(self, self.0.log, program, log.as_mut_ptr())?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches('\0').into())
    }

    fn failure(&self, call: &'static str, code: c_int) -> Error {
        Error::Call { call, code, text: "the kernels did not compile".into() }
    }
}
