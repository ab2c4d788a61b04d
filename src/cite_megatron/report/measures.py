"""Works out every figure that a report shows: scores, paired differences, baselines and curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cite_megatron.evaluate.config import LOSSES, PAIR_PROBES, PAPER_TASKS, PLANTED_INFERRED, RANKING, TASKS
from cite_megatron.evaluate.scores import (
    MEAN,
    MEAN_OVER_QUESTIONS,
    RESERVED_NAMES,
    Measure,
    Outcomes,
    Scores,
    chance_precision,
    link_aucs,
    measures_of,
    ranking_maps,
)
from cite_megatron.evaluate.statistics import LEVEL, Difference, Estimate, difference, estimate, holm

MEANS = (MEAN, MEAN_OVER_QUESTIONS)
TF_IDF, POPULARITY = "TF-IDF", "popularity"
_TITLES = ("Benchmarks", "Across documents", "Other tasks", "Loss on other text")
BENCHMARKS, _ACROSS_DOCUMENTS, _OTHER_TASKS, OTHER_TEXT = _TITLES
# The first of these that a set has is the one that it is judged by. No result has a say in that.
_HEADLINES = (
    *(MEAN, *PAPER_TASKS, PLANTED_INFERRED, RANKING),
    *("link_auc_matched", "heldout_pairs", "two_hop", "medhop"),
)

_Values = dict[str, np.ndarray]  # by measure, seeds by questions


@dataclass(frozen=True)
class Contrast:
    """An arm minus another arm or a baseline, on each measure of a set that both have."""

    first: str
    second: str
    differences: dict[str, Difference]
    corrected: dict[str, float]  # the p-values

    def told(self, measure: str) -> bool:
        """Whether the difference can be told from noise."""
        found = self.differences[measure]
        return self.corrected[measure] < 1 - LEVEL and not found.low <= 0 <= found.high

    def seen_from(self, arm: str) -> "Contrast":
        if arm == self.first:
            return self
        turned = {
            name: replace(found, value=-found.value, low=-found.high, high=-found.low)
            for name, found in self.differences.items()
        }
        return Contrast(self.second, self.first, turned, self.corrected)


@dataclass(frozen=True)
class Stage:
    """The seeds of one arm, after a share of their training."""

    share: float
    tokens: int
    seeds: Sequence[Scores]


@dataclass(frozen=True)
class Point:
    share: float
    tokens: int
    estimates: dict[str, Estimate]  # by measure


@dataclass(frozen=True)
class MeasureSet:
    """Measures whose p-values are corrected together."""

    title: str
    headline: str
    questions: dict[str, int]  # by measure
    estimates: dict[str, dict[str, Estimate]]  # by arm, then measure
    contrasts: list[Contrast]  # between arms; the first is the main one
    baselines: dict[str, dict[str, Estimate]]  # what is scored with no model, on the measures that allow it
    over_baselines: list[Contrast]
    chance: dict[str, float]
    curve: dict[str, list[Point]]  # by arm

    @property
    def benchmarks(self) -> bool:
        return self.title == BENCHMARKS

    @property
    def has_papers_tasks(self) -> bool:
        """All nine, since the paper's figures are means of those."""
        return self.questions.keys() >= set(PAPER_TASKS)

    def contrasts_of(self, arm: str, measure: str) -> list[Contrast]:
        """This arm minus all that it was compared with."""
        between = [each.seen_from(arm) for each in self.contrasts if arm in (each.first, each.second)]
        over = [each for each in self.over_baselines if each.first == arm and measure in each.differences]
        return between + over


