#!/usr/bin/env python3
"""Checks detection, `ps` and both libraries against a real NVIDIA driver. Usage: nvidia.py GPUHOOK

It needs a GPU, nvidia-smi and a CUDA build of PyTorch, but no container engine: the mounts that
`hook precreate` asks for are copied into a folder instead.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

GIB = 1 << 30
REPORT = """
import json, os, sys, torch
before = torch.cuda.mem_get_info()
block = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
after = torch.cuda.mem_get_info()
print(json.dumps([before, after, torch.cuda.get_device_properties(0).total_memory]), flush=True)
sys.stdin.read()
"""
work = Path(tempfile.mkdtemp())
failures = []


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def gpuhook(*args, **options):
    flags = ["--state-dir", work / "state", "--config", work / "config.toml"]
    return json.loads(run(sys.argv[1], *flags, *args, **options))


def expect(what, holds, seen):
    print("PASS" if holds else "FAIL", f"{what}: {seen}", flush=True)
    if not holds:
        failures.append(what)


def detection():
    fields = "uuid,compute_cap,memory.total,name,pci.bus_id"
    rows = run("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()
    devices = gpuhook("inspect", "--json")["devices"]
    expect("the number of GPUs", len(devices) == len(rows), len(devices))
    for device, row in zip(devices, rows):
        uuid, capability, mebibytes, name, address = row.split(", ")
        theirs = [uuid, "sm_" + capability.replace(".", ""), int(mebibytes), name]
        ours = [device["uuid"], device["arch"], device["memory_bytes"] >> 20, device["model"]]
        expect("agrees with nvidia-smi", ours == theirs, ours[1:])
        expect("the address", address.lower().endswith(device["pci"] or "n/a]"), [device["pci"], address])
        expect("the node exists", Path(f"/dev/nvidia{device['minor']}").exists(), device["minor"])
    run(sys.argv[1], "--state-dir", work / "state", "snapshot", work / "host.json")
    again = gpuhook("--host", work / "host.json", "inspect", "--json")["devices"]
    expect("the same through a snapshot", again == devices, len(again))
    return devices[0]


def delivered(device, *env):
    """The variables of a container with this GPU, pointing into a copy of its mounts."""
    node = {"path": f"/dev/nvidia{device['minor']}", "type": "c", "major": 195, "minor": device["minor"]}
    spec = {
        "process": {"args": ["python"], "env": env},
        "mounts": [{"destination": "/dev", "type": "tmpfs"}],
        "linux": {"devices": [node]},
    }
    spec = gpuhook("hook", "precreate", input=json.dumps(spec))
    folder = tempfile.mkdtemp(dir=work)
    for mount in spec["mounts"][1:]:
        copy = shutil.copytree if os.path.isdir(mount["source"]) else shutil.copy
        copy(mount["source"], Path(folder, Path(mount["destination"]).name))
    return dict(entry.replace("/dev/.gpuhook", folder).split("=", 1) for entry in spec["process"]["env"])


def start_pytorch(env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", REPORT], env={**os.environ, **env}, **pipes)
    return process, json.loads(process.stdout.readline())


def processes():
    process, figures = start_pytorch({})
    ours = [[entry["pid"], entry["used_bytes"] >> 20] for entry in gpuhook("ps", "--json")["processes"]]
    rows = run("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
    theirs = [[int(number) for number in row.split(", ")] for row in rows.splitlines()]
    expect("ps agrees with nvidia-smi", ours and ours == theirs, [ours, theirs, process.pid])
    process.communicate()
    return figures


def caps(device, uncapped):
    process, (before, after, total) = start_pytorch(delivered(device, "GPUHOOK_VRAM=24GiB"))
    process.communicate()
    expect("PyTorch sees the cap", before[1] == after[1] == total == 24 * GIB, [before, after, total])
    expect("allocating 2 GiB lowers free by 2", before[0] - after[0] == 2 * GIB, before[0] - after[0])
    process, figures = start_pytorch(delivered(device, "GPUHOOK_VRAM=900GiB"))
    process.communicate()
    expect("a cap above the total changes nothing", figures == uncapped, figures)


def process_memory_library(device):
    """Without its pin the library has no PID to translate, so this shows only that it does no harm."""
    library = str(next(work.glob("state/payload/*")) / "libgpuhook-nvml.so")
    subprocess.run([sys.argv[1], "--state-dir", work / "state", "doctor"], capture_output=True, check=False)
    env = delivered(device, "GPUHOOK_VRAM=24GiB")
    env["LD_PRELOAD"] += ":" + library
    process, (before, _, _) = start_pytorch(env)
    listed = run("nvidia-smi", "-L", env={**os.environ, **env})
    process.communicate()
    works = os.path.exists(library) and before[1] == 24 * GIB and device["uuid"] in listed
    expect("PyTorch and nvidia-smi run behind both libraries", works, before)


gpu = detection()
caps(gpu, processes())
process_memory_library(gpu)
shutil.rmtree(work)
sys.exit(1 if failures else 0)
