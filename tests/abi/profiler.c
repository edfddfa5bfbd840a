/* Stands in for a profiler's libraries, and prints each range that has ended. NVTX's numbers are from its own header. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static const char *names[1 << 16];
static _Atomic uint64_t count;

uint64_t roctxRangeStartA(const char *name) {
    const uint64_t range = ++count;
    names[range] = name;
    return range;
}

void roctxRangeStop(uint64_t range) {
    if (!names[range]) abort();
    fprintf(stderr, "range: %s\n", names[range]);
    names[range] = NULL;
}

__attribute__((destructor)) static void report_open_ranges(void) {
    for (uint64_t range = 1; range <= count; range++)
        if (names[range]) fprintf(stderr, "open range: %s\n", names[range]);
}

#ifdef WITH_NVTX
#include <nvtx3/nvToolsExt.h>

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
    const NvtxExportTableCallbacks *callbacks = get(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (callbacks->struct_size < sizeof *callbacks || !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE_RangeStartA] = (NvtxFunctionPointer)roctxRangeStartA;
    *table[NVTX_CBID_CORE_RangeEnd] = (NvtxFunctionPointer)roctxRangeStop;
    return size >= NVTX_CBID_CORE_SIZE;
}
#endif
