"""Reads JSON of any size, value by value, and goes on after a bad line.

`json` parses each value. ijson would refuse the NaN that pandas leaves, turn half a character into a question
mark, and name no line.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cite_megatron.tables.delimited import OnFault, decoded, refuse
from cite_megatron.tables.streams import MAX_RECORD_BYTES, Stream

Value = tuple[int, int, Any]  # its line, its number in a list or 0, and itself

_BLOCK_CHARACTERS = 1 << 20
_GAP = re.compile(r"[\s,\ufeff]*")
_NEXT_RECORD = re.compile(r"[\r\n](?=[{\[])")


def json_values(
    stream: Stream, on_fault: OnFault = refuse, lists: Sequence[str] = (), wrappers: Sequence[str] = ()
) -> Iterator[Value]:
    """The values that stand one after another, and the items of those that are arrays.

    A page too large for one value has its records under one of `lists`, and may lie under one of `wrappers`.
    """
    return iter(_Walk(stream, on_fault, lists, wrappers))


def json_place(stream: Stream, line: int, number: int) -> str:
    return f"{stream.name}, line {line}" + (f", item {number}" if number else "")


class _Unreadable(Exception):
    def __init__(self, cause: str, line: int):
        self.cause, self.line = cause, line


class _TooLarge(_Unreadable):
    def __init__(self, line: int):
        super().__init__(f"an object is over {MAX_RECORD_BYTES >> 20} MiB; write one paper to a line", line)


class _Walk:
    """Walks the arrays and pages of a file, so that only one record or small page is in memory at a time."""

    def __init__(self, stream: Stream, on_fault: OnFault, lists: Sequence[str], wrappers: Sequence[str]):
        self._lists, self._wrappers = lists, wrappers
        self._name, self._on_fault, self._file = stream.name, on_fault, decoded(stream.file)
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[Value]:
        while first := self._peek():
            try:
                yield from self._array() if first == "[" else self._object(depth=0)
            except _Unreadable as error:
                self._on_fault(f"{self._name}, line {error.line}", error.cause)
                self._find_next_record()

    def _array(self) -> Iterator[Value]:
        self._at += 1
        number = 0
        while self._peek() != "]":
            line, number = self._line, number + 1
            try:
                yield line, number, self._value()
            except _Unreadable as error:
                if number == 1 and self._peek() not in ("{", ""):  # only a line that opens with a bracket
                    raise
                # There is no knowing how many records would be lost with it.
                refuse(f"{self._name}, line {error.line}", error.cause)
        self._at += 1

    def _object(self, depth: int) -> Iterator[Value]:
        line = self._line
        try:
            yield line, 0, self._value()
            return
        except _TooLarge:
            if self._peek() != "{" or depth > 1:
                raise
        # Too large for a record, so it is a page or nothing. Crossref's data files are such pages.
        self._at += 1
        is_page = False
        while self._peek() != "}":
            key = self._value()
            if self._peek() != ":":
                raise _Unreadable(
                    "not valid JSON (Expecting ':' delimiter); fix or remove the line", self._line
                )
            self._at += 1
            if key in self._lists and self._peek() == "[":
                yield from self._array()
            elif key in self._wrappers and self._peek() == "{":
                yield from self._object(depth + 1)
            else:
                self._peek()
                self._value()
                continue
            is_page = True
        self._at += 1
        if not is_page:
            raise _TooLarge(line)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A cut in a literal or an escape is reported a few characters before the end.
                rest = self._text[error.pos : error.pos + 16]
                in_a_string = error.msg.startswith("Unterminated")
                may_go_on = in_a_string or len(rest) < 16
                line = self._line + self._text.count("\n", self._at, error.pos)
                if may_go_on and len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise _TooLarge(self._line) from None
                if may_go_on and self._fill():
                    continue
                if "\0" in rest:
                    raise _Unreadable("not UTF-8 text; save the file as UTF-8", line) from None
                if may_go_on and (in_a_string or not re.search(r"[\]}]", rest)):
                    cause = "the JSON is cut short; download or export the file again"
                    raise _Unreadable(cause, line) from None
                raise _Unreadable(f"not valid JSON ({error.msg}); fix or remove the line", line) from None
            except (RecursionError, ValueError):
                raise _Unreadable(
                    "JSON that is nested too deeply, or has an endless number", self._line
                ) from None
            self._move_to(end)
            return value

    def _peek(self) -> str:
        """The next character after spaces and commas. Empty at the end."""
        while True:
            self._move_to(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _find_next_record(self) -> None:
        while not (found := _NEXT_RECORD.search(self._text, self._at)):
            self._move_to(max(self._at, len(self._text) - 1))
            if not self._fill():
                break
        self._move_to(found.end() if found else len(self._text))

    def _move_to(self, position: int) -> None:
        self._at, self._line = position, self._line + self._text.count("\n", self._at, position)

    def _fill(self) -> bool:
        # Doubling keeps the work linear when a value spans many blocks.
        unread = len(self._text) - self._at
        block = self._file.read(min(max(_BLOCK_CHARACTERS, unread), MAX_RECORD_BYTES + 1 - unread))
        self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)
