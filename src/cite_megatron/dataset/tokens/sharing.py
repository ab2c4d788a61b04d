"""Lays out pairs with partners, so that those of a group read their common beginning once.

A beginning is the tokens that a pair really has in common with its first paper written alone. So the ids stay
those of the whole text, also where a tokenizer joins the template's last word with the second paper's first.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cite_megatron._native.samples import pack_groups
from cite_megatron.dataset.arms import AWARE, Group
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.pairs.draws import Pairs
from cite_megatron.dataset.tokens.composer import Composer
from cite_megatron.dataset.tokens.samples import Samples, Split
from cite_megatron.dataset.tokens.texts import Layout


class SharingSplit(Split):
    """The arms that have the aware arm's pairs also have its groups and its rows."""

    def __init__(self, composer: Composer, pairs: Pairs, slots: np.ndarray, config: BuildConfig) -> None:
        super().__init__(composer, pairs, slots, config)
        self._config = config
        self._layout = self._lay_out(AWARE.groups)

    @property
    def tokens(self) -> int:
        return int(self._stored_lengths().sum(dtype=np.int64))

    def trim(self, tokens: int, share: float) -> None:
        """Keeps the fewest rows that have this many tokens. They are shuffled, so the share stays near."""
        order, bounds, borrowed = self._layout.order, self._layout.bounds, self._layout.borrowed
        assert borrowed is not None
        ends = np.cumsum(self._stored_lengths(), dtype=np.int64)[bounds[1:] - 1]
        bounds = bounds[: np.searchsorted(ends, tokens) + 2]
        order, (linked, negatives, stand_ins, _) = order[: bounds[-1]], self._counts
        kept = np.zeros(len(self.pairs), bool)
        kept[order] = True
        kept[linked + negatives :] = kept[:stand_ins]  # each stands in for a linked pair
        self._counts = [int(part.sum()) for part in np.split(kept, np.cumsum(self._counts[:-1]))]
        self._layout = Layout((np.cumsum(kept, dtype=np.uint32) - 1)[order], bounds, borrowed[: bounds[-1]])
        self.pairs = self.pairs[np.flatnonzero(kept)]

    def _of(self, groups: Sequence[Group]) -> Samples:
        layout = self._layout if groups == AWARE.groups else self._lay_out(groups)
        return replace(super()._of(groups), layout=layout)

    def _stored_lengths(self) -> np.ndarray:
        return self.aware.runs.sample_lengths()[self._layout.order] - self._layout.borrowed

    def _lay_out(self, groups: Sequence[Group]) -> Layout:
        config, samples = self._config, super()._of(groups)
        pools, firsts = samples.composer.texts.pools, np.ascontiguousarray(samples.slots[:, 0])
        distinct, numbers = np.unique(firsts, return_inverse=True)
        alone, numbers = pools.splicer(samples.composer.beginnings(distinct)), numbers.astype(np.int32)
        beginnings = pools.splicer(samples.runs).common_starts(alone, numbers)
        if any(arm.together and not arm.labelled for arm in config.written_arms):
            unlabelled = pools.splicer(samples.without_labels().runs)
            beginnings = np.minimum(beginnings, unlabelled.common_starts(alone, numbers))
        # The labels take turns, so that each group of a paper with many partners has its share of both.
        turns = np.concatenate([np.linspace(0, 1, self._counts[group], endpoint=False) for group in groups])
        order = np.lexsort([turns, firsts]).astype(np.uint32)
        sizes = config.partners, config.row_tokens, config.seed
        return Layout(*pack_groups(samples.runs.sample_lengths(), beginnings, firsts, order, *sizes))
