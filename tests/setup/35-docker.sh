#!/usr/bin/env bash
# dockerd and its client, with the containerd and runc that Debian pairs them with.
# shellcheck source=tests/setup/common.sh
source "$(dirname "$0")/common.sh"

unpack_docker() {
    local work package
    work=$(mktemp -d)
    flock "$TOOLS/.apt-lock" apt-get update -qq
    (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download "$@")
    for package in "$work"/*.deb; do
        dpkg-deb -x "$package" "$TOOLS/docker"
    done
    rm -rf "$work"
}

once docker unpack_docker docker.io containerd runc
debian_packages libdevmapper1.02.1 libseccomp2
