#!/bin/sh
# Set up a Vulkan driver that runs on the CPU, so that --provider webgpu works on Linux with no GPU.
# It prints the variables to export:  eval "$(scripts/software_gpu.sh FOLDER)"
#
# The driver is conda-forge's lavapipe, as Debian 12's is too old. The loader comes with it.
set -eu

if [ $# -ne 1 ]; then
    echo "usage: $0 FOLDER" >&2
    exit 2
fi
folder=$(realpath -m "$1")
driver="$folder/env/share/vulkan/icd.d/lvp_icd.$(uname -m).json"

if [ ! -f "$driver" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "$0: micromamba is missing. Install it, and run this again" >&2
        exit 2
    fi
    micromamba create --yes --quiet --prefix "$folder/env" --override-channels \
        --channel conda-forge mesa-lavapipe libvulkan-loader >&2
fi

# The loader has a folder to itself, so that conda's other libraries do not hide the system's.
mkdir -p "$folder/loader" "$folder/run"
ln -sf ../env/lib/libvulkan.so.1 "$folder/loader/"

cat <<EXPORTS
export VK_DRIVER_FILES="$driver"
export LD_LIBRARY_PATH="$folder/loader\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
export XDG_RUNTIME_DIR="\${XDG_RUNTIME_DIR:-$folder/run}"
export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1
EXPORTS
