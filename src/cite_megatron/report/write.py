"""Writes the report: the paper's two tables with error bars, as Markdown, CSV, LaTeX and one HTML page."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.results import read_manifest, staged, write_manifest
from cite_megatron.progress import counted
from cite_megatron.report import plots
from cite_megatron.report.caveats import warnings_about
from cite_megatron.report.comparison import Comparison, compare, has_benchmarks
from cite_megatron.report.document import (
    Block,
    Figure,
    Text,
    TextTable,
    figure_files,
    to_html,
    to_latex,
    to_markdown,
)
from cite_megatron.report.entries import Entry
from cite_megatron.report.exposure import exposure_blocks
from cite_megatron.report.sections import measure_blocks
from cite_megatron.report.setup import Manifests, setup_blocks, training_of
from cite_megatron.report.spreadsheets import differences_csv, scores_csv
from cite_megatron.report.wording import PAPER, PUBLISHED, PUBLISHED_ARMS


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
        "scores.csv": scores_csv(groups),
        "differences.csv": differences_csv(groups),
        **{name: figure.svg for name, figure in figure_files(blocks).items()},
    }
    with staged(Path(output).expanduser(), "report") as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode(errors="replace"))  # a name in argv may be any bytes
        scores = [scores.fingerprint for group in groups for _, scores in group.members]
        write_manifest(folder, "report", {"scores": scores, "fingerprint": fingerprint(files)})
    return files["report.md"]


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
            yield from measure_blocks(group, measures)
        yield from setup_blocks(group, training)
        yield from _curves(group)
    for path, manifest in datasets.items():
        if manifest.get("similarity"):
            yield from _similarity(path, manifest["similarity"], named=len(datasets) > 1)
    if has_benchmarks(groups):
        yield from _published()


def _curves(group: Comparison) -> Iterator[Block]:
    runs: dict[str, list[plots.Metrics]] = {}
    for entry, _ in group.members:
        if entry.run is not None:
            from cite_megatron.run.record import Run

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
