"""Reads OpenAlex's works, from the snapshot, the API or an export, and the snapshot's lists of dead ids."""

from cite_megatron.corpus.batches import Source, deletion_batch
from cite_megatron.corpus.readers.cells import id_text, mapping, text
from cite_megatron.corpus.readers.reading import Columns, Layout, Reading, Row
from cite_megatron.corpus.readers.sources.papers import add_paper, paper_fields

_KINDS = ("pmid", "pmcid", "doi")
_NAMES = {
    "index": ["abstractinvertedindex"],
    "later_index": [r"abstractinvertedindexv\d"],
    "ids": ["ids"],
    **{f"ids.{kind}": [f"ids{kind}"] for kind in _KINDS},  # an export flattens the object
}
_ABSTRACTS = ("abstract", "index", "later_index")


def layout(columns: Columns) -> Layout | None:
    if {"work_id", "deleted_date"} <= columns.written:
        return _deletions("work_id")
    if {"id", "merge_into_id"} <= columns.written:
        return _deletions("id")
    fields = paper_fields(columns) | columns.find(_NAMES)
    is_work = columns.has("referencedworks", "idspmid") or "index" in fields or "later_index" in fields
    is_work |= columns.has("ids") and columns.has("publicationyear")
    return Layout(fields, _add_work) if is_work and "id" in fields else None


def _add_work(reading: Reading, row: Row) -> None:
    nested = mapping(row.get("ids"))
    ids = {kind: id for kind in _KINDS if (id := text(nested.get(kind)) or text(row.get(f"ids.{kind}")))}
    abstracts = [row[field] for field in _ABSTRACTS if field in row]
    given = next((each for each in abstracts if (text(each) if isinstance(each, str) else each)), None)
    # A download that did not select the abstract or the references must not take them from a paper.
    is_selection = not abstracts or "references" not in row
    add_paper(reading, {**row, **ids, "abstract": given}, Source.OPENALEX, may_be_partial=is_selection)


def _deletions(column: str) -> Layout:
    def add(reading: Reading, row: Row) -> None:
        reading.deleted.append(id_text(row["id"]))

    return Layout({"id": column}, add, bulk=lambda ids: deletion_batch(ids[0]))
