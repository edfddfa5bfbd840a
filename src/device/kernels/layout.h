/* Copies between two layouts. Each thread takes a word of the packed stream and works out where it lies at either end.
 * The structs are those of src/engine/layout/side.rs. */
#define MOST_LEVELS 5
#define LEAF_GRAINS 1
#define LEAF_TREE 2

typedef struct { u64 item_bytes, stride; } Level;

/* A tree's entry repeats an item: plain bytes, or a list of further entries. */
typedef struct {
    u64 packed_start, displacement;
    Level level;
    u32 first_child, children;
} Entry;

typedef struct {
    Level levels[MOST_LEVELS];
    u32 depth, leaf;
    u64 leaf_size; /* the bytes of a grain, or the entries at the root of the tree */
    u64 table_alignment, table, address, offset;
} Side;

typedef struct {
    Side to, from;
    u64 bytes, word_bytes;
} PackArgs;

/* A GPU has no divider, and its 64-bit routine is several times longer. */
DEVICE_FN u64 divide(u64 dividend, u64 divisor) {
    return (dividend | divisor) >> 32 ? dividend / divisor : (u32)dividend / (u32)divisor;
}

/* Returns the displacement of the item that holds `offset`, which becomes an offset into that item. */
DEVICE_FN u64 enter_item(Level level, u64 *offset) {
    const u64 item = divide(*offset, level.item_bytes);
    *offset -= item * level.item_bytes;
    return item * level.stride;
}

DEVICE_FN u64 search_tree(u64 table, u32 entries, u64 offset) {
    u64 displacement = 0;
    for (u32 first = 0; entries > 0;) {
        for (; entries > 1; entries -= entries / 2)
            if (AT(Entry, table + (first + entries / 2) * sizeof(Entry))->packed_start <= offset) first += entries / 2;
        const Entry entry = *AT(Entry, table + first * sizeof(Entry));
        offset -= entry.packed_start;
        displacement += entry.displacement + enter_item(entry.level, &offset);
        first = entry.first_child, entries = entry.children;
    }
    return displacement + offset;
}

DEVICE_FN u64 address_of(const Side *side, u64 offset) {
    u64 address = side->address;
    offset += side->offset;
    /* A constant bound lets the compiler unroll the loop and leave the arguments in constant memory. */
    for (u32 level = 0; level < MOST_LEVELS; level++)
        if (level < side->depth) address += enter_item(side->levels[level], &offset);
    if (side->leaf == LEAF_TREE) return address + search_tree(side->table, (u32)side->leaf_size, offset);
    if (side->leaf == LEAF_GRAINS) {
        const Level grains = {side->leaf_size, sizeof(u64)};
        const u64 place = side->table + enter_item(grains, &offset);
        address += *AT(u64, place);
    }
    return address + offset;
}

/* The share of the block that has `part`. */
DEVICE_FN void pack_part(const PackArgs *args, u32 part, u32 parts) {
    const u64 word = args->word_bytes, step = (u64)parts * THREADS * word;
    if (part == 0) READS(address_of(&args->from, 0), args->bytes), WRITES(address_of(&args->to, 0), args->bytes);
    for (u64 offset = ((u64)part * THREADS + THREAD) * word; offset < args->bytes; offset += step) {
        const u64 from = address_of(&args->from, offset), to = address_of(&args->to, offset);
        if (word == 16) *AT(u128, to) = *AT(u128, from);
        else if (word == 8) *AT(u64, to) = *AT(u64, from);
        else if (word == 4) *AT(u32, to) = *AT(u32, from);
        else if (word == 2) *AT(u16, to) = *AT(u16, from);
        else *AT(u8, to) = *AT(u8, from);
    }
}
