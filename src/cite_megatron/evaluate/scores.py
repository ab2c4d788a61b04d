"""A model's scores: the folder of each question's outcome, and the figures that those outcomes give."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cite_megatron.errors import DamagedError, InputError
from cite_megatron.evaluate.config import HELDOUT_TASKS, LOSSES, PAIR_PROBES, PAPER_TASKS, RANKING, TEXT_LOSS
from cite_megatron.evaluate.statistics import Design, Estimate, Scale, auc_values, estimate
from cite_megatron.folders.files import write_json
from cite_megatron.folders.results import read_sealed, write_sealed

Outcomes = list[dict[str, Any]]  # one for each question


MEAN = "mean"
MEAN_OVER_QUESTIONS = "mean_over_questions"
NEGATIVES = {"uniform": "random", "matched": "matched"}  # the pairs that the link is told from
RANKING_BASELINES = {"word_overlap": "similarity", "popularity": "popularity"}  # and their outcomes' keys
# No task may have the name of one of these measures.
RESERVED_NAMES = (
    *(MEAN, MEAN_OVER_QUESTIONS, "link_auc_uniform", "link_auc_matched"),
    *("loss_after_cited", "loss_after_matched", "loss_after_random", "gain_over_matched", "gain_over_random"),
)

_OUTCOMES = "outcomes"

_NEARLY_ALL = 0.9
_FEWEST_TO_JUDGE = 5


def write_scores(
    folder: Path, about: Mapping[str, Any], outcomes: Mapping[str, Outcomes], results: Mapping[str, Any]
) -> None:
    digests = {}
    for task, rows in outcomes.items():
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        file = folder / _OUTCOMES / f"{task}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        digests[task] = hashlib.sha256(data).hexdigest()
    write_json(folder / "results.json", results)
    write_sealed(folder, "scores", {**about, "outcomes": digests})


@dataclass(frozen=True)
class Scores:
    path: Path
    fingerprint: str
    model: dict[str, Any]  # its name and, for an export, what it was trained on
    settings: dict[str, Any]
    questions: dict[str, str]  # for each task, a digest of its prompts and answers
    outcomes: dict[str, Outcomes]
    # Release 0.1 recorded none of these.
    limited: dict[str, int | None] | None  # for each task that a limit cut, its whole size if that is known
    scoring: dict[str, Any] | None
    versions: dict[str, str] | None
    exposure: dict[str, dict[str, int]] | None  # how many of the tasks' papers were read; not in release 0.2

    @classmethod
    def open(cls, path: Path) -> "Scores":
        manifest = read_sealed(path, "scores", "run eval again")
        outcomes = {}
        for task, digest in manifest["outcomes"].items():
            file = path / _OUTCOMES / f"{task}.jsonl"
            if not file.is_file() or hashlib.sha256(data := file.read_bytes()).hexdigest() != digest:
                raise DamagedError(f"{file}: missing or damaged; run eval again")
            outcomes[task] = [json.loads(line) for line in data.splitlines()]
        described = {key: manifest[key] for key in ("fingerprint", "model", "settings", "questions")}
        later: dict[str, Any] = {
            key: manifest.get(key) for key in ("limited", "scoring", "versions", "exposure")
        }
        return cls(path=path, outcomes=outcomes, **described, **later)

    def require_like(self, other: "Scores") -> None:
        """Scores move with the settings by as much as training moves them."""
        differences = []
        if len({(scores.scoring or {}).get("version", 1) for scores in (self, other)}) > 1:
            differences.append("the release that scored them")
        differences += [
            f"{key} ({self.settings.get(key, 'unset')} and {other.settings.get(key, 'unset')})"
            for key in {**self.settings, **other.settings}
            if self.settings.get(key) != other.settings.get(key)
        ]
        advice = "run eval on both with the same settings"
        for task in {**self.questions, **other.questions}:
            if task not in self.questions or task not in other.questions:
                differences.append(f"their tasks (one lacks {task})")
            elif self.questions[task] != other.questions[task]:
                counts = f"{len(self.outcomes[task])} and {len(other.outcomes[task])} questions"
                if not differences and task in HELDOUT_TASKS and (self._left_out or other._left_out):
                    advice = (
                        "the probes leave out what a model has read, so run eval on both with the same "
                        "--probes and with unread_by=[both models]"
                    )
                what = "tokens" if task.startswith(TEXT_LOSS) else "prompts"
                differences.append(f"the {what} of {task} ({counts})")
        if differences:
            raise InputError(
                f"{self.path} and {other.path} cannot be compared: they differ in {differences[0]}; {advice}"
            )

    def figures(self) -> dict[str, Any]:
        """For a model card: each measure with its sample's size, and how they were scored."""
        results = summarize(self.outcomes)
        return {**results["tasks"], **results["probes"], **results["losses"], "settings": self.settings}

    @property
    def _left_out(self) -> int:
        return (self.exposure or {}).get("probes", {}).get("left_out", 0)


