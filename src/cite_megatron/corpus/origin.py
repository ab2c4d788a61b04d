"""What a corpus was made from: its input files, how each was read, and the part that this gave."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cite_megatron.corpus.batches import COLUMN_FIELDS, ReadOptions
from cite_megatron.corpus.inputs import InputFile, find_inputs
from cite_megatron.corpus.readers.formats import READER_VERSION
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.folders.digests import Provenance, fingerprint
from cite_megatron.folders.files import write_json
from cite_megatron.settings import OneOf, checked

Paths = str | Path | Iterable[str | Path]
Columns = dict[Annotated[str, OneOf(COLUMN_FIELDS)], str]

# Raise it whenever the same batches would give another part, or the same parts another corpus.
INGEST_VERSION = 3
# Where each input lay, with its size and time: true of one machine only, so not in the manifest.
_PLACES = ".inputs.json"


@dataclass(frozen=True)
class Input:
    name: str
    options: ReadOptions
    keep_retracted: bool
    is_given: bool = False  # to this command, and not only to an earlier one
    file: InputFile | None = None
    stamp: tuple[int, int] | None = None  # of the file when it had this checksum
    checksum: str | None = None  # release 0.1 recorded none
    reader: int = 1  # the version that made the part
    part: str | None = None

    def provenance(self) -> Provenance:
        """What decides this input's part, whose name is the key. The parts, in order, decide the corpus.

        `skip_bad` is not among them, so that adding it does not cost the work on the sound files.
        """
        return Provenance(
            settings={
                "edges_only": self.options.edges_only,
                "columns": dict(self.options.columns),
                "id_prefix": self.options.id_prefix,
                "keep_retracted": self.keep_retracted,
            },
            inputs={"file": self.checksum},
            versions={"reader": READER_VERSION, "ingest": INGEST_VERSION},
        )

    @property
    def place(self) -> str:
        """What the readers' messages begin with."""
        return str(self.file.path) if self.file else self.name

    @property
    def label(self) -> str:
        return f"{self.place}: {self.name}" if self.file and self.file.members else self.place

    @property
    def is_current(self) -> bool:
        return self.part == self.provenance().key

    @property
    def content(self) -> str | None:
        """The same for copies of a file, whichever release read them. Release 0.1 named its parts so."""
        if not self.checksum:
            return self.part
        return fingerprint([self.checksum, self.options.edges_only, self.keep_retracted])

    def as_it_is_now(self) -> "Input":
        """With the part that its file calls for today. The file is read only if its stamp has changed."""
        assert self.file
        stamp = self.file.stamp()
        checksum = self.checksum if self.checksum and stamp == self.stamp else self.file.checksum()
        now = dataclasses.replace(self, stamp=stamp, checksum=checksum, reader=READER_VERSION)
        return dataclasses.replace(now, part=now.provenance().key)


def given_inputs(
    papers: Paths,
    citations: Paths,
    output: Path,
    columns: Mapping[str, str] | None = None,
    skip_bad: bool = False,
    keep_retracted: bool = False,
    id_prefix: str = "",
) -> list[Input]:
    columns = dict(sorted(checked("columns", columns or {}, Columns).items()))
    if unnamed := [field for field, name in columns.items() if not name.strip()]:
        raise SettingsError(f"columns.{unnamed[0]} is empty; give the name of a column")
    skip_bad = checked("skip_bad", skip_bad, bool)
    keep_retracted = checked("keep_retracted", keep_retracted, bool)
    if not re.fullmatch(r"([A-Za-z][\w.:-]*)?", checked("id_prefix", id_prefix, str)):
        raise SettingsError(
            f"id_prefix is {id_prefix!r}; give a word that starts with a letter, such as mine-"
        )
    options = ReadOptions(False, columns, skip_bad, id_prefix)
    inputs = [
        Input(file.name, how, keep_retracted, is_given=True, file=file)
        for how, paths in ((options, papers), (dataclasses.replace(options, edges_only=True), citations))
        for file in find_inputs([paths] if isinstance(paths, str | Path) else paths, output)
    ]
    if not inputs:
        raise InputError("no input files; give files, folders or globs")
    return inputs


def stored_inputs(folder: Path, manifest: Mapping[str, Any]) -> list[Input]:
    try:
        places: dict[str, dict[str, Any]] = {
            part: {"file": InputFile(Path(path), *map(tuple, members)), "stamp": (size, time)}
            for part, (path, (size, time), *members) in json.loads((folder / _PLACES).read_bytes()).items()
        }
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        places = {}  # the files are then recognised by their content
    options = dataclasses.fields(ReadOptions)
    return [
        Input(
            entry["name"],
            ReadOptions(**{each.name: entry[each.name] for each in options if each.name in entry}),
            manifest["keep_retracted"],
            **{key: entry[key] for key in ("checksum", "reader", "part") if key in entry},
            **places.get(entry["part"], {}),
        )
        for entry in manifest["inputs"]
    ]


def record_inputs(folder: Path, inputs: Sequence[Input]) -> list[dict[str, Any]]:
    """Writes where the inputs lay, and returns their entries for the manifest."""
    places = {each.part: [str(each.file.path), each.stamp, each.file.members] for each in inputs if each.file}
    write_json(folder / _PLACES, places)
    return [
        {
            "name": each.name,
            **dataclasses.asdict(each.options),
            "checksum": each.checksum,
            "reader": each.reader,
            "part": each.part,
        }
        for each in inputs
    ]


def with_stamps(given: Sequence[Input], earlier: Sequence[Input]) -> list[Input]:
    """Lends each given file the checksum that it had before, which stands while its stamp does."""
    known = {each.file: each for each in earlier}
    return [
        dataclasses.replace(each, stamp=before.stamp, checksum=before.checksum)
        if (before := known.get(each.file))
        else each
        for each in given
    ]


def added_to(earlier: Sequence[Input], given: Sequence[Input]) -> list[Input]:
    """The given files apply in their order, and each other file stays behind those that came before it.

    A file that is given again stands for its earlier self, and so does a group that has grown.
    """
    holders = {place: at for at, each in enumerate(given) for place in _places(each)}
    turns, turn = list(enumerate(given)), -1
    for each in earlier:
        now = [holders.get(place, -1) for place in _places(each)]
        if now and -1 not in now:
            turn = max(turn, *now)
        else:
            turns.append((turn, each))
    return [each for _, each in sorted(turns, key=lambda pair: pair[0])]


def _places(each: Input) -> list[tuple[bool, Path, str]]:
    if not each.file:
        return []
    return [(each.options.edges_only, each.file.path, member) for member in each.file.members or [""]]


def distinct(inputs: Iterable[Input]) -> list[Input]:
    """Files with the same content count once: at the place of the first, as the last that was given."""
    found: dict[str | None, Input] = {}
    for each in inputs:
        if each.is_given or each.content not in found:
            found[each.content] = each
    return list(found.values())
