"""Turns the files, folders and globs that a user names into files, in the order in which they apply.

PubMed Central ships millions of articles, which are read in groups. Each is a loose `PMC123.xml`, or a folder
`PMC123.1/`, of which `PMC123.1.xml` and `PMC123.1.json` are read, and not the PDF, figures and supplements.
"""

import glob
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar

from cite_megatron.errors import InputError
from cite_megatron.folders.digests import checksum, fingerprint
from cite_megatron.folders.results import MANIFEST, kind_of
from cite_megatron.progress import log
from cite_megatron.tables.streams import COMPANION, SUFFIXES, is_data_name

Item = TypeVar("Item")

# Folders that hold no papers and no edges, by the folders of papers that their publisher ships beside them.
_SHIPPED_BESIDE = {
    "works/updated_date=*": re.compile(
        "authors|institutions|sources|publishers|funders|awards|topics|(sub)?fields|domains|keywords|concepts"
        "|continents|countries|(institution|source|work)-types|languages|licenses|sdgs"
    ),
    "abstracts/*.gz": re.compile("authors|tldrs|embeddings.*|publication-venues"),
    "PMC*.[0-9]/PMC*.xml": re.compile("inventory-reports"),
}
_NUMBERED = re.compile(r"(?:pubmed|medline)(\d\d)n(\d{4,})\.xml", re.IGNORECASE)

GROUP_ARTICLES = 512  # on average

_READ = r"\.(?:n?xml|json)(?:\.gz)?"
_FOLDER = re.compile(r"PMC([0-9]{1,12})\.([0-9]{1,4})")
_MEMBER = re.compile(rf"{_FOLDER.pattern}(?:{_READ})?|PMC([0-9]{{1,12}})\.n?xml(?:\.gz)?")
_ENDING = re.compile(_READ)


@dataclass(frozen=True)
class InputFile:
    """What one worker reads into one part: a file, or some `members` of a folder of PMC's articles."""

    path: Path
    members: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " to ".join(dict.fromkeys(self.members[:1] + self.members[-1:])) or self.path.name

    def paths(self) -> list[Path]:
        if not self.members:
            return [self.path]
        return [file for member in self.members for file in article_files(self.path, member)]

    def stamp(self) -> tuple[int, int]:
        """The size, and a number that changes whenever the content is written."""
        statuses = [path.stat() for path in self.paths()]
        times = tuple(time for status in statuses for time in (status.st_mtime_ns, status.st_ctime_ns))
        return sum(status.st_size for status in statuses), hash(times)

    def checksum(self) -> str:
        if not self.members:
            return checksum(self.path)
        return fingerprint([self.members, [checksum(path) for path in self.paths()]])