@dataclass(frozen=True)
class Measure:
    values: np.ndarray
    design: Design
    scale: Scale

    def estimate(self) -> Estimate:
        return estimate(self.values[None], self.design, self.scale)


def measures_of(outcomes: Mapping[str, Outcomes]) -> dict[str, Measure]:
    """The paper's tasks, their two means, and then the rest."""
    tasks = {
        name: _loss(rows) if name.startswith(LOSSES) else _accuracy(rows)
        for name, rows in outcomes.items()
        if name not in (PAIR_PROBES, RANKING)
    }
    measures = {name: tasks[name] for name in PAPER_TASKS if name in tasks}
    if len(measures) > 1:
        values = np.concatenate([task.values for task in measures.values()])
        weights = np.concatenate([task.design.weights for task in measures.values()]) / len(measures)
        measures[MEAN] = Measure(values, Design(weights), "share")
        measures[MEAN_OVER_QUESTIONS] = Measure(values, Design.even(len(values)), "share")
    ranking = {RANKING: ranking_maps(outcomes[RANKING], "log_odds")} if RANKING in outcomes else {}
    return measures | tasks | ranking | (_probes(outcomes[PAIR_PROBES]) if PAIR_PROBES in outcomes else {})


def ranking_maps(rows: Outcomes, score: str) -> Measure:
    """Each query's average precision, by the model's `log_odds` or by a baseline's key."""

    def average_precision(scores: np.ndarray, cited: np.ndarray) -> float:
        no_lower = scores >= scores[cited, None]  # so tied candidates all take the last of their places
        return float((no_lower[:, cited].sum(axis=1) / no_lower.sum(axis=1)).mean())

    values = [average_precision(np.array(row[score]), np.array(row["cited"], bool)) for row in rows]
    return Measure(np.array(values), _design(rows), "auc")


def chance_precision(rows: Outcomes) -> float:
    """The mean average precision of a random order. Above place k stand k - 1 random other candidates."""
    cited, places = sum(rows[0]["cited"]), np.arange(1, len(rows[0]["cited"]) + 1)
    return float(((1 + (places - 1) * (cited - 1) / (len(places) - 1)) / places).mean())


def link_aucs(rows: Outcomes, score: Literal["log_odds", "similarity"]) -> dict[str, Measure]:
    """By the model's log-odds, or by the TF-IDF similarity, which is the baseline for them."""
    cited, design = _column(rows, "cited", score), _design(rows)
    return {
        f"link_auc_{name}": Measure(auc_values(cited, _column(rows, context, score)), design, "auc")
        for name, context in NEGATIVES.items()
    }


