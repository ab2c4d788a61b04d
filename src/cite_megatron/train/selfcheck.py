"""Ranks the candidates that are right on this GPU, before the weights load, and says why others are dropped.

A fault in a fast path may cost speed, but never the run and never a wrong weight.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cite_megatron.errors import CiteMegatronError, UnsupportedError
from cite_megatron.hardware import ENGINE, GET_ENGINE, Hardware
from cite_megatron.model.execution import Execution
from cite_megatron.plan.candidates import describe, name_of
from cite_megatron.plan.job import Job
from cite_megatron.plan.memory import gib
from cite_megatron.plan.resolve import Plan
from cite_megatron.pretrained.network import Network, randomness
from cite_megatron.processes import Processes, warn_of_idle_gpus
from cite_megatron.progress import log
from cite_megatron.run.config import TrainSettings
from cite_megatron.train.trainer import Trainer, loss_error, start_trainer
from cite_megatron.train.trials import Trial, described, try_candidate

_LEAD = 0.99  # a later candidate must win by more than the timing's noise
# Of the loss and of the whole gradient, from plain torch. They are wider than a trial's, since a trained
# model is deep, and near a minimum its gradient is a small difference of large terms.
LIMITS_ON_REAL_WEIGHTS = {"fp32": (1e-4, 0.01), "bf16": (0.01, 0.25), "fp8": (0.05, 0.9)}


class Selection:
    """Every rank calls each method, inside `joined_processes`."""

    def __init__(self, candidates: list[Execution], attempt: Callable[[Execution], Trial]) -> None:
        self._attempt, self._untried, self._last_form = attempt, list(candidates), _form(candidates[-1])
        self._usable: list[Trial] = []
        self.trials: list[Trial] = []  # all so far

    @classmethod
    def of(cls, job: Job, processes: Processes) -> "Selection":
        def attempt(execution: Execution) -> Trial:
            if not job.hardware.is_gpu or isinstance(job.architecture, Network):  # none of our kernels runs
                return Trial(execution)
            if not job.fits(execution):
                return Trial(execution, f"it would run out of memory, with {gib(job.bytes_of(execution))}")
            log.info("checking %s", name_of(execution))
            return try_candidate(job.architecture, execution, job.row_tokens, processes, job.shares)

        return cls(job.candidates, attempt)

    def survey(self) -> list[Trial]:
        """Those in the race. A backend's slower form is tried only where no faster one is left."""
        for candidate in list(self._untried):
            rivals = (each.execution for each in self._usable if each.execution.backend == candidate.backend)
            if any(_form(rival) != _form(candidate) for rival in rivals):
                continue
            self._untried.remove(candidate)
            self.trials.append(trial := self._attempt(candidate))
            if not trial.failure or self._may_go_untried(trial):
                self._usable.append(trial)
            if trial.failure:
                _warn(trial, is_used=trial in self._usable)
        return self._usable

    def fastest(self) -> Trial:
        if not (usable := self.survey()):
            failed = (f"{name_of(each.execution)}: {each.failure}" for each in self.trials if each.failure)
            raise UnsupportedError(
                f"no backend that these settings allow works on this GPU ({'; '.join(failed)}); "
                "`cite-megatron doctor` shows which do"
            )
        best = usable[0]
        for trial in usable:
            best = trial if trial.milliseconds < _LEAD * best.milliseconds else best
        for trial in usable:
            if trial is not best and not trial.failure:
                times = trial.milliseconds, best.milliseconds
                log.info(
                    "passed over %s: %.1f ms a micro-batch, against %.1f", name_of(trial.execution), *times
                )
        return best

    def drop(self, trial: Trial, failure: str) -> None:
        """For a candidate that passed its trial and then failed on the real weights."""
        self.trials.append(failed := Trial(trial.execution, failure))
        _warn(failed, is_used=False)
        self._usable.remove(trial)

    def _may_go_untried(self, trial: Trial) -> bool:
        """Where a GPU admits no second process, what torch itself ships may run, or what was asked for."""
        candidate = trial.execution
        is_stock = candidate.backend == "torch" and not candidate.compile and candidate.attention != "flash3"
        return not trial.took_place and (is_stock or _form(candidate) == self._last_form)


def _form(execution: Execution) -> tuple[object, ...]:
    """Candidates of one form differ only in their flash kernel, and race each other."""
    layers = execution.backend, execution.precision, execution.compile, execution.fused, execution.cublaslt
    return *layers, execution.attention == "sdpa"


def _warn(trial: Trial, is_used: bool) -> None:
    if trial.took_place:
        fate = "is dropped"
    else:
        fate = "could not be tried in a process of its own" + ("" if is_used else ", and is dropped")
    log.warning("%s %s: %s; %s", name_of(trial.execution), fate, trial.failure, _cure(trial))


def _cure(trial: Trial) -> str:
    execution, failure = trial.execution, trial.failure or ""
    if re.search(r"C compiler|Python\.h|\bgcc\b|/cc\b", failure):
        return "Triton needs a C compiler and Python's headers, as from `apt install gcc python3-dev`"
    if "out of memory" in failure:
        return "end other processes on this GPU, or see what `train --dry-run` suggests"
    if not trial.took_place:
        return "the GPU must admit a second process, which its Default compute mode does"
    if execution.backend == ENGINE:
        return f"{GET_ENGINE}, or skip it with backend=torch"
    if execution.attention == "flash3":
        return "build FlashAttention-3 against this torch, or skip it with attention=flash2"
    return "try another release of torch or of NVIDIA's driver, and report what `cite-megatron doctor` prints"


@contextmanager
def loaded_trainer(plan: Plan, processes: Processes, load: Callable[[Trainer], None]) -> Iterator[Trainer]:
    """On the fastest path that is right here. `load` fills a new trainer, and may be called for several."""
    job, hardware = plan.job, plan.job.hardware
    job.refuse_unless_it_fits()
    if hardware.is_gpu:
        _warn_of_what_is_missing(plan.config, hardware)
    selection = Selection.of(job, processes)
    while True:
        chosen = selection.fastest()
        execution = chosen.execution
        try:
            with start_trainer(
                job.architecture, execution, plan.config, job.row_tokens, plan.stream.steps
            ) as trainer:
                load(trainer)
                failure = next(filter(None, processes.gather(_fault_on_real_rows(trainer, plan))), None)
                if not failure:
                    _announce(chosen, hardware, processes)
                    _settle(trainer, plan)
                    yield trainer
                    return
        except torch.OutOfMemoryError:
            raise UnsupportedError(
                f"{hardware.name} ran out of memory, though the plan fits; end other processes on it, or "
                f"{job.smaller_than(execution)}"
            ) from None
        selection.drop(chosen, failure)


def _fault_on_real_rows(trainer: Trainer, plan: Plan) -> str | None:
    """A trial has no real weights, and no other ranks. This compares the whole model with plain torch."""
    execution = trainer.execution
    if execution.is_plain or not plan.stream.steps:
        return None
    try:
        loss, plain_loss, gap = trainer.compare_with_plain(plan.stream.batch(1))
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


def _settle(trainer: Trainer, plan: Plan) -> None:
    if keys := randomness(vars(plan.job.architecture.config.get_text_config())):
        log.info("training leaves out the model's %s", " and ".join(keys))
    if trainer.execution.is_stock and plan.stream.steps:
        way = trainer.model.settle(trainer.readable(plan.stream.batch(1))[0], plan.job.row_tokens)
        log.info("samples are shown to stay apart in %s", way)
        if plan.job.shares:
            log.info("transformers' own layers cannot share a first paper, so each partner reads it anew")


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
