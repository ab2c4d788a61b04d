"""Reads the loosely typed values of a table's cells or a JSON object's keys.

An abstract may be prose, a list of sentences, or an inverted index, which gives each word with its positions:
{"to": [0, 4], "be": [1, 5], "or": [2], "not": [3]}.
"""

import ast
import html
import json
import math
import re
import warnings
from typing import Any

from cite_megatron.corpus.batches import first_year, plain_text
from cite_megatron.corpus.ids import is_spoilt
from cite_megatron.tables.delimited import MAX_ROW_CHARACTERS, is_text

# How R, pandas, databases and Scopus write a missing value.
_MISSING = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "[no abstract available]"])
# A spreadsheet's day number, a Unix time, and 3/14/16: each depends on a setting that the file lacks.
_DATE_WITHOUT_CENTURY = re.compile(r"\d{5}(\.\d+)?|\d{9,19}|\d{1,2}[/.-]\w{1,3}[/.-]\d\d")
_MAX_LITERAL_CHARACTERS = 1 << 20  # Python's parser takes some hundred bytes for each
_NUMPY_ARRAY = re.compile(r"array\((\[[^][]*\])(?:,\s*dtype=\w+)?\)")
_YES, _NO = ("true", "yes", "y", "t", "1", "1.0", "retracted"), ("false", "no", "n", "f", "0", "0.0", "")
# The key of a subject heading's name, in OpenAlex, Europe PMC and Lens.
_TERM_KEYS = ("descriptor_name", "descriptorName", "mesh_heading")
_TAG = re.compile(r"<(/?)((?:\w+:)?([A-Za-z][\w.-]*))(?:\s+[\w:-]+=(?:\"[^\"<>]*\"|[^\s<>]+))*+\s*(/?)>")
_HEADING, _BLOCK = re.compile(r"title|h\d"), re.compile("p|br|sec|div|li")
# Prose may open with a bracket too, as in "[Aims] We", "{110} planes" or '["Burnout" in nurses]'.
_DATA = re.compile(
    r"""\{\s*(?:\\?["'].{0,500}?["']\s*:|\}$|\S{1,500}\s*(?::|=|->)\s*\[\d)"""
    r"""|\[\s*(?:\{\s*\\?["']|[(\[]\s*["']|["'].*["']\s*(?:\]$|,\s*["'])|[\d\s.,e-]*\]$)"""
    r"""|"\{\\"|list\(.{1,500}=\s*(?:c\()?\d|\[object Object\]|System\.Object\[\]""",
    re.DOTALL,
)
_INDEX = re.compile(r"""\{\s*(?:"IndexLength"|["'].{0,500}?["']\s*:\s*\[\s*\d)""", re.DOTALL)


class BadValue(Exception):
    """The reader adds the place. `line` counts from the record's first."""

    def __init__(self, cause: str, line: int = 0):
        super().__init__(cause)
        self.line = line


class KnownFault(BadValue):
    """A fault that a publisher is known to ship. The record is left out even without --skip-bad."""


class NotProse(Exception):
    """An abstract that is data. Its argument is the start of the value."""


def text(value: Any) -> str:
    """Empty for a missing value."""
    if isinstance(value, str):
        if not is_text(value):
            raise BadValue("text that is not UTF-8, or holds a NUL; save the file as UTF-8")
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadValue(f"a value of more than {MAX_ROW_CHARACTERS:,} characters; remove it")
        value = value.strip()
        return "" if len(value) < 30 and value.lower() in _MISSING else value
    if value is None or isinstance(value, float) and math.isnan(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BadValue(f"expected text or a number, and found {repr(value)[:60]}")


def id_text(value: Any) -> str:
    # A float of 2^53 or more has lost digits, and is written with an exponent, as a spoilt id is.
    id = text(value)
    if is_spoilt(id):
        raise BadValue(f"the id {id} was formatted as a quantity; save ids as plain digits or as text")
    return id


def flag(value: Any) -> bool | None:
    """None for what is no known yes or no."""
    word = (text(value) if isinstance(value, str | float | None) else str(value)).lower()
    return True if word in _YES else False if word in _NO else None


def year(value: Any) -> int | None:
    date = str(value).strip()
    found = first_year(date)
    if found is None and _DATE_WITHOUT_CENTURY.fullmatch(date):
        raise BadValue(f"the date {date} does not show its year; write dates with four-digit years")
    return found


def terms(value: Any) -> list[str]:
    """MeSH terms hold commas, so only semicolons and bars part terms."""
    if isinstance(value, str) and re.match(r"\[\s*\{", value):
        value = parsed(value)
    if isinstance(value, list):
        found = [text(_term(each) if isinstance(each, dict) else each) for each in value]
    elif (cell := text(value)).startswith("["):
        found = ["".join(quoted) for quoted in re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)]
    else:
        found = re.split("[;|]", cell)
    return list(dict.fromkeys(filter(None, map(plain_text, found))))


