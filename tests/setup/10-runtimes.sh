#!/usr/bin/env bash
# runc, crun and podman, and what the test root filesystems are made of.
# shellcheck source=tests/setup/common.sh
source "$(dirname "$0")/common.sh"

debian_packages busybox-static musl-tools strace uidmap
conda_forge podman 'podman=5.8' 'runc=1.4' 'crun=1.27'
