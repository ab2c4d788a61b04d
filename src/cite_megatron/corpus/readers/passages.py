"""The plain text of JATS elements, and the sentences of a paragraph that cite a reference."""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from cite_megatron.corpus.batches import plain_text

MAX_DEPTH = 200
MAX_RANGE = 100  # a longer run of numbers is not taken for a range of references
MAX_PASSAGE_CHARACTERS = 4000  # more than this is a list or a table, not a sentence

DASH = "[-\u2010-\u2015\u2212]"
NUMBERS = re.compile(rf"[\s\[(]*[0-9](?:[0-9\s,;\[\]()]|{DASH})*+")
# In the text that this is matched against, each numbered citation is a run of NULs. One that follows the full
# stop belongs to the sentence before it.
_SENTENCE_END = re.compile(
    rf"""[.!?]["”’)\]]*+(?:\s*+[\[(]?\0++(?:(?:[\s,;\[\]()]|{DASH})++\0++)*+[\])]?)?\s++(?=["“(\[]?[A-Z])"""
)
_ABBREVIATION = re.compile(
    r"\b(?:al|approx|ca|cf|Co|Dr|e\.g|[Ee]qs?|[Ff]igs?|i\.e|Inc|Ltd|No|Prof|[Rr]efs?|St|Suppl|U\.S|viz|vs)$"
)

_FLOATS = frozenset(["fig", "fig-group", "table-wrap", "supplementary-material", "media", "fn", "object-id"])
_FORMULAS = ("math", "textual-form", "tex-math")  # the forms of a formula, the most readable first
_PICTURES = ("graphic", "inline-graphic")
_HOLDERS = ("alternatives", "inline-formula", "disp-formula")
_ANNOTATIONS = ("annotation", "annotation-xml")  # MathML's own place for further forms
# Their paragraphs are passages of their own.
_BLOCKS = frozenset(["p", "sec", "list", "list-item", "def-list", "disp-quote", "boxed-text", "statement"])
_SPACED = _BLOCKS | {"title", "label", "term", "break", "disp-formula"}

_EXPONENT = re.compile("[-+\u2212\u2013]?[0-9]")
_BETWEEN_RANGE_ENDS = re.compile(rf"[\s\])]*+{DASH}{{1,2}}[\s\[(]*+")
_NUMBER_OR_RANGE = re.compile(rf"([0-9]{{1,6}})(?:\s*+{DASH}{{1,2}}\s*+([0-9]{{1,6}}))?")


class TooDeep(Exception):
    pass


class Mark(NamedTuple):
    """Where a citation stands in a text, and the keys of what it cites."""

    start: int
    end: int
    targets: list[str]


def marked_sentences(text: str, marks: list[Mark]) -> Iterator[tuple[str, list[Mark]]]:
    """Each sentence that has a mark, with its marks. They must be in order, and must not overlap."""
    if not marks:
        return
    bounds = _sentence_bounds(text, marks)
    by_sentence = itertools.groupby(marks, lambda mark: bisect.bisect(bounds, mark.start, hi=len(bounds) - 1))
    for number, its_marks in by_sentence:
        yield plain_text(text[bounds[number - 1] : bounds[number]]), list(its_marks)


def _sentence_bounds(text: str, marks: list[Mark]) -> list[int]:
    """0, the start of each later sentence, and the end. No sentence ends inside a citation."""
    pieces: list[str] = []
    done = 0
    for start, end, _ in marks:
        citation = text[start:end]
        pieces += (
            text[done:start],
            "\0" * len(citation) if NUMBERS.fullmatch(citation) else citation.replace(".", "_"),
        )
        done = end
    masked = "".join(pieces) + text[done:]
    starts = [
        end.end()
        for end in _SENTENCE_END.finditer(masked)
        if not _ABBREVIATION.search(masked, max(0, end.start() - 8), end.start())
    ]
    return [0, *starts, len(text)]


