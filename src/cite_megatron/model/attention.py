"""Attention over packed samples, in which each sample sees only itself."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from torch.nn.attention import SDPBackend, sdpa_kernel

from cite_megatron.model.layers import centred_rms_norm, rms_norm, rotate

# All but cuDNN's, which builds a graph for each new length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PackedSelfAttention(SelfAttention):
    """megatron's attention block, with the split into heads, their norms and RoPE as one kernel."""

    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        family = config.architecture.family
        self.rope_kind = config.architecture.layer_kinds[self.layer_number - 1].rope
        self._split_heads = config.execution.kernel(split_heads)
        self._normalize = centred_rms_norm if family.centred_norms else rms_norm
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
        attended = self.core_attention(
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

    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._window = config.architecture.layer_kinds[layer_number - 1].window_tokens
        self._kernel, self._scale = config.execution.attention, config.softmax_scale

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
        samples = packed_seq_params.cu_seqlens_q, packed_seq_params.max_seqlen_q, packed_seq_params.lengths
        return attend_within_samples(self._kernel, (query, key, value), *samples, self._window, self._scale)


def attend_within_samples(
    kernel: str,
    heads: tuple[torch.Tensor, ...],
    bounds: torch.Tensor,
    longest: int,
    lengths: list[int],
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    """`heads` are q, k and v as [tokens, heads, size]. A `window` counts the token itself."""
    if kernel != "sdpa":
        looks_back = window - 1 if window and window < longest else -1
        return _KERNELS[kernel](heads, (bounds, bounds, longest, longest), looks_back, scale)
    samples = zip(*(part.split(lengths) for part in heads), strict=True)
    with sdpa_kernel(_SDPA_KERNELS):
        return torch.cat([_attend(sample, window, scale) for sample in samples])


def _attend(sample: tuple[torch.Tensor, ...], window: int | None, scale: float | None) -> torch.Tensor:
    tokens, mask = len(sample[0]), None
    if window and window < tokens:
        mask = sample[0].new_ones((tokens, tokens), dtype=torch.bool).tril().triu(1 - window)
    query, key, value = (part.transpose(0, 1)[None] for part in sample)
    if query.is_cuda:  # with shared keys, fp32 and masks get the kernel that stores every score
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    attended = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)


# Each takes q, k and v; the samples' bounds and the longest length, for queries and for keys; how many
# earlier tokens a token sees, or -1 for all; and the scale of the scores, or None for the usual one. torch's
# `varlen_attn` calls the same operator as `_flash2`, but its own arguments differ by release.
_Tuple = tuple[Any, ...]


def _flash2(heads: _Tuple, samples: _Tuple, looks_back: int, scale: float | None) -> torch.Tensor:
    options = {"scale": scale, "window_size_left": looks_back, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(*heads, *samples, 0.0, True, False, **options)[0]


def _flash3(heads: _Tuple, samples: _Tuple, looks_back: int, scale: float | None) -> torch.Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    options = {"softmax_scale": scale, "causal": True, "window_size": (looks_back, 0)}
    return flash_attn_varlen_func(*heads, *samples, **options)


_KERNELS = {"flash2": _flash2, "flash3": _flash3}
