"""Checks a finished dataset the slow way: with no cache, splicing, fast tokenizer or C++ sampler."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.arms import ARMS, AWARE, Arm
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.pairs.eligible import divide_by_time, filter_papers
from cite_megatron.dataset.pairs.heldout import mask_of
from cite_megatron.dataset.sources import Inputs, Sources, open_corpus
from cite_megatron.dataset.store.reader import BORROWED, HELDOUT, LABEL_SPANS, Dataset, stem
from cite_megatron.dataset.template import PLACES
from cite_megatron.dataset.tokens.encoder import find_labels
from cite_megatron.dataset.tokens.samples import spread
from cite_megatron.errors import DamagedError, InputError
from cite_megatron.folders.cache import cache_folder
from cite_megatron.progress import progress
from cite_megatron.workers import worker_count

_CHUNK_SAMPLES = 4096


@dataclass(frozen=True)
class _Listed:
    """An arm's samples, as its table lists them. The arrays have a column for each text of a sample."""

    arm: Arm
    heldout: bool
    file: Path
    table: pa.Table
    papers: np.ndarray
    sources: np.ndarray
    kept_bytes: np.ndarray
    borrowed: np.ndarray | None

    def require(self, right: ArrayLike, fault: str) -> None:
        _require(self.file, right, f"sample {{}} {fault}")

    def where(self, column: str, value: str) -> np.ndarray:
        return np.array(pc.equal(self.table[column].cast(pa.string()), value))

    def texts(self) -> np.ndarray:
        """Each as often as training computes it."""
        texts = self.sources << 31 | self.kept_bytes + 1
        if self.borrowed is not None:
            texts = np.append(texts[self.borrowed == 0, 0], texts[:, 1])
        return np.sort(texts, axis=None)


def verify_dataset(
    path: str | Path, inputs: Inputs | None = None, *, samples: int | None = 1000
) -> list[str]:
    """Returns a line for each check that was made, or raises at the first fault.

    `inputs` is what the dataset was built from. `samples` of each arm are tokenised again; None is all.
    """
    dataset = Dataset.open(path)
    dataset.check_all()
    parts = dataset.parts()
    for part in parts:
        _check_rows(dataset, *part)
    done = [
        f"{len(dataset.manifest['files'])} files match their checksums",
        f"every row holds whole samples, and at most {dataset.row_tokens:,} tokens",
    ]
    if inputs is None:
        return [*done, "labels and tokens were not checked; name the corpus after the dataset for that"]
    corpus = open_corpus(inputs, cache_folder(), workers=None)
    built_from = dataset.manifest.get("corpus", {})
    another = InputError(f"{path}: was not built from this corpus, or the corpus has changed since")
    if "papers" not in built_from or corpus.papers != built_from["papers"]:
        raise another
    try:
        return [*done, *_check_against(dataset, Sources(corpus, dataset.template), parts, samples)]
    except DamagedError:
        # Another release stores the same papers in other bytes, so a fingerprint alone refuses nothing.
        if corpus.fingerprint != built_from["fingerprint"]:
            raise another from None
        raise


def _check_against(
    dataset: Dataset, sources: Sources, parts: list[tuple[str, bool]], samples: int | None
) -> Iterator[str]:
    config = BuildConfig.of_manifest(dataset.manifest)
    corpus = sources.corpus
    usable = filter_papers(corpus, config, worker_count(None))
    if "excluded.parquet" in dataset.manifest["files"]:
        usable[_nodes(corpus, pq.read_table(dataset.checked("excluded.parquet"))["id"])] = False
    sides = divide_by_time(corpus, usable, config.heldout_from_year, worker_count(None))
    scored, watched = (
        mask_of(corpus, _nodes(corpus, ids))
        for ids in (dataset.heldout_papers()["id"], dataset.watched_ids())
    )
    places = {False: ~scored & ~watched, True: watched}

    texts: dict[bool, np.ndarray] = {}
    labelled = tokenised = 0
    alike = [name for name in dataset.arms if ARMS[name].groups == AWARE.groups]
    for name, heldout in parts:
        arm = ARMS[name]
        listed = _read_listed(dataset, sources, arm, heldout)
        listed.require(usable[listed.papers].all(axis=1), "holds a paper that is excluded or filtered out")
        listed.require(sides[heldout][listed.papers].all(axis=1), "is on the wrong side of heldout_from_year")
        listed.require(places[heldout][listed.papers].all(axis=1), "mixes held-out and training papers")
        if arm.together:
            _check_labels(dataset, sources, listed, config.repeats)
            labelled += listed.papers[:, 1:].size
        if name in alike and not np.array_equal(texts.setdefault(heldout, listed.texts()), listed.texts()):
            raise _fault(listed.file, "its texts are not those of the other arms")
        tokenised += _check_tokens(dataset, sources, listed, samples)
    yield f"{labelled:,} pairs agree with the citation graph"
    yield f"so do the {_check_scored(dataset, corpus, scored & sides[True]):,} pairs that are scored"
    if queries := _check_rankings(dataset, corpus, scored & sides[True]):
        yield f"so do the candidates of the {queries:,} papers whose references are ranked"
    yield "no training sample holds a held-out, excluded or filtered paper"
    if len(alike) > 1:
        yield f"{' and '.join(alike)} hold the same texts, the same number of times"
    yield f"{tokenised:,} samples have the ids of their whole text"