def find_inputs(inputs: Iterable[str | Path], output: Path) -> list[InputFile]:
    """Paths are absolute, so that workers elsewhere find them."""
    files: list[InputFile] = []
    for given in inputs:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else _in_order(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise InputError(f"{given}: no such file or folder; check the path")
        found = [file for match in matches for file in _inputs_at(match, output)]
        if not found and not (COMPANION.fullmatch(path.name) or _is_supplement(path)):
            raise InputError(f"{given}: holds no input files; their names end in {', '.join(SUFFIXES)}")
        files += found
    # The shell hands over a folder's articles one by one, so they are grouped only now.
    members: dict[Path, list[str]] = {}
    for file in files:
        members.setdefault(Path(os.path.abspath(file.path)), []).extend(file.members)
    return [
        InputFile(path, group)
        for path, names in members.items()
        for group in (article_groups(names) if names else [()])
    ]


def is_input_name(path: PurePath) -> bool:
    return is_data_name(path) and not _is_supplement(path)


def is_result(folder: Path) -> bool:
    """Whether the folder holds a corpus, a dataset or the like, whose files are not inputs."""
    return (folder / MANIFEST).is_file() and kind_of(folder) not in (None, "download")


def name_order(name: str | PurePath) -> tuple[list[str | int], str]:
    """Sorts by name, with `2` before `10`."""
    pieces = re.split(r"([0-9]+)", str(name))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(name)


def in_pubmed_order(items: Sequence[Item], name: Callable[[Item], str]) -> list[Item]:
    """Puts NLM's numbered files in numeric order, however they were given. Other files keep their places."""
    numbers = [_pubmed_number(name(item)) for item in items]
    places = [place for place, number in enumerate(numbers) if number]
    moved = dict(zip(places, sorted(places, key=lambda place: numbers[place] or ()), strict=True))
    return [items[moved.get(place, place)] for place in range(len(items))]


def warn_of_gaps(names: Iterable[str]) -> None:
    numbers = sorted({number for name in names if (number := _pubmed_number(name))})
    years = sorted({year for year, _ in numbers})
    if len(years) > 1:
        log.warning(
            "the files mix the baselines of %s; each year's baseline replaces all earlier files, so papers "
            "deleted in between are kept; give one year's files, with --replace",
            " and ".join(f"20{year:02}" for year in years),
        )
    gaps = [
        f"pubmed{year:02}n{low + 1:04}" + (f" to {high - 1:04}" if high > low + 2 else "")
        for (year, low), (next_year, high) in itertools.pairwise(numbers)
        if year == next_year and high > low + 1
    ]
    if gaps:
        more = f" and {len(gaps) - 5} more gaps" if len(gaps) > 5 else ""
        log.warning("a gap in the file numbers: missing %s%s", ", ".join(gaps[:5]), more)


def is_article_folder(name: str) -> bool:
    return _FOLDER.fullmatch(name) is not None


def article_files(parent: Path, member: str) -> list[Path]:
    path = parent / member
    if not is_article_folder(member) or path.is_file():
        return [path]
    return [path / name for name in sorted(os.listdir(path), reverse=True) if _is_read_in(member, name)]


def article_groups(members: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """In the order of articles and versions.

    An article's own number says whether a group ends with it, so a new article changes only its own group.
    """
    group: list[str] = []
    closing = None
    for number, _, member in sorted(map(_article_place, set(members))):
        if closing not in (None, number):
            yield tuple(group)
            group, closing = [], None
        group.append(member)
        if zlib.crc32(b"%d" % number) % GROUP_ARTICLES == 0:
            closing = number
    if group:
        yield tuple(group)


def _inputs_at(path: Path, output: Path, above: tuple[Path, ...] = ()) -> Iterator[InputFile]:
    """`above` are the folders that led here, to which a link may point back."""
    if not path.is_file() and not path.is_dir():
        raise InputError(f"{path}: is a pipe, a device or a broken link; save the data to a file")
    named = path if above else Path(os.path.abspath(path))  # "." has no name
    if is_article_folder(named.parent.name):  # a glob has reached into an article's folder
        if _is_read_in(named.parent.name, named.name):
            yield InputFile(named.parent.parent, (named.parent.name,))
    elif _is_article(named.name):
        yield InputFile(named.parent, (named.name,))
    elif path.is_file():
        if not COMPANION.fullmatch(path.name):
            yield InputFile(path)
    elif path.resolve() not in (*above, output.resolve()) and not is_result(path):
        yield from _inputs_in(path, output, (*above, path.resolve()))


def _inputs_in(folder: Path, output: Path, above: tuple[Path, ...]) -> Iterator[InputFile]:
    # Articles are told by their names alone: there may be millions.
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if articles := tuple(filter(_is_article, names)):
        yield InputFile(folder, articles)
    unknown = []
    for entry in _in_order(folder / name for name in names if not _is_article(name)):
        if entry.is_dir() and _holds_no_papers(entry):
            log.info("%s: passing over this folder, which holds no papers", entry)
        elif entry.is_dir() or is_input_name(PurePath(entry.name)):
            yield from _inputs_at(entry, output, above)
        elif not COMPANION.fullmatch(entry.name):
            unknown.append(entry.name)
    if unknown:
        log.info("%s: passing over %d files of other kinds, such as %s", folder, len(unknown), unknown[0])


def _holds_no_papers(folder: Path) -> bool:
    return any(
        names.fullmatch(folder.name) and any(folder.parent.glob(papers))
        for papers, names in _SHIPPED_BESIDE.items()
    )


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=name_order)


def _pubmed_number(name: str) -> tuple[int, int] | None:
    found = _NUMBERED.match(name)
    return (int(found[1]), int(found[2])) if found else None


def _is_article(name: str) -> bool:
    """Whether a folder's entry of this name is an article's folder or a loose article."""
    return _MEMBER.fullmatch(name) is not None


def _is_read_in(folder: str, name: str) -> bool:
    return name.startswith(folder) and _ENDING.fullmatch(name, len(folder)) is not None


def _is_supplement(path: PurePath) -> bool:
    """Whether this lies in an article's folder, and is not the article."""
    folder = next(filter(is_article_folder, path.parts[:-1]), None)
    return folder is not None and not _is_read_in(folder, path.name)


def _article_place(member: str) -> tuple[int, int, str]:
    found = _MEMBER.fullmatch(member)
    assert found
    return int(found[1] or found[3]), int(found[2] or 0), member
