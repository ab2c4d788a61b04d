"""Draws pairs that share their first papers; csrc/partner_sampler.hpp says how the linked ones are drawn.

Each first paper gets unlinked partners in proportion to its linked ones, so that it tells nothing of a label.
"""

import math

import numpy as np

from cite_megatron._native.samples import sample_stars, sample_strangers
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.pairs.draws import Draws, subseed


def draw_stars(draws: Draws, allowed: np.ndarray, count: int, config: BuildConfig) -> np.ndarray:
    """(first, second, whether the first cites) for `count` citations, or for all if there are fewer."""
    size = max(1, math.floor(round(config.partners * config.linked_share, 6)))
    graph, seed = (draws.corpus.offsets, draws.corpus.targets), subseed(config.seed, "linked")
    return sample_stars(*graph, allowed, count, size, seed, draws.threads).astype(np.int64)


def draw_strangers(draws: Draws, allowed: np.ndarray, firsts: np.ndarray, config: BuildConfig) -> np.ndarray:
    """An unlinked pair for each of these first papers, while it has a stranger left."""
    graph, papers = (draws.corpus.offsets, draws.corpus.targets), np.flatnonzero(allowed).astype(np.uint32)
    seed = subseed(config.seed, "strangers")
    return sample_strangers(*graph, firsts.astype(np.uint32), papers, seed).astype(np.int64)


def in_proportion(linked: np.ndarray, count: int, repeats: bool) -> np.ndarray:
    """`count` of the linked pairs, evenly spread. With `repeats`, only as many as one round of them needs."""
    if repeats:
        distinct = len(np.unique(linked, axis=0))
        linked, count = linked[:distinct], math.ceil(count * distinct / len(linked))
    return linked[(2 * np.arange(count) + 1) * len(linked) // max(2 * count, 1)]
