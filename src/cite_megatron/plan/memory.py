"""Estimates the memory of the fullest rank from a model's dimensions, and fits a run into it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cite_megatron.hardware import Hardware
from cite_megatron.model.execution import Execution
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.mapping import adapter_parameters, padded_vocabulary
from cite_megatron.pretrained.network import Network
from cite_megatron.run.config import TrainSettings

# An allowance, not a measurement: for CUDA's context, NCCL's buffers and workspaces.
_LIBRARY_BYTES = 2 << 30

# Whatever its size, a micro-batch launches every kernel and passes over every gradient.
_MICRO_BATCH_COST_TOKENS = 200
_MOST_MICRO_BATCH_TOKENS = 1 << 16  # keeps attention's offsets within 32 bits
# With these a model changes its logits after the output layer, so all of them are kept.
_AFTER_THE_HEAD = ("final_logit_softcapping", "logits_scaling", "logit_scale", "lm_head_multiplier")


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    scratch: int
    host: int = 0  # of each process, and no part of the total

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.scratch

    def fits(self, hardware: Hardware) -> bool:
        return self.total <= hardware.usable_bytes and self.host <= hardware.host_bytes


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def estimate_memory(
    architecture: Architecture | Network,
    execution: Execution,
    settings: TrainSettings,
    processes: int,
    row_tokens: int,
) -> Memory:
    count: Any = _stock_memory if isinstance(architecture, Network) else _tuned_memory
    memory = count(architecture, execution, settings, processes, row_tokens)
    if not execution.offload:
        return memory
    # A master copy is kept in fp32 too. What passes through the GPU has the room of the activations.
    host = memory.optimizer * 3 // 2 if execution.precision == "fp32" else memory.optimizer
    return replace(memory, optimizer=0, host=host)


def _tuned_memory(
    architecture: Architecture, execution: Execution, settings: TrainSettings, processes: int, row_tokens: int
) -> Memory:
    tensor, stages, width = execution.tensor_parallel, execution.pipeline_parallel, execution.dtype.itemsize
    layers, hidden = architecture.layers // stages, architecture.hidden_size
    tokens = execution.batch_tokens(execution.micro_rows * row_tokens)
    vocabulary = padded_vocabulary(architecture, tensor) // tensor

    matrices = layers * architecture.layer_matrix_parameters // tensor
    embeddings = 1 if architecture.tied or stages > 1 else 2
    parameters = matrices + embeddings * vocabulary * hidden + (2 * layers + 1) * hidden
    trained = parameters
    if adapters := execution.adapters:
        # As if no rank had a mere share.
        trained = adapter_parameters(architecture, adapters.rank, adapters.targets) // stages
        parameters += trained
    states = 2 if execution.precision == "fp32" else 3  # Adam's two moments, and a master copy of BF16
    sharers = processes // (tensor * stages) if settings.distributed_optimizer else 1

    layer_input = width * hidden // (tensor if execution.sequence_parallel else 1)
    layer = layer_bytes_per_token(architecture, execution)
    recomputed = execution.recompute_layers
    # The first stage of a pipeline holds one micro-batch for each stage.
    kept = stages * ((layers - recomputed) * layer + recomputed * layer_input)
    # A chunk's logits and their gradients. The fused kernel writes these over those, and plain torch makes
    # two fp32 forms on the way.
    logit_bytes = width if execution.fused else 2 * width + (0 if execution.compile else 8)
    fp8_weights = 0
    if execution.precision == "fp8":
        fp8_weights = matrices * (layers - execution.recast_layers) // layers
    if execution.fp8_output_layer:
        fp8_weights, logit_bytes = fp8_weights + vocabulary * hidden, logit_bytes + 2
    return Memory(
        weights=width * parameters + 2 * fp8_weights,
        gradients=4 * trained,
        optimizer=4 * states * trained // sharers,
        activations=tokens * (kept + layer),  # one more layer's worth is alive during the backward pass
        scratch=logit_bytes * execution.loss_chunk_tokens(tokens) * vocabulary + _LIBRARY_BYTES,
    )


def _stock_memory(
    network: Network, execution: Execution, settings: TrainSettings, processes: int, row_tokens: int
) -> Memory:
    """A layer is taken to keep the inputs and outputs of its matrices, and its norms' fp32 forms."""
    width, tokens = execution.dtype.itemsize, execution.micro_rows * row_tokens
    sizes = [math.prod(shape) for shape in network.shapes.values()]
    parameters = trained = sum(sizes)
    if adapters := execution.adapters:
        trained = adapter_parameters(network, adapters.rank, adapters.targets)
        parameters += trained
    states = 2 if execution.precision == "fp32" else 3
    sides = sum((rows + columns) * copies for rows, columns, copies in network.used_matrices)
    layer = width * sides // network.layers + 12 * network.hidden_size
    recomputed = execution.recompute_layers
    kept = (network.layers - recomputed) * layer + recomputed * width * network.hidden_size
    logits = (2 * width + 8) * execution.loss_chunk_tokens(tokens)
    if any(getattr(network.text_config, key, None) not in (None, 1) for key in _AFTER_THE_HEAD):
        logits += 5 * width * tokens
    return Memory(
        weights=width * parameters,
        gradients=4 * trained + (0 if adapters else width * max(sizes)),  # autograd makes one at a time
        optimizer=4 * states * trained // (processes if settings.distributed_optimizer else 1),
        activations=tokens * (kept + layer),
        scratch=logits * network.vocabulary + _LIBRARY_BYTES,
    )


