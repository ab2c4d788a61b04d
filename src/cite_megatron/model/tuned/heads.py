"""From the output of `linear_qkv` to the heads that attention takes, with their norms and RoPE, and back.

Keys and values are written once for each query head of their group. Flash attention's backward pass spreads
their gradients like that anyway, and summing them here spares it two launches and a pass of its own. Where
samples borrow, they are written once, since attention then copies each to every partner.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from cite_megatron.model.fp8 import Cast, Operand
from cite_megatron.model.tuned.cast import load, new_peak, quantize, raise_peak

_TOKENS = tl.constexpr(16)  # for each program, which takes one group of heads


def split_heads(
    groups: torch.Tensor, rotation: torch.Tensor, norms: Any, eps: float, spread: bool = True
) -> tuple[torch.Tensor, ...]:
    """From [tokens, KV groups, a group's queries + 2, size] to q, k and v as [tokens, heads, size]."""
    tokens, count, slots, size = groups.shape
    copies = slots - 2 if spread else 1
    heads = tuple(groups.new_empty((tokens, count * each, size)) for each in (slots - 2, copies, copies))
    grid, shape = _launch_shape(groups.shape, rotation, copies)
    _split_heads[grid](groups, rotation, *(norms or (None, None)), *heads, tokens, eps, **shape)
    return heads


def split_heads_gradient(
    gradients: tuple[torch.Tensor, ...],
    group_count: int,
    groups: torch.Tensor | None,
    rotation: torch.Tensor,
    norms: Any,
    eps: float,
    cast: Cast | None,
) -> tuple[torch.Tensor, Operand]:
    """The gradient of the groups as a matrix, and the same in the form `cast`.

    Only the norms need `groups`. Their weights' gradients are added to their `main_grad`.
    """
    tokens, heads, size = gradients[0].shape
    out = gradients[0].new_empty((tokens, (heads + 2 * group_count) * size))
    peak = new_peak(out.device) if cast else None
    copies = gradients[1].shape[1] // group_count
    grid, shape = _launch_shape((tokens, group_count, heads // group_count + 2, size), rotation, copies)
    weights = (*norms, *(weight.main_grad for weight in norms)) if norms else (None,) * 4
    _split_heads_gradient[grid](*gradients, groups, rotation, *weights, out, peak, tokens, eps, **shape)
    return out, quantize(out, cast, peak) if cast else out


def _launch_shape(
    groups: tuple[int, ...], rotation: torch.Tensor, copies: int
) -> tuple[tuple[int, int], dict[str, int]]:
    tokens, count, slots, size = groups
    shape = {
        "GROUPS": count,
        "QUERIES": slots - 2,
        "COPIES": copies,
        "SIZE": size,
        "PAIRS": rotation.shape[2],
    }
    return (-(-tokens // _TOKENS.value), count), shape | {"COLUMNS": 1 << (size // 2 - 1).bit_length()}


@triton.jit
def _place(
    rotation: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """This program's groups, the two channels of each pair, which pairs exist, and their angles.

    Channels that RoPE leaves alone are paired up too, and turned by no angle.
    """
    token = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    pair = tl.arange(0, COLUMNS)[None, :]
    if 2 * PAIRS == SIZE:
        first, second = pair, pair + PAIRS
    else:
        first, second = (
            tl.where(pair < PAIRS, pair, pair + PAIRS),
            pair + tl.where(pair < PAIRS, PAIRS, SIZE // 2),
        )
    turned = (token < tokens) & (pair < PAIRS)
    cos = tl.load(rotation + token * PAIRS + pair, turned, other=1.0)
    sin = tl.load(rotation + (tokens + token) * PAIRS + pair, turned, other=0.0)
    exists = pair < SIZE // 2
    return token * GROUPS + tl.program_id(1), first, second, exists, (token < tokens) & exists, cos, sin


@triton.jit
def _load_head(head: tl.tensor, first: tl.tensor, second: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return load(head + first, inside), load(head + second, inside)


@triton.jit
def _store_head(
    head: tl.tensor, first: tl.tensor, second: tl.tensor, x: tl.tensor, y: tl.tensor, inside: tl.tensor
) -> None:
    tl.store(head + first, x, inside)
    tl.store(head + second, y, inside)


@triton.jit
def _norm_factor(x: tl.tensor, y: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x + y * y, 1) / SIZE + eps)[:, None]


@triton.jit
def _split_heads(
    groups: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    COPIES: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, first, second, exists, inside, cos, sin = _place(rotation, tokens, GROUPS, SIZE, PAIRS, COLUMNS)
    for slot in tl.static_range(QUERIES + 2):
        x, y = _load_head(groups + (group * (QUERIES + 2) + slot) * SIZE, first, second, inside)
        if slot <= QUERIES:
            if query_norm is not None:
                x_weight, y_weight = _load_head(
                    query_norm if slot < QUERIES else key_norm, first, second, exists
                )
                factor = _norm_factor(x, y, eps, SIZE)
                x, y = x * factor * x_weight, y * factor * y_weight
            x, y = x * cos - y * sin, y * cos + x * sin
        if slot < QUERIES:
            _store_head(query + (group * QUERIES + slot) * SIZE, first, second, x, y, inside)
        else:
            for copy in tl.static_range(COPIES):
                head = (key if slot == QUERIES else value) + (group * COPIES + copy) * SIZE
                _store_head(head, first, second, x, y, inside)


@triton.jit
def _split_heads_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    groups: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query_norm_gradient: tl.tensor,
    key_norm_gradient: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    COPIES: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, first, second, exists, inside, cos, sin = _place(rotation, tokens, GROUPS, SIZE, PAIRS, COLUMNS)
    largest = tl.zeros((_TOKENS, COLUMNS), tl.float32)
    for slot in tl.static_range(QUERIES + 2):
        if slot < QUERIES:
            x, y = _load_head(query + (group * QUERIES + slot) * SIZE, first, second, inside)
        else:
            x, y = tl.zeros_like(largest), tl.zeros_like(largest)
            for copy in tl.static_range(COPIES):
                head = (key if slot == QUERIES else value) + (group * COPIES + copy) * SIZE
                x_part, y_part = _load_head(head, first, second, inside)
                x, y = x + x_part, y + y_part
        start = (group * (QUERIES + 2) + slot) * SIZE
        if slot <= QUERIES:
            x, y = x * cos + y * sin, y * cos - x * sin
            if query_norm is not None:
                x_unit, y_unit = _load_head(groups + start, first, second, inside)
                factor = _norm_factor(x_unit, y_unit, eps, SIZE)
                x_unit, y_unit = x_unit * factor, y_unit * factor
                total = query_norm_gradient if slot < QUERIES else key_norm_gradient
                tl.atomic_add(total + first, tl.sum(x * x_unit, 0)[None, :], exists, sem="relaxed")
                tl.atomic_add(total + second, tl.sum(y * y_unit, 0)[None, :], exists, sem="relaxed")
                x_weight, y_weight = _load_head(
                    query_norm if slot < QUERIES else key_norm, first, second, exists
                )
                x, y = x * x_weight, y * y_weight
                along = (tl.sum(x * x_unit + y * y_unit, 1) / SIZE)[:, None]
                x, y = factor * (x - x_unit * along), factor * (y - y_unit * along)
        _store_head(out + start, first, second, x, y, inside)
        largest = tl.maximum(largest, tl.maximum(tl.abs(x), tl.abs(y)))
    if peak is not None:
        raise_peak(peak, largest)
