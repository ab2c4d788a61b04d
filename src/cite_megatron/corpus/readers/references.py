"""Reads a list of references, as JSON, Python, R, a database or a person writes one.

A reference is an id that the file gives as one. The numbers in a formatted reference are not, nor is a count.
"""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cite_megatron.corpus.batches import Reference
from cite_megatron.corpus.readers.cells import BadValue, id_text, objects, text
from cite_megatron.tables.delimited import column_name

_DOI_START = r"(?:doi:|https?://[\w.]+/)?(?<!\d)10\.\d+(?:\.\d+)*(?:/|%2f)"
# Older DOIs hold brackets and semicolons, so in a DOI a separator counts only before a space or another DOI.
_DOI = re.compile(rf"""{_DOI_START}(?:(?![,;](?:\s|$|{_DOI_START}))[^\s|'"])+""", re.IGNORECASE)
_WORD = re.compile(rf"""{_DOI.pattern}|[^\s,;|\[\]'"]+""", re.IGNORECASE)
# Ids of these forms cannot be a piece of a longer id.
_STANDARD = re.compile(
    rf"(?:W|PMC)?\d+(?:\.0)?|[0-9a-f]{{40}}|{_DOI_START}\S+|https?://\S+"
    r"|(?:pmid|pmcid|corpusid|openalex|omid):\S+|na|nan|null|none",
    re.IGNORECASE,
)
_LABEL = re.compile(r"\b(pmid|doi):?\s+", re.IGNORECASE)
# What is an id wherever it stands in a text. The last is Dimensions'.
_NAMED = re.compile(
    rf"{_DOI.pattern}|\b(?:pmid:?\s*|pmc|(?:pubmed\.ncbi\.nlm\.nih\.gov|ncbi\.nlm\.nih\.gov/pubmed)/"
    r"|openalex\.org/w|pub\.(?=\d{10}))\d+(?![\w-])",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[0-9]+(?:\.0)?")
_YEAR_OR_PAGE = re.compile(r"W?\d+(?:\.0)?")  # a page such as W12 has the form of an OpenAlex id
_PROSE = re.compile(r"^\D*$|[\s(]|^\d+[:-]\d")  # words, or a volume with its issue or pages
_NUMPY_WRAPPING = re.compile(r"np\.\w+\(([^()]*)\)|,\s*dtype=[^()]*(?=\)$)")
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|list|array|set)?\((.*)\)|(?:character|integer)\(0()\)", re.S)
_QUOTED_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")
# From the surest separator to the least sure.
_SEPARATORS = {
    "|": r"[|\n]",
    ";": r"(?i:(?<!\.co);)|\n",  # not that in the end of a DOI such as ...3.0.co;2-e
    "\n": r"\n",
    ",": ",",
    " ": r"\s+",
}
_NAMES = {"|": "a bar", ";": "a semicolon", "\n": "a line break", ",": "a comma", " ": "a space"}
# The keys under which a reference that is an object gives its ids, best first, and what marks a number there.
_ID_KEYS = {
    "id": "",
    "pmid": "pmid:",
    "paperid": "",
    "corpusid": "CorpusId:",
    "doi": "",
    "pmcid": "PMC",
    "lensid": "",
}


