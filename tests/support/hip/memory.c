/* Prints what hipMemGetInfo gives for each device. */
#include <stdio.h>

int hipGetDeviceCount(int *count);
int hipSetDevice(int device);
int hipMemGetInfo(size_t *free, size_t *total);

int main(void) {
    int count, status = hipGetDeviceCount(&count);
    for (int device = 0; !status && device < count; device++) {
        size_t free, total;
        if (!(status = hipSetDevice(device)) && !(status = hipMemGetInfo(&free, &total)))
            printf("%.1f GiB free of %.1f\n", free / 0x1p30, total / 0x1p30);
    }
    if (status) fprintf(stderr, "HIP error %d\n", status);
    return status != 0;
}
