#!/usr/bin/env bash
# Installs the package into .venv and runs a whole small study, with its controls, in a generated world.
# Arguments override its settings, as in `planted.seed=1`.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/install.sh
# The model is so small that its threads would mostly wait for each other, above all on a busy machine.
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
exec .venv/bin/cite-megatron study examples/study_quickstart.yaml "$@"
