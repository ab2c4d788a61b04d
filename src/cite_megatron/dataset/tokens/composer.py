"""Lays out samples as pieces, most of which lie in the token cache.

A tokenizer that works word by word starts a token at every seam (csrc/words.hpp). So the middle of a text has
the same tokens wherever it stands, and only its first and last word are tokenised with the template:

    [The first paper: Tau][ builds up in the][ brain.\\nThe][ second paper: We][ gave ...][ mice.\\nLABEL]

A text with no seam has no such middle, and its samples are tokenised whole, as all are if `splice` is off.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from cite_megatron.dataset.columns import Ragged, Strings, as_strings, joined, spill
from cite_megatron.dataset.template import Template
from cite_megatron.dataset.tokens.texts import Runs, Texts
from cite_megatron.errors import SettingsError

_SEAM = re.compile(r"(?<=[!-~]) (?=[!-~])")
_CHUNK_SAMPLES = 1 << 14
# A cut text's new last word may take a token more beside the template than it does alone.
_CUT_MARGIN_TOKENS = 2


class Composer:
    """`slots` are numbers of texts, a row for each sample, and `labels` are places in `sentences`."""

    def __init__(self, texts: Texts, template: Template, splice: bool) -> None:
        self.texts, self.template, self.splice = texts, template, splice
        self._encoder, self._pools = texts.encoder, texts.pools
        tokenizer = self._encoder.tokenizer
        self._begin = self._pools.add_lists([tokenizer.begin_ids])
        self._end = self._pools.add_lists([[tokenizer.end_id]])

    def alone(self, numbers: np.ndarray) -> Runs:
        """One text to a sample, with no template."""
        records = self.texts.records.take(numbers)
        return Runs.side_by_side([self._begin, Runs(records["address"], records["tokens"]), self._end])

    def pairs(self, slots: np.ndarray, labels: np.ndarray, sentences: Sequence[str | None]) -> Runs:
        # For each gap around the papers, its text with each sentence.
        gaps = list(zip(*(self.template.gaps(slots.shape[1], each) for each in sentences), strict=True))
        return self._written(slots, labels, gaps)

    def beginnings(self, numbers: np.ndarray) -> Runs:
        """Each text as a first paper, in a sample that stops where the second would start."""
        before, between, _ = self.template.pair_parts()
        return self._written(
            numbers[:, None], np.zeros(len(numbers), np.int8), [[before], [between.rstrip(" ")]]
        )

    def fitted(
        self, slots: np.ndarray, labels: np.ndarray, sentences: Sequence[str], row_tokens: int
    ) -> Runs:
        """As `pairs`, after putting cut texts into `slots` wherever a sample is longer than a row.

        Room is kept for the longest sentence, so that a cut says nothing about the label.
        """
        size = slots.shape[1]
        endings = (self.template.gaps(size, sentence)[2:] for sentence in sentences)
        label_tokens = np.array([sum(map(len, self._encoder.ids(each))) for each in endings])
        limits = (row_tokens - (label_tokens.max() - label_tokens))[labels]
        samples = self.pairs(slots, labels, sentences)
        excess = samples.sample_lengths() - limits
        while len(over := np.flatnonzero(excess > 0)):
            numbers = slots[over]
            tokens = self.texts.records["tokens"][numbers]
            room = (tokens.sum(axis=1) - excess[over] - _CUT_MARGIN_TOKENS)[:, None]
            if room.min() < size:
                raise SettingsError(
                    f"a row of {row_tokens} tokens has no room for {size} papers beside the template; "
                    "raise --row-tokens"
                )
            # The longest text gives way first, and each other one once it is as long.
            ascending = np.sort(tokens, axis=1)
            shares = (room - (ascending.cumsum(axis=1) - ascending)) // np.arange(size, 0, -1)
            budgets = np.broadcast_to(shares.max(axis=1, keepdims=True), tokens.shape)
            long = tokens > budgets
            numbers[long] = self.texts.cut(numbers[long], budgets[long])
            slots[over] = numbers
            samples[over] = self.pairs(numbers, labels[over], sentences)
            excess[over] = samples[over].sample_lengths() - limits[over]
        return samples

    def _written(self, slots: np.ndarray, labels: np.ndarray, gaps: Sequence[Sequence[str]]) -> Runs:
        papers = [self.texts.records.take(slots[:, place]) for place in range(slots.shape[1])]
        columns = [self._begin, self._beside(papers[0]["head"], gaps[0], labels, ahead=True, continued=False)]
        for paper, gap, following in zip(papers, gaps[1:], papers[1:], strict=False):
            columns += [_middle(paper), *self._between(paper["tail"], gap, labels, following["head"])]
        columns += [_middle(papers[-1]), self._beside(papers[-1]["tail"], gaps[-1], labels), self._end]
        samples = Runs.side_by_side(columns)
        seamless = np.logical_or.reduce([paper["head_tokens"] < 0 for paper in papers])
        if len(whole := np.flatnonzero(seamless | (not self.splice))):
            runs = self._whole(slots[whole], gaps, labels[whole])
            samples.lengths[whole, 1:-1] = 0
            samples.addresses[whole, 1], samples.lengths[whole, 1] = runs.addresses, runs.lengths
        return samples

    def _between(
        self, tails: np.ndarray, gap: Sequence[str], labels: np.ndarray, heads: np.ndarray
    ) -> list[Runs]:
        words, seams = self.texts.words, [_SEAM.search(text) for text in gap]
        if not all(seams):

            def both(keys: np.ndarray) -> Strings:
                ends, texts = keys // len(gap), as_strings(list(gap)).take(keys % len(gap))
                return joined(words.take(ends // len(words)), texts, words.take(ends % len(words)))

            return [self._joint((tails.astype(np.int64) * len(words) + heads) * len(gap) + labels, both)]
        parts = [(seam.string[: seam.start()], seam.string[seam.start() :]) for seam in filter(None, seams)]
        before, after = zip(*parts, strict=True)
        return [self._beside(tails, before, labels), self._beside(heads, after, labels, ahead=True)]

    def _beside(
        self,
        ends: np.ndarray,
        gap: Sequence[str],
        labels: np.ndarray,
        ahead: bool = False,
        continued: bool = True,
    ) -> Runs:
        """Each end of a text with the gap's text for its label, which follows it unless `ahead`."""
        distinct = as_strings(list(gap)).dictionary_encode()
        count = len(distinct.dictionary)

        def write(keys: np.ndarray) -> Strings:
            word, text = self.texts.words.take(keys // count), distinct.dictionary.take(keys % count)
            return joined(text, word) if ahead else joined(word, text)

        keys = ends if count == 1 else ends.astype(np.int64) * count + distinct.indices.to_numpy()[labels]
        return self._joint(keys, write, continued)

    def _joint(
        self, keys: np.ndarray, write: Callable[[np.ndarray], Strings], continued: bool = True
    ) -> Runs:
        """The tokens of write(key) for each key, tokenising each distinct one once."""
        encoded = pa.array(keys).dictionary_encode()
        encode = self._encoder.encode_continued if continued else self._encoder.encode
        runs = self._pools.add(*encode(write(encoded.dictionary.to_numpy())))
        return runs[encoded.indices.to_numpy()]

    def _whole(self, slots: np.ndarray, gaps: Sequence[Sequence[str]], labels: np.ndarray) -> Runs:
        texts, places = self.texts.read(slots)

        def chunks() -> Iterator[Ragged]:
            for start in range(0, len(slots), _CHUNK_SAMPLES):
                part = slice(start, start + _CHUNK_SAMPLES)
                fixed = [as_strings(list(gap)).take(labels[part]) for gap in gaps]
                pieces = zip(fixed, (texts.take(column) for column in places[part].T), strict=False)
                yield self._encoder.encode(joined(*itertools.chain(*pieces), fixed[-1]))

        return self._pools.add(*spill(chunks(), self._pools.dtype, self.texts.scratch))


def _middle(records: np.ndarray) -> Runs:
    head, tail = records["head_tokens"], records["tail_tokens"]
    return Runs(records["address"] + head, records["tokens"] - head - tail)
