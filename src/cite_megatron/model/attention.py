"""megatron's attention block for packed samples. attend.py has what happens between its two GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType

from cite_megatron.model.attend import attend_within_samples
from cite_megatron.model.layers import centred_rms_norm, rms_norm, rotate


class PackedSelfAttention(SelfAttention):
    """megatron's attention block, with the split into heads, their norms and RoPE as one kernel."""

    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        family = config.architecture.family
        self.rope_kind = config.architecture.layer_kinds[self.layer_number - 1].rope
        self._split_heads = config.execution.kernel(split_heads)
        self._normalize = centred_rms_norm if family.centred_norms else rms_norm
        self.sharing_attention: Any = None
        if config.execution.backend == "transformer_engine":  # which has no such mask in some of its kernels
            self.sharing_attention = TorchAttention(config, self.layer_number, "flash2")
        self.across_heads = None
        if family.qk_norm == "all heads":
            groups = self.num_query_groups_per_partition
            self.across_heads = NormsAcrossHeads(
                config, self.num_attention_heads_per_partition, groups, self.pg_collection.tp
            )

    @property
    def head_norms(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        return (self.q_layernorm.weight, self.k_layernorm.weight) if self.config.qk_layernorm else None

    def as_groups(self, mixed: torch.Tensor) -> torch.Tensor:
        return mixed.view(len(mixed), self.num_query_groups_per_partition, -1, self.config.kv_channels)

    def forward(
        self,
        hidden: torch.Tensor,
        *,
        rotary_pos_emb: torch.Tensor,
        packed_seq_params: PackedSeqParams,
        **_: Any,
    ) -> tuple[torch.Tensor, None]:
        mixed, _bias = self.linear_qkv(hidden)
        groups, eps = self.as_groups(mixed), self.config.layernorm_epsilon
        if self.across_heads:
            groups = self.across_heads(groups)
        rotation = rotary_pos_emb[self.rope_kind]
        query, key, value = self._split_heads(groups, rotation, self.head_norms, eps, self._normalize)
        shares = self.sharing_attention and packed_seq_params.batch.key_places is not None
        attended = (self.sharing_attention if shares else self.core_attention)(
            query,
            key,
            value,
            None,
            attn_mask_type=AttnMaskType.padding_causal,
            packed_seq_params=packed_seq_params,
        )
        return self.linear_proj(attended.reshape(len(mixed), 1, -1))


class NormsAcrossHeads(torch.nn.Module):
    """One norm over all queries and one over all keys. Each rank has the weights of its own heads."""

    def __init__(self, config: Any, heads: int, groups: int, ranks: Any) -> None:
        super().__init__()
        options = {"dtype": config.params_dtype, "device": config.execution.device}
        self.query = torch.nn.Parameter(torch.ones(heads * config.kv_channels, **options))
        self.key = torch.nn.Parameter(torch.ones(groups * config.kv_channels, **options))
        self._eps, self._ranks = config.layernorm_epsilon, ranks

    def forward(self, groups: torch.Tensor) -> torch.Tensor:
        query, key, value = groups.split([groups.shape[2] - 2, 1, 1], dim=2)
        means = torch.stack([part.float().square().mean((1, 2, 3)) for part in (query, key)])
        # The ranks' sum goes into every rank's heads, so its gradient is their sum too.
        means = tensor_parallel.reduce_from_tensor_model_parallel_region(
            means / self._ranks.size(), self._ranks
        )
        factors = (
            tensor_parallel.copy_to_tensor_model_parallel_region(means, self._ranks) + self._eps
        ).rsqrt()
        normalized = (
            (part * factor.view(-1, 1, 1, 1) * weight.view(part.shape[1:])).to(groups.dtype)
            for part, factor, weight in zip((query, key), factors, (self.query, self.key), strict=True)
        )
        return torch.cat([*normalized, value], dim=2)


def split_heads(
    groups: torch.Tensor,
    rotation: torch.Tensor,
    norms: tuple[torch.Tensor, torch.Tensor] | None,
    eps: float,
    normalize: Callable[..., torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From [tokens, KV groups, a group's queries + 2, size] to q, k and v as [tokens, heads, size]."""
    query, key, value = (part.flatten(1, 2) for part in groups.split([groups.shape[2] - 2, 1, 1], dim=2))
    if norms:
        query, key = normalize(query, norms[0], eps), normalize(key, norms[1], eps)
    # A view of the values would keep the unrotated queries and keys alive until the backward pass.
    return rotate(query, rotation), rotate(key, rotation), value.contiguous()


class TorchAttention(torch.nn.Module):
    """The core attention of the torch backend, where megatron's own refuses packed input."""

    def __init__(self, config: Any, layer_number: int, kernel: str | None = None, **_: Any) -> None:
        super().__init__()
        self._window = config.architecture.layer_kinds[layer_number - 1].window_tokens
        self._kernel, self._scale = kernel or config.execution.attention, config.softmax_scale

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        _mask: None,
        *,
        packed_seq_params: PackedSeqParams,
        **_: Any,
    ) -> torch.Tensor:
        heads = query, key, value
        return attend_within_samples(self._kernel, heads, packed_seq_params.batch, self._window, self._scale)
