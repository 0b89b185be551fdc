/* A stand-in for libnvidia-ml.so.1, for the real Python binding to load.
 *
 * Every call reads the file named by NVML_STAND_IN, which has one fact on each line:
 *   init ERROR | hang | gpu UUID TOTAL USED UTILIZATION MEMORY_ERROR | process GPU PID BYTES
 *   mode GPU COMPUTE_MODE | mig GPU | ecc GPU COUNT | rows GPU UNCORRECTABLE PENDING FAILED | xid GPU NUMBER
 * An Xid is announced once, and only to the event sets that were registered before its line was added.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char uuid[64]; u64 total, used; unsigned utilization; int memory_error;
                 unsigned mode, mig, ecc, rows[3], xid_count, xids[16]; } Gpu;
typedef struct { void *device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { void *device; unsigned told; } EventSet;
typedef struct { int init_error, hangs, gpu_count, process_count; Gpu gpus[16]; int owners[64]; Process processes[64]; } Host;

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, XID_CRITICAL = 8 };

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
            unsigned at, a, b, c;
            if (2 == sscanf(line, "mode %u %u", &at, &a)) h.gpus[at].mode = a;
            if (1 == sscanf(line, "mig %u", &at)) h.gpus[at].mig = 1;
            if (2 == sscanf(line, "ecc %u %u", &at, &a)) h.gpus[at].ecc = a;
            if (2 == sscanf(line, "xid %u %u", &at, &a)) h.gpus[at].xids[h.gpus[at].xid_count++] = a;
            if (4 == sscanf(line, "rows %u %u %u %u", &at, &a, &b, &c)) memcpy(h.gpus[at].rows, (unsigned[]){a, b, c}, sizeof g->rows);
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
    return g.mig ? NO_PERMISSION : g.memory_error;
}

int nvmlDeviceGetComputeMode(void *handle, unsigned *mode) { *mode = gpu(handle).mode; return SUCCESS; }
int nvmlDeviceGetMigMode(void *handle, unsigned *now, unsigned *next) { *now = *next = gpu(handle).mig; return SUCCESS; }

int nvmlDeviceGetTotalEccErrors(void *handle, unsigned uncorrected, unsigned aggregate, u64 *count) {
    /* Corrected errors, and those from before the last reset, are no fault. */
    *count = uncorrected && !aggregate ? gpu(handle).ecc : 7;
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(void *handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    Gpu g = gpu(handle);
    *corrected = 1, *uncorrected = g.rows[0], *pending = g.rows[1], *failed = g.rows[2];
    return SUCCESS;
}

int nvmlEventSetCreate(EventSet **set) { *set = calloc(1, sizeof **set); return SUCCESS; }

int nvmlDeviceRegisterEvents(void *handle, u64 types, EventSet *set) {
    if (types & XID_CRITICAL) *set = (EventSet){handle, gpu(handle).xid_count};
    return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned timeout_ms) {
    if (!set->device) return INVALID_ARGUMENT;
    Gpu g = gpu(set->device);
    if (set->told >= g.xid_count) return TIMEOUT;
    *event = (Event){set->device, XID_CRITICAL, g.xids[set->told++]};
    return SUCCESS;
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
