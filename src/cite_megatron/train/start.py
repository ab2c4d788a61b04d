"""Gives a run its trainer: on the fastest path that is right on this machine, with the weights loaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cite_megatron.errors import CiteMegatronError, UnsupportedError
from cite_megatron.progress import log
from cite_megatron.train.backends import describe
from cite_megatron.train.config import TrainSettings
from cite_megatron.train.gap import loss_error
from cite_megatron.train.hardware import GET_ENGINE, Hardware
from cite_megatron.train.inputs import RunInputs
from cite_megatron.train.layouts import Layouts
from cite_megatron.train.processes import Processes, warn_of_idle_gpus
from cite_megatron.train.selfcheck import Selection
from cite_megatron.train.trainer import Trainer, start_trainer
from cite_megatron.train.trials import Trial, described

# Of the loss and of the whole gradient, from plain torch. They are wider than a trial's, since a trained
# model is deep, and near a minimum its gradient is a small difference of large terms.
LIMITS_ON_REAL_WEIGHTS = {"fp32": (1e-4, 0.01), "bf16": (0.01, 0.25), "fp8": (0.05, 0.9)}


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
    layouts = Layouts(settings, architecture, hardware, row_tokens)
    if hardware.is_gpu:
        layouts.refuse_unless_it_fits(processes.count)
        _warn_of_what_is_missing(settings, hardware)
    selection = Selection.of(settings, architecture, hardware, processes, row_tokens)
    while True:
        chosen = selection.fastest()
        execution = chosen.execution
        try:
            with start_trainer(architecture, execution, settings, row_tokens, inputs.stream.steps) as trainer:
                load(trainer)
                failure = next(filter(None, processes.gather(_fault_on_real_rows(trainer, inputs))), None)
                if not failure:
                    _announce(chosen, hardware, processes)
                    yield trainer
                    return
        except torch.OutOfMemoryError:
            raise UnsupportedError(
                f"{hardware.name} ran out of memory, though the plan fits; end other processes on it, or "
                f"{layouts.smaller_than(execution, processes.count)}"
            ) from None
        selection.drop(chosen, failure)


def _fault_on_real_rows(trainer: Trainer, inputs: RunInputs) -> str | None:
    """A trial has no real weights, and no other ranks. This compares the whole model with plain torch."""
    execution = trainer.execution
    if execution.is_plain or not inputs.stream.steps:
        return None
    try:
        loss, plain_loss, gap = trainer.compare_with_plain(inputs.stream.batch(1))
    except (CiteMegatronError, torch.OutOfMemoryError):
        raise
    except Exception as fault:  # a library's or a compiler's, in what only this layout calls
        return described(fault)
    loss_limit, gradient_limit = LIMITS_ON_REAL_WEIGHTS[execution.precision]
    figures = (
        f"on the first rows its loss is {loss:.4f}, {loss - plain_loss:+.4f} from plain torch in "
        f"{execution.plain().precision.upper()}, and its gradient differs by {gap.error:.1%}"
    )
    if not (loss_error(loss, plain_loss) <= loss_limit and gap.error <= gradient_limit):
        return figures
    log.info("%s: %s", "the price of FP8" if execution.precision == "fp8" else "the chosen path", figures)
    return None


def _warn_of_what_is_missing(settings: TrainSettings, hardware: Hardware) -> None:
    if hardware.engine_fault and settings.backend == "auto":
        log.warning("Transformer Engine is dropped: %s; %s", hardware.engine_fault, GET_ENGINE)
    if not hardware.has_triton and settings.compile is None:
        log.warning("the fused layers are dropped: they need Triton; run `pip install triton`")
    warn_of_idle_gpus()


def _announce(chosen: Trial, hardware: Hardware, processes: Processes) -> None:
    log.info("backend: %s", describe(chosen.execution, hardware, processes.count, chosen.attention))
    if "unfused" in (chosen.attention or ""):
        log.warning(
            "Transformer Engine has no fused attention for this model and GPU, and uses a slow kernel; "
            "install flash-attn or a newer cuDNN, or set backend=torch"
        )
