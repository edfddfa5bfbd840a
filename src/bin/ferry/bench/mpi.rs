//! The MPI calls of the benchmarks and the self-test, from an Open MPI that is loaded at run time.

pub mod collectives;
pub mod types;
pub mod window;

use ferry::device::Stream;
use std::ffi::{CString, c_char};
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::gpu::Span;

/// Open MPI's handles are pointers, and the predefined ones are the addresses of exported objects.
pub type Handle = *mut c_void;

/// Declares the table of calls, each of which returns an error code.
macro_rules! calls {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        #[derive(Clone)]
        struct Calls {
            $($field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Calls {
            fn load(library: &Library) -> Result<Self> {
                // SAFETY: the signatures are the MPI standard's, and the library is never unloaded.
                Ok(Self { $($field: *unsafe { library.get($name.as_bytes()) }?,)* })
            }
        }
    };
}

calls! {
    init = "MPI_Init"(*mut c_void, *mut c_void);
    finalize = "MPI_Finalize"();
    comm_rank = "MPI_Comm_rank"(Handle, *mut c_int);
    comm_size = "MPI_Comm_size"(Handle, *mut c_int);
    send = "MPI_Send"(u64, c_int, Handle, c_int, c_int, Handle);
    recv = "MPI_Recv"(u64, c_int, Handle, c_int, c_int, Handle, *mut c_void);
    isend = "MPI_Isend"(u64, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    irecv = "MPI_Irecv"(u64, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    sendrecv = "MPI_Sendrecv"(u64, c_int, Handle, c_int, c_int, u64, c_int, Handle, c_int, c_int, Handle, *mut c_void);
    info_create = "MPI_Info_create"(*mut Handle);
    info_set = "MPI_Info_set"(Handle, *const c_char, *const c_char);
    info_length = "MPI_Info_get_valuelen"(Handle, *const c_char, *mut c_int, *mut c_int);
    comm_dup = "MPI_Comm_dup_with_info"(Handle, Handle, *mut Handle);
    comm_info = "MPI_Comm_get_info"(Handle, *mut Handle);
    type_subarray = "MPI_Type_create_subarray"(c_int, *const c_int, *const c_int, *const c_int, c_int, Handle, *mut Handle);
    type_indexed_block = "MPI_Type_create_indexed_block"(c_int, c_int, *const c_int, Handle, *mut Handle);
    type_commit = "MPI_Type_commit"(*mut Handle);
    type_free = "MPI_Type_free"(*mut Handle);
    waitall = "MPI_Waitall"(c_int, *mut Handle, *mut c_void);
    allreduce = "MPI_Allreduce"(u64, u64, c_int, Handle, Handle, Handle);
    iallreduce = "MPI_Iallreduce"(u64, u64, c_int, Handle, Handle, Handle, *mut Handle);
    reduce = "MPI_Reduce"(u64, u64, c_int, Handle, Handle, c_int, Handle);
    reduce_scatter = "MPI_Reduce_scatter_block"(u64, u64, c_int, Handle, Handle, Handle);
    scan = "MPI_Scan"(u64, u64, c_int, Handle, Handle, Handle);
    bcast = "MPI_Bcast"(u64, c_int, Handle, c_int, Handle);
    allgather = "MPI_Allgather"(u64, c_int, Handle, u64, c_int, Handle, Handle);
    gather = "MPI_Gather"(u64, c_int, Handle, u64, c_int, Handle, c_int, Handle);
    alltoall = "MPI_Alltoall"(u64, c_int, Handle, u64, c_int, Handle, Handle);
    wait = "MPI_Wait"(*mut Handle, *mut c_void);
    win_create = "MPI_Win_create"(u64, usize, c_int, Handle, Handle, *mut Handle);
    win_fence = "MPI_Win_fence"(c_int, Handle);
    win_free = "MPI_Win_free"(*mut Handle);
    put = "MPI_Put"(u64, c_int, Handle, c_int, usize, c_int, Handle, Handle);
    get = "MPI_Get"(u64, c_int, Handle, c_int, usize, c_int, Handle, Handle);
    accumulate = "MPI_Accumulate"(u64, c_int, Handle, c_int, usize, c_int, Handle, Handle, Handle);
}

#[derive(Clone)]
pub struct Mpi {
    pub rank: usize,
    pub size: usize,
    calls: Calls,
    world: Handle,
    byte: Handle,
    double: Handle,
    word: Handle,
    max: Handle,
    sum: Handle,
    no_info: Handle,
}

/// One of the messages of [`Mpi::exchange`].
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub data: Span<'a>,
    pub peer: usize,
    pub tag: c_int,
}

/// The most messages in one [`Mpi::exchange`].
pub const MOST_MESSAGES: usize = 64;

fn words(span: Span) -> c_int {
    (span.bytes / 4) as c_int
}

fn check(code: c_int) -> Result<()> {
    ensure!(code == 0, "an MPI call failed with error {code}");
    Ok(())
}

impl Mpi {
    pub fn start(libmpi: &Path) -> Result<Self> {
        // SAFETY: this is Open MPI's library, loaded as linking with it would.
        let library = unsafe { Library::open(Some(libmpi), RTLD_NOW | RTLD_GLOBAL) };
        let library = ManuallyDrop::new(library.context("cannot load Open MPI's library")?);
        // SAFETY: only the symbol's address is taken.
        let handle = |name: &str| unsafe { library.get::<Handle>(name.as_bytes()) }.map(|symbol| symbol.into_raw());
        let (calls, world) = (Calls::load(&library)?, handle("ompi_mpi_comm_world")?);
        let (mut rank, mut size) = (0, 0);
        // SAFETY: MPI_Init takes null arguments, and the other two write one int each.
        unsafe {
            check((calls.init)(null_mut(), null_mut()))?;
            check((calls.comm_rank)(world, &mut rank))?;
            check((calls.comm_size)(world, &mut size))?;
        }
        Ok(Self {
            rank: rank as usize,
            size: size as usize,
            calls,
            world,
            byte: handle("ompi_mpi_byte")?,
            double: handle("ompi_mpi_double")?,
            word: handle("ompi_mpi_uint32_t")?,
            max: handle("ompi_mpi_op_max")?,
            sum: handle("ompi_mpi_op_sum")?,
            no_info: handle("ompi_mpi_info_null")?,
        })
    }

    /// The same calls, on a communicator that is ordered on the stream.
    pub fn ordered_on(&self, stream: Stream) -> Result<Mpi> {
        let (calls, key, value) = (&self.calls, c"ferry_stream".as_ptr(), CString::new(stream.0.to_string())?);
        let (mut info, mut world, mut has_key) = (null_mut(), null_mut(), 0);
        // SAFETY: each handle is made before it is used, and the places outlive the calls.
        unsafe {
            check((calls.info_create)(&mut info))?;
            check((calls.info_set)(info, key, value.as_ptr()))?;
            check((calls.comm_dup)(self.world, info, &mut world))?;
            check((calls.comm_info)(world, &mut info))?;
            check((calls.info_length)(info, key, &mut 0, &mut has_key))?;
        }
        ensure!(has_key != 0, "ferry_stream has been dropped; accelerator_ferry_verbose=1 says why");
        Ok(Mpi { world, ..self.clone() })
    }

    pub fn finish(self) -> Result<()> {
        // SAFETY: MPI was started, and no call can follow.
        check(unsafe { (self.calls.finalize)() })
    }

    pub fn send(&self, data: Span, peer: usize) -> Result<()> {
        // SAFETY: a span lies in a live buffer.
        check(unsafe { (self.calls.send)(data.address, data.bytes as c_int, self.byte, peer as c_int, 0, self.world) })
    }

    pub fn receive(&self, data: Span, peer: usize) -> Result<()> {
        let (count, peer) = (data.bytes as c_int, peer as c_int);
        // SAFETY: a span lies in a live buffer, and MPI_STATUS_IGNORE is null.
        check(unsafe { (self.calls.recv)(data.address, count, self.byte, peer, 0, self.world, null_mut()) })
    }

    /// MPI_Sendrecv to the next rank, and from the one before.
    pub fn shift(&self, to: Span, from: Span) -> Result<()> {
        let [next, previous] = [1, self.size - 1].map(|step| ((self.rank + step) % self.size) as c_int);
        let (count, byte, world) = (to.bytes.min(from.bytes) as c_int, self.byte, self.world);
        // SAFETY: both spans are live, and that long.
        check(unsafe {
            (self.calls.sendrecv)(
                from.address,
                count,
                byte,
                next,
                0,
                to.address,
                count,
                byte,
                previous,
                0,
                world,
                null_mut(),
            )
        })
    }

    /// MPI_Irecv for each of `receives`, MPI_Isend for each of `sends`, and MPI_Waitall.
    pub fn exchange(&self, receives: &[Message], sends: &[Message]) -> Result<()> {
        let mut requests = [null_mut(); MOST_MESSAGES];
        let requests = &mut requests[..receives.len() + sends.len()];
        let receives = receives.iter().map(|message| (self.calls.irecv, message));
        let calls = receives.chain(sends.iter().map(|message| (self.calls.isend, message)));
        for ((call, &Message { data, peer, tag }), request) in calls.zip(requests.iter_mut()) {
            // SAFETY: the spans outlive the wait below.
            check(unsafe {
                call(data.address, data.bytes as c_int, self.byte, peer as c_int, tag, self.world, request)
            })?;
        }
        // SAFETY: every request was started, and MPI_STATUSES_IGNORE is null.
        check(unsafe { (self.calls.waitall)(requests.len() as c_int, requests.as_mut_ptr(), null_mut()) })
    }

    /// The largest of the ranks' values.
    pub fn maximum(&self, value: f64) -> Result<f64> {
        let mut largest = 0.0;
        let (from, to) = (&raw const value as u64, &raw mut largest as u64);
        // SAFETY: both point to one double.
        check(unsafe { (self.calls.allreduce)(from, to, 1, self.double, self.max, self.world) })?;
        Ok(largest)
    }
}
