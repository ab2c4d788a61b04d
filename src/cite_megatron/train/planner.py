"""Plans a run without starting it: its steps, its memory on each GPU, its time, and a layout that fits."""

from dataclasses import dataclass, replace

import torch

from cite_megatron.model.batch import count_work
from cite_megatron.progress import counted
from cite_megatron.train.backends import describe
from cite_megatron.train.config import TrainConfig
from cite_megatron.train.hardware import Hardware
from cite_megatron.train.inputs import RunInputs
from cite_megatron.train.layouts import Layout, Layouts
from cite_megatron.train.memory import gib

H100 = Hardware(torch.device("cuda"), "H100 80GB", 79 << 30, (9, 0), has_triton=True)
# Shares of the BF16 peak: those that benchmarks/gpu_budget.py estimates for Llama-3.2-3B on an H100.
ESTIMATED_MFU = {"bf16": 0.6, "fp8": 0.78}


@dataclass(frozen=True)
class RunEstimate:
    inputs: RunInputs
    hardware: Hardware
    layout: Layout
    backend: str
    tokens: float
    hours: float | None  # None where no speed is known for the precision and the GPU

    @property
    def fits(self) -> bool:
        return self.layout.fits


def estimate_run(config: TrainConfig, gpus: int | None = None) -> RunEstimate:
    """For `gpus` of this machine's kind, by default all of them. A machine with none plans for an H100."""
    inputs, present = RunInputs.open(config), torch.cuda.device_count()
    if present:
        hardware = Hardware.of(torch.device("cuda", 0))
    else:
        hardware = replace(H100, has_transformer_engine=config.backend == "transformer_engine")
    layouts = _layouts(inputs, hardware)
    layout = layouts.planned(gpus or present or config.tensor_parallel * config.pipeline_parallel)
    # Rows are shuffled, so those of the first step stand for all.
    first_rows = inputs.stream.batch(1)
    tokens, flops = (
        count * inputs.stream.rows / max(len(first_rows), 1)
        for count in count_work(inputs.model.architecture, first_rows, frozen=config.lora.rank > 0)
    )
    speed = ESTIMATED_MFU.get(layout.execution.precision, 0) * (hardware.peak_flops or 0) * layout.gpus
    hours = flops * layouts.slowdown(layout) / speed / 3600 if speed else None
    backend = describe(layout.execution, hardware, layout.gpus) + ("" if present else " (no GPU is here)")
    return RunEstimate(inputs, hardware, layout, backend, tokens, hours)


def plan_run(config: TrainConfig, gpus: int | None = None) -> str:
    run = estimate_run(config, gpus)
    memory, stream, fits = run.layout.memory, run.inputs.stream, "fits" if run.fits else "DOES NOT FIT"
    lines = {
        "backend": run.backend,
        "steps": f"{stream.steps:,} of {counted(run.inputs.config.step_rows, 'row')}: "
        f"{counted(stream.epochs, 'epoch')}, about {run.tokens:,.0f} tokens",
        "memory per GPU": f"about {gib(memory.total)} of {gib(run.hardware.usable_bytes)} usable: {fits}",
        **{f"  {part}": gib(size) for part, size in vars(memory).items()},
        "time": _time(run),
        "suggested layout": _layouts(run.inputs, run.hardware).suggestion(run.layout.gpus),
    }
    return "\n".join(f"{name:<18}{text}" for name, text in lines.items())


def time_span(hours: float) -> str:
    return f"about {hours:,.1f} hours" if hours >= 1 else f"about {60 * hours:.1f} minutes"


def _layouts(inputs: RunInputs, hardware: Hardware) -> Layouts:
    return Layouts(inputs.config, inputs.model.architecture, hardware, inputs.dataset.row_tokens)


def _time(run: RunEstimate) -> str:
    precision = run.layout.execution.precision
    if run.hours is None:
        return f"unknown for {precision} on {run.hardware.name}; a run shows its time left"
    mfu = ESTIMATED_MFU[precision]
    return f"{time_span(run.hours)}, if the model runs at {mfu:.0%} MFU (estimated, not measured)"
