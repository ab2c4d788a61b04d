"""A run's checkpoint folders: each appears whole or not at all, and is checked before it is used."""

import itertools
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cite_megatron.errors import DamagedError, InputError, UnsupportedError
from cite_megatron.folders.digests import checksum, fingerprint
from cite_megatron.folders.files import sync
from cite_megatron.folders.ownership import claim, place, remove_own
from cite_megatron.folders.results import MANIFEST, read_sealed, write_sealed
from cite_megatron.progress import log

if TYPE_CHECKING:
    from cite_megatron.processes import Processes

_FILE_NAMES = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|common\.pt|metadata\.json|manifest\.json")
_PARTIAL = ".partial"
_SHARE_THE_FOLDER = "give an output folder on a file system that all nodes share"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    tokens: int
    checksums: dict[str, str]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        try:
            manifest = read_sealed(folder, "checkpoint", "it cannot be used")
        except (DamagedError, InputError):
            raise DamagedError(f"{folder / MANIFEST}: missing or damaged") from None
        return cls(folder, manifest["step"], manifest["tokens"], manifest["checksums"])

    @property
    def fingerprint(self) -> str:
        """Of the tensors alone, since the index's bytes depend on how Python pickles."""
        return fingerprint(
            {name: value for name, value in self.checksums.items() if name.endswith(".distcp")}
        )

    def verify(self, part: int = 0, parts: int = 1) -> dict[str, int]:
        """Reads this part of the files, and returns their sizes."""
        names = sorted(self.checksums)[part::parts]
        for file in (self.folder / name for name in names):
            if not file.is_file() or checksum(file) != self.checksums[file.name]:
                raise DamagedError(f"{file}: missing or damaged")
        return {name: (self.folder / name).stat().st_size for name in names}


class Checkpoints:
    """Whatever changes a file runs on rank 0, which holds the run's lock.

    The checkpoints of the `finished` steps are finished models, which no pruning counts or removes.
    """

    _NAME = "checkpoints"

    def __init__(self, run: Path, finished: Collection[int] = ()) -> None:
        self._run, self._root, self._finished = run, run / self._NAME, finished

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """A folder that pruning has left with only the user's files is no checkpoint."""
        names = (re.fullmatch(r"step-(\d{8,})", entry.name) for entry in self._root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name and any(_files(self._root / name[0])))

    def was_set_aside(self, step: int) -> bool:
        return self._root.joinpath(f"damaged-{self.folder(step).name}").exists()

    def replaceable(self) -> list[int]:
        return [step for step in self.steps() if step not in self._finished]

    def sizes(self) -> list[int]:
        """Of the replaceable ones, in bytes, oldest first."""
        return [sum(file.stat().st_size for file in _files(self.folder(s))) for s in self.replaceable()]

    def files(self) -> list[Path]:
        """Those of all checkpoints and of any that was cut short, going by their names."""
        folders = *self._partials(), *map(self.folder, self.steps())
        return [file for folder in folders for file in _files(folder)]

    def newest_whole(self, processes: "Processes") -> Checkpoint | None:
        """The ranks share the reading. A damaged checkpoint is set aside, and the one before it is tried."""
        processes.first(self._clear_partials)
        for step in reversed(processes.first(self.steps)):
            if checkpoint := self._whole_or_set_aside(self.folder(step), processes):
                return checkpoint
        return None

    def save(
        self,
        step: int,
        tokens: int,
        names: list[str],
        write: Callable[[Path], dict[str, str]],
        processes: "Processes",
    ) -> Checkpoint:
        """Every rank calls `write`, which makes files of these `names` and returns their checksums."""
        partial = processes.first(lambda: self._open_partial(step, names))
        try:
            written = Checkpoint(partial, step, tokens, write(partial))
            _see_whole(written, processes)
            return processes.first(lambda: self._place(written))
        finally:
            if processes.rank == 0:
                self._remove_partial(partial)

    def prune(self, keep: int) -> None:
        steps = self.replaceable()
        for step in steps[: max(len(steps) - keep, 0)]:
            remove_own(self._run, self.folder(step))

    def _partials(self) -> list[Path]:
        return sorted(self._root.glob(f"{_PARTIAL}*/"))

    def _clear_partials(self) -> None:
        for partial in self._partials():
            if any(_files(partial)):
                log.warning("%s: a save was cut short; the checkpoint before it is used", self._root)
            self._remove_partial(partial)

    def _remove_partial(self, partial: Path) -> None:
        remove_own(self._run, partial)
        with suppress(OSError):  # it is gone, or holds a file of the user's
            partial.rmdir()

    def _whole_or_set_aside(self, folder: Path, processes: "Processes") -> Checkpoint | None:
        try:
            checkpoint = processes.first(lambda: Checkpoint.open(folder))
            processes.each(lambda: checkpoint.verify(processes.rank, processes.count))
        except DamagedError as error:
            if processes.count > 1 and processes.first(lambda: _is_whole(folder)):
                raise UnsupportedError(f"{error} on another node only; {_SHARE_THE_FOLDER}") from None
            aside = processes.first(lambda: self._set_aside(folder))
            log.warning("%s; it is set aside as %s, and the checkpoint before it is used", error, aside.name)
            return None
        return checkpoint

    def _set_aside(self, folder: Path) -> Path:
        """It is the user's from then on, to repair or to remove."""
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        places = (folder.with_name(f"damaged-{folder.name}{ending}") for ending in endings)
        aside = folder.rename(next(path for path in places if not path.exists()))
        remove_own(self._run, folder)
        return aside

    def _open_partial(self, step: int, names: list[str]) -> Path:
        # An NFS client trusts a name that it has looked up for a minute. On another node, a name that was
        # used before may still lead to that save's folder, which has become a checkpoint since.
        partial = self._root / f"{_PARTIAL}-{step}-{uuid.uuid4().hex[:12]}"
        claim(self._run, *(partial / name for name in (*names, MANIFEST, f".{MANIFEST}.partial")))
        partial.mkdir(parents=True)
        return partial

    def _place(self, written: Checkpoint) -> Checkpoint:
        body = {"step": written.step, "tokens": written.tokens, "checksums": written.checksums}
        write_sealed(written.folder, "checkpoint", body)
        sync(written.folder)
        placed = replace(written, folder=self.folder(written.step))
        place(self._run, written.folder, placed.folder)
        sync(self._root)  # the new name must be on disk before an older checkpoint goes
        return placed


