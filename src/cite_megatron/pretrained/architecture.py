"""The shape of a model that we have layers for, read from its config. A new family is an entry in `FAMILIES`.

A model with anything that our layers do not compute is left to transformers' own module.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from cite_megatron.errors import InputError, UnsupportedError, one_line
from cite_megatron.pretrained.network import Network, read_network


@dataclass(frozen=True)
class Scales:
    """Constant factors on the way through the model."""

    embedding: float = 1.0
    attention: float | None = None  # on a query's score for a key; by default the head size ** -0.5
    residual: float = 1.0  # on what attention or the MLP adds to the residual stream
    logits: float = 1.0


@dataclass(frozen=True)
class Family:
    fused_projections: bool = False  # one tensor holds q, k and v, and one holds gate and up
    qkv_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    norms: Literal["before", "after", "around"] = "before"  # attention and the MLP
    centred_norms: bool = False  # a norm multiplies by 1 + its weight
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    # Which layers transformers gives the config's sliding_window; "typed" are those that layer_types names.
    windows: Literal["all", "typed"] | None = None
    partial_rope: bool = False  # transformers honours the config's partial_rotary_factor
    scales: Callable[[Any], Scales] = lambda config: Scales()
    uses_rope: Callable[[Any, int], bool] = lambda config, layer: True


FAMILIES = {
    "gemma3_text": Family(
        qk_norm="each head",
        norms="around",
        centred_norms=True,
        activation="gelu_pytorch_tanh",
        windows="typed",
        scales=lambda config: Scales(config.hidden_size**0.5, config.query_pre_attn_scalar**-0.5),
    ),
    "granite": Family(
        scales=lambda config: Scales(
            config.embedding_multiplier,
            config.attention_multiplier,
            config.residual_multiplier,
            1 / config.logits_scaling,
        ),
    ),
    "llama": Family(),
    "mistral": Family(windows="all"),
    "olmo2": Family(qk_norm="all heads", norms="after"),
    "olmo3": Family(qk_norm="all heads", norms="after", windows="typed"),
    "phi3": Family(fused_projections=True, windows="all", partial_rope=True),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm="each head"),
    "smollm3": Family(windows="typed", uses_rope=lambda config, layer: config.no_rope_layers[layer]),
}

# Models with a vision tower, and the type of the text model inside, which alone is trained.
MULTIMODAL = {"gemma3": "gemma3_text"}


# "dynamic" is absent: its frequencies depend on which samples came before.
_ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
_MUST_BE_OFF = (
    "attention_bias",
    "mlp_bias",
    "rope_interleaved",
    "quantization_config",
    "per_layer_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class LayerKind:
    window_tokens: int | None  # how many tokens each one sees, itself included
    rope: int  # a place in `Architecture.ropes`


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    norm_eps: float
    scales: Scales
    layer_kinds: tuple[LayerKind, ...]
    # The layer type under which the config has each kind of RoPE: "" where it has one, None for no rotation.
    ropes: tuple[str | None, ...]
    config: Any = field(repr=False, compare=False)  # transformers' own, which defines the RoPE frequencies
    multimodal: bool = False

    @property
    def network(self) -> Network:
        """The same text model as transformers' own module. Its tensors have the same names."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = self.tied
        return Network(config, config.model_type)

    @property
    def window_tokens(self) -> int | None:
        """Of the layers that have a sliding window."""
        return next((kind.window_tokens for kind in self.layer_kinds if kind.window_tokens), None)

    @property
    def has_llama_layers(self) -> bool:
        """Whether the fused layers, Transformer Engine's and megatron's own can compute it."""
        family, windows = self.family, {kind.window_tokens for kind in self.layer_kinds}
        same_parts = (
            family.norms == "before" and family.activation == "silu" and family.qk_norm != "all heads"
        )
        return same_parts and not family.centred_norms and self.scales.residual == 1 and len(windows) == 1

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def layer_matrix_parameters(self) -> int:
        return self.hidden_size * (self.qkv_size + self.heads * self.head_size + 3 * self.mlp_size)


def read_model(values: dict[str, Any], source: str) -> Architecture | Network:
    """`values` is the content of a config.json, and `source` names it in errors."""
    try:
        return read_architecture(values, source)
    except UnsupportedError as error:
        return read_network(_parse(values, source), source, str(error).removeprefix(f"{source}: "))


