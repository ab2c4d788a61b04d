#!/usr/bin/env bash
# Trains on several nodes. Submit it from the repository's root, and again to resume:
#
#   sbatch examples/pretrain_multinode.slurm
#   sbatch --nodes 8 examples/pretrain_multinode.slurm --config examples/pretrain_phi_cite.yaml
#
# Arguments are those of `cite-megatron train`. All nodes must see the same dataset, run folder and
# Hugging Face cache. If a node's name resolves to its loopback address, export GLOO_SOCKET_IFNAME
# with the interface that joins the nodes.
#SBATCH --job-name=cite-megatron
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# --exclusive does not grant a node's memory, and a save holds a copy of the checkpoint there.
#SBATCH --mem=0
#SBATCH --time=08:00:00
# Five minutes before the time is up, this script alone gets SIGTERM, and asks training to save and stop.
#SBATCH --signal=B:TERM@300
set -euo pipefail

# srun and torchrun kill what they signal, so the request is a file. It is enough that one rank sees it, and
# this script runs on the first node.
requests=$(mktemp -d)
export CITE_MEGATRON_STOP_FILE=$requests/stop
trap 'touch "$CITE_MEGATRON_STOP_FILE"' TERM
trap 'rm -r "$requests"' EXIT
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${RENDEZVOUS_PORT:-29500}" \
    -m cite_megatron train --config examples/pretrain_llama_cite.yaml "$@" &
while kill -0 $! 2>/dev/null; do wait $! || true; done  # a signal ends the wait, and not the job
wait $!
