"""The report's figures as CSV files, for programs."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from cite_megatron.evaluate.scores import MEAN
from cite_megatron.evaluate.statistics import Estimate
from cite_megatron.report.comparison import Comparison
from cite_megatron.report.document import to_csv
from cite_megatron.report.measures import MeasureSet
from cite_megatron.report.wording import PUBLISHED

_Rows = Iterator[list[Any]]
_Sets = Sequence[tuple[str, bool, MeasureSet]]  # each with its model, and whether that is fine-tuned

_ARM = ("model", "finetuned", "arm")
_SCORE = ("measure", "questions", "seeds", "value", "low", "high", "seed_sd")
_DIFFERENCE = ("minus_arm", "measure", "difference", "low", "high", "p", "p_corrected", "detectable")


def csv_files(groups: Sequence[Comparison]) -> dict[str, str]:
    sets = [(group.model, group.finetuned, measures) for group in groups for measures in group.sets]
    files = {
        "scores.csv": to_csv(["source", *_ARM, *_SCORE], _scores(sets)),
        "differences.csv": to_csv([*_ARM, *_DIFFERENCE], _differences(sets)),
    }
    if points := list(_curve(sets)):
        files["curve.csv"] = to_csv([*_ARM, "share", "tokens", *_SCORE], points)
    return files


def _scores(sets: _Sets) -> _Rows:
    for model, finetuned, measures in sets:
        for source, arms in (("measured", measures.estimates), ("baseline", measures.baselines)):
            for arm, estimates in arms.items():
                yield from ([source, model, finetuned, arm, *row] for row in _estimates(measures, estimates))
    if any(measures.has_papers_tasks for _, _, measures in sets):
        for (model, finetuned), means in PUBLISHED.items():
            for arm, mean in means.items():
                figures = _figures(mean / 100, math.nan, math.nan, math.nan)
                yield ["published", model, finetuned, arm, MEAN, None, None, *figures]


def _differences(sets: _Sets) -> _Rows:
    for model, finetuned, measures in sets:
        for contrast in measures.contrasts + measures.over_baselines:
            for name, found in contrast.differences.items():
                tests = found.p, contrast.corrected[name], found.detectable
                figures = _figures(found.value, found.low, found.high, *tests)
                yield [model, finetuned, contrast.first, contrast.second, name, *figures]


def _curve(sets: _Sets) -> _Rows:
    for model, finetuned, measures in sets:
        for arm, points in measures.curve.items():
            for point in points:
                start = model, finetuned, arm, point.share, point.tokens
                yield from ([*start, *row] for row in _estimates(measures, point.estimates))


def _estimates(measures: MeasureSet, estimates: dict[str, Estimate]) -> _Rows:
    for name, found in estimates.items():
        spread = statistics.stdev(found.seeds) if len(found.seeds) > 1 else math.nan
        figures = _figures(found.value, found.low, found.high, spread)
        yield [name, measures.questions[name], len(found.seeds), *figures]


def _figures(*values: float) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]