def measure_sets(
    arms: Mapping[str, Sequence[Scores]],
    pairs: Sequence[tuple[str, str]],
    stages: Mapping[str, Sequence[Stage]],
) -> list[MeasureSet]:
    """`arms` holds each arm's seeds, and the first of `pairs` is the main comparison."""
    first, *others = (scores for seeds in arms.values() for scores in seeds)
    others += [scores for each in stages.values() for stage in each for scores in stage.seeds]
    for other in others:
        first.require_like(other)
    layout, baselines = measures_of(first.outcomes), _baselines(first.outcomes)
    values = {arm: _values(seeds) for arm, seeds in arms.items()}
    on_the_way = {arm: [(stage, _values(stage.seeds)) for stage in each] for arm, each in stages.items()}

    def measure_set(title: str, names: list[str]) -> MeasureSet:
        def estimates(found: _Values) -> dict[str, Estimate]:
            shared = (name for name in names if name in found)
            return {name: estimate(found[name], layout[name].design, layout[name].scale) for name in shared}

        def differences(one: _Values, two: _Values) -> dict[str, Difference]:
            shared = ((name, layout[name]) for name in names if name in two)
            return {name: difference(one[name], two[name], each.design, each.scale) for name, each in shared}

        levels = {baseline: found for baseline, found in baselines.items() if found.keys() & names}
        found = [(one, two, differences(values[one], values[two])) for one, two in pairs]
        found += [(arm, name, differences(values[arm], levels[name])) for name in levels for arm in arms]
        corrected = _corrected([each for _, _, each in found])
        contrasts = [Contrast(*each, p_values) for each, p_values in zip(found, corrected, strict=True)]
        chance = {name: _chance(name, first.outcomes) for name in names if title == _ACROSS_DOCUMENTS}
        return MeasureSet(
            title=title,
            headline=_headline(names),
            questions={name: len(layout[name].values) for name in names},
            estimates={arm: estimates(values[arm]) for arm in arms},
            contrasts=contrasts[: len(pairs)],
            baselines={name: estimates(each) for name, each in levels.items()},
            over_baselines=contrasts[len(pairs) :],
            chance={name: level for name, level in chance.items() if level},
            curve={
                arm: [Point(stage.share, stage.tokens, estimates(each)) for stage, each in points]
                for arm, points in on_the_way.items()
            },
        )

    sets = []
    for title in _TITLES:
        if names := [name for name in layout if _title(name) == title]:
            if title != BENCHMARKS:  # whose means stand below their tasks
                names = list(dict.fromkeys([_headline(names), *names]))
            sets.append(measure_set(title, names))
    return sets


def _title(measure: str) -> str:
    if measure in (*PAPER_TASKS, *MEANS):
        return BENCHMARKS
    if measure.startswith(LOSSES):
        return OTHER_TEXT
    return _ACROSS_DOCUMENTS if measure in (*TASKS, *RESERVED_NAMES) else _OTHER_TASKS


def _headline(names: Sequence[str]) -> str:
    return next(name for name in (*_HEADLINES, *names) if name in names)


def _values(seeds: Sequence[Scores]) -> _Values:
    each = [measures_of(scores.outcomes) for scores in seeds]
    return {name: np.stack([seed[name].values for seed in each]) for name in each[0]}


def _baselines(outcomes: Mapping[str, Outcomes]) -> dict[str, _Values]:
    """Each stands as an arm of one seed."""
    found: dict[str, dict[str, Measure]] = {TF_IDF: {}, POPULARITY: {}}
    if PAIR_PROBES in outcomes:
        found[TF_IDF] |= link_aucs(outcomes[PAIR_PROBES], "similarity")
    if RANKING in outcomes:
        found[TF_IDF][RANKING] = ranking_maps(outcomes[RANKING], "similarity")
        found[POPULARITY][RANKING] = ranking_maps(outcomes[RANKING], "popularity")
    return {key: {name: each.values[None] for name, each in own.items()} for key, own in found.items()}


def _chance(measure: str, outcomes: Mapping[str, Outcomes]) -> float | None:
    """What guessing scores on average."""
    if measure == RANKING:
        return chance_precision(outcomes[RANKING])
    if measure.startswith("link_auc"):
        return 0.5
    choices = [len(row["loglikelihoods"]) for row in outcomes.get(measure, ()) if "loglikelihoods" in row]
    return float(np.mean(1 / np.array(choices))) if choices else None


def _corrected(comparisons: Sequence[Mapping[str, Difference]]) -> list[dict[str, float]]:
    """Holm's p-values across the measures of a comparison, among which a mean is no further test.

    The main comparison was chosen beforehand. The others are as many chances of a false finding, so each of
    them takes Holm's p-value across them on its measure, if that is larger.
    """
    corrected = []
    for differences in comparisons:
        p_values = {name: found.p for name, found in differences.items()}
        tasks = [name for name in differences if name not in MEANS]
        corrected.append(p_values | dict(zip(tasks, holm([p_values[name] for name in tasks]), strict=True)))
    for name in {name for differences in comparisons for name in differences}:
        others = [at for at in range(1, len(comparisons)) if name in comparisons[at]]
        for at, p in zip(others, holm([comparisons[at][name].p for at in others]), strict=True):
            corrected[at][name] = max(corrected[at][name], p)
    return corrected
