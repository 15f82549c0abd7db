"""A stand-in for amdsmi, which like the real one reports only an APU's carve-out. A handle is a PCI address."""

import enum

AmdSmiMemoryType = enum.IntEnum("AmdSmiMemoryType", ["VRAM", "VIS_VRAM", "GTT"], start=0)


def amdsmi_get_gpu_device_bdf(processor_handle):
    return processor_handle


def amdsmi_get_gpu_memory_total(processor_handle, mem_type):
    return (96 if mem_type == AmdSmiMemoryType.VRAM else 128) << 30


def amdsmi_get_gpu_memory_usage(processor_handle, mem_type):
    return 1 << 20


def amdsmi_get_gpu_vram_usage(processor_handle):
    return {"vram_total": 96 << 10, "vram_used": 1}
