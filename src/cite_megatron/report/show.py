"""Describes a run, an exported model, a set of scores or a study, as text or JSON."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cite_megatron.evaluate.origin import training_facts
from cite_megatron.evaluate.scores import Scores, summarize
from cite_megatron.folders.results import read_manifest
from cite_megatron.progress import counted, printable
from cite_megatron.report.comparison import StudyResults
from cite_megatron.report.document import TextTable, to_markdown
from cite_megatron.report.wording import label_of, results_table
from cite_megatron.run.checkpoints import Checkpoints, KeptModels
from cite_megatron.run.record import Run

_Described = tuple[dict[str, Any], str]  # as JSON, and as text


def show_result(folder: Path, kind: str, as_json: bool = False) -> str:
    facts, text = _KINDS[kind](folder)
    return json.dumps({"kind": kind, **facts}, indent=2) if as_json else text


def _run(folder: Path) -> _Described:
    run = Run.open(folder)
    metrics = run.metrics()
    last = {key: value for line in metrics for key, value in line.items() if value is not None}
    facts = {
        "base_model": run.start["base_model"],
        "finished": run.finished,
        **{key: run.start["settings"][key] for key in ("arm", "seed", "batch_rows", "lr", "precision")},
        "step": last.get("step", 0),
        "steps": -(-run.start["rows"] // run.start["settings"]["batch_rows"]),
        **{
            key: last.get(key)
            for key in ("tokens", "loss", "heldout_loss", "label_accuracy", "tokens_per_second")
        },
        "checkpoints": Checkpoints(folder).steps(),
        "kept_models": KeptModels(folder).steps(),
    }
    return facts, _lines(facts)


def _model(folder: Path) -> _Described:
    manifest = read_manifest(folder, "model")
    facts = {**{key: manifest[key] for key in ("base_model", "arm", "seed")}, **training_facts(manifest)}
    facts["onto"] = manifest.get("onto")
    return facts, _lines(facts | {"heldout": None})


def _scores(folder: Path) -> _Described:
    scores = Scores.open(folder)
    model = {"model": scores.model["name"], **{key: scores.model.get(key) for key in ("arm", "seed")}}
    about, results = (
        {**model, **scores.settings, "limited": list(scores.limited or ())},
        summarize(scores.outcomes),
    )
    return about | results, f"{_lines(about)}\n\n{results_table(results)}"


def _study(folder: Path) -> _Described:
    study = StudyResults.open(folder)
    stored, rows, names = study.stored(folder), [], []
    for entry, result in zip(study.entries, stored["results"], strict=True):
        found = summarize(Scores.open(entry.scores).outcomes)
        values = {name: task["accuracy"] for name, task in found["tasks"].items()}
        values |= {name: each["value"] for name, each in (found["probes"] | found["losses"]).items()}
        result["values"] = values
        names = list(values)
        arm = f"{entry.arm}, fine-tuned" if entry.finetuned else entry.arm
        arm += f", at {entry.share:.0%}" if entry.share < 1 else ""
        seed = "" if entry.seed is None else str(entry.seed)
        rows.append([arm, seed, *(label_of(name).figure(value) for name, value in values.items())])
    table = TextTable(["Arm", "Seed", *(label_of(name).title for name in names)], rows)
    about = {"finished": not study.missing, "scored": counted(len(rows), "model"), "missing": study.missing}
    return {"finished": not study.missing, **stored}, f"{_lines(about)}\n\n{to_markdown([table]).rstrip()}"


def _lines(facts: Mapping[str, Any]) -> str:
    shown = {key: _shown(value) for key, value in facts.items() if value not in (None, [])}
    return "\n".join(f"{key.replace('_', ' '):<19}{printable(text)}" for key, text in shown.items())


def _shown(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        case list():
            return ", ".join(map(str, value))
        case dict():
            return ", ".join(f"{key} {each}" for key, each in value.items())
    return str(value)


_KINDS: dict[str, Callable[[Path], _Described]] = {
    "run": _run,
    "model": _model,
    "scores": _scores,
    "study": _study,
}
