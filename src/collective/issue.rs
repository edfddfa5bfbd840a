//! An issuer's part of a direct collective that is not ordered: it gives its list to the engine's queue.

use super::plan::{Contribution, Plan};
use super::planner::{Planner, WorkList};
use crate::Lock;
use crate::device::{Error, Result};
use crate::engine::reduce::Reduction;
use crate::engine::steps::{Steps, Work};
use crate::engine::{Completion, Engine, Kernel, Reach, SharedCompletion, StreamKind};
use crate::node::{self, Lease, SharedAddress};
use crate::shm::Posted;
use bytemuck::Zeroable;

/// Kept from one collective to the next, so that none allocates, and a persistent one plans once.
#[derive(Default)]
pub struct Lists {
    work: WorkList,
    completions: Vec<Completion>,
    steps: Steps,
    /// What a persistent collective's work was listed for.
    plan: Option<Plan>,
    contributions: Vec<Contribution>,
    operands: Vec<SharedAddress>,
}

static SPARE_LISTS: Lock<Vec<Lists>> = Lock::new(Vec::new());

pub struct Issue<'a> {
    engine: &'static Engine,
    lists: Lists,
    /// Where a persistent collective keeps them.
    kept: Option<&'a Lock<Lists>>,
    /// For the launches.
    stream: StreamKind,
}

impl<'a> Issue<'a> {
    /// It must be kept until the work has ended.
    pub fn new(engine: &'static Engine, kept: Option<&'a Lock<Lists>>) -> Self {
        let lists =
            kept.map_or_else(|| SPARE_LISTS.lock().pop().unwrap_or_default(), |kept| std::mem::take(&mut *kept.lock()));
        Issue { engine, lists, kept, stream: StreamKind::Main }
    }

    /// Comes before any `follow`, and needs the kernel loaded.
    pub fn follow_default_stream(&mut self) {
        self.stream = StreamKind::Blocking;
    }

    /// Has the GPU wait for earlier work before it starts a reduction. `false` leaves that to the caller.
    pub fn follow(&mut self, earlier: &SharedCompletion) -> bool {
        let kind = if self.stream == StreamKind::Main { StreamKind::Waiting } else { self.stream };
        let is_waiting =
            self.engine.has_loaded(Kernel::Reduce) && node::wait_on_gpu(self.engine, kind, earlier).is_ok();
        self.stream = if is_waiting { kind } else { self.stream };
        is_waiting
    }

    /// Does what may fail without touching any data. Returns the number of rounds.
    pub fn prepare(&mut self, planner: &Planner, reduction: Option<Reduction>) -> Result<usize> {
        let Lists { work, plan, contributions, operands, .. } = &mut self.lists;
        reduction
            .map(|_| self.engine.kernel(Kernel::Reduce))
            .filter(|kernel| !matches!(kernel, Err(Error::Busy)))
            .transpose()?;
        let slots = planner.ranks.iter().map(|rank| rank.slot(planner.number));
        let lasting = slots.clone().map(|slot| Contribution {
            follows_later: 0,
            after: Zeroable::zeroed(),
            ..slot.contribution.get()
        });
        let posted = slots.filter(|_| reduction.is_some()).flat_map(|slot| &slot.operands).map(Posted::get);
        let is_listed = plan.as_ref() == Some(planner.plan)
            && lasting.clone().eq(contributions.iter().copied())
            && posted.clone().eq(operands.iter().copied());
        if !is_listed {
            *plan = None;
            planner.list(reduction, work)?;
            if self.kept.is_some() {
                (*plan, *contributions, *operands) = (Some(planner.plan.clone()), lasting.collect(), posted.collect());
            }
        }
        Ok(work.rounds)
    }

    /// After `prepare`, and the end of the round before. Work may have been queued even if this fails.
    pub fn start(&mut self, plan: &Plan, round: usize) -> Result<()> {
        let (engine, Lists { work, completions, steps, .. }) = (self.engine, &mut self.lists);
        // Copies over different links run side by side.
        let (reach, sharers) =
            (Reach::of(true, plan.pushes), if plan.spans_gpus { work.of_round(round).count() } else { 1 });
        node::note_gpu_use(engine);
        completions.clear();
        // A launch costs more than a short block. Blocks in place must run in their order.
        let is_launch =
            |work: &Work| !matches!(work, Work::Copy { to, from, .. } if to.start().and(from.start()).is_some());
        let are_launches = work.of_round(round).nth(1).is_some() && work.of_round(round).all(|work| is_launch(&work));
        if are_launches && !plan.is_destructive() && engine.kernel(Kernel::Steps).is_ok() {
            // SAFETY: the list holds the mappings, and the ranks keep their buffers until the completion.
            return unsafe { engine.queue_together(self.stream, steps, work.of_round(round)) }
                .map(|completion| completions.push(completion));
        }
        for work in work.of_round(round) {
            // SAFETY: the list holds the mappings, and the ranks keep their buffers until the completions.
            let completion = unsafe {
                match work {
                    Work::Nothing => continue,
                    Work::Copy { to, from, bytes } => match to.start().zip(from.start()) {
                        Some((to, from)) => engine.queue_shared_copy(to, from, bytes, reach, sharers)?,
                        None => engine.queue_pack(to, from, bytes)?,
                    },
                    // Launches end in order.
                    Work::Reduce(args) if engine.has_loaded(Kernel::Reduce) => {
                        engine.queue_reduce(self.stream, args, false).inspect(|_| completions.clear())?
                    }
                    Work::Reduce(args) => {
                        // The CPU gives the same bits as the kernel would. The completion tells that data may have changed.
                        completions.push(engine.submit(StreamKind::Main, |_| Ok(()))?);
                        args.run_on_host(engine)?;
                        continue;
                    }
                }
            };
            completions.push(completion);
        }
        Ok(())
    }

    /// Of the latest round.
    pub fn completions(&self) -> &[Completion] {
        &self.lists.completions
    }
}

impl Drop for Issue<'_> {
    fn drop(&mut self) {
        let mut lists = std::mem::take(&mut self.lists);
        lists.completions.clear();
        if self.kept.is_none() || !lists.work.leases.iter().all(Lease::is_lasting) {
            lists.work.clear();
            lists.plan = None;
        }
        match self.kept {
            Some(kept) => *kept.lock() = lists,
            None => SPARE_LISTS.lock().push(lists),
        }
    }
}
