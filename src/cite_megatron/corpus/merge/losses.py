"""Accounts for each input's records and references, and warns of the inputs that lost most of either."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from cite_megatron._native.graph import ABSENT
from cite_megatron.corpus.ids import clean_ids, id_keys
from cite_megatron.corpus.merge.aliases import SHARED, PaperIndex
from cite_megatron.corpus.merge.identity import Fate
from cite_megatron.corpus.merge.parts import Part
from cite_megatron.corpus.merge.plan import ChunkPlan, Nodes
from cite_megatron.progress import counted, log, printable

SKIPPED, LOSSES = "skipped.txt", "losses.txt"

_BOTH = {"no_id": "no usable id", "bad": "malformed, and skipped"}
CAUSES = {
    "records": {
        "no_abstract": "no abstract",
        "retracted": "retracted",
        "replaced": "replaced by another record",
        "merged": "merged with another record of the same paper",
        "deleted": "deleted",
        "too_large": "over the size limit",
        "not_prose": "an abstract that is data, not prose",
        "known_fault": "a fault that the publisher is known to ship",
        **_BOTH,
    },
    "references": {
        **_BOTH,
        "malformed": "a malformed id",
        "citing_absent": "from a record that is not in the corpus",
        "cited_absent": "to a paper that is not in the corpus",
        "shared_id": "an id that two papers claim",
        "self": "to the paper itself",
        "repeated": "repeated",
    },
}
# Of those with one cause. All PubMed has hundreds of files that are mostly without abstracts.
_NAMED_FILES = 3


@dataclass
class Account:
    """Of one input. Its losses leave out what is as it should be, such as a replaced record's references."""

    part: Part
    pieces: list[ChunkPlan] = field(default_factory=list)
    records: Counter[str] = field(init=False)  # by Fate's names and the readers' causes
    references: Counter[str] = field(init=False)
    links: int = 0  # references between two papers, repeats included
    excused: int = 0  # references of its records that are no papers

    def __post_init__(self) -> None:
        self.records = Counter(self.part.dropped_records)
        self.references = Counter(self.part.dropped_references)
        self.excused = self.references["citing_absent"]

    def add_records(self, piece: ChunkPlan) -> None:
        self.pieces.append(piece)
        counts = np.bincount(piece.fates, minlength=len(Fate))
        self.records.update({fate.name.lower(): int(counts[fate]) for fate in Fate})

    def add_references(self, citing: Nodes, cited: Nodes, of_records: bool) -> None:
        found = _causes(citing, cited)
        self.references.update(found)
        self.links += len(citing) - sum(found.values())
        self.excused += found["citing_absent"] if of_records else 0


@dataclass(frozen=True)
class Loss:
    kind: tuple[str, str]  # of what, and its cause
    message: str


def losses_of(account: Account, index: PaperIndex | None) -> list[Loss]:
    """With no `index`, the references have not been looked up."""
    name, records = printable(account.part.label), account.records
    references = account.references - Counter(citing_absent=account.excused)
    deletes = records["deletion"] or any(chunk.has("deletions") for chunk in account.part.chunks)
    used = records["paper"] + records["merged"]
    gives_nothing = not (used or account.links or deletes)
    # Later files are meant to replace and delete records, so that is a loss only where nothing is left.
    ordinary = ("paper", "merged", "deletion", *(() if gives_nothing else ("replaced", "deleted")))
    lost = Counter({cause: count for cause, count in records.items() if count and cause not in ordinary})
    if (account.links or references) and account.pieces and all(each.only_adds for each in account.pieces):
        del lost["no_abstract"]  # a table of edges that gives ids too

    found = []
    of_records = records.total() - records["deletion"]
    for what, counts, read in (
        ("records", lost, of_records),
        ("references", references, references.total() + account.links),
    ):
        if 2 * counts.total() <= read or what == "references" and index is None:
            continue
        cause, count = counts.most_common(1)[0]
        example = (
            _record_example(account, cause) if what == "records" else _edge_example(account, cause, index)
        )
        message = (
            f"{name}: {'gives no paper and no edge; it ' if gives_nothing else ''}lost {counts.total():,} of "
            f"{counted(read, what[:-1])} ({count:,}: {CAUSES[what][cause]}"
            f"{f', such as {printable(example[:200])}' if example else ''})"
        )
        found.append(Loss((what, cause), message))
    if gives_nothing and not (found or references):
        found.append(Loss(("", ""), f"{name}: gives no paper and no edge, since it holds no records"))
    return found


def report_losses(losses: Sequence[Loss], folder: Path | None) -> None:
    """Lists them all in `folder`, if there is one, and warns of the first few of each kind."""
    if losses and folder:
        (folder / LOSSES).write_text("".join(f"{loss.message}\n" for loss in losses), encoding="utf-8")
    by_kind = defaultdict(list)
    for loss in losses:
        by_kind[loss.kind].append(loss.message)
    for messages in by_kind.values():
        if len(messages) > _NAMED_FILES and folder:
            messages = [f"{messages[0]}; the corpus's {LOSSES} lists {len(messages) - 1:,} more such files"]
        for message in messages:
            log.warning("%s", message)


def list_skipped(parts: Sequence[Part], folder: Path) -> None:
    chunks = [(part.path, chunk) for part in parts for chunk in part.chunks if chunk.has("skipped")]
    if not chunks:
        return
    count, first = 0, ""
    with (folder / SKIPPED).open("w", encoding="utf-8") as file:
        for path, chunk in chunks:
            lines = [printable(path + fault) for fault in chunk.read("skipped")["fault"].to_pylist()]
            file.writelines(f"{line}\n" for line in lines)
            count, first = count + len(lines), first or lines[0]
    log.warning(
        "left out %s, listed in the corpus's %s; the first: %s", counted(count, "bad record"), SKIPPED, first
    )


def _causes(citing: Nodes, cited: Nodes) -> Mapping[str, int]:
    """Each under the first that applies."""
    worse = np.maximum(citing, cited)
    citing_absent = int(np.count_nonzero(citing == ABSENT))
    return {
        "citing_absent": citing_absent,
        "cited_absent": int(np.count_nonzero(worse == ABSENT)) - citing_absent,
        "shared_id": int(np.count_nonzero(worse == SHARED)),
        "self": int(np.count_nonzero(citing[citing == cited] < SHARED)),
    }


def _record_example(account: Account, cause: str) -> str:
    if cause.upper() not in Fate.__members__:
        return account.part.record_examples.get(cause, "")
    places = ((piece, np.flatnonzero(piece.fates == Fate[cause.upper()])[:1]) for piece in account.pieces)
    return next(piece.chunk.own_ids(rows)[0].as_py() for piece, rows in places if len(rows))


def _edge_example(account: Account, cause: str, index: PaperIndex | None) -> str:
    assert index
    for edge in account.part.sample_edges:
        keys = [id_keys(clean_ids(ids, [])) for ids in edge]
        nodes = index.find(pa.array(keys, pa.list_(pa.uint64())))
        if _causes(nodes[:1], nodes[1:]).get(cause):
            return " citing ".join(" ".join(ids) for ids in edge)
    return account.part.reference_examples.get(cause, "")
