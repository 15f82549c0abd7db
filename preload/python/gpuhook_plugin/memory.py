"""Makes amdsmi and pynvml report the memory that the preload library reports for HIP and CUDA."""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable, Sequence

from .patching import amend, say, survive
from .plan import Plan

_MIB = 1 << 20


def install(nvml_modules: Sequence[str]) -> None:
    plan = Plan()
    if not plan.applied("vram"):
        return
    with survive("amdsmi and pynvml keep their own memory figures"):
        library = _Library(os.path.join(plan.folder, "libgpuhook.so"))
        if plan.has_vendor("amd"):
            _with_module("amdsmi", library, _amend_amdsmi)
        if plan.has_vendor("nvidia"):
            for name in nvml_modules:
                _with_module(name, library, _amend_pynvml)


class _Library:
    """The preload library, which holds the one decision and reads the live figures."""

    def __init__(self, path: str) -> None:
        # Some images build Python without it.
        import ctypes

        self._ctypes = ctypes
        self._memory = ctypes.CDLL(path).gpuhook_memory

    def correct(self, source: str, address: str, free: int, total: int) -> tuple[int, int] | None:
        """The right free and total bytes, or None where the vendor's own stand."""
        right_free, right_total = self._ctypes.c_uint64(free), self._ctypes.c_uint64(total)
        if self._memory(address.encode(), self._ctypes.byref(right_free), self._ctypes.byref(right_total)) != 1:
            return None
        say(f"{source} reports the corrected memory of {address}")
        return right_free.value, right_total.value


def _with_module(name: str, library: _Library, change: Callable[[Any, _Library], None]) -> None:
    try:
        module = importlib.import_module(name)
    except ImportError:
        return
    change(module, library)


def _amend_amdsmi(amdsmi: Any, library: _Library) -> None:
    own_total = amdsmi.amdsmi_get_gpu_memory_total
    own_used = getattr(amdsmi, "amdsmi_get_gpu_memory_usage", lambda *_: 0)
    vram = amdsmi.AmdSmiMemoryType.VRAM

    def figures(processor_handle: Any) -> tuple[int, int] | None:
        total, used = own_total(processor_handle, vram), own_used(processor_handle, vram)
        address = amdsmi.amdsmi_get_gpu_device_bdf(processor_handle)
        return library.correct("amdsmi", address, max(total - used, 0), total)

    # The parameters have amdsmi's names, since callers may use them as keywords.
    def total(own: int, processor_handle: Any, mem_type: Any) -> int:
        right = figures(processor_handle) if mem_type == vram else None
        return right[1] if right else own

    def used(own: int, processor_handle: Any, mem_type: Any) -> int:
        right = figures(processor_handle) if mem_type == vram else None
        return right[1] - right[0] if right else own

    def usage(own: dict[str, int], processor_handle: Any) -> dict[str, int]:
        right = figures(processor_handle)
        return {**own, "vram_total": right[1] // _MIB, "vram_used": (right[1] - right[0]) // _MIB} if right else own

    amend(amdsmi, "amdsmi_get_gpu_memory_total", total)
    amend(amdsmi, "amdsmi_get_gpu_memory_usage", used)
    amend(amdsmi, "amdsmi_get_gpu_vram_usage", usage)


def _amend_pynvml(pynvml: Any, library: _Library) -> None:
    def memory(own: Any, handle: Any, *_args: Any, **_keywords: Any) -> Any:
        pci = pynvml.nvmlDeviceGetPciInfo(handle)
        # An NVIDIA GPU is always function 0.
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        right = library.correct("pynvml", address, own.free, own.total)
        if right:
            own.free, own.total = right
            own.used = own.total - own.free
            if hasattr(own, "reserved"):
                own.reserved = 0
        return own

    amend(pynvml, "nvmlDeviceGetMemoryInfo", memory)
