/* Preloaded, it gives a process the host's name that tests/two-hosts pretends. */
#include <stdio.h>
#include <stdlib.h>

int gethostname(char *name, size_t room) { return snprintf(name, room, "%s", getenv("PRETENDED_HOST")) < 0; }