def layer_bytes_per_token(architecture: Architecture, execution: Execution) -> int:
    """What a layer keeps for its backward pass."""
    tensor, width, in_fp8 = execution.tensor_parallel, execution.dtype.itemsize, execution.precision == "fp8"
    attended, mlp = architecture.heads * architecture.head_size // tensor, architecture.mlp_size // tensor
    residuals = 2 * architecture.hidden_size // (tensor if execution.sequence_parallel else 1)
    qkv = architecture.qkv_size // tensor
    heads = (3 * attended if execution.fused else qkv) + (qkv if architecture.family.qk_norm else 0)
    kept = width * (residuals + heads + attended + 2 * mlp)
    # The inputs of the GEMMs. A shard that must be all-gathered again is kept as it was before any cast.
    kept += residuals * (1 if in_fp8 and not execution.sequence_parallel else width)
    kept += mlp + attended if in_fp8 else width * mlp
    if architecture.family.norms == "around":  # two more norms
        kept += width * residuals
    if architecture.family.qk_norm == "all heads":  # which are computed in fp32, one step at a time
        kept += 8 * qkv
    if execution.adapters and in_fp8:  # an adapter keeps its input in BF16
        kept += width * (residuals + mlp)
    # Fused kernels compute the gate's SiLU and the norms' fp32 forms again, and plain ones keep them.
    return kept if execution.compile else kept + width * mlp + 6 * residuals


def fit_to_memory(
    architecture: Architecture | Network,
    execution: Execution,
    settings: TrainSettings,
    hardware: Hardware,
    processes: int,
    row_tokens: int,
) -> Execution:
    """Fills in what is left open: offloading, recomputation, FP8 weight caches and the micro-batch.

    Casting a layer's weights at each use costs a quarter of the time that recomputing the layer does, for
    two thirds of the memory, so the caches go first. A micro-batch grows only where it costs neither.
    """
    layers = architecture.layers // execution.pipeline_parallel

    def fits(**changes: Any) -> bool:
        memory = estimate_memory(architecture, replace(execution, **changes), settings, processes, row_tokens)
        return memory.total <= hardware.usable_bytes

    recomputed = min(settings.recompute_layers or 0, layers)
    execution = replace(execution, micro_rows=settings.micro_rows or 1, recompute_layers=recomputed)
    execution = replace(execution, offload=bool(settings.offload))
    if not hardware.is_gpu:
        return execution
    cached = layers if execution.precision == "fp8" else 0
    if settings.offload is None:  # only where nothing else fits
        most_recomputed = layers if settings.recompute_layers is None else recomputed
        execution = replace(
            execution, offload=not fits(recompute_layers=most_recomputed, recast_layers=cached)
        )
    if settings.recompute_layers is None:
        recomputed = next(
            (n for n in range(layers) if fits(recompute_layers=n, recast_layers=cached)), layers
        )
        execution = replace(execution, recompute_layers=recomputed)
    recast = next((n for n in range(cached) if fits(recast_layers=n)), cached)
    execution = replace(execution, recast_layers=recast)
    if settings.micro_rows is None:
        sizes = _micro_batch_sizes(execution, settings.step_rows, processes, row_tokens)
        execution = replace(execution, micro_rows=next((n for n in sizes if fits(micro_rows=n)), 1))
    return execution


def _micro_batch_sizes(execution: Execution, batch_rows: int, processes: int, row_tokens: int) -> list[int]:
    """The quickest first. That is the largest, but for the padding of the last and a pipeline's idle ends."""
    stages = execution.pipeline_parallel
    rows = math.ceil(batch_rows / (processes // (execution.tensor_parallel * stages)))

    def tokens_worth(size: int) -> int:
        return (math.ceil(rows / size) + stages - 1) * (size * row_tokens + _MICRO_BATCH_COST_TOKENS)

    return sorted(range(1, min(rows, _MOST_MICRO_BATCH_TOKENS // row_tokens) + 1), key=tokens_worth)
