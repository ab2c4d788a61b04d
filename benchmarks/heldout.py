"""Measures what a hold-out costs training, what it gives the probes, and how it stands as a corpus grows."""

import argparse
import time

import numpy as np

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.pairs.draws import subseed
from cite_megatron.dataset.pairs.heldout import MAX_SHARE, choose_heldout, edges_among, mask_of
from cite_megatron.dataset.sources import Sources
from cite_megatron.dataset.template import Template


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=1000, help="the setting heldout_pairs")
    options = parser.parse_args()
    corpus = Corpus.open(options.corpus)
    sources, everyone = Sources(corpus, Template()), np.ones(corpus.papers, bool)
    made = np.diff(corpus.offsets)
    hubs = np.argsort(np.bincount(corpus.targets, minlength=corpus.papers))[-10:]
    years = np.concatenate([shard.read(["year"])["year"].fill_null(0) for shard in corpus.shards])
    age = np.argsort(np.argsort(years, kind="stable"))

    def choose(usable: np.ndarray, seed: int) -> list[np.ndarray]:
        shares = choose_heldout(sources, usable, options.pairs, MAX_SHARE, subseed(seed, "held-out papers"))
        return [share.papers for share in shares]

    def lost(papers: np.ndarray) -> float:
        held = mask_of(corpus, papers)
        return 100 * np.mean(np.repeat(held, made) | held[corpus.targets])

    def links(papers: np.ndarray) -> np.ndarray:
        return np.unique(np.sort(edges_among(corpus, np.sort(papers)), axis=1), axis=0)

    def measure(seed: int) -> dict[str, float]:
        random, start = np.random.default_rng(seed), time.perf_counter()
        scored, watched = choose(everyone, seed)
        seconds, held = time.perf_counter() - start, np.concatenate([scored, watched])
        earlier = {
            "one paper": np.arange(corpus.papers) != random.integers(corpus.papers),
            "the newest tenth": age < 0.9 * corpus.papers,
            "a random tenth": random.random(corpus.papers) < 0.9,
        }
        return {
            "seconds": seconds,
            "papers held out": len(held),
            "% of citations lost": lost(held),
            "% lost by as many random papers": lost(random.choice(corpus.papers, len(held), replace=False)),
            "of the ten most cited": np.isin(hubs, held).sum(),
            "scored links": len(links(scored)),
            "scored papers with two links": np.count_nonzero(np.bincount(links(scored).ravel()) > 1),
            "watched links": len(links(watched)),
            **{
                f"% held out before {name} came": 100
                * np.isin(held[there[held]], np.concatenate(choose(there, seed))).mean()
                for name, there in earlier.items()
            },
        }

    figures = [measure(seed) for seed in range(options.seeds)]
    print(f"{corpus.papers:,} papers, {corpus.edges:,} citations: seed 0; then mean, least and most")
    for name in figures[0]:
        values = np.array([each[name] for each in figures], float)
        print(
            f"{name:<45}"
            + "".join(f"{x:>11.2f}" for x in (values[0], values.mean(), *np.sort(values)[[0, -1]]))
        )


if __name__ == "__main__":
    main()
