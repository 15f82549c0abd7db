/* A stand-in for a GPU runtime on a host with the devices in DEVICES, which the build defines.
 * It is HIP, or with -DCUDA=12 or 13 the CUDA runtime and driver. */
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef CUDA
#define API(name) cuda##name
#else
#define API(name) hip##name
#endif

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101 };

static struct {
    const char *pci;
    unsigned char uuid[16];
    _Atomic uint64_t total, free;
} devices[] = {DEVICES};
static const int count = sizeof devices / sizeof *devices;
static __thread int current;

static int answer(int device, const void *result) {
    const char *status = getenv("STAND_IN_STATUS");
    errno = EDOM;
    if (status) return atoi(status);
    return device < 0 || device >= count ? INVALID_DEVICE : result ? 0 : INVALID_VALUE;
}

static int total_at(char *result, int device, size_t offset, size_t size) {
    int status = answer(device, result);
    if (status) return status;
    uint64_t total = devices[device].total;
    memset(result, 0x5a, size);
    if (offset == 288) memcpy(result + 256, devices[device].uuid, 16);
    memcpy(result + offset, &total, sizeof total);
    return 0;
}

static int memory(size_t *free, size_t *total) {
    int status = answer(current, "");
    if (!status && free) *free = devices[current].free;
    if (!status && total) *total = devices[current].total;
    return status;
}

int API(GetDeviceCount)(int *result) { return *result = count, 0; }
int API(GetDevice)(int *result) { return *result = current, 0; }
int API(SetDevice)(int device) { return device < 0 || device >= count ? INVALID_DEVICE : (current = device, 0); }

int API(Malloc)(void **pointer, size_t size) {
    devices[current].free -= size;
    return *pointer = (void *)size, 0;
}

int API(DeviceGetPCIBusId)(char *result, int length, int device) {
    errno = EILSEQ;
    return snprintf(result, length, "%s", devices[device].pci), 0;
}

#ifdef CUDA
int cuMemGetInfo_v2(size_t *free, size_t *total) { return memory(free, total); }
int cuDeviceTotalMem_v2(char *result, int device) { return total_at(result, device, 0, 8); }
int cuCtxGetDevice(int *result) { return cudaGetDevice(result); }
int cuDeviceGetPCIBusId(char *result, int length, int device) { return cudaDeviceGetPCIBusId(result, length, device); }
/* This call meets the preload library a second time. */
int cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo_v2(free, total); }
int cudaRuntimeGetVersion(int *result) { return *result = CUDA * 1000, 0; }

int cudaGetDeviceProperties(char *result, int device) {
    int status = total_at(result, device, 288, 1008);
    if (!status) sprintf(result, "CUDA %d", CUDA);
    return status;
}
#if CUDA == 12
int cudaGetDeviceProperties_v2(char *result, int device) { return total_at(result, device, 288, 1032); }
#endif

#else
int hipMemGetInfo(size_t *free, size_t *total) { return memory(free, total); }
int hipDeviceTotalMem(char *result, int device) { return total_at(result, device, 0, 8); }
int hipGetDeviceProperties(char *result, int device) { return total_at(result, device, 256, 792); }
int hipGetDevicePropertiesR0000(char *result, int device) { return total_at(result, device, 256, 792); }
static int r0600(char *result, int device) { return total_at(result, device, 288, 1472); }
int hipGetDevicePropertiesR0600(char *result, int device) { return r0600(result, device); }
int hipDeviceGetUuid(char *result, int device) { return memcpy(result, devices[device].uuid, 16), 0; }

int hipGetProcAddress(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = NULL;
    if (!strcmp(name, "hipMemGetInfo")) *function = memory;
    if (!strcmp(name, "hipGetDeviceProperties") && version >= 600) *function = r0600;
    if (found) *found = !*function;
    return *function && !flags ? 0 : INVALID_VALUE;
}

/* amdsmi, whose handle here is the ordinal. Its second kind of memory is visible VRAM. */
int amdsmi_get_gpu_memory_total(intptr_t device, int kind, uint64_t *result) {
    return *result = kind ? 1 << 28 : devices[device].total, 0;
}

int amdsmi_get_gpu_memory_usage(intptr_t device, int kind, uint64_t *result) {
    return *result = kind ? 0 : devices[device].total - devices[device].free, 0;
}

int amdsmi_get_gpu_device_bdf(intptr_t device, uint64_t *result) {
    unsigned domain, bus, slot, function;
    sscanf(devices[device].pci, "%x:%x:%x.%x", &domain, &bus, &slot, &function);
    return *result = (uint64_t)domain << 16 | bus << 8 | slot << 3 | function, 0;
}
#endif
