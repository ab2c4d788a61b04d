"""Reads what a literature search exports: Europe PMC, Lens, Web of Science, Scopus and Dimensions.

A record is listed under its PMID, or else its DOI, or else the database's own id, which references may name.
"""

import functools
import re
from collections.abc import Sequence

from cite_megatron.corpus.batches import Source
from cite_megatron.corpus.readers.cells import mapping, objects, text, without_markup
from cite_megatron.corpus.readers.generic import add_paper, paper_fields
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.references import ids_in_text
from cite_megatron.folders.digests import fingerprint

# The column of each database's own ids, and its names for the fields where they are not the usual ones.
_DATABASES = {
    Source.LENS: ("lensid", {"year": ["yearpublished"], "external": ["externalids"]}),
    Source.SCOPUS: ("eid", {"publication_types": ["documenttype"]}),
    Source.DIMENSIONS: ("publicationid", {"references": ["citedreferences"]}),
    Source.WEB_OF_SCIENCE: (
        "ut(uniquewosid)?",
        {
            "pmid": ["pm"],
            "doi": ["di"],
            "abstract": ["ab"],
            "title": ["ti"],
            "year": ["py"],
            "publication_types": ["dt", "documenttype"],
            "references": ["cr", "citedreferences"],
        },
    ),
}
_EUROPE_PMC = {
    "database": ["source"],
    "publication_types": ["pubtypelist", "pubtype"],
    "mesh": ["meshheadinglist"],
    "notices": ["commentcorrectionlist"],
}
_EXTERNAL_KINDS = ("pmid", "pmcid", "doi", "openalex")


def exports_layout(columns: Columns) -> Layout | None:
    if "request" in columns.written and columns.written <= {
        "request",
        "hitCount",
        "version",
        "referenceList",
    }:
        return Layout(
            columns.find({"request": ["request"], "works": ["referencelist"]}), _add_europe_pmc_references
        )
    fields = paper_fields(columns)
    if {"id", "source"} <= columns.written and columns.has("abstracttext", "pubyear") and columns.nested:
        return Layout(fields | columns.find(_EUROPE_PMC), _add_europe_pmc)
    if columns.has("id"):
        return None
    for source, (own_ids, names) in _DATABASES.items():
        found = fields | columns.find({"other": [own_ids], **names})
        # A table of one's own may call its ids so too, and then has none of the others.
        if "other" in found and (source == Source.LENS or {"doi", "title"} <= found.keys()):
            return Layout(found, functools.partial(add_export, source))
    return None


def add_export(source: Source, reading: Reading, row: Row) -> None:
    external = {each.get("type"): each.get("value") for each in reversed(objects(row.get("external")))}
    row = {**row, **{kind: external[kind] for kind in _EXTERNAL_KINDS if kind in external}}
    row["id"] = text(row.get("id")) or text(row.get("pmid")) or text(row.get("doi")) or row.get("other")
    if source == Source.LENS:  # which passes on its publishers' markup
        row |= {
            name: without_markup(row[name]) for name in ("abstract", "title") if type(row.get(name)) is str
        }
    if source == Source.DIMENSIONS and (cited := text(row.get("references"))).startswith("["):
        row["references"] = [ids_in_text(each) for each in re.split(r";\s*(?=\[)", cited)]
    add_paper(reading, row, source, may_be_partial=True)


def add_entry(reading: Reading, row: Row, addresses: Sequence[str], cited: str) -> None:
    """An entry of RIS or BibTeX. Lines or semicolons part the formatted references in `cited`."""
    row = dict(row)
    for id in ids_in_text(" ".join(addresses)):
        kind = "pmcid" if "PMC" in id else "pmid" if "pubmed" in id else "doi" if "doi.org/" in id else ""
        row[kind] = row.get(kind) or id
    pmid = text(row["pmid"]) if re.fullmatch(r"\d+|\S*pubmed\S+", text(row["pmid"])) else ""
    # An entry's key means nothing outside its file, so one with no id is known by its words.
    words = [text(row[name]).split() for name in ("title", "abstract")]
    id = pmid or text(row["doi"]) or f"entry:{fingerprint(words)[:16]}"
    references = [ids_in_text(each) for each in re.split(r"\n|;\s", cited) if each.strip()]
    add_paper(reading, {**row, "id": id, "pmid": pmid, "references": references}, Source.BIBLIOGRAPHY, True)


def _europe_pmc_id(work: Row) -> str:
    """Its ids are distinct only within one of its databases, of which `MED` is PubMed."""
    id, database = text(work.get("id")), text(work.get("source"))
    return id and {"MED": f"pmid:{id}", "PMC": id}.get(database, f"{database}:{id}")


def _add_europe_pmc(reading: Reading, row: Row) -> None:
    def listed(field: str, key: str) -> list:
        found = mapping(row.get(field)).get(key) or []
        return found if isinstance(found, list) else [found]

    id, kinds = _europe_pmc_id({"id": row["id"], "source": row["database"]}), row.get("publication_types")
    fields = {
        **({"id": id, "pmid": id} if id.startswith("pmid:") else {"id": id}),
        **{name: without_markup(text(row.get(name))) for name in ("abstract", "title")},
        "publication_types": kinds if isinstance(kinds, str) else listed("publication_types", "pubType"),
        "mesh": listed("mesh", "meshHeading"),
        "retracted": any(
            each.get("type") == "Retraction in" for each in objects(listed("notices", "commentCorrection"))
        ),
    }
    add_paper(reading, {**row, **fields}, Source.EUROPE_PMC, may_be_partial=True)


def _add_europe_pmc_references(reading: Reading, row: Row) -> None:
    works = objects(mapping(row.get("works")).get("reference"))
    cited = [tuple(filter(None, [_europe_pmc_id(work), text(work.get("doi"))])) for work in works]
    reading.add_links(_europe_pmc_id(mapping(row["request"])), {}, cited)
