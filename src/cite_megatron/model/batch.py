"""Packs rows into the tensors of one micro-batch.

The rows are joined into a single sequence, and the samples' bounds keep them apart. All that depends on
lengths is worked out here on the host, so that the device is never asked for a size.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.network import Network

NO_TARGET = -1


@dataclass(frozen=True)
class Row:
    """Samples laid end to end. A sample's targets are its tokens from `loss_starts` on, by default from 1.

    A sample that borrows goes on from the first `borrowed` tokens of its lead, the last sample before it that
    borrows none. All its own tokens are targets, and the borrowed ones count for the lead alone.
    """

    tokens: np.ndarray
    lengths: np.ndarray
    loss_starts: np.ndarray | None = None
    weights: np.ndarray | None = None  # for each token, what predicting it counts for; by default 1
    borrowed: np.ndarray | None = None

    @classmethod
    def of(cls, samples: Sequence[Sequence[int]], loss_starts: Sequence[int] | None = None) -> "Row":
        starts = None if loss_starts is None else np.asarray(loss_starts)
        return cls(np.concatenate(samples), np.array([len(sample) for sample in samples]), starts)

    @property
    def whole_lengths(self) -> np.ndarray:
        return self.lengths if self.borrowed is None else self.lengths + self.borrowed

    @property
    def first_targets(self) -> np.ndarray:
        """Among each sample's own tokens."""
        starts = 1 if self.loss_starts is None else self.loss_starts
        return np.where(self.whole_lengths > self.lengths, 0, np.clip(starts, 1, self.lengths))

    @property
    def targets(self) -> int:
        return int((self.lengths - self.first_targets).sum())

    @property
    def positions(self) -> np.ndarray:
        """Of each token in its whole sample."""
        return _counting(self.lengths) + (self.whole_lengths - self.lengths).repeat(self.lengths)

    @property
    def whole_places(self) -> np.ndarray:
        """Where in the row the tokens of each whole sample are, one sample after another."""
        whole, starts = self.whole_lengths, self.lengths.cumsum(dtype=np.int64) - self.lengths
        borrowed, positions = whole - self.lengths, _counting(whole)
        leads = np.maximum.accumulate(np.where(borrowed == 0, starts, 0))
        is_borrowed = positions < borrowed.repeat(whole)
        return positions + np.where(is_borrowed, leads.repeat(whole), (starts - borrowed).repeat(whole))

    @property
    def is_target(self) -> np.ndarray:
        return _counting(self.lengths) >= self.first_targets.repeat(self.lengths)

    @property
    def target_weights(self) -> np.ndarray:
        return np.ones(self.targets, np.float32) if self.weights is None else self.weights[self.is_target]

    def separated(self, row_tokens: int) -> list["Row"]:
        """The same samples and targets with nothing borrowed, in order, in as many rows as that takes."""
        whole, places = self.whole_lengths, self.whole_places
        bounds, loss_starts = np.cumsum([0, *whole]), self.first_targets + whole - self.lengths
        rows, first = [], 0
        while first < len(whole):
            end = max(first + 1, int(np.searchsorted(bounds, bounds[first] + row_tokens, "right")) - 1)
            part = places[bounds[first] : bounds[end]]
            weights = None if self.weights is None else self.weights[part]
            rows.append(Row(self.tokens[part], whole[first:end], loss_starts[first:end], weights))
            first = end
        return rows


