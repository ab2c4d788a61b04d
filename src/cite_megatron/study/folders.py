"""Names the folders of a study's steps, and notes which of them one start of the study uses.

A folder is named after what decides its result, so other settings get another folder and nothing is
overwritten.
"""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cite_megatron.errors import DamagedError
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.results import MANIFEST, read_manifest
from cite_megatron.progress import log

_KEY_DIGITS = 10
_ANY_KEY = "[0-9a-f]" * _KEY_DIGITS
_RUN_NAME = re.compile(r"(\w+)-seed(\d+)(-finetuned)?-\w+")
_PARTS = ("datasets", "runs", "models", "scores")


class Slot(NamedTuple):
    """A model's place in the study. The base model has no seed until it is fine-tuned."""

    arm: str
    seed: int | None
    finetuned: bool = False

    @property
    def label(self) -> str:
        if self.seed is None:
            return self.arm
        return f"{self.arm}-seed{self.seed}{'-finetuned' if self.finetuned else ''}"


class StepFolders:
    def __init__(self, study: Path) -> None:
        self.study = study
        self.worked = False  # whether any step was not finished already
        self._used: set[Path] = set()

    def named(self, part: str, label: str, key: str) -> Path:
        return self.study / part / f"{label}-{key[:_KEY_DIGITS]}"

    def vacant(self, part: str, label: str, key: str, is_taken: Callable[[Path], bool]) -> Path:
        """The folder of `key`, or another if that holds work which was since changed or outdated."""
        keys = itertools.chain([key], (fingerprint([key, attempt]) for attempt in itertools.count(1)))
        return next(folder for each in keys if not is_taken(folder := self.named(part, label, each)))

    def stored(self, part: str, label: str = "*") -> list[Path]:
        """Whatever settings, and whichever release, made them."""
        return sorted((self.study / part).glob(f"{label}-{_ANY_KEY}/"))

    def slots_with_runs(self) -> list[Slot]:
        """A fine-tuned model comes after the one that it was made from."""
        names = (_RUN_NAME.fullmatch(run.name) for run in self.stored("runs"))
        return sorted({Slot(name[1], int(name[2]), bool(name[3])) for name in names if name})

    def use(self, stage: str, folder: Path, *, finished: bool) -> None:
        self._used.add(folder)
        self.worked |= not finished
        log.info("== %s %s%s", stage, folder.name, ": finished earlier" if finished else "")

    def unused(self) -> list[str]:
        present = (folder for part in _PARTS for folder in self.stored(part))
        return [folder.relative_to(self.study).as_posix() for folder in present if folder not in self._used]


def is_earlier(folder: Path) -> bool:
    """Whether release 0.1 or 0.2 wrote this corpus, dataset or export."""
    try:
        return (folder / MANIFEST).exists() and read_manifest(folder)["format_version"] == 1
    except DamagedError:
        return False
