"""RMSNorm, SwiGLU and their gradients. Each takes the FP8 peak of its result on the way, if wanted."""

from typing import Any

import torch
import triton
import triton.language as tl

from cite_megatron.model.fp8 import Cast, Operand
from cite_megatron.model.tuned.cast import emit, load, new_peak, produce, quantize, raise_peak, tile

_BLOCK_VALUES = 4096
# A backward program sums the weight's gradient over this many blocks before it adds that to the total.
_BLOCKS_IN_TURN = tl.constexpr(8)


def rms_norm(
    hidden: torch.Tensor, weight: torch.Tensor, eps: float, cast: Cast | None
) -> tuple[Operand, torch.Tensor]:
    """The normalised rows, and the factor of each, which the backward pass needs."""
    rows, width = hidden.shape
    shape = _block_shape(width)
    factors = hidden.new_empty(rows, dtype=torch.float32)
    out, peak = (None, new_peak(hidden.device)) if cast else (torch.empty_like(hidden), None)
    _rms_norm[(-(-rows // shape["ROWS"]),)](hidden, weight, factors, out, peak, rows, eps, **shape)
    if out is None:
        return produce(_normalized, (hidden, weight, factors), width, cast, peak), factors
    return out, factors


def rms_norm_gradient(
    gradient: torch.Tensor,
    hidden: torch.Tensor,
    weight: Any,
    factors: torch.Tensor,
    residual_gradient: torch.Tensor | None,
    cast: Cast | None = None,
) -> tuple[torch.Tensor, Operand]:
    """Adds to the weight's `main_grad`. Returns the gradient of `hidden`, and the same in the form `cast`."""
    rows, width = hidden.shape
    shape = _block_shape(width)
    out, peak = torch.empty_like(hidden), new_peak(hidden.device) if cast else None
    _rms_norm_gradient[(-(-rows // (shape["ROWS"] * _BLOCKS_IN_TURN.value)),)](
        gradient, hidden, weight, factors, residual_gradient, out, weight.main_grad, peak, rows, **shape
    )
    return out, quantize(out, cast, peak) if cast else out


def _block_shape(width: int) -> dict[str, int]:
    columns = 1 << (width - 1).bit_length()
    warps = 16 if columns > _BLOCK_VALUES else 8
    return {"WIDTH": width, "ROWS": max(1, _BLOCK_VALUES // columns), "COLUMNS": columns, "num_warps": warps}


@triton.jit
def _rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    peak: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = load(hidden + row * WIDTH + column, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    tl.store(factors + row, factor, row < rows)
    values = values * factor * load(weight + column, column < WIDTH)
    if peak is None:
        tl.store(out + row * WIDTH + column, values, inside)
    else:
        raise_peak(peak, tl.abs(values))


@triton.jit
def _normalized(
    hidden: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH)
    values = load(hidden + row * WIDTH + column, inside) * load(factors + row, row < rows)
    values *= load(weight + column, column < WIDTH)
    emit(values, row, column, inside, rows, plain, transposed, peak, scale, WIDTH)


@triton.jit
def _rms_norm_gradient(
    gradient: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    residual_gradient: tl.tensor,
    out: tl.tensor,
    weight_gradient: tl.tensor,
    peak: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    weights = load(weight + column, column < WIDTH)[None, :]
    of_weights = tl.zeros((ROWS, COLUMNS), tl.float32)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(_BLOCKS_IN_TURN):
        first = (tl.program_id(0) * _BLOCKS_IN_TURN + turn) * ROWS
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        places, inside = row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH)
        factor, incoming = load(factors + row, row < rows), load(gradient + places, inside)
        unit = load(hidden + places, inside) * factor
        of_weights += incoming * unit
        incoming *= weights
        result = factor * (incoming - unit * (tl.sum(incoming * unit, 1) / WIDTH)[:, None])
        if residual_gradient is not None:
            result += load(residual_gradient + places, inside)
        tl.store(out + places, result, inside)
        largest = tl.maximum(largest, tl.abs(result))
    tl.atomic_add(weight_gradient + column, tl.sum(of_weights, 0), column < WIDTH, sem="relaxed")
    if peak is not None:
        raise_peak(peak, largest)


def swiglu(gate_and_up: torch.Tensor, cast: Cast | None) -> Operand:
    return produce(_swiglu, (gate_and_up,), gate_and_up.shape[1] // 2, cast)


def swiglu_gradient(gradient: torch.Tensor, gate_and_up: torch.Tensor, cast: Cast | None) -> Operand:
    return produce(_swiglu_gradient, (gradient, gate_and_up), gradient.shape[1], cast, parts=2)


@triton.jit
def _swiglu(
    gate_and_up: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH)
    gates = gate_and_up + row * (2 * WIDTH) + column
    gate, up = load(gates, inside), load(gates + WIDTH, inside)
    emit(gate * tl.sigmoid(gate) * up, row, column, inside, rows, plain, transposed, peak, scale, WIDTH)


@triton.jit
def _swiglu_gradient(
    gradient: tl.tensor,
    gate_and_up: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH)
    gates = gate_and_up + row * (2 * WIDTH) + column
    gate, up = load(gates, inside), load(gates + WIDTH, inside)
    sigmoid = tl.sigmoid(gate)
    passed = load(gradient + row * WIDTH + column, inside) * sigmoid
    of_gate = passed * up * (1.0 + gate * (1.0 - sigmoid))
    emit(of_gate, row, column, inside, rows, plain, transposed, peak, scale, 2 * WIDTH)
    emit(passed * gate, row, column + WIDTH, inside, rows, plain, transposed, peak, scale, 2 * WIDTH)
