/* libnvidia-ml.so.1. Handles are GPU indexes plus one. */
#include "sim.h"

typedef struct { unsigned pid; unsigned long long memory; unsigned instance[2]; } Process;

int nvmlInitWithFlags(unsigned flags) {
  crash_if_faulty("nvml");
  return number("SIM_NVML_ERROR", 0);
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
  return snprintf(out, size, "%s", text("SIM_DRIVER", "550.54.15")), 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = number("SIM_GPUS", 8), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *gpu) { return *gpu = index + 1, 0; }
int nvmlDeviceGetUUID(intptr_t gpu, char *out, unsigned size) { return gpu_uuid(gpu - 1, out), 0; }
int nvmlDeviceGetName(intptr_t gpu, char *out, unsigned n) { return strcpy(out, "Simulated GPU"), 0; }
int nvmlDeviceGetComputeMode(intptr_t gpu, int *mode) { return *mode = 3 * number("SIM_EXCLUSIVE", 0), 0; }

int nvmlDeviceGetMigMode(intptr_t gpu, unsigned *now, unsigned *next) {
  return number("SIM_MIG", 0) ? (*now = *next = 1, 0) : 3;
}

int nvmlDeviceGetNvLinkState(intptr_t gpu, unsigned link, int *active) {
  return nvlinked(0, 1) ? (*active = 1, 0) : 3;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t gpu, unsigned *count, Process *processes) {
  if (gpu - 1 != number("SIM_BUSY_GPU", -1)) return *count = 0, 0;
  *count = 1;
  return processes ? (processes[0].pid = 4242, 0) : 7;
}
