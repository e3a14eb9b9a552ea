#!/bin/sh
# Unpacks other OpenCL drivers and compilers, and Python for aarch64, under .venv/drivers. It installs nothing on the
# system. Without an argument it gets only Intel's CPU runtime, for `make test`. `all` is for `make check-drivers`.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
drivers=$checkout/.venv/drivers

get() {
    prefix=$drivers/$1
    shift
    [ -e "$prefix/.complete" ] && return
    rm -rf "$prefix"
    "$@"
    touch "$prefix/.complete"
}

from_conda_forge() {
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# Takes a release, an architecture and packages. This apt has a state of its own, in which nothing is installed.
from_debian() {
    state=$(mktemp -d)
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$prefix"
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >"$state/sources.list"
    touch "$state/status"
    apt="apt-get -qq -o Dir::State=$state -o Dir::State::status=$state/status -o Dir::Cache=$state
        -o Dir::Etc::SourceList=$state/sources.list -o Dir::Etc::SourceParts=- -o APT::Sandbox::User=$(id -un)
        -o APT::Architecture=$2 -o APT::Architectures::=$2"
    shift 2
    $apt update
    $apt install --yes --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$prefix"; done
    rm -rf "$state"
}

python_for_arm() {
    from_debian bookworm arm64 python3 libstdc++6
    "${UV:-$checkout/.venv/bin/uv}" pip install --quiet --system-certs --target "$prefix/packages" --python-version 3.11 \
        --python-platform aarch64-manylinux_2_36 --requirement "$checkout/docker/constraints.txt"
}

if [ "$(uname -sm)" != "Linux x86_64" ] || ! command -v micromamba >/dev/null; then
    echo "WARNING: the tests on other drivers need micromamba on x86-64 Linux, and will be skipped." >&2
    exit
fi
get intel from_conda_forge intel-opencl-rt=2026.2
if [ "${1:-}" = all ]; then
    get debian-13 from_debian trixie amd64 mesa-opencl-icd clang-17 lld-17 rocm-device-libs-17 qemu-user
    get debian-12 from_debian bookworm amd64 intel-opencl-icd
    get aarch64 python_for_arm
fi
