//! Whether an idle copy kernel should wait for another message. Waiting saves a launch when one comes, but the
//! application's device synchronise waits too, so it goes on only while it mostly pays.

use crate::settings;
use std::time::{Duration, Instant};

const MOST_CREDIT: u32 = 16;
/// A wait in vain costs the application about as much as this many launches.
const MISS_COST: u32 = 4;
const MOST_SKIPPED: u32 = 128;

pub struct Linger {
    credit: u32,
    /// Without credit, one pause in this many is a trial.
    trial_interval: u32,
    skipped: u32,
}

impl Default for Linger {
    fn default() -> Self {
        Linger { credit: MOST_CREDIT / 2, trial_interval: 1, skipped: 0 }
    }
}

impl Linger {
    /// Asked each time the kernel runs out of work.
    pub fn should_wait(&mut self) -> bool {
        let should_wait = self.is_due();
        self.skipped = if should_wait { 0 } else { self.skipped + 1 };
        should_wait
    }

    /// What `should_wait` will answer next.
    pub fn is_due(&self) -> bool {
        self.credit > 0 || self.skipped + 1 >= self.trial_interval
    }

    pub fn record(&mut self, message_came_in_time: bool) {
        self.credit =
            if message_came_in_time { MOST_CREDIT.min(self.credit + 1) } else { self.credit.saturating_sub(MISS_COST) };
        if self.credit == 0 {
            self.trial_interval = MOST_SKIPPED.min(2 * self.trial_interval);
        } else if self.credit == MOST_CREDIT {
            self.trial_interval = 1;
        }
    }
}

/// Launches that wait this long show a GPU so full that a device synchronise waits for the application's own kernels.
const FULL_GPU_DELAY: Duration = Duration::from_micros(200);

/// How long launches have lately waited for room on the GPU. A kernel that was slow to get in is worth keeping longer.
#[derive(Default)]
pub struct LaunchDelay {
    /// Since when the latest launch has had a job, and no earlier kernel before it.
    due_at: Option<Instant>,
    recent: Duration,
}

impl LaunchDelay {
    pub fn linger_ns(&self) -> u64 {
        let earned = (2 * self.recent.as_micros() as u64).min(settings::BUSY_LINGER_US.get());
        earned.max(settings::LINGER_US.get()) * 1000
    }

    pub fn is_gpu_full(&self) -> bool {
        self.recent >= FULL_GPU_DELAY
    }

    pub fn note_launch(&mut self) {
        (self.due_at, self.recent) = (None, self.recent * 3 / 4);
    }

    /// Only a launch that is seen waiting counts, so time that the rank spends outside MPI does not.
    pub fn note_still_waiting(&mut self) {
        self.recent = self.recent.max(self.due_at.get_or_insert_with(Instant::now).elapsed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the pauses it waits through in vain, and how many with success.
    fn misses_and_hits(linger: &mut Linger, pauses: impl Iterator<Item = bool>) -> (usize, usize) {
        let waited: Vec<bool> =
            pauses.filter(|is_short| linger.should_wait().then(|| linger.record(*is_short)).is_some()).collect();
        let hits = waited.iter().filter(|is_short| **is_short).count();
        (waited.len() - hits, hits)
    }

    #[test]
    fn a_slow_launch_lengthens_the_wait_up_to_the_limit_and_is_forgotten() {
        let (mut delay, usual) = (LaunchDelay::default(), settings::LINGER_US.get() * 1000);
        delay.note_launch();
        delay.note_still_waiting();
        std::thread::sleep(Duration::from_micros(settings::BUSY_LINGER_US.get()));
        assert_eq!(delay.linger_ns(), usual);
        delay.note_still_waiting();
        assert_eq!(delay.linger_ns(), settings::BUSY_LINGER_US.get() * 1000);
        (0..100).for_each(|_| delay.note_launch());
        assert_eq!(delay.linger_ns(), usual);
    }

    #[test]
    fn a_stream_of_messages_survives_rare_long_pauses() {
        assert_eq!(misses_and_hits(&mut Linger::default(), (1..=1000).map(|pause| pause % 50 != 0)), (20, 980));
    }

    #[test]
    fn a_loop_that_synchronises_is_seldom_delayed_and_a_later_stream_is_noticed() {
        let mut linger = Linger::default();
        let (misses, _) = misses_and_hits(&mut linger, (0..3000).map(|pause| pause % 3 != 0));
        assert!(misses < 50, "{misses}");
        let (_, hits) = misses_and_hits(&mut linger, (0..1000).map(|_| true));
        assert!(hits >= 1000 - MOST_SKIPPED as usize, "{hits}");
    }
}
