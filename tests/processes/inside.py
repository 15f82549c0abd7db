"""Runs as PID 1 of a container, with the real pynvml: inside.py SCENARIO. /nvml/host-pid holds its host PID."""

import ctypes
import os
import subprocess
import sys
import threading
from pathlib import Path

import pynvml

SETTINGS = Path("/nvml/settings")
DEVICES = SETTINGS.read_text()
HOST_PID = int(Path("/nvml/host-pid").read_text())
ME, FOREIGN = os.getpid(), 4_000_000
KINDS = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}

pynvml.nvmlInit()
GPU = pynvml.nvmlDeviceGetHandleByIndex(0)


def driver_lists(*processes, kind="compute"):
    SETTINGS.write_text(DEVICES + "".join(f"process {kind} 0 {pid} {used}\n" for pid, used in processes))


def expect(*processes, function="nvmlDeviceGetComputeRunningProcesses"):
    seen = [(process.pid, process.usedGpuMemory) for process in getattr(pynvml, function)(GPU)]
    assert seen == list(processes), (function, seen)


def own_usage():
    print([process.usedGpuMemory for process in pynvml.nvmlDeviceGetComputeRunningProcesses(GPU) if process.pid == ME])


def every_version_and_kind():
    for kind, name in KINDS.items():
        driver_lists((FOREIGN, 1), (HOST_PID, 2), kind=kind)
        for version in ("_v2", "_v3"):
            expect((ME, 2), function=f"nvmlDeviceGet{name}RunningProcesses{version}")
        count, entries = ctypes.c_uint(2), (ctypes.c_uint64 * 4)()
        assert getattr(pynvml.nvmlLib, f"nvmlDeviceGet{name}RunningProcesses")(GPU, ctypes.byref(count), entries) == 0
        assert (count.value, entries[0] & 0xFFFFFFFF, *entries[1:]) == (1, ME, 2, 0, 0)


def counts_and_sizes():
    def ask(room, entries):
        count = ctypes.c_uint(room)
        return pynvml.nvmlLib.nvmlDeviceGetComputeRunningProcesses_v3(GPU, ctypes.byref(count), entries), count.value

    others = [(FOREIGN + n, 1) for n in range(300)]
    driver_lists(*others, (HOST_PID, 2**64 - 1))
    entries = (pynvml.c_nvmlProcessInfo_v3_t * 2)()
    assert ask(0, None) == ask(0, entries) == (pynvml.NVML_ERROR_INSUFFICIENT_SIZE, 1)
    assert entries[0].pid == 0
    assert ask(1, entries) == (pynvml.NVML_SUCCESS, 1)
    assert [entry.pid for entry in entries] == [ME, 0]
    expect((ME, None))
    driver_lists(*others)
    assert ask(0, None) == (pynvml.NVML_SUCCESS, 0)


def driver_that_translates():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        driver_lists((ME, 1), (child.pid, 2))
        expect((ME, 1), (child.pid, 2))


def colliding_foreign_pid():
    driver_lists((ME, 99), (HOST_PID, 2))
    expect((ME, 2))
    driver_lists((ME, 99))
    expect()


def collision_with_a_process_that_has_no_gpu_open():
    Path("/dev/nvidia-stand-in").touch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child, open("/dev/nvidia-stand-in"):
        driver_lists((child.pid, 99))
        expect()
        driver_lists((ME, 1))
        expect((ME, 1))


def many_threads():
    driver_lists((ME, 99), (HOST_PID, 2))
    passed = []
    threads = [threading.Thread(target=lambda: passed.extend(expect((ME, 2)) for _ in range(50))) for _ in range(16)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(passed) == 800


def other_calls_and_errors():
    assert pynvml.nvmlDeviceGetMemoryInfo(GPU).total == 80 << 30
    assert not hasattr(pynvml.nvmlLib, "nvmlDeviceGetRunningProcessDetailList")
    pynvml.nvmlShutdown()
    try:
        expect()
    except pynvml.NVMLError_Uninitialized:
        return
    raise AssertionError("NVML's error was lost")


globals()[sys.argv[1]]()
print("done")
