# Sourced by the scripts that need NVIDIA's run-time compiler and CUDA's headers.
# shellcheck shell=bash

# shellcheck source=scripts/prerequisites.sh
source scripts/prerequisites.sh

cuda_folder=$(realpath -m "${CARGO_TARGET_DIR:-target}/cuda")
nvidia=$cuda_folder/wheels/nvidia

# Unpacks NVIDIA's own wheels from PyPI under the build folder, once.
fetch_nvrtc() {
    [[ -d $nvidia ]] && return
    need python3-pip "Python's pip" python3 -m pip --version
    install_missing
    echo "Fetching NVRTC and CUDA's headers with pip (93 MB)" >&2
    rm -rf "$cuda_folder/partial"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
        --target "$cuda_folder/partial" nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79 >&2
    rm -f "$cuda_folder"/partial/nvidia/cuda_nvrtc/lib/*.alt.*
    mv "$cuda_folder/partial" "$cuda_folder/wheels"
}
