"""Reads BibTeX, as reference managers, Scopus and Web of Science export it."""

import logging
import re
from collections.abc import Iterator

from cite_megatron.corpus.batches import Batch
from cite_megatron.corpus.readers.cells import BadValue
from cite_megatron.corpus.readers.reading import Reading
from cite_megatron.corpus.readers.sources.exports import add_entry
from cite_megatron.tables.streams import Stream

_START = r"[ \t]*@[A-Za-z]+[ \t]*[{(]"
_MAX_TEXT_CHARACTERS = 1 << 18  # LaTeX is parsed in Python
# Exporters leave these bare, where LaTeX would take them for commands and lose text. Formulas need them so.
_FORMULA_OR_SIGN = re.compile(r"(\\.|\$(?=\S)[^$]*+(?<=\S)\$(?!\d))|([%&#$]|(?<![\w.])~)", re.DOTALL)
_SIGNS = {"~": r"{\textasciitilde}"}

logging.getLogger("bibtexparser").setLevel(logging.CRITICAL)  # its faults are reported here, with their file


def recognises(head: bytes) -> bool:
    """Only comments and Scopus's heading may come first: a table's cell may hold an entry too."""
    return re.match(rb"(?:%[^\r\n]*+|[^@,;|\t\"<%])*+" + _START.encode(), head) is not None


def read(stream: Stream, reading: Reading) -> Iterator[Batch]:
    return reading.add_records(stream, _START, _add_entries)


def _add_entries(reading: Reading, lines: list[str]) -> None:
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
            "abstract": _text(fields.get("abstract", "")),
            "title": _text(fields.get("title", "")),
            "year": bare.get("year") or bare.get("date"),
            "languages": bare.get("language"),
            "publication_types": bare.get("type") or bare.get("document_type"),
        }
        add_entry(
            reading, row, [bare.get("url", "")], bare.get("cited-references") or bare.get("references", "")
        )


def _text(latex: str) -> str:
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
