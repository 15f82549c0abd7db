#!/usr/bin/env bash
# Checks the cpu-threads rule against real PyTorch, in real containers with an example GPU and a 1-CPU quota.
# It needs root, two or more cores, and `cargo build`.
# shellcheck source=tests/setup/common.sh
source "$(dirname "$0")/../setup/common.sh"

GPUHOOK=${GPUHOOK:-$(dirname "$0")/../../target/debug/gpuhook}
"$(dirname "$0")/../setup/10-runtimes.sh"
conda_forge pytorch python=3.11 pytorch-cpu torchvision uv

bundle=$(mktemp -d /var/tmp/gpuhook-manual-XXXXXX)
trap 'rm -rf "$bundle"' EXIT
chmod 755 "$bundle"
mkdir -p "$bundle"/rootfs/{etc,tmp,app}
ln -s usr/{bin,lib,lib64} "$bundle/rootfs"
touch "$bundle/config.toml"
# The rule goes by the command line alone, so a script of that name will do for vLLM.
printf '#!/bin/sh\nprintenv OMP_NUM_THREADS || echo unset\n' >"$bundle/rootfs/app/vllm"
chmod +x "$bundle/rootfs/app/vllm"

# run VARIABLE COMMAND...: runs a container through `gpuhook runtime`.
run() {
    python3 - "$TOOLS/pytorch" "$@" >"$bundle/config.json" <<'PYTHON'
import json, sys
pytorch, variable, *command = sys.argv[1:]
mounts = [{"destination": path, "type": kind, "source": kind} for path, kind in
          [("/proc", "proc"), ("/dev", "tmpfs"), ("/dev/shm", "tmpfs"), ("/sys", "sysfs")]]
mounts += [{"destination": path, "source": path, "options": ["rbind", "ro"]} for path in ("/usr", pytorch)]
print(json.dumps({
    "ociVersion": "1.0.2",
    "root": {"path": "rootfs"},
    "process": {"args": command, "cwd": "/", "env": [f"PATH=/app:{pytorch}/bin:/usr/bin", "USER=root", variable]},
    "mounts": mounts,
    "linux": {
        "namespaces": [{"type": "pid"}, {"type": "mount"}],
        "devices": [{"path": "/dev/nvidia0", "type": "c", "major": 195, "minor": 0}],
        "resources": {"cpu": {"quota": 100000, "period": 100000}},
    },
}))
PYTHON
    "$GPUHOOK" --example b200-nvlink --state-dir "$bundle/state" --config "$bundle/config.toml" \
        runtime --runtime "$TOOLS/podman/bin/runc" -- --root "$bundle/runc" run --bundle "$bundle" "${bundle##*/}"
}

status=0
# expect DESCRIPTION PATTERN VARIABLE COMMAND...
expect() {
    local output verdict=PASS
    output=$(run "${@:3}") || true
    [[ $output =~ ^($2)$ ]] || verdict=FAIL status=1
    echo "$verdict $1: $output"
}

threads='import torch; print(torch.get_num_threads())'
expect "PyTorch's threads without the rule" '[2-9]|[0-9]{2,}' GPUHOOK_DISABLE=cpu-threads python -c "$threads"
expect "PyTorch's threads with it" 1 TERM=dumb python -c "$threads"
expect "OMP_NUM_THREADS for vllm serve" unset TERM=dumb vllm serve example
exit $status
