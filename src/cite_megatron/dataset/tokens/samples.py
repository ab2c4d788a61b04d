"""Turns a plan's pairs into the samples of each arm. A spread of them is checked against the reference."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from cite_megatron.dataset.arms import AWARE, Arm, Group
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.pairs.draws import Pairs, linked_count
from cite_megatron.dataset.template import PLACES
from cite_megatron.dataset.tokens.composer import Composer
from cite_megatron.dataset.tokens.encoder import label_shifts
from cite_megatron.dataset.tokens.reference import Reference
from cite_megatron.dataset.tokens.texts import WHOLE, Layout, Runs, Texts

KINDS = ("linked", "uniform", "matched")
LINKED, UNIFORM, MATCHED = range(3)
_FORWARD, _REVERSE, _UNLINKED, _RELATED = range(4)

_SPREAD_SAMPLES = 64
_CUT_SAMPLES = 16


@dataclass(frozen=True)
class Samples:
    """Samples of one text or more. `labels` are places in `sentences`, which is empty if none is written."""

    composer: Composer
    slots: np.ndarray
    runs: Runs
    kinds: np.ndarray
    labels: np.ndarray
    sentences: tuple[str, ...]
    layout: Layout | None = None  # by default the writer packs them

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, index: np.ndarray | slice) -> "Samples":
        parts = self.slots[index], self.runs[index], self.kinds[index], self.labels[index]
        return Samples(self.composer, *parts, self.sentences)

    def singly(self) -> "Samples":
        """Each text as a sample of its own, with no template, as often as these samples compute it."""
        numbers = self.slots.ravel()
        if self.layout:
            leads = self.layout.order[self.layout.borrowed == 0]
            numbers = np.concatenate([self.slots[leads, 0], self.slots[:, 1]])
        none = np.zeros(len(numbers), np.int8)
        return Samples(self.composer, numbers[:, None], self.composer.alone(numbers), none, none, ())

    def without_labels(self) -> "Samples":
        runs = self.composer.pairs(self.slots, np.zeros(len(self), np.int8), [None])
        return replace(self, runs=runs, sentences=())

    @property
    def first_cites(self) -> np.ndarray:
        return self.labels == _FORWARD

    def text(self, sample: int, texts: list[str]) -> str:
        if len(texts) == 1:
            return texts[0]
        label = self.sentences[self.labels[sample]] if self.sentences else None
        return self.composer.template.chain(texts, label)

    def label_spans(self, reference: Reference) -> np.ndarray | None:
        """As `Dataset.label_spans`. None if no label is written, or if one may share a token with a paper."""
        template, papers = self.composer.template, self.slots.shape[1]
        if not self.sentences or not template.sets_apart(papers, self.sentences):
            return None
        # Up to any of its labels, a chain is a shorter chain.
        shorter = (
            self.composer.pairs(self.slots[:, :n], self.labels, self.sentences) for n in range(2, papers)
        )
        lengths = np.column_stack([*map(Runs.sample_lengths, shorter), self.runs.sample_lengths()])
        return lengths[:, :, None] + label_shifts(reference, template, papers, self.sentences)[self.labels]

    def table(self, order: np.ndarray) -> pa.Table:
        """What each sample is made of, in the order of the file."""
        texts, slots = self.composer.texts, self.slots.take(order, axis=0)
        names = PLACES[: slots.shape[1]] if slots.shape[1] > 1 else ("paper",)
        columns = {name: texts.ids.take(numbers) for name, numbers in zip(names, slots.T, strict=True)}
        if len(names) > 1:
            kinds, labels = self.kinds.take(order), self.labels.take(order)
            columns["kind"] = pa.DictionaryArray.from_arrays(kinds, KINDS)
            columns["first_cites"] = pa.array(labels == _FORWARD, mask=kinds != LINKED)
            if self.sentences:
                distinct = list(dict.fromkeys(self.sentences))
                places = np.array([distinct.index(sentence) for sentence in self.sentences], np.int8)
                columns["label"] = pa.DictionaryArray.from_arrays(places.take(labels), distinct)
        for name, numbers in zip(names, slots.T, strict=True):
            kept = texts.kept_bytes(numbers)
            columns[f"{name}_bytes"] = pa.array(kept, mask=kept == WHOLE)
        if texts.source.max() >= texts.sources.corpus.papers:
            passages = texts.source[slots[:, 0]] - texts.sources.corpus.papers
            columns["passage"] = pa.array(passages, mask=passages < 0)
        return pa.table(columns)


class Split:
    """The training pairs, or the held-out ones: one `Group` after another."""

    def __init__(self, composer: Composer, pairs: Pairs, slots: np.ndarray, config: BuildConfig) -> None:
        template = composer.template
        self._counts = [len(group) for group in pairs.groups()]
        negatives = MATCHED if config.negatives == "matched" else UNIFORM
        kinds = np.repeat(np.array([LINKED, negatives, MATCHED, UNIFORM], np.int8), self._counts)
        labels = np.repeat(np.array([_FORWARD, _UNLINKED, _RELATED, _UNLINKED], np.int8), self._counts)
        labels[np.flatnonzero(~pairs.first_cites)] = _REVERSE
        sentences = (
            template.linked,
            template.label(True, False),
            template.unlinked,
            template.related or template.unlinked,
        )
        runs = composer.fitted(slots, labels, sentences, config.row_tokens)
        self.pairs = Samples(composer, slots, runs, kinds, labels, sentences)

    @property
    def aware(self) -> Samples:
        return self._of(AWARE.groups)

    @property
    def tokens(self) -> int:
        """That training on the aware arm computes."""
        return int(self.aware.runs.sample_lengths().sum(dtype=np.int64))

    def trim(self, tokens: int, share: float) -> None:
        """Keeps the fewest pairs that give the aware arm this many tokens, or all that the share allows."""
        linked, negatives, stand_ins, _ = self._counts
        lengths = np.split(self.aware.runs.sample_lengths(), [linked])
        sums = [np.concatenate([[0], np.cumsum(part, dtype=np.int64)]) for part in lengths]

        def counts(pairs: int) -> tuple[int, int]:
            return linked_count(pairs, share), pairs - linked_count(pairs, share)

        def is_last(pairs: int) -> bool:
            now, then = counts(pairs), counts(pairs + 1)
            return then[0] > linked or then[1] > negatives or sums[0][now[0]] + sums[1][now[1]] >= tokens

        kept = counts(bisect.bisect_left(range(linked + negatives), True, key=is_last))
        self._counts = [*kept, min(kept[0], stand_ins), 0]
        starts = 0, linked, linked + negatives
        ranges = [start + np.arange(n) for start, n in zip(starts, self._counts, strict=False)]
        self.pairs = self.pairs[np.concatenate(ranges)]

    def arm(self, arm: Arm) -> Samples:
        """The labelled pairs of its groups are cut already, so every arm has the same texts."""
        pairs = self._of(arm.groups)
        if not arm.together:
            return pairs.singly()
        return pairs if arm.labelled else pairs.without_labels()

    def _of(self, groups: Sequence[Group]) -> Samples:
        bounds = np.cumsum([0, *self._counts])
        if list(groups) == list(range(groups[0], groups[-1] + 1)):  # then nothing need be copied
            return self.pairs[bounds[groups[0]] : bounds[groups[-1] + 1]]
        return self.pairs[np.concatenate([np.arange(*bounds[group : group + 2]) for group in groups])]

    def counts(self) -> dict[str, int]:
        """Of the aware arm, for the manifest."""
        cut = self.pairs.composer.texts.kept_bytes(self.aware.slots) != WHOLE
        return {
            "pairs": len(cut),
            "linked": self._counts[0],
            "unlinked": self._counts[1],
            "cut_pairs": int(np.count_nonzero(cut.any(axis=1))),
            "cut_texts": int(np.count_nonzero(cut)),
        }


def spread(total: int, count: int) -> np.ndarray:
    """Up to `count` evenly spaced places, the first and the last among them."""
    return np.linspace(0, total - 1, min(count, total)).astype(np.int64)


def find_fault(
    texts: Texts, arms: Iterable[Samples], reference: Reference
) -> Literal["library", "splicing"] | None:
    """What is to blame if a spread of the samples lacks the ids that the reference gives their whole text."""
    chosen = []
    for samples in arms:
        cut = np.flatnonzero(texts.kept_bytes(samples.slots) != WHOLE) // samples.slots.shape[1]
        chosen.append(
            samples[np.append(spread(len(samples), _SPREAD_SAMPLES), cut[spread(len(cut), _CUT_SAMPLES)])]
        )
    found, places = texts.read(np.concatenate([samples.slots.ravel() for samples in chosen]))
    strings = iter(found.take(places).to_pylist())
    wholes = [
        samples.text(sample, [next(strings) for _ in numbers])
        for samples in chosen
        for sample, numbers in enumerate(samples.slots)
    ]
    right = list(map(texts.encoder.tokenizer.sample, reference.ids(wholes)))
    if right == [ids for samples in chosen for ids in texts.pools.read(samples.runs)]:
        return None
    return "splicing" if texts.encoder.sample_ids(wholes) == right else "library"
