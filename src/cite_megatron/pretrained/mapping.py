"""Where each number of a megatron parameter lies in the Hugging Face tensors.

This one mapping serves import, checkpoints and export. A parameter on one rank is a stack of blocks, each a
rectangle of one Hugging Face tensor. With two KV groups on the rank, `linear_qkv` is

    q rows of group 0, k rows of group 0, v rows of group 0, q rows of group 1, k ..., v ...

and `linear_fc1` is the rank's gate rows, then its up rows. Rows that pad the vocabulary are in no block.
"""

import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cite_megatron.errors import SettingsError
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.network import Network

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
DOWN, UP = "lora_A.weight", "lora_B.weight"  # follow the name of an adapted module

# Transformer Engine keeps a norm inside the linear layer that follows it.
_LAYER_NORMS = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "post_mlp_norm.weight": "post_feedforward_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
}
_NORMS = {
    "before": ("input", "post_attention"),
    "after": ("post_attention", "post_feedforward"),
    "around": ("input", "post_attention", "pre_feedforward", "post_feedforward"),
}
_SPLIT_BY_HEADS = {
    "self_attention.across_heads.query": "self_attn.q_norm.weight",
    "self_attention.across_heads.key": "self_attn.k_norm.weight",
}
_SPLIT_BY_COLUMNS = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}


