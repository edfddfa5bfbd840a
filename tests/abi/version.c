/* Links with libferry.a, and with neither MPI nor a GPU runtime. */
#include "ferry.h"

#include <stdio.h>

int main(void) { return puts(ferry_version()) == EOF; }
