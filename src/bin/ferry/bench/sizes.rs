//! Message sizes as they are typed: `8,1K:64K,4MiB`.

use std::collections::BTreeSet;
use std::iter::successors;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

/// In bytes, ascending.
#[derive(Clone)]
pub struct Sizes(pub Vec<usize>);

impl FromStr for Sizes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut sizes = BTreeSet::new();
        for item in text.split(',') {
            let (first, last) = item.split_once(':').unwrap_or((item, item));
            let (first, last) = (parse_size(first)?, parse_size(last)?);
            ensure!(first <= last, "the range {item:?} ends before it starts");
            sizes.extend(successors(Some(first), |size| Some(size * 2)).take_while(|&size| size <= last));
        }
        Ok(Self(sizes.into_iter().collect()))
    }
}

/// A size must fit MPI's `int` counts.
fn parse_size(text: &str) -> Result<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let size = size.filter(|size| (1..=1 << 30).contains(size));
    Ok(size.with_context(|| format!("{text:?} is not a size from 1 to 1G, such as 8, 64K or 4M"))? as usize)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Sizes;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranges_double_in_any_spelling(first in 1..1000usize, doublings in 0..10usize, unit in " ?[kK](i?[bB])? ?") {
            let Sizes(sizes) = format!("{first}{unit}:{}{unit}, 3", first << doublings).parse().unwrap();
            let expected = [3].into_iter().chain((0..=doublings).map(|step| first << (10 + step)));
            prop_assert_eq!(sizes, expected.collect::<Vec<_>>());
        }

        #[test]
        fn whatever_is_accepted_can_be_sent(text in "[0-9kMG:,. -]{0,12}") {
            if let Ok(Sizes(sizes)) = text.parse() {
                prop_assert!(sizes[0] > 0 && sizes.is_sorted() && i32::try_from(sizes[sizes.len() - 1]).is_ok());
            }
        }
    }
}
