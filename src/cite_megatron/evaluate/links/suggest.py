"""Suggests references: similarity makes a shortlist of a corpus's papers, and a trained model ranks it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit

from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.columns import as_strings
from cite_megatron.dataset.sources import cut_to_words, write_papers
from cite_megatron.dataset.template import Template
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.links.papers import template_for, warn_of_cut_pairs
from cite_megatron.evaluate.links.queries import Query, read_queries
from cite_megatron.evaluate.links.shortlist import shortlists
from cite_megatron.evaluate.links.tables import new_file, write_table
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.evaluate.scorer import Scorer, choose_devices, require_finite, scorers
from cite_megatron.progress import counted, log, progress
from cite_megatron.settings import PositiveCount, checked, from_dict

_SHORTEST_LIST, _LISTED_FOR_A_PLACE = 100, 5
_UNMATCHED = "no other paper of the corpus, of its year or earlier, shares a word with it"


class Suggestion(NamedTuple):
    first: str  # the query, as a text or an id
    second: str  # the suggested paper's id
    p_linked: float
    rank: int  # from 1
    title: str
    similarity: float


def suggest_references(
    model: str | Path,
    queries: str | Path,
    output: str | Path | None = None,
    *,
    corpus: str | Path,
    top: int = 20,
    shortlist: int | None = None,
    dataset: str | Path | None = None,
    dtype: str = "auto",
    batch_tokens: int | None = None,
    workers: int | None = None,
) -> list[Suggestion]:
    """For each row of the table `queries`, the `top` papers of `corpus` that it most likely cites.

    The model chooses among the `shortlist` most similar. The rows go to `output` too.
    """
    config = from_dict(EvalConfig, {"dtype": dtype, "batch_tokens": batch_tokens})
    top, shortlist = checked("top", top, PositiveCount), checked("shortlist", shortlist, PositiveCount | None)
    shortlist = shortlist or max(_SHORTEST_LIST, _LISTED_FOR_A_PLACE * top)
    if shortlist < top:
        raise SettingsError(f"the top {top} are chosen from the shortlist, so it needs at least {top} papers")
    devices, file = choose_devices(workers), None if output is None else new_file(Path(output).expanduser())
    papers, model = Corpus.open(Path(corpus).expanduser()), loadable_model(model)
    template = template_for(model, dataset)
    asked = read_queries(Path(queries).expanduser(), papers, template)
    found: list[Suggestion] = []
    unmatched, cut = [], 0
    with scorers(model, config, devices) as run:
        chunks = shortlists(papers, asked, shortlist, titled_only=template.title_alone)
        with progress("ranking shortlists", len(asked)) as advance:
            for chunk in chunks:
                unmatched += [query.name for query, listed in chunk if not len(listed)]
                matched = [(query, listed) for query, listed in chunk if len(listed)]
                advance(len(chunk) - len(matched))
                jobs = [(template, [_written(template, *each)]) for each in matched]
                for (query, listed), [ranked] in zip(matched, run(Scorer.candidate_odds, jobs), strict=True):
                    require_finite(ranked.log_odds, model)
                    found += _best(query, listed, ranked.log_odds, top)
                    cut += ranked.cut
                    advance(1)
    if not found:
        raise InputError(f"{queries}: nothing can be suggested for any query, since {_UNMATCHED}")
    if unmatched:
        rows = counted(len(unmatched), "row")
        log.warning("%s got no suggestion, such as %r, since %s", rows, unmatched[0][:60], _UNMATCHED)
    warn_of_cut_pairs(cut)
    if file:
        write_table(file, as_table(found))
    return found


def as_table(suggestions: Iterable[Suggestion]) -> Iterator[Sequence[str]]:
    yield Suggestion._fields
    yield from (list(map(str, each)) for each in suggestions)


def _written(template: Template, query: Query, listed: pa.Table) -> tuple[str, list[str]]:
    if query.is_whole:
        first = cut_to_words(as_strings([query.name.strip()]), template.max_words)
    else:
        first = write_papers(template, pa.table({"text": [query.text], "title": [query.title]}))
    return first[0].as_py(), write_papers(template, listed).to_pylist()


def _best(query: Query, listed: pa.Table, log_odds: list[float], top: int) -> Iterator[Suggestion]:
    """By the log-odds, which still differ where the chances round to 1. The more similar wins a tie."""
    order = np.argsort(np.negative(log_odds), kind="stable")[:top]
    papers = listed.select(["id", "title", "similarity"]).take(order).to_pylist()
    for rank, (at, paper) in enumerate(zip(order, papers, strict=True), 1):
        chance, similarity = float(expit(log_odds[at])), round(paper["similarity"], 6)
        yield Suggestion(query.name, paper["id"], chance, rank, paper["title"] or "", similarity)
