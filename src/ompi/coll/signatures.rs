//! The C signatures of the collectives that ferry serves. Only this file knows how wide a count is.

use super::{Call, Form};
use crate::ompi::Release;
use crate::ompi::abi::{ERR_NOT_AVAILABLE, Object};
use crate::ompi::datatype::Type;
use std::ffi::c_int;
use std::mem::transmute;

/// An `int` in 5.0, which takes the low half of a word, and a `size_t` in 6.0.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Count(usize);

impl From<Count> for usize {
    #[inline]
    fn from(count: Count) -> usize {
        Release::current().pick(count.0 as u32 as usize, count.0)
    }
}

/// ferry passes on no count that is larger than the one it was given.
impl From<usize> for Count {
    fn from(count: usize) -> Count {
        Count(count)
    }
}

/// An array with a number for each rank. In 6.0 they are words, unless the lowest bit of the address is set.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Counts(usize);

impl Counts {
    /// The array holds words in 6.0, and `int`s in 5.0.
    fn of_words() -> bool {
        Release::current() == Release::V6
    }

    /// # Safety
    /// The array is live, and has that rank.
    #[inline]
    pub unsafe fn of(self, rank: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            match Counts::of_words() && self.0 & 1 == 0 {
                true => *(self.0 as *const usize).add(rank),
                false => *((self.0 & !1) as *const c_int).add(rank) as usize,
            }
        }
    }

    /// For the places of MPI_Neighbor_alltoallw, which are words in 5.0 too.
    ///
    /// # Safety
    /// As for `of`.
    pub unsafe fn address_of(self, rank: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { if Counts::of_words() { self.of(rank) } else { *(self.0 as *const usize).add(rank) } }
    }

    /// # Safety
    /// The array is null, or live with that many ranks.
    pub unsafe fn duplicate(self, ranks: usize) -> OwnCounts {
        // SAFETY: the caller's promise.
        (0..if self.0 == 0 { 0 } else { ranks }).map(|rank| unsafe { self.of(rank) }).collect()
    }
}

/// An array of ferry's own, of numbers that the release can hold.
pub enum OwnCounts {
    Ints(Vec<c_int>),
    Words(Vec<usize>),
}

impl FromIterator<usize> for OwnCounts {
    fn from_iter<Numbers: IntoIterator<Item = usize>>(numbers: Numbers) -> OwnCounts {
        match Counts::of_words() {
            true => OwnCounts::Words(numbers.into_iter().collect()),
            false => OwnCounts::Ints(numbers.into_iter().map(|number| number as c_int).collect()),
        }
    }
}

impl OwnCounts {
    /// Valid while `self` lives, even if it moves.
    pub fn lend(&self) -> Counts {
        Counts(match self {
            OwnCounts::Ints(numbers) => numbers.as_ptr() as usize,
            OwnCounts::Words(numbers) => numbers.as_ptr() as usize,
        })
    }
}

pub trait Handler {
    /// Each entry's closure has a type of its own, so each gets a copy of the handler in which its kind and form are
    /// constants. That leaves a host call a few tests.
    ///
    /// # Safety
    /// The arguments are those of a valid MPI call, and `module` is one of ferry's.
    unsafe fn handle(module: *mut Object, arguments: impl Fn() -> (Call, Form)) -> c_int;
}

/// Each row has a place among a table's blocking functions, and names the fields of `Call` that come before the communicator.
macro_rules! signatures {
    ($($place:literal $kind:ident($($field:ident: $type:ty),*);)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
        pub enum Kind { ReduceLocal, $($kind),* }

        /// Each kind, in order, and its place. The other two forms follow in the same order.
        pub const PLACES: [(Kind, usize); 23] = [(Kind::ReduceLocal, 66), $((Kind::$kind, $place)),*];

        /// The blocking, non-blocking and persistent entries of a kind.
        pub(super) fn entries<H: Handler>(kind: Kind) -> [usize; 3] {
            match kind {
                $(Kind::$kind => {
                    #[inline(always)]
                    #[allow(clippy::too_many_arguments, reason = "they are MPI's")]
                    unsafe fn call($($field: $type,)* comm: usize) -> Call {
// SAFETY: Open MPI has checked the call.
                        Call { $($field: $field.into(),)* ..unsafe { Call::new(Kind::$kind, comm) } }
                    }
                    unsafe extern "C" fn blocking<H: Handler>($($field: $type,)* comm: usize, module: *mut Object) -> c_int {
                        // SAFETY: Open MPI has checked the call.
                        unsafe { H::handle(module, move || (call($($field,)* comm), Form::Blocking)) }
                    }
                    unsafe extern "C" fn nonblocking<H: Handler>(
                        $($field: $type,)* comm: usize, request: *mut usize, module: *mut Object,
                    ) -> c_int {
                        // SAFETY: as above.
                        unsafe { H::handle(module, move || (call($($field,)* comm), Form::Nonblocking { request })) }
                    }
                    unsafe extern "C" fn persistent<H: Handler>(
                        $($field: $type,)* comm: usize, info: usize, request: *mut usize, module: *mut Object,
                    ) -> c_int {
                        // SAFETY: as above.
                        unsafe { H::handle(module, move || (call($($field,)* comm), Form::Persistent { info, request })) }
                    }
                    [blocking::<H> as *const (), nonblocking::<H> as _, persistent::<H> as _].map(|entry| entry as usize)
                })*
                Kind::ReduceLocal => [reduce_local::<H> as *const () as usize, 0, 0],
            }
        }

        /// # Safety
        /// `function` is null or `module`'s entry for this kind and form, and the call is valid.
        #[inline(always)]
        pub(super) unsafe fn invoke(function: usize, module: *mut Object, call: &Call, form: Form) -> c_int {
            type Module = *mut Object;
            // SAFETY: the caller's promise.
            unsafe {
                match (call.kind, form) {
                    _ if function == 0 => ERR_NOT_AVAILABLE,
                    $((Kind::$kind, Form::Blocking) => {
                        transmute::<usize, unsafe extern "C" fn($($type,)* usize, Module) -> c_int>(function)(
                            $(call.$field.into(),)* call.comm, module,
                        )
                    }
                    (Kind::$kind, Form::Nonblocking { request }) => {
                        transmute::<usize, unsafe extern "C" fn($($type,)* usize, *mut usize, Module) -> c_int>(function)(
                            $(call.$field.into(),)* call.comm, request, module,
                        )
                    }
                    (Kind::$kind, Form::Persistent { info, request }) => {
                        transmute::<usize, unsafe extern "C" fn($($type,)* usize, usize, *mut usize, Module) -> c_int>(function)(
                            $(call.$field.into(),)* call.comm, info, request, module,
                        )
                    })*
                    (Kind::ReduceLocal, _) => transmute::<usize, ReduceLocal>(function)(
                        call.send, call.receive, call.count.into(), call.datatype, call.op, module,
                    ),
                }
            }
        }
    };
}

