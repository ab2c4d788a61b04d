"""Where training begins: what must be settled before megatron is imported, since that starts CUDA."""

import os
import subprocess

from cite_megatron.hardware import import_megatron
from cite_megatron.run.config import TrainConfig


def train_model(config: TrainConfig) -> None:
    """Trains, or resumes, or returns at once if the run is finished. Under torchrun every rank calls it."""
    set_cuda_connections(config.tensor_parallel)
    import_megatron()
    from cite_megatron.train import loop

    loop.train_model(config)


def set_cuda_connections(tensor_parallel: int) -> None:
    """As Megatron-Bridge does. CUDA reads this once, as it starts, and a value of the user's stays.

    With one queue a collective starts before the GEMM that is meant to hide it, which tensor parallelism
    needs up to Hopper. Otherwise one queue would only hold the streams up.
    """
    connections = 32 if _gpu_generation() >= 10 else 1 if tensor_parallel > 1 else 8
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(connections))


def _gpu_generation() -> int:
    """The major compute capability, or 0. torch cannot tell it without starting CUDA."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return int(subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.split(".")[0])
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return 0
