//! The reduction of 16-bit floats on the host, among any number of ranks. It gives the bits that the kernel does.

use crate::engine::reduce::{Element, Operator, Reduction, Scan};
use half::{bf16, f16};

const NAN: u16 = 0x7fff;
const LANES: usize = 256;

/// `shares` has one of `count` elements from each rank, in their order. A total replaces the first, and the results of a
/// scan replace all.
pub fn reduce(reduction: Reduction, scan: Scan, shares: &mut [u16], count: usize) {
    let is_half = reduction.element() == Element::F16;
    let widen = |bits| if is_half { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() };
    let narrow = |value: f32| match is_half {
        _ if value.is_nan() => NAN,
        true => f16::from_f32(value).to_bits(),
        false => bf16::from_f32(value).to_bits(),
    };
    let combine = |total: f32, next: f32| match reduction.operator() {
        Operator::Sum => total + next,
        Operator::Product => total * next,
        Operator::Maximum if next > total => next,
        Operator::Minimum if next < total => next,
        _ => total,
    };
    for start in (0..count).step_by(LANES) {
        let (lanes, mut totals) = (start..count.min(start + LANES), [0.0; LANES]);
        for (rank, share) in shares.chunks_exact_mut(count).enumerate() {
            for (bits, total) in share[lanes.clone()].iter_mut().zip(&mut totals) {
                let before =
                    std::mem::replace(total, if rank == 0 { widen(*bits) } else { combine(*total, widen(*bits)) });
                *bits = match scan {
                    Scan::None => *bits,
                    Scan::Inclusive => narrow(*total),
                    Scan::Exclusive => narrow(before),
                };
            }
        }
        if scan == Scan::None {
            shares[lanes].iter_mut().zip(totals).for_each(|(bits, total)| *bits = narrow(total));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::reduce::ReduceArgs;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_host_and_the_kernel_give_the_same_bits(
            mut shares in prop::collection::vec(any::<u16>(), 3 * 300),
            operator in prop::sample::select(&[Operator::Sum, Operator::Product, Operator::Maximum, Operator::Minimum][..]),
            element in prop::sample::select(&[Element::F16, Element::BF16][..]),
        ) {
            let (reduction, mut by_kernel) = (Reduction::new(operator, element).unwrap(), shares.clone());
            let start = by_kernel.as_mut_ptr() as usize;
            let operands = [0, 600, 1200].map(|offset| start + offset);
            // SAFETY: each is 300 elements of the vector.
            unsafe { ReduceArgs::new(reduction, Scan::Inclusive, 300, operands, operands).run_in_host_memory() };
            reduce(reduction, Scan::Inclusive, &mut shares, 300);
            prop_assert_eq!(shares, by_kernel);
        }
    }
}
