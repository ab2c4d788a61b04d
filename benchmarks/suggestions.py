"""How many of a new paper's references `score --top` finds, beside its own shortlist, and how fast.

python benchmarks/suggestions.py MODEL CORPUS --from-year 2002 [--queries N] [--shortlist N]

The queries are a seeded sample of the papers from that year on which the model has not read, and which cite
at least five earlier ones. Only papers before that year are suggested, and only those count as references.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import stats

import cite_megatron as cm
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.pairs.eligible import divide_by_time
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.progress import show_log
from cite_megatron.reading import Reading
from cite_megatron.workers import worker_count

_FEWEST_REFERENCES = 5
_FUSION_OFFSET = 60  # the usual one in a sum of reciprocal ranks; it is not tuned here


def draw_queries(corpus: Corpus, reading: Reading, year: int, count: int, seed: int) -> dict[str, set[str]]:
    """Each query's id, with the ids of its references."""
    earlier, later = divide_by_time(corpus, np.ones(corpus.papers, bool), year, worker_count(None))
    queries: dict[str, set[str]] = {}
    for node in np.random.default_rng(seed).permutation(np.flatnonzero(later)):
        cited = corpus.targets[corpus.offsets[node] : corpus.offsets[node + 1]]
        if len(cited := cited[earlier[cited]]) >= _FEWEST_REFERENCES:
            id, *references = corpus.take([node, *cited], ["id"])["id"].to_pylist()
            if not reading.has_read_ids([id])[0]:
                queries[id] = set(references)
        if len(queries) == count:
            return queries
    raise SystemExit(f"only {len(queries)} papers from {year} on are unread and cite enough earlier ones")


def recalls(ranked: list[Any], references: set[str], top: int) -> dict[str, float]:
    """`ranked` is one query's whole shortlist, in the model's order."""
    cited = np.array([each.second in references for each in ranked], bool)
    by_model = np.arange(1, len(ranked) + 1)
    by_similarity = stats.rankdata([-each.similarity for each in ranked])
    fused = -(1 / (_FUSION_OFFSET + by_model) + 1 / (_FUSION_OFFSET + by_similarity))
    orders = {"shortlist": by_similarity, "model": by_model, "both": fused}
    found = {name: cited[np.argsort(order, kind="stable")[:top]].sum() for name, order in orders.items()}
    return {name: count / len(references) for name, count in (found | {"ceiling": cited.sum()}).items()}


def with_interval(values: np.ndarray) -> dict[str, float]:
    """Student's 95% interval over the queries."""
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    ends = {"mean": values.mean(), "low": values.mean() - margin, "high": values.mean() + margin}
    return {name: round(float(value), 4) for name, value in ends.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--from-year", type=int, required=True)
    parser.add_argument("--queries", type=int, default=200)
    parser.add_argument("--top", type=int, default=20)
    parser.add_argument("--shortlist", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--output", type=Path, help="a new .csv file for every ranked shortlist")
    given = parser.parse_args()
    show_log()

    model, corpus = loadable_model(given.model), Corpus.open(given.corpus)
    reading = Reading.of_model(model)
    queries = draw_queries(corpus, reading, given.from_year, given.queries, given.seed)
    suggest = cm.suggest_references  # imported before the clock starts
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "queries.parquet"
        pq.write_table(pa.table({"id": list(queries), "year": [given.from_year - 1] * len(queries)}), file)
        whole = {"top": given.shortlist, "shortlist": given.shortlist}
        started = time.perf_counter()
        found = suggest(model, file, given.output, corpus=given.corpus, dtype=given.dtype, **whole)
        seconds = time.perf_counter() - started

    ranked = {id: list(rows) for id, rows in itertools.groupby(found, lambda each: each.first)}
    rows = [recalls(ranked.get(id, []), references, given.top) for id, references in queries.items()]
    recall = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    figures = {
        "papers": corpus.papers,
        "queries": len(queries),
        "top": given.top,
        "shortlist": given.shortlist,
        "model_may_have_read_more_since": reading.unknown,
        "recall": {name: with_interval(values) for name, values in recall.items()},
        "paired_gain_over_shortlist": {
            name: with_interval(recall[name] - recall["shortlist"]) for name in ("model", "both")
        },
        "seconds_a_query_with_loading": round(seconds / len(queries), 3),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
