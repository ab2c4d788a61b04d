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

from cite_megatron.cache import cache_folder
from cite_megatron.dataset.config import MAX_PAIRS, BuildConfig
from cite_megatron.dataset.inputs import Inputs, open_corpus
from cite_megatron.dataset.pairs.chains import training_draws
from cite_megatron.dataset.pairs.draws import Draws, subseed
from cite_megatron.dataset.pairs.exclusions import find_excluded
from cite_megatron.dataset.pairs.plan import PairPlan, plan_pairs
from cite_megatron.dataset.pairs.selection import filter_papers
from cite_megatron.dataset.sources import Sources
from cite_megatron.dataset.store.heldout import write_heldout
from cite_megatron.dataset.store.reader import stem
from cite_megatron.dataset.store.writer import DatasetWriter
from cite_megatron.dataset.tokens.cache import TokenCache
from cite_megatron.dataset.tokens.composer import Composer
from cite_megatron.dataset.tokens.encoder import Encoder, import_fast_library
from cite_megatron.dataset.tokens.exactness import find_fault
from cite_megatron.dataset.tokens.reference import Reference, open_reference
from cite_megatron.dataset.tokens.samples import Samples, Split
from cite_megatron.dataset.tokens.texts import Texts
from cite_megatron.dataset.tokens.tokenizer import loading_tokenizer
from cite_megatron.errors import SettingsError, UnsupportedError
from cite_megatron.progress import log, progress
from cite_megatron.results import read_manifest, staged
from cite_megatron.workers import worker_count

_PILOT_PAIRS = 512  # of each label; their mean length is within about 1% of the whole's


@dataclass(frozen=True)
class _Composed:
    composer: Composer
    training: Split
    heldout: Split
    arms: dict[str, Samples]  # by the name of their files


def build_dataset(
    inputs: Inputs,
    output: str | Path,
    config: BuildConfig,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Writes the dataset at `output`, from a corpus folder or from input files, and returns its manifest."""
    threads, cache = worker_count(workers), cache_folder(config.cache)
    with staged(Path(output), "dataset") as folder, loading_tokenizer(config.tokenizer, cache) as loading:
        corpus = open_corpus(inputs, cache, workers, scheduler)
        sources = Sources(corpus, config.applied_template)
        excluded, exclusions = find_excluded(corpus, config.exclude, config.keep_pubmedqa)
        usable = filter_papers(corpus, config, threads)
        filtered = corpus.papers - int(np.count_nonzero(usable))
        usable[excluded] = False

        import_fast_library()
        tokenizer = loading.result()
        with open_reference(tokenizer, threads) as reference:
            encoder = Encoder.fastest(tokenizer, parallel=threads > 1)
            draws = Draws(sources, config.form, threads)
            pairs = int(config.pairs or _estimate_pairs(draws, usable, encoder, config))
            while True:
                plan = plan_pairs(draws, usable, config, pairs, _spare_pairs(pairs, config))
                composed = _compose_exactly(
                    plan, sources, encoder, reference, config, folder, threads, scheduler
                )
                lengths = composed.training.aware.runs.sample_lengths()
                if lengths.sum(dtype=np.int64) >= int(config.tokens or 0):
                    break
                pairs = max(pairs + 1, math.ceil(int(config.tokens or 0) / lengths.mean()))

        texts = composed.composer.texts
        writer = DatasetWriter(folder, tokenizer, config.row_tokens, config.seed)
        with _writing_arms(writer, texts, composed.arms, threads):
            heldout = write_heldout(writer, texts, composed.heldout, plan.heldout_papers)
        if len(excluded):
            writer.write_table("excluded", pa.table({"id": sources.ids(excluded)}))
        settings = {**config.recorded(), "exclude": [Path(file).name for file in config.exclude]}
        body = {
            "corpus": {"fingerprint": corpus.fingerprint, "papers": corpus.papers, "edges": corpus.edges},
            "settings": settings,
            "template": sources.template.recorded(),
            "encoding": {"fast_library": texts.encoder.fast, "spliced": composed.composer.splice},
            "filtered_papers": filtered,
            "excluded": exclusions,
            "training": composed.training.counts(),
            "heldout": heldout,
            **({"similarity": plan.similarity} if plan.similarity else {}),
        }
        writer.finish(config.tokenizer, config.arms, body)
    return read_manifest(Path(output))


def _spare_pairs(pairs: int, config: BuildConfig) -> int:
    """Drawn in case pairs turn out shorter than was estimated, which spares a second attempt."""
    return 0 if config.tokens is None else math.ceil(0.06 * pairs + 4 * math.sqrt(pairs))


def _estimate_pairs(draws: Draws, usable: np.ndarray, encoder: Encoder, config: BuildConfig) -> int:
    """How many pairs give `config.tokens`, going by a pilot draw."""
    template, seed = draws.sources.template, subseed(config.seed, "pilot")
    draws = training_draws(draws, size := config.papers_per_sample)
    pilots = [
        (draws.linked(usable, _PILOT_PAIRS, seed), template.linked, config.linked_share),
        (draws.unlinked(usable, _PILOT_PAIRS, seed), template.unlinked, 1 - config.linked_share),
    ]
    mean = 0.0
    for pairs, label, share in pilots:
        if len(pairs) == 0:  # planning says why, if they are needed
            continue
        texts = draws.sources.texts(pairs.ravel()).to_pylist()
        samples = [template.chain(texts[start : start + size], label) for start in range(0, len(texts), size)]
        mean += share * np.mean([min(len(ids), config.row_tokens) for ids in encoder.sample_ids(samples)])
    needed = math.ceil(int(config.tokens or 0) / mean) if mean else 2
    if needed > MAX_PAIRS:
        raise SettingsError(f"tokens is {config.tokens:,}, which is over {MAX_PAIRS:,} pairs; ask for fewer")
    return needed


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
        composed = _compose(plan, Composer(texts, splice), cache, config)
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
    training_slots, heldout_slots = composer.texts.load([plan.training.all(), plan.heldout.all()], cache)
    training = Split(composer, plan.training, training_slots, config)
    heldout = Split(composer, plan.heldout, heldout_slots, config)
    if config.tokens is not None:
        training.trim(int(config.tokens), config.linked_share)
    arms: dict[str, Samples] = {arm.name: training.arm(arm) for arm in config.written_arms}
    if len(heldout.aware):
        arms |= {stem(arm.name, heldout=True): heldout.arm(arm) for arm in config.written_arms}
    return _Composed(composer, training, heldout, arms)


@contextmanager
def _writing_arms(
    writer: DatasetWriter, texts: Texts, arms: dict[str, Samples], threads: int
) -> Iterator[None]:
    """While the block runs. A thread to an arm, since the kernel takes one write to a file at a time."""
    at_once = min(threads, sum("/" not in name for name in arms))

    def write(name: str) -> None:
        samples = arms[name]
        order, index = writer.pack(samples.runs)
        writer.write_rows(name, texts.pools, samples.runs, order, index, threads // at_once, advance)
        writer.write_table(name, samples.table(order))

    with (
        progress("writing samples", sum(map(len, arms.values()))) as advance,
        ThreadPoolExecutor(at_once) as pool,
    ):
        written = pool.map(write, arms)
        yield
        list(written)
