"""What makes a comparison fair: arms that train equally long, and controls with the same settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cite_megatron.dataset.arms import AWARE, UNAWARE
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.run.config import TrainSettings, default_batch_rows
from cite_megatron.study.config import PAPER_DATASET, StudyArm


@dataclass(frozen=True)
class Yardstick:
    """The size of the aware arm, whose epoch is every arm's. So adding an arm changes no other's length."""

    build: BuildConfig
    rows: float
    pairs: float
    tokens: float

    @classmethod
    def of(cls, build: BuildConfig, manifest: Mapping[str, Any], scale: float = 1) -> "Yardstick":
        """`manifest` is that of the study's dataset, or of a pilot that is `scale` times smaller."""
        aware = manifest["arms"][AWARE.name]
        return cls(build, *(scale * aware[count] for count in ("rows", "samples", "tokens")))

    def fitted(self, settings: TrainSettings, build: BuildConfig, arm_rows: int) -> TrainSettings:
        """With the study's batch, and as many epochs of an arm of `arm_rows` as give the study's length."""
        batch_rows = settings.batch_rows or default_batch_rows(round(self.rows))
        settings, rows = replace(settings, batch_rows=batch_rows, lr=settings.peak_lr), self._rows_of(build)
        if settings.steps is not None or rows == arm_rows:
            return settings
        return replace(settings, epochs=max(1, round(settings.epochs * rows)) / arm_rows)

    def _rows_of(self, build: BuildConfig) -> float:
        """An arm that asks for more pairs, or for shorter rows, asks for a longer epoch."""
        rows = self.rows * self.build.row_tokens / build.row_tokens
        if (build.pairs, build.tokens) == (self.build.pairs, self.build.tokens):
            return rows
        return rows * (int(build.pairs) / self.pairs if build.pairs else int(build.tokens or 0) / self.tokens)


def comparisons(arms: Sequence[StudyArm]) -> dict[str, tuple[str, ...]]:
    """For each arm, the trained arms that the report subtracts from it."""
    pairs = set()
    for arm in arms:
        # An arm with no peer of its own shows the effect of its changes, against the built-in arm.
        if arm.name != AWARE.name:
            pairs.add((peer(AWARE.name, arm, arms) or AWARE.name, arm.name))
        pairs.add(
            (arm.name, UNAWARE.name if arm.kind == UNAWARE.name else peer(UNAWARE.name, arm, arms) or "")
        )
    names = [arm.name for arm in arms]
    return {one: tuple(two for two in names if one != two and (one, two) in pairs) for one in names}


def peer(kind: str, arm: StudyArm, arms: Sequence[StudyArm]) -> str | None:
    """The other arm of this kind that trains as `arm` does: on the same pairs, or else on the study's own."""
    alike = [
        each for each in arms if each.kind == kind and each.name != arm.name and _trains_alike(each, arm)
    ]
    same_pairs = [each for each in alike if _pairs_of(each) == _pairs_of(arm)]
    studys_own = [each for each in alike if each.dataset == PAPER_DATASET]
    return next((each.name for each in same_pairs + studys_own), None)


def _trains_alike(one: StudyArm, other: StudyArm) -> bool:
    return replace(one.train, lr=one.train.peak_lr) == replace(other.train, lr=other.train.peak_lr)


def _pairs_of(arm: StudyArm) -> object:
    return replace(arm.build, arms=(AWARE.name,)), arm.planted
