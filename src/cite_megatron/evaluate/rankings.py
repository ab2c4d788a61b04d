"""The questions of the ranking probe, as a dataset stores them, with what the two baselines make of each."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from cite_megatron.dataset.rankings import CITED, OTHERS
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError
from cite_megatron.evaluate.probes import ABSTRACT_CHARACTERS, too_few
from cite_megatron.folders.digests import fingerprint


@dataclass(frozen=True)
class Query:
    text: str
    candidate_texts: list[str]
    known: dict[str, Any]  # the part of its outcome that needs no model


@dataclass(frozen=True)
class Rankings:
    template: Template
    queries: list[Query]
    available: int  # without the limit

    @classmethod
    def load(cls, dataset: Dataset, read: Collection[str], limit: int | None) -> "Rankings":
        """The first `limit` queries whose ids are not in `read`. They are stored in a random order."""
        from sklearn.feature_extraction.text import TfidfVectorizer

        _require_rankings(dataset)
        stored, read = dataset.heldout_rankings().to_pylist(), set(read)
        unread = [(number, row) for number, row in enumerate(stored) if row["query"] not in read]
        if not unread:
            raise too_few(dataset, read, "references to rank")
        candidates, papers = dataset.heldout_candidates().to_pydict(), dataset.heldout_papers().to_pydict()
        texts = [text[:ABSTRACT_CHARACTERS].rstrip() for text in candidates["text"] + papers["text"]]
        places = {id: place for place, id in enumerate(papers["id"], len(candidates["id"]))}
        # A word's rarity comes from all the stored papers, so a limit does not weaken the baseline.
        vectors = TfidfVectorizer(sublinear_tf=True, stop_words="english").fit_transform(texts)
        queries = []
        for number, row in unread[:limit]:
            query, asked = places[row["query"]], row["cited"] + row["others"]
            known = {
                "question": number,
                "papers": [row["query"]],
                "candidates": [candidates["id"][place] for place in asked],
                "cited": [place in row["cited"] for place in asked],
                "similarity": (vectors[asked] @ vectors[query].T).toarray()[:, 0].round(6).tolist(),
                "popularity": [candidates["citations"][place] for place in asked],
            }
            queries.append(Query(texts[query], [texts[place] for place in asked], known))
        return cls(dataset.template, queries, len(unread))

    def digest(self) -> str:
        return fingerprint([self.template.recorded(), *map(asdict, self.queries)])


def _require_rankings(dataset: Dataset) -> None:
    count = dataset.manifest.get("heldout", {}).get("rankings")
    if count is None:
        raise InputError(
            f"{dataset.path}: has no questions for the task ranking, since an earlier release or `finetune` "
            "made it; give --probes a newly built dataset, or choose other tasks"
        )
    if count == 0:
        raise InputError(
            f"{dataset.path}: has no questions for the task ranking, which needs a held-out paper that cites "
            f"{CITED} training papers and has no link with {OTHERS} others; build it with more heldout_pairs "
            "or from more papers, or choose other tasks"
        )
