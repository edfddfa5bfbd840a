//! Which series of Open MPI this process has.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    V5,
    V6,
}

/// Apart from `Ompi`, since every message asks.
static IS_V6: AtomicBool = AtomicBool::new(false);

impl Release {
    /// `version` is as MPI_Get_library_version starts.
    pub(super) fn of(version: &str) -> Option<Release> {
        let known = [("Open MPI v5.0.", Release::V5), ("Open MPI v6.0.", Release::V6)];
        known.into_iter().find_map(|(start, release)| version.starts_with(start).then_some(release))
    }

    pub(super) fn make_current(self) {
        IS_V6.store(self == Release::V6, Relaxed);
    }

    /// Has meaning once `ompi::get` has succeeded.
    #[inline]
    pub fn current() -> Release {
        if IS_V6.load(Relaxed) { Release::V6 } else { Release::V5 }
    }

    #[inline]
    pub const fn pick<Value: Copy>(self, in_5: Value, in_6: Value) -> Value {
        match self {
            Release::V5 => in_5,
            Release::V6 => in_6,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Release;

    #[test]
    fn only_known_releases_pass() {
        assert_eq!(Release::of("Open MPI v5.0.11"), Some(Release::V5));
        assert_eq!(Release::of("Open MPI v6.0.0rc2"), Some(Release::V6));
        for version in ["Open MPI v4.1.6", "Open MPI v5.1.0", "Open MPI v6.1.0a1", "MPICH Version: 4.2"] {
            assert_eq!(Release::of(version), None, "{version}");
        }
    }
}
