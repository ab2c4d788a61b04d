"""A report's verdict: three sentences that claim no more than the intervals show, and one table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cite_megatron.evaluate.config import PLANTED_TASKS
from cite_megatron.evaluate.scores import MEAN_OVER_QUESTIONS
from cite_megatron.evaluate.statistics import LEVEL, holm
from cite_megatron.progress import counted
from cite_megatron.report.caveats import Training, why_void
from cite_megatron.report.comparison import BASE, Comparison
from cite_megatron.report.document import TextTable
from cite_megatron.report.measures import TF_IDF, Contrast
from cite_megatron.report.wording import label_of, listed

BETTER, WORSE = "is better than", "is worse than"
UNTOLD, VOID = "cannot be told from", "cannot be judged against"


@dataclass(frozen=True)
class Standing:
    """Of a contrast's first arm against its second, on one measure."""

    relation: str
    reason: str = ""  # where the interval alone would suggest another relation

    @classmethod
    def of(cls, contrast: Contrast, measure: str, group: Comparison, training: Training) -> "Standing":
        found = contrast.differences[measure]
        if reason := why_void(group, training, (contrast.first, contrast.second), measure):
            return cls(VOID, f", since {reason}")
        if contrast.told(measure):
            return cls(BETTER if (found.value < 0) == label_of(measure).lower_is_better else WORSE)
        if math.isinf(found.detectable):
            return cls(UNTOLD, ", with so few independent questions or seeds")
        if not found.low <= 0 <= found.high:
            return cls(UNTOLD, ", once the number of comparisons is allowed for")
        return cls(UNTOLD)


@dataclass(frozen=True)
class Verdict:
    """On the main comparison of one group, by the headline of its first set of measures."""

    group: Comparison
    training: Training

    def sentences(self, *, alone: bool, missing: Sequence[str], warnings: int) -> list[str]:
        """`alone` says that the report has no other group, and `missing` what is yet to be scored."""
        limits = list(self._limits())
        if not alone:
            tuned = "after" if self.group.finetuned else "before"
            limits.append(f"it is only of {self.group.model or 'the models'}, {tuned} fine-tuning")
        if missing:
            limits.append("the study is unfinished")
        if warnings:
            limits.append(f"the report has {counted(warnings, 'warning')}")
        return [self._result(), self._the_rest(), f"{'; '.join(limits)}."]

    def table(self) -> TextTable:
        measures, name = self.group.sets[0], self._measure
        label = label_of(name)
        yardsticks = [self._main.second] if self._main else []
        yardsticks += [TF_IDF] if name in measures.baselines.get(TF_IDF, ()) else []
        rows = []
        for arm, estimates in measures.estimates.items():
            minus = {each.second: each.differences[name] for each in measures.contrasts_of(arm, name)}
            cells = (label.cell(minus[other], signed=True) if other in minus else "" for other in yardsticks)
            rows.append([arm, label.cell(estimates[name]), *cells])
        levels = {
            each: label.cell(found[name]) for each, found in measures.baselines.items() if name in found
        }
        if name in measures.chance:
            levels["chance"] = label.figure(measures.chance[name])
        rows += [[level, cell, *[""] * len(yardsticks)] for level, cell in levels.items()]
        title = f"{label.title}{', %' if label.factor == 100 else ''} (95% interval)"
        header = ["Arm", title, *(f"Minus {other}" for other in yardsticks)]
        return TextTable(header, rows, stressed=frozenset({list(measures.estimates).index(self._arm)}))

    @property
    def _measure(self) -> str:
        return self.group.sets[0].headline

    @property
    def _main(self) -> Contrast | None:
        return next(iter(self.group.sets[0].contrasts), None)

    @property
    def _arm(self) -> str:
        return self._main.first if self._main else next(iter(self.group.arms))

    def _standing(self, contrast: Contrast, measure: str) -> Standing:
        return Standing.of(contrast, measure, self.group, self.training)

    def _result(self) -> str:
        name, main = self._measure, self._main
        label, scores = (
            label_of(name),
            {arm: each[name] for arm, each in self.group.sets[0].estimates.items()},
        )
        start = (
            f"On {label.phrase or label.title}{', where lower is better' if label.lower_is_better else ''}"
        )
        own = scores[self._arm]
        if main is None:
            interval = label.interval(own.low, own.high)
            return f"{start}, {self._arm} scores {label.score(own.value)} (95% interval {interval})."
        standing, found = self._standing(main, name), main.differences[name]
        other = f"its control, {main.second}" if self._controlled else main.second
        return (
            f"{start}, {main.first} {standing.relation} {other}{standing.reason}: "
            f"{label.score(own.value)} against {label.score(scores[main.second].value)}, a difference of "
            f"{label.figure(found.value, signed=True)}{' points' if label.factor == 100 else ''} "
            f"(95% interval {label.interval(found.low, found.high, signed=True)})."
        )

    def _the_rest(self) -> str:
        others: dict[str, list[str]] = {BETTER: [], WORSE: [], UNTOLD: [], VOID: []}
        for contrast in self.group.sets[0].contrasts_of(self._arm, self._measure)[bool(self._main) :]:
            others[self._standing(contrast, self._measure).relation].append(contrast.second)
        relations = [f"{relation} {listed(names)}" for relation, names in others.items() if names]
        if len(relations) > 1:
            relations[-1] = f"and {relations[-1]}"
        clauses = [f"on that measure, {self._arm} {', '.join(relations)}"] if relations else []
        clauses += self._other_measures()
        sentence = "; ".join(clauses) or "nothing else was compared"
        return f"{sentence[0].upper()}{sentence[1:]}."

    def _other_measures(self) -> Iterator[str]:
        """So that a gain on the headline hides no loss elsewhere. They are corrected as one group here."""
        found = [
            (contrast, name)
            for measures in self.group.sets
            for contrast in measures.contrasts[:1]
            for name in contrast.differences
            if name not in (self._measure, MEAN_OVER_QUESTIONS)
        ]
        if not found:
            return
        corrected = holm([contrast.differences[name].p for contrast, name in found])
        told = [
            self._standing(*each).relation for each, p in zip(found, corrected, strict=True) if p < 1 - LEVEL
        ]
        main, name = found[0]
        if len(found) == 1:
            label, relation = label_of(name), self._standing(main, name).relation
            yield f"on {label.phrase or label.title}, {main.first} {relation} {main.second}"
            return
        better, worse = told.count(BETTER), told.count(WORSE)
        start = f"of the {len(found)} other measures,"
        if better or worse:
            counts = f"on {better or 'none'} and clearly worse on {worse or 'none'}"
            yield f"{start} {main.first} is clearly better than {main.second} {counts}"
        else:
            yield f"{start} none shows {main.first} clearly better or worse than {main.second}"

    @property
    def _controlled(self) -> bool:
        return self._main is not None and self.group.is_controlled(self._main.first, self._main.second)

    def _limits(self) -> Iterator[str]:
        arms = (self._main.first, self._main.second) if self._main else (self._arm,)
        seeds = min((len(self.group.arms[arm]) for arm in arms if arm != BASE), default=1)
        if seeds == 1:
            yield "This rests on one seed, so training again may give another result"
        elif seeds == 2:
            yield "This rests on two seeds, which show their spread poorly"
        else:
            yield f"This allows for the choice of questions and for the spread of {seeds} seeds"
        if self._main and not self._controlled:
            yield "it sets no arm against an unaware control, so it does not show that citations matter"
        if self._measure in PLANTED_TASKS:
            yield "the world is generated, so it says nothing of real papers"
