//! Messages to the user, on stderr.

use std::io::Write;

/// Writes one whole line at once, so that the lines of ranks do not mix.
pub fn say(message: std::fmt::Arguments) {
    // There is nowhere to report that stderr is closed.
    let _ = std::io::stderr().write_all(format!("ferry: {message}\n").as_bytes());
}

/// A problem that the user must hear of. Said once in a process, however often it happens.
#[macro_export]
macro_rules! warn {
    ($($message:tt)*) => {{
        static SAID: std::sync::Once = std::sync::Once::new();
        SAID.call_once(|| $crate::report::say(format_args!($($message)*)));
    }};
}

/// What was selected, or why a buffer left the fast path. Said only under `verbose`.
#[macro_export]
macro_rules! explain {
    ($($message:tt)*) => {
        if $crate::settings::VERBOSE.is_on() {
            $crate::report::say(format_args!($($message)*));
        }
    };
}
