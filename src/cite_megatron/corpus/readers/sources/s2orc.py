"""Reads S2ORC's full texts: references, citing sentences, and the abstract where one is marked.

The datasets `s2orc` and `s2orc_v2` give one text, and spans of it as JSON within a string. The `pdf_parses`
of 2020 give a list of paragraphs.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cite_megatron.corpus.batches import Reference, Source
from cite_megatron.corpus.ids import spelled_as
from cite_megatron.corpus.readers.cells import BadValue, NotProse, abstract, id_text, mapping, objects, text
from cite_megatron.corpus.readers.passages import MAX_PASSAGE_CHARACTERS, Mark, marked_sentences
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.sources.semantic_scholar import ID_NAMES, external_ids

Paragraph = tuple[str, list[Mark]]


def layout(columns: Columns) -> Layout | None:
    if not columns.nested:
        return None
    if {"paper_id", "body_text", "bib_entries", "_pdf_hash"} <= columns.written:
        fields = {
            "s2_corpus": ["paperid"],
            "abstract": ["abstract"],
            "body": ["bodytext"],
            "entries": ["bibentries"],
        }
        return Layout(columns.find(fields), _add_paragraphs)
    if "corpusid" in columns.written and columns.has("content", "bibliography"):
        fields = {"body": ["content", "body"], "bibliography": ["bibliography"], "title": ["title"]}
        return Layout(columns.find(ID_NAMES | fields), _add_annotated)
    return None


def _add_annotated(reading: Reading, row: Row) -> None:
    body = mapping(row.get("body"))
    content = _unstripped(body.get("text"))
    entries = _spans(body, "bibentry") + _spans(mapping(row.get("bibliography")), "bib_entry")
    works = [(text(about.get("id")), _work(about.get("matched_paper_id"), about)) for _, _, about in entries]
    citations = _spans(body, "bibref") + _spans(body, "bib_ref")
    starts = [start for start, _, _ in citations]
    paragraphs, done = [], 0
    for start, end, _ in _spans(body, "paragraph"):
        if start >= done:
            inside = citations[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]
            marks = [Mark(a - start, b - start, [text(about.get("ref_id"))]) for a, b, about in inside]
            paragraphs.append((content[start:end], marks))
            done = end
    title = text(row.get("title")) or next(_parts(content, _spans(body, "title")), "")
    _add(reading, row, [*_parts(content, _spans(body, "abstract"))], title, works, paragraphs)


def _add_paragraphs(reading: Reading, row: Row) -> None:
    works = [
        (str(key), _work(mapping(entry).get("link"), {})) for key, entry in mapping(row["entries"]).items()
    ]
    paragraphs = [
        (
            _unstripped(paragraph.get("text")),
            sorted(
                Mark(*_bounds(span), [text(span.get("ref_id"))])
                for span in objects(paragraph.get("cite_spans"))
            ),
        )
        for paragraph in objects(row["body"])
    ]
    _add(reading, row, row.get("abstract"), "", works, paragraphs)


def _add(
    reading: Reading,
    row: Row,
    summary: Any,
    title: str,
    works: list[tuple[str, Reference]],
    paragraphs: Iterable[Paragraph],
) -> None:
    id, ids = spelled_as("s2_corpus", id_text(row["s2_corpus"])), external_ids(row)
    references = [work for _, work in works]
    if reading.options.edges_only:
        return reading.add_links(id, ids, references)
    try:
        prose = abstract(summary)
    except NotProse:
        prose = ""  # its references and passages may still serve a paper of another file
    by_key = {key: work for key, work in works if key and work}
    passages = {
        (by_key[key], sentence): None
        for content, marks in paragraphs
        for sentence, its_marks in marked_sentences(content, [*_apart(marks, by_key, len(content))])
        if 0 < len(sentence) <= MAX_PASSAGE_CHARACTERS
        for mark in its_marks
        for key in mark.targets
    }
    reading.full_texts.add(
        Source.S2ORC, id, prose, ids=ids, title=title, references=references, passages=passages
    )


def _apart(marks: list[Mark], known: Mapping[str, Reference], length: int) -> Iterator[Mark]:
    """The marks of known works that lie within the paragraph and overlap no other."""
    done = 0
    for mark in marks:
        if mark.targets[0] in known and done <= mark.start <= mark.end <= length:
            done = mark.end
            yield mark


def _work(corpus_id: Any, about: Mapping[str, Any]) -> Reference:
    return tuple(filter(None, [spelled_as("s2_corpus", id_text(corpus_id)), text(about.get("doi"))]))


def _spans(part: Mapping[str, Any], kind: str) -> list[tuple[int, int, dict[str, Any]]]:
    spans = objects(mapping(part.get("annotations")).get(kind))
    return sorted(((*_bounds(span), mapping(span.get("attributes"))) for span in spans), key=lambda s: s[:2])


def _bounds(span: Mapping[str, Any]) -> tuple[int, int]:
    try:
        return int(span["start"]), int(span["end"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadValue(f"a span needs a start and an end, and this is {repr(span)[:60]}") from None


def _parts(content: str, spans: list[tuple[int, int, Any]]) -> Iterator[str]:
    """The parser repeats some spans."""
    done = 0
    for start, end, _ in spans:
        if start >= done:
            done = end
            yield content[start:end]


def _unstripped(value: Any) -> str:
    """Spans count from the first character, which is often a line break."""
    return value if text(value) and isinstance(value, str) else ""
