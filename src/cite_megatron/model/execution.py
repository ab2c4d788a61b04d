"""How a model runs: the device, the number format, whose layers, and the parallel layout."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

# Each shape of a kernel is compiled apart, and the FP8 cast alone meets more than torch's limit of eight.
_COMPILED_SHAPES = 128


@dataclass(frozen=True)
class Adapters:
    """LoRA: all else is frozen, and these Hugging Face modules of each layer get an adapter."""

    rank: int
    scale: float
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Execution:
    device: torch.device
    precision: Literal["fp32", "bf16", "fp8"] = "fp32"
    fp8_recipe: str = "tensorwise"
    backend: Literal["torch", "transformer_engine", "transformers"] = "torch"
    compile: bool = False
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    sequence_parallel: bool = False
    recompute_layers: int = 0
    micro_rows: int = 1
    fused: bool = False  # the torch backend's layers run as hand-written Triton kernels
    cublaslt: bool = False  # and cuBLASLt adds residuals and FP8 weight gradients inside its GEMMs
    attention: Literal["flash2", "flash3", "sdpa"] = "sdpa"  # the torch backend's; flash needs a GPU
    fp8_output_layer: bool = False
    recast_layers: int = 0  # these keep no FP8 copy of their weights, and cast them at each use
    adapters: Adapters | None = None
    offload: bool = False  # the master weights and Adam's moments lie in host memory

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_stock(self) -> bool:
        """Whether the model is transformers' own module."""
        return self.backend == "transformers"

    @property
    def is_plain(self) -> bool:
        """Whether only torch's ordinary operators run, one by one."""
        return self.is_stock or self == self.plain()

    def plain(self) -> "Execution":
        """The same layout and weights on the path that the others are checked against. It has no FP8."""
        precision: Any = "bf16" if self.precision == "fp8" else self.precision
        off: dict[str, Any] = dict.fromkeys(("compile", "fused", "cublaslt", "fp8_output_layer"), False)
        return replace(self, precision=precision, backend="torch", attention="sdpa", recast_layers=0, **off)

    @property
    def dtype(self) -> torch.dtype:
        """Of weights and activations. FP8 exists only inside GEMMs."""
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    @property
    def static_shapes(self) -> bool:
        """Whether every micro-batch is padded to one length. A lone CPU computes on real tokens alone."""
        shapes_are_shared = self.pipeline_parallel > 1 or self.sequence_parallel
        has_kernels = self.on_gpu or self.compile or self.fused or self.precision == "fp8"
        return (has_kernels or shapes_are_shared) and not self.is_stock

    def batch_tokens(self, tokens: int) -> int:
        """The padded length of a micro-batch. FP8 needs whole blocks of tokens on each rank."""
        multiple = (128 if self.precision == "fp8" else 8) * self.tensor_parallel
        return math.ceil(tokens / multiple) * multiple

    def loss_chunk_tokens(self, batch_tokens: int) -> int:
        """Each chunk passes over the head's whole gradient, which favours large ones where memory is fast."""
        is_reference = self.is_plain and not self.is_stock
        most_tokens = 4096 if self.fused else 2048 if self.on_gpu and not is_reference else 512
        if self.offload and self.recompute_layers:  # then memory is very short
            most_tokens //= 4
        chunks = math.ceil(batch_tokens / most_tokens)
        multiple = 16 if self.fp8_output_layer else 8
        return math.ceil(batch_tokens / (multiple * chunks)) * multiple

    def kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of tensors, as one graph of torch.compile if this execution uses that."""
        return _compiled(function) if self.compile and not self.fused else function


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    graph = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Any:
        # Set at each call, since the setting belongs to a thread and backward passes run in their own.
        with torch._dynamo.config.patch(recompile_limit=_COMPILED_SHAPES):
            return graph(*arguments)

    return call
