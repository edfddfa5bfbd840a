//! Makes ferry's settings MCA variables.

use super::Ompi;
use crate::settings::{self, Setting};
use std::ffi::{CStr, CString, c_char, c_int};

// Open MPI reads a mistyped number as zero without a word, so every variable is text that ferry parses.
const TYPE_STRING: c_int = 5;
const LEVEL_USER_BASIC: c_int = 0;
const SCOPE_READ_ONLY: c_int = 1;

fn c_text(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// Registers a setting and returns the text that the user, or its default, gives it.
fn register(ompi: &Ompi, setting: &'static Setting) -> Option<String> {
    let (name, help, default) = (c_text(setting.name), c_text(setting.help), c_text(&setting.text()));
    // Open MPI keeps this address, and replaces the string behind it with a copy of its own.
    let storage: *mut *const c_char = Box::into_raw(Box::new(default.as_ptr()));
    let [project, framework, own, name, help] = [c"opal", c"accelerator", c"ferry", &name, &help].map(CStr::as_ptr);
    let (add, level, scope) = (ompi.register_variable, LEVEL_USER_BASIC, SCOPE_READ_ONLY);
    // SAFETY: the strings outlive the call, and the storage is never freed.
    let index = unsafe { add(project, framework, own, name, help, TYPE_STRING, 0, 0, 0, level, scope, storage) };
    if index < 0 {
        return None;
    }
    if settings::STOCK_NAMED.iter().any(|named| std::ptr::eq(*named, setting)) {
        for prefix in [[c"opal", c"accelerator", c"rocm"], [c"ompi", c"mpi", c"accelerator_rocm"]] {
            let [project, framework, component] = prefix.map(CStr::as_ptr);
            // SAFETY: the strings outlive the call.
            unsafe { (ompi.register_synonym)(index, project, framework, component, name, 0) };
        }
    }
    // SAFETY: after registration the storage holds a string, or null for an empty one.
    unsafe { (!(*storage).is_null()).then(|| CStr::from_ptr(*storage).to_string_lossy().into()) }
}

pub fn register_all(ompi: &Ompi) {
    let bad_values = settings::ALL.iter().filter_map(|setting| setting.set(&register(ompi, setting)?).err());
    // mpirun passes its arguments and the user's files on in the environment.
    let bad_names =
        std::env::vars_os().filter_map(|(name, _)| settings::check_name(name.to_str()?.strip_prefix("OMPI_MCA_")?));
    for message in bad_values.chain(bad_names) {
        // Every rank has the same settings, as a rule, and one message is enough.
        if super::launch_rank() == 0 {
            crate::report::say(format_args!("{message}"));
        }
    }
}
