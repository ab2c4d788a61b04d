"""Reads Semantic Scholar: its datasets, its API, the older open corpus, and S2ORC's metadata and full texts.

The dataset `papers` has no abstracts and `abstracts` has nothing else, so both give partial records, and
`citations` is an ordinary table of edges. `s2orc` and `s2orc_v2` give one text, and spans of it as JSON
within a string. The `pdf_parses` of 2020 give a list of paragraphs.
"""

import bisect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cite_megatron.corpus.batches import Reference, Source
from cite_megatron.corpus.ids import spelled_as
from cite_megatron.corpus.readers.cells import BadValue, NotProse, abstract, id_text, mapping, objects, text
from cite_megatron.corpus.readers.generic import add_paper, paper_fields
from cite_megatron.corpus.readers.passages import MAX_PASSAGE_CHARACTERS, Mark, marked_sentences
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row

_ID_NAMES = {"s2_corpus": ["corpusid"], "external": ["externalids"], "access": ["openaccessinfo"]}
_EXTERNAL_KINDS = {
    "medline": "pmid",
    "pubmed": "pmid",
    "pubmedcentral": "pmcid",
    "doi": "doi",
    "corpusid": "s2_corpus",
}

Paragraph = tuple[str, list[Mark]]


def semantic_scholar_layout(columns: Columns) -> Layout | None:
    if "id" in columns.chosen:
        return None
    fields = paper_fields(columns)
    if columns.has("paperid") and columns.has("outboundcitations") and columns.has("inboundcitations"):
        return Layout(fields | columns.find({"s2_corpus": ["paperid"]}), _add_numbered)
    if columns.has("outcitations") and columns.has("paperabstract"):
        return Layout(fields | columns.find({"s2_paper": ["id"]}), _add_named)
    if columns.has("id"):
        return None
    fields |= columns.find(_ID_NAMES)
    is_answer = {"abstract", "s2_corpus", "external"} & fields.keys() or columns.nested and "title" in fields
    if "paperId" in columns.written and is_answer:
        cited_by = columns.find({"cited_by": ["citations"]}) if columns.nested else {}
        return Layout(fields | {"id": "paperId", "s2_paper": "paperId"} | cited_by, _add_named)
    if "s2_corpus" in fields and (
        columns.has("externalids", "openaccessinfo", "sha") or "corpusId" in columns.written
    ):
        return Layout(fields | columns.find({"s2_paper": ["sha"]}), _add_numbered)
    return None


def s2orc_layout(columns: Columns) -> Layout | None:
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
        return Layout(columns.find(_ID_NAMES | fields), _add_annotated)
    return None


def _external_ids(row: Row) -> dict[str, str]:
    """The ids of a row that has the fields of _ID_NAMES, by kind."""
    given = _lowered(_lowered(row.get("access")).get("externalids")) | _lowered(row.get("external"))
    ids = {kind: id for name, kind in _EXTERNAL_KINDS.items() if (id := text(given.get(name)))}
    ids |= {kind: id for kind in ("pmid", "s2_corpus") if (id := id_text(row.get(kind)))}
    return ids | ({"pmid": re.sub(r"v\d+$", "", ids["pmid"])} if "pmid" in ids else {})  # as in 123v1


def _lowered(value: Any) -> dict[str, Any]:
    return {str(key).lower(): each for key, each in mapping(value).items()}


def _add_named(reading: Reading, row: Row) -> None:
    """A paper that is known by its hash."""
    row = {**row, **_external_ids(row)}
    if not isinstance(row.get("cited_by"), list):  # a count, in other people's files
        row.pop("cited_by", None)
    add_paper(reading, row, Source.SEMANTIC_SCHOLAR, may_be_partial=True)


def _add_numbered(reading: Reading, row: Row) -> None:
    """A paper that is known by its corpus id, as are the papers that it cites."""
    row = {**row, **_external_ids(row)}
    row["id"] = spelled_as("s2_corpus", id_text(row["s2_corpus"]))
    if row.get("references") is not None:
        row["references"] = [
            spelled_as("s2_corpus", each) if isinstance(each, str) and each.isdigit() else each
            for each in reading.id_lists.read(row["references"], numbered=True)
        ]
    if isinstance(row.get("abstract"), str):
        row["abstract"] = row["abstract"].replace(" ::: ", " ")  # S2ORC's mark for a line break
    add_paper(reading, row, Source.SEMANTIC_SCHOLAR, may_be_partial=True)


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
    _add_full_text(reading, row, [*_parts(content, _spans(body, "abstract"))], title, works, paragraphs)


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
    _add_full_text(reading, row, row.get("abstract"), "", works, paragraphs)


def _add_full_text(
    reading: Reading,
    row: Row,
    summary: Any,
    title: str,
    works: list[tuple[str, Reference]],
    paragraphs: Iterable[Paragraph],
) -> None:
    id, ids = spelled_as("s2_corpus", id_text(row["s2_corpus"])), _external_ids(row)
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
