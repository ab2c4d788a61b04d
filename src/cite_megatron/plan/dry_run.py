"""Forecasts a run without starting it: its steps, each GPU's memory, its time, and a layout that fits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from cite_megatron.hardware import ENGINE, Hardware, gpu_count
from cite_megatron.model.batch import count_work
from cite_megatron.model.execution import Execution
from cite_megatron.plan.candidates import describe
from cite_megatron.plan.memory import gib
from cite_megatron.plan.resolve import Plan, resolve
from cite_megatron.progress import counted
from cite_megatron.run.config import TrainConfig

H100 = Hardware(torch.device("cuda"), "H100 80GB", 79 << 30, (9, 0), has_triton=True)
# Shares of the BF16 peak: those that benchmarks/gpu_budget.py estimates for Llama-3.2-3B on an H100.
ESTIMATED_MFU = {"bf16": 0.6, "fp8": 0.79, "transformers": 0.38}


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    backend: str
    tokens: float
    hours: float | None  # None where no speed is known for the precision and the GPU

    @property
    def fits(self) -> bool:
        return self.plan.job.fits(self.plan.job.execution)


def forecast(config: TrainConfig, gpus: int | None = None, gpu_gib: float | None = None) -> Forecast:
    """For `gpus` of this machine's kind, by default all of them. A machine with none plans for an H100."""
    present = gpu_count()
    hardware = Hardware.here() if present else replace(H100, has_transformer_engine=config.backend == ENGINE)
    if gpu_gib:  # of a card that is not here, so its speed and its host are unknown
        size: Any = {
            "name": f"a GPU of {gpu_gib:g} GiB",
            "memory_bytes": int(gpu_gib * 2**30),
            "host_bytes": math.inf,
        }
        hardware = replace(hardware, **size)
    else:
        hardware = replace(hardware, host_bytes=hardware.host_bytes / min(gpus or present or 1, present or 1))
    plan = resolve(config, hardware, gpus or present or config.tensor_parallel * config.pipeline_parallel)
    job, first_rows = plan.job, plan.stream.batch(1)  # rows are shuffled, so those stand for all
    tokens, flops = (
        count * plan.stream.rows / max(len(first_rows), 1)
        for count in count_work(job.architecture, first_rows, frozen=config.lora.rank > 0)
    )
    speed = _mfu(job.execution) * (hardware.peak_flops or 0) * job.gpus
    backend = describe(job.execution, hardware, job.gpus) + ("" if present else " (no GPU is here)")
    return Forecast(plan, backend, tokens, flops * job.slowdown / speed / 3600 if speed else None)


def plan_run(config: TrainConfig, gpus: int | None = None, gpu_gib: float | None = None) -> str:
    run = forecast(config, gpus, gpu_gib)
    job, stream, fits = run.plan.job, run.plan.stream, "fits" if run.fits else "DOES NOT FIT"
    memory, precision = job.memory(job.execution), job.execution.precision
    time = f"unknown for {precision} on {job.hardware.name}; a run shows its time left"
    if run.hours is not None:
        mfu = _mfu(job.execution)
        time = f"{time_span(run.hours)}, if the model runs at {mfu:.0%} MFU (estimated, not measured)"
    lines = {
        "backend": run.backend,
        "steps": f"{stream.steps:,} of {counted(job.settings.step_rows, 'row')}: "
        f"{counted(stream.epochs, 'epoch')}, about {run.tokens:,.0f} tokens",
        "memory per GPU": f"about {gib(memory.total)} of {gib(job.hardware.usable_bytes)} usable: {fits}",
        **{f"  {part}": gib(size) for part, size in vars(memory).items() if part != "host"},
        **({"host memory": f"{gib(memory.host)} for each GPU"} if memory.host else {}),
        "time": time,
        "suggested layout": job.suggestion(),
    }
    return "\n".join(f"{name:<18}{text}" for name, text in lines.items())


def time_span(hours: float) -> str:
    return f"about {hours:,.1f} hours" if hours >= 1 else f"about {60 * hours:.1f} minutes"


def _mfu(execution: Execution) -> float:
    """0 where there is no estimate."""
    precision = execution.precision
    return ESTIMATED_MFU.get("transformers" if execution.is_stock and precision == "bf16" else precision, 0)
