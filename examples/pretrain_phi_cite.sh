#!/usr/bin/env bash
# Continually pre-trains Phi-3.5-mini-instruct on a citation dataset. Build the dataset once:
#
#   cite-megatron build pubmed/ --tokenizer microsoft/Phi-3.5-mini-instruct --pairs 4000000 --output data/phi
#
# Then start it in either way, and in the same way again to resume:
#
#   torchrun --nproc-per-node 8 examples/pretrain_phi_cite.sh
#   bash examples/pretrain_phi_cite.sh --arm unaware --output runs/phi-unaware precision=fp8
#
# Under bash, SIGTERM or Ctrl-C makes the run save and stop, however long the save takes.
# The settings are in pretrain_phi_cite.yaml, and arguments are those of `cite-megatron train`.
# torchrun hands its script to Python, so this file is valid in both languages: Python reads the
# bash part as a string, and bash never gets past its exit.
""":"
if nvidia-smi -L >/dev/null 2>&1; then processes=gpu; else processes=1; fi
# torchrun kills its workers 30 seconds after a signal, so the trainer is asked to save through a file instead.
requests=$(mktemp -d) || exit
export CITE_MEGATRON_STOP_FILE=$requests/stop
trap 'touch "$CITE_MEGATRON_STOP_FILE"' TERM INT
trap 'rm -r "$requests"' EXIT
torchrun --standalone --local-addr 127.0.0.1 --signals-to-handle SIGTERM,SIGHUP,SIGQUIT \
  --nproc-per-node "${NPROC_PER_NODE:-$processes}" "$0" "$@" &
while kill -0 $! 2>/dev/null; do wait $!; done  # a signal ends the wait, and not the job
wait $!
exit
":"""

import sys
from pathlib import Path

from cite_megatron.cli.app import main

main(["train", "--config", str(Path(__file__).with_suffix(".yaml")), *sys.argv[1:]])
