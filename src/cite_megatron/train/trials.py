"""Tries a candidate in a process of its own, so that nothing it does can end the run.

A bad address in a kernel makes CUDA refuse every later call of its process, and may first overwrite what
another candidate would be judged by. So no process tries two.
"""

import math
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cite_megatron.errors import one_line
from cite_megatron.hardware import ENGINE, import_megatron
from cite_megatron.model.execution import Execution
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.processes import Processes, joined_processes
from cite_megatron.workers import open_dedicated

# For the reference, and again for the candidate. It allows for compiling, and stays under the ten minutes
# for which NCCL lets the other ranks wait.
LIMIT_SECONDS = 420


@dataclass(frozen=True)
class Trial:
    execution: Execution
    failure: str | None = None
    error: float = 0.0  # of the worst gradient
    milliseconds: float = math.inf  # for a micro-batch of the whole model
    attention: str | None = None  # the kernel that Transformer Engine chose
    took_place: bool = True  # if not, the failure says nothing of the candidate

    @property
    def verdict(self) -> str:
        if self.failure:
            return f"no: {self.failure}"
        kernel = f", with {self.attention}" if self.attention else ""
        return f"yes: {self.milliseconds:.1f} ms, worst gradient {self.error:.1%} from fp32{kernel}"


def try_candidate(
    architecture: Architecture,
    execution: Execution,
    row_tokens: int,
    processes: Processes,
    shares: bool = False,
) -> Trial:
    """Each rank tries alone, on its own GPU. A failure on any counts for all, as does the slowest time."""
    with tempfile.NamedTemporaryFile() as output, _own_process(output.name, execution) as child:

        def on_every_rank(task: Callable[..., Trial], *arguments: Any) -> Trial:
            trials = processes.each(lambda: _outcome(child, task, arguments, execution, Path(output.name)))
            worst = max(trials, key=lambda trial: (bool(trial.failure), trial.milliseconds))
            return replace(worst, execution=execution)

        prepared = on_every_rank(_prepare, architecture, execution, row_tokens, shares)
        return replace(prepared, took_place=False) if prepared.failure else on_every_rank(_attempt)


def described(fault: BaseException) -> str:
    return f"{type(fault).__name__}: {one_line(fault, 300)}"


def _own_process(output: str, execution: Execution) -> Any:
    return open_dedicated(_detach, [(output, execution.backend == ENGINE)])


def _outcome(
    child: Executor, task: Callable[..., Trial], arguments: Any, execution: Execution, output: Path
) -> Trial:
    try:
        trial = child.submit(_guarded, task, arguments, execution).result(LIMIT_SECONDS)
    except TimeoutError:
        trial = Trial(execution, f"it gave no answer in {LIMIT_SECONDS} seconds")
    except BrokenExecutor as death:
        signal = re.search(r"SIG[A-Z]+", str(death).rpartition("exit codes")[2])
        trial = Trial(execution, f"it crashed its process{f' ({signal[0]})' if signal else ''}")
    # A compiler or a library prints its reason, and raises only that it failed.
    printed = re.search(r"(?im)^.*\berror\b.*$", output.read_text(errors="replace"))
    if trial.failure and printed:
        return replace(trial, failure=f"{trial.failure}, and printed {printed[0].strip()[-200:]!r}")
    return trial


# The rest runs in the trial's process.
_held = ExitStack()
_bench: Any = None


def _detach(output: str, with_engine: bool) -> None:
    """From the job and its terminal. LOCAL_RANK stays, and names the GPU."""
    os.environ.pop("RANK", None)
    # This process ends by a kill. With another method, a library's lock would then be reported as leaked.
    multiprocessing.set_start_method("fork", force=True)
    with open(output, "wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if with_engine:
        __import__(f"{ENGINE}.pytorch")
    else:
        sys.modules[ENGINE] = None  # type: ignore[assignment]


def _guarded(task: Callable[..., Trial], arguments: Any, execution: Execution) -> Trial:
    try:
        return task(*arguments)
    except Exception as fault:  # a library's, a compiler's or a kernel's: any kind fails the trial
        return Trial(execution, described(fault))


def _prepare(architecture: Architecture, execution: Execution, row_tokens: int, shares: bool) -> Trial:
    global _bench
    import_megatron()
    _held.enter_context(joined_processes())
    from cite_megatron.train.bench import Bench
    from cite_megatron.train.megatron import megatron_started

    groups = _held.enter_context(megatron_started(Execution(execution.device)))
    _bench = Bench(architecture, execution, groups, row_tokens, shares)
    return Trial(execution)


def _attempt() -> Trial:
    return Trial(_bench.candidate, *_bench.attempt())
