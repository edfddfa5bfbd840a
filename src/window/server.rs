//! Serves active messages on this rank's device memory, from MPI's progress loop.
//!
//! An operation that fails still takes part in each of its messages, so that the origin gets the error and does not hang.

use super::message::{Header, Opcode, Payload};
use super::reduce::Operand;
use super::staging::Staging;
use crate::ompi::abi::SUCCESS;
use crate::ompi::coll::Retained;
use crate::ompi::osc::{Comm, Data, Listener, Requests, Type, end_job};
use crate::stats;
use std::ffi::c_int;

/// What an operation waits for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Description,
    /// An earlier accumulate from the same origin.
    Turn,
    Operand,
    Transfer,
    Reply,
    Done,
}

/// It is boxed, since MPI reads its reply.
struct Operation {
    header: Header,
    comm: Comm,
    stage: Stage,
    requests: Requests,
    /// The description, and later the result of an accumulate.
    staging: Option<Staging>,
    datatype: Option<(Type, Retained)>,
    operand: Option<Operand>,
    reply: c_int,
}

impl Operation {
    fn new(header: Header, comm: Comm) -> Box<Operation> {
        stats::ACTIVE_MESSAGES.add(1);
        let (stage, mut requests) = (Stage::Description, Requests::default());
        let staging = requests.record(Staging::new(Type::byte(), header.description_bytes));
        let mut new =
            Operation { header, comm, stage, requests, staging, datatype: None, operand: None, reply: SUCCESS };
        new.receive(new.staged(), Payload::Description);
        Box::new(new)
    }

    fn staged(&self) -> Option<Data> {
        // SAFETY: the staging is kept until the operation's requests have completed.
        self.staging.as_ref().map(|staging| unsafe { staging.data() })
    }

    /// `None` after an error.
    fn target(&self) -> Option<Data> {
        let datatype = self.datatype.as_ref().filter(|_| self.requests.error.is_none())?.0;
        // SAFETY: the origin has found it to be in the window.
        Some(unsafe { Data::new(self.header.address, self.header.count, datatype) })
    }

    fn send(&mut self, data: Option<Data>, payload: Payload) {
        let data = data.unwrap_or_else(|| Data::sink().emptied());
        self.requests.send(data, self.header.origin, self.header.tag(payload), self.comm);
    }

    fn receive(&mut self, into: Option<Data>, payload: Payload) {
        self.requests.receive(into.unwrap_or_else(Data::sink), self.header.origin, self.header.tag(payload), self.comm);
    }

    fn begin(&mut self) -> Stage {
        if let Some(description) = self.staging.take().filter(|_| self.requests.error.is_none()) {
            // SAFETY: the origin sent a description.
            self.datatype = self.requests.record(unsafe { Type::from_description(&description.data()) });
        }
        match self.header.opcode {
            Opcode::PUT => self.receive(self.target(), Payload::Operand),
            Opcode::GET => self.send(self.target(), Payload::Result),
            _ => return Stage::Turn,
        }
        Stage::Transfer
    }

    /// Goes one stage further if it can.
    fn advance(&mut self, has_turn: bool) -> Option<()> {
        self.stage = match self.requests.test().then_some(self.stage)? {
            Stage::Description => self.begin(),
            Stage::Turn if has_turn => {
                if let Some(target) = self.target() {
                    self.operand = self.requests.record(Operand::reserve(&self.header, &target));
                }
                // SAFETY: the operand is kept until it has arrived.
                self.receive(self.operand.as_ref().map(|operand| unsafe { operand.data() }), Payload::Operand);
                Stage::Operand
            }
            Stage::Operand => {
                if let Some((operand, target)) = self.operand.take().zip(self.target()) {
                    self.staging = self.requests.record(operand.apply(&self.header, &target)).flatten();
                }
                if self.header.wants_result != 0 {
                    self.send(self.staged(), Payload::Result);
                }
                Stage::Transfer
            }
            Stage::Transfer => {
                self.reply = self.requests.error.unwrap_or(SUCCESS);
                // SAFETY: the operation stays in its box until the send has completed.
                let reply = unsafe { Data::of_value(&mut self.reply) };
                self.send(Some(reply), Payload::Reply);
                Stage::Reply
            }
            Stage::Reply => Stage::Done,
            Stage::Turn | Stage::Done => return None,
        };
        Some(())
    }
}

pub struct Server {
    comm: Comm,
    listener: Listener<Header>,
    /// Oldest first.
    #[expect(clippy::vec_box, reason = "MPI holds addresses in an operation")]
    operations: Vec<Box<Operation>>,
    /// In a pass over the operations, the origins that have an earlier accumulate still to apply.
    blocked: Vec<c_int>,
}

impl Server {
    pub fn new(comm: Comm, listener: Listener<Header>) -> Server {
        Server { comm, listener, operations: Vec::new(), blocked: Vec::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.operations.is_empty() && !self.listener.has_arrived()
    }

    /// Returns whether anything moved.
    pub fn poll(&mut self) -> bool {
        while let Some(header) = self.listener.poll() {
            self.operations.push(Operation::new(header.unwrap_or_else(|code| end_job(code)), self.comm));
        }
        let mut has_moved = false;
        self.blocked.clear();
        self.operations.retain_mut(|operation| {
            let Header { opcode, origin, .. } = operation.header;
            let has_turn = !self.blocked.contains(&origin);
            while operation.advance(has_turn).is_some() {
                has_moved = true;
            }
            if has_turn && operation.stage < Stage::Transfer && !matches!(opcode, Opcode::PUT | Opcode::GET) {
                self.blocked.push(origin);
            }
            operation.stage != Stage::Done
        });
        has_moved
    }
}
