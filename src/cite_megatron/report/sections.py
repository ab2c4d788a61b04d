"""The report's section on one set of measures: its findings, tables and plots."""

import math
import statistics
from collections.abc import Iterator

from cite_megatron.evaluate.config import PAIR_PROBES, PLANTED_INFERRED, RANKING
from cite_megatron.evaluate.scores import sizes_of
from cite_megatron.evaluate.statistics import Estimate
from cite_megatron.report import plots
from cite_megatron.report.caveats import Training
from cite_megatron.report.comparison import BASE, Comparison
from cite_megatron.report.document import Block, Figure, Text, TextTable
from cite_megatron.report.measures import MEANS, OTHER_TEXT, POPULARITY, TF_IDF, Contrast, MeasureSet
from cite_megatron.report.verdict import BETTER, WORSE, Standing
from cite_megatron.report.wording import (
    PAPER,
    PUBLISHED,
    PUBLISHED_ARMS,
    Label,
    contrast_name,
    label_of,
    p_value,
    published_for,
)

_ROWS_IN_VIEW = 12


def measure_blocks(group: Comparison, measures: MeasureSet, training: Training) -> Iterator[Block]:
    yield Text("subheading", measures.title)
    for contrast in measures.contrasts:
        # How the other arms compare with the base model is left to the plot and the table.
        if contrast.second != BASE or contrast.first == measures.contrasts[0].first or not group.controls:
            yield _finding(contrast, measures.headline, group, training)
    yield Text("note", _scores_note(group, measures))
    yield _scores_table(group, measures)
    if measures.contrasts or measures.over_baselines:
        caption = f"{label_of(measures.headline).title}, with 95% intervals."
        caption += " A small mark is one seed." if group.has_seeds else ""
        yield Figure("scores", plots.scores(measures), caption)
    if measures.curve:
        caption = "Each measure against the tokens trained on, with 95% intervals."
        caption += " The base model stands at 0." if BASE in group.arms else ""
        caption += " Each point is the mean of an arm's seeds." if group.has_seeds else ""
        caption += " Arms whose bands overlap may still differ, as the paired differences show more sharply."
        yield Figure("curve", plots.curve(measures), caption)
    if measures.contrasts:
        caption = "Paired differences with 95% intervals. A filled mark has a corrected p-value below 0.05."
        yield Figure("differences", plots.forest(measures), caption)
    if measures.over_baselines:
        yield _baselines_table(measures)
    if measures.contrasts or measures.over_baselines:
        yield Text(
            "note",
            "The differences' intervals are not corrected. The corrected p-values are Holm's, across the "
            "measures of a comparison and, for all but the first, also across the comparisons. A true "
            "difference of the detectable size is found four times in five, before correction.",
        )
        yield _differences_table(measures)


def published_blocks() -> Iterator[Block]:
    yield Text("note", f"Published, not measured here: the mean accuracy on the nine tasks in {PAPER}.")
    arms = PUBLISHED_ARMS
    rows = [
        [f"{model}, then fine-tuned" if finetuned else model, *(str(means.get(arm, "")) for arm in arms)]
        for (model, finetuned), means in PUBLISHED.items()
    ]
    yield TextTable(["Model (published)", *arms], rows)


def _finding(contrast: Contrast, headline: str, group: Comparison, training: Training) -> Text:
    label, found, p = label_of(headline), contrast.differences[headline], contrast.corrected[headline]
    standings = {name: Standing.of(contrast, name, group, training) for name in contrast.differences}
    standing = standings.pop(headline)
    relation = "< 0.001" if p < 0.001 else f"= {p_value(p)}"
    sentences = [
        f"{label.figure(found.value, signed=True)} {label.unit}",
        f"(95% interval {label.interval(found.low, found.high, signed=True)};",
        f"{'p' if p == found.p else 'corrected p'} {relation}).",
        f"Here {contrast.first} {standing.relation} {contrast.second}{standing.reason}.",
    ]
    told = standing.relation in (BETTER, WORSE)
    if (
        not told and 0 < found.detectable < math.inf
    ):  # it is 0 where no question differs, which shows no power
        size = f"{label.figure(found.detectable)} {label.unit}"
        sentences.append(f"A true difference of {size} would be detected four times in five.")
    for start, wanted in (("Among the other measures, it is better on", BETTER), ("It is worse on", WORSE)):
        others = [
            f"{label_of(name).title} ({label_of(name).figure(contrast.differences[name].value, signed=True)})"
            for name, each in standings.items()
            if each.relation == wanted and name not in MEANS
        ]
        sentences += [f"{start} {'; '.join(others)}."] if others else []
    lead = f"{label.title}, {contrast_name(contrast)}: "
    return Text("finding" if told else "noise", " ".join(sentences), lead)


