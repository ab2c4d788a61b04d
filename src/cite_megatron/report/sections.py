"""Writes the findings and tables of one model's arms."""

import math
import statistics
from collections.abc import Iterator

from cite_megatron.evaluate.config import PAPER_TASKS, PLANTED_INFERRED
from cite_megatron.evaluate.measures import MEAN
from cite_megatron.evaluate.statistics import LEVEL, Estimate
from cite_megatron.report import plots
from cite_megatron.report.comparison import MEANS, Comparison, Contrast, MeasureSet
from cite_megatron.report.document import Block, Figure, Text, TextTable
from cite_megatron.report.wording import TF_IDF, Label, contrast_name, label_of, p_value, published_for

# The first of these that a set has is the one that its findings speak of.
_HEADLINES = (MEAN, *PAPER_TASKS, PLANTED_INFERRED, "link_auc_matched", "heldout_pairs", "two_hop", "medhop")
_ROWS_IN_VIEW = 12


def measure_blocks(group: Comparison, measures: MeasureSet) -> Iterator[Block]:
    headline = next(name for name in (*_HEADLINES, *measures.questions) if name in measures.questions)
    yield Text("subheading", measures.title)
    for contrast in measures.contrasts:
        yield _finding(contrast, headline)
    yield Text("note", _scores_note(group, measures))
    yield _scores_table(group, measures, headline)
    if measures.contrasts:
        yield Figure(
            "differences",
            plots.forest(measures),
            "Paired differences with 95% intervals. A filled mark has a corrected p-value below 0.05.",
        )
        yield Text(
            "note",
            "The differences' intervals are not corrected. The corrected p-values are Holm's, across the "
            "rows of one comparison other than the means. A true difference of the detectable size is "
            "found four times in five, before correction.",
        )
        yield _differences_table(measures)
        caption = f"{label_of(headline).title}, with 95% intervals. A small mark is one seed."
        yield Figure("scores", plots.scores(measures, headline), caption)


def _finding(contrast: Contrast, headline: str) -> Text:
    label, found, p = label_of(headline), contrast.differences[headline], contrast.corrected[headline]
    relation = "< 0.001" if p < 0.001 else f"= {p_value(p)}"
    told = p < 1 - LEVEL
    sentences = [
        f"{label.figure(found.value, signed=True)} {label.unit}",
        f"(95% interval {label.interval(found.low, found.high, signed=True)};",
        f"{'p' if p == found.p else 'corrected p'} {relation}).",
        "This can be told from noise." if told else "This cannot be told from noise.",
    ]
    if 0 < found.detectable < math.inf:  # it is 0 where no question differs, which shows no power
        size = f"{label.figure(found.detectable)} {label.unit}"
        sentences.append(f"A true difference of {size} would be detected four times in five.")
    else:
        sentences.append(
            "There are too few independent questions or seeds to detect any difference reliably."
        )
    others = [
        f"{label_of(name).title} ({label_of(name).figure(contrast.differences[name].value, signed=True)})"
        for name, corrected in contrast.corrected.items()
        if corrected < 1 - LEVEL and name not in (headline, *MEANS)
    ]
    if others:
        sentences.append(f"Beyond noise after correction: {'; '.join(others)}.")
    lead = f"{label.title}, {contrast_name(contrast)}: "
    return Text("finding" if told else "noise", " ".join(sentences), lead)


def _scores_note(group: Comparison, measures: MeasureSet) -> str:
    scores = group.members[0][1]
    shots = f" {scores.settings['fewshot']}-shot," if measures.benchmarks else ""
    sentences = [f"Accuracy is in percent,{shots} in {scores.settings['dtype']}, with its 95% interval."]
    if measures.tf_idf:
        sentences.append(
            f"Loss is in nats a token. {TF_IDF} is what word overlap alone scores on these pairs."
        )
    if PLANTED_INFERRED in measures.questions:
        chance = 100 / len(scores.outcomes[PLANTED_INFERRED][0]["loglikelihoods"])
        sentences.append(
            f"These facts are of a generated world. Chance on the inferred ones is {chance:.1f}%."
        )
    if "two_hop" in measures.questions:
        sentences.append("Chance on Two-hop is 25%.")
    if any(len(members) > 1 for members in group.arms.values()):
        sentences.append("± is the standard deviation between seeds, which the intervals include.")
        if any(len(members) == 2 for members in group.arms.values()):
            sentences.append("Two seeds show that spread poorly; three or more make the intervals safer.")
    else:
        sentences.append(
            "With one seed, the intervals cover the choice of questions and not that of the seed."
        )
    return " ".join(sentences)


def _scores_table(group: Comparison, measures: MeasureSet, headline: str) -> TextTable:
    def cell(label: Label, found: Estimate) -> str:
        spread = f" ±{label.figure(statistics.stdev(found.seeds))}" if len(found.seeds) > 1 else ""
        return f"{label.figure(found.value)}{spread} ({label.interval(found.low, found.high)})"

    arms = measures.estimates
    rows = [
        [label_of(name).title, f"{count:,}", *(cell(label_of(name), found[name]) for found in arms.values())]
        for name, count in measures.questions.items()
    ]
    if any(len(members) > 1 for members in group.arms.values()):
        seeds = (", ".join(map(label_of(headline).figure, found[headline].seeds)) for found in arms.values())
        rows.append([f"{label_of(headline).title}, each seed", "", *seeds])
    if measures.benchmarks and (published := published_for(group)):
        rows.append(["Published mean of nine tasks", "", *(str(published.get(arm, "")) for arm in arms)])
    stressed = frozenset(row for row, name in enumerate(measures.questions) if name in MEANS)
    if measures.tf_idf:
        for row, name in zip(rows, [*measures.questions, ""], strict=False):
            row.append(cell(label_of(name), measures.tf_idf[name]) if name in measures.tf_idf else "")
    header = ["Measure", "Questions", *arms, *([TF_IDF] if measures.tf_idf else [])]
    return TextTable(header, rows, stressed=stressed)


def _differences_table(measures: MeasureSet) -> TextTable:
    rows: list[list[str]] = []
    stressed = set()
    for contrast in measures.contrasts:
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