def _check_scored(dataset: Dataset, corpus: Corpus, scored: np.ndarray) -> int:
    """The pairs that `eval` asks about are in no arm."""
    pairs, file = dataset.heldout_pairs(), dataset.path / HELDOUT / "pairs.parquet"
    first, second = (_nodes(corpus, pairs[name]) for name in PLACES[:2])
    _require(file, (first >= 0) & (second >= 0) & scored[first] & scored[second], "pair {} is not held out")
    linked = _cites(corpus, first, second) | _cites(corpus, second, first)
    _require(file, linked == pairs["linked"].to_numpy(), "pair {} has a label that the graph contradicts")
    return len(pairs)


def _check_rankings(dataset: Dataset, corpus: Corpus, scored: np.ndarray) -> int:
    rankings, file = dataset.heldout_rankings(), dataset.path / HELDOUT / "rankings.parquet"
    if not len(rankings):
        return 0
    queries, papers = _nodes(corpus, rankings["query"]), _nodes(corpus, dataset.heldout_candidates()["id"])
    _require(file, (queries >= 0) & scored[queries], "query {} is not held out")
    for column, is_cited in (("cited", True), ("others", False)):
        candidates = papers[np.array(rankings[column].to_pylist())]
        _require(file, (candidates >= 0).all(axis=1), "query {} names a paper that the corpus lacks")
        pairs = np.repeat(queries, candidates.shape[1]), candidates.ravel()
        forward, backward = _cites(corpus, *pairs), _cites(corpus, *pairs[::-1])
        true = (forward if is_cited else ~forward & ~backward).reshape(candidates.shape)
        _require(file, true.all(axis=1), "query {} has a candidate that the graph contradicts")
    return len(rankings)


def _check_rows(dataset: Dataset, arm: str, heldout: bool) -> None:
    index, file = dataset.index(arm, heldout), dataset.path / f"{stem(arm, heldout)}.idx"
    offsets = index.token_offsets()
    ends = offsets[-1], index.bounds[0], index.bounds[-1]
    if ends != (len(dataset.tokens(arm, heldout)), 0, len(index.lengths)):
        raise _fault(file, "does not cover its .bin")
    row_tokens = np.diff(offsets[index.bounds])
    _require(file, (row_tokens > 0) & (row_tokens <= dataset.row_tokens), "row {} is empty or too long")
    if (borrowed := dataset.borrowed(arm, heldout)) is not None:
        file = file.with_suffix(f".{BORROWED}")
        if len(borrowed) != len(index.lengths):
            raise _fault(file, "does not list the samples of its .idx")
        _require(file, borrowed[index.bounds[:-1]] == 0, "row {} borrows tokens from another row")
        leads = np.flatnonzero(borrowed == 0)[np.cumsum(borrowed == 0) - 1]
        _require(file, (borrowed >= 0) & (borrowed <= index.lengths[leads]), "sample {} borrows too much")


def _read_listed(dataset: Dataset, sources: Sources, arm: Arm, heldout: bool) -> _Listed:
    table = dataset.samples(arm.name, heldout)
    assert table is not None
    names = [name for name in PLACES if name in table.column_names] if arm.together else ["paper"]
    papers = np.column_stack([_nodes(sources.corpus, table[name]) for name in names])
    kept = np.column_stack([table[f"{name}_bytes"].fill_null(-1) for name in names])
    numbers = papers.copy()
    if "passage" in table.column_names:
        passages = table["passage"].fill_null(-1).to_numpy()
        numbers[passages >= 0, 0] = passages[passages >= 0] + sources.corpus.papers
    file = dataset.path / f"{stem(arm.name, heldout)}.parquet"
    listed = _Listed(arm, heldout, file, table, papers, numbers, kept, dataset.borrowed(arm.name, heldout))
    if len(table) != len(dataset.index(arm.name, heldout).lengths):
        raise _fault(listed.file, "does not list the samples of its .idx")
    listed.require((papers >= 0).all(axis=1), "names a paper that the corpus lacks")
    listed.require(sources.papers_of(numbers[:, 0]) == papers[:, 0], "has a passage from another paper")
    return listed