class KeptModels(Checkpoints):
    """The weights alone, at the steps of `keep_at`. No run resumes from them, and none prunes them."""

    _NAME = "kept"

    def clear_unfinished(self, after: float) -> None:
        """Removes what a kill cut short, and the models of the steps after this one."""
        for partial in self._partials():
            self._remove_partial(partial)
        for step in self.steps():
            if step > after:
                remove_own(self._run, self.folder(step))


def stored_weights(run: Path) -> dict[int, Path]:
    """The folder of each step that can be exported, in order."""
    folders = {
        step: place.folder(step) for place in (Checkpoints(run), KeptModels(run)) for step in place.steps()
    }
    return dict(sorted(folders.items()))


def _see_whole(written: Checkpoint, processes: "Processes") -> None:
    """The ranks share the reading back. Rank 0, which will place the folder, must see what they saw."""

    def compare(sizes: dict[str, int]) -> None:
        for file in (written.folder / name for name in sizes):
            if not file.is_file() or file.stat().st_size != sizes[file.name]:
                raise DamagedError(f"{file}: missing or damaged")

    try:
        parts = processes.each(lambda: written.verify(processes.rank, processes.count))
        processes.first(lambda: compare({name: size for part in parts for name, size in part.items()}))
    except DamagedError as error:
        raise DamagedError(
            f"{error} just after it was written, so nothing was saved or pruned; {_SHARE_THE_FOLDER}"
        ) from None


def _is_whole(folder: Path) -> bool:
    try:
        Checkpoint.open(folder).verify()
    except DamagedError:
        return False
    return True


def _files(folder: Path) -> Iterator[Path]:
    return (file for file in folder.glob("*") if _FILE_NAMES.fullmatch(file.name))


def checkpoint_bytes(parameters: int, moments: str | None) -> int:
    """The fp32 weights, and Adam's two moments in that precision. Before the first step there are none."""
    return parameters * (4 + {"fp32": 8, "bf16": 4, None: 0}[moments])
