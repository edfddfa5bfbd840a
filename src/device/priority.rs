//! The priority of ferry's streams and the compute units set aside for them: what a device allows, and what is chosen.

use crate::{explain, settings, warn};
use std::fmt;
use std::ops::RangeInclusive;

#[derive(Clone, Debug)]
pub struct StreamLimits {
    /// The lowest number is the most urgent, and an application's streams usually have 0.
    pub priorities: RangeInclusive<i32>,
    pub most_units: u32,
    pub unit_step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamChoice {
    pub priority: i32,
    /// Zero shares all units with the application.
    pub units: u32,
}

impl StreamLimits {
    fn valid_priorities(&self) -> String {
        match (self.priorities.start(), self.priorities.end()) {
            (only, last) if only == last => format!("only {only}"),
            (first, last) => format!("{first} (most urgent) to {last}"),
        }
    }

    fn valid_units(&self) -> String {
        match (self.most_units, self.unit_step) {
            (0, _) => "only 0".into(),
            (most, 1) => format!("0 to {most}"),
            (most, step) => format!("0 to {most} in steps of {step}"),
        }
    }
}

impl fmt::Display for StreamLimits {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "stream_priority takes {}, compute_units {}", self.valid_priorities(), self.valid_units())
    }
}

impl StreamChoice {
    /// What the parameters ask for. A request that the device cannot meet gets a message, and the default.
    pub fn within(limits: &StreamLimits, ordinal: i32) -> StreamChoice {
        let most_urgent = *limits.priorities.start();
        let (mut priority, mut units) =
            (settings::STREAM_PRIORITY.level().unwrap_or(most_urgent), settings::COMPUTE_UNITS.get() as u32);
        if !limits.priorities.contains(&priority) {
            let valid = limits.valid_priorities();
            warn!(
                "accelerator_ferry_stream_priority is {priority}, but device {ordinal} takes {valid}. Using {most_urgent}."
            );
            priority = most_urgent;
        }
        if units > limits.most_units || !units.is_multiple_of(limits.unit_step) {
            let valid = limits.valid_units();
            warn!("accelerator_ferry_compute_units is {units}, but device {ordinal} takes {valid}. Using 0.");
            units = 0;
        }
        static EXPLAINED: std::sync::Once = std::sync::Once::new();
        EXPLAINED.call_once(|| explain!("streams have priority {priority} and {units} compute units of their own"));
        StreamChoice { priority, units }
    }

    /// A bit for each of `all` units. The last ones are taken, so that an application can mask them off by a count.
    pub fn mask(self, all: u32) -> Vec<u32> {
        let mut words = vec![0; all.div_ceil(32) as usize];
        (all - self.units..all).for_each(|unit| words[unit as usize / 32] |= 1 << (unit % 32));
        words
    }
}

#[cfg(test)]
mod tests {
    use super::StreamChoice;

    #[test]
    fn a_mask_has_the_last_units() {
        assert_eq!(StreamChoice { priority: 0, units: 10 }.mask(104), [0, 0, 0xc000_0000, 0xff]);
        assert_eq!(StreamChoice { priority: 0, units: 32 }.mask(32), [u32::MAX]);
    }
}
