#!/bin/sh
# Compiles causal-conv1d for SM90 alone, against the torch of the given Python. Needs nvcc, and no GPU.
set -eu
python=$1
pins=$(dirname "$0")/constraints.txt
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
export CAUSAL_CONV1D_FORCE_BUILD=TRUE

"$python" -m pip install --constraint "$pins" ninja packaging setuptools wheel
"$python" -m pip download --constraint "$pins" --no-deps --no-build-isolation --no-binary causal-conv1d \
    --dest "$source" causal-conv1d
tar --extract --file "$source"/*.tar.gz --directory "$source" --strip-components 1

# Its setup.py lists nine architectures and ignores TORCH_CUDA_ARCH_LIST, so the list is replaced after it is made.
anchor='^    if FORCE_CXX11_ABI:$'
grep --quiet "$anchor" "$source/setup.py"
sed --in-place "/$anchor/i\\    cc_flag = ['-gencode', 'arch=compute_90,code=sm_90']" "$source/setup.py"
"$python" -m pip install --no-deps --no-build-isolation "$source"
