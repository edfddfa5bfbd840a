#include "cases.h"

static struct { const char *name; void (*run)(void); } cases[64];
static int case_count;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < 64);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void expect(i64 actual, i64 expected, const char *what, const char *file, int line) {
    if (actual == expected) return;
    fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, actual, expected);
    _exit(1);
}

int main(int argc, char **argv) {
    alarm(60);
    for (int i = 0; argc == 2 && i < case_count; i++)
        if (!strcmp(cases[i].name, argv[1])) {
            cases[i].run();
            return 0;
        }
    fputs("no such case\n", stderr);
    return 1;
}

int rocm(void) {
    int version;
    OK(hipRuntimeGetVersion(&version));
    return version / 10000000;
}

void *device_memory(size_t bytes) {
    void *memory;
    OK(hipMalloc(&memory, bytes));
    return memory;
}

void *pinned_memory(size_t bytes) {
    void *memory;
    OK(hipHostMalloc(&memory, bytes, 0));
    return memset(memory, 0, bytes);
}

size_t used_bytes(void) {
    size_t available, total;
    OK(hipMemGetInfo(&available, &total));
    return total - available;
}

u32 read_word(const void *device) {
    u32 value;
    OK(hipMemcpy(&value, device, sizeof value, INFER));
    return value;
}

void write_word(void *device, u32 value) { OK(hipMemcpy(device, &value, sizeof value, INFER)); }

void *new_stream(unsigned flags) {
    void *stream;
    OK(hipStreamCreateWithFlags(&stream, flags));
    return stream;
}

volatile u32 *close_gate(void *stream) {
    u32 *gate = pinned_memory(sizeof *gate);
    OK(hipStreamWaitValue32(stream, gate, 1, 0, ~0u));
    return gate;
}

static void *open_gate(void *gate) {
    usleep(20000);
    *(volatile u32 *)gate = 1;
    return NULL;
}

void open_gate_soon(volatile u32 *gate) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, open_gate, (void *)gate));
    OK(pthread_detach(thread));
}

void *load_module(void) {
    void *program, *module;
    size_t bytes;
    OK(hiprtcCreateProgram(&program, "", "kernels", 0, NULL, NULL));
    EQUAL(hiprtcCompileProgram(program, 0, NULL), rocm() < 7 ? 6 : 0);
    OK(hiprtcCompileProgram(program, 1, (const char *[]){"--offload-arch=gfx90a"}));
    OK(hiprtcGetCodeSize(program, &bytes));
    char code[bytes];
    OK(hiprtcGetCode(program, code));
    OK(hiprtcDestroyProgram(&program));
    OK(hipModuleLoadData(&module, code));
    return module;
}
