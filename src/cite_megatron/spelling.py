"""Reads YAML files and `KEY=VALUE` arguments, and keeps each unquoted value as it was typed.

YAML alone would make 64 of `0100`, 90 of `1:30` and false of `no`. Here the setting's type decides what such
a `Word` means, and whatever else is made of the text remembers its `word`, in case the setting is text.
"""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import yaml

from cite_megatron.errors import SettingsError

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_THOUSANDS = re.compile(r"[-+]?\d{1,3}\.000")  # 4.000 is four thousand in much of the world
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_NULLS = ("", "~", "null", "Null", "NULL")
_TIGHT_COMMENT = re.compile(r"[ \t]+(#[^\s#][^\r\n\0]*)")
_QUOTED = re.compile(r"""\s*("([^"\\]|\\.)*"|'([^']|'')*')\s*""", re.DOTALL)
_WORD_TAG = "!word"


class Word(str):
    """An unquoted value. `whole`, `real` and `truth` give None if it is no such thing."""

    comment = ""  # what follows it in a file, if that may as well be more of its text
    fault = ""  # why an argument that opens a bracket is no list or section

    @property
    def is_null(self) -> bool:
        return self.strip() in _NULLS

    def whole(self) -> int | None:
        if not _NUMBER.fullmatch(text := self.strip()) or _THOUSANDS.fullmatch(text):
            return None
        return int(number) if (number := Decimal(text)) == int(number) else None

    def real(self) -> float | None:
        return float(self) if _NUMBER.fullmatch(self.strip()) else None

    def truth(self) -> bool | None:
        text = self.strip().lower()
        return text in _YES if text in _YES + _NO else None

    def meanings(self) -> list[Any]:
        """All that it may stand for. A setting takes the first that is of its type."""
        readings = self.whole(), self.real(), self.truth(), str(self)
        return [None] if self.is_null else [each for each in readings if each is not None]


class _Whole(int):
    word: Word


class _Real(float):
    word: Word


class _List(list[Any]):
    word: Word


class _Section(dict[Any, Any]):
    word: Word


def word_of(value: Any) -> Word | None:
    """How the value was typed, if that was without quotes."""
    if isinstance(value, _Whole | _Real | _List | _Section):
        return value.word
    return value if isinstance(value, Word) else None


def read_document(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SettingsError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None


def read_argument(text: str, source: str) -> Any:
    """The VALUE of `KEY=VALUE`. Quotes around all of it, a list and a section are read as YAML."""
    if re.search("[\ud800-\udfff]", text):
        raise SettingsError(f"{source!a}: not UTF-8; type it again")
    if _QUOTED.fullmatch(text):
        return read_document(text, source)
    word = Word(text)
    try:
        value = read_document(text, source)
    except SettingsError as error:
        word.fault = str(error) if text.lstrip().startswith(("[", "{")) else ""
        return word
    if isinstance(value, list | dict):
        return _remembering(_List(value) if isinstance(value, list) else _Section(value), word)
    return word


def guessed(value: Any, seen: set[int] | None = None) -> Any:
    """For a value whose type is not known yet: with numbers, true, false and null in place of their words."""
    seen = set() if seen is None else seen  # YAML's aliases can repeat a list, or nest it in itself
    if isinstance(value, list | dict) and id(value) not in seen:
        seen.add(id(value))
        for place, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (meant := guessed(item, seen)) is not item:
                value[place] = meant
    if not isinstance(value, Word) or (value.is_null and value.comment):
        return value
    if value.is_null or value.lower() in ("true", "false"):
        return value.truth()
    if (real := value.real()) is None:
        return value
    with suppress(ValueError):
        return _remembering(_Whole(value), value)
    return _remembering(_Real(real), value)


def _remembering(value: _Whole | _Real | _List | _Section, word: Word) -> Any:
    value.word = word
    return value


class _Loader(yaml.SafeLoader):
    """Makes a `Word` of each unquoted value, and refuses a key given twice."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> Any:
        is_word = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return _WORD_TAG if is_word else super().resolve(kind, value, implicit)

    def construct_word(self, node: Any) -> Word:
        word = Word(self.construct_scalar(node))
        if comment := _TIGHT_COMMENT.match(node.end_mark.buffer, node.end_mark.pointer):
            word.comment = comment[1]
        return word

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_WORD_TAG, _Loader.construct_word)
