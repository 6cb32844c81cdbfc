/* The libraries that NCCL loads: libibverbs, and the net, tuner and env plugins. PART names which. */
#include "sim.h"

__attribute__((constructor)) static void loaded(void) {
  if (faulty(PART "-load", "crash")) segfault();
}

int start(void) {
  if (faulty(PART, "crash")) segfault();
  if (!strcmp(PART, "env")) setenv("NCCL_NET", "gIB", 1);
  return 0;
}
