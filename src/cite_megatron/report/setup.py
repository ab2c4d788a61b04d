"""Says how each arm was trained and scored."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cite_megatron.evaluate.origin import training_facts
from cite_megatron.evaluate.scores import Scores
from cite_megatron.report.comparison import Comparison
from cite_megatron.report.document import Block, Text, TextTable
from cite_megatron.report.entries import Entry

Manifests = Mapping[Path, Mapping[str, Any]]
Training = dict[str, list[dict[str, Any]]]  # for each trained arm, the facts of each seed

_COLUMNS = {
    "pairs": "Pairs",
    "tokens": "Tokens",
    "steps": "Steps",
    "batch_rows": "Rows a step",
    "lr": "Learning rate",
    "epochs": "Epochs",
}


def training_of(group: Comparison, datasets: Manifests) -> Training:
    arms = {
        arm: [facts for entry, scores in members if (facts := _facts(entry, scores, datasets))]
        for arm, members in group.arms.items()
    }
    return {arm: seeds for arm, seeds in arms.items() if seeds}


def setup_blocks(group: Comparison, training: Training) -> Iterator[Block]:
    yield Text("subheading", "Set-up")
    if training:
        known = [
            key for key in _COLUMNS if any(facts.get(key) for each in training.values() for facts in each)
        ]
        rows = [
            [arm, str(len(seeds)), *(spread(facts.get(key) for facts in seeds) for key in known)]
            for arm, seeds in training.items()
        ]
        yield TextTable(["Arm", "Seeds", *(_COLUMNS[key] for key in known)], rows)
    sentences = []
    if trained := _versions(facts["versions"] for seeds in training.values() for facts in seeds):
        sentences.append(f"Trained with {trained}.")
    every = [scores for _, scores in group.members]
    scored = _versions({**(scores.versions or {}), "lm-eval": scores.settings["lm_eval"]} for scores in every)
    templated = every[0].settings.get("chat_template")
    chat = (
        "The chat template was used, but not for the probes." if templated else "No chat template was used."
    )
    yield Text("note", " ".join([*sentences, f"Scored with {scored}.", chat]))


def spread(values: Iterable[float | None]) -> str:
    """One figure, or the least and the most."""
    known = sorted({value for value in values if value is not None})
    shown = [f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in known[:1] + known[1:][-1:]]
    return " to ".join(shown)


def _facts(entry: Entry, scores: Scores, datasets: Manifests) -> dict[str, Any] | None:
    """Release 0.1 kept these in the run and the dataset alone."""
    if entry.run is None:
        facts = scores.model.get("training")
        return facts and {**facts, "seed": entry.seed}
    from cite_megatron.run.record import Run

    run = Run.open(entry.run)
    settings = run.start["settings"]
    facts = training_facts({**run.start, **(run.manifest or {})})
    for manifest in datasets.values():
        if manifest["fingerprint"] == run.start["inputs"]["dataset"]:
            own_rows = run.start["rows"] * (1 - sum(source["weight"] for source in settings["blend"]))
            facts["epochs"] = round(own_rows / manifest["arms"][settings["arm"]]["rows"], 2)
            facts["pairs"] = manifest.get("training", {}).get("pairs")
    return {**facts, "seed": entry.seed, "loss_change": run.loss_change()}


def _versions(records: Iterable[Mapping[str, Any] | None]) -> str:
    """Of the libraries. A stage's own number means nothing to a reader."""
    found = {
        (name, each) for record in records for name, each in (record or {}).items() if isinstance(each, str)
    }
    return ", ".join(f"{name} {version}" for name, version in sorted(found))
