"""The two ends of the model: cross-entropy over a rank's range of ids, and the embedding's gradient."""

import torch
import triton
import triton.language as tl

from cite_megatron.model.fp8 import Cast, Operand
from cite_megatron.model.tuned.cast import emit, load, produce, tile

_BLOCK_VALUES = 8192


def score(logits: torch.Tensor, targets: torch.Tensor, first_id: int, real_ids: int) -> torch.Tensor:
    """For each token: the log of the summed exponentials, and the target's logit if this rank has it."""
    rows, width = logits.shape
    scores = logits.new_empty((2, rows), dtype=torch.float32)
    grid, shape = _launch_shape(rows, width)
    _score[grid](logits, targets, scores, rows, FIRST=first_id, REAL=min(real_ids, width), **shape)
    return scores


def differentiate(
    logits: torch.Tensor,
    targets: torch.Tensor,
    first_id: int,
    real_ids: int,
    normalizer: torch.Tensor,
    weights: torch.Tensor,
    cast: Cast | None,
) -> Operand:
    """The gradient of the weighted losses. Unless it is cast, it takes the place of the logits."""
    # A probability, less 1 or not, is at most 1 in size, so the peak needs no pass over the logits.
    peak, width = weights.max() if cast else None, logits.shape[1]
    inputs = logits, targets, normalizer, weights
    return produce(
        _differentiate, inputs, width, cast, peak, out=logits, FIRST=first_id, REAL=min(real_ids, width)
    )


def add_rows(total: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor, first_id: int) -> None:
    """Adds each of `rows` to the row of `total` that its id names, if this rank has that id."""
    grid, shape = _launch_shape(*rows.shape)
    _add_rows[grid](total, rows, ids, len(rows), FIRST=first_id, IDS=len(total), **shape)


def _launch_shape(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    columns = min(_BLOCK_VALUES, 1 << (width - 1).bit_length())
    together = _BLOCK_VALUES // columns
    return (-(-rows // together),), {"WIDTH": width, "ROWS": together, "COLUMNS": columns, "num_warps": 8}


@triton.jit
def _score(
    logits: tl.tensor,
    targets: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    FIRST: tl.constexpr,
    REAL: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    # The start is finite, since a rank may hold nothing but padding.
    largest, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = load(logits + row[:, None] * WIDTH + column, (row[:, None] < rows) & (column < WIDTH))
        values = tl.where(column < REAL, values, -float("inf"))
        raised = tl.maximum(largest, tl.max(values, 1))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised[:, None]), 1)
        largest = raised
    target = tl.load(targets + row, row < rows, other=-1) - FIRST
    chosen = load(logits + row * WIDTH + target, (target >= 0) & (target < REAL))
    tl.store(scores + row, largest + tl.log(total), row < rows)
    tl.store(scores + rows + row, chosen, row < rows)


@triton.jit
def _differentiate(
    logits: tl.tensor,
    targets: tl.tensor,
    normalizer: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    row, column, inside = tile(rows, WIDTH)
    probability = tl.exp(load(logits + row * WIDTH + column, inside) - load(normalizer + row, row < rows))
    is_target = column + FIRST == tl.load(targets + row, row < rows, other=-1)
    values = tl.where(column < REAL, probability - is_target.to(tl.float32), 0.0) * load(
        weights + row, row < rows
    )
    emit(values, row, column, inside, rows, plain, transposed, peak, scale, WIDTH)


@triton.jit
def _add_rows(
    total: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    FIRST: tl.constexpr,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    place = tl.load(ids + row, row < count, other=-1) - FIRST
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (place >= 0) & (place < IDS) & (column < WIDTH)
        values = load(rows + row * WIDTH + column, inside)
        tl.atomic_add(total + place * WIDTH + column, values, inside, sem="relaxed")
