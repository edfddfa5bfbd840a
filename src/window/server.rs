//! Carries out orders on this rank's device memory, from MPI's progress loop.

use super::order::{Message, ORDER_TAG, Order, Task};
use super::reduce::Operand;
use super::staging::Staging;
use crate::ompi::abi::SUCCESS;
use crate::ompi::osc::{Comm, Data, HeldType, Outcome, Requests};
use crate::stats;
use std::ffi::c_int;
use std::slice;

enum Stage {
    AwaitingDescription(Vec<u64>),
    /// An accumulate behind an earlier one from the same origin, or without room for its operand.
    Queued,
    AwaitingOperand(Operand),
    /// With the result of an accumulate.
    Moving {
        _result: Option<Staging>,
    },
    Answering,
    Ended,
}

/// It is boxed, since MPI reads its answer.
struct Job {
    order: Order,
    stage: Stage,
    /// What the stage waits for.
    requests: Requests,
    datatype: Option<HeldType>,
    answer: c_int,
}

impl Job {
    fn new(order: Order, comm: Comm) -> Box<Job> {
        stats::WINDOW_ORDERS.add(1);
        let mut description = vec![0; order.description_bytes.div_ceil(size_of::<u64>())];
        let mut requests = Requests::default();
        // SAFETY: the stage keeps the buffer.
        let buffer = unsafe { Data::of_slice(&mut description) };
        requests.receive(buffer, Some(order.origin), order.tag(Message::Description), comm);
        Box::new(Job {
            order,
            stage: Stage::AwaitingDescription(description),
            requests,
            datatype: None,
            answer: SUCCESS,
        })
    }

    fn target(&self) -> Data {
        let datatype = self.datatype.as_ref().expect("the description has come").get();
        // SAFETY: the origin has found it to be in the window.
        unsafe { Data::new(self.order.address, self.order.count, datatype) }
    }

    /// Whether later accumulates of its origin must wait for it.
    fn holds_up_others(&self) -> bool {
        !matches!(self.order.task, Task::Put | Task::Get)
            && matches!(self.stage, Stage::AwaitingDescription(_) | Stage::Queued | Stage::AwaitingOperand(_))
    }

    fn note(&mut self, outcome: Outcome) {
        self.answer = outcome.err().unwrap_or(self.answer);
    }

    fn send(&mut self, data: Data, message: Message, comm: Comm) {
        self.requests.send(data, self.order.origin, self.order.tag(message), comm);
    }

    fn receive_operand(&mut self, into: Data, comm: Comm) {
        self.requests.receive(into, Some(self.order.origin), self.order.tag(Message::Operand), comm);
    }

    fn begin(&mut self, description: &[u64], comm: Comm) -> Stage {
        // SAFETY: the origin sent a description.
        self.datatype = unsafe { HeldType::from_description(description) };
        match self.order.task {
            Task::Put => self.receive_operand(self.target(), comm),
            Task::Get => self.send(self.target(), Message::Result, comm),
            Task::Accumulate(_) | Task::CompareAndSwap => return Stage::Queued,
        }
        Stage::Moving { _result: None }
    }

    fn apply(&mut self, operand: &Operand, comm: Comm) -> Stage {
        let target = self.target();
        let mut result = None;
        if self.answer == SUCCESS {
            let applied = operand.apply(&self.order, &target).map(|old| result = old);
            self.note(applied);
        }
        if self.order.wants_result {
            self.send(result.as_ref().map_or(target.emptied(), Staging::data), Message::Result, comm);
        }
        Stage::Moving { _result: result }
    }

    /// Goes one stage further if it can.
    fn advance(&mut self, is_held_up: bool, comm: Comm) -> bool {
        let Some(outcome) = self.requests.poll() else { return false };
        self.note(outcome);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::AwaitingDescription(description) => self.begin(&description, comm),
            Stage::Queued => {
                let Some(operand) = (!is_held_up).then(|| Operand::reserve(&self.order, &self.target())).flatten()
                else {
                    self.stage = Stage::Queued;
                    return false;
                };
                self.receive_operand(operand.data(), comm);
                Stage::AwaitingOperand(operand)
            }
            Stage::AwaitingOperand(operand) => self.apply(&operand, comm),
            Stage::Moving { .. } => {
                // SAFETY: the job stays in its box until the send has completed.
                let answer = unsafe { Data::of_slice(slice::from_mut(&mut self.answer)) };
                self.send(answer, Message::Answer, comm);
                Stage::Answering
            }
            Stage::Answering | Stage::Ended => return false,
        };
        true
    }
}

pub struct Server {
    comm: Comm,
    inbox: Box<Order>,
    listener: Requests,
    /// In the order of their arrival.
    #[expect(clippy::vec_box, reason = "MPI holds addresses in a job")]
    jobs: Vec<Box<Job>>,
    /// The origins with an unapplied accumulate so far in a pass over the jobs.
    held_up: Vec<c_int>,
}

impl Server {
    pub fn new(comm: Comm) -> Server {
        let (listener, jobs, held_up) = Default::default();
        let mut server = Server { comm, inbox: Box::new(Order::BLANK), listener, jobs, held_up };
        server.listen();
        server
    }

    fn listen(&mut self) {
        // SAFETY: the receive is cancelled before the box goes, and only orders have this tag.
        let inbox = unsafe { Data::of_slice(slice::from_mut(&mut *self.inbox)) };
        self.listener.receive(inbox, None, ORDER_TAG, self.comm);
    }

    pub fn is_busy(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Returns whether anything moved.
    pub fn poll(&mut self) -> bool {
        while let Some(received) = self.listener.poll() {
            received.expect("an order arrives whole");
            self.jobs.push(Job::new(*self.inbox, self.comm));
            self.listen();
        }
        let mut has_moved = false;
        self.held_up.clear();
        self.jobs.retain_mut(|job| {
            let is_held_up = self.held_up.contains(&job.order.origin);
            while job.advance(is_held_up, self.comm) {
                has_moved = true;
            }
            if !is_held_up && job.holds_up_others() {
                self.held_up.push(job.order.origin);
            }
            !matches!(job.stage, Stage::Ended)
        });
        has_moved
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.listener.cancel();
    }
}
