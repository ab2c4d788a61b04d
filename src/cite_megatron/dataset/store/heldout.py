"""Writes the held-out papers and pairs with their text, so that evaluation needs no corpus."""

from typing import Any

import numpy as np
import pyarrow as pa

from cite_megatron.dataset.columns import Strings, as_strings, sizes, slices
from cite_megatron.dataset.pairs.heldout import edges_among
from cite_megatron.dataset.pairs.plan import PairPlan
from cite_megatron.dataset.sources import write_papers
from cite_megatron.dataset.store.reader import (
    HELDOUT,
    HELDOUT_EDGES,
    HELDOUT_PAIRS,
    HELDOUT_PAPERS,
    HELDOUT_TRIALS,
    WATCHED,
    in_turn,
)
from cite_megatron.dataset.store.writer import DatasetWriter
from cite_megatron.dataset.tokens.samples import KINDS, LINKED, Samples, Split
from cite_megatron.dataset.tokens.texts import WHOLE, Texts


def write_heldout(
    writer: DatasetWriter, texts: Texts, plan: PairPlan, scored: Split, watched: Split
) -> dict[str, Any]:
    """Returns the counts for the manifest."""
    corpus, template = texts.sources.corpus, texts.sources.template
    nodes = np.union1d(plan.scored.papers, plan.watched.papers)
    papers = corpus.take(nodes, ["id", "title", "text"])
    written = write_papers(template, papers)
    edges = edges_among(corpus, nodes)
    table = pa.table([papers["id"], papers["title"], written], schema=HELDOUT_PAPERS)
    tables = {
        "papers": table.append_column(WATCHED, pa.array(np.isin(nodes, plan.watched.papers))),
        "edges": pa.table(list(edges.T), schema=HELDOUT_EDGES),
        "pairs": _pairs_table(texts, scored.pairs, nodes, written),
        "trials": _label_trials(texts, _pairs_table(texts, watched.aware, nodes, written), writer.row_tokens),
    }
    for name, table in tables.items():
        writer.write_table(f"{HELDOUT}/{name}", table)
    kinds = np.bincount(scored.pairs.kinds, minlength=len(KINDS)).tolist()
    return {
        "reserved": plan.reserved,
        "papers": len(nodes),
        "edges": len(edges),
        "pairs": len(scored.aware),
        **dict(zip(KINDS, kinds, strict=True)),
        WATCHED: {"papers": len(plan.watched.papers), "pairs": len(watched.aware)},
    }


def _pairs_table(texts: Texts, pairs: Samples, nodes: np.ndarray, written: Strings) -> pa.Table:
    def strings(numbers: np.ndarray) -> Strings:
        sources, kept = texts.source[numbers], texts.kept_bytes(numbers)
        are_papers = np.isin(sources, nodes).all()  # then they have been read already
        whole = written.take(np.searchsorted(nodes, sources)) if are_papers else texts.sources.texts(sources)
        return slices(whole, 0, np.where(kept == WHOLE, sizes(whole), kept))

    linked = pairs.kinds == LINKED
    template = texts.sources.template
    columns = [
        *(texts.ids.take(numbers) for numbers in pairs.slots.T),
        *(strings(numbers) for numbers in pairs.slots.T),
        [KINDS[kind] for kind in pairs.kinds],
        linked,
        pa.array(pairs.first_cites, mask=~linked),
        [template.label(*pair) for pair in zip(linked, pairs.first_cites, strict=True)],
    ]
    return pa.table(columns, schema=HELDOUT_PAIRS)


def _label_trials(texts: Texts, pairs: pa.Table, row_tokens: int) -> pa.Table:
    """A row for each `LabelTrial`."""
    template = texts.sources.template
    half = len(pairs) // 2
    rows = in_turn(pairs[:half].to_pylist(), pairs[half:].to_pylist())
    wholes = []
    for number, pair in enumerate(rows):
        # With directed sentences, an unlinked pair is tried against each direction equally often.
        first_cites = pair["first_cites"] if pair["linked"] else number % 4 == 1
        for label in (template.label(True, first_cites), template.unlinked):
            wholes.append(template.sample(pair["first_text"], pair["second_text"], label))
    bounds, tokens = texts.encoder.encode(as_strings(wholes))
    begin = np.array(texts.encoder.tokenizer.begin_ids, np.int32)
    ids = [np.append(begin, part) for part in np.split(tokens, bounds[1:])[:-1]]
    trials = []
    for pair, linked, unlinked in zip(rows, ids[::2], ids[1::2], strict=True):
        most = min(len(linked), len(unlinked)) - 1  # each way keeps a token of its own
        shared = np.flatnonzero(linked[:most] != unlinked[:most]).min(initial=most)
        if max(len(linked), len(unlinked)) <= row_tokens:
            fields = linked[:shared], linked[shared:], unlinked[shared:], pair["linked"]
            trials.append(dict(zip(HELDOUT_TRIALS.names, fields, strict=True)))
    return pa.Table.from_pylist(trials, HELDOUT_TRIALS)
