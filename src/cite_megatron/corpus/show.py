"""Describes a corpus, or one paper of it, as text or JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cite_megatron.corpus.batches import PAPER_SCHEMA
from cite_megatron.corpus.ids import spelled_as
from cite_megatron.corpus.merge.losses import CAUSES
from cite_megatron.corpus.store import Corpus
from cite_megatron.errors import InputError
from cite_megatron.progress import counted, printable

_SUMMARY_KEYS = ("papers", "edges", "passages", "files", "deletions", "records", "references")
_NOTES = {
    "passages": "citing passages",
    "other_ids": "other ids of the papers",
    "shared_ids": "ids that two papers claim",
}
_BLOCK_EDGES = 1 << 24
_LISTED_PAPERS = 20
_BAR_CHARACTERS = 30


def summary_text(summary: Mapping[str, Any]) -> str:
    """Accounts for every record and reference."""
    papers, edges, files = (counted(summary[f"{noun}s"], noun) for noun in ("paper", "edge", "file"))
    lines = [f"{papers} and {edges}, from {files}"]
    for what in ("records", "references"):
        lines.append(f"{summary[what]['read']:>13,} {what} read")
        dropped = summary[what]["dropped"].items()
        lines += [f"{count:>13,}   dropped: {CAUSES[what][cause]}" for cause, count in dropped if count]
    lines += [f"{summary[key]:>13,} {note}" for key, note in _NOTES.items() if summary[key]]
    return "\n".join(lines)


def show_corpus(path: str | Path, as_json: bool = False) -> str:
    corpus = Corpus.open(path)
    corpus.verify()
    cited_by = np.zeros(corpus.papers, np.int64)
    for _, targets in _blocks(corpus):
        np.add.at(cited_by, targets, 1)
    cites = np.diff(corpus.offsets)
    facts = {key: corpus.manifest[key] for key in (*_SUMMARY_KEYS, "years")}
    facts |= {key: corpus.manifest.get(key, 0) for key in _NOTES}
    facts["isolated_papers"] = int(np.count_nonzero((cites == 0) & (cited_by == 0)))
    facts["degrees"] = {"cites": _distribution(cites), "cited_by": _distribution(cited_by)}
    if as_json:
        return json.dumps(facts, indent=2)

    sections = [f"{summary_text(facts)}\n{facts['isolated_papers']:>13,} papers have no edge"]
    for name, title in (("cites", "papers cited"), ("cited_by", "times cited")):
        degrees = facts["degrees"][name]
        heading = f"Papers by {title} (mean {degrees['mean']:.1f}, most {degrees['max']:,})"
        sections.append(_bars(heading, degrees["papers"]))
    periods: Counter[str] = Counter()
    for year, papers in facts["years"].items():
        periods[f"{int(year) // 5 * 5}-{int(year) // 5 * 5 + 4}" if year.isdigit() else year] += papers
    return "\n\n".join([*sections, _bars("Papers by year", periods)])


def show_paper(path: str | Path, paper: str, as_json: bool = False) -> str:
    corpus = Corpus.open(path)
    corpus.verify()
    found = corpus.resolve([paper.encode(errors="replace").decode()])
    if paper.isdecimal() and not found.matched[0]:  # Semantic Scholar's files write their ids so
        found = corpus.resolve([spelled_as("s2_corpus", paper)])
    node = int(found.nodes[0])
    if node < 0 and found.matched[0]:
        claimants = ", ".join(map(repr, corpus.take(found.papers[:_LISTED_PAPERS], ["id"])["id"].to_pylist()))
        raise InputError(f"{path}: several papers claim the id {paper!r}; give one of {claimants}")
    if node < 0:
        example = corpus.take([0], ["id"])["id"][0]
        raise InputError(
            f"{path}: no paper has the id {paper!r} (ids here look like {example.as_py()!r}); "
            "papers that have no abstract, or are retracted or deleted, are left out"
        )
    edges = [start + np.flatnonzero(targets == node) for start, targets in _blocks(corpus)]
    neighbours: dict[str, NDArray[Any]] = {
        "cites": corpus.targets[corpus.offsets[node] : corpus.offsets[node + 1]],
        "cited_by": np.searchsorted(corpus.offsets, np.concatenate([[], *edges]), side="right") - 1,
    }
    facts = corpus.take([node], PAPER_SCHEMA.names).to_pylist()[0] | {"other_ids": corpus.other_ids(node)}
    if as_json:
        ids = {name: corpus.take(nodes, ["id"])["id"].to_pylist() for name, nodes in neighbours.items()}
        return json.dumps({**facts, **ids}, indent=2)

    lines = [_title_line(facts), "", facts["text"], ""]
    if others := [id for ids in facts["other_ids"].values() for id in ids]:
        lines.append(f"Other ids: {'  '.join(others)}")
    for name, label in (("languages", "Languages"), ("publication_types", "Types"), ("mesh", "MeSH")):
        lines += [f"{label}: {'; '.join(facts[name])}"] if facts[name] else []
    for name, label in (("cites", "Cites"), ("cited_by", "Cited by")):
        count = len(neighbours[name])
        listed = corpus.take(neighbours[name][:_LISTED_PAPERS], ["id", "title", "year"]).to_pylist()
        lines += ["", f"{label} {counted(count, 'paper')}", *(f"  {_title_line(each)}" for each in listed)]
        lines += [f"  and {count - len(listed):,} more; --json lists all"] if count > len(listed) else []
    # Control characters in a paper's text would be commands to the terminal.
    return "\n".join(map(printable, lines))


def _title_line(paper: Mapping[str, Any]) -> str:
    return f"{paper['id']}  {paper['title']}" + (f" ({paper['year']})" if paper["year"] else "")


def _blocks(corpus: Corpus) -> Iterator[tuple[int, NDArray[np.uint32]]]:
    for start in range(0, corpus.edges, _BLOCK_EDGES):
        yield start, corpus.targets[start : start + _BLOCK_EDGES]


def _distribution(degrees: NDArray[np.int64]) -> dict[str, Any]:
    """Counts papers in ranges that double: 0, 1, 2-3, 4-7 and so on."""
    counts = np.bincount(np.frexp(degrees)[1])
    ranges = [str(bits) if bits < 2 else f"{2 ** (bits - 1)}-{2**bits - 1}" for bits in range(len(counts))]
    papers = dict(zip(ranges, counts.tolist(), strict=True))
    return {"mean": float(degrees.mean()), "max": int(degrees.max()), "papers": papers}


def _bars(heading: str, counts: Mapping[str, int]) -> str:
    scale = _BAR_CHARACTERS / max(counts.values())
    rows = [
        f"{name:>13} {count:>11,} {'#' * round(count * scale)}".rstrip() for name, count in counts.items()
    ]
    return "\n".join([heading, *rows])
