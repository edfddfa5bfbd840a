/* Expectations about the functions of ferry.h. */
#pragma once
#include "check.h"

#include <ferry.h>
#include <string.h>

#define FERRY(call)                                                        \
    do {                                                                   \
        if ((call) != FERRY_RESULT_SUCCESS) FAIL("%s", ferry_last_error()); \
    } while (0)

/* The call gives this code, and a message with these words. */
#define REFUSED(call, code, words)                                                                 \
    do {                                                                                           \
        EXPECT_EQ(call, FERRY_RESULT_##code);                                                      \
        if (!strstr(ferry_last_error(), words)) FAIL("the message is \"%s\"", ferry_last_error()); \
    } while (0)

static inline ferry_state state_of(ferry_event event) {
    ferry_state state;
    FERRY(ferry_event_query(event, &state));
    return state;
}

/* Waits for an event, releases it, and returns how it ended. */
static inline ferry_state finish(ferry_event event) {
    FERRY(ferry_event_wait(event));
    ferry_state state = state_of(event);
    FERRY(ferry_event_release(event));
    return state;
}

static inline const char *route_name(ferry_state state) {
    return (const char *[]){"pending", "local", "direct", "staged"}[state];
}
