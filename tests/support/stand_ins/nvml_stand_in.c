/* A stand-in for libnvidia-ml.so.1, for the real Python binding to load.
 *
 * Every call reads the file named by NVML_STAND_IN, which has one fact on each line:
 *   init ERROR | hang | gpu UUID TOTAL USED UTILIZATION MEMORY_ERROR | process GPU PID BYTES
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char uuid[64]; u64 total, used; unsigned utilization; int memory_error; } Gpu;
typedef struct { int init_error, hangs, gpu_count, process_count; Gpu gpus[16]; int owners[64]; Process processes[64]; } Host;

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };

static Host host(void) {
    for (;;) {
        Host h = {0};
        char line[256];
        FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
        while (file && fgets(line, sizeof line, file)) {
            Gpu *g = &h.gpus[h.gpu_count];
            Process *p = &h.processes[h.process_count];
            sscanf(line, "init %d", &h.init_error);
            h.hangs |= !strncmp(line, "hang", 4);
            h.gpu_count += 5 == sscanf(line, "gpu %63s %llu %llu %u %d", g->uuid, &g->total, &g->used, &g->utilization, &g->memory_error);
            h.process_count += 3 == sscanf(line, "process %d %u %llu", &h.owners[h.process_count], &p->pid, &p->used);
        }
        if (file) fclose(file);
        if (!h.hangs) return h;
        usleep(10000);
    }
}

static Gpu gpu(void *handle) { return host().gpus[(size_t)handle - 1]; }

int nvmlInitWithFlags(unsigned flags) { return host().init_error; }
const char *nvmlErrorString(int error) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { snprintf(version, size, "570.86.10"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = host().gpu_count; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = (void *)(size_t)(index + 1); return SUCCESS; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { snprintf(name, size, "Stand-in GPU"); return SUCCESS; }
int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) { snprintf(uuid, size, "%s", gpu(handle).uuid); return SUCCESS; }
int nvmlDeviceGetUtilizationRates(void *handle, Utilization *rates) { rates->gpu = gpu(handle).utilization; return SUCCESS; }

int nvmlDeviceGetMemoryInfo(void *handle, Memory *memory) {
    Gpu g = gpu(handle);
    *memory = (Memory){g.total, g.total - g.used, g.used};
    return g.memory_error;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *out) {
    Host h = host();
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < h.process_count; i++) {
        if (h.owners[i] != (int)(size_t)handle - 1) continue;
        if (*count < room) out[*count] = h.processes[i];
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
