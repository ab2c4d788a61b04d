"""Writes a run's weights as a distributed checkpoint under the keys of megatron-core's own `GPTModel`.

There, each key holds all layers, stacked. A norm stands under the linear layer that follows it, as in
Transformer Engine, whichever layer spec loads it.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from cite_megatron.errors import UnsupportedError
from cite_megatron.export.weights import RunWeights, StoredType
from cite_megatron.folders.files import write_json
from cite_megatron.pretrained.architecture import Architecture, Scales
from cite_megatron.pretrained.mapping import parameter_blocks
from cite_megatron.progress import progress
from cite_megatron.run.tensors import Piece, write_whole

ARGUMENTS = "model_arguments.json"

_STATEFUL = (
    *("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"),
    *("self_attention.core_attention", "self_attention.q_layernorm", "self_attention.k_layernorm"),
)
# megatron's Llama 3 scaling takes a factor, and fixes the rest.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def write_megatron(weights: RunWeights, folder: Path, dtype: StoredType) -> None:
    if not isinstance(shape := weights.architecture, Architecture):
        raise UnsupportedError(f"{weights.run.path}: megatron's GPTModel cannot compute it; use --format hf")
    write_json(folder / ARGUMENTS, _arguments(shape, str(weights.run.path)))
    # megatron asks for each of these modules' extra state, such as FP8 scales, even where there is none.
    keys = [
        f"decoder.layers.{module}._extra_state/shard_{layer}_{shape.layers}"
        for module in _STATEFUL
        for layer in range(shape.layers)
    ]
    write_whole(
        folder,
        _pieces(weights, shape, dtype),
        dict.fromkeys([*keys, "decoder.final_layernorm._extra_state/shard_0_1"], [None]),
    )


def _pieces(weights: RunWeights, shape: Architecture, dtype: StoredType) -> Iterator[Piece]:
    hidden = shape.hidden_size
    ends: dict[str, tuple[int, ...]] = {"decoder.final_layernorm.weight": (hidden,)}
    for name in ("embedding.word_embeddings.weight", *([] if shape.tied else ["output_layer.weight"])):
        ends[name] = (shape.vocabulary, hidden)
    yield from (Piece.whole(name, values) for name, values in _assembled(weights, shape, ends, dtype).items())

    parts: dict[str, tuple[int, ...]] = {
        "self_attention.linear_qkv.layer_norm_weight": (hidden,),
        "self_attention.linear_qkv.weight": (shape.qkv_size, hidden),
        "self_attention.linear_proj.weight": (hidden, shape.heads * shape.head_size),
        "mlp.linear_fc1.layer_norm_weight": (hidden,),
        "mlp.linear_fc1.weight": (2 * shape.mlp_size, hidden),
        "mlp.linear_fc2.weight": (hidden, shape.mlp_size),
    }
    if shape.family.qkv_bias:
        parts["self_attention.linear_qkv.bias"] = (shape.qkv_size,)
    for letter in "qk" if shape.family.qk_norm else "":
        parts[f"self_attention.{letter}_layernorm.weight"] = (shape.head_size,)
    with progress("exporting", shape.layers) as advance:
        for layer in range(shape.layers):
            found = _assembled(
                weights,
                shape,
                {f"decoder.layers.{layer}.{part}": size for part, size in parts.items()},
                dtype,
            )
            for part, values in zip(parts, found.values(), strict=True):
                place = (shape.layers, *values.shape), (layer, *[0] * values.ndim)
                yield Piece(f"decoder.layers.{part}", *place, values[None], values.dtype)
            advance(1)


def _assembled(
    weights: RunWeights, shape: Architecture, shapes: dict[str, tuple[int, ...]], dtype: StoredType
) -> dict[str, torch.Tensor]:
    blocks = {name: parameter_blocks(shape, name, size, 0, 1) for name, size in shapes.items()}
    tensors = weights.read(dict.fromkeys(block.tensor for each in blocks.values() for block in each), dtype)
    return {name: torch.cat([tensors[b.tensor][b.region] for b in each]) for name, each in blocks.items()}


def _arguments(shape: Architecture, run: str) -> dict[str, Any]:
    """Those of `TransformerConfig` and `GPTModel` with which the checkpoint gives the run's logits."""

    def refuse(what: str) -> UnsupportedError:
        return UnsupportedError(f"{run}: megatron's GPTModel lacks this model's {what}; use --format hf")

    if not shape.has_llama_layers or shape.scales != Scales() or shape.ropes != ("",):
        raise refuse("kind of layer")
    rope = shape.config.rope_parameters
    scaling: dict[str, Any] = {}
    if rope["rope_type"] == "linear":
        scaling = {"seq_len_interpolation_factor": rope["factor"]}
    elif rope["rope_type"] == "llama3" and all(math.isclose(rope[key], _LLAMA3[key]) for key in _LLAMA3):
        scaling = {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    elif rope["rope_type"] != "default":
        raise refuse(f"{rope['rope_type']} RoPE")
    return {
        "TransformerConfig": {
            "num_layers": shape.layers,
            "hidden_size": shape.hidden_size,
            "ffn_hidden_size": shape.mlp_size,
            "num_attention_heads": shape.heads,
            "num_query_groups": shape.kv_heads,
            "kv_channels": shape.head_size,
            "normalization": "RMSNorm",
            "layernorm_epsilon": shape.norm_eps,
            "gated_linear_unit": True,
            "add_bias_linear": False,
            "add_qkv_bias": shape.family.qkv_bias,
            "qk_layernorm": bool(shape.family.qk_norm),
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "window_size": shape.window_tokens and (shape.window_tokens - 1, 0),
        },
        "GPTModel": {
            "vocab_size": shape.vocabulary,
            "max_sequence_length": shape.config.max_position_embeddings,
            "share_embeddings_and_output_weights": shape.tied,
            "position_embedding_type": "rope",
            "rotary_base": rope["rope_theta"],
            "rotary_percent": rope.get("partial_rotary_factor", 1.0),
            **scaling,
        },
    }
