"""Reads the exports that give each field on a tagged line: MEDLINE, RIS and Web of Science's plain text."""

import re
from collections import defaultdict
from collections.abc import Iterator

import rispy

from cite_megatron.corpus.batches import Batch, Source, first_year, plain_text
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.reading import Reading
from cite_megatron.corpus.readers.references import ids_in_text
from cite_megatron.corpus.readers.sources.exports import add_entry, add_export
from cite_megatron.tables.streams import Stream

Fields = defaultdict[str, list[str]]  # the values of each tag, whose lines are parted by line breaks

_MEDLINE_FIELD = re.compile(r"([A-Z][A-Z0-9]{1,3}) *-(?:\s|$)")
_RIS_TAG = re.compile(r"^([A-Z][A-Z0-9])\s\s[-\u2013](?:\s|$)")  # also as a word processor leaves it
_DOI = " [doi]"
_WEB_OF_SCIENCE = {"UT": "other", "PM": "pmid", "DI": "doi", "AB": "abstract", "TI": "title", "PY": "year"}
_WEB_OF_SCIENCE |= {"LA": "languages", "DT": "publication_types"}


def recognises(head: bytes) -> bool:
    return not head.startswith(b"<") and _start(head) is not None


def read(stream: Stream, reading: Reading) -> Iterator[Batch]:
    start = _start(stream.start)
    assert start
    if _FORMATS[start] is _add_medline:  # it lists no references
        reading.expect_papers(stream.name)
    return reading.add_records(stream, start, _FORMATS[start])


def _start(head: bytes) -> str | None:
    """The pattern of the first line here that opens a record. A title or a note may come before it."""
    found = re.search(rf"(?:^|[\r\n])({'|'.join(_FORMATS)})", head[:1000].decode(errors="replace"))
    return found and next(start for start in _FORMATS if re.match(start, found[1]))


def _add_medline(reading: Reading, lines: list[str]) -> None:
    pieces: list[tuple[str, list[str]]] = []
    for number, line in enumerate(lines):
        if field := _MEDLINE_FIELD.match(line):
            pieces.append((field[1], [line[field.end() :]]))
        elif line[0].isspace():
            pieces[-1][1].append(line)
        else:
            cause = "neither a MEDLINE field nor the indented rest of one; export the file again"
            raise BadValue(cause, line=number)
    fields: Fields = defaultdict(list)
    for tag, texts in pieces:
        fields[tag].append(plain_text(" ".join(texts)))
    if not re.fullmatch("[0-9]+", fields["PMID"][0]):
        raise BadValue("a PMID that is not a number; export the file again")
    # A long DOI is wrapped, and has no space of its own.
    dois = [
        id.removesuffix(_DOI).replace(" ", "") for id in fields["AID"] + fields["LID"] if id.endswith(_DOI)
    ]
    reading.builder.add(
        Source.MEDLINE,
        fields["PMID"][0],
        " ".join(fields["AB"]),
        ids={kind: ids[0] for kind, ids in (("doi", dois), ("pmcid", fields["PMC"])) if ids},
        title=" ".join(fields["TI"] or fields["BTI"]),
        year=first_year(" ".join(fields["DP"])),
        languages=fields["LA"],
        publication_types=fields["PT"],
        mesh=[heading.partition("/")[0].lstrip("*") for heading in fields["MH"]],
        retracted=bool(fields["RIN"]),
    )


def _fields(dialect: type[rispy.RisParser], lines: list[str]) -> Fields:
    """Only lines are taken from rispy. Its records lose a repeated tag, and vanish if they have no end."""
    parser = dialect()
    pieces: dict[str, list[list[str]]] = defaultdict(list)
    for line in lines:
        tag, content = parser.parse_line(line)
        if tag == parser.END_TAG:
            return defaultdict(
                list, {tag: ["\n".join(each) for each in found] for tag, found in pieces.items()}
            )
        if tag and tag.strip():
            value: list[str] = []
            pieces[tag].append(value)
        value.append(content)
    raise BadValue(f"the record has no line {parser.END_TAG}, so is cut short; export the file again")


def _add_web_of_science(reading: Reading, lines: list[str]) -> None:
    fields = _fields(rispy.WokParser, lines)
    row = {name: " ".join(fields[tag]) for tag, name in _WEB_OF_SCIENCE.items()}
    cited = [ids_in_text(line) for value in fields["CR"] for line in value.splitlines()]
    add_export(Source.WEB_OF_SCIENCE, reading, row | {"references": cited if cited else None})


def _add_ris(reading: Reading, lines: list[str]) -> None:
    fields = _fields(rispy.RisParser, [_RIS_TAG.sub(r"\1  - ", line) for line in lines])

    def first(*tags: str) -> str:
        return next((value for tag in tags for value in fields[tag] if value), "")

    # What these tags hold depends on who wrote the file. A reference manager puts its own count under ID.
    database = " ".join(fields["DB"] + fields["DP"]).lower()
    pmid = first("PM") or next(iter(re.findall(r"PUBMED (\d+)", first("C3"))), "")  # the latter is Cochrane's
    if "scopus" in database:
        pmid = pmid or first("C2")
    elif "embase" in database or "embase.com" in first("UR"):
        pmid = pmid or (first("C5") if "embase.com" in first("UR") else "")
    elif re.search(r"medline|pubmed|\bnlm\b", database):
        pmid = pmid or first("AN") or (first("ID") if database.startswith("ovid") and not first("DP") else "")
    # Scopus lists the references in a note, and PsycInfo under M1.
    notes = [note.removeprefix("References:") for note in fields["N1"] if note.startswith("References:")]
    notes += fields["M1"] if database.startswith(("apa psycinfo <", "psycinfo <")) else []
    row = {
        "pmid": pmid,
        "doi": first("DO", "DI").replace("\n", ""),
        "pmcid": first("C2") if first("C2").startswith("PMC") else "",
        "abstract": " ".join(fields["AB"]) or first("N2"),
        "title": first("TI", "T1"),
        "year": first("PY", "Y1", "DA"),
        "languages": first("LA"),
        "publication_types": ";".join(fields["M3"]),
    }
    add_entry(reading, row, addresses=fields["UR"] + fields["L3"], cited="\n".join(fields["CR"] + notes))


_FORMATS = {
    r"PMID *- ": _add_medline,
    r"TY\s\s[-\u2013]\s": _add_ris,
    r"PT [A-Z]+ *[\r\n]": _add_web_of_science,
}
