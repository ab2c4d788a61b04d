"""Chooses the papers that no training sample may hold: a share that `eval` scores, and one that training
watches.

Each paper draws a lot from its id and the seed, and a share takes papers by lot until enough of them cite
each other. That is a random draw, which favours no famous paper, and which new papers do not disturb.

A few hundred papers drawn so would hardly be linked. In a small corpus only half of a share is therefore
drawn by lot, and the rest is made of the papers that cite those most. A paper's references, unlike the
citations that it gets, stay as they are when later papers arrive.

The choice ignores every setting of the training pairs, the sample form too, so that datasets which differ in
those can be scored on the same papers.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.sources import Sources

MAX_SHARE = 0.1  # of the usable papers
_WATCHED_PART = 0.3  # of that share
_FEWEST_PAPERS = 3  # for a linked pair and an unlinked one
# So many times the links that were asked for end the search for two-step chains and for passages.
_PLENTY = 16
_WAVES = 3  # a later wave can cite an earlier one, which triples the links; more would only unsettle it
_WAVES_UP_TO_EDGES = 20_000_000  # a larger graph gives ten thousand links by lot alone
# Added to a paper's references when it is ranked, so that two links out of ten beat one out of one.
_PRIOR_REFERENCES = 10
_FREE_CITATIONS = 64  # a hold-out may always cost this many, or a tiny corpus would have none
_ALWAYS_LISTED = 2000
_CHUNK_PAPERS = 1 << 15  # stays in the processor's cache
_LOTS = 1 << 32
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Share:
    """Papers in the order in which they were taken, so that fewer are always the start of more."""

    sources: Sources
    papers: np.ndarray
    links: int  # that are wanted among them, and as many from passages if the corpus has any
    bridges: int  # that are wanted: papers with two links, of which the two-hop probe is made

    def first(self, count: int) -> "Share":
        return replace(self, papers=self.papers[: count if count >= _FEWEST_PAPERS else 0])

    def fewest(self) -> int | None:
        """How many of the first papers give what is wanted. None if all of them do not."""
        links, passages = self._links()
        # A link arrives with the later of its papers, and a bridge with its second link.
        arrivals = links[:, 1]
        ends = np.argsort(links.ravel(), kind="stable")
        firsts, degrees = np.unique(links.ravel()[ends], return_index=True, return_counts=True)[1:]
        bridges = np.sort(arrivals[ends[firsts[degrees > 1] + 1] // 2])
        needs = [_nth(arrivals, self.links), _nth(bridges, self.bridges)]
        if self.sources.corpus.manifest["passages"]:
            needs.append(_nth(passages[:, 1], self.links))
        last = min(max(needs), _nth(arrivals, _PLENTY * self.links))
        count = max(last, math.ceil(2 * math.sqrt(self.links))) + 1  # with room for as many unlinked pairs
        return count if count <= len(self.papers) else None

    def listed(self) -> np.ndarray:
        """Those that the dataset stores, ascending. Of a large corpus's, most have no link and no use."""
        links, passages = self._links()
        of_bridges = (np.bincount(links.ravel())[links] > 1).any(axis=1) & (self.bridges > 0)
        places = [links[: self.links], links[of_bridges], passages[: self.links]]
        return np.union1d(self.papers[:_ALWAYS_LISTED], self.papers[np.concatenate(places).ravel()])

    def _links(self) -> tuple[np.ndarray, np.ndarray]:
        """The linked pairs and the passages, as (earlier, later) places in `papers`, by the later."""
        corpus, order = self.sources.corpus, np.argsort(self.papers)
        ascending = self.papers[order]
        pairs = np.sort(order[edges_among(corpus, ascending)], axis=1)
        passages = np.empty((0, 2), np.int64)
        if corpus.manifest["passages"]:
            ends = self.sources.passage_links
            passages = ends[mask_of(corpus, ascending)[ends].all(axis=1)]
            passages = np.sort(order[np.searchsorted(ascending, passages)], axis=1)
        distinct = np.unique(pairs[:, 1] << 32 | pairs[:, 0])  # two papers may cite each other
        links = np.column_stack([distinct & 0xFFFFFFFF, distinct >> 32])
        return links, passages[np.lexsort(passages.T)]


def choose_heldout(sources: Sources, usable: np.ndarray, pairs: int, share: float, seed: int) -> list[Share]:
    """The scored papers and the watched ones, each enough for `pairs` if this share of the usable allows."""
    links, papers = pairs // 2, int(np.count_nonzero(usable))
    shares = [Share(sources, np.empty(0, np.int64), links, bridges) for bridges in (links, 0)]
    room = int(share * papers)
    if links == 0 or room < _FEWEST_PAPERS:
        return shares
    watched = max(int(_WATCHED_PART * room), _FEWEST_PAPERS) if room >= 2 * _FEWEST_PAPERS else 0
    rooms, lots = (room - watched, watched), _lots(sources.corpus.keys, seed)
    # From opposite ends, so that neither share moves when the other grows.
    shares = [
        _by_lot(each, lots, usable, math.ceil(most / 2), highest)
        for each, most, highest in zip(shares, rooms, (False, True), strict=True)
    ]
    short = [place for place, each in enumerate(shares) if each.fewest() is None]
    if short and np.diff(sources.corpus.offsets)[usable].sum() <= _WAVES_UP_TO_EDGES:
        graph = _Graph(sources, usable, lots)
        for place in short:
            affordable = 2 * share * rooms[place] / room  # as in a random draw, since a citation has two ends
            grown = graph.grow(shares[place].papers, shares[1 - place].papers, rooms[place], affordable)
            shares[place] = replace(shares[place], papers=grown)
            shares[place] = shares[place].first(shares[place].fewest() or len(grown))
    return shares


