"""Gives a run its trainer: on the fastest path that is right on this machine, with the weights loaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cite_megatron.errors import UnsupportedError
from cite_megatron.progress import log
from cite_megatron.train.backends import describe
from cite_megatron.train.config import TrainSettings
from cite_megatron.train.hardware import Hardware
from cite_megatron.train.inputs import RunInputs
from cite_megatron.train.processes import Processes, warn_of_idle_gpus
from cite_megatron.train.selfcheck import select_execution
from cite_megatron.train.trainer import Trainer, start_trainer


@contextmanager
def loaded_trainer(
    settings: TrainSettings,
    inputs: RunInputs,
    hardware: Hardware,
    processes: Processes,
    load: Callable[[Trainer], None],
) -> Iterator[Trainer]:
    """Every rank calls this. `load` fills a new trainer, and may be called for more than one."""
    architecture, row_tokens = inputs.model.architecture, inputs.dataset.row_tokens
    execution = select_execution(settings, architecture, hardware, processes, row_tokens)
    log.info("backend: %s", describe(execution, hardware, processes.count))
    warn_of_idle_gpus()
    with start_trainer(architecture, execution, settings, row_tokens, inputs.stream.steps) as trainer:
        load(trainer)
        yield trainer


@contextmanager
def refusing_what_does_not_fit(settings: TrainSettings, hardware: Hardware) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UnsupportedError(
            f"{hardware.name} is out of memory; lower micro_rows, or raise recompute_layers or "
            "tensor_parallel (train --dry-run suggests a layout), then run the same command again"
        ) from None
