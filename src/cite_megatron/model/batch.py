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
    """Samples laid end to end. A sample's targets are its tokens from `loss_starts` on, by default from 1."""

    tokens: np.ndarray
    lengths: np.ndarray
    loss_starts: np.ndarray | None = None
    weights: np.ndarray | None = None  # for each token, what predicting it counts for; by default 1

    @classmethod
    def of(cls, samples: Sequence[Sequence[int]], loss_starts: Sequence[int] | None = None) -> "Row":
        starts = None if loss_starts is None else np.asarray(loss_starts)
        return cls(np.concatenate(samples), np.array([len(sample) for sample in samples]), starts)

    @property
    def first_targets(self) -> np.ndarray:
        starts = 1 if self.loss_starts is None else self.loss_starts
        return np.clip(starts, 1, self.lengths)

    @property
    def targets(self) -> int:
        return int((self.lengths - self.first_targets).sum())

    @property
    def positions(self) -> np.ndarray:
        """Of each token in its own sample."""
        lengths = self.lengths.astype(np.int64)
        return np.arange(len(self.tokens)) - (lengths.cumsum() - lengths).repeat(lengths)

    @property
    def is_target(self) -> np.ndarray:
        return self.positions >= self.first_targets.repeat(self.lengths)

    @property
    def target_weights(self) -> np.ndarray:
        return np.ones(self.targets, np.float32) if self.weights is None else self.weights[self.is_target]


@dataclass(frozen=True)
class MicroBatch:
    tokens: torch.Tensor
    positions: torch.Tensor  # in its own sample, of each token
    sample_lengths: torch.Tensor  # of its own sample, for each token
    bounds: torch.Tensor  # int32; sample i is tokens[bounds[i]:bounds[i + 1]], and padding is the last one
    lengths: list[int]  # of the same samples, on the host
    predictors: torch.Tensor  # the tokens that are followed by a target
    targets: torch.Tensor  # those targets; NO_TARGET where `predictors` is padded
    weights: torch.Tensor  # of those targets in the loss; 0 where `predictors` is padded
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
    bounds = np.concatenate([[0], lengths.cumsum()])
    positions = np.concatenate([row.positions for row in rows])

    targets_at = np.flatnonzero(np.concatenate([row.is_target for row in rows]))
    weights = np.concatenate([row.target_weights for row in rows], dtype=np.float32)
    spare = -len(targets_at) % target_multiple
    return MicroBatch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(positions),
        sample_lengths=torch.from_numpy(lengths.repeat(lengths)),
        bounds=torch.from_numpy(bounds.astype(np.int32)),
        lengths=lengths.tolist(),
        predictors=torch.from_numpy(np.pad(targets_at - 1, (0, spare))),
        targets=torch.from_numpy(np.pad(tokens[targets_at], (0, spare), constant_values=NO_TARGET)),
        weights=torch.from_numpy(np.pad(weights, (0, spare))),
    )


def count_work(
    architecture: Architecture | Network, rows: Sequence[Row], frozen: bool = False
) -> tuple[int, float]:
    """Real tokens, and the FLOPs of their forward and backward passes: no padding, and no recomputation.

    A `frozen` matrix needs no gradient of its own, and the adapters beside it count for nothing.
    """
    lengths = np.concatenate([[0], *(row.lengths for row in rows)]).astype(np.int64)
    windows: list[int | None] = [None] * architecture.layers
    if isinstance(architecture, Network):  # as if every layer attended to the whole sample
        width, matrices = architecture.hidden_size, sum(map(math.prod, architecture.used_matrices))
    else:
        windows = [kind.window_tokens for kind in architecture.layer_kinds]
        width = architecture.heads * architecture.head_size
        matrices = architecture.layers * architecture.layer_matrix_parameters
    attended_pairs, tokens = 0, int(lengths.sum())
    for window, count in Counter(windows).items():
        seen = np.minimum(lengths, window or lengths)
        attended_pairs += count * int((seen * (seen + 1) // 2 + (lengths - seen) * seen).sum())
    matrices += architecture.vocabulary * architecture.hidden_size
    return tokens, (4.0 if frozen else 6.0) * matrices * tokens + 12.0 * width * attended_pairs
