# Sourced by the other scripts. On Debian or Ubuntu it installs what is missing; elsewhere it names it.
# shellcheck shell=bash

missing_packages=()
missing_names=()

# need DEBIAN_PACKAGE DESCRIPTION TEST...: notes the package as missing if TEST fails.
need() {
    local package=$1 description=$2
    shift 2
    "$@" >/dev/null 2>&1 && return
    missing_packages+=("$package")
    missing_names+=("$description")
}

has_library() { PATH=$PATH:/sbin:/usr/sbin ldconfig -p | grep -F "$1"; }

need_rust() {
    if ! command -v cargo >/dev/null; then
        echo "Rust 1.88 or later is missing. Install it from https://rustup.rs and run this again." >&2
        exit 1
    fi
    need gcc "a C compiler" command -v cc
    need libc6-dev "the C library's headers" sh -c 'echo "#include <stdio.h>" | cc -E -'
}

need_rust_and_pocl() {
    need_rust
    need ocl-icd-libopencl1 "the OpenCL loader" has_library libOpenCL.so.1
    need pocl-opencl-icd "PoCL, an OpenCL driver" grep -rq pocl /etc/OpenCL/vendors
}

install_missing() {
    ((${#missing_packages[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install these, and run this again:" >&2
        printf '  %s\n' "${missing_names[@]}" >&2
        exit 1
    fi
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    echo "Installing with apt-get: ${missing_packages[*]}" >&2
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing_packages[@]}" >&2
    missing_packages=()
    missing_names=()
}