class IdLists:
    """Reads the lists of one file, whose own ids show which characters an id may hold: "Roe v. Wade"."""

    def __init__(self) -> None:
        self._in_ids: set[str] = set()
        self._parted_at: set[str] = set()

    def note(self, id: str) -> None:
        found = _SEPARATORS.keys() & set(id)
        if found <= self._in_ids or _STANDARD.fullmatch(_LABEL.sub(r"\1:", id)):
            return
        if doubtful := found & self._parted_at:
            raise BadValue(
                f"the id {id[:60]!r} holds {_NAMES[min(doubtful)]}, at which an earlier list of references "
                'was split; write each list with quotes, as in ["first id", "second id"]'
            )
        self._in_ids |= found

    def read(self, value: Any, numbered: bool) -> list[Reference]:
        """A reference with no id is empty. `numbered` says whether the citing paper's id is a number."""
        if isinstance(value, list):
            return [_reference(each, numbered) for each in value]
        cell = text(value)
        if cell.replace(" ", "").isdigit():
            return [*cell.split()]
        if re.match(r"""\[\s*\{\s*["']""", cell):
            return self.read(objects(cell), numbered)
        cell = _LABEL.sub(r"\1:", _NUMPY_WRAPPING.sub(r"\1", cell))
        for _ in range(2):  # as in array([1, 2])
            if inside := _BRACKETS.fullmatch(cell):
                cell = inside[inside.lastindex or 0].strip()
        words = _WORD.findall(cell)
        if "..." in words and all(word == "..." or _STANDARD.fullmatch(word) for word in words):
            raise BadValue("a list of references that was shortened with '...'; write the whole list")
        return self.read(words if all(map(_STANDARD.fullmatch, words)) else self._items(cell), numbered)

    def _items(self, cell: str) -> list[str]:
        if re.search(r"""^["']|,\s*"[^"]*"\s*(?:,|$)""", cell):
            with suppress(ValueError, RecursionError):
                return json.loads(f"[{cell}]")
            found = _QUOTED_ITEM.findall(cell.replace("'; '", "', '"))
            items = ["".join(item).strip(";| ") for item in found]
            return _without_numbers(items) if any(unquoted for *_, unquoted in found) else items
        for separator, pattern in _SEPARATORS.items():
            if separator in cell and separator not in self._in_ids:
                pieces = [piece for each in re.split(pattern, cell) if (piece := each.strip().strip("[]"))]
                ids = _without_numbers(pieces)
                if separator in ", " and ids != pieces:  # it is one formatted reference
                    break
                self._parted_at.add(separator)
                return [id for piece in ids for id in ids_in_text(piece) or [piece]]
        return [*ids_in_text(cell)] or [cell]


class CountCheck:
    """Tells a column of references from one that counts them, or the citations, under such a name."""

    def __init__(self, column: str):
        self._column, self._has_lists = column, False
        self._rows = self._filled = self._largest = 0
        self._has_zero, self._lowest_id = False, math.inf

    def see(self, value: Any, ids: Iterable[Any]) -> None:
        """A row's cell, and its ids."""
        if self._has_lists:
            return
        cell = text(value) if isinstance(value, str | float | None) else str(value)
        self._rows += 1
        self._lowest_id = min([self._lowest_id, *(float(id) for id in map(str, ids) if is_numeral(id))])
        if is_numeral(cell):
            self._filled, self._largest = self._filled + 1, max(self._largest, int(float(cell[:18])))
            self._has_zero |= float(cell) == 0
        elif cell:
            self._has_lists = True

    def may_be_count(self) -> bool:
        if self._has_lists or not self._filled:
            return False
        if self._lowest_id == math.inf or self._has_zero and self._lowest_id > 0:  # no paper has such an id
            return True
        is_unlike_ids, has_no_gap = 100 * self._largest < self._lowest_id, self._filled == self._rows > 1
        is_cites = column_name(self._column) == "cites"  # as Publish or Perish calls its count
        return is_unlike_ids and (self._filled > 1 or is_cites) or has_no_gap and is_cites


def ids_in_text(prose: str) -> tuple[str, ...]:
    return tuple(_NAMED.findall(prose))


def is_numeral(id: str) -> bool:
    return _NUMBER.fullmatch(id) is not None


def _without_numbers(pieces: list[str]) -> list[str]:
    """Empties the numbers if they stand among words, as in "Roe J, 2001, 12", where they are no ids."""
    if not any(_PROSE.search(piece) and not _STANDARD.fullmatch(piece) for piece in pieces):
        return pieces
    return ["" if _YEAR_OR_PAGE.fullmatch(piece) else piece for piece in pieces]


def _reference(work: Any, numbered: bool) -> Reference:
    if isinstance(work, tuple):  # which has been read already
        return work
    if not isinstance(work, dict):
        id = id_text(work)
        return " " in id and ids_in_text(id) or id
    # Sorted, so that of two spellings of a key the same one wins whatever their order.
    given = {column_name(key): work[key] for key in sorted(key for key in work if isinstance(key, str))}
    ids = {key: id for key in _ID_KEYS if (id := id_text(given.get(key)))}
    if is_numeral(ids.get("id", "")):
        # Among a file's own numbers a PMID could be taken for one. Elsewhere this is a place in the list.
        ids.pop("pmid" if numbered else "id", None)
    return tuple(_ID_KEYS[key] + id if is_numeral(id) else id for key, id in ids.items())
