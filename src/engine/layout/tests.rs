use super::*;
use proptest::prelude::*;

fn blocks(displacement: isize, count: usize, stride: isize, bytes: usize) -> Part {
    Part { displacement, count, stride, item: Item::Bytes(bytes) }
}

/// The displacement of every byte, in packed order.
fn spell_out(parts: &[Part], origin: isize, bytes: &mut Vec<isize>) {
    for part in parts {
        for start in (0..part.count as isize).map(|index| origin + part.displacement + index * part.stride) {
            match &part.item {
                Item::Bytes(length) => bytes.extend(start..start + *length as isize),
                Item::List(inner) => spell_out(inner, start, bytes),
            }
        }
    }
}

/// Small numbers, so that blocks often touch and levels often continue each other.
fn lists(unit: usize) -> impl Strategy<Value = Vec<Part>> {
    let list =
        move |item: BoxedStrategy<Item>| {
            let count = prop_oneof![1 => Just(0), 30 => 1..4usize];
            let part = (-4..5isize, count, -3..7isize, item).prop_map(move |(displacement, count, stride, item)| {
                Part { displacement: displacement * unit as isize, count, stride: stride * unit as isize, item }
            });
            prop_oneof![3 => prop::collection::vec(part.clone(), 1), 1 => prop::collection::vec(part, 2..4)]
        };
    let bytes = prop_oneof![9 => 1..4usize, 1 => Just(23)].prop_map(move |units| Item::Bytes(units * unit)).boxed();
    list(
        (0..6).fold(bytes.clone(), |item, _| {
            prop_oneof![1 => bytes.clone(), 3 => list(item).prop_map(Item::List)].boxed()
        }),
    )
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn a_layout_has_the_bytes_of_its_description(
        parts in prop_oneof![lists(1), lists(4)], extent in -8..24isize, count in 1..4usize, cuts: [prop::sample::Index; 2],
    ) {
        let mut expected = Vec::new();
        (0..count as isize).for_each(|index| spell_out(&parts, index * extent, &mut expected));
        let layout = Layout::new(parts, extent);
        prop_assert_eq!(count * layout.size, expected.len());
        let (Some(lowest), Some(highest)) = (expected.iter().min(), expected.iter().max()) else { return Ok(()) };
        prop_assert_eq!(layout.bounds(count), *lowest..highest + 1);
        prop_assert!(!layout.is_contiguous(count) || expected.iter().copied().eq(layout.bounds(count)));

        let shared = Side { address: layout.side.address.wrapping_sub(*lowest as usize), table: 1, ..layout.side };
        let check = |span_bytes| shared.table_bytes_if_within(expected.len(), span_bytes);
        prop_assert!(check(layout.bounds(count).len()).is_some_and(|bytes| bytes <= layout.table().len()));
        prop_assert!(shared.leaf != LEAF_BYTES || check(layout.bounds(count).len() - 1).is_none());

        let [one, other] = cuts.map(|cut| cut.index(expected.len() + 1));
        for packed in [0..expected.len(), one.min(other)..one.max(other)] {
            let walked = layout.blocks(packed.clone()).flat_map(|(start, length)| start..start + length as isize);
            prop_assert_eq!(&walked.collect::<Vec<_>>(), &expected[packed.clone()]);
            let word = layout.side.skip(packed.start).trimmed(packed.len()).word_bytes(packed.len());
            let is_word = |bytes: &[isize]| bytes[0] % word as isize == 0 && bytes.iter().copied().eq(bytes[0]..bytes[0] + word as isize);
            prop_assert!(expected[packed].chunks(word).all(is_word));
        }
    }
}

#[test]
fn regular_types_have_no_table() {
    let column = Layout::new(vec![blocks(16, 1_000_000, 128, 64)], 127_999_941);
    assert_eq!(column.table().len(), 0);
    assert_eq!(column.side.trimmed(column.size).levels(), [Level { item_bytes: 64, stride: 128 }]);
    assert_eq!(column.side.trimmed(column.size).word_bytes(column.size), 16);

    let rows =
        Part { displacement: 0, count: 256, stride: 256 * 2048, item: Item::List(vec![blocks(8, 256, 2048, 8)]) };
    assert_eq!(Layout::new(vec![rows], 1 << 27).side.levels(), [Level { item_bytes: 8, stride: 2048 }]);
    assert!(Layout::new(vec![blocks(40, 5, 8, 8)], 40).is_contiguous(7));
}

#[test]
fn equal_blocks_need_no_search_and_long_ones_stay_whole() {
    let scattered = Layout::new((0..1000).map(|index| blocks(index * index * 16, 1, 0, 8)).collect(), 0);
    assert_eq!((scattered.side.leaf, scattered.table().len()), (LEAF_GRAINS, 8000));
    let mixed = Layout::new(vec![blocks(0, 1, 0, 4), blocks(8, 1_000_000, 24, 16)], 0);
    assert_eq!((mixed.side.leaf, mixed.table().len()), (LEAF_TREE, 80));
}
