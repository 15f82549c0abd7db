#!/usr/bin/env bash
# The checkers of dependencies and of shell scripts.
# shellcheck source=tests/setup/common.sh
. "$(dirname "$0")/common.sh"

conda_forge lints cargo-deny shellcheck
