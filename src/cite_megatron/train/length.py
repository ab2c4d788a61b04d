"""How many rows a step takes, and how many steps a run has. It imports no torch."""

import bisect
import math
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar

from cite_megatron.train.config import TrainSettings

if TYPE_CHECKING:
    from cite_megatron.dataset.store.reader import Dataset

Training = TypeVar("Training", bound=TrainSettings)

# With fewer updates, Adam's moments and the warm-up are most of a run.
_STEPS_IN_AN_EPOCH = 100


def default_batch_rows(rows: int, full: int = TrainSettings.FULL_BATCH_ROWS) -> int:
    """The full batch, halved until an epoch of so many rows has enough steps."""
    batch_rows = full
    while batch_rows > 1 and rows < batch_rows * _STEPS_IN_AN_EPOCH:
        batch_rows //= 2
    return batch_rows


def resolved(settings: Training, dataset: "Dataset") -> Training:
    """With `batch_rows` and `lr` filled in. The smallest arm decides, so that all arms get the same."""
    rows = min(arm["rows"] for arm in dataset.manifest["arms"].values())
    batch_rows = settings.batch_rows or default_batch_rows(rows, settings.FULL_BATCH_ROWS)
    return replace(settings, batch_rows=batch_rows, lr=settings.peak_lr)


def run_rows(settings: TrainSettings, arm_rows: int) -> int:
    """All that a run trains on, blended rows included."""
    if settings.steps is not None:
        return settings.steps * settings.step_rows
    shares, wanted = blend_shares(settings), max(1, round(settings.epochs * arm_rows))
    places = range(math.ceil(wanted / math.prod(1 - share for share in shares)) + 1)
    return bisect.bisect_left(places, wanted, key=lambda place: rows_left(shares, place))


def run_steps(settings: TrainSettings, arm_rows: int) -> int:
    return math.ceil(run_rows(settings, arm_rows) / settings.step_rows)


def blend_shares(settings: TrainSettings) -> list[Fraction]:
    """Each source takes its share of the places that those before it have left."""
    shares, left = [], Fraction(1)
    for source in settings.blend:
        weight = Fraction(str(source.weight))
        shares.append(weight / left)
        left -= weight
    return shares


def rows_left(shares: list[Fraction], places: int) -> int:
    """How many of the first `places` are not taken by sources with these shares."""
    for share in shares:
        places -= math.floor(places * share)
    return places
