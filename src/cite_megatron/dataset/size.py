"""How many pairs a build needs, and whether the corpus, the memory and the disk can give them."""

import bisect
import functools
import math
import resource
from pathlib import Path

import numpy as np
import psutil

from cite_megatron.dataset.config import MAX_PAIRS, BuildConfig
from cite_megatron.dataset.pairs.draws import Draws, linked_count, subseed, training_draws
from cite_megatron.dataset.pairs.plan import PairPlan, TooFewLinks, plan_pairs
from cite_megatron.dataset.tokens.encoder import Encoder
from cite_megatron.errors import InputError
from cite_megatron.host import free_disk_bytes, free_memory_bytes

_PILOT_PAIRS = 512  # of each label; their mean length is within about 1% of the whole's
# What a build's peak of memory grows by, as measured.
_PLACE_BYTES, _PLACE_ARM_BYTES = 90, 30  # for each paper of each sample, and for that in each arm
_TEXT_BYTES = 130  # for each distinct paper
_MATCHER_BYTES = 130  # for each paper of the corpus, beside its terms


class Demand:
    """What one build asks for. A pilot draw tells the length of its samples, if that comes to matter."""

    def __init__(self, draws: Draws, usable: np.ndarray, encoder: Encoder, config: BuildConfig) -> None:
        self._draws, self._usable, self._encoder, self._config = draws, usable, encoder, config

    def pairs(self) -> int:
        """As they were asked for, or about as many as give the tokens."""
        if self._config.tokens is None:
            return int(self._config.pairs or 0)
        return math.ceil(int(self._config.tokens) / self._sample_tokens) if self._sample_tokens else 2

    def plan(self, pairs: int, output: Path | None) -> PairPlan:
        """Draws the pairs, with uniform negatives. What cannot be had is refused before it takes long."""
        config, edges = self._config, self._draws.corpus.edges
        # In case samples turn out shorter than was estimated, which spares a second attempt.
        spare = 0 if config.tokens is None else math.ceil(0.06 * pairs + 4 * math.sqrt(pairs))
        try:
            self._refuse_too_large(pairs + spare, output)
        except InputError:
            # Of two obstacles, name the one that no larger machine removes.
            needed = linked_count(pairs, config.linked_share)
            if config.repeats or config.form == "passages" or needed <= edges or edges == 0:
                raise
            raise self._too_few(TooFewLinks(edges, needed)) from None
        try:
            return plan_pairs(self._draws, self._usable, config, pairs, spare)
        except TooFewLinks as shortage:
            raise self._too_few(shortage) from None

    def _refuse_too_large(self, pairs: int, output: Path | None) -> None:
        config = self._config
        if config.tokens is not None and self.pairs() > MAX_PAIRS:
            raise InputError(f"tokens is {config.tokens:,}, which is over {MAX_PAIRS:,} pairs; ask for fewer")
        free, papers = _allocatable_bytes(), int(np.count_nonzero(self._usable))
        matching = len(self._usable) * (_MATCHER_BYTES + 4 * config.matching.terms_per_paper)
        if config.matches and matching > free:  # it is over before the samples are made
            raise InputError(
                f"matching {len(self._usable):,} papers by topic needs about {_gib(matching)} of memory, and "
                f"{_gib(free)} is free; lower matching.terms_per_paper, or build on a larger machine"
            )
        if (needed := _memory_bytes(config, pairs, papers)) > free:
            most = bisect.bisect(range(1, pairs), 0.9 * free, key=lambda n: _memory_bytes(config, n, papers))
            raise InputError(
                f"{pairs:,} pairs need about {_gib(needed)} of memory, and {_gib(free)} is free; ask for at "
                f"most {self._size(most)}, or build on a larger machine"
            )
        token_bytes = pairs * len(config.arms) * self._encoder.tokenizer.dtype.itemsize
        if output is not None and token_bytes * config.row_tokens > (free := free_disk_bytes(output)):
            needed = 0.9 * token_bytes * self._sample_tokens  # the other arms lack the template's words
            if needed > free:
                raise InputError(
                    f"{output}: {pairs:,} pairs need at least {_gib(needed)} of disk, and {_gib(free)} is "
                    "free; make room, give another output, or ask for fewer"
                )

    def _too_few(self, shortage: TooFewLinks) -> InputError:
        drawn = "pairs" if self._config.papers_per_sample == 2 else "chains"
        most = math.floor(shortage.available / self._config.linked_share)
        return InputError(
            f"{shortage.needed:,} linked {drawn} are needed, and the corpus has at most "
            f"{shortage.available:,}; ask for at most {self._size(most)}, or set repeats=true"
        )

    def _size(self, pairs: int) -> str:
        about = f" (about {round(pairs * self._sample_tokens):,} tokens)" if self._config.tokens else ""
        return f"--pairs {pairs}{about}"

    @functools.cached_property
    def _sample_tokens(self) -> float:
        """The mean, in the aware arm. It is 0 if there is no pair to draw, and planning then says why."""
        config, size = self._config, self._config.papers_per_sample
        draws, seed = training_draws(self._draws, size), subseed(config.seed, "pilot")
        template, mean = draws.sources.template, 0.0
        for pairs, label, share in (
            (draws.linked(self._usable, _PILOT_PAIRS, seed), template.linked, config.linked_share),
            (draws.unlinked(self._usable, _PILOT_PAIRS, seed), template.unlinked, 1 - config.linked_share),
        ):
            if len(pairs):
                texts = draws.sources.texts(pairs.ravel()).to_pylist()
                samples = [template.chain(texts[at : at + size], label) for at in range(0, len(texts), size)]
                lengths = [min(len(ids), config.row_tokens) for ids in self._encoder.sample_ids(samples)]
                mean += share * float(np.mean(lengths))
        # A first paper is about half of a pair, and a group has as many partners as its row has room for.
        partners = min(config.partners, max(1, 2 * config.row_tokens / max(mean, 1) - 1))
        return mean if config.partners == 1 else mean * (1 + 1 / partners) / 2


def _allocatable_bytes() -> float:
    """The free memory, or less where `ulimit -v` sets a limit."""
    free = free_memory_bytes()
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, limit - psutil.Process().memory_info().vms)
    return free


def _memory_bytes(config: BuildConfig, pairs: int, papers: int) -> float:
    """Beyond what every build takes, for pairs that are drawn from this many papers."""
    places = pairs * config.papers_per_sample * (1 + config.linked_share * config.stand_ins)
    distinct = -papers * math.expm1(-places / papers) if papers else 0
    return (_PLACE_BYTES + _PLACE_ARM_BYTES * len(config.arms)) * places + _TEXT_BYTES * distinct


def _gib(size: float) -> str:
    return f"{max(size, 0) / 2**30:,.1f} GiB"
