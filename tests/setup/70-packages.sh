#!/usr/bin/env bash
# What packaging/build needs, and the oldest C library that the packages support.
# shellcheck source=tests/setup/common.sh
. "$(dirname "$0")/common.sh"

debian_packages binutils rpm
conda_forge glibc-2.28 sysroot_linux-64=2.28
