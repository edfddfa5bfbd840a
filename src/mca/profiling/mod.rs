//! MPI functions in which Open MPI touches a buffer before it calls any component. The preloaded library defines them.
//!
//! Each passes its call on to the next definition. Only if that is Open MPI's own does ferry look at the buffers, so a
//! profiler sees the application's arguments, and its PMPI call comes back here. So does Fortran's.

mod copies;
mod files;
mod info;
mod next;
mod packing;

use super::guard;
use crate::ompi::abi::MPI_ERR_OTHER;
use files::{Access, Direction::*, Timing::*};
use next::{Argument, Next};
use packing::Places;
use std::ffi::c_int;

macro_rules! define {
    ($prefix:literal $name:literal $suffix:literal $count:ty, ($($argument:ident $(: $type:ty)?),*) $serve:expr) => {
        const _: () = {
            #[allow(dead_code, reason = "a few functions have no count")]
            type Count = $count;
            #[unsafe(export_name = concat!($prefix, $name, $suffix))]
            unsafe extern "C" fn function($($argument: define!(@type $($type)?)),*) -> c_int {
                static NEXT: Next = Next::new(concat!($prefix, $name, $suffix));
                let fits_int = true $(&& $argument.fits_int())*;
                // SAFETY: the row has the standard's signature, and the function that serves it.
                guard(MPI_ERR_OTHER, || unsafe { NEXT.call(&[$($argument.word()),*], fits_int, $serve) })
            }
        };
    };
    (@type) => { usize };
    (@type $type:ty) => { $type };
}

/// An argument without a type is a word. A name after `and` has a form with large counts too.
macro_rules! interpose {
    ($($name:literal $(and $large:literal)? ($($arguments:tt)*) => $serve:expr;)*) => {$(
        interpose!(@row $name [$($large)?] ($($arguments)*) $serve);
    )*};
    (@row $name:literal [$($large:literal)?] $arguments:tt $serve:expr) => {
        define!("MPI_" $name "" c_int, $arguments $serve);
        define!("PMPI_" $name "" c_int, $arguments $serve);
        $(define!("MPI_" $name $large i64, $arguments $serve); define!("PMPI_" $name $large i64, $arguments $serve);)?
    };
}

/// A row ends in the place of its buffer among the arguments.
macro_rules! interpose_files {
    ($($read:literal $write:literal $arguments:tt => $timing:ident, $data:literal;)*) => {
        interpose! {$(
            $read and "_c" $arguments => |call| files::serve(call, Read, Access { timing: $timing, data: $data });
            $write and "_c" $arguments => |call| files::serve(call, Write, Access { timing: $timing, data: $data });
        )*}
    };
}

interpose! {
    "Pack" and "_c" (data, count: Count, datatype, packed, size: Count, position, comm) => |call| packing::native(call, Places { data: 0, packed: 3 });
    "Unpack" and "_c" (packed, size: Count, position, data, count: Count, datatype, comm) => |call| packing::native(call, Places { data: 3, packed: 0 });
    "Pack_external" and "_c" (format, data, count: Count, datatype, packed, size, position) => |call| packing::external(call, Places { data: 1, packed: 4 });
    "Unpack_external" and "_c" (format, packed, size, position, data, count: Count, datatype) => |call| packing::external(call, Places { data: 4, packed: 1 });
    "Sendrecv_replace" and "_c"
        (data, count: Count, datatype, to: c_int, to_tag: c_int, from: c_int, from_tag: c_int, comm, status) => packing::replace;
    "Isendrecv_replace" and "_c"
        (data, count: Count, datatype, to: c_int, to_tag: c_int, from: c_int, from_tag: c_int, comm, request) => packing::replace;
    "Comm_dup_with_info" (comm, info, new) => info::refuse_bad_key;
    "Comm_idup_with_info" (comm, info, new, request) => info::refuse_bad_key;
    "Comm_set_info" (comm, info) => info::refuse_bad_key;
    "Comm_split_type" (comm, kind: c_int, key: c_int, info, new) => info::refuse_bad_key;
    "File_read_all_end" (file, data, status) => files::end;
    "File_read_at_all_end" (file, data, status) => files::end;
    "File_read_ordered_end" (file, data, status) => files::end;
    "File_write_all_end" (file, data, status) => files::end;
    "File_write_at_all_end" (file, data, status) => files::end;
    "File_write_ordered_end" (file, data, status) => files::end;
}

interpose_files! {
    "File_read" "File_write" (file, data, count: Count, datatype, status) => InPieces, 1;
    "File_read_all" "File_write_all" (file, data, count: Count, datatype, status) => Blocking, 1;
    "File_read_shared" "File_write_shared" (file, data, count: Count, datatype, status) => Blocking, 1;
    "File_read_ordered" "File_write_ordered" (file, data, count: Count, datatype, status) => Blocking, 1;
    "File_iread" "File_iwrite" (file, data, count: Count, datatype, request) => Nonblocking, 1;
    "File_iread_all" "File_iwrite_all" (file, data, count: Count, datatype, request) => Nonblocking, 1;
    "File_iread_shared" "File_iwrite_shared" (file, data, count: Count, datatype, request) => Nonblocking, 1;
    "File_read_all_begin" "File_write_all_begin" (file, data, count: Count, datatype) => Split, 1;
    "File_read_ordered_begin" "File_write_ordered_begin" (file, data, count: Count, datatype) => Split, 1;
    "File_read_at" "File_write_at" (file, offset, data, count: Count, datatype, status) => InPieces, 2;
    "File_read_at_all" "File_write_at_all" (file, offset, data, count: Count, datatype, status) => Blocking, 2;
    "File_iread_at" "File_iwrite_at" (file, offset, data, count: Count, datatype, request) => Nonblocking, 2;
    "File_iread_at_all" "File_iwrite_at_all" (file, offset, data, count: Count, datatype, request) => Nonblocking, 2;
    "File_read_at_all_begin" "File_write_at_all_begin" (file, offset, data, count: Count, datatype) => Split, 2;
}
