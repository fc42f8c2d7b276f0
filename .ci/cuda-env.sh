# Source this to build with `--features cuda` on a machine that has no GPU. It installs CUDA 13.0 from conda-forge.
toolkit="${XDG_CACHE_HOME:-$HOME/.cache}/sconce-cuda-13.0"
if [ ! -x "$toolkit/bin/nvcc" ]; then
    micromamba create --yes --quiet --prefix "$toolkit" --channel conda-forge cuda-version=13.0 \
        cuda-cccl cuda-cudart-dev cuda-driver-dev cuda-nvcc-impl cuda-nvcc-tools cuda-nvrtc-dev libcublas-dev libcurand-dev
fi
export CUDA_ROOT="$toolkit/targets/x86_64-linux"
export CUDA_PATH="$CUDA_ROOT"
export CUDA_COMPUTE_CAP="${CUDA_COMPUTE_CAP:-90}"
export LIBRARY_PATH="$CUDA_ROOT/lib:$CUDA_ROOT/lib/stubs"
export PATH="$toolkit/bin:$PATH"
