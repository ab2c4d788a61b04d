#!/usr/bin/env bash
# Installs Transformer Engine for the stand-in, with g++ and no CUDA toolkit. It lies in .venv-floor/engine, off
# Python's path, since `backend=auto` would choose it in the torch backend's tests. Users follow docs/gpu.md.
set -euo pipefail
cd "$(dirname "$0")/.."
release=2.21.0
cublas=13.4.1.3 # torch's own lacks a function that this release calls

python=$PWD/.venv-floor/bin/python
engine=$PWD/.venv-floor/engine
if [ "$engine/.installed" -nt tools/install_engine.sh ]; then exit 0; fi
echo "Installing Transformer Engine $release for the stand-in" >&2
rm -rf "$engine"
scratch=$engine/scratch
mkdir -p "$scratch"

unpack() { UV_NATIVE_TLS=1 .venv-floor/bin/uv pip install --quiet --python "$python" --no-deps --target "$@"; }
unpack "$engine/site" "transformer-engine==$release" "transformer-engine-cu13==$release" \
  einops importlib-metadata ml-dtypes nvdlfw-inspect nvidia-cudnn-frontend onnx onnx-ir onnxscript zipp
unpack "$scratch" "nvidia-cublas==$cublas" 'nvidia-cuda-cccl~=13.0.0' 'nvidia-cuda-crt~=13.0.0'
mv "$scratch/nvidia/cu13/lib" "$engine/cublas"

# The binding to torch comes as source. It has no kernel of its own, so a host compiler is enough.
"$python" -m pip download --quiet --disable-pip-version-check --no-deps --no-build-isolation --dest "$scratch" \
  "transformer-engine-torch==$release"
tar --extract --strip-components 1 --directory "$scratch" --file "$scratch"/transformer_engine_torch-*.tar.gz
packages=$("$python" -c 'import site; print(site.getsitepackages()[0])')
headers=(
  "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
  "$scratch"/{common_headers{,/common,/common/include},csrc}
  "$packages"/{torch/include{,/torch/csrc/api/include},nvidia/{cu13,cudnn,nccl}/include}
  "$scratch"/nvidia/cu13/include{,/cccl}
)
# Most of the time goes into torch's headers, so all files are compiled as one. The module's own comes first.
module=$scratch/csrc/extensions/pybind.cpp
mapfile -t others < <(find "$scratch/csrc" -name '*.cpp' ! -path "$module" | LC_ALL=C sort)
printf '#include "%s"\n' "$module" "${others[@]}" |
  g++ -x c++ - -std=c++17 -w -shared -fPIC -fvisibility=hidden "${headers[@]/#/-I}" \
    -DTORCH_EXTENSION_NAME=transformer_engine_torch -DTORCH_API_INCLUDE_EXTENSION_H -DUSE_C10D_NCCL \
    -L"$packages/torch/lib" -ltorch_python -ltorch -ltorch_cpu -lc10 \
    -o "$engine/site/transformer_engine/wheel_lib/transformer_engine_torch.so"
rm -rf "$scratch"
touch "$engine/.installed"
