#!/usr/bin/env bash
# A Python environment with NVIDIA's bindings, the test runner and the linters.
# shellcheck source=tests/setup/common.sh
source "$(dirname "$0")/common.sh"

# From conda-forge, so that the interpreter and its libraries are one folder that a container can mount.
python_environment() {
    micromamba create -q -y --root-prefix "$TOOLS/.mamba" -p "$TOOLS/python" -c conda-forge --override-channels "$1" pip
    "$TOOLS/python/bin/python" -m pip install -q --root-user-action=ignore "${@:2}"
}

once python python_environment python=3.12 msgspec==0.23.0 mypy==2.5.0 nvidia-ml-py==13.620.70 pytest==9.2.0 ruff==0.17.8
