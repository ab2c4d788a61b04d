"""Which papers a build may use: those that pass the filters, less PubMedQA's and those of `--exclude`."""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cite_megatron.corpus.ids import OTHER_KIND, SpoiltId, clean_ids, id_keys, kinds_of, spelled_as
from cite_megatron.corpus.store import Corpus, Shard
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.errors import InputError
from cite_megatron.progress import log
from cite_megatron.tables.delimited import Table, is_text
from cite_megatron.tables.rows import format_of
from cite_megatron.tables.streams import Stream, open_streams

MAX_JSON_BYTES = 1 << 30
PMIDS = tuple(re.sub("#.*", "", Path(__file__).with_name("pubmedqa.txt").read_text()).split())

# In order of preference, as `tables.column_name` spells them.
_ID_COLUMNS = ("pmid", "pmids", "pubmedid", "pubmedids", "pubid", "id", "ids", "paperid", "paper")
# These are read as well, since the corpus may know a paper by only one of a row's ids.
_OTHER_COLUMNS = {
    "doi": "doi",
    "pmcid": "pmcid",
    "openalex": "openalex",
    "openalexid": "openalex",
    "corpusid": "s2_corpus",
}
_PREFIX = re.compile(r"(pmid|doi):?", re.IGNORECASE)  # a space after it makes it a cell of its own


def filter_papers(corpus: Corpus, config: BuildConfig, threads: int) -> np.ndarray:
    """Whether each paper passes."""
    return _each_paper(corpus, lambda shard: _passes(shard, config), threads)


