//! Active messages: what an origin asks of a target whose memory it does not touch itself.
//!
//! The header is followed by the description of the target's datatype and by the operand. The target sends back the result
//! and then an MPI error code. Each is an MPI message with a tag of its own, so device data goes as any device message does.

use bytemuck::{Pod, Zeroable};
use std::ffi::c_int;

/// The most active messages of one rank, in one window, that await a reply at a time.
pub const SLOTS: usize = 256;
pub const HEADER_TAG: c_int = 0;

/// One of the constants, or for an accumulate the number of its operator.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Opcode(pub c_int);

impl Opcode {
    pub const PUT: Opcode = Opcode(-1);
    pub const GET: Opcode = Opcode(-2);
    /// The operand is the new value, then the one to compare with.
    pub const COMPARE_AND_SWAP: Opcode = Opcode(-3);
}

pub enum Payload {
    Description = 1,
    Operand,
    Result,
    Reply,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub opcode: Opcode,
    pub origin: c_int,
    pub slot: c_int,
    pub wants_result: c_int,
    pub address: usize,
    pub count: usize,
    pub description_bytes: usize,
    pub operand_bytes: usize,
}

impl Header {
    pub fn tag(&self, payload: Payload) -> c_int {
        self.slot * Payload::Reply as c_int + payload as c_int
    }
}
