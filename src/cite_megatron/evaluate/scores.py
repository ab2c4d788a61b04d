"""The scores folder: each question's outcome, the totals, and what is needed to tell unlike runs apart."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cite_megatron.errors import DamagedError, InputError
from cite_megatron.evaluate.config import HELDOUT_TASKS
from cite_megatron.folders.files import write_json
from cite_megatron.folders.results import read_sealed, write_sealed

Outcomes = list[dict[str, Any]]  # one for each question

_OUTCOMES = "outcomes"


def write_scores(
    folder: Path, about: Mapping[str, Any], outcomes: Mapping[str, Outcomes], results: Mapping[str, Any]
) -> None:
    (folder / _OUTCOMES).mkdir()
    digests = {}
    for task, rows in outcomes.items():
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        (folder / _OUTCOMES / f"{task}.jsonl").write_bytes(data)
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
                differences.append(f"the prompts of {task} ({counts})")
        if differences:
            raise InputError(
                f"{self.path} and {other.path} cannot be compared: they differ in {differences[0]}; {advice}"
            )

    @property
    def _left_out(self) -> int:
        return (self.exposure or {}).get("probes", {}).get("left_out", 0)
