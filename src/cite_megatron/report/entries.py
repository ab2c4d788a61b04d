"""What a report compares, and how a study's manifest or a command line names it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cite_megatron.errors import DamagedError, InputError, NewerFormatError
from cite_megatron.evaluate.config import FINETUNE_ARM
from cite_megatron.evaluate.scores import Scores
from cite_megatron.folders.results import FORMAT_VERSIONS, MANIFEST, own_files, read_manifest

BASE = "base"  # the arm that had no continual pre-training
UNFINISHED = "unfinished.json"  # lists a study's scores until its manifest does


@dataclass(frozen=True)
class Entry:
    """One scored model. Entries that differ only in `seed` are repeats of one arm."""

    model: str
    arm: str
    seed: int | None
    finetuned: bool
    scores: Path
    run: Path | None = None
    against: tuple[str, ...] | None = None  # the arms to subtract from it besides the base; None: by name


@dataclass(frozen=True)
class StudyResults:
    entries: list[Entry]
    datasets: list[Path]
    missing: list[str]  # the models that are yet to be scored
    custom_arms: dict[str, dict[str, Any]] = field(default_factory=dict)  # of this start and earlier ones

    @classmethod
    def open(cls, study: Path) -> "StudyResults":
        """Of the study's last start that scored anything, whether it came to an end or not."""
        file = study / (UNFINISHED if UNFINISHED in own_files(study) else MANIFEST)
        if not file.exists():
            raise InputError(f"{study}: lists no scores yet; run the study until it has scored a model")
        try:
            stored = read_manifest(study, "study") if file.name == MANIFEST else json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSIONS["study"]:
                raise NewerFormatError(f"{file}: is newer than this release reads; upgrade cite-megatron")
            return cls(
                [_stored_entry(each, study) for each in stored["results"]],
                [study / name for name in stored["datasets"]],
                stored.get("missing", []),
                dict(stored.get("custom_arms") or stored.get("settings", {}).get("custom_arms", {})),
            )
        except (KeyError, TypeError, ValueError):
            raise DamagedError(f"{file}: damaged; run the study again") from None

    def stored(self, study: Path) -> dict[str, Any]:
        """With paths relative to the study, so that it may be moved."""

        def relative(value: Any) -> Any:
            return value.relative_to(study).as_posix() if isinstance(value, Path) else value

        return {
            "results": [{key: relative(value) for key, value in vars(each).items()} for each in self.entries],
            "datasets": list(map(relative, self.datasets)),
            **({"missing": self.missing} if self.missing else {}),
            **({"custom_arms": self.custom_arms} if self.custom_arms else {}),
        }


def _stored_entry(stored: dict[str, Any], study: Path) -> Entry:
    paths = {"scores": study / stored["scores"], "run": stored["run"] and study / stored["run"]}
    against = None if stored.get("against") is None else tuple(stored["against"])
    return Entry(**{**stored, **paths, "against": against})


def named_entries(arguments: Sequence[str]) -> list[Entry]:
    """Each argument is NAME=SCORES, or a folder that gives its own name. All are compared with each other."""
    entries = []
    for argument in arguments:
        name, folder = _split(argument)
        model = Scores.open(folder).model
        entries.append(
            Entry(model["name"], name, model.get("seed"), model.get("arm") == FINETUNE_ARM, folder)
        )
    alike = len({entry.model for entry in entries}) == 1
    finetuned = all(entry.finetuned for entry in entries)
    return [replace(entry, model=entry.model if alike else "", finetuned=finetuned) for entry in entries]


def _split(argument: str) -> tuple[str, Path]:
    """A name and a path may both hold `=`, so the folder is the longest end that exists."""
    if "=" not in argument or Path(argument).is_dir():
        return Path(argument).resolve().name, Path(argument)
    cuts = [at for at, character in enumerate(argument) if character == "="]
    cut = next((at for at in cuts if Path(argument[at + 1 :]).is_dir()), cuts[-1])
    if not argument[:cut].strip() or not argument[cut + 1 :]:
        raise InputError(f"{argument!r}: write a name and a folder of scores, as NAME=SCORES")
    return argument[:cut], Path(argument[cut + 1 :]).expanduser()
