/* With -DLIBRARY, an NVML whose second version of the call uses its third. It lists the host PID in
 * /host-pid, and a foreign process whose PID is the caller's. Without, a program that asks it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

typedef struct { unsigned pid; unsigned long long used; unsigned ids[2]; } Process;
typedef struct { Process process; unsigned long long protected; } Detail;
typedef struct { unsigned version, mode, count; Detail *entries; } Details;
typedef int List(void *, unsigned *, Process *);
List nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3;

#ifdef LIBRARY
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *out) {
    FILE *file = fopen("/host-pid", "r");
    out[0] = (Process){getpid(), 99, {0}}, out[1].used = 7, *count = 2;
    return fscanf(file, "%u", &out[1].pid) != 1 || fclose(file) || device;
}

int nvmlDeviceGetComputeRunningProcesses_v2(void *device, unsigned *count, Process *out) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, out);
}

int nvmlDeviceGetRunningProcessDetailList(void *device, Details *list) {
    list->entries[0].process = (Process){getpid(), 99, {0}};
    list->entries[1] = (Detail){{0, 7, {0}}, list->mode};
    FILE *file = fopen("/host-pid", "r");
    list->count = 2;
    return fscanf(file, "%u", &list->entries[1].process.pid) != 1 || fclose(file) || device;
}

int nvmlFromTheFuture(void) { return 42; }

/* Nothing after this library defines it, unless RTLD_NEXT starts from the preloaded one. */
void *next_from_library(void) {
    void *volatile found = dlsym(RTLD_NEXT, "nvmlFromTheFuture");
    return found;
}
#else
#define CHECK(condition) if (!(condition)) return printf("failed: %s\n", #condition), 1
#define V2 "nvmlDeviceGetComputeRunningProcesses_v2"

#ifdef SANITIZER
/* As in ThreadSanitizer: it crashes until dlsym has found the real one. */
static int (*real_iterate)(void *, void *);
int dl_iterate_phdr(void *visit, void *data) { return real_iterate(visit, data); }
__attribute__((constructor)) static void set_up(void) { real_iterate = dlsym(RTLD_NEXT, "dl_iterate_phdr"); }
#endif

static int finds_itself(List *list) {
    Process out[4];
    unsigned count = 4;
    return list && !list(NULL, &count, out) && count == 1 && out[0].pid == (unsigned)getpid() && out[0].used == 7;
}

int main(void) {
#ifdef LINKED
    CHECK(finds_itself(nvmlDeviceGetComputeRunningProcesses_v2));
    CHECK(finds_itself(dlsym(RTLD_DEFAULT, V2)));
#else
    CHECK(!dlsym(RTLD_DEFAULT, V2) && dlerror());
    CHECK(!dlopen("libnvidia-ml.so.1", RTLD_NOW));
#endif
    for (int round = 0; round < 2; round++) {
        void *nvml = dlopen(NVML, RTLD_NOW);
        CHECK(nvml && finds_itself(dlsym(nvml, V2)));
        CHECK(((int (*)(void))dlsym(nvml, "nvmlFromTheFuture"))() == 42);
        CHECK(!((void *(*)(void))dlsym(nvml, "next_from_library"))());
        CHECK(!dlsym(nvml, "nvmlDeviceGetComputeRunningProcesses") && dlerror());

        Detail out[1];
        Details details = {0x1000018, 2, 1, out};
        CHECK(!((int (*)(void *, Details *))dlsym(nvml, "nvmlDeviceGetRunningProcessDetailList"))(NULL, &details));
        CHECK(details.count == 1 && out[0].process.pid == (unsigned)getpid() && out[0].protected == 2);
        dlclose(nvml);
    }
    puts("passed");
}
#endif
