"""Writes the report: the paper's two tables with error bars, as Markdown, CSV, LaTeX and one HTML page."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cite_megatron.evaluate.config import PAPER_TASKS, PLANTED_INFERRED, TEXT_LOSS
from cite_megatron.evaluate.scores import MEAN, sizes_of
from cite_megatron.evaluate.statistics import LEVEL, Estimate
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.results import read_manifest, staged, write_manifest
from cite_megatron.progress import counted
from cite_megatron.report import plots
from cite_megatron.report.caveats import (
    Manifests,
    Training,
    exposure_blocks,
    setup_blocks,
    training_of,
    warnings_about,
)
from cite_megatron.report.comparison import (
    MEANS,
    OTHER_TEXT,
    Comparison,
    Contrast,
    Entry,
    MeasureSet,
    compare,
    has_benchmarks,
)
from cite_megatron.report.document import (
    Block,
    Figure,
    Text,
    TextTable,
    figure_files,
    to_csv,
    to_html,
    to_latex,
    to_markdown,
)
from cite_megatron.report.wording import (
    PAPER,
    PUBLISHED,
    PUBLISHED_ARMS,
    TF_IDF,
    Label,
    contrast_name,
    label_of,
    p_value,
    published_for,
)
from cite_megatron.run.record import BLEND_LOSS, Run

# The first of these that a set has is the one that its findings speak of.
_HEADLINES = (MEAN, *PAPER_TASKS, PLANTED_INFERRED, "link_auc_matched", "heldout_pairs", "two_hop", "medhop")
_ROWS_IN_VIEW = 12


def write_report(
    entries: Sequence[Entry],
    output: str | Path,
    *,
    datasets: Sequence[str | Path] = (),
    missing: Sequence[str] = (),
) -> str:
    """Compares the entries' arms, and returns the Markdown.

    They were trained on `datasets`. `missing` names the models that an unfinished study has yet to score.
    """
    groups = compare(entries)
    manifests = {Path(dataset): read_manifest(Path(dataset), "dataset") for dataset in datasets}
    blocks = list(_blocks(groups, manifests, missing))
    files = {
        "report.md": to_markdown(blocks),
        "report.tex": to_latex(blocks),
        "report.html": to_html(blocks),
        "scores.csv": _scores_csv(groups),
        "differences.csv": _differences_csv(groups),
        **{name: figure.svg for name, figure in figure_files(blocks).items()},
    }
    with staged(Path(output).expanduser(), "report") as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode(errors="replace"))  # a name in argv may be any bytes
        scores = [scores.fingerprint for group in groups for _, scores in group.members]
        write_manifest(folder, "report", {"scores": scores, "fingerprint": fingerprint(files)})
    return files["report.md"]


def summary_of(report: Path) -> str:
    """What the terminal gets of the report in this folder."""
    return f"{(report / 'report.md').read_text(encoding='utf-8')}\nThe page is {report / 'report.html'}"


def _blocks(groups: list[Comparison], datasets: Manifests, missing: Sequence[str]) -> Iterator[Block]:
    yield Text("title", "Citation-aware training: results")
    if missing:
        left = f"{counted(len(missing), 'model')} still to score: {', '.join(missing)}"
        yield Text("warning", f"The study is unfinished, with {left}.")
    for group in groups:
        title = group.model or "Models"
        yield Text("heading", f"{title}, then fine-tuned" if group.finetuned else title)
        training = training_of(group, datasets)
        yield from warnings_about(group, training)
        yield from exposure_blocks(group)
        for measures in group.sets:
            yield from _measure_blocks(group, measures)
        yield from _blends(training)
        yield from setup_blocks(group, training)
        yield from _curves(group)
    for path, manifest in datasets.items():
        if manifest.get("similarity"):
            yield from _similarity(path, manifest["similarity"], named=len(datasets) > 1)
    if has_benchmarks(groups):
        yield from _published()


def _blends(training: Training) -> Iterator[Block]:
    rows = []
    for arm, seeds in training.items():
        for facts in seeds:
            for name, found in (facts.get("heldout") or {}).items():
                if name.startswith(BLEND_LOSS) and None not in (ends := (found["start"], found["end"])):
                    label, size = label_of(TEXT_LOSS), f"{found['size']:,}" if found["size"] else "unknown"
                    figures = *map(label.figure, ends), label.figure(ends[1] - ends[0], signed=True)
                    rows.append([arm, name.removeprefix(BLEND_LOSS), str(facts["seed"]), size, *figures])
    if rows:
        yield Text("subheading", "Loss on blended text")
        yield Text("note", "In nats a token, on the part of each source that training held out.")
        yield TextTable(
            ["Arm", "Source", "Seed", "Tokens", "Before", "After", "Change"], rows, name_columns=2
        )


def _curves(group: Comparison) -> Iterator[Block]:
    runs: dict[str, list[plots.Metrics]] = {}
    for entry, _ in group.members:
        if entry.run is not None:
            runs.setdefault(entry.arm, []).append(Run.open(Path(entry.run)).metrics())
    if svg := plots.curves(runs):
        caption = "Each seed has a line."
        if not group.finetuned:
            caption += " Each arm's loss is on its own kind of sample, so compare slopes, not heights."
        yield Figure("training", svg, caption, heading="Training")


def _similarity(dataset: Path, summary: Mapping[str, Any], named: bool) -> Iterator[Block]:
    yield Text("heading", f"Similarity of pairs in {dataset.name}" if named else "Similarity of pairs")
    yield Text("note", f"Measured by {summary['measure']}. At an AUC of 0.5, topic tells nothing of a link.")
    rows = []
    for kind, found in summary["kinds"].items():
        auc = f"{summary['auc'][kind]:.3f}" if kind in summary["auc"] else ""
        rows.append([kind, f"{found['pairs']:,}", f"{found['mean']:.3f}", f"{found['median']:.3f}", auc])
    yield TextTable(["Pairs", "Count", "Mean", "Median", "AUC of linked against these"], rows)
    yield Figure("similarity", plots.similarity(summary), "How similar the two papers of a pair are.")


def _published() -> Iterator[Block]:
    yield Text("heading", "Published figures")
    yield Text("note", f"Published, not measured here: the mean accuracy on the nine tasks in {PAPER}.")
    arms = PUBLISHED_ARMS
    rows = [
        [f"{model}, then fine-tuned" if finetuned else model, *(str(means.get(arm, "")) for arm in arms)]
        for (model, finetuned), means in PUBLISHED.items()
    ]
    yield TextTable(["Model (published)", *arms], rows)


def _measure_blocks(group: Comparison, measures: MeasureSet) -> Iterator[Block]:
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
    if measures.title == OTHER_TEXT:
        sentences = [f"Losses are in {scores.settings['dtype']}, with their 95% intervals. Lower is better."]
        for name in measures.questions:
            unit, size = next(iter(sizes_of(scores.outcomes[name]).items()))
            sentences.append(f"{label_of(name).title} is a mean over {size:,} {unit}.")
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
    header = [
        "Measure",
        "Texts" if measures.title == OTHER_TEXT else "Questions",
        *arms,
        *([TF_IDF] if measures.tf_idf else []),
    ]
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


def _scores_csv(groups: list[Comparison]) -> str:
    rows: list[list[Any]] = []
    for group in groups:
        for measures in group.sets:
            sources = [("measured", arm, estimates) for arm, estimates in measures.estimates.items()]
            for source, arm, estimates in [*sources, ("baseline", TF_IDF, measures.tf_idf)]:
                for name, found in estimates.items():
                    spread = statistics.stdev(found.seeds) if len(found.seeds) > 1 else math.nan
                    counts = measures.questions[name], len(found.seeds)
                    figures = _figures(found.value, found.low, found.high, spread)
                    rows.append([source, group.model, group.finetuned, arm, name, *counts, *figures])
    for (model, finetuned), means in PUBLISHED.items() if has_benchmarks(groups) else ():
        for arm, mean in means.items():
            figures = _figures(mean / 100, math.nan, math.nan, math.nan)
            rows.append(["published", model, finetuned, arm, MEAN, None, None, *figures])
    names = ["source", "model", "finetuned", "arm", "measure"]
    return to_csv([*names, "questions", "seeds", "value", "low", "high", "seed_sd"], rows)


def _differences_csv(groups: list[Comparison]) -> str:
    rows: list[list[Any]] = []
    for group in groups:
        for contrast in (contrast for measures in group.sets for contrast in measures.contrasts):
            for name, found in contrast.differences.items():
                tests = found.p, contrast.corrected[name], found.detectable
                figures = _figures(found.value, found.low, found.high, *tests)
                rows.append([group.model, group.finetuned, contrast.first, contrast.second, name, *figures])
    names = ["model", "finetuned", "arm", "minus_arm", "measure"]
    return to_csv([*names, "difference", "low", "high", "p", "p_corrected", "detectable"], rows)


def _figures(*values: float) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]
