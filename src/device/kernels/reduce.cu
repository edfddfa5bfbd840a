/* The reduction kernel (see reduce.rs). */
#include "combine.h"
#include "signal.h"

typedef struct {
    ReduceShape shape;
    u64 inputs[MOST_OPERANDS];
    u64 outputs[MOST_OPERANDS]; /* zero: none */
    Signal signal;
} ReduceArgs;

KERNEL(reduce, ReduceArgs) {
    BLOCK_SHARED(Operands, operands);
    FORGET_PEER_DATA();
    for (u32 k = THREAD; k < args.shape.input_count; k += THREADS) operands->inputs[k] = SPAN(args.inputs[k], args.shape.bytes);
    for (u32 k = THREAD; k < args.shape.output_count; k += THREADS)
        operands->outputs[k] = args.outputs[k] ? SPAN(args.outputs[k], args.shape.bytes) : 0;
    for (u32 k = 0; BLOCK == 0 && k < args.shape.input_count; k++) READS(args.inputs[k], args.shape.bytes);
    for (u32 k = 0; BLOCK == 0 && k < args.shape.output_count; k++) WRITES(args.outputs[k], args.shape.bytes);
    BARRIER();
    reduce_part(args.shape, operands, BLOCK, BLOCKS);
    BARRIER();
    signal_end(args.signal);
}
