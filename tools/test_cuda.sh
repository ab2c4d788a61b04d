#!/usr/bin/env bash
# Runs the CUDA code on the stand-in for an H100, with the oldest versions that we support. It needs no GPU.
# Arguments go to pytest: -k engine picks Transformer Engine's tests, and -k 'not whole' leaves out the models'
# whole depth, as CI does.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/install_floor.sh
tools/install_engine.sh
export PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1

# megatron uses Transformer Engine wherever it finds it, so only its own tests may see it.
chosen=0
on_the_standin() {
  local status=0
  .venv-floor/bin/python tools/standin "$@" || status=$?
  case $status in
    0) chosen=1 ;;
    5) ;; # the arguments chose none of these tests
    *) exit "$status" ;;
  esac
}
on_the_standin pytest tests/cuda --ignore tests/cuda/test_engine.py "$@"
on_the_standin --engine pytest tests/cuda/test_engine.py "$@"
[ "$chosen" = 1 ]