class _Text:
    """White space is kept as it is, so that the marks of cross-references stay where they are."""

    def __init__(self, skipped: frozenset[str]):
        self.marks: list[Mark] = []
        self._skipped = skipped
        self._pieces: list[str] = []
        self._length = 0

    def __str__(self) -> str:
        return "".join(self._pieces)

    def add_content(self, element: Element, depth: int = 0) -> "_Text":
        if depth > MAX_DEPTH:
            raise TooDeep
        self._add(element.text)
        repeats = _repeats(element) if element.tag in _HOLDERS else ()
        for child in element:
            if child not in repeats and child.tag not in _ANNOTATIONS:
                self._add_child(element, child, depth + 1)
            self._add(child.tail)
        return self

    def _add_child(self, parent: Element, child: Element, depth: int) -> None:
        if child.tag in self._skipped:
            self._add(" ")
        elif child.tag == "tex-math":
            # PubMed Central wraps TeX in a whole document.
            self._add((child.text or "").rpartition(r"\begin{document}")[2].partition(r"\end{document}")[0])
        elif child.tag == "title" and parent.tag == "sec":
            if title := plain_text(str(_Text(self._skipped).add_content(child, depth))):
                self._add(f" {title.removesuffix(':')}: ")
        else:
            after_digit = self._pieces and self._pieces[-1][-1] in "0123456789"
            if child.tag == "sup" and after_digit and _EXPONENT.match("".join(child.itertext())):
                self._add("^")
            gap = " " if child.tag in _SPACED else None
            self._add(gap)
            start, marks = self._length, len(self.marks)
            self.add_content(child, depth)
            if child.tag == "xref" and len(self.marks) == marks:
                self.marks.append(Mark(start, self._length, child.get("rid", "").split()))
            self._add(gap)

    def _add(self, text: str | None) -> None:
        if text:
            self._pieces.append(text)
            self._length += len(text)


def _repeats(holder: Element) -> set[Element]:
    """The children that say again, in another form, what the most readable of them says."""
    forms = [child for child in holder if child.tag in _FORMULAS and any(map(str.strip, child.itertext()))]
    if not forms:
        return set()
    best = min(forms, key=lambda child: _FORMULAS.index(child.tag))
    if holder.tag == "alternatives":
        return set(holder) - {best}
    # A formula may be set in several pieces of one form.
    return {child for child in holder if child.tag != best.tag and child.tag in (*_FORMULAS, *_PICTURES)}


def drop_namespaces(root: Element) -> None:
    for element in root.iter():
        if element.tag[0] == "{":
            element.tag = element.tag.partition("}")[2]


def abstract_text(abstract: Element) -> str:
    """Without its heading."""
    for child in abstract:
        if child.tag in ("title", "label"):
            tail = child.tail
            child.clear()
            child.tail = tail
    return element_text(abstract)


def element_text(element: Element | None) -> str:
    """Sections come as `Title: text`; figures, tables and footnotes are left out."""
    return "" if element is None else plain_text(str(_Text(_FLOATS).add_content(element)))


class Bibliography:
    """An article's references, which are known by their places in its list."""

    def __init__(self, references: list[Element]):
        # A citation may point to the reference or to one of the works in it.
        self._places = {
            each.get("id"): place for place, reference in enumerate(references) for each in reference.iter()
        }
        self._by_number = {
            re.sub("[^0-9]", "", reference.findtext("label") or str(place + 1)): place
            for place, reference in enumerate(references)
        }

    def citing_sentences(self, paragraph: Element) -> Iterator[tuple[str, list[int]]]:
        """Each sentence that cites, with the places of what it cites."""
        content = _Text(_FLOATS | _BLOCKS).add_content(paragraph)
        text = str(content)
        marks = [mark for mark in content.marks if any(target in self._places for target in mark.targets)]
        for sentence, its_marks in marked_sentences(text, marks):
            yield sentence, sorted(set(self._cited(text, its_marks)))

    def _cited(self, text: str, marks: list[Mark]) -> Iterator[int]:
        last_number: tuple[int, int] | None = None  # the end and the place of the last numbered mark
        for mark in marks:
            places = [self._places[target] for target in mark.targets if target in self._places]
            yield from places
            if not NUMBERS.fullmatch(text, mark.start, mark.end):
                continue
            written = _NUMBER_OR_RANGE.findall(text, mark.start, mark.end)
            if written[0][0] not in self._by_number:  # a year, say
                continue
            # "[3]-[6]", with a mark at each end.
            if last_number and _BETWEEN_RANGE_ENDS.fullmatch(text, last_number[0], mark.start):
                yield from _range(last_number[1], places[0])
            last_number = mark.end, places[-1]
            # "[3-6, 9]" in one mark, which points to 3 alone.
            if self._by_number[written[0][0]] == places[0]:
                for first, last in written:
                    if first in self._by_number and (last or first) in self._by_number:
                        yield from _range(self._by_number[first], self._by_number[last or first])


def _range(first: int, last: int) -> range:
    return range(first, last + 1) if last - first < MAX_RANGE else range(0)
