"""Lets an elementwise kernel hand its result to a GEMM in either form: as it is, or in FP8.

An FP8 scale needs the largest magnitude of the whole result. So the kernel runs twice, first for that peak
alone, then to write the FP8 copy and its transpose. The BF16 result never reaches memory.
"""

from collections import defaultdict
from typing import Any

import torch
import triton
import triton.language as tl

from cite_megatron.model import fp8
from cite_megatron.model.fp8 import Cast, Quantized

_TILE_ROWS, _TILE_COLUMNS = tl.constexpr(64), tl.constexpr(128)
_SMALLEST_PEAK = tl.constexpr(fp8.SMALLEST_PEAK)
_LARGEST_E4M3 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_LARGEST_E5M2 = tl.constexpr(torch.finfo(torch.float8_e5m2).max)

_zeroed_peaks: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)


def new_peak(device: torch.device) -> torch.Tensor:
    """A zero for a kernel to raise. One launch zeroes many, each 16 bytes after the last, as Triton likes."""
    if not _zeroed_peaks[device]:
        _zeroed_peaks[device] += torch.zeros((1024, 4), device=device)[:, 0].unbind()
    return _zeroed_peaks[device].pop()


def produce(
    kernel: Any,
    inputs: tuple[torch.Tensor, ...],
    width: int,
    cast: Cast | None,
    peak: torch.Tensor | None = None,
    *,
    parts: int = 1,
    out: torch.Tensor | None = None,
    **constants: int,
) -> Any:
    """Runs a kernel over tiles of `width` columns, for each of which it emits `parts` tiles side by side.

    The result has the rows of the first input. It is a tensor, or with `cast` a `Quantized`.
    """
    like, rows = inputs[0], len(inputs[0])
    launch = kernel[-(-width // _TILE_COLUMNS.value), -(-rows // _TILE_ROWS.value)]
    options = {"WIDTH": width, "num_warps": 8, **constants}
    if cast is None:
        out = like.new_empty((rows, parts * width)) if out is None else out
        launch(*inputs, rows, out, None, None, None, **options)
        return out
    if peak is None:
        peak = new_peak(like.device)
        launch(*inputs, rows, None, None, peak, None, **options)
    plain = like.new_empty((rows, parts * width), dtype=cast.dtype) if cast.plain else None
    transposed = like.new_empty((parts * width, rows), dtype=cast.dtype) if cast.transposed else None
    scale = torch.empty_like(peak)
    launch(*inputs, rows, plain, transposed, peak, scale, **options)
    return Quantized(plain, transposed, scale, peak)


def quantize(matrix: torch.Tensor, cast: Cast, peak: torch.Tensor | None = None) -> Quantized:
    return produce(_copy, (matrix,), matrix.shape[1], cast, peak)


@triton.jit
def tile(rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """This program's rows and columns, and which of them lie in the matrix."""
    row = (tl.program_id(1) * _TILE_ROWS + tl.arange(0, _TILE_ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) * _TILE_COLUMNS + tl.arange(0, _TILE_COLUMNS)).to(tl.int64)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def raise_peak(peak: tl.tensor, magnitudes: tl.tensor) -> None:
    tl.atomic_max(peak, tl.max(magnitudes), sem="relaxed")


@triton.jit
def emit(
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Does with a tile whichever of its three jobs `produce` asks for."""
    if peak is None:
        tl.store(plain + row * WIDTH + column, values, inside)
    elif scale is None:
        raise_peak(peak, tl.where(inside, tl.abs(values), 0.0))
    else:
        if plain is not None:
            _store_fp8(plain, row * WIDTH + column, values, inside, peak, scale)
        if transposed is not None:
            _store_fp8(transposed, column * rows + row, values, inside, peak, scale)


@triton.jit
def _store_fp8(
    matrix: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
) -> None:
    largest: tl.constexpr = _LARGEST_E5M2 if matrix.dtype.element_ty == tl.float8e5 else _LARGEST_E4M3
    unit = tl.maximum(tl.load(peak), _SMALLEST_PEAK) / largest
    tl.store(scale, unit, tl.program_id(0) + tl.program_id(1) == 0)
    # The conversion saturates. A clamp would also turn NaN into a number, and hide a run that has diverged.
    tl.store(matrix + places, (values * (1.0 / unit)).to(matrix.dtype.element_ty), inside)


@triton.jit
def _copy(
    matrix: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH)
    values = load(matrix + row * WIDTH + column, inside)
    emit(values, row, column, inside, rows, plain, transposed, peak, scale, WIDTH)
