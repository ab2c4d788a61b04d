"""Reads full texts in JATS, as PubMed Central gives them: abstract, references and citing sentences."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from cite_megatron.corpus.batches import Batch, RecordBuilder, Reference, Source, first_year
from cite_megatron.corpus.ids import spelled_as
from cite_megatron.corpus.readers.passages import (
    MAX_DEPTH,
    MAX_PASSAGE_CHARACTERS,
    Bibliography,
    TooDeep,
    abstract_text,
    drop_namespaces,
    element_text,
)
from cite_megatron.corpus.readers.reading import Reading
from cite_megatron.progress import log, printable
from cite_megatron.tables.streams import MAX_RECORD_BYTES, Stream, StreamFault, root_tag

MAX_PASSAGES = 50_000  # of one article
MAX_TAGS = 2_000_000  # of one article; each takes over 100 bytes of memory

_BLOCK_BYTES = 1 << 16
_ENTITY = b"<!ENTITY"
_ROOTS = ("article", "pmc-articleset", "OAI-PMH")
# The kinds of id by JATS's names for them, and the form of each, the most widely known first.
_ID_TYPES = {"pmid": "pmid", "doi": "doi", "pmcid": "pmcid", "pmc": "pmcid"}
_FORMS = {
    "pmid": re.compile("[1-9][0-9]{0,16}"),
    "doi": re.compile(r"(?i:doi:\s*|\S*doi\.org/)?10\.[0-9.]+/\S+"),
    "pmcid": re.compile("(?:PMC)?[1-9][0-9]{0,16}"),
}
_LINK = "{http://www.w3.org/1999/xlink}href"
_WORKS = ("element-citation", "mixed-citation", "citation", "nlm-citation")


class _OverLimit(Exception):
    pass


def is_jats(head: bytes) -> bool:
    return root_tag(head).rpartition(":")[2] in _ROOTS


def read_jats(stream: Stream, reading: Reading) -> Iterator[Batch]:
    reading.expect_papers(stream.name)
    is_set = root_tag(stream.start).rpartition(":")[2] != "article"
    limits = f"{MAX_RECORD_BYTES >> 20} MiB, {MAX_TAGS:,} tags or {MAX_PASSAGES:,} citations"

    def leave_out_large(place: str) -> None:
        if stream.member is None:
            return reading.bad(place, f"an article is over {limits}; remove it")
        # One book of conference abstracts should not cost the rest of a bulk archive.
        log.warning("%s: an article is over %s; leaving it out", printable(place), limits)
        reading.full_texts.drop("too_large", printable(place))

    try:
        for number, article in enumerate(_articles(stream), 1):
            place = f"{stream.name}, article {number}" if is_set else stream.name
            try:
                _add_article(article, reading.full_texts, place)
            except TooDeep:
                reading.bad(place, f"markup is nested more than {MAX_DEPTH} deep")
            except _OverLimit:
                leave_out_large(place)
            except ParseError as error:
                reading.bad(place, f"malformed XML ({error}); download the file again")
            article.clear()
            yield from reading.take(only_if_full=True)
    except ParseError as error:
        cause = f"malformed XML ({error}); download the file again"
        if is_set:  # there is no knowing how many articles follow
            raise StreamFault(stream.name, cause) from None
        reading.bad(stream.name, cause)
    except _OverLimit:
        if is_set:
            raise StreamFault(stream.name, f"an article is over {limits}; remove it") from None
        leave_out_large(stream.name)


def _articles(stream: Stream) -> Iterator[Element]:
    parser: XMLPullParser = XMLPullParser(["end"])
    block, article_bytes, article_tags = b"", 0, 0
    while True:
        seam, block = block[-len(_ENTITY) :], stream.file.read(_BLOCK_BYTES)
        if _ENTITY in seam + block:
            raise StreamFault(stream.name, "declares entities, which are not read; remove them")
        article_bytes += len(block)
        article_tags += block.count(b"<")
        if article_bytes > MAX_RECORD_BYTES or article_tags > MAX_TAGS:
            raise _OverLimit
        try:
            parser.feed(block) if block else parser.close()
        except (LookupError, ValueError) as error:  # for the encoding that the file declares
            raise ParseError(error) from None
        for _, element in parser.read_events():  # type: ignore[misc]
            if isinstance(element, Element) and (
                element.tag == "article" or element.tag.endswith("}article")
            ):
                drop_namespaces(element)
                yield element
                article_bytes = article_tags = 0
        if not block:
            return


def _add_article(article: Element, builder: RecordBuilder, place: str) -> None:
    meta = article.find("front/article-meta")
    if meta is None:
        return builder.drop("no_id", printable(place))
    lists = [part for part in article if part.tag in ("body", "back")]
    references = [reference for part in lists for reference in part.iter("ref")]
    written = [_written_ids(reference) for reference in references]
    works = [[work for ids in each if (work := _work(ids))] for each in written]
    passages = _passages(article, Bibliography(references), works)
    ids = _own_ids(meta)
    language = article.get("{http://www.w3.org/XML/1998/namespace}lang")
    years = [first_year(year.text or "") for year in meta.iterfind("pub-date/year")]
    builder.add(
        Source.PMC,
        ids.get("pmid") or ids.get("pmcid") or ids.get("doi", ""),
        _abstract(meta),
        ids=ids,
        title=element_text(meta.find("title-group/article-title")),
        year=min(filter(None, years), default=None),
        languages=[language] if language else [],
        publication_types=[kind] if (kind := article.get("article-type")) else [],
        references=[work for each in works for work in each],
        retracted=meta.find("related-article[@related-article-type='retraction-forward']") is not None,
        passages=passages,
    )
    builder.dropped_references["no_id"] += written.count([])
    builder.dropped_references["malformed"] += sum(map(len, written)) - sum(map(len, works))


def _written_ids(reference: Element) -> list[dict[str, str]]:
    """The ids, by kind, of each work in a reference that has any. One reference may list several works."""
    works: list[dict[str, str]] = [{}]
    # Each form in `citation-alternatives` is the same work.
    is_one_work = reference.find("citation-alternatives") is not None
    for each in reference.iter():
        if each.tag == "ref" and each is not reference:
            raise ParseError("a reference inside a reference")
        if each.tag in _WORKS and not is_one_work:
            works.append({})
        elif found := _id_in(each):
            kind, id = found
            if each.tag == "pub-id" and works[-1].get(kind, id) != id and kind == "pmid":
                works.append({})
            if each.tag == "pub-id" or kind not in works[-1]:
                works[-1][kind] = id
    return [ids for ids in works if ids]


def _id_in(element: Element) -> tuple[str, str] | None:
    if element.tag == "pub-id" and (kind := _ID_TYPES.get(element.get("pub-id-type", ""))):
        return kind, (element.text or "").strip()
    if element.tag in ("ext-link", "uri"):
        address = (element.get(_LINK) or element.text or "").strip()
        if _FORMS["doi"].fullmatch(address):
            return "doi", address
    return None


def _work(ids: dict[str, str]) -> tuple[str, ...]:
    return tuple(
        spelled_as(kind, ids[kind]) for kind, form in _FORMS.items() if form.fullmatch(ids.get(kind, ""))
    )


def _own_ids(meta: Element) -> dict[str, str]:
    ids: dict[str, str] = {}
    for each in meta.iterfind("article-id"):
        kind, id = _ID_TYPES.get(each.get("pub-id-type", "")), (each.text or "").strip()
        if kind and _FORMS[kind].fullmatch(id):
            ids.setdefault(kind, spelled_as(kind, id))
    return ids


def _abstract(meta: Element) -> str:
    """Abstracts of a named type are teasers, lay summaries and the like, unless the type is "structured"."""
    for abstract in meta.iterfind("abstract"):
        if abstract.get("abstract-type") in (None, "structured"):
            return abstract_text(abstract)
    return ""


def _passages(
    article: Element, bibliography: Bibliography, works: list[list[tuple[str, ...]]]
) -> list[tuple[Reference, str]]:
    found: dict[tuple[Reference, str], None] = {}
    citations = 0
    for part in article:
        if part.tag not in ("body", "floats-group", "floats-wrap"):
            continue
        for paragraph in part.iter("p"):
            for sentence, places in bibliography.citing_sentences(paragraph):
                citations += sum(len(works[place]) or 1 for place in places)
                if citations > MAX_PASSAGES:
                    raise _OverLimit
                if 0 < len(sentence) <= MAX_PASSAGE_CHARACTERS:
                    found |= {(work, sentence): None for place in places for work in works[place]}
    return list(found)
