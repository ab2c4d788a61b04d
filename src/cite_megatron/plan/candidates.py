"""The ways in which a model could run, and what a machine lacks for each.

Nothing here touches the device. train/selfcheck.py tries the candidates, and picks among those that work.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from cite_megatron.errors import SettingsError, UnsupportedError
from cite_megatron.hardware import ENGINE, GET_ENGINE, Hardware
from cite_megatron.model.execution import Adapters, Execution
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.mapping import checked_targets
from cite_megatron.pretrained.network import Network
from cite_megatron.progress import counted
from cite_megatron.run.config import TrainSettings

# For each recipe: the compute capability that it needs, and what every side of a matrix must divide by.
FP8_NEEDS = {"tensorwise": ((8, 9), 16), "blockwise": ((9, 0), 128), "mxfp8": ((10, 0), 32)}
ATTENTION_KERNELS = {
    "flash2": "FlashAttention-2",
    "flash3": "FlashAttention-3",
    "sdpa": "attention per sample",
}


def candidates(
    settings: TrainSettings, architecture: Architecture | Network, hardware: Hardware, processes: int
) -> list[Execution]:
    """What the settings allow and the machine has, each backend's tuned form first. There is at least one."""
    _check_layout(settings, architecture, processes)
    ways = {
        way: next(lacks(way, architecture, hardware), None) for way in _ways(settings, architecture, hardware)
    }
    if all(ways.values()):
        plainest, lack = ways.popitem()
        raise UnsupportedError(f"{name_of(plainest)} cannot run: it {lack}")
    return [way for way, lack in ways.items() if not lack]


def lacks(execution: Execution, architecture: Architecture | Network, hardware: Hardware) -> Iterator[str]:
    """Each reason against a way to run, with its cure. `doctor` prints these."""
    precision, engine, flash = execution.precision, execution.backend == ENGINE, execution.attention != "sdpa"
    capability = FP8_NEEDS[execution.fp8_recipe][0] if precision == "fp8" else (8, 0)
    if not hardware.is_gpu:
        if engine or flash or precision == "fp8":
            cause = "torch finds none" if torch.version.cuda else "this torch is a CPU build"
            yield f"needs an NVIDIA GPU ({cause}); leave precision, backend and attention at auto"
    elif precision != "fp32" and hardware.capability < capability:
        yield (
            f"needs a GPU of compute capability {capability[0]}.{capability[1]}, which {hardware.name} "
            f"lacks; set precision={'bf16' if precision == 'fp8' else 'fp32'}"
        )
    if isinstance(architecture, Network):
        if precision == "fp8" or execution.compile or not execution.is_stock:
            yield f"needs the tuned layers{_why_not(architecture)}; unset precision, compile and backend"
    elif precision == "fp8":
        yield from _fp8_lacks(execution, architecture)
    if precision == "fp32" and (engine or flash):
        yield "needs BF16 or FP8; leave backend and attention at auto"
    if engine and (execution.adapters or not getattr(architecture, "has_llama_layers", False)):
        yield "needs Llama's kind of layer, and no LoRA; set backend=torch"
    if engine and not hardware.has_transformer_engine:
        yield f"needs Transformer Engine, and {hardware.engine_fault or 'it is absent'}; {GET_ENGINE}"
    if execution.compile and hardware.is_gpu and not hardware.has_triton:
        yield "needs Triton; run `pip install triton`, or set compile=false"
    if execution.attention == "flash3" and not (hardware.capability[0] == 9 and hardware.has_flash3):
        yield "needs a Hopper GPU, and the hopper folder of github.com/Dao-AILab/flash-attention built"


def _why_not(network: Network) -> str:
    return f", and its {network.reason}" if network.reason else ""


def _fp8_lacks(execution: Execution, architecture: Architecture) -> Iterator[str]:
    ranks, multiple = execution.tensor_parallel, FP8_NEEDS[execution.fp8_recipe][1]
    sides = {
        "hidden size": architecture.hidden_size,
        "attention width on each rank": architecture.heads * architecture.head_size // ranks,
        "q, k and v width on each rank": architecture.qkv_size // ranks,
        "MLP width on each rank": architecture.mlp_size // ranks,
    }
    for what, size in sides.items():
        if size % multiple:
            yield f"needs multiples of {multiple}, and the {what} is {size}; set precision=bf16"
    if execution.fp8_recipe != "tensorwise" and execution.backend != ENGINE:
        yield "needs Transformer Engine; use that, or set fp8_recipe=tensorwise"