signatures! {
    2 Allreduce(send: usize, receive: usize, count: Count, datatype: Type, op: usize);
    11 Reduce(send: usize, receive: usize, count: Count, datatype: Type, op: usize, root: c_int);
    12 ReduceScatter(send: usize, receive: usize, counts: Counts, datatype: Type, op: usize);
    13 ReduceScatterBlock(send: usize, receive: usize, count: Count, datatype: Type, op: usize);
    14 Scan(send: usize, receive: usize, count: Count, datatype: Type, op: usize);
    8 Exscan(send: usize, receive: usize, count: Count, datatype: Type, op: usize);
    7 Bcast(receive: usize, count: Count, datatype: Type, root: c_int);
    0 Allgather(send: usize, send_count: Count, send_type: Type, receive: usize, count: Count, datatype: Type);
    3 Alltoall(send: usize, send_count: Count, send_type: Type, receive: usize, count: Count, datatype: Type);
    1 Allgatherv(
        send: usize, send_count: Count, send_type: Type, receive: usize, counts: Counts, places: Counts, datatype: Type
    );
    4 Alltoallv(
        send: usize, send_counts: Counts, send_places: Counts, send_type: Type,
        receive: usize, counts: Counts, places: Counts, datatype: Type
    );
    5 Alltoallw(
        send: usize, send_counts: Counts, send_places: Counts, send_types: usize,
        receive: usize, counts: Counts, places: Counts, datatypes: usize
    );
    9 Gather(send: usize, send_count: Count, send_type: Type, receive: usize, count: Count, datatype: Type, root: c_int);
    10 Gatherv(
        send: usize, send_count: Count, send_type: Type,
        receive: usize, counts: Counts, places: Counts, datatype: Type, root: c_int
    );
    15 Scatter(send: usize, send_count: Count, send_type: Type, receive: usize, count: Count, datatype: Type, root: c_int);
    16 Scatterv(
        send: usize, send_counts: Counts, send_places: Counts, send_type: Type,
        receive: usize, count: Count, datatype: Type, root: c_int
    );
    6 Barrier();
    51 NeighborAllgather(send: usize, send_count: Count, send_type: Type, receive: usize, count: Count, datatype: Type);
    52 NeighborAllgatherv(
        send: usize, send_count: Count, send_type: Type, receive: usize, counts: Counts, places: Counts, datatype: Type
    );
    53 NeighborAlltoall(send: usize, send_count: Count, send_type: Type, receive: usize, count: Count, datatype: Type);
    54 NeighborAlltoallv(
        send: usize, send_counts: Counts, send_places: Counts, send_type: Type,
        receive: usize, counts: Counts, places: Counts, datatype: Type
    );
    55 NeighborAlltoallw(
        send: usize, send_counts: Counts, send_places: Counts, send_types: usize,
        receive: usize, counts: Counts, places: Counts, datatypes: usize
    );
}

type ReduceLocal = unsafe extern "C" fn(usize, usize, Count, Type, usize, *mut Object) -> c_int;

unsafe extern "C" fn reduce_local<H: Handler>(
    send: usize,
    receive: usize,
    count: Count,
    datatype: Type,
    op: usize,
    module: *mut Object,
) -> c_int {
    // SAFETY: Open MPI has checked the call.
    let blank = unsafe { Call::new(Kind::ReduceLocal, 0) };
    let call = move || Call { send, receive, count: count.into(), datatype, op, ..blank };
    // SAFETY: Open MPI has checked the call.
    unsafe { H::handle(module, move || (call(), Form::Blocking)) }
}