def _term(heading: dict[Any, Any]) -> Any:
    return next((heading[key] for key in _TERM_KEYS if key in heading), None)


def without_markup(markup: str) -> str:
    """Text that publishers gave as HTML or JATS, and perhaps escaped again. Headings come as `Heading: `.

    A `<` opens a tag only if the text closes that tag, so "P<0.001 at doses >5 mg" stays.
    """

    def replacement(tag: re.Match[str]) -> str:
        name = tag[3].lower()
        if not (tag[2] in closed or tag[4] or name in ("br", "p")):
            return tag[0]
        if _HEADING.fullmatch(name):
            return "\0" if tag[1] else " "
        is_exponent = name == "sup" and re.fullmatch(r"\d<[^/].*>[-+\u2212]?\d.?", _around(markup, tag))
        return "^" if is_exponent else " " if _BLOCK.fullmatch(name) else ""

    for _ in range(3):
        closed = {tag[2] for tag in _TAG.finditer(markup) if tag[1]}
        markup = re.sub(r":?\s?\0", ": ", _TAG.sub(replacement, markup))
        # html.unescape alone would take "R&D&para" for an entity.
        markup = re.sub(r"&#?\w{1,32};", lambda entity: html.unescape(entity[0]), markup)
    return markup.strip().removeprefix("Abstract: ")


def _around(markup: str, tag: re.Match[str]) -> str:
    return markup[max(tag.start() - 1, 0) : tag.end() + 2]


def parsed(cell: str) -> Any:
    """The value that JSON or Python wrote into a cell, or None if it is neither's."""
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        if len(cell) > _MAX_LITERAL_CHARACTERS:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd escapes
            return ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def mapping(value: Any) -> dict[Any, Any]:
    """A nested object, which a table holds as text. Empty for a missing value."""
    return _nested(value, dict, "an object")


def objects(value: Any) -> list[dict[Any, Any]]:
    """A nested list of objects, which a table holds as text."""
    return [mapping(each) for each in _nested(value, list, "a list")]


def _nested(value: Any, kind: type, what: str) -> Any:
    if isinstance(value, kind):
        return value
    if not (cell := text(value)):
        return kind()
    if not isinstance(found := parsed(cell), kind):
        raise BadValue(f"expected {what}, and found {cell[:60]!r}")
    return found


def abstract(value: Any) -> str:
    """Empty for a missing value."""
    found = _prose(value, depth=0)
    if _DATA.match(found):
        raise NotProse(found[:60])
    return found


def _prose(value: Any, depth: int) -> str:
    if depth > 3 or isinstance(value, bool) or depth and isinstance(value, int | float):
        raise NotProse(repr(value)[:60])
    if isinstance(value, dict):
        index = value.get("InvertedIndex") if value.keys() == {"IndexLength", "InvertedIndex"} else value
        return _from_index(index) if isinstance(index, dict) else _prose(index, depth + 1)
    if isinstance(value, list):
        if value and (index := _entries(value)) is not None:
            return _from_index(index)
        # Sentences, or paragraphs as objects.
        pieces = (each["text"] if isinstance(each, dict) and "text" in each else each for each in value)
        return " ".join(_prose(each, depth + 1) for each in pieces).strip()
    cell = text(value)
    if not _DATA.match(cell):
        return cell
    if (inside := parsed(cell)) is not None:
        return _prose(inside, depth + 1)
    if _INDEX.match(cell):
        raise KnownFault("an inverted index that is cut short, or is not valid JSON")
    return cell


def _entries(entries: list[Any]) -> dict[Any, Any] | None:
    """An index as a list of words with their positions, which is how Parquet and BigQuery hold a map."""
    index = {}
    for entry in entries:
        match entry:
            case [str(word), list(places)] | {"key": str(word), "value": list(places)}:
                index[word] = places
            case _:
                return None
    return index


def _from_index(index: dict[Any, Any]) -> str:
    # A struct has a field for the words of every row, so most of them are null.
    if not set(map(type, index.values())) <= {list, type(None)}:
        raise NotProse(repr(index)[:60])
    try:
        placed = sorted((int(at), word) for word, places in index.items() for at in places or ())
        words = [word for _, word in placed]
        if sum(map(len, words)) > MAX_ROW_CHARACTERS:
            raise BadValue(f"an abstract of more than {MAX_ROW_CHARACTERS:,} characters; remove it")
        return text(" ".join(words))
    except (TypeError, ValueError, OverflowError):
        raise NotProse(repr(index)[:60]) from None
