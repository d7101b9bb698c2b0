# Sourced by the scripts that need NVIDIA's run-time compiler and CUDA's headers.
# shellcheck shell=bash

# shellcheck source=scripts/prerequisites.sh
source scripts/prerequisites.sh

cuda_folder=$(realpath -m "${CARGO_TARGET_DIR:-target}/cuda")
nvidia=$cuda_folder/wheels/nvidia
nvidia_11=$cuda_folder/wheels-11/nvidia
nvidia_13=$cuda_folder/wheels-13/nvidia

# Unpacks NVIDIA's own wheels from PyPI under the build folder, once.
fetch_nvrtc() {
    pip_unpack "$cuda_folder/wheels" --no-deps nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79
    rm -f "$nvidia"/cuda_nvrtc/lib/*.alt.*
}

# The oldest major version that vaddr supports.
fetch_nvrtc_11() {
    pip_unpack "$(dirname "$nvidia_11")" --no-deps nvidia-cuda-nvrtc-cu11==11.8.89
}

# The newest, whose wheel has another layout.
fetch_nvrtc_13() {
    pip_unpack "$(dirname "$nvidia_13")" --no-deps nvidia-cuda-nvrtc==13.0.88
    rm -f "$nvidia_13"/cu13/lib/*.alt.*
}
