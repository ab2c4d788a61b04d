"""A layer, its norms, its MLP and its rotary embeddings, in plain torch. tuned/ has their fused form."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from cite_megatron.pretrained.architecture import Architecture, rope_settings


class RMSNorm(torch.nn.Module):
    """Unlike megatron's wrapper of torch's norm, this one allows sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        weight = torch.ones(hidden_size, dtype=config.params_dtype, device=config.execution.device)
        self.weight = torch.nn.Parameter(weight)
        # Each rank then sees a part of the tokens, so megatron must add up their gradients.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.eps = eps
        centred = config.architecture.family.centred_norms
        self._normalize = config.execution.kernel(centred_rms_norm if centred else rms_norm)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._normalize(hidden, self.weight, self.eps)


class GatedMLP(MLP):
    def __init__(self, config: Any, submodules: Any, group: Any) -> None:
        super().__init__(config, submodules, ffn_hidden_size=config.ffn_hidden_size, tp_group=group)
        self._gate = config.execution.kernel(_GATES[config.architecture.family.activation])

    def forward(self, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        gate_and_up, _bias = self.linear_fc1(hidden)
        return self.linear_fc2(self._gate(gate_and_up))


class GeneralLayer(TransformerLayer):
    """For the families that have norms after attention and the MLP, or a scale on what those add."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = self.config
        norm = torch.nn.Identity if config.architecture.family.norms == "before" else RMSNorm
        self.post_attention_norm = norm(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_norm = norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(
        self, hidden_states: torch.Tensor, *, rotary_pos_emb: torch.Tensor, packed_seq_params: Any, **_: Any
    ) -> tuple[torch.Tensor, None]:
        scale, samples = self.config.architecture.scales.residual, packed_seq_params
        attended, _bias = self.self_attention(
            self.input_layernorm(hidden_states), rotary_pos_emb=rotary_pos_emb, packed_seq_params=samples
        )
        middle = hidden_states.add(self.post_attention_norm(attended), alpha=scale)
        mixed, _bias = self.mlp(self.pre_mlp_layernorm(middle))
        return middle.add(self.post_mlp_norm(mixed), alpha=scale), None


def centred_rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """In fp32, since 1 + weight in BF16 would lose most of the weight's digits."""
    return rms_norm(hidden.float(), weight.float() + 1, eps).to(hidden.dtype)


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(hidden, weight.shape, weight, eps)


def swiglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def geglu(gate_and_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


_GATES = {"silu": swiglu, "gelu_pytorch_tanh": geglu}


class Rope:
    """megatron's has no LongRoPE, fixes three of Llama 3's constants, and waits for the device in each layer.

    Here the frequencies are transformers', and each token gets its angles once for all layers.
    """

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        frequencies, gains = zip(
            *(_frequencies(architecture, key) for key in architecture.ropes), strict=True
        )
        self._frequencies, self._gains = torch.stack(frequencies).to(device), torch.tensor(gains).to(device)
        self._long_from_tokens = None
        if self._frequencies.shape[1] > 1:
            self._long_from_tokens = (
                architecture.config.rope_parameters["original_max_position_embeddings"] + 1
            )
        self._tabulate(0)

    def __call__(self, positions: torch.Tensor, sample_lengths: torch.Tensor) -> torch.Tensor:
        """For each of the architecture's kinds of RoPE: cosines and sines, as [2, tokens, pairs]."""
        if len(positions) > self._positions:
            self._tabulate(len(positions))
        if self._long_from_tokens:
            # A long sample uses the long factors throughout, and its short neighbours do not.
            positions = positions.add(sample_lengths >= self._long_from_tokens, alpha=self._positions)
        return self._table.index_select(2, positions)

    def _tabulate(self, positions: int) -> None:
        """A row for each position with the first set of frequencies, then with any second."""
        steps = torch.arange(positions, device=self._frequencies.device)[:, None]
        angles = (steps * self._frequencies[:, :, None]).flatten(1, 2)
        self._table = torch.stack([angles.cos(), angles.sin()], dim=1) * self._gains.view(-1, 1, 1, 1)
        self._positions = positions


def _frequencies(architecture: Architecture, key: str | None) -> tuple[torch.Tensor, float]:
    """[sets, pairs], where LongRoPE alone has two sets, and the factor on cosines and sines."""
    if key is None:
        return torch.zeros(1, architecture.head_size // 2), 1.0
    config, settings = architecture.config, rope_settings(architecture.config, key)
    if settings["rope_type"] == "default":
        size = int(architecture.head_size * settings.get("partial_rotary_factor", 1))
        return 1.0 / settings["rope_theta"] ** (torch.arange(0, size, 2)[None] / size), 1.0
    compute = ROPE_INIT_FUNCTIONS[settings["rope_type"]]
    frequencies, gain = compute(config, layer_type=key or None)
    sets = [frequencies]
    if settings["rope_type"] == "longrope":
        sets.append(compute(config, seq_len=settings["original_max_position_embeddings"] + 1)[0])
    return torch.stack(sets), float(gain)


def rotate(heads: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """Turns [tokens, heads, size]. Channel i pairs with channel i + pairs; any others are left."""
    cos, sin = rotation[:, :, None]
    pairs = cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*(half.to(heads.dtype) for half in turned), rest], dim=-1)
