//! The shared-memory protocols under a model checker, which tries every interleaving and every value that a load may see.
//! Each model also runs with its orderings taken away, and must then fail.

use ferry::collective::slots::{Slots, Stage};
use ferry::engine::ring::will_see_jobs;
use ferry::p2p::descriptor::{Generation, Phase, State};
use ferry::shm::Word;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

#[derive(Default)]
struct Modelled<const IS_ORDERED: bool>(AtomicU64);

impl<const IS_ORDERED: bool> Modelled<IS_ORDERED> {
    fn order(wanted: Ordering) -> Ordering {
        if IS_ORDERED { wanted } else { Relaxed }
    }
}

impl<const IS_ORDERED: bool> Word for Modelled<IS_ORDERED> {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(Self::order(order))
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, Self::order(order));
    }

    fn replace_if(&self, current: u64, new: u64) -> bool {
        self.0.compare_exchange(current, new, Self::order(AcqRel), Self::order(Acquire)).is_ok()
    }

    fn fence(order: Ordering) {
        if IS_ORDERED {
            fence(order);
        }
    }
}

macro_rules! models {
    ($($model:ident fails with $message:literal;)*) => {$(
        mod $model {
            #[test]
            fn holds() {
                loom::model(super::$model::<super::Modelled<true>>);
            }

            #[test]
            #[should_panic(expected = $message)]
            fn fails_without_its_orderings() {
                loom::model(super::$model::<super::Modelled<false>>);
            }
        }
    )*};
}

models! {
    one_rank_claims_a_copy fails with "stale target";
    a_reused_descriptor_misleads_no_receiver fails with "another message's completion";
    a_leaving_kernel_loses_no_job fails with "lost job";
    a_slot_is_not_refilled_while_it_is_read fails with "another collective's contribution";
}

trait Model: Word + Default + Send + Sync + 'static {}
impl<W: Word + Default + Send + Sync + 'static> Model for W {}

/// With a word that stands for the descriptor's other fields.
fn new_descriptor<W: Model>() -> (Arc<(State<W>, W)>, Generation) {
    let descriptor = Arc::new((State(W::default()), W::default()));
    let generation = descriptor.0.begin();
    (descriptor, generation)
}

/// The receiver opens the copy and then takes it back, while the sender tries to buffer the data, or else to copy it.
fn one_rank_claims_a_copy<W: Model>() {
    let (descriptor, generation) = new_descriptor::<W>();
    let theirs = descriptor.clone();
    let receiver = thread::spawn(move || {
        let (state, target) = &*theirs;
        target.store(7, Relaxed);
        state.advance(generation, Phase::Unmatched, Phase::Open)
            && state.advance(generation, Phase::Open, Phase::Claimed)
    });
    let (state, target) = &*descriptor;
    let buffers = state.advance(generation, Phase::Unmatched, Phase::Buffering);
    let copies = state.advance(generation, Phase::Open, Phase::Claimed);
    assert!(!copies || target.load(Relaxed) == 7, "stale target");
    assert_eq!([buffers, copies, receiver.join().unwrap()].iter().filter(|has_won| **has_won).count(), 1);
}

/// The sender runs one message and then the next, without waiting for the receiver of the first.
fn a_reused_descriptor_misleads_no_receiver<W: Model>() {
    let (descriptor, generation) = new_descriptor::<W>();
    let theirs = descriptor.clone();
    let sender = thread::spawn(move || {
        let (state, completion) = &*theirs;
        state.run(generation, || completion.store(1, Relaxed));
        state.run(state.begin(), || completion.store(2, Relaxed));
    });
    let (state, completion) = &*descriptor;
    if state.phase(generation) == Phase::Running {
        let seen = state.read_running(generation, || completion.load(Relaxed));
        assert!(seen.is_none_or(|completion| completion == 1), "another message's completion");
    }
    sender.join().unwrap();
    assert_eq!(state.phase(generation), Phase::Done);
}

/// The kernel's half is as in copy.cu.
fn a_leaving_kernel_loses_no_job<W: Model>() {
    const LAUNCH: u64 = 3;
    let ring = Arc::new([W::default(), W::default()]);
    let theirs = ring.clone();
    let kernel = thread::spawn(move || {
        let [job, leaving] = &*theirs;
        leaving.store(LAUNCH, Relaxed);
        W::fence(SeqCst);
        job.load(Relaxed) != 0
    });
    let [job, leaving] = &*ring;
    job.store(1, Release);
    let launches_again = !will_see_jobs(leaving, LAUNCH);
    assert!(kernel.join().unwrap() || launches_again, "lost job");
}

/// It has one slot, so that every post replaces the last.
#[derive(Default)]
struct Control<W> {
    count: W,
    state: W,
    contribution: W,
}

impl<W: Word> Slots for Control<W> {
    type Word = W;

    fn first(&self) -> u64 {
        0
    }

    fn count(&self) -> &W {
        &self.count
    }

    fn state(&self, _number: u64) -> &W {
        &self.state
    }
}

/// Rank 1 posts for both numbers, and rank 0 for the first. A rank that would have to wait goes no further.
fn a_slot_is_not_refilled_while_it_is_read<W: Model>() {
    let all = Arc::new([Control::<W>::default(), Control::default()]);
    let take_part = |all: &[Control<W>], rank: usize, number: u64| {
        let (own, other) = (&all[rank], &all[1 - rank]);
        own.is_vacant(number, all).then_some(())?;
        own.contribution.store(number + 1, Relaxed);
        own.post(number);
        let has_posted = other.has_posted(number)?;
        assert!(!has_posted || other.contribution.load(Relaxed) == number + 1, "another collective's contribution");
        assert_eq!(has_posted, number == 0, "another collective's contribution, or none");
        own.advance(number, Stage::Left);
        Some(())
    };
    let theirs = all.clone();
    let other = thread::spawn(move || (0..2).try_for_each(|number| take_part(&*theirs, 1, number)));
    if take_part(&*all, 0, 0).is_some() {
        all[0].pass(1);
    }
    other.join().unwrap();
}
