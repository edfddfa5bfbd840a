/* How a test program fails: one line that says where and why, then a non-zero exit. */
#pragma once
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static int rank = -1;
static const char *current_case = "start-up";
static _Thread_local char current_step[160];

/* Names what a loop is doing, for the message of a later failure. */
#define STEP(...) snprintf(current_step, sizeof current_step, __VA_ARGS__)

__attribute__((noreturn, format(printf, 3, 4))) static inline void fail_at(const char *file, int line,
                                                                           const char *format, ...) {
    char reason[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAIL %s [%s] rank %d, %s:%d: %s\n", current_case, current_step, rank, file, line, reason);
    _exit(1);
}
#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)

#define EXPECT(condition)                         \
    do {                                          \
        if (!(condition)) FAIL("%s", #condition); \
    } while (0)

#define EXPECT_EQ(actual, expected)                                          \
    do {                                                                     \
        long long got_ = (long long)(actual), want_ = (long long)(expected); \
        if (got_ != want_) FAIL("%s is %lld, not %lld", #actual, got_, want_); \
    } while (0)
