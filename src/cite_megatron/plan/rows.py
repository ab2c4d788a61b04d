"""Which rows each step trains on.

The rows are a function of the seed and the step alone, so a resumed run needs no saved position.
"""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import InputError
from cite_megatron.model.batch import Row
from cite_megatron.run.blend import within_vocabulary
from cite_megatron.run.config import TrainSettings, blend_shares, rows_left, run_rows, run_steps


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Row: ...


class PackedRows:
    """An arm of a dataset, in which each Megatron document is a row."""

    def __init__(
        self, dataset: Dataset, arm: str, heldout: bool, vocabulary: int, label_weight: float = 1
    ) -> None:
        self._prefix, self._vocabulary = dataset.prefix(arm, heldout), vocabulary
        self._label_weight = label_weight
        self._label_spans = None if label_weight == 1 else dataset.label_spans(arm, heldout)
        self._loss_starts = dataset.loss_starts(arm, heldout)
        self._borrowed = dataset.borrowed(arm, heldout)
        if self._label_spans is not None and self._borrowed is not None:
            self._label_spans = self._label_spans - self._borrowed[:, None, None]
        self._bounds: Sequence[int] = [0]
        if self._prefix:
            self._file = IndexedDataset(str(self._prefix))
            self._bounds = self._file.document_indices

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> Row:
        samples = slice(self._bounds[number], self._bounds[number + 1])
        lengths = np.array(self._file.sequence_lengths[samples])
        tokens = self._file.get(int(samples.start), length=int(lengths.sum()))
        loss_starts = None if self._loss_starts is None else self._loss_starts[samples]
        tokens = _checked(tokens, self._vocabulary, self._prefix)
        borrowed = None if self._borrowed is None else self._borrowed[samples]
        return Row(tokens, lengths, loss_starts, self._weights(samples, lengths), borrowed)

    def _weights(self, samples: slice, lengths: np.ndarray) -> np.ndarray | None:
        if self._label_spans is None:
            return None
        weights, starts = np.ones(lengths.sum(), np.float32), lengths.cumsum() - lengths
        for start, stop in (self._label_spans[samples] + starts[:, None, None]).reshape(-1, 2):
            weights[start:stop] = self._label_weight
        return weights


class _UncheckedDataset(IndexedDataset):
    def __del__(self) -> None:
        """megatron's prints a traceback after a failed open. The readers close themselves without it."""


class GeneralRows:
    """Any Megatron dataset, cut into full rows. Its sequences still see only themselves."""

    def __init__(self, prefix: str, row_tokens: int, vocabulary: int) -> None:
        self._prefix = prefix
        self._row_tokens, self._vocabulary = row_tokens, vocabulary
        index, data = Path(f"{self._prefix}.idx"), Path(f"{self._prefix}.bin")
        try:
            np.memmap(data, mode="r")  # where this fails, megatron's reader would print a traceback too
            self._file = _UncheckedDataset(self._prefix)
            lengths, width = self._file.sequence_lengths, np.dtype(self._file.index.dtype).itemsize
            self._starts = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
            whole = (
                np.issubdtype(self._file.index.dtype, np.integer)
                and lengths.min() >= 0
                and np.array_equal(self._file.index.sequence_pointers, width * self._starts[:-1])
                and data.stat().st_size == width * self._starts[-1]
            )
        # megatron's reader asserts, and unpacks whatever it finds.
        except (AssertionError, struct.error, ValueError, IndexError, OverflowError, OSError):
            whole = False
        if not whole:
            raise InputError(
                f"blend: {data} and {index} are missing, damaged or not a pair; "
                "give the prefix of a Megatron dataset"
            )
        self.dtype = np.dtype(self._file.index.dtype)

    def __len__(self) -> int:
        return math.ceil(self._starts[-1] / self._row_tokens)

    def __getitem__(self, number: int) -> Row:
        start = number * self._row_tokens
        end = min(start + self._row_tokens, int(self._starts[-1]))
        first, last = np.searchsorted(self._starts, [start, end - 1], side="right")
        tokens = self._file.get(
            int(first) - 1, offset=start - int(self._starts[first - 1]), length=end - start
        )
        lengths = np.diff([start, *self._starts[first:last], end])
        return Row(_checked(tokens, self._vocabulary, self._prefix), lengths[lengths > 0])


class RowStream:
    """The arm's rows, shuffled anew for each epoch, with general text spread evenly among them."""

    def __init__(self, arm: Rows, general: Sequence[Rows], settings: TrainSettings) -> None:
        self._sources, self._batch_rows = [*general, arm], settings.step_rows
        self._shares = blend_shares(settings)
        self._order = functools.lru_cache(2 * len(self._sources))(functools.partial(_shuffled, settings.seed))
        self.rows, self.steps = run_rows(settings, len(arm)), run_steps(settings, len(arm))
        self.epochs = rows_left(self._shares, self.rows) / len(arm)

    def batch(self, step: int) -> list[Row]:
        """Steps count from 1. The last batch of a run that is given in epochs may be short."""
        places = range((step - 1) * self._batch_rows, min(step * self._batch_rows, self.rows))
        return [self._row(place) for place in places]

    def unreached(self, source: int) -> np.ndarray:
        """The numbers of the rows of a general source that the run ends before, those furthest off first."""
        taken = math.floor(rows_left(self._shares[:source], self.rows) * self._shares[source])
        return self._order(len(self._shares) - source, 0, len(self._sources[source]))[taken:][::-1]

    def _row(self, place: int) -> Row:
        source = len(self._shares)
        for number, share in enumerate(self._shares):
            taken = math.floor(place * share)
            if math.floor((place + 1) * share) > taken:
                source, place = number, taken
                break
            place -= taken
        rows = self._sources[source]
        epoch, number = divmod(place, len(rows))
        return rows[int(self._order(len(self._shares) - source, epoch, len(rows))[number])]


def _shuffled(seed: int, source: int, epoch: int, count: int) -> np.ndarray:
    # numpy promises that RandomState's numbers never change between releases, which Generator's may.
    return np.random.RandomState([*divmod(seed, 2**32), source, epoch]).permutation(count)


def _checked(tokens: np.ndarray, vocabulary: int, prefix: object) -> np.ndarray:
    # megatron's reader unmaps the file when it is collected, even while a view of it is alive.
    return within_vocabulary(tokens.copy(), vocabulary, prefix)