def _scores_note(group: Comparison, measures: MeasureSet) -> str:
    scores = group.members[0][1]
    shots = f" {scores.settings['fewshot']}-shot," if measures.benchmarks else ""
    sentences = [f"The scores are{shots} in {scores.settings['dtype']}, with their 95% intervals."]
    if any(label_of(name).factor == 100 for name in measures.questions):
        sentences.append("Accuracy is in percent.")
    if measures.title == OTHER_TEXT:
        sentences.append("Lower is better.")
        for name in measures.questions:
            unit, size = next(iter(sizes_of(scores.outcomes[name]).items()))
            sentences.append(f"{label_of(name).title} is a mean over {size:,} {unit}.")
    if RANKING in measures.questions:
        row = scores.outcomes[RANKING][0]
        sentences.append(
            f"MAP is the mean average precision in ranking a paper's {sum(row['cited'])} cited ones among "
            f"{len(row['cited'])} candidates; {POPULARITY} ranks them by their citations alone."
        )
    if measures.baselines:
        sentences.append(f"{TF_IDF} is what word overlap alone scores on the same texts.")
        if PAIR_PROBES in scores.outcomes:
            sentences.append("Loss is in nats a token: a lower loss is better, and so is more loss saved.")
    if PLANTED_INFERRED in measures.questions:
        sentences.append("These facts are of a generated world.")
    if measures.chance:
        labelled = ((label_of(name), level) for name, level in measures.chance.items())
        levels = (f"{label.score(level)} on {label.title}" for label, level in labelled)
        sentences.append(f"Chance is {'; '.join(levels)}.")
    if group.has_seeds:
        sentences.append("± is the standard deviation between seeds, which the intervals include.")
        if any(len(members) == 2 for members in group.arms.values()):
            sentences.append("Two seeds show that spread poorly; three or more make the intervals safer.")
    else:
        sentences.append(
            "With one seed, the intervals cover the choice of questions and not that of the seed."
        )
    return " ".join(sentences)


def _scores_table(group: Comparison, measures: MeasureSet) -> TextTable:
    def cell(label: Label, found: Estimate | None) -> str:
        if found is None:
            return ""
        spread = f" ±{label.figure(statistics.stdev(found.seeds))}" if len(found.seeds) > 1 else ""
        return f"{label.figure(found.value)}{spread} ({label.interval(found.low, found.high)})"

    arms, headline = measures.estimates, measures.headline
    columns = [*arms.values(), *measures.baselines.values()]
    header = ["Measure", "Texts" if measures.title == OTHER_TEXT else "Questions", *arms, *measures.baselines]
    rows = [
        [label_of(name).title, f"{count:,}", *(cell(label_of(name), found.get(name)) for found in columns)]
        for name, count in measures.questions.items()
    ]
    if group.has_seeds:
        seeds = (", ".join(map(label_of(headline).figure, found[headline].seeds)) for found in arms.values())
        rows.append([f"{label_of(headline).title}, each seed", "", *seeds])
    if measures.has_papers_tasks and (published := published_for(group)):
        rows.append(["Published mean of nine tasks", "", *(str(published.get(arm, "")) for arm in arms)])
    stressed = frozenset(row for row, name in enumerate(measures.questions) if name in MEANS)
    return TextTable(header, [row + [""] * (len(header) - len(row)) for row in rows], stressed=stressed)


def _baselines_table(measures: MeasureSet) -> TextTable:
    rows: dict[tuple[str, str], list[str]] = {}
    for contrast in measures.over_baselines:
        for name, found in contrast.differences.items():
            row = rows.setdefault((contrast.second, name), [label_of(name).title, contrast.second])
            row.append(label_of(name).cell(found, signed=True))
    return TextTable(["Measure", "Each arm minus", *measures.estimates], list(rows.values()), name_columns=2)


def _differences_table(measures: MeasureSet) -> TextTable:
    rows: list[list[str]] = []
    stressed = set()
    for contrast in measures.contrasts + measures.over_baselines:
        for name, found in contrast.differences.items():
            label = label_of(name)
            if name in MEANS:
                stressed.add(len(rows))
            figures = (
                label.figure(found.value, signed=True),
                label.interval(found.low, found.high, signed=True),
            )
            tests = p_value(found.p), p_value(contrast.corrected[name]), label.figure(found.detectable)
            rows.append([contrast_name(contrast), label.title, *figures, *tests])
    header = ["Comparison", "Measure", "Difference", "95% interval", "p", "Corrected p", "Detectable"]
    folded = f"All {len(rows)} differences" if len(rows) > _ROWS_IN_VIEW else ""
    return TextTable(header, rows, name_columns=2, stressed=frozenset(stressed), folded=folded)
