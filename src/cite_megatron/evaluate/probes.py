"""Makes the probes' questions from a dataset's held-out papers, less those that a model has read.

The draws are seeded and made one question after another, so a lower limit gives the start of the same list.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse

from cite_megatron.dataset.store.reader import Dataset, in_turn
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.task_readers import Doc

ABSTRACT_CHARACTERS = 3000  # about 700 tokens; the rare longer abstract is cut at its end
DEFAULT_LIMIT = 2000
CONTEXTS = ("cited", "matched", "random")


@dataclass(frozen=True)
class PairText:
    text: str  # a sample, up to its label
    second_span: tuple[int, int]  # the characters of the second abstract
    linked_labels: tuple[str, ...]  # two, if the template gives the direction
    unlinked_label: str

    @classmethod
    def of(cls, template: Template, first: str, second: str) -> "PairText":
        before, between, _ = template.pair_parts()
        start = len(before + first + between)
        *linked, unlinked = _labels(template)
        return cls(template.context(first, second), (start, start + len(second)), tuple(linked), unlinked)

    @property
    def labelled_texts(self) -> list[str]:
        return [self.text + label for label in (*self.linked_labels, self.unlinked_label)]


@dataclass(frozen=True)
class Probe:
    """One abstract, read after each of three others, in the order of CONTEXTS."""

    papers: tuple[str, ...]  # the three that come first, and then the abstract's own
    similarities: tuple[float, ...]
    pairs: tuple[PairText, ...]


def labelled_pairs(dataset_path: str | None, read: Collection[str] = ()) -> list[Doc]:
    """The held-out pairs as questions, linked and unlinked in turn, so that any limit keeps the balance."""
    dataset, read = open_probes(dataset_path), set(read)
    pairs = [
        pair for pair in dataset.heldout_pairs().to_pylist() if not read & {pair["first"], pair["second"]}
    ]
    kinds = {
        kind: [pair for pair in pairs if pair["kind"] == kind] for kind in ("linked", "uniform", "matched")
    }
    labels = _labels(dataset.template)
    docs = []
    for pair in in_turn(kinds["linked"], kinds["uniform"] or kinds["matched"]):
        text = dataset.template.context(pair["first_text"], pair["second_text"])
        # Llama 3 makes one token of a full stop and a line break, so the choices begin at the last space.
        cut = max(1, text.rfind(" "))
        docs.append(
            {
                "papers": [pair["first"], pair["second"]],
                "text": text[:cut],
                "choices": [text[cut:] + label for label in labels],
                "answer": labels.index(dataset.template.label(pair["linked"], pair["first_cites"])),
            }
        )
    if not docs:
        raise too_few(dataset, read, "pairs")
    return docs


class HeldoutPapers:
    """Those whose ids are not in `read`."""

    def __init__(self, dataset_path: str | None, read: Collection[str] = ()) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._dataset, self._read = open_probes(dataset_path), set(read)
        papers, edges = self._dataset.heldout_papers(), self._dataset.heldout_edges()
        unread = np.array([id not in self._read for id in papers["id"].to_pylist()], bool)
        papers = papers.filter(unread)
        self._ids = papers["id"].to_pylist()
        self._edges = (np.cumsum(unread) - 1)[edges[unread[edges].all(axis=1)]]
        if not len(self._edges):
            raise too_few(self._dataset, self._read, "citations")
        self._texts = [text[:ABSTRACT_CHARACTERS].rstrip() for text in papers["text"].to_pylist()]
        ends = np.concatenate([self._edges, self._edges[:, ::-1]]).T
        self._links = scipy.sparse.csr_matrix((np.ones(ends.shape[1], bool), ends), shape=[len(papers)] * 2)
        self._vectors = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|\S").fit_transform(self._texts)

    def probes(self, limit: int | None) -> list[Probe]:
        if probes := list(itertools.islice(self._probes(), limit or DEFAULT_LIMIT)):
            return probes
        raise too_few(self._dataset, self._read, "papers that do not cite each other")

    def two_hop(self, limit: int | None) -> list[Doc]:
        if docs := list(itertools.islice(self._two_hop(), limit or DEFAULT_LIMIT)):
            return docs
        raise too_few(self._dataset, self._read, "chains of two citations")

    def _probes(self) -> Iterator[Probe]:
        random = np.random.default_rng(0)
        for citing, cited in _spread(random.permutation(self._edges).tolist()):
            strangers = ~self._linked(citing)
            strangers[citing] = False
            if not strangers.any():
                continue
            similarity = self._similarity(citing)
            matched = _closest(similarity, cited, strangers)
            firsts = [cited, matched, int(random.choice(np.flatnonzero(strangers)))]
            yield Probe(
                papers=tuple(self._ids[paper] for paper in (*firsts, citing)),
                similarities=tuple(round(float(similarity[first]), 6) for first in firsts),
                pairs=tuple(
                    PairText.of(self._dataset.template, self._texts[first], self._texts[citing])
                    for first in firsts
                ),
            )

    def _two_hop(self) -> Iterator[Doc]:
        """Which of four papers links these two? Knowing about one of them cannot tell."""
        random = np.random.default_rng(0)
        for bridge in random.permutation(len(self._ids)).tolist():
            neighbours = random.permutation(self._links[bridge].indices).tolist()
            ends = next(
                (pair for pair in itertools.combinations(neighbours, 2) if not self._links[pair]), None
            )
            if ends is None or (decoys := self._decoys(bridge, ends)) is None:
                continue
            choices = random.permutation([bridge, *decoys]).tolist()
            yield {
                "papers": [self._ids[paper] for paper in (*choices, *ends)],
                "choices": [self._texts[paper] for paper in choices],
                "ends": [self._texts[paper] for paper in ends],
                "answer": choices.index(bridge),
            }

    def _decoys(self, bridge: int, ends: tuple[int, int]) -> list[int] | None:
        """For each end a paper that stands to it as the bridge does, and one as close in words to both."""
        linked = [self._linked(end) for end in ends]
        similarity = [self._similarity(end) for end in ends]
        free = ~(linked[0] & linked[1])
        free[list(ends)] = False
        if free.sum() < 3:
            return None
        decoys = []
        preferences = [*linked, ~(linked[0] | linked[1])]
        for measure, preferred in zip([*similarity, similarity[0] + similarity[1]], preferences, strict=True):
            decoys.append(_closest(measure, bridge, free & preferred if (free & preferred).any() else free))
            free[decoys[-1]] = False
        return decoys

    def _linked(self, paper: int) -> np.ndarray:
        return self._links[paper].toarray()[0]

    def _similarity(self, paper: int) -> np.ndarray:
        return self._vectors @ self._vectors[paper].toarray()[0]


def open_probes(path: str | None) -> Dataset:
    if path is None:
        raise SettingsError("the tasks on held-out papers are made from a dataset; give --probes")
    return Dataset.open(Path(path).expanduser())


def _labels(template: Template) -> list[str]:
    return [label for label in (template.linked, template.linked_reverse, template.unlinked) if label]


def too_few(dataset: Dataset, read: Collection[str], what: str) -> InputError:
    if read:
        return InputError(
            f"{dataset.path}: training has read {len(read):,} of its {len(dataset.heldout_papers()):,} "
            f"held-out papers, going by their ids, titles and abstracts, and the rest have no {what}; "
            "give --probes a dataset whose held-out papers were never trained on, or choose other tasks"
        )
    return InputError(
        f"{dataset.path}: its held-out papers have no {what}; build it with more heldout_pairs, "
        "or choose other tasks"
    )


def _closest(measure: np.ndarray, paper: int, allowed: np.ndarray) -> int:
    return int(np.where(allowed, np.abs(measure - measure[paper]), np.inf).argmin())


def _spread(edges: list[list[int]]) -> Iterator[list[int]]:
    """Every edge, in rounds that use a paper once: questions that share a paper tell less than two."""
    while edges:
        used: set[int] = set()
        later = []
        for edge in edges:
            if used.isdisjoint(edge):
                used.update(edge)
                yield edge
            else:
                later.append(edge)
        edges = later
