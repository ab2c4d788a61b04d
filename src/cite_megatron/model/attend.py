"""Attention over packed samples, in which each sees only itself and the tokens that it borrows.

A sample that borrows has more keys than queries. They are gathered into a run of their own, and the kernels
align a causal mask and a window with the last key, so its queries stand where they would in the whole sample.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from cite_megatron.model.batch import MicroBatch

# All but cuDNN's, which builds a graph for each new length.
_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_Heads = tuple[torch.Tensor, ...]


def attend_within_samples(
    kernel: str, heads: _Heads, batch: MicroBatch, window: int | None, scale: float | None
) -> torch.Tensor:
    """`heads` are q, k and v as [tokens, heads, size]. A `window` counts the token itself.

    Gathered keys can be many times the tokens, so on a GPU they are not kept for the backward pass.
    """
    places = batch.key_places
    if kernel == "sdpa":
        if places is not None and places.is_cuda:
            options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
            return checkpoint(_each_sample, heads, batch, window, scale, **options)
        return _each_sample(heads, batch, window, scale)
    longest = longest_of(batch.lengths, batch)
    most_keys = longest_of(batch.key_lengths or batch.lengths, batch)
    looks_back = window - 1 if window and window < most_keys else -1
    if places is None:
        return _KERNELS[kernel](heads, (batch.bounds, batch.bounds, longest, longest), looks_back, scale)
    gathered = [part.index_select(0, places) for part in heads[1:]]
    sources = {each.data_ptr(): part.detach() for each, part in zip(gathered, heads[1:], strict=True)}

    def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        return sources.get(tensor.data_ptr(), tensor.detach()), tensor.data_ptr() in sources

    def restore(kept: tuple[torch.Tensor, bool]) -> torch.Tensor:
        return kept[0].index_select(0, places) if kept[1] else kept[0]

    with torch.autograd.graph.saved_tensors_hooks(keep, restore):
        samples = batch.bounds, batch.key_bounds, longest, most_keys
        return _KERNELS[kernel]((heads[0], *gathered), samples, looks_back, scale)


def longest_of(lengths: list[int], batch: MicroBatch) -> int:
    """Fused attention builds a plan for each new bound on the length, so the bound is coarse."""
    return min(len(batch.tokens), 1 << (max(lengths) - 1).bit_length())


def _each_sample(heads: _Heads, batch: MicroBatch, window: int | None, scale: float | None) -> torch.Tensor:
    # On a CPU without AMX, torch's BF16 kernel takes up to twice as long as that of fp32.
    query, key, value = (part.float() if part.is_cpu else part for part in heads)
    if batch.key_places is not None:
        key, value = key.index_select(0, batch.key_places), value.index_select(0, batch.key_places)
    keys = batch.key_lengths or batch.lengths
    samples = zip(query.split(batch.lengths), key.split(keys), value.split(keys), strict=True)
    with sdpa_kernel(_SDPA_KERNELS):
        return torch.cat([_attend(sample, window, scale) for sample in samples]).to(heads[0].dtype)


def _attend(sample: _Heads, window: int | None, scale: float | None) -> torch.Tensor:
    queries, keys, mask = len(sample[0]), len(sample[1]), None
    if queries < keys or window and window < keys:
        mask = sample[0].new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
        mask = mask.triu(keys - queries + 1 - window) if window else mask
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