def _check_labels(dataset: Dataset, sources: Sources, listed: _Listed, repeats: bool) -> None:
    corpus, template = sources.corpus, dataset.template
    linked = listed.where("kind", "linked")
    first_cites = np.array(listed.table["first_cites"].fill_null(False))
    true = np.ones(len(linked), bool)
    for first, second in itertools.pairwise(listed.papers.T):
        forward, backward = _cites(corpus, first, second), _cites(corpus, second, first)
        apart = ~forward & ~backward & (first != second)
        true &= np.where(linked, np.where(first_cites, forward, backward), apart)
    passages = np.flatnonzero(linked & (listed.sources[:, 0] >= corpus.papers))
    if len(passages):
        true[passages] &= (
            sources.passage_links[listed.sources[passages, 0] - corpus.papers, 1] == second[passages]
        )
    if listed.arm.labelled:
        unlinked = listed.where("label", template.unlinked) | listed.where("label", template.related or "")
        directed = [listed.where("label", template.label(True, cites)) for cites in (True, False)]
        true &= np.where(linked, np.where(first_cites, *directed), unlinked)
    listed.require(true, "has a label that the citation graph contradicts")
    if not repeats:
        rows = np.where(
            listed.sources[:, :1] < listed.sources[:, -1:], listed.sources, listed.sources[:, ::-1]
        )
        order, once = np.lexsort(rows.T), np.ones(len(linked), bool)
        once[order[1:]] = np.diff(rows[order], axis=0).any(axis=1)
        listed.require(once, "repeats an earlier pair")


def _check_tokens(dataset: Dataset, sources: Sources, listed: _Listed, samples: int | None) -> int:
    tokenizer, part = dataset.tokenizer, (listed.arm.name, listed.heldout)
    stored = dataset.whole_samples(*part)
    spans = (
        dataset.label_spans(*part) if f"{stem(*part)}.{LABEL_SPANS}" in dataset.manifest["files"] else None
    )
    chosen = np.arange(len(listed.table)) if samples is None else spread(len(listed.table), samples)
    right, placed = np.ones((2, len(listed.table)), bool)
    with progress(f"tokenising {stem(*part)} again", len(chosen)) as advance:
        for start in range(0, len(chosen), _CHUNK_SAMPLES):
            numbers = chosen[start : start + _CHUNK_SAMPLES]
            whole = sources.texts(listed.sources[numbers].ravel()).to_pylist()
            kept = listed.kept_bytes[numbers].ravel()
            texts = [
                t if n < 0 else t.encode()[:n].decode(errors="replace")
                for t, n in zip(whole, kept, strict=True)
            ]
            if listed.arm.together:
                labels = [row.get("label") for row in listed.table.take(numbers).to_pylist()]
                size = listed.sources.shape[1]
                chains = [(texts[size * at : size * (at + 1)], label) for at, label in enumerate(labels)]
                texts = [dataset.template.chain(*chain) for chain in chains]
                if spans is not None:
                    found = find_labels(tokenizer.reference, dataset.template, chains)
                    placed[numbers] = (found + len(tokenizer.begin_ids) == spans[numbers]).all(axis=(1, 2))
            for number, ids in zip(
                numbers, map(tokenizer.sample, tokenizer.reference.ids(texts)), strict=True
            ):
                right[number] = np.array_equal(stored[number], ids)
            advance(len(numbers))
    listed.require(right, "does not have the ids of its text")
    listed.require(placed, "does not have its labels where the dataset says")
    return len(chosen)


def _nodes(corpus: Corpus, ids: pa.ChunkedArray) -> np.ndarray:
    return corpus.find(ids.cast(pa.string()).combine_chunks()) if len(ids) else np.empty(0, np.int64)


def _cites(corpus: Corpus, citing: np.ndarray, cited: np.ndarray) -> np.ndarray:
    """A binary search of each paper's references, all in step."""
    low, high = corpus.offsets[citing], corpus.offsets[citing + 1]
    found = np.zeros(len(citing), bool)
    open_ = np.flatnonzero(low < high)
    while len(open_):
        middle = (low[open_] + high[open_]) // 2
        seen = corpus.targets[middle]
        found[open_] |= seen == cited[open_]
        low[open_] = np.where(seen <= cited[open_], middle + 1, low[open_])
        high[open_] = np.where(seen >= cited[open_], middle, high[open_])
        open_ = open_[low[open_] < high[open_]]
    return found


def _require(file: Path, right: ArrayLike, fault: str) -> None:
    if not np.all(right):
        raise _fault(file, fault.format(np.argmin(right)))


def _fault(file: Path, fault: str) -> DamagedError:
    return DamagedError(f"{file}: {fault}; build the dataset again")