def mask_of(corpus: Corpus, papers: np.ndarray) -> np.ndarray:
    mask = np.zeros(corpus.papers, bool)
    mask[papers] = True
    return mask


def edges_among(corpus: Corpus, ascending: np.ndarray) -> np.ndarray:
    """Every citation from one of these papers to another, as places in `ascending`."""
    starts = corpus.offsets[ascending]
    degrees = corpus.offsets[ascending + 1] - starts
    citing = np.repeat(np.arange(len(ascending)), degrees)
    cited = corpus.targets[np.arange(degrees.sum()) + (starts - (np.cumsum(degrees) - degrees))[citing]]
    places = np.zeros(corpus.papers, np.uint32)  # from 1
    places[ascending] = np.arange(1, len(ascending) + 1)
    cited = places[cited]
    inside = np.flatnonzero(cited)
    return np.column_stack([citing[inside], cited[inside] - 1])


def _lots(keys: np.ndarray, seed: int) -> np.ndarray:
    """The top half of SplitMix64's hash. Changing it would redraw every hold-out."""
    lots = np.empty(len(keys), np.uint32)
    for start in range(0, len(keys), _CHUNK_PAPERS):
        words = keys[start : start + _CHUNK_PAPERS] + np.uint64(seed)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            words ^= words >> np.uint64(shift)
            words *= np.uint64(factor)
        lots[start : start + _CHUNK_PAPERS] = words >> np.uint64(32)
    return lots


def _by_lot(share: Share, lots: np.ndarray, usable: np.ndarray, most: int, highest: bool) -> Share:
    """Looks at ever more of the lowest lots, or of the highest, so that it never sorts a large corpus."""
    # A part p of the papers holds about p squared of the citations.
    part = 1.5 * math.sqrt(max(share.links, share.bridges * _PLENTY / 2) / max(share.sources.corpus.edges, 1))
    while True:
        bound = int(min(part, 1) * (_LOTS - 1))
        papers = np.flatnonzero(lots >= _LOTS - 1 - bound if highest else lots <= bound)
        papers = papers[usable[papers]]
        order = np.argsort(~lots[papers] if highest else lots[papers], kind="stable")
        share = replace(share, papers=papers[order[:most]])
        fewest = share.fewest()
        if fewest is not None or len(papers) >= most:
            return replace(share, papers=share.papers[:fewest])
        part *= 2


class _Graph:
    """The citations among the usable papers, which are numbered anew. A passage counts as one more."""

    def __init__(self, sources: Sources, usable: np.ndarray, lots: np.ndarray) -> None:
        self._nodes = np.flatnonzero(usable)
        edges = edges_among(sources.corpus, self._nodes)
        self._citations = len(edges)
        if sources.corpus.manifest["passages"]:
            passages = sources.passage_links[usable[sources.passage_links].all(axis=1)]
            edges = np.concatenate([edges, np.searchsorted(self._nodes, passages)])
        self._citing, self._cited = np.ascontiguousarray(edges.T)
        self._ties = (lots[self._nodes] & 0xFFFF) / 0x10000

    def grow(self, papers: np.ndarray, others: np.ndarray, most: int, affordable: float) -> np.ndarray:
        """Adds linked papers up to `most` in all, while no more than this part of the citations is lost."""
        taken, drawn = np.searchsorted(self._nodes, papers), len(papers)
        free = ~np.isin(self._nodes, np.concatenate([papers, others]))
        for wave in range(1, _WAVES + 1):
            count = drawn + math.ceil((most - drawn) * wave / _WAVES)
            # Their references serve only where too few papers cite them.
            for near, far in ((self._citing, self._cited), (self._cited, self._citing)):
                if len(taken) < count:
                    taken = np.append(taken, self._closest(near, far, taken, free)[: count - len(taken)])
                    free[taken] = False
        places = np.full(len(self._nodes), len(taken))
        places[taken] = np.arange(len(taken))
        lost_with = np.minimum(places[self._citing], places[self._cited])[: self._citations]
        lost = np.bincount(lost_with, minlength=len(taken) + 1).cumsum()[:-1]
        within = np.count_nonzero(lost <= max(affordable * self._citations, _FREE_CITATIONS))
        return self._nodes[taken[: max(within, drawn, _FEWEST_PAPERS)]]

    def _closest(self, near: np.ndarray, far: np.ndarray, taken: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The free papers at the near end of a link with a taken one, by the share of such links."""
        is_taken = np.zeros(len(free), bool)
        is_taken[taken] = True
        links = np.bincount(near[is_taken[far]], minlength=len(free))
        papers = np.flatnonzero(free & (links > 0))
        degrees = np.bincount(near, minlength=len(free))[papers] + _PRIOR_REFERENCES + self._ties[papers]
        return papers[np.argsort(degrees / links[papers], kind="stable")]


def _nth(ascending: np.ndarray, count: int) -> int:
    return 0 if count == 0 else int(ascending[count - 1]) if count <= len(ascending) else _NEVER
