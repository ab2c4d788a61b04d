"""Writes the report, verdict first, as Markdown, LaTeX, CSV, one HTML page and a summary for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cite_megatron.evaluate.config import TEXT_LOSS
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.results import read_manifest, staged, write_manifest
from cite_megatron.progress import counted, printable
from cite_megatron.report import plots
from cite_megatron.report.caveats import (
    Manifests,
    Training,
    exposure_blocks,
    setup_blocks,
    training_of,
    warnings_about,
)
from cite_megatron.report.comparison import Comparison, Entry, compare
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
from cite_megatron.report.sections import measure_blocks, published_blocks
from cite_megatron.report.spreadsheets import csv_files
from cite_megatron.report.verdict import Verdict
from cite_megatron.report.wording import label_of
from cite_megatron.run.record import BLEND_LOSS, Run

_PAGE, _SUMMARY = "report.html", "summary.txt"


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
    trained = [(group, training_of(group, manifests)) for group in groups]
    body = list(_body(trained, manifests))
    verdict = Verdict(*max(trained, key=lambda each: len(each[0].arms) > 1))
    warnings = sum(isinstance(block, Text) and block.role == "warning" for block in body)
    sentences = verdict.sentences(alone=len(groups) == 1, missing=missing, warnings=warnings)
    table = verdict.table()
    blocks: list[Block] = [Text("title", "Citation-aware training: results")]
    blocks += [*(Text("verdict", sentence) for sentence in sentences), table]
    if missing:
        left = f"{counted(len(missing), 'model')} still to score: {', '.join(missing)}"
        blocks.append(Text("warning", f"The study is unfinished, with {left}."))
    blocks += body
    files = {
        "report.md": to_markdown(blocks),
        "report.tex": to_latex(blocks),
        _PAGE: to_html(blocks),
        _SUMMARY: "\n".join([*map(printable, sentences), "", to_markdown([table])]),
        **csv_files(groups),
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
    """For the terminal: the verdict and the table of the report in this folder, and the path of its page."""
    report = report.expanduser()
    return f"{(report / _SUMMARY).read_text(encoding='utf-8')}\nThe page is {printable(str(report / _PAGE))}"


def _body(trained: Sequence[tuple[Comparison, Training]], datasets: Manifests) -> Iterator[Block]:
    published = published_blocks()  # used up beside the first scores of the paper's tasks
    for group, training in trained:
        title = group.model or "Models"
        yield Text("heading", f"{title}, then fine-tuned" if group.finetuned else title)
        yield from warnings_about(group, training)
        yield from exposure_blocks(group)
        for measures in group.sets:
            yield from measure_blocks(group, measures, training)
            if measures.has_papers_tasks:
                yield from published
        yield from _blends(training)
        yield from setup_blocks(group, training)
        yield from _training_plots(group)
    for path, manifest in datasets.items():
        if manifest.get("similarity"):
            yield from _similarity(path, manifest["similarity"], named=len(datasets) > 1)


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


def _training_plots(group: Comparison) -> Iterator[Block]:
    runs: dict[str, list[plots.Metrics]] = {}
    for entry, _ in group.members:
        if entry.run is not None:
            runs.setdefault(entry.arm, []).append(Run.open(Path(entry.run)).metrics())
    if svg := plots.training(runs):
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
