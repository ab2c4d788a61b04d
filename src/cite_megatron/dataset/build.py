"""Builds a dataset: draws the pairs, tokenises their papers, splices each arm's samples and packs them."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron.dataset.columns import Strings, as_strings, sizes, slices
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.earlier import stays
from cite_megatron.dataset.identities import write_identities
from cite_megatron.dataset.pairs.draws import Draws
from cite_megatron.dataset.pairs.eligible import filter_papers, find_excluded
from cite_megatron.dataset.pairs.heldout import edges_among
from cite_megatron.dataset.pairs.plan import PairPlan, with_matches
from cite_megatron.dataset.rankings import write_rankings
from cite_megatron.dataset.size import Demand
from cite_megatron.dataset.sources import Inputs, Sources, open_corpus, write_papers
from cite_megatron.dataset.store.reader import (
    HELDOUT,
    HELDOUT_EDGES,
    HELDOUT_PAIRS,
    HELDOUT_PAPERS,
    HELDOUT_TRIALS,
    LABEL_SPANS,
    WATCHED,
    in_turn,
    stem,
)
from cite_megatron.dataset.store.writer import DatasetWriter
from cite_megatron.dataset.tokens.cache import TokenCache
from cite_megatron.dataset.tokens.composer import Composer
from cite_megatron.dataset.tokens.encoder import Encoder, import_fast_library
from cite_megatron.dataset.tokens.reference import Reference
from cite_megatron.dataset.tokens.samples import KINDS, LINKED, Samples, Split, find_fault
from cite_megatron.dataset.tokens.sharing import SharingSplit
from cite_megatron.dataset.tokens.texts import WHOLE, Texts
from cite_megatron.dataset.tokens.tokenizer import Tokenizer, loading_tokenizer
from cite_megatron.errors import UnsupportedError
from cite_megatron.folders.cache import cache_folder
from cite_megatron.folders.results import locked, publish, read_manifest
from cite_megatron.progress import log, progress
from cite_megatron.workers import worker_count


@dataclass(frozen=True)
class _Opened:
    """What a build reads, and which of its papers it may use."""

    draws: Draws
    tokenizer: Tokenizer
    usable: np.ndarray
    filtered: int
    excluded: np.ndarray
    exclusions: dict[str, Any]


@dataclass(frozen=True)
class _Composed:
    composer: Composer
    training: Split
    scored: Split
    watched: Split
    arms: dict[str, Samples]  # by the name of their files


def build_dataset(
    inputs: Inputs,
    output: str | Path,
    config: BuildConfig,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    replace: bool = False,
) -> dict[str, Any]:
    """Writes the dataset at `output`, from a corpus folder or from input files, and returns its manifest.

    A dataset there that a run may still need stays, unless `replace` is set.
    """
    output = Path(output)
    with locked(output, "dataset", replace=True):
        opened = _open(inputs, config, workers, scheduler)
        if replace or not stays(output, config, opened.draws.corpus, opened.tokenizer.fingerprint):
            with publish(output) as folder:
                _write(opened, config, folder, output, scheduler)
    return read_manifest(output)


def check_build(
    inputs: Inputs, config: BuildConfig, output: str | Path | None = None, workers: int | None = None
) -> None:
    """Raises as `build_dataset` would if the corpus, the memory or the disk at `output` cannot give this."""
    opened = _open(inputs, config, workers, None)
    demand = Demand(opened.draws, opened.usable, Encoder(opened.tokenizer, fast=False), config)
    demand.plan(demand.pairs(), None if output is None else Path(output))


def _write_heldout(
    writer: DatasetWriter, texts: Texts, plan: PairPlan, scored: Split, watched: Split
) -> dict[str, Any]:
    """With their text, so that evaluation needs no corpus. Returns the counts for the manifest."""
    corpus, template = texts.sources.corpus, texts.sources.template
    nodes = np.union1d(plan.scored.papers, plan.watched.papers)
    papers = corpus.take(nodes, ["id", "title", "text"])
    written = write_papers(template, papers)
    edges = edges_among(corpus, nodes)
    table = pa.table([papers["id"], papers["title"], written], schema=HELDOUT_PAPERS)
    tables = {
        "papers": table.append_column(WATCHED, pa.array(np.isin(nodes, plan.watched.papers))),
        "edges": pa.table(list(edges.T), schema=HELDOUT_EDGES),
        "pairs": _pairs_table(texts, scored.pairs, nodes, written),
        "trials": _label_trials(texts, _pairs_table(texts, watched.aware, nodes, written), writer.row_tokens),
    }
    for name, table in tables.items():
        writer.write_table(f"{HELDOUT}/{name}", table)
    kinds = np.bincount(scored.pairs.kinds, minlength=len(KINDS)).tolist()
    return {
        "reserved": plan.reserved,
        "papers": len(nodes),
        "edges": len(edges),
        "pairs": len(scored.aware),
        **dict(zip(KINDS, kinds, strict=True)),
        WATCHED: {"papers": len(plan.watched.papers), "pairs": len(watched.aware)},
    }


def _open(inputs: Inputs, config: BuildConfig, workers: int | None, scheduler: str | None) -> _Opened:
    threads, cache = worker_count(workers), cache_folder(config.cache)
    with loading_tokenizer(config.tokenizer, cache) as loading:
        corpus = open_corpus(inputs, cache, workers, scheduler)
        excluded, exclusions = find_excluded(corpus, config.exclude, config.keep_pubmedqa)
        usable = filter_papers(corpus, config, threads)
        filtered = corpus.papers - int(np.count_nonzero(usable))
        usable[excluded] = False
        import_fast_library()
        tokenizer = loading.result()
    draws = Draws(Sources(corpus, config.applied_template), config.form, threads)
    return _Opened(draws, tokenizer, usable, filtered, excluded, exclusions)


def _write(opened: _Opened, config: BuildConfig, folder: Path, output: Path, scheduler: str | None) -> None:
    draws, tokens = opened.draws, int(config.tokens or 0)
    sources, corpus, threads = draws.sources, draws.corpus, draws.threads
    with opened.tokenizer.reference.loading(threads) as reference:
        encoder = Encoder.fastest(opened.tokenizer, parallel=threads > 1)
        demand = Demand(draws, opened.usable, encoder, config)
        pairs = demand.pairs()
        while True:
            plan = demand.plan(pairs, output)
            plan = with_matches(plan, draws, config) if config.matches else plan
            composed = _compose_exactly(plan, sources, encoder, reference, config, folder, threads, scheduler)
            if (found := composed.training.tokens) >= tokens:
                break
            pairs = max(pairs + 1, math.ceil(tokens / (found / len(composed.training.aware))))
        spans = {name: samples.label_spans(reference) for name, samples in composed.arms.items()}

    texts = composed.composer.texts
    writer = DatasetWriter(folder, opened.tokenizer, config.row_tokens, config.seed)
    with _writing_arms(writer, texts, composed.arms, spans, threads):
        heldout = _write_heldout(writer, texts, plan, composed.scored, composed.watched)
        heldout["rankings"] = write_rankings(writer, draws, plan, config)
        trained = {arm: sources.papers_of(texts.source[composed.arms[arm].slots]) for arm in config.arms}
        held = np.concatenate([plan.scored.papers, plan.watched.papers])
        identities = write_identities(writer.path, corpus, trained, held, threads)
    if len(opened.excluded):
        writer.write_table("excluded", pa.table({"id": sources.ids(opened.excluded)}))
    body = {
        "corpus": {"fingerprint": corpus.fingerprint, "papers": corpus.papers, "edges": corpus.edges},
        "settings": {**config.recorded(), "exclude": [Path(file).name for file in config.exclude]},
        "template": sources.template.recorded(),
        "encoding": {"fast_library": texts.encoder.fast, "spliced": composed.composer.splice},
        "filtered_papers": opened.filtered,
        "excluded": opened.exclusions,
        "training": composed.training.counts(),
        "heldout": heldout,
        "identities": identities,
        **({"similarity": plan.similarity} if plan.similarity else {}),
    }
    writer.finish(config.tokenizer, config.arms, body)


def _compose_exactly(
    plan: PairPlan,
    sources: Sources,
    encoder: Encoder,
    reference: Reference,
    config: BuildConfig,
    scratch: Path,
    threads: int,
    scheduler: str | None,
) -> _Composed:
    """By the fastest way whose ids are right."""
    splice = not encoder.tokenizer.joins_words
    while True:
        if not encoder.fast:
            log.warning(
                "the fast library cannot reproduce this tokenizer, so Hugging Face's slower one is used"
            )
        if not splice:
            log.warning("this tokenizer's ids cannot be spliced exactly, so each sample is tokenised whole")
        texts = Texts(sources, encoder, scratch)
        cache = TokenCache(cache_folder(config.cache), encoder, sources.template, threads, scheduler)
        composed = _compose(plan, Composer(texts, sources.template, splice), cache, config)
        fault = find_fault(texts, (composed.arms[arm] for arm in config.arms), reference)
        if fault is None:
            return composed
        if fault == "library" and encoder.fast:
            encoder = Encoder(encoder.tokenizer, fast=False)
        elif splice:
            splice = False
        else:
            raise UnsupportedError(f"{config.tokenizer}: gives one text different ids each time; use another")


def _compose(plan: PairPlan, composer: Composer, cache: TokenCache, config: BuildConfig) -> _Composed:
    parts = plan.training, plan.scored.pairs, plan.watched.pairs
    slots = composer.texts.load([pairs.all() for pairs in parts], cache)
    training = (SharingSplit if config.partners > 1 else Split)(composer, parts[0], slots[0], config)
    scored, watched = (Split(composer, *each, config) for each in zip(parts[1:], slots[1:], strict=True))
    if config.tokens is not None:
        training.trim(int(config.tokens), config.linked_share)
    arms: dict[str, Samples] = {arm.name: training.arm(arm) for arm in config.written_arms}
    if len(watched.aware):
        arms |= {stem(arm.name, heldout=True): watched.arm(arm) for arm in config.written_arms}
    return _Composed(composer, training, scored, watched, arms)


@contextmanager
def _writing_arms(
    writer: DatasetWriter, texts: Texts, arms: dict[str, Samples], spans: dict[str, Any], threads: int
) -> Iterator[None]:
    """While the block runs. A thread to an arm, since the kernel takes one write to a file at a time."""
    at_once = min(threads, sum("/" not in name for name in arms))

    def write(name: str) -> None:
        samples = arms[name]
        order = writer.write_rows(
            name, texts.pools, samples.runs, threads // at_once, advance, samples.layout
        )
        writer.write_table(name, samples.table(order))
        if spans[name] is not None:
            writer.write_numbers(f"{name}.{LABEL_SPANS}", spans[name][order])

    with (
        progress("writing samples", sum(map(len, arms.values()))) as advance,
        ThreadPoolExecutor(at_once) as pool,
    ):
        written = pool.map(write, arms)
        yield
        list(written)


def _pairs_table(texts: Texts, pairs: Samples, nodes: np.ndarray, written: Strings) -> pa.Table:
    def strings(numbers: np.ndarray) -> Strings:
        sources, kept = texts.source[numbers], texts.kept_bytes(numbers)
        are_papers = np.isin(sources, nodes).all()  # then they have been read already
        whole = written.take(np.searchsorted(nodes, sources)) if are_papers else texts.sources.texts(sources)
        return slices(whole, 0, np.where(kept == WHOLE, sizes(whole), kept))

    linked = pairs.kinds == LINKED
    template = texts.sources.template
    columns = [
        *(texts.ids.take(numbers) for numbers in pairs.slots.T),
        *(strings(numbers) for numbers in pairs.slots.T),
        [KINDS[kind] for kind in pairs.kinds],
        linked,
        pa.array(pairs.first_cites, mask=~linked),
        [template.label(*pair) for pair in zip(linked, pairs.first_cites, strict=True)],
    ]
    return pa.table(columns, schema=HELDOUT_PAIRS)


def _label_trials(texts: Texts, pairs: pa.Table, row_tokens: int) -> pa.Table:
    """A row for each `LabelTrial`."""
    template = texts.sources.template
    half = len(pairs) // 2
    rows = in_turn(pairs[:half].to_pylist(), pairs[half:].to_pylist())
    wholes = []
    for number, pair in enumerate(rows):
        # With directed sentences, an unlinked pair is tried against each direction equally often.
        first_cites = pair["first_cites"] if pair["linked"] else number % 4 == 1
        for label in (template.label(True, first_cites), template.unlinked):
            wholes.append(template.sample(pair["first_text"], pair["second_text"], label))
    bounds, tokens = texts.encoder.encode(as_strings(wholes))
    begin = np.array(texts.encoder.tokenizer.begin_ids, np.int32)
    ids = [np.append(begin, part) for part in np.split(tokens, bounds[1:])[:-1]]
    trials = []
    for pair, linked, unlinked in zip(rows, ids[::2], ids[1::2], strict=True):
        most = min(len(linked), len(unlinked)) - 1  # each way keeps a token of its own
        shared = np.flatnonzero(linked[:most] != unlinked[:most]).min(initial=most)
        if max(len(linked), len(unlinked)) <= row_tokens:
            fields = linked[:shared], linked[shared:], unlinked[shared:], pair["linked"]
            trials.append(dict(zip(HELDOUT_TRIALS.names, fields, strict=True)))
    return pa.Table.from_pylist(trials, HELDOUT_TRIALS)
