//! Long device messages between nodes. They travel as a few host messages at a time, from and to pinned memory, so the
//! network uses whatever protocol is fastest for host data while the GPU copies the pieces before and after.

mod lanes;
mod transfer;

pub use transfer::{Plan, Transfer};

use crate::ompi::Ompi;
use lanes::Lanes;

/// The second message in one direction hides the start and the end of the first.
const MOST_PER_PEER: usize = 2;

/// Whoever waits for a transfer.
pub trait Owner {
    /// The same for all transfers with one process.
    fn peer(&self) -> usize;
    /// A transfer has its memory, and is about to start. False puts that off.
    fn announce(&self, plan: &Plan) -> bool;
}

/// Each peer's oldest transfer in either direction always runs, and a receiver hears of one only once the sender runs
/// it. So no transfer waits for a third rank.
pub struct Pipeline<Request> {
    waiting: Vec<(Request, Transfer)>,
    running: Vec<(Request, Transfer)>,
    may_admit: bool,
    lanes: Lanes,
    serial: u16,
}

impl<Request: Owner> Pipeline<Request> {
    pub const fn new() -> Self {
        Pipeline { waiting: Vec::new(), running: Vec::new(), may_admit: false, lanes: Lanes::new(), serial: 0 }
    }

    pub fn add(&mut self, request: Request, transfer: Transfer) {
        self.waiting.push((request, transfer));
        self.may_admit = true;
    }

    /// Returns whether anything has moved. `end` gets each transfer that is done.
    pub fn advance(&mut self, ompi: &Ompi, mut end: impl FnMut(Request, &Transfer)) -> bool {
        if std::mem::take(&mut self.may_admit) {
            self.admit();
        }
        let has_moved = self.running.iter_mut().map(|(_, transfer)| transfer.advance(ompi)).fold(false, |a, b| a | b);
        for (request, mut transfer) in self.running.extract_if(.., |(_, transfer)| transfer.is_done()) {
            transfer.lane.take().into_iter().for_each(|lane| self.lanes.give_back(lane));
            self.may_admit = true;
            end(request, &transfer);
        }
        has_moved
    }

    fn admit(&mut self) {
        let mut index = 0;
        while let Some((request, transfer)) = self.waiting.get_mut(index) {
            let is_alike =
                |other: &&(Request, Transfer)| other.0.peer() == request.peer() && other.1.is_send == transfer.is_send;
            let ahead = self.running.iter().filter(is_alike).count();
            if ahead < MOST_PER_PEER {
                let gpu = transfer.buffer.device().map(|device| device.gpu);
                transfer.lane = gpu.and_then(|gpu| self.lanes.take(gpu, transfer.plan.piece_bytes, ahead == 0));
                if transfer.is_send {
                    transfer.plan.serial = self.serial;
                }
                if gpu.is_some() == transfer.lane.is_some() && request.announce(&transfer.plan) {
                    self.serial = self.serial.wrapping_add(1);
                    self.running.push(self.waiting.remove(index));
                    continue;
                }
                transfer.lane.take().into_iter().for_each(|lane| self.lanes.give_back(lane));
                self.may_admit |= ahead == 0;
            }
            index += 1;
        }
    }
}
