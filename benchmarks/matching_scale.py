"""Time and memory of matching on a generated corpus, which is written first if the folder lacks one.

python benchmarks/matching_scale.py FOLDER [--papers N] [--pairs N]
"""

import argparse
import json
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np
from synthetic_bulk import write_synthetic_corpus

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.config import MatchConfig
from cite_megatron.dataset.pairs.matching import Matcher
from cite_megatron.workers import worker_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--papers", type=int, default=20_000_000)
    parser.add_argument("--pairs", type=int, default=2_000_000)
    parser.add_argument("--words", type=int, default=180, help="in an abstract")
    arguments = parser.parse_args()

    if not (arguments.folder / "manifest.json").exists():
        # In a process of its own, so that its memory is not counted.
        writer = multiprocessing.Process(
            target=write_synthetic_corpus,
            args=(arguments.folder, arguments.papers, 5 * arguments.papers, 0),
            kwargs={"words": arguments.words},
        )
        writer.start()
        writer.join()

    corpus = Corpus.open(arguments.folder)
    rng = np.random.default_rng(0)
    edges = rng.choice(corpus.edges, arguments.pairs, replace=False)
    citing = corpus.offsets.searchsorted(edges, "right") - 1
    linked = np.column_stack([citing, corpus.targets[edges]]).astype(np.uint32)
    threads = worker_count(None)

    started = time.perf_counter()
    matcher = Matcher(corpus, MatchConfig(), threads)
    indexed = time.perf_counter()
    matched = matcher.match(linked, np.ones(corpus.papers, bool), seed=0)
    finished = time.perf_counter()

    uniform = rng.integers(corpus.papers, size=linked.shape, dtype=np.uint32)
    figures = {
        "papers": corpus.papers,
        "pairs": len(matched),
        "threads": threads,
        "seconds_reading_vectors": round(indexed - started, 1),
        "seconds_matching": round(finished - indexed, 1),
        "seconds": round(finished - started, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        "auc": matcher.summary(linked, matched, uniform)["auc"],
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
