/* Prints the constants of the emulator's header, under that header or ROCm's. Every function must have ROCm's type. */
#include <hip/hip_runtime_api.h>
#include <stdio.h>

#include DECLARATIONS

int main(void) {
    const long values[] = {CONSTANTS};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) printf("%ld\n", values[i]);
    return 0;
}
