//! The coll framework: calls as plain values, the modules beneath ferry's, and requests.

pub mod comm;
pub mod preference;
pub mod request;
mod signatures;
pub mod table;

pub use comm::{Group, Retained, degrees, neighbors};
pub use request::{OwnRequest, Start, Status, StockRequest};
pub use signatures::{Counts, Handler, Kind, OwnCounts};
pub use table::{CollComponent, Stock, framework_version, module_class};

use super::Ompi;
use super::abi::SUCCESS;
use super::datatype::Type;
use std::ffi::c_int;

pub const IN_PLACE: usize = 1;
/// The roots that the ranks in the root's group of an intercommunicator give.
pub const ROOT: c_int = -4;
pub const PROC_NULL: c_int = -2;
pub const MPI_ERR_NO_MEM: c_int = 39;

/// An error is an MPI or an OPAL code.
pub type Outcome<Value = ()> = Result<Value, c_int>;

pub fn checked(code: c_int) -> Outcome {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}

/// The component is dropped at registration unless Open MPI is known.
#[inline]
pub fn mpi() -> &'static Ompi {
    super::get().expect("the component was registered")
}

impl Kind {
    #[inline]
    pub fn reduces(self) -> bool {
        self <= Kind::Exscan
    }

    #[inline]
    pub fn is_among_neighbors(self) -> bool {
        self >= Kind::NeighborAllgather
    }

    pub fn scatters(self) -> bool {
        matches!(self, Kind::ReduceScatter | Kind::ReduceScatterBlock)
    }
}

/// `request` is where the caller wants the request's handle.
#[derive(Clone, Copy)]
pub enum Form {
    Blocking,
    Nonblocking { request: *mut usize },
    Persistent { info: usize, request: *mut usize },
}

/// The arguments of any collective. Those that its kind lacks are zero.
#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub comm: usize,
    pub send: usize,
    /// Also the buffer of a broadcast.
    pub receive: usize,
    pub count: usize,
    pub counts: Counts,
    pub datatype: Type,
    pub send_count: usize,
    pub send_type: Type,
    /// The other lists of the v and w collectives. The last two are addresses of arrays of datatypes.
    pub places: Counts,
    pub send_counts: Counts,
    pub send_places: Counts,
    pub datatypes: usize,
    pub send_types: usize,
    pub op: usize,
    pub root: c_int,
}

impl Call {
    /// # Safety
    /// A datatype that the call is not given is never asked about.
    #[inline]
    pub unsafe fn new(kind: Kind, comm: usize) -> Call {
        // SAFETY: every field is a number or an address, and the first kind is zero.
        Call { kind, comm, ..unsafe { std::mem::zeroed() } }
    }

    /// MPI_BYTE, MPI_PACKED, MPI_BOR and MPI_UINT16_T.
    fn predefined() -> [usize; 4] {
        static HANDLES: std::sync::OnceLock<[usize; 4]> = std::sync::OnceLock::new();
        let find = |name| mpi().handle(name).expect("MPI's predefined handles are exported");
        *HANDLES.get_or_init(|| ["ompi_mpi_byte", "ompi_mpi_packed", "ompi_mpi_op_bor", "ompi_mpi_uint16_t"].map(find))
    }

    /// A call on `count` bytes from each rank, whose reduction is their bitwise or.
    pub fn on_bytes(kind: Kind, comm: usize, send: usize, receive: usize, count: usize) -> Call {
        let (datatype, send_type, op) = (Type::byte(), Type::byte(), Call::predefined()[2]);
        // SAFETY: it has both datatypes.
        Call { send, receive, count, datatype, send_count: count, send_type, op, ..unsafe { Call::new(kind, comm) } }
    }
}

impl Type {
    pub fn byte() -> Type {
        Type(Call::predefined()[0])
    }

    pub fn uint16() -> Type {
        Type(Call::predefined()[3])
    }

    pub fn packed() -> Type {
        Type(Call::predefined()[1])
    }
}
