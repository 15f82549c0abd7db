#!/usr/bin/env bash
# The real HIP and CUDA runtimes, and the C libraries that the preload library must load under.
# shellcheck source=tests/setup/common.sh
. "$(dirname "$0")/common.sh"

debian_packages musl-tools binutils catatonit strace
conda_forge glibc-2.17 sysroot_linux-64=2.17
conda_forge glibc-2.28 sysroot_linux-64=2.28
conda_forge cuda-12 --no-deps cuda-cudart{,-dev}_linux-64=12 cuda-crt-dev_linux-64=12 cuda-driver-dev_linux-64=12
conda_forge cuda-13 --no-deps cuda-cudart{,-dev}_linux-64=13 cuda-crt-dev_linux-64=13 cuda-driver-dev_linux-64=13
conda_forge hip hip-runtime-amd=6.3.3
# The kernel's kfd_ioctl.h includes <drm/drm.h>, which Debian does not ship under that name.
ln -sfn libdrm "$TOOLS/hip/include/drm"