def _ways(
    settings: TrainSettings, architecture: Architecture | Network, hardware: Hardware
) -> Iterator[Execution]:
    precision = settings.precision_on(hardware.is_gpu)
    common = Execution(
        device=hardware.device,
        precision=precision,
        fp8_recipe=settings.fp8_recipe,
        fp8_output_layer=settings.fp8_output_layer and precision == "fp8",
        compile=hardware.has_triton if settings.compile is None else settings.compile,
        tensor_parallel=settings.tensor_parallel,
        pipeline_parallel=settings.pipeline_parallel,
        sequence_parallel=settings.sequence_parallel and settings.tensor_parallel > 1,
        adapters=_adapters(settings, architecture),
    )
    flash = hardware.is_gpu and precision != "fp32"
    if isinstance(architecture, Network):
        backend = "transformers" if settings.backend == "auto" else settings.backend
        kernel: Any = ("flash2" if flash else "sdpa") if settings.attention == "auto" else settings.attention
        yield replace(common, backend=backend, attention=kernel, compile=bool(settings.compile))
        return
    if settings.backend != "torch" and settings.attention == "auto":
        yield replace(common, backend="transformer_engine")
    if settings.backend == ENGINE:
        if settings.attention != "auto":
            raise SettingsError("Transformer Engine picks its attention kernel itself; set attention=auto")
        return
    forms = [common]
    if hardware.is_gpu and common.compile:
        tunable = architecture.has_llama_layers and not common.adapters
        forms = [replace(common, fused=True, cublaslt=True)] if tunable and precision != "fp32" else []
        forms += [
            replace(common, fused=tunable),
            *([] if settings.compile else [replace(common, compile=False)]),
        ]
    kernels: list[Any] = [settings.attention]
    if settings.attention == "auto":
        kernels = ["flash2", "flash3"] if flash else ["sdpa"]
    yield from (replace(form, attention=kernel) for form in forms for kernel in kernels)
    if settings.attention == "auto":  # the last resort
        yield replace(forms[-1], attention="sdpa")


def name_of(execution: Execution, engine_attention: str | None = None) -> str:
    """What tells one candidate from another."""
    precision = execution.precision.upper()
    if execution.precision == "fp8":
        precision += f" ({execution.fp8_recipe}{', output layer too' if execution.fp8_output_layer else ''})"
    if execution.backend == "transformer_engine":
        kernel = f" with {engine_attention}" if engine_attention else ""
        return f"Transformer Engine layers{kernel}, {precision}"
    if execution.is_stock:
        return f"transformers' own layers, {precision}"
    layers = "fused torch layers" if execution.fused else "torch layers"
    if execution.cublaslt:
        layers += " on cuBLASLt"
    elif execution.compile and not execution.fused:
        layers = f"compiled {layers}"
    return f"{layers} with {ATTENTION_KERNELS[execution.attention]}, {precision}"


def describe(
    execution: Execution, hardware: Hardware, processes: int, engine_attention: str | None = None
) -> str:
    tensor, pipeline = execution.tensor_parallel, execution.pipeline_parallel
    recast, recomputed = execution.recast_layers, execution.recompute_layers
    parts = [
        f"{processes} x {hardware.name}",
        name_of(execution, engine_attention),
        f"tensor {tensor} x pipeline {pipeline} x data {processes // (tensor * pipeline)}",
        "sequence parallel" if execution.sequence_parallel else "",
        f"LoRA of rank {execution.adapters.rank}" if execution.adapters else "",
        f"micro-batches of {counted(execution.micro_rows, 'row')}",
        f"{counted(recast, 'layer')} without cached FP8 weights" if recast else "",
        f"{counted(recomputed, 'layer')} recomputed" if recomputed else "",
        "the optimizer's state in host memory" if execution.offload else "",
    ]
    return ", ".join(filter(None, parts))


def _adapters(settings: TrainSettings, architecture: Architecture | Network) -> Adapters | None:
    if lora := settings.lora.resolved():
        targets = checked_targets(architecture, settings.lora.targets)
        return Adapters(lora["rank"], lora["alpha"] / lora["rank"], targets)
    return None


def _check_layout(settings: TrainSettings, architecture: Architecture | Network, processes: int) -> None:
    tensor, pipeline = settings.tensor_parallel, settings.pipeline_parallel
    if isinstance(architecture, Network):
        if tensor * pipeline > 1:
            raise SettingsError(
                f"tensor_parallel and pipeline_parallel need the tuned layers{_why_not(architecture)}; "
                "leave them at 1"
            )
        return
    shared_out = (
        ("tensor_parallel", tensor, architecture.heads, "attention heads"),
        ("tensor_parallel", tensor, architecture.kv_heads, "key/value heads"),
        ("tensor_parallel", tensor, architecture.mlp_size, "MLP channels"),
        ("pipeline_parallel", pipeline, architecture.layers, "layers"),
    )
    for key, ranks, count, what in shared_out:
        if count % ranks:
            raise SettingsError(f"{key}={ranks} does not divide the model's {count} {what}; use a divisor")
    if processes % (tensor * pipeline):
        raise SettingsError(
            f"tensor_parallel={tensor} with pipeline_parallel={pipeline} needs a multiple of "
            f"{tensor * pipeline} processes, not {processes}; start with torchrun --nproc-per-node "
            f"{tensor * pipeline} -m cite_megatron train"
        )
