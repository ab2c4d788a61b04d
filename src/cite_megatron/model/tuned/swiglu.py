"""SwiGLU and its gradient. A row of `gate_and_up` holds the gate's channels, then as many for `up`."""

import torch
import triton
import triton.language as tl

from cite_megatron.model.fp8 import Cast, Operand
from cite_megatron.model.tuned.cast import emit, load, produce, tile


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
