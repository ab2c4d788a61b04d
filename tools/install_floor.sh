#!/usr/bin/env bash
# Installs the package into .venv-floor, on Python 3.12 and the oldest torch, transformers and megatron-core
# that it supports there. The install is a user's plain one, not editable, and torch is the CUDA build (5 GB).
# PYTHON_FLOOR names the interpreter for a new environment.
set -euo pipefail
cd "$(dirname "$0")/.."
floors=(torch==2.11.0 transformers==5.17.0 megatron-core==0.21.0)

stamp=.venv-floor/.installed
sources=(pyproject.toml setup.py CMakeLists.txt csrc src tools/install_floor.sh)
built=(-name __pycache__ -o -name '*.so' -o -name '*.egg-info') # which the editable install writes into src
if [ -f "$stamp" ] && [ -z "$(find "${sources[@]}" \( "${built[@]}" \) -prune -o -type f -newer "$stamp" -print)" ]; then
  exit 0
fi

if [ ! -x .venv-floor/bin/uv ]; then
  # pyenv offers a release only when it is asked for it.
  PYENV_VERSION=3.12 "${PYTHON_FLOOR:-python3.12}" -m venv .venv-floor || {
    echo "error: Python 3.12 is needed; name one with PYTHON_FLOOR" >&2
    exit 1
  }
  .venv-floor/bin/pip install --quiet --disable-pip-version-check uv
fi
echo "Installing ${floors[*]} and cite_megatron into .venv-floor" >&2
# uv unpacks these several times as fast as pip does. It is told to trust what the system trusts, as pip does.
install() { UV_NATIVE_TLS=1 .venv-floor/bin/uv pip install --quiet --python .venv-floor "$@"; }
install "${floors[@]}" --requirements pyproject.toml hypothesis lxml pytest pytest-xdist statsmodels
rm -rf build/lib.*-312  # or a module that has left the tree would be installed again
.venv-floor/bin/pip install --quiet --disable-pip-version-check --no-compile .
touch "$stamp"
