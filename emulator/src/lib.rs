//! A strict stand-in for the HIP runtime. docs/emulator.md has its settings.
//!
//! `api` holds the exported functions; the other modules are the machine behind them.
//!
//! Its conventions come from reading ROCm's sources, and have not been compared with an AMD GPU.
//!
//! A program can also choose the calls that fail as it runs. It passes `ferry_emulator_intercept` a
//! `bool (*)(const char *function)`, which is asked before every call.
//! It can also ask `int64_t ferry_emulator_call_count(const char *function)`.
//!
//! # ROCm versions
//!
//! | | 5 | 6 | 7 |
//! |---|---|---|---|
//! | Memory type of host, device, managed memory | 0, 1, 4 | 1, 2, 3 | 1, 2, 3 |
//! | The only flag that `hipIpcOpenMemHandle` takes | 0 | 1 | 1 |
//! | `hipPointerGetAttributes` on plain host memory | error | type 0 | type 0, on null too |
//! | Last error | set by every call | set by every call | failures stay until read |
//! | A new allocation at an old address has the old IPC handle | no | no | yes |
//! | `hipIpcCloseMemHandle` | aborts if nothing has waited for a copy that used the mapping | waits for the device | waits for the device |
//! | hiprtc without `--offload-arch` | fails | fails | works |
//! | `hipStreamWaitEvent` on an interprocess event blocks the host | yes | yes | no |
//! | A call on a stream that `hipStreamDestroy` has ended | error | error | aborts |
//!
//! # What it checks
//!
//! **Memory**
//! - The CPU gets SIGSEGV on a device address. With a large BAR it still does on pool, imported and freed memory.
//! - A copy or fill that leaves its allocation is an error. New memory starts with a page of 0xA5, not zeros.
//! - Registered memory has another address for kernels, which `hipHostGetDevicePointer` gives.
//! - Freed addresses are reused at once; buffer ids never are. `BUFFER_ID` and `RANGE_SIZE` are 4 bytes wide.
//! - `hipMemGetInfo` and out-of-memory errors count all processes of the job.
//! - `hipDeviceReset` ends the device's allocations, imports, streams, events and modules, and the pinned and registered
//!   host memory that was set up while it was current. A dead handle gives an error.
//!
//! **Streams**
//! - Work runs later, on the stream's own thread. The null stream takes turns with the blocking streams of its device.
//! - `hipMemcpy` within one device and `hipMemset` return before they are done. An asynchronous copy blocks on pageable memory.
//! - A capture is invalidated by the calls that HIP forbids beside it, by thread and mode.
//! - `hipFree` and the loading of a module wait for all streams of the device; releasing host memory waits for all devices.
//! - Work that runs after its memory was freed aborts the process with a message.
//!
//! **IPC**
//! - A handle opens at the base of the allocation, and opens are counted.
//! - Pool, managed, host and imported memory cannot be exported. An export of VMM memory aborts the process.
//! - An open fails in the exporter, in another job, after the exporter's free, and when the owning device is no peer, or hidden without `OPENS_HIDDEN`.
//! - A VMM chunk gives a file descriptor only if it was made with that handle type. Before ROCm 7.14, asking for its handle aborts the process.
//! - A mapping keeps freed memory alive and counted.
//!
//! **Kernels**
//!
//! The build compiles `src/device/kernels/*.cu` for the host, with `emulator/include/host_dialect.h` in place of
//! `portable.h`, so a name that is added to one belongs in the other too. A launch keeps its grid but has at most 4 threads in
//! a block. They are fibers that switch at `BARRIER` and `YIELD`, in an order that varies between blocks and launches.
//!
//! These abort the process with the kernel, block, thread and address:
//! - `SPAN` or `AT` on pageable memory, on the host's address of registered memory, past the end of an allocation, or on another device without peer access.
//! - A misaligned `AT`, and on a Radeon any access to another device.
//! - Threads of a block that wait at different barriers.
//!
//! # What it cannot show
//!
//! - Speed, and the effect of priorities and compute-unit masks.
//! - Missing fences, stale caches, and races between threads that really run at once.
//! - A kernel that strays outside a `SPAN` that was itself legal.
//! - Whether a kernel compiles for a GPU. hiprtc returns a placeholder, every module offers every kernel, and a program's own
//!   kernels do not run.
//! - Streams that block each other because they share a hardware queue.
//! - The migration of managed memory.
//! - That ROCm 7 has hiprtc in a library of its own. Textures are absent, and graphs come only from captures.
//!
//! A program that was linked against a real ROCm asks for symbol versions. The emulator defines them when it is linked with
//! LLD, Rust's default on x86-64. With GNU ld the program runs too, after a warning from the loader.

mod api;
mod call;
mod capture;
mod device;
mod error;
mod event;
mod grid;
mod handles;
mod job;
mod kernel;
mod ledger;
mod links;
mod memory;
mod reservation;
mod settings;
mod stream;
