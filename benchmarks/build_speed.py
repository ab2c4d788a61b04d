"""Times `build`, cold and warm, beside Megatron's route, a do-it-yourself one, and only writing the bytes.

The abstracts are those of the real PubMed files given. They are repeated under new ids, with random
citations, until the corpus is so large that a paper is seldom drawn twice, as with all of PubMed.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import build_peers
import numpy as np
import pyarrow as pa
from build_timing import Timing, build, only_write, run, total_tokens

from cite_megatron.corpus.batches import PAPER_SCHEMA, Batch
from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.merge.parts import write_part
from cite_megatron.corpus.merge.write import merge_parts
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.folders.results import locked, publish
from cite_megatron.workers import open_executor, worker_count

_PAPERS_PER_PAIR = 6  # 4 million pairs from PubMed's 25 million abstracts
_SHARD_PAPERS = 25_000
_REFERENCES = 5
_MEGATRON_PAIRS = 5_000
_SMALL_PAIRS, _SMALL_PAPERS = 20, 50_000


def make_corpus(inputs: list[str], papers: int, work: Path) -> Corpus:
    folder = work / f"corpus-{papers}"
    if not (folder / "manifest.json").exists():
        ingest(inputs, work / "real", replace=True)
        real = Corpus.open(work / "real")
        records = real.take(np.arange(real.papers), PAPER_SCHEMA.names).combine_chunks()
        print(f"repeating {real.papers:,} real abstracts")
        with locked(folder, "corpus"), publish(folder) as partial, open_executor(1) as executor:
            part = write_part(partial / "part", _repeated(records, papers), keep_retracted=False)
            merge_parts([part], partial, {"keep_retracted": False, "inputs": []}, executor, 1)
    return Corpus.open(folder)


def _repeated(records: pa.Table, papers: int) -> Iterator[Batch]:
    rng = np.random.default_rng(0)
    for start in range(0, papers, _SHARD_PAPERS):
        nodes = np.arange(start, min(start + _SHARD_PAPERS, papers))
        cited = rng.integers(1, papers + 1, _REFERENCES * len(nodes), np.uint64)
        own = {
            "id": pa.array(nodes + 1).cast(pa.string()),
            "references": pa.ListArray.from_arrays(_REFERENCES * np.arange(len(nodes) + 1), cited),
            "version": np.ones(len(nodes), np.uint16),
            **dict.fromkeys(("retracted", "deletion"), np.zeros(len(nodes), bool)),
        }
        yield Batch(
            pa.table({**{n: records[n].take(nodes % len(records)) for n in PAPER_SCHEMA.names}, **own})
        )


def time_peers(corpus: Corpus, tokenizer: str, work: Path) -> tuple[Timing, float]:
    """On the pairs of work/dataset: the do-it-yourself route, and the tokens a second of Megatron's."""
    dataset, output = Dataset.open(work / "dataset"), work / "peers"
    table = dataset.samples("aware")
    assert table is not None
    nodes = [table[side].cast(pa.int64()).to_numpy() - 1 for side in ("first", "second")]
    pairs = np.column_stack([*nodes, table["first_cites"].is_valid()])
    print(f"a drawn abstract is drawn {2 * len(pairs) / len(np.unique(nodes)):.2f} times on average")
    output.mkdir(exist_ok=True)
    np.save(output / "pairs.npy", pairs)
    names = dataset.tokenizer.specials
    begin = "".join(names[str(id)] for id in dataset.tokenizer.begin_ids)
    specials = begin, names[str(dataset.tokenizer.end_id)], dataset.tokenizer.dtype.name
    (output / "specials.json").write_text(json.dumps(specials))
    shutil.rmtree(dataset.path)  # to spare the disk
    by_hand = run(build_peers.__file__, corpus.path, tokenizer, output / "pairs.npy", output)
    share = (output / "aware.bin").stat().st_size / dataset.manifest["files"]["aware.bin"]["bytes"]
    print(f"the do-it-yourself route wrote {share:.2%} as many tokens")

    some = pairs[:_MEGATRON_PAIRS]
    first, second = (corpus.take(some[:, side], ["text"])["text"].to_pylist() for side in (0, 1))
    texts = list(zip(first, second, some[:, 2].tolist(), strict=True))
    megatron = build_peers.megatron_tokens_per_second(tokenizer, texts, worker_count(None), output)
    shutil.rmtree(output)
    return by_hand, megatron


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", help="real PubMed files")
    parser.add_argument("--tokenizer", required=True, help="a model's folder")
    parser.add_argument("--pairs", type=int, default=1_000_000)
    parser.add_argument("--work", type=Path, required=True, help="a scratch folder; the corpus is kept there")
    options = parser.parse_args()
    corpus = make_corpus(options.inputs, _PAPERS_PER_PAIR * options.pairs, options.work)

    corpus.verify()
    for shard in corpus.shards:  # or the route that runs first would fetch the corpus from disk for the rest
        shard.read(["id"])
    # Not timed: a virtual machine makes whatever runs first pay for touching fresh memory.
    build(corpus.path, options.tokenizer, options.pairs, options.work, cold=True)
    chains, of_chains = build(
        corpus.path, options.tokenizer, options.pairs // 2, options.work, True, "papers_per_sample=4"
    )
    cold, manifest = build(corpus.path, options.tokenizer, options.pairs, options.work, cold=True)
    warm, _ = build(corpus.path, options.tokenizer, options.pairs, options.work, cold=False)
    shutil.rmtree(options.work / "cache")
    by_hand, megatron = time_peers(corpus, options.tokenizer, options.work)
    plain, streamed = only_write(manifest, options.work)

    small = make_corpus(options.inputs, _SMALL_PAPERS, options.work).path
    tiny = [build(small, options.tokenizer, _SMALL_PAIRS, options.work, cold)[0] for cold in (True, False)]

    tokens = total_tokens(manifest)
    print(f"{options.pairs:,} pairs, {tokens:,} tokens in both arms, {worker_count(None)} cores")
    rows = {
        f"Megatron's route (from {_MEGATRON_PAIRS:,} pairs)": tokens / megatron,
        f"do it yourself ({by_hand.peak_gb:.1f} GB)": by_hand.seconds,
        f"build, cold ({cold.peak_gb:.1f} GB)": cold.seconds,
        f"build, warm ({warm.peak_gb:.1f} GB)": warm.seconds,
        "only writing": plain,
        "only writing, streamed": streamed,
    }
    for name, seconds in rows.items():
        print(f"{name:<42}{seconds:>9.1f} s{tokens / seconds / 1e6:>10.2f} million tokens/s")
    print(f"cold: {tokens / megatron / cold.seconds:.0f} times Megatron's route")
    print(f"cold: {by_hand.seconds / cold.seconds:.2f} times the do-it-yourself route")
    print(f"warm: {plain / warm.seconds:.2f} of only writing, {streamed / warm.seconds:.2f} of it streamed")
    cost = chains.seconds / total_tokens(of_chains) / (cold.seconds / tokens)
    print(f"chains of four, cold: {chains.seconds:.1f} s, {cost:.2f} times the cost of a token in pairs")
    for state, timing in zip(("cold", "warm"), tiny, strict=True):
        print(f"{_SMALL_PAIRS} pairs from {_SMALL_PAPERS:,} papers, {state}: {timing.seconds:.1f} s")


if __name__ == "__main__":
    main()
