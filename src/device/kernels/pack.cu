/* The datatype kernel (see pack.rs). */
#include "layout.h"

KERNEL(pack_copy, PackArgs) {
    FORGET_PEER_DATA();
    pack_part(&args, BLOCK, BLOCKS);
}
