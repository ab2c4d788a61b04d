"""Reads what reference managers take: MEDLINE, RIS, Web of Science's plain text, and BibTeX."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator

from cite_megatron.corpus.batches import Batch, Source, first_year, plain_text
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.exports import add_entry, add_export
from cite_megatron.corpus.readers.reading import Reading
from cite_megatron.corpus.readers.references import ids_in_text
from cite_megatron.tables.streams import Stream

Fields = defaultdict[str, list[str]]  # the values of each tag, whose lines are parted by line breaks

_MEDLINE_FIELD = re.compile(r"([A-Z][A-Z0-9]{1,3}) *-(?:\s|$)")
_RIS_TAG = re.compile(r"^([A-Z][A-Z0-9])\s\s[-\u2013](?:\s|$)")  # also as a word processor leaves it
_DOI = " [doi]"
_WEB_OF_SCIENCE = {"UT": "other", "PM": "pmid", "DI": "doi", "AB": "abstract", "TI": "title", "PY": "year"}
_WEB_OF_SCIENCE |= {"LA": "languages", "DT": "publication_types"}

_BIBTEX_START = r"[ \t]*@[A-Za-z]+[ \t]*[{(]"
_MAX_TEXT_CHARACTERS = 1 << 18  # LaTeX is parsed in Python
# Exporters leave these bare, where LaTeX would take them for commands and lose text. Formulas need them so.
_FORMULA_OR_SIGN = re.compile(r"(\\.|\$(?=\S)[^$]*+(?<=\S)\$(?!\d))|([%&#$]|(?<![\w.])~)", re.DOTALL)
_SIGNS = {"~": r"{\textasciitilde}"}

logging.getLogger("bibtexparser").setLevel(logging.CRITICAL)  # its faults are reported here, with their file


def is_tagged(head: bytes) -> bool:
    return not head.startswith(b"<") and _start(head) is not None


def read_tagged(stream: Stream, reading: Reading) -> Iterator[Batch]:
    start = _start(stream.start)
    assert start
    if _FORMATS[start] is _add_medline:  # it lists no references
        reading.expect_papers(stream.name)
    return reading.add_records(stream, start, _FORMATS[start])


def is_bibtex(head: bytes) -> bool:
    """Only comments and Scopus's heading may come first: a table's cell may hold an entry too."""
    return re.match(rb"(?:%[^\r\n]*+|[^@,;|\t\"<%])*+" + _BIBTEX_START.encode(), head) is not None


def read_bibtex(stream: Stream, reading: Reading) -> Iterator[Batch]:
    return reading.add_records(stream, _BIBTEX_START, _add_bibtex)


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


def _fields(dialect: str, lines: list[str]) -> Fields:
    """Only lines are taken from rispy. Its records lose a repeated tag, and vanish if they have no end."""
    import rispy  # which only these files need wait for

    parser = getattr(rispy, dialect)()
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
    fields = _fields("WokParser", lines)
    row = {name: " ".join(fields[tag]) for tag, name in _WEB_OF_SCIENCE.items()}
    cited = [ids_in_text(line) for value in fields["CR"] for line in value.splitlines()]
    add_export(Source.WEB_OF_SCIENCE, reading, row | {"references": cited if cited else None})


def _add_ris(reading: Reading, lines: list[str]) -> None:
    fields = _fields("RisParser", [_RIS_TAG.sub(r"\1  - ", line) for line in lines])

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


def _add_bibtex(reading: Reading, lines: list[str]) -> None:
    """There is one, unless the next starts on the line in which it ends."""
    import bibtexparser  # which only these files need wait for

    library = bibtexparser.parse_string("".join(lines))
    entries = library.entries
    for block in library.failed_blocks:
        if not isinstance(block.ignore_error_block, bibtexparser.model.Entry):
            cause = getattr(block.error, "abort_reason", block.error)
            raise BadValue(f"not valid BibTeX ({str(cause).strip()}); fix the entry", block.start_line or 0)
        entries.append(block.ignore_error_block)  # it only repeats a key
    for entry in entries:
        fields = {field.key.lower(): str(field.value) for field in entry.fields}
        # In ids and addresses, backslashes and braces only protect signs.
        bare = {name: re.sub(r'[\\{}"]', "", value) for name, value in fields.items()}
        is_pubmed = bare.get("eprinttype", "").lower() in ("pubmed", "pmid")
        row = {
            "other": entry.key,
            "pmid": bare.get("eprint") if is_pubmed else bare.get("pmid") or bare.get("pubmed_id"),
            "pmcid": bare.get("pmcid"),
            "doi": bare.get("doi"),
            "abstract": _plain_latex(fields.get("abstract", "")),
            "title": _plain_latex(fields.get("title", "")),
            "year": bare.get("year") or bare.get("date"),
            "languages": bare.get("language"),
            "publication_types": bare.get("type") or bare.get("document_type"),
        }
        add_entry(
            reading, row, [bare.get("url", "")], bare.get("cited-references") or bare.get("references", "")
        )


def _plain_latex(latex: str) -> str:
    if not re.search(r"[\\{$]", latex):
        return latex
    if len(latex) > _MAX_TEXT_CHARACTERS:
        raise BadValue(f"a text of more than {_MAX_TEXT_CHARACTERS:,} characters; remove it")
    from pylatexenc.latex2text import LatexNodes2Text

    escaped = _FORMULA_OR_SIGN.sub(lambda found: found[1] or _SIGNS.get(found[2], f"\\{found[2]}"), latex)
    try:
        return LatexNodes2Text().latex_to_text(escaped)
    except Exception:  # it raises whatever a command with too few arguments leads to
        raise BadValue(f"LaTeX that cannot be read, in {latex[:60]!r}; fix the entry") from None


_FORMATS = {
    r"PMID *- ": _add_medline,
    r"TY\s\s[-\u2013]\s": _add_ris,
    r"PT [A-Z]+ *[\r\n]": _add_web_of_science,
}