def favourite_share(rows: Outcomes) -> float:
    """The share of questions that got the model's commonest answer, if that is nearly all of them; else 0."""
    ((favourite, count),) = Counter(row.get("prediction") for row in rows).most_common(1)
    # Some tasks always list the right choice first.
    ever_wrong = any(row.get("answer") not in (favourite, None) for row in rows)
    share = count / len(rows)
    return share if share >= _NEARLY_ALL and len(rows) >= _FEWEST_TO_JUDGE and ever_wrong else 0


def summarize(outcomes: Mapping[str, Outcomes]) -> dict[str, Any]:
    """The contents of results.json."""
    tasks: dict[str, dict[str, Any]] = {}
    probes: dict[str, dict[str, Any]] = {}
    losses: dict[str, dict[str, Any]] = {}
    for name, measure in measures_of(outcomes).items():
        found = measure.estimate()
        interval = [bound if np.isfinite(bound) else None for bound in (found.low, found.high)]
        common = {"count": len(measure.values), "interval": interval}
        if name.startswith(LOSSES):
            losses[name] = {"value": found.value, **common, **sizes_of(outcomes[name])}
            if words := losses[name].get("words"):
                bits = found.value * losses[name]["bytes"] / words
                losses[name]["word_perplexity"] = 2**bits if bits < 1000 else None  # which would overflow
        elif name in outcomes and name != RANKING:
            truncated = sum(row["truncated"] for row in outcomes[name])
            tasks[name] = {"accuracy": float(measure.values.mean()), **common, "truncated": truncated}
        elif measure.scale != "share":
            probes[name] = {"value": found.value, **common}
    if rows := outcomes.get(RANKING):
        for name, key in RANKING_BASELINES.items():
            probes[RANKING][name] = float(ranking_maps(rows, key).values.mean())
        probes[RANKING]["chance"] = chance_precision(rows)
    if PAIR_PROBES in outcomes:
        for name, baseline in link_aucs(outcomes[PAIR_PROBES], "similarity").items():
            probes[name]["word_overlap"] = float(baseline.values.mean())
    averaged = [task for name, task in tasks.items() if name in PAPER_TASKS] or list(tasks.values())
    accuracies, counts = ([task[key] for task in averaged] for key in ("accuracy", "count"))
    return {
        "tasks": tasks,
        MEAN: float(np.mean(accuracies)) if averaged else None,
        MEAN_OVER_QUESTIONS: float(np.average(accuracies, weights=counts)) if averaged else None,
        "probes": probes,
        "losses": losses,
    }


def sizes_of(rows: Outcomes) -> dict[str, int]:
    """Of the texts that a loss was measured on. The first is the unit that it is a mean over."""
    return {unit: sum(row[unit] for row in rows) for unit in ("tokens", "bytes", "words") if unit in rows[0]}


def _design(rows: Outcomes) -> Design:
    return Design.even(len(rows), [row.get("papers", ()) for row in rows])


def _accuracy(rows: Outcomes) -> Measure:
    return Measure(np.array([row["correct"] for row in rows], float), _design(rows), "share")


def _loss(rows: Outcomes) -> Measure:
    """Each text weighs by its length, so the mean is that over all tokens or bytes."""
    unit = next(iter(sizes_of(rows)))
    losses, sizes = np.array([(row["loss"], row[unit]) for row in rows if row[unit]], float).T
    return Measure(losses / sizes, Design(sizes / sizes.sum()), "loss")


def _column(rows: Outcomes, context: str, key: str) -> np.ndarray:
    return np.array([row[context][key] for row in rows])


def _probes(rows: Outcomes) -> dict[str, Measure]:
    design = _design(rows)
    measures = link_aucs(rows, "log_odds")
    losses = {context: _column(rows, context, "loss") for context in ("cited", "matched", "random")}
    for context, loss in losses.items():
        measures[f"loss_after_{context}"] = Measure(loss, design, "loss")
    for context in ("matched", "random"):
        measures[f"gain_over_{context}"] = Measure(losses[context] - losses["cited"], design, "real")
    return measures
