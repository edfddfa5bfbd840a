//! A strict stand-in for the HIP runtime.
