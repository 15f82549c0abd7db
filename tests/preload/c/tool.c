/* Another preloaded tool that wraps hipMemGetInfo, as profilers and GPU sharers do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int hipMemGetInfo(size_t *free, size_t *total) {
    puts("the other tool");
    return ((int (*)(size_t *, size_t *))dlsym(RTLD_NEXT, "hipMemGetInfo"))(free, total);
}
