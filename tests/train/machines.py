"""GPUs that are not here, for planning."""

from dataclasses import replace

import torch

from benchmarks.training.workload import architecture_of
from cite_megatron.hardware import Hardware
from cite_megatron.plan.job import Job
from cite_megatron.run.config import TrainSettings

H100 = Hardware(torch.device("cuda"), "NVIDIA H100 80GB HBM3", 79 << 30, (9, 0), has_triton=True)
WITH_ENGINE = replace(H100, has_transformer_engine=True)
A100 = replace(WITH_ENGINE, name="A100", capability=(8, 0))
LLAMA = architecture_of("llama-3.2-3b")


def choose(hardware, architecture=LLAMA, processes=1, **settings):
    return Job(TrainSettings(**settings), architecture, hardware, processes, 4096).execution
