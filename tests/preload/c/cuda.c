/* A CUDA program, built with NVIDIA's own headers. It prints what each memory call gives, in GiB,
 * after it has allocated as much as its argument says. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

/* What the preload library assumes. */
_Static_assert(offsetof(struct cudaDeviceProp, uuid) == 256, "uuid");
_Static_assert(offsetof(struct cudaDeviceProp, totalGlobalMem) == 288, "totalGlobalMem");
_Static_assert(sizeof(struct cudaDeviceProp) <= 2064, "room for the properties");
_Static_assert(cudaErrorNoDevice == 100 && CUDA_ERROR_NO_DEVICE == 100, "no device");
#define HAS_TYPE(function, ...) _Static_assert(_Generic(function, __VA_ARGS__: 1, default: 0), #function)
HAS_TYPE(cudaMemGetInfo, cudaError_t (*)(size_t *, size_t *));
HAS_TYPE(cudaGetDeviceProperties, cudaError_t (*)(struct cudaDeviceProp *, int));
HAS_TYPE(cudaMalloc, cudaError_t (*)(void **, size_t));
HAS_TYPE(cudaGetDevice, cudaError_t (*)(int *));
HAS_TYPE(cudaGetDeviceCount, cudaError_t (*)(int *));
HAS_TYPE(cudaRuntimeGetVersion, cudaError_t (*)(int *));
HAS_TYPE(cudaDeviceGetPCIBusId, cudaError_t (*)(char *, int, int));
HAS_TYPE(cuMemGetInfo_v2, CUresult (*)(size_t *, size_t *));
HAS_TYPE(cuDeviceTotalMem_v2, CUresult (*)(size_t *, int));
HAS_TYPE(cuCtxGetDevice, CUresult (*)(int *));
HAS_TYPE(cuDeviceGetCount, CUresult (*)(int *));
HAS_TYPE(cuDeviceGetPCIBusId, CUresult (*)(char *, int, int));
HAS_TYPE(cuDeviceGetUuid_v2, CUresult (*)(CUuuid *, int));

#define GIB 0x1p30

int main(int count, char **words) {
    struct cudaDeviceProp properties;
    size_t free, total;
    void *pointer;
    int status = cudaGetDeviceProperties(&properties, 0);
    if (status) return printf("errors %d %d\n", status, cudaMemGetInfo(&free, &total)), 0;
    printf("%.7s: total %.1f\n", properties.name, properties.totalGlobalMem / GIB);
    if (count > 1 && cudaMalloc(&pointer, atof(words[1]) * GIB)) return 1;
    if (cudaMemGetInfo(&free, &total)) return 1;
    printf("runtime %.1f of %.1f\n", free / GIB, total / GIB);
    if (cuMemGetInfo(&free, &total) || cuDeviceTotalMem(&total, 0)) return 1;
    printf("driver %.1f of %.1f\n", free / GIB, total / GIB);
    return 0;
}
