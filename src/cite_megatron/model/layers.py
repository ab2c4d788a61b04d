"""A layer, its norms and its MLP. Their arithmetic is plain torch; fused.py has the tuned form."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer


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