def divide_by_time(
    corpus: Corpus, usable: np.ndarray, year: int | None, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Which papers may be trained on, and which held out. A paper with no year may be on either side of
    `year`, so it is neither."""
    if year is None:
        return usable, usable

    def between(low: int | None, high: int | None) -> np.ndarray:
        return _each_paper(corpus, lambda shard: _within(shard.read(["year"])["year"], low, high), threads)

    return usable & between(None, year - 1), usable & between(year, None)


def find_excluded(
    corpus: Corpus, files: tuple[str, ...], keep_pubmedqa: bool
) -> tuple[np.ndarray, dict[str, Any]]:
    """The nodes to leave out, and the manifest's account of them."""
    nodes = np.empty(0, np.int64)
    accounts: list[dict[str, Any]] = []
    if not keep_pubmedqa:
        nodes = corpus.with_pmids(PMIDS)
        accounts.append({"name": "PubMedQA", "format": "pubmedqa", "ids": len(PMIDS), "papers": len(nodes)})
    for file in (Path(name).expanduser() for name in files):
        kind, ids = read_exclusions(file)
        resolved = corpus.resolve(ids)
        found = resolved.papers
        unmatched = pa.array(ids).filter(~resolved.matched)
        odd = unmatched.filter(kinds_of(id_keys(unmatched), unmatched) == OTHER_KIND).to_pylist()
        if odd and (len(odd) == len(ids) or 2 * sum(map(str.isdecimal, ids)) > len(ids)):
            raise InputError(
                f"{file}: {len(odd):,} of its cells, such as {odd[0][:60]!r}, are not ids and would exclude "
                "nothing; correct or remove them"
            )
        if kind == "ids" and not len(found):
            log.warning("%s: none of its ids, such as %r, is in the corpus", file, ids[0][:60])
        nodes = np.union1d(nodes, found)
        accounts.append({"name": file.name, "format": kind, "ids": len(ids), "papers": len(found)})
    return nodes, {"files": accounts, "papers": len(nodes)}


def read_exclusions(file: Path) -> tuple[str, list[str]]:
    """The file's format (`pubmedqa` or `ids`), and its distinct ids."""
    if not file.is_file():
        raise InputError(f"{file}: no such file; give --exclude a list of ids or PubMedQA's JSON")
    kind, ids = "ids", []
    try:
        with closing(open_streams(file)) as streams:
            for stream in streams:
                is_json = format_of(stream) == "json"
                kind, found = _read_json(stream) if is_json else ("ids", _read_table(stream))
                ids += clean_ids(found).to_pylist()
    except SpoiltId as error:
        raise InputError(f"{file}: {error}") from None
    if not ids:
        raise InputError(f"{file}: holds no ids; write one on each line")
    return kind, list(dict.fromkeys(ids))


def _each_paper(corpus: Corpus, test: Callable[[Shard], np.ndarray], threads: int) -> np.ndarray:
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate([np.empty(0, bool), *pool.map(test, corpus.shards)])


def _passes(shard: Shard, config: BuildConfig) -> np.ndarray:
    rules, passes = config.papers, np.ones(shard.papers, bool)
    if config.template.title_alone:
        passes &= _within(pc.binary_length(shard.read(["title"])["title"]), 1, None)
    if rules.min_year is not None or rules.max_year is not None:
        passes &= _within(shard.read(["year"])["year"], rules.min_year, rules.max_year)
    if rules.min_characters is not None or rules.max_characters is not None:
        passes &= _within(
            pc.utf8_length(shard.read(["text"])["text"]), rules.min_characters, rules.max_characters
        )
    if rules.languages:
        languages = shard.read(["languages"])["languages"].combine_chunks()
        asked = pa.array([language.strip().lower() for language in rules.languages])
        rows = pc.list_parent_indices(languages).filter(pc.is_in(pc.utf8_lower(languages.flatten()), asked))
        passes &= np.bincount(rows.to_numpy(), minlength=shard.papers) > 0
    return passes


def _within(column: pa.ChunkedArray, least: int | None, most: int | None) -> np.ndarray:
    values = column.cast(pa.float64()).to_numpy()  # a missing value is NaN, which is within nothing
    return (values >= (-np.inf if least is None else least)) & (values <= (np.inf if most is None else most))


def _read_json(stream: Stream) -> tuple[str, list[str]]:
    """Whole, since a PubMedQA file is one object, and far larger than a row may be."""
    content = bytearray()
    while block := stream.file.read(1 << 24):
        content += block
        if len(content) > MAX_JSON_BYTES:
            raise InputError(f"{stream.name}: over {MAX_JSON_BYTES:,} bytes of JSON; list its ids")
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{stream.name}: not valid JSON ({error}); give one id on each line") from None
    if isinstance(value, dict) and all(key.strip().isdecimal() for key in value):
        return "pubmedqa", list(value)
    if isinstance(value, list) and all(type(id) is int or (type(id) is str and is_text(id)) for id in value):
        return "ids", [str(id) for id in value]
    raise InputError(
        f"{stream.name}: expected a JSON list of ids, or an object keyed by PMID as PubMedQA's are"
    )


def _read_table(stream: Stream) -> list[str]:
    def is_header(names: list[str]) -> bool:
        has_ids = any(name in _ID_COLUMNS or name in _OTHER_COLUMNS for name in names)
        return has_ids and not any(name[:1].isdigit() for name in names)

    table = Table(stream.file, stream.name, is_header)
    if table.header:
        first = [name for name in _ID_COLUMNS if name in table.header][:1]
        kinds = dict.fromkeys(first, "pmid") | _OTHER_COLUMNS
        columns = [(table.header.index(name), kind) for name, kind in kinds.items() if name in table.header]
        return [spelled_as(kind, cells[at]) for _, cells in table.rows() for at, kind in columns if cells[at]]
    # With no header every cell is an id, which suits one to a line and a pasted list alike.
    rows = [cells for _, cells in table.rows() if not cells[0].startswith("#")]
    # This refuses 12,345,678, which may be one id.
    clean_ids([",".join(cells) for cells in rows if len(cells) > 1])
    return [id for cells in rows for id in cells if id and not _PREFIX.fullmatch(id)]
