"""Runs the real `train` on the stand-in, and names what in it would cost time or memory on a GPU."""

import gc
from contextlib import ExitStack, suppress
from functools import wraps
from unittest.mock import patch

import torch
from standin.events import recording, take_events

from cite_megatron.model.execution import Execution
from cite_megatron.plan.memory import estimate_memory
from cite_megatron.train import loop, saving, selfcheck
from cite_megatron.train.bench import Bench
from cite_megatron.train.megatron import megatron_started
from cite_megatron.train.metrics import Metrics

# A phase lasts until the next begins, so a step includes all that the loop does after it.
_PHASES = {"step": (loop.Trainer, "step"), "held-out check": (loop.Trainer, "sample_losses")}
_PHASES["save"] = (Metrics, "flush")


class _Enough(Exception):
    pass


def try_here(architecture, execution, row_tokens, _processes, shares):
    """A trial without its process, which takes ten seconds to start. What it raises fails the test."""
    with megatron_started(Execution(execution.device)) as groups:
        trial = selfcheck.Trial(
            execution, *Bench(architecture, execution, groups, row_tokens, shares).attempt()
        )
    _forget_memory()
    return trial


def _forget_memory():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()


class WatchedRun:
    """With `steps`, the run is left after that many, before it writes a checkpoint."""

    def __init__(self, config, steps=None, real_trials=False):
        self.config, self.execution, self.planned_bytes = config, None, 0
        self._most_steps, self._phases = steps, [("start", [])]
        _forget_memory()
        with ExitStack() as patches, recording(), suppress(_Enough):
            for phase, (owner, name) in _PHASES.items():
                patches.enter_context(patch.object(owner, name, self._marked(phase, getattr(owner, name))))
            if not real_trials:
                patches.enter_context(patch.object(selfcheck, "try_candidate", try_here))
            if steps:
                patches.enter_context(patch.object(saving, "free_disk_bytes", lambda _: 2**60))
            loop.train_model(config)
        free, total = torch.cuda.mem_get_info()
        self.peak_bytes = torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()
        self._retries = torch.cuda.memory_stats()["num_alloc_retries"]

    @property
    def steps(self):
        """The events of each step."""
        return [events for phase, events in self._phases if phase == "step"]

    @property
    def faults(self):
        found, seen, step = [], set(), 0
        for phase, events in self._phases:
            step += phase == "step"
            kinds = [event.kind for event in events]
            if phase in seen and "load" in kinds:
                found.append(f"{phase} {step} compiles {kinds.count('load')} more kernels")
            if phase in seen and phase == "step" and kinds.count("wait") > 1:
                found.append(f"step {step} waits for the GPU {kinds.count('wait')} times")
            if phase == "step" and "gemm" not in kinds:
                found.append(f"step {step} launches no GEMM")
            if phase == "step" and self._only_data_parallel and (exposed := exposed_gathers(events)) > 1:
                found.append(f"step {step} waits for {exposed} all-gathers with no GEMM beside them")
            seen.add(phase)
        if step < 2:
            found.append("the run took too few steps to judge")
        if self.peak_bytes > self.planned_bytes:
            peak, planned = self.peak_bytes / 2**30, self.planned_bytes / 2**30
            found.append(f"memory peaks at {peak:.2f} GiB, past the plan of {planned:.2f}")
        if self._retries:
            found.append(f"the allocator ran out of memory and tried again {self._retries} times")
        return found

    @property
    def _only_data_parallel(self):
        return self.config.tensor_parallel == self.config.pipeline_parallel == 1

    def _marked(self, phase, method):
        @wraps(method)
        def marked(owner, *arguments, **options):
            self._phases[-1][1].extend(take_events())
            if phase == "step":
                if len(self.steps) == self._most_steps:
                    raise _Enough
                self._note_plan(owner)
            self._phases.append((phase, []))
            return method(owner, *arguments, **options)

        return marked

    def _note_plan(self, trainer):
        self.execution, processes = trainer.execution, torch.distributed.get_world_size()
        plan = estimate_memory(trainer.architecture, self.execution, self.config, processes, ROW_TOKENS)
        self.planned_bytes = plan.total


def exposed_gathers(events):
    """How many all-gathers the GEMMs' stream joins with no GEMM since their start."""
    gemms, started, exposed = 0, [], 0
    for event in events:
        gemms += event.kind == "gemm"
        if event.name == "all-gather" and event.kind == "collective":
            started.append(gemms)
        elif event.name == "all-gather" and started:
            exposed += started.pop(0) == gemms
    return exposed + len(started)  # one that is never joined ran on that stream itself


ROW_TOKENS = 4096
