"""Times training loops, one after another, on the same rows."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cite_megatron.errors import UnsupportedError
from cite_megatron.model.batch import count_work
from cite_megatron.model.execution import Execution
from cite_megatron.plan.candidates import describe
from cite_megatron.run.config import TrainSettings
from cite_megatron.train.selfcheck import Selection
from cite_megatron.train.trainer import start_trainer
from cite_megatron.workers import read_ahead
from training.kernel_kinds import time_by_kind
from training.peers import stock_megatron, transformers_loop
from training.workload import Contender, Workload, randomize

Start = Callable[[], AbstractContextManager[Contender]]

_ON_A_GPU: dict[str, dict[str, Any]] = {
    "torch-bf16": {"backend": "torch", "precision": "bf16"},
    "torch-fp8": {"backend": "torch", "precision": "fp8"},
    "torch-fp8-output": {"backend": "torch", "precision": "fp8", "fp8_output_layer": True},
    "transformer_engine-bf16": {"backend": "transformer_engine", "precision": "bf16"},
    "transformer_engine-fp8": {"backend": "transformer_engine", "precision": "fp8"},
}


def available_backends(work: Workload) -> dict[str, TrainSettings]:
    """Ours that this machine has, by name. On a CPU that is the one that the settings ask for."""
    planned = _planned(work, replace(work.settings, backend="torch"))
    if not work.hardware.is_gpu:
        return {f"torch-{planned.precision}": work.settings}
    backends = {}
    for name, changes in _ON_A_GPU.items():
        with suppress(UnsupportedError):
            _planned(work, settings := replace(work.settings, **changes))
            backends[name] = settings
    return backends


def contenders(work: Workload) -> dict[str, Start]:
    """transformers gets micro-batches of the size that ours have."""
    backends = available_backends(work)
    first = _planned(work, next(iter(backends.values())))
    in_transformers = partial(transformers_loop, work, first.dtype, first.micro_rows)
    return {
        **{name: partial(_ours, work, settings) for name, settings in backends.items()},
        "transformers": partial(in_transformers, compiled=False),
        "transformers-compiled": partial(in_transformers, compiled=True),
        "megatron-core": partial(stock_megatron, work, first.dtype),
    }


def measure(work: Workload, start: Start, steps: int, trace: Path | None) -> dict[str, Any]:
    """Starts from empty memory, and leaves it so."""
    try:
        return _measure(work, start, steps, trace)
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    except Exception as error:  # one broken loop must not cost the figures of the others
        if work.processes.count > 1:
            raise
        traceback.print_exc()
        return {"error": f"failed with {type(error).__name__}", "raised": True}
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def _planned(work: Workload, settings: TrainSettings) -> Execution:
    return work.job(settings).execution


@contextmanager
def _ours(work: Workload, settings: TrainSettings) -> Iterator[Contender]:
    execution = Selection.of(work.job(settings), work.processes).fastest().execution
    with start_trainer(work.architecture, execution, settings, work.row_tokens, steps=1000) as trainer:
        randomize(trainer)
        setup = describe(execution, work.hardware, work.processes.count)
        yield Contender(setup, trainer.prepare, lambda batch: trainer.step(batch).loss)


def _measure(work: Workload, start: Start, steps: int, trace: Path | None) -> dict[str, Any]:
    hardware, batch_rows = work.hardware, work.settings.step_rows
    # Step 0 is not timed. It is long enough to compile for more than one count of samples in a micro-batch.
    warm_up_rows = min(batch_rows, (16 if hardware.is_gpu else 1) * work.processes.count)
    batches = [work.rows(step, batch_rows if step else warm_up_rows) for step in range(steps + 1)]
    with start() as contender:

        def prepare(rows: Any) -> Any:
            if hardware.is_gpu:  # a new thread would use GPU 0
                torch.cuda.set_device(hardware.device)
            return contender.prepare(rows)

        feed = read_ahead(prepare, batches)
        contender.step(next(feed))
        if hardware.is_gpu:
            torch.cuda.reset_peak_memory_stats()
        waited_seconds = 0.0
        with torch.profiler.profile() if trace else nullcontext() as profile:
            started = asked_at = time.perf_counter()
            for batch in feed:
                waited_seconds += time.perf_counter() - asked_at
                loss = contender.step(batch)  # a float, so the device has finished
                asked_at = time.perf_counter()
        seconds = max(work.processes.gather(asked_at - started))
    profiled = {}
    if trace and profile and work.processes.rank == 0:
        averages = profile.key_averages()
        profiled = {"profile": time_by_kind(averages, hardware.is_gpu, seconds)}
        profile.export_chrome_trace(str(trace.with_suffix(".json")))
        order = "self_device_time_total" if hardware.is_gpu else "self_cpu_time_total"
        trace.with_suffix(".txt").write_text(averages.table(sort_by=order, row_limit=40))
    tokens, flops = count_work(work.architecture, [row for rows in batches[1:] for row in rows])
    peak_flops = hardware.peak_flops
    return {
        "setup": contender.setup,
        "tokens_per_second": tokens / seconds,
        "pairs_per_second": tokens / seconds * work.pairs_in_a_token(),
        "mfu": flops / seconds / (peak_flops * work.processes.count) if peak_flops else None,
        # On a CPU the peak is the process's, and would include the loops before this one.
        "peak_memory_gib": max(work.processes.gather(hardware.peak_memory_bytes())) / 2**30
        if hardware.is_gpu
        else None,
        "data_wait_share": waited_seconds / seconds,
        "last_loss": max(work.processes.gather(loss)),
        **profiled,
    }
