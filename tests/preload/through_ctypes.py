"""Asks the HIP runtime through ctypes, before and after allocating the GiB that the argument gives."""

import ctypes
import sys

GIB = 2**30
hip = ctypes.CDLL("libamdhip64.so.6")
free, total, pointer = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p()


def memory():
    assert hip.hipMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    sys.stdout.write(f"{free.value / GIB:.1f} of {total.value / GIB:.1f}\n")


memory()
assert hip.hipDeviceTotalMem(ctypes.byref(total), 0) == 0
sys.stdout.write(f"total {total.value / GIB:.1f}\n")
for size in sys.argv[1:]:
    assert hip.hipMalloc(ctypes.byref(pointer), ctypes.c_size_t(int(size) * GIB)) == 0
    memory()
