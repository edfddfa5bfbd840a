//! What an origin asks of a target whose memory it does not touch itself.
//!
//! The order is followed by the description of the target's datatype and by the operand. The target sends back the result
//! and then an MPI error code. Each is a message with a tag of its own, so device data goes as any device message does.

use std::ffi::c_int;

/// The most orders of one rank, in one window, that are unanswered at a time.
pub const SLOTS: usize = 256;
pub const ORDER_TAG: c_int = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, i32)]
pub enum Task {
    Put,
    Get,
    /// With the operator's number.
    Accumulate(c_int),
    /// The operand is the new value, then the one to compare with.
    CompareAndSwap,
}

#[derive(Clone, Copy)]
pub enum Message {
    Description = 1,
    Operand,
    Result,
    Answer,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Order {
    pub task: Task,
    pub origin: c_int,
    pub slot: u16,
    pub wants_result: bool,
    pub address: usize,
    pub count: usize,
    pub description_bytes: usize,
    pub operand_bytes: usize,
}

impl Order {
    pub const BLANK: Order = Order {
        task: Task::Put,
        origin: 0,
        slot: 0,
        wants_result: false,
        address: 0,
        count: 0,
        description_bytes: 0,
        operand_bytes: 0,
    };

    pub fn tag(&self, message: Message) -> c_int {
        c_int::from(self.slot) * Message::Answer as c_int + message as c_int
    }
}
