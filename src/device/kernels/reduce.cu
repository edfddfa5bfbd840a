/* The reduction kernel (see reduce.rs). */
#include "combine.h"
#include "signal.h"

typedef struct {
    ReduceShape shape;
    u64 inputs[MOST_OPERANDS];
    u64 outputs[MOST_OPERANDS]; /* zero: none. With segments, the output, offset and bytes of each */
    Signal signal;
} ReduceArgs;

KERNEL(reduce, ReduceArgs) {
    BLOCK_SHARED(Operands, operands);
    ReduceShape shape = args.shape;
    u32 part = BLOCK, parts = BLOCKS, first = 0;
    u64 offset = 0;
    if (shape.segment_count > 0) {
        first = 3 * (BLOCK % shape.segment_count), part = BLOCK / shape.segment_count, parts = BLOCKS / shape.segment_count;
        offset = args.outputs[first + 1], shape.bytes = args.outputs[first + 2];
    }
    FORGET_PEER_DATA();
    for (u32 k = THREAD; k < shape.input_count; k += THREADS) operands->inputs[k] = SPAN(args.inputs[k] + offset, shape.bytes);
    for (u32 k = THREAD; k < shape.output_count; k += THREADS)
        operands->outputs[k] = args.outputs[first + k] ? SPAN(args.outputs[first + k], shape.bytes) : 0;
    for (u32 k = 0; part == 0 && k < shape.input_count; k++) READS(args.inputs[k] + offset, shape.bytes);
    for (u32 k = 0; part == 0 && k < shape.output_count; k++) WRITES(args.outputs[first + k], shape.bytes);
    BARRIER();
    reduce_part(shape, operands, part, parts);
    BARRIER();
    signal_end(args.signal);
}
