"""Lists the ways in which a model could run on this machine, and refuses what cannot run at all.

Nothing here touches the device. selfcheck.py tries the candidates, and picks among those that work.
"""

from dataclasses import replace
from typing import Any, Literal

from cite_megatron.errors import SettingsError, UnsupportedError
from cite_megatron.model.architecture import Architecture
from cite_megatron.model.execution import Adapters, Execution
from cite_megatron.model.mapping import checked_targets
from cite_megatron.progress import counted
from cite_megatron.train.config import TrainSettings
from cite_megatron.train.hardware import GET_ENGINE, Hardware
from cite_megatron.train.memory import fit_to_memory

# For each recipe: the compute capability that it needs, and what every side of a matrix must divide by.
FP8_NEEDS = {"tensorwise": ((8, 9), 16), "blockwise": ((9, 0), 128), "mxfp8": ((10, 0), 32)}
ATTENTION_KERNELS = {
    "flash2": "FlashAttention-2",
    "flash3": "FlashAttention-3",
    "sdpa": "attention per sample",
}

# Forms of one backend, the tuned one first. Each is listed with every attention kernel that it may use.
Backend = list[list[Execution]]


def choose_execution(
    settings: TrainSettings, architecture: Architecture, hardware: Hardware, processes: int, row_tokens: int
) -> Execution:
    """The first candidate, untried. It serves for planning, and where there is no GPU to try it on."""
    first = candidates(settings, architecture, hardware, processes)[0][0][0]
    return fit_to_memory(architecture, first, settings, hardware, processes, row_tokens)


def candidates(
    settings: TrainSettings, architecture: Architecture, hardware: Hardware, processes: int
) -> list[Backend]:
    """The backends that the settings allow and the machine has. There is at least one."""
    _check_layout(settings, architecture, processes)
    precision = _precision(settings, hardware)
    if settings.compile and hardware.is_gpu and not hardware.has_triton:
        raise UnsupportedError("compile=true needs triton on a GPU; install it, or set compile=false")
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
    tunable = architecture.has_llama_layers and not common.adapters
    if precision == "fp8":
        _check_fp8(common, architecture, hardware)
    kernels = _attention_kernels(settings, hardware, precision)

    backends: list[Backend] = []
    # Transformer Engine has no packed attention in fp32, and picks its attention kernel itself.
    suits_engine = hardware.has_transformer_engine and precision != "fp32" and settings.attention == "auto"
    if suits_engine and tunable and settings.backend != "torch":
        backends.append([[replace(common, backend="transformer_engine")]])
    if settings.backend == "transformer_engine":
        if hardware.engine_fault:
            raise UnsupportedError(f"backend=transformer_engine: {hardware.engine_fault}; {GET_ENGINE}")
        if not backends:
            raise UnsupportedError(
                "backend=transformer_engine needs a GPU, BF16 or FP8, attention=auto, Llama's kind of layer, "
                "no LoRA, and Transformer Engine installed; see `cite-megatron doctor`, or set backend=torch"
            )
    elif precision != "fp8" or settings.fp8_recipe == "tensorwise":
        forms = _torch_forms(common, settings, tunable)
        backends.append([[replace(form, attention=kernel) for kernel in kernels] for form in forms])
        if settings.attention == "auto" and kernels != ["sdpa"]:  # the last resort
            backends[-1].append([replace(forms[-1], attention="sdpa")])
    if not backends:
        raise UnsupportedError(
            f"fp8_recipe={settings.fp8_recipe} needs Transformer Engine; use it, or fp8_recipe=tensorwise"
        )
    return backends


def attention_lack(kernel: str, hardware: Hardware) -> str | None:
    """What a GPU lacks for the kernel."""
    if kernel == "flash3" and hardware.capability[0] != 9:
        return "needs a Hopper GPU"
    if kernel == "flash3" and not hardware.has_flash3:
        return "is not installed; build the hopper folder of github.com/Dao-AILab/flash-attention"
    return None


def name_of(execution: Execution, engine_attention: str | None = None) -> str:
    """What tells one candidate from another."""
    precision = execution.precision.upper()
    if execution.precision == "fp8":
        precision += f" ({execution.fp8_recipe}{', output layer too' if execution.fp8_output_layer else ''})"
    if execution.backend == "transformer_engine":
        kernel = f" with {engine_attention}" if engine_attention else ""
        return f"Transformer Engine layers{kernel}, {precision}"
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
    ]
    return ", ".join(filter(None, parts))


def _adapters(settings: TrainSettings, architecture: Architecture) -> Adapters | None:
    if lora := settings.lora.resolved():
        targets = checked_targets(architecture, settings.lora.targets)
        return Adapters(lora["rank"], lora["alpha"] / lora["rank"], targets)
    return None


def _torch_forms(common: Execution, settings: TrainSettings, tunable: bool) -> list[Execution]:
    if not (common.on_gpu and common.compile):
        return [common]
    forms = [replace(common, fused=tunable)]
    if tunable and common.precision != "fp32":
        forms.insert(0, replace(common, fused=True, cublaslt=True))
    return forms if settings.compile else [*forms, replace(common, compile=False)]


def _attention_kernels(settings: TrainSettings, hardware: Hardware, precision: str) -> list[Any]:
    asked = settings.attention
    if not hardware.is_gpu or precision == "fp32":
        if asked not in ("auto", "sdpa"):
            raise UnsupportedError(f"attention={asked} needs a GPU, and BF16 or FP8; set attention=auto")
        return ["sdpa"]
    if asked == "auto":
        return [kernel for kernel in ("flash2", "flash3") if not attention_lack(kernel, hardware)]
    if lack := attention_lack(asked, hardware):
        raise UnsupportedError(f"attention={asked}: {ATTENTION_KERNELS[asked]} {lack}; or set attention=auto")
    return [asked]


def _check_layout(settings: TrainSettings, architecture: Architecture, processes: int) -> None:
    tensor, pipeline = settings.tensor_parallel, settings.pipeline_parallel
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


def _precision(settings: TrainSettings, hardware: Hardware) -> Literal["fp32", "bf16", "fp8"]:
    if settings.precision == "auto" and not hardware.is_gpu:
        return "fp32"
    precision = "bf16" if settings.precision == "auto" else settings.precision
    if precision == "bf16" and hardware.is_gpu and hardware.capability < (8, 0):
        raise UnsupportedError(
            f"BF16 needs compute capability 8.0, which {hardware.name} lacks; set precision=fp32"
        )
    return precision


def _check_fp8(execution: Execution, architecture: Architecture, hardware: Hardware) -> None:
    recipe = execution.fp8_recipe
    capability, multiple = FP8_NEEDS[recipe]
    if hardware.capability < capability:
        raise UnsupportedError(
            f"{recipe} FP8 needs a GPU of compute capability {capability[0]}.{capability[1]} or more, "
            f"and this device is {hardware.name}; set precision=bf16"
        )
    ranks = execution.tensor_parallel
    sides = {
        "hidden size": architecture.hidden_size,
        "attention width on each rank": architecture.heads * architecture.head_size // ranks,
        "q, k and v width on each rank": architecture.qkv_size // ranks,
        "MLP width on each rank": architecture.mlp_size // ranks,
    }
    for what, size in sides.items():
        if size % multiple:
            raise UnsupportedError(
                f"{recipe} FP8 needs multiples of {multiple}, and the {what} is {size}; set precision=bf16"
            )