def _counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2 ... within each of these runs."""
    ends = lengths.cumsum(dtype=np.int64)
    return np.arange(lengths.sum()) - (ends - lengths).repeat(lengths)


@dataclass(frozen=True)
class MicroBatch:
    tokens: torch.Tensor
    positions: torch.Tensor  # in its whole sample, of each token
    sample_lengths: torch.Tensor  # of its whole sample, for each token
    bounds: torch.Tensor  # int32; sample i is tokens[bounds[i]:bounds[i + 1]], and padding is the last one
    lengths: list[int]  # of the same samples, on the host
    predictors: torch.Tensor  # the tokens that are followed by a target
    targets: torch.Tensor  # those targets; NO_TARGET where `predictors` is padded
    weights: torch.Tensor  # of those targets in the loss; 0 where `predictors` is padded
    # Where samples borrow: the `whole_places` of the keys that each attends to, and their bounds and lengths.
    key_places: torch.Tensor | None = None
    key_bounds: torch.Tensor | None = None
    key_lengths: list[int] | None = None
    block: torch.Tensor | None = None  # once pinned, the bytes of all the others

    def pinned(self) -> "MicroBatch":
        """In one block of page-locked memory, which a single copy takes to the GPU."""
        tensors = self._tensors()
        size = sum(_aligned(tensor.nbytes) for tensor in tensors.values())
        pinned = self._in_block(torch.empty(size, dtype=torch.uint8, pin_memory=True))
        for name, tensor in tensors.items():
            getattr(pinned, name).copy_(tensor)
        return pinned

    def to(self, device: torch.device) -> "MicroBatch":
        if self.block is not None:
            return self._in_block(self.block.to(device, non_blocking=True))
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def _in_block(self, block: torch.Tensor) -> "MicroBatch":
        views: dict[str, Any] = {"block": block}
        start = 0
        for name, tensor in self._tensors().items():
            views[name] = block[start : start + tensor.nbytes].view(tensor.dtype)
            start += _aligned(tensor.nbytes)
        return replace(self, **views)

    def _tensors(self) -> dict[str, torch.Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "block"}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def _aligned(size: int) -> int:
    """Triton compiles a kernel anew for a tensor that does not start at a multiple of 16 bytes."""
    return size + -size % 16


def pack(rows: Sequence[Row], padded_tokens: int = 1, target_multiple: int = 1) -> MicroBatch:
    """Pads to at least `padded_tokens`. With no rows all is padding, and the loss is zero."""
    padding = padded_tokens - sum(len(row.tokens) for row in rows)
    if padding > 0:
        rows = [*rows, Row(np.zeros(padding, np.int64), np.array([padding]), np.array([padding]))]
    tokens = np.concatenate([row.tokens for row in rows], dtype=np.int64)
    lengths = np.concatenate([row.lengths for row in rows], dtype=np.int64)
    whole = np.concatenate([row.whole_lengths for row in rows], dtype=np.int64)
    joined = Row(tokens, lengths, borrowed=whole - lengths)
    places = joined.whole_places
    keys: dict[str, Any] = {}
    if len(places) > len(tokens):
        keys = {
            "key_places": torch.from_numpy(places),
            "key_bounds": _bounds(whole),
            "key_lengths": whole.tolist(),
        }

    targets_at = np.flatnonzero(np.concatenate([row.is_target for row in rows]))
    # What predicts a token is the one before it in its whole sample.
    predictors = places[targets_at + (whole - lengths).cumsum().repeat(lengths)[targets_at] - 1]
    weights = np.concatenate([row.target_weights for row in rows], dtype=np.float32)
    spare = -len(targets_at) % target_multiple
    return MicroBatch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(joined.positions),
        sample_lengths=torch.from_numpy(whole.repeat(lengths)),
        bounds=_bounds(lengths),
        lengths=lengths.tolist(),
        predictors=torch.from_numpy(np.pad(predictors, (0, spare))),
        targets=torch.from_numpy(np.pad(tokens[targets_at], (0, spare), constant_values=NO_TARGET)),
        weights=torch.from_numpy(np.pad(weights, (0, spare))),
        **keys,
    )


def _bounds(lengths: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([[0], lengths.cumsum()]).astype(np.int32))


def count_work(
    architecture: Architecture | Network, rows: Sequence[Row], frozen: bool = False
) -> tuple[int, float]:
    """Real tokens, and the FLOPs of their forward and backward passes: no padding, and no recomputation.

    A `frozen` matrix needs no gradient of its own, and the adapters beside it count for nothing.
    """
    lengths = np.concatenate([[0], *(row.lengths for row in rows)]).astype(np.int64)
    whole = np.concatenate([[0], *(row.whole_lengths for row in rows)]).astype(np.int64)
    windows: list[int | None] = [None] * architecture.layers
    if isinstance(architecture, Network):  # as if every layer attended to the whole sample
        width, matrices = architecture.hidden_size, sum(map(math.prod, architecture.used_matrices))
    else:
        windows = [kind.window_tokens for kind in architecture.layer_kinds]
        width = architecture.heads * architecture.head_size
        matrices = architecture.layers * architecture.layer_matrix_parameters
    attended_pairs, tokens = 0, int(lengths.sum())
    for window, count in Counter(windows).items():
        attended_pairs += count * (_attended(whole, window) - _attended(whole - lengths, window))
    matrices += architecture.vocabulary * architecture.hidden_size
    return tokens, (4.0 if frozen else 6.0) * matrices * tokens + 12.0 * width * attended_pairs


def _attended(lengths: np.ndarray, window: int | None) -> int:
    """Pairs of a query and a key that it sees, in samples of these lengths."""
    seen = np.minimum(lengths, window or lengths)
    return int((seen * (seen + 1) // 2 + (lengths - seen) * seen).sum())
