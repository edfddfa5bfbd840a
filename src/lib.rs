//! MCA components that make a stock Open MPI GPU-aware.
