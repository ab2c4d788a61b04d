"""Ranks the candidates that are right on this GPU, before the weights load, and says why others are dropped.

A fault in a fast path may cost speed, but never the run and never a wrong weight.
"""

import re
from collections.abc import Callable, Iterator

from cite_megatron.errors import UnsupportedError
from cite_megatron.model.architecture import Architecture
from cite_megatron.model.execution import Execution
from cite_megatron.progress import log
from cite_megatron.train.backends import Backend, candidates, choose_execution, name_of
from cite_megatron.train.config import TrainSettings
from cite_megatron.train.hardware import ENGINE, GET_ENGINE, Hardware
from cite_megatron.train.memory import estimate_memory, fit_to_memory, gib
from cite_megatron.train.processes import Processes
from cite_megatron.train.trials import Trial, try_candidate

_LEAD = 0.99  # a later candidate must win by more than the timing's noise


class Selection:
    """Every rank calls each method, inside `joined_processes`."""

    def __init__(self, backends: list[Backend], attempt: Callable[[Execution], Trial]) -> None:
        self._attempt, self._last_form = attempt, backends[-1][-1]
        self._backends: list[tuple[Iterator[list[Execution]], list[Trial]]] = [
            (iter(forms), []) for forms in backends
        ]
        self.trials: list[Trial] = []  # all so far

    @classmethod
    def of(
        cls,
        settings: TrainSettings,
        architecture: Architecture,
        hardware: Hardware,
        processes: Processes,
        row_tokens: int,
    ) -> "Selection":
        def attempt(candidate: Execution) -> Trial:
            sizes = processes.count, row_tokens
            execution = fit_to_memory(architecture, candidate, settings, hardware, *sizes)
            if not hardware.is_gpu:
                return Trial(execution)
            memory = estimate_memory(architecture, execution, settings, *sizes)
            if not memory.fits(hardware):
                return Trial(execution, f"it would run out of memory, with {gib(memory.total)}")
            log.info("checking %s", name_of(execution))
            return try_candidate(architecture, execution, row_tokens, processes)

        return cls(candidates(settings, architecture, hardware, processes.count), attempt)

    def survey(self) -> list[Trial]:
        """Those in the race. A backend's slower form is tried only where no faster one is left."""
        for forms, usable in self._backends:
            while not usable and (form := next(forms, None)):
                for candidate in form:
                    self.trials.append(trial := self._attempt(candidate))
                    if not trial.failure or self._may_go_untried(candidate, trial):
                        usable.append(trial)
                    if trial.failure:
                        _warn(trial, is_used=trial in usable)
        return [trial for _, usable in self._backends for trial in usable]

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
        for _, usable in self._backends:
            usable[:] = [each for each in usable if each is not trial]

    def _may_go_untried(self, candidate: Execution, trial: Trial) -> bool:
        """Where a GPU admits no second process, what torch itself ships may run, or what was asked for."""
        is_stock = candidate.backend == "torch" and not candidate.compile and candidate.attention != "flash3"
        return not trial.took_place and (is_stock or candidate in self._last_form)


def select_execution(
    settings: TrainSettings,
    architecture: Architecture,
    hardware: Hardware,
    processes: Processes,
    row_tokens: int,
) -> Execution:
    """The winner of the trials, for a caller that has no weights to check it on."""
    if not hardware.is_gpu:
        return choose_execution(settings, architecture, hardware, processes.count, row_tokens)
    return Selection.of(settings, architecture, hardware, processes, row_tokens).fastest().execution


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
