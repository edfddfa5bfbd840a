//! Meetings of the hosts within a direct collective.

use super::series::Control;
use super::wait_for;
use std::sync::atomic::Ordering::{Acquire, Release};

pub struct Meetings<'a> {
    ranks: &'a [Control],
    /// The set of the ranks that take part.
    members: u64,
    own: usize,
    number: u64,
    count: u64,
    answers: u64,
}

impl<'a> Meetings<'a> {
    pub fn new(ranks: &'a [Control], members: impl Iterator<Item = usize>, own: usize, number: u64) -> Self {
        Meetings { ranks, members: members.fold(0, |set, rank| set | 1 << rank), own, number, count: 0, answers: 0 }
    }

    /// `None` on all ranks if any cannot go on. A rank is at most one meeting ahead, so it shows its last two answers.
    pub async fn meet(&mut self, can_go_on: bool) -> Option<()> {
        let own = &self.ranks[self.own].slot(self.number).meetings;
        (self.count, self.answers) = (self.count + 1, (self.answers & 1) << 1 | u64::from(can_go_on));
        own.store(self.count << 2 | self.answers, Release);
        let mut can_all = true;
        for (_, rank) in self.ranks.iter().enumerate().filter(|(rank, _)| self.members >> rank & 1 == 1) {
            let reached = || Some(rank.slot(self.number).meetings.load(Acquire)).filter(|word| word >> 2 >= self.count);
            let word = wait_for(reached).await;
            can_all &= word >> ((word >> 2) - self.count).min(1) & 1 == 1;
        }
        can_all.then_some(())
    }
}