@dataclass(frozen=True)
class Block:
    tensor: str  # the Hugging Face name
    offset: tuple[int, ...]  # in that tensor
    shape: tuple[int, ...]
    start: int = 0  # in the flattened parameter
    replicated: bool = False  # every tensor-parallel rank holds this same block

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.shape, strict=True))

    def within(self, start: int, end: int) -> Iterator["Block"]:
        """The part inside a flat range. In a matrix: the end of a row, whole rows, and the start of a row."""
        start, end = max(start, self.start), min(end, self.end)
        if start < end and (start, end) == (self.start, self.end):
            yield self
            return
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        while start < end:
            done = start - self.start
            index = [done // stride % size for stride, size in zip(strides, self.shape, strict=True)]
            axis = next(n for n, stride in enumerate(strides) if done % stride == 0 and stride <= end - start)
            count = min(self.shape[axis] - index[axis], (end - start) // strides[axis])
            shape = (*[1] * axis, count, *self.shape[axis + 1 :])
            yield replace(self, offset=tuple(map(operator.add, self.offset, index)), shape=shape, start=start)
            start += math.prod(shape)


def padded_vocabulary(architecture: Architecture, ranks: int) -> int:
    """GEMMs are fastest when each rank's share is a multiple of 64."""
    return math.ceil(architecture.vocabulary / (64 * ranks)) * 64 * ranks


def tensor_shapes(architecture: Architecture | Network) -> dict[str, tuple[int, ...]]:
    """Every trained tensor of the Hugging Face model. A tied head has none of its own."""
    if isinstance(architecture, Network):
        return architecture.shapes
    hidden, family = architecture.hidden_size, architecture.family
    layer: dict[str, tuple[int, ...]] = {
        f"{name}_layernorm.weight": (hidden,) for name in _NORMS[family.norms]
    }
    for projection, first_row, rows in _qkv(architecture) + _gate_and_up(architecture):
        layer[f"{projection}.weight"] = (first_row + rows, hidden)
        if family.qkv_bias and projection.startswith("self_attn"):
            layer[f"{projection}.bias"] = (first_row + rows,)
    for name, heads in (
        {"q": architecture.heads, "k": architecture.kv_heads}.items() if family.qk_norm else ()
    ):
        normalized_heads = heads if family.qk_norm == "all heads" else 1
        layer[f"self_attn.{name}_norm.weight"] = (normalized_heads * architecture.head_size,)
    layer["self_attn.o_proj.weight"] = (hidden, architecture.heads * architecture.head_size)
    layer["mlp.down_proj.weight"] = (hidden, architecture.mlp_size)

    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (architecture.vocabulary, hidden)}
    for number in range(architecture.layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    return shapes if architecture.tied else shapes | {HEAD: shapes[EMBEDDING]}


def adapter_shapes(
    architecture: Architecture | Network, rank: int, targets: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for module, (outputs, inputs) in _linears(architecture).items():
        if module.rpartition(".")[2] in targets:
            shapes |= {f"{module}.{DOWN}": (rank, inputs), f"{module}.{UP}": (outputs, rank)}
    return shapes


def adapter_parameters(architecture: Architecture | Network, rank: int, targets: tuple[str, ...]) -> int:
    return sum(rows * columns for rows, columns in adapter_shapes(architecture, rank, targets).values())


def checked_targets(architecture: Architecture | Network, asked: tuple[str, ...]) -> tuple[str, ...]:
    """By default every linear module of a layer."""
    known = tuple(dict.fromkeys(module.rpartition(".")[2] for module in _linears(architecture)))
    if unknown := [name for name in asked if name not in known]:
        raise SettingsError(f"lora.targets: this model has no {unknown[0]}; choose from {', '.join(known)}")
    return tuple(name for name in known if name in asked or not asked)


def parameter_blocks(
    architecture: Architecture, name: str, shape: tuple[int, ...], rank: int, ranks: int
) -> list[Block]:
    """The blocks of the parameter `name`, whose layers count through the whole model, on a tensor rank."""
    if name == "decoder.final_layernorm.weight":
        return [Block("model.norm.weight", (0,), shape, replicated=True)]
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        tensor = HEAD if name == "output_layer.weight" and not architecture.tied else EMBEDDING
        real_rows = min(shape[0], architecture.vocabulary - rank * shape[0])
        return [Block(tensor, (rank * shape[0], 0), (real_rows, shape[1]))] if real_rows > 0 else []

    number, part = re.findall(r"^decoder\.layers\.(\d+)\.(.+)", name)[0]
    prefix = f"model.layers.{number}."
    if part == "pre_mlp_layernorm.weight" and architecture.family.norms == "around":
        return [Block(f"{prefix}pre_feedforward_layernorm.weight", (0,), shape, replicated=True)]
    if part in _SPLIT_BY_HEADS:
        return [Block(prefix + _SPLIT_BY_HEADS[part], (rank * shape[0],), shape)]
    if part in _LAYER_NORMS:
        return [Block(prefix + _LAYER_NORMS[part], (0,), shape, replicated=True)]
    if part in _SPLIT_BY_COLUMNS:
        return [Block(prefix + _SPLIT_BY_COLUMNS[part], (0, rank * shape[1]), shape)]

    module, kind = part.rsplit(".", 1)
    groups = architecture.kv_heads if module == "self_attention.linear_qkv" else ranks
    blocks: list[Block] = []
    for group in range(rank * groups // ranks, (rank + 1) * groups // ranks):
        for projection, first_row, rows in projections(architecture)[module]:
            offset = (first_row + group * rows // groups, 0)[: len(shape)]
            start = blocks[-1].end if blocks else 0
            blocks.append(Block(f"{prefix}{projection}.{kind}", offset, (rows // groups, *shape[1:]), start))
    return blocks


def projections(architecture: Architecture) -> dict[str, list[tuple[str, int, int]]]:
    """For each linear layer of megatron's: the Hugging Face modules in it, as `_qkv` lists them."""
    whole = {
        part.removesuffix(".weight"): [(tensor.removesuffix(".weight"), 0, architecture.hidden_size)]
        for part, tensor in _SPLIT_BY_COLUMNS.items()
    }
    return {
        "self_attention.linear_qkv": _qkv(architecture),
        "mlp.linear_fc1": _gate_and_up(architecture),
        **whole,
    }


def _linears(architecture: Architecture | Network) -> dict[str, Any]:
    """The outputs and inputs of each linear module of the layers."""
    if isinstance(architecture, Network):
        return architecture.linears
    shapes = tensor_shapes(architecture).items()
    return {name.removesuffix(".weight"): shape for name, shape in shapes if name.endswith("_proj.weight")}


def _qkv(architecture: Architecture) -> list[tuple[str, int, int]]:
    """For each of q, k and v: its module, its first row there, and its rows."""
    q, kv = architecture.heads * architecture.head_size, architecture.kv_heads * architecture.head_size
    if architecture.family.fused_projections:
        return [("self_attn.qkv_proj", first, rows) for first, rows in ((0, q), (q, kv), (q + kv, kv))]
    return [("self_attn.q_proj", 0, q), ("self_attn.k_proj", 0, kv), ("self_attn.v_proj", 0, kv)]


def _gate_and_up(architecture: Architecture) -> list[tuple[str, int, int]]:
    rows = architecture.mlp_size
    if architecture.family.fused_projections:
        return [("mlp.gate_up_proj", 0, rows), ("mlp.gate_up_proj", rows, rows)]
    return [("mlp.gate_proj", 0, rows), ("mlp.up_proj", 0, rows)]
