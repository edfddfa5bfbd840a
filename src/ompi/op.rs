//! Which predefined operators and datatypes the reduction kernel serves.

use super::Ompi;
use super::ob1::Datatype;
use crate::engine::reduce::{Element, Operator, Reduction};
use crate::loaded;
use libloading::os::unix::Library;
use rustc_hash::FxHashMap;
use std::sync::OnceLock;

const OPERATORS: [(&str, Operator); 13] = [
    ("sum", Operator::Sum),
    ("prod", Operator::Product),
    ("max", Operator::Maximum),
    ("min", Operator::Minimum),
    ("land", Operator::And),
    ("lor", Operator::Or),
    ("lxor", Operator::Xor),
    ("band", Operator::BitAnd),
    ("bor", Operator::BitOr),
    ("bxor", Operator::BitXor),
    ("maxloc", Operator::MaxLocation),
    ("minloc", Operator::MinLocation),
    ("replace", Operator::Replace),
];

/// Datatypes, and the element that each is by its size: Fortran's sizes are the build's choice.
const FAMILIES: [(&str, &[(usize, Element)]); 8] = {
    use Element::*;
    [
        (
            "char signed_char short int long long_long_int int8_t int16_t int32_t int64_t aint offset count \
             integer integer1 integer2 integer4 integer8 logical logical1 logical2 logical4 logical8",
            &[(1, I8), (2, I16), (4, I32), (8, I64)],
        ),
        (
            "byte character unsigned_char unsigned_short unsigned unsigned_long unsigned_long_long \
             uint8_t uint16_t uint32_t uint64_t c_bool cxx_bool",
            &[(1, U8), (2, U16), (4, U32), (8, U64)],
        ),
        ("short_float float double real real2 real4 real8 dblprec", &[(2, F16), (4, F32), (8, F64)]),
        (
            "c_complex c_float_complex c_double_complex cxx_cplex cxx_dblcplex cplex dblcplex complex8 complex16",
            &[(8, ComplexF32), (16, ComplexF64)],
        ),
        ("short_int 2int long_int", &[(6, I16I32), (8, I32I32), (12, I64I32)]),
        ("float_int double_int", &[(8, F32I32), (12, F64I32)]),
        ("2integer", &[(8, I32I32), (16, I64I64)]),
        ("2real 2dblprec", &[(8, F32F32), (16, F64F64)]),
    ]
};

impl Ompi {
    /// A predefined handle. A program that names one may hold the object itself, which then hides the library's.
    pub fn handle(&self, symbol: &str) -> Option<usize> {
        loaded::symbol(&Library::this(), symbol).or_else(|| self.symbol(symbol)).map(|address| address as usize)
    }

    /// `None` for a user's operator and for MPI_NO_OP.
    pub fn operator(&self, op: usize) -> Option<Operator> {
        static HANDLES: OnceLock<[Option<usize>; OPERATORS.len()]> = OnceLock::new();
        let handles = HANDLES.get_or_init(|| OPERATORS.map(|(name, _)| self.handle(&format!("ompi_mpi_op_{name}"))));
        handles.iter().position(|handle| *handle == Some(op)).map(|index| OPERATORS[index].1)
    }

    /// `None` for a derived type, and for floats of more than 8 bytes.
    pub fn element(&self, datatype: usize) -> Option<Element> {
        static ELEMENTS: OnceLock<FxHashMap<usize, Element>> = OnceLock::new();
        let identify = |name: &str, sizes: &[(usize, Element)]| {
            let handle = self.handle(&format!("ompi_mpi_{name}"))?;
            // SAFETY: the symbol is a datatype.
            let size = unsafe { (*(handle as *const Datatype)).size };
            sizes.iter().find(|(known, _)| *known == size).map(|(_, element)| (handle, *element))
        };
        let elements = ELEMENTS.get_or_init(|| {
            let named = FAMILIES.iter().flat_map(|(names, sizes)| names.split(' ').map(move |name| (name, sizes)));
            named.filter_map(|(name, sizes)| identify(name, sizes)).collect()
        });
        elements.get(&datatype).copied()
    }

    /// `None` if the kernel cannot do it.
    pub fn reduction(&self, op: usize, datatype: usize) -> Option<Reduction> {
        Reduction::new(self.operator(op)?, self.element(datatype)?)
    }
}