def read_architecture(values: dict[str, Any], source: str) -> Architecture:
    def refuse(key: str, value: Any) -> UnsupportedError:
        shown = key if isinstance(value, dict) else f"{key}={value!r}"
        return UnsupportedError(f"{source}: {shown} is not supported by the tuned layers")

    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES | MULTIMODAL:
        raise refuse("model_type", model_type)
    family = FAMILIES[MULTIMODAL.get(model_type, model_type)]
    text_values = values.get("text_config") if model_type in MULTIMODAL else None
    for key in _MUST_BE_OFF:
        if value := values.get(key) or (isinstance(text_values, dict) and text_values.get(key)):
            raise refuse(key, value)
    whole = _parse(values, source)
    config = whole.text_config if model_type in MULTIMODAL else whole
    activation_key = "hidden_act" if family.activation == "silu" else "hidden_activation"
    if getattr(config, activation_key) != family.activation:
        raise refuse(activation_key, getattr(config, activation_key))
    for key in ("num_hidden_layers", "hidden_size", "intermediate_size", "num_key_value_heads", "vocab_size"):
        if not _is_count(getattr(config, key)):
            raise refuse(key, getattr(config, key))
    if not _is_count(config.num_attention_heads) or config.num_attention_heads % config.num_key_value_heads:
        raise refuse("num_attention_heads", config.num_attention_heads)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if not _is_count(head_size) or head_size % 2:
        raise refuse("head_dim", head_size)
    types = (family.windows != "all" and getattr(config, "layer_types", None)) or []
    if _SLIDING in types and not family.windows:
        raise refuse("layer_types" if values.get("layer_types") else "use_sliding_window", _SLIDING)
    types = types or [_SLIDING if family.windows == "all" else _FULL] * config.num_hidden_layers
    if len(types) != config.num_hidden_layers or not all(each in (_FULL, _SLIDING) for each in types):
        raise refuse("layer_types", types)
    window = config.sliding_window if _SLIDING in types else None
    if not (window is None or _is_count(window)):
        raise refuse("sliding_window", window)
    try:
        scales = family.scales(config)
        turned = [family.uses_rope(config, layer) for layer in range(len(types))]
    except (ArithmeticError, LookupError, TypeError) as error:
        raise InputError(f"{source}: a scale or a list of layers is unusable ({error}); fix it") from None
    for name, scale in vars(scales).items():
        if not (scale is None or _is_positive(scale)):
            raise refuse(f"the {name} scale", scale)
    keys = [
        (each if each in config.rope_parameters else "") if turns else None
        for each, turns in zip(types, turned, strict=True)
    ]
    ropes = tuple(dict.fromkeys(keys))
    for rope in (rope_settings(config, key) for key in ropes if key is not None):
        if rope.get("rope_type") not in _ROPE_TYPES or (rope["rope_type"] == "longrope" and ropes != ("",)):
            raise refuse("rope_type", rope.get("rope_type"))
        if rope.get("partial_rotary_factor", 1) != 1 and not family.partial_rope:
            raise refuse("partial_rotary_factor", rope["partial_rotary_factor"])
        if not _is_positive(rope.get("rope_theta")):
            raise refuse("rope_theta", rope.get("rope_theta"))
    return Architecture(
        family=family,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        vocabulary=config.vocab_size,
        tied=whole.tie_word_embeddings,
        norm_eps=config.rms_norm_eps,
        scales=scales,
        layer_kinds=tuple(
            LayerKind(window if each == _SLIDING else None, ropes.index(key))
            for each, key in zip(types, keys, strict=True)
        ),
        ropes=ropes,
        config=config,
        multimodal=model_type in MULTIMODAL,
    )


def rope_settings(config: Any, key: str) -> dict[str, Any]:
    return (config.rope_parameters[key] if key else config.rope_parameters) or {}


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 1


def _parse(values: dict[str, Any], source: str) -> Any:
    """transformers supplies each family's defaults, and the newer spelling of older keys."""
    from transformers import CONFIG_MAPPING

    if (model_type := values.get("model_type")) not in list(CONFIG_MAPPING.keys()):
        raise UnsupportedError(
            f"{source}: transformers has no model_type {model_type!r}, and a model's own code is never run; "
            "upgrade transformers, or give another model"
        )
    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    except Exception as error:  # its validators raise many kinds
        reason = one_line(error, 400)
        raise InputError(f"{source}: transformers cannot read it ({reason})") from None
