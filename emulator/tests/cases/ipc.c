#include "cases.h"

static int channel;
static pid_t child;

/* Forks before either process has used HIP. Returns whether this is the child, which imports. */
static int split(void) {
    int pair[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    child = fork();
    CHECK(child >= 0);
    channel = pair[child == 0];
    close(pair[child != 0]);
    alarm(60);
    return child == 0;
}

static void join(void) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}

static void send_handle(IpcHandle handle) { EQUAL(write(channel, &handle, sizeof handle), sizeof handle); }

static IpcHandle receive_handle(void) {
    IpcHandle handle;
    EQUAL(read(channel, &handle, sizeof handle), sizeof handle);
    return handle;
}

static void meet(void) {
    send_handle((IpcHandle){0});
    receive_handle();
}

static IpcHandle handle_of(void *memory) {
    IpcHandle handle = {0};
    OK(hipIpcGetMemHandle(&handle, memory));
    return handle;
}

static int open_handle(void **memory, IpcHandle handle) { return hipIpcOpenMemHandle(memory, handle, rocm() >= 6); }

CASE(ipc_rules) {
    void *memory, *other;
    IpcHandle handle;
    if (split()) {
        handle = receive_handle();
        EQUAL(hipIpcOpenMemHandle(&memory, handle, rocm() < 6), INVALID_VALUE);
        OK(open_handle(&memory, handle));
        EQUAL(read_word(memory), 1);
        OK(open_handle(&other, handle));
        EQUAL(other, memory);
        EQUAL(hipFree(memory), INVALID_VALUE);
        EQUAL(hipIpcGetMemHandle(&handle, memory), INVALID_VALUE);
        OK(hipIpcCloseMemHandle(memory));
        volatile u32 *gate = close_gate(new_stream(NON_BLOCKING));
        write_word(memory, 2);
        open_gate_soon(gate);
        OK(hipIpcCloseMemHandle(memory));
        if (rocm() >= 6) EQUAL(*gate, 1);
        EQUAL(hipIpcCloseMemHandle(memory), INVALID_VALUE);
        return;
    }
    memory = device_memory(MIB);
    write_word(memory, 1);
    handle = handle_of((char *)memory + 4096);
    EQUAL(open_handle(&other, handle), INVALID_CONTEXT);
    send_handle(handle);
    join();
    EQUAL(read_word(memory), 2);
    OK(hipMallocAsync(&other, 4, NULL));
    EQUAL(hipIpcGetMemHandle(&handle, other), INVALID_VALUE);
    OK(hipMallocManaged(&other, 4, 1));
    EQUAL(hipIpcGetMemHandle(&handle, other), INVALID_VALUE);

    handle = handle_of(memory);
    OK(hipFree(memory));
    IpcHandle next = handle_of(device_memory(MIB));
    EQUAL(!memcmp(&handle, &next, sizeof next), rocm() >= 7);
}

CASE(a_mapping_keeps_freed_memory) {
    void *memory, *again;
    if (split()) {
        IpcHandle handle = receive_handle();
        OK(open_handle(&memory, handle));
        EQUAL(used_bytes(), 3 * MIB);
        meet();
        meet();
        EQUAL(read_word(memory), 1);
        EQUAL(open_handle(&again, handle), INVALID_POINTER);
        OK(hipIpcCloseMemHandle(memory));
        EQUAL(used_bytes(), MIB);
        return;
    }
    memory = device_memory(3 * MIB);
    write_word(memory, 1);
    send_handle(handle_of(memory));
    meet();
    OK(hipFree(memory));
    write_word(device_memory(MIB), 2);
    EQUAL(used_bytes(), 4 * MIB);
    meet();
    join();
}

CASE(a_killed_process_gives_its_memory_back) {
    void *memory;
    if (split()) {
        device_memory(40 * GIB);
        meet();
        pause();
    }
    meet();
    EQUAL(hipMalloc(&memory, 40 * GIB), OUT_OF_MEMORY);
    OK(kill(child, SIGKILL));
    EQUAL(waitpid(child, NULL, 0), child);
    OK(hipMalloc(&memory, 40 * GIB));
}

/* Prints what an importer with `variable` set gets for memory of device 1, and how much it sees in use there. */
static void open_with(const char *variable, const char *value) {
    if (split()) {
        void *memory;
        OK(setenv(variable, value, 1));
        printf("%d", open_handle(&memory, receive_handle()));
        if (hipSetDevice(1) == 0) printf(" %zu", used_bytes() / MIB);
        return;
    }
    OK(hipSetDevice(1));
    send_handle(handle_of(device_memory(MIB)));
    join();
}

CASE(open_on_a_peer) { open_with("FERRY_EMULATOR_PEERS", "all"); }
CASE(open_without_a_link) { open_with("FERRY_EMULATOR_PEERS", "none"); }
CASE(open_hidden_memory) { open_with("HIP_VISIBLE_DEVICES", "0"); }
CASE(open_in_another_job) { open_with("FERRY_EMULATOR_JOB", "another job"); }

CASE(events_cross_processes) {
    void *event;
    IpcHandle handle = {0};
    if (split()) {
        OK(hipIpcOpenEventHandle(&event, receive_handle()));
        EQUAL(hipEventQuery(event), NOT_READY);
        meet();
        OK(hipEventSynchronize(event));
        OK(hipEventQuery(event));
        return;
    }
    OK(hipEventCreateWithFlags(&event, INTERPROCESS_EVENT));
    volatile u32 *gate = close_gate(NULL);
    OK(hipEventRecord(event, NULL));
    OK(hipIpcGetEventHandle(&handle, event));
    EQUAL(hipIpcOpenEventHandle(&event, handle), INVALID_CONTEXT);
    send_handle(handle);
    meet();
    *gate = 1;
    join();
}

CASE(processes_that_start_together_meet) {
    enum { PROCESSES = 32 };
    int arrived[2], leave[2];
    char byte = 0;
    OK(pipe(arrived) || pipe(leave));
    for (int i = 0; i < PROCESSES; i++)
        if (fork() == 0) {
            close(leave[1]);
            device_memory(MIB);
            EQUAL(write(arrived[1], &byte, 1), 1);
            _exit((int)read(leave[0], &byte, 1));
        }
    for (int i = 0; i < PROCESSES; i++) EQUAL(read(arrived[0], &byte, 1), 1);
    EQUAL(used_bytes(), PROCESSES * MIB);
    close(leave[1]);
    while (wait(NULL) > 0) continue;
    EQUAL(used_bytes(), 0);
}
