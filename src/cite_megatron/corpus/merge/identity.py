"""The one rule for what a paper is. docs/corpus.md gives it in the same five sentences.

1. A record replaces an earlier one only if the same source lists both, whole, under the same id.
2. All other records that share an id are one paper, unless their PMIDs or other surer ids differ, or one
   source lists them as two.
3. A paper has the ids and references of all its records, and the text of the most trusted one.
4. A retraction from any source holds for every record of the paper.
5. The numbers that a table gives its own papers are not PMIDs.

plan.py has the last. Only the first depends on the order of the files.
"""

import enum
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cite_megatron._native.graph import ABSENT, IdIndex
from cite_megatron.corpus.batches import ONLY_ADDS, Source
from cite_megatron.corpus.ids import DOI_KIND, ID_KINDS, OTHER_KIND, PMID_KIND, Keys

Places = NDArray[np.uint32]
Mask = NDArray[np.bool_]
Codes = NDArray[np.uint8]

_FILE_BITS = 21  # of a record's trust


class Fate(enum.IntEnum):
    """From NO_ABSTRACT on, the names are the summary's causes."""

    PAPER = 0
    DELETION = 1
    NO_ABSTRACT = 2
    RETRACTED = 3
    REPLACED = 4
    MERGED = 5
    DELETED = 6


@dataclass(frozen=True)
class Claims:
    """Ids that records give beside their own."""

    record: Places
    kind: Codes
    key: Keys


@dataclass(frozen=True)
class Records:
    """All the inputs' records, in the order in which they apply."""

    key: Keys  # of the id under which its source lists it
    kind: Codes  # of that id
    source: Codes
    version: NDArray[np.uint16]
    abstract: Mask
    retracted: Mask
    deletion: Mask
    lacks: Codes  # not 0 for a partial record
    file: Places  # the place of its input among all, by name
    claims: Claims

    def ids(self, kind: int, among: Mask) -> tuple[Places, Keys]:
        """The ids of one kind that these records have, and before them the record of each. Own ids end it."""
        given = (self.claims.kind == kind) & among[self.claims.record]
        own = np.flatnonzero(among & (self.kind == kind)).astype(np.uint32)
        return np.append(self.claims.record[given], own), np.append(self.claims.key[given], self.key[own])


def decide(records: Records, deleted_keys: Keys, threads: int) -> tuple[Codes, Places, Mask]:
    """Each record's fate, the number of its paper or ABSENT, and whether its passages count."""
    groups = first_places(records.key, threads)
    live = standing(groups, records.source, records.version, records.lacks)
    # A deletion withdraws the id itself, so no other source keeps a paper under it.
    deleted = _any_in_group(groups, live & records.deletion)
    if len(deleted_keys):
        deleted |= IdIndex(deleted_keys).find(records.key, threads) != ABSENT
    live &= ~deleted

    trust = _trust(records)
    groups = _joined(groups, records, live, trust, threads)
    leads = _highest(groups, trust | records.abstract.astype(np.uint32) << 31, live)
    retracted = _retracted(groups, records, live, trust)
    fates = np.select(
        [records.deletion, deleted, ~live, ~leads, ~records.abstract, retracted],
        [Fate.DELETION, Fate.DELETED, Fate.REPLACED, Fate.MERGED, Fate.NO_ABSTRACT, Fate.RETRACTED],
        Fate.PAPER,
    ).astype(np.uint8)
    is_full_text = np.isin(records.source, (Source.PMC, Source.S2ORC)) & (records.lacks == 0)
    return fates, np.where(live, groups, np.uint32(ABSENT)), _highest(groups, trust, live & is_full_text)


def first_places(keys: Keys, threads: int = 1) -> Places:
    """For each key, the place of the first that equals it. That place serves as the number of their group."""
    return IdIndex(keys).find(keys, threads)


def standing(groups: Places, sources: Codes, versions: NDArray[np.uint16], lacks: Codes) -> Mask:
    """Whether each record outlasts the others that its source lists under its id, which `groups` numbers.

    The last stands, or of PubMed's the highest version. Partial ones must lack the same fields too.
    """
    contested = _any_in_group(groups, groups != np.arange(len(groups), dtype=np.uint32)) & (
        lacks != ONLY_ADDS
    )
    rivals = first_places(
        (groups[contested].astype(np.uint64) << 8 | sources[contested]) << 8 | lacks[contested]
    )
    places, versions = np.arange(len(rivals), dtype=np.uint32), versions[contested]
    # Deletions and the records of other sources have version 0, and nothing before them can stand.
    last_reset = np.zeros(len(rivals), np.uint32)
    np.maximum.at(last_reset, rivals[versions == 0], places[versions == 0])
    stands = ~contested
    stands[contested] = _highest(rivals, versions, places >= last_reset[rivals])
    return stands


def _trust(records: Records) -> NDArray[np.uint32]:
    """Ranks the records. But for the lowest bit, it is equal just where one source lists by one kind of id.

    Full texts and bare links come last. The kind of the own id decides next, then the source, and within a
    source a whole record comes before a partial one.
    """
    trust = ((records.source < Source.PMC).astype(np.uint32) << 3 | OTHER_KIND - records.kind) << 5
    trust |= np.uint8(max(Source)) - records.source
    trust <<= _FILE_BITS
    # Anyone may write a table or a bibliography, so each is a source of its own unless its ids say otherwise.
    by_file = (records.source == Source.TABLE) | (records.source == Source.BIBLIOGRAPHY)
    if by_file.any():
        trust[by_file] |= _first_with_same_ids(records)[records.file[by_file]]
    return trust << 1 | (records.lacks == 0)


def _first_with_same_ids(records: Records) -> Places:
    """For each file, the first of the tables that it is linked with by ids of their own."""
    own = (records.source == Source.TABLE) & ~np.isin(records.kind, (PMID_KIND, DOI_KIND))
    files = records.file[own]
    others = files[first_places(records.key[own])]
    firsts = np.arange(records.file.max() + 1, dtype=np.uint32)
    for pair in np.unique(np.stack([files, others])[:, files != others], axis=1).T:
        firsts[firsts == firsts[pair].max()] = firsts[pair].min()
    return firsts


def _joined(groups: Places, records: Records, live: Mask, trust: NDArray[np.uint32], threads: int) -> Places:
    """`groups` numbers the records by their own ids. The result numbers them by paper.

    Groups are joined by one kind of id after another, the surest first. A wrong join would give wrong edges,
    so a group stays apart from those with its id if it is at odds with any of them.
    """
    listed = live & (records.source != Source.LINKS)
    for kind in (kind for kind in range(len(ID_KINDS)) if kind in records.claims.kind):
        values = _ids_of_groups(kind, groups, records, live, trust)
        holders = np.flatnonzero(values).astype(np.uint32)
        meetings = first_places(values[holders], threads)
        del values
        meets = np.bincount(meetings, minlength=len(holders))[meetings] > 1
        if not meets.any():
            continue
        holders, meetings = holders[meets], first_places(meetings[meets].astype(np.uint64))

        at_odds = _of_one_source(holders, meetings, groups[listed], trust[listed] >> 1)
        for surer in range(kind):
            at_odds |= _differ(meetings, _ids_of_groups(surer, groups, records, live, trust)[holders])
        holders, meetings = holders[~at_odds], meetings[~at_odds]
        numbers = np.arange(len(groups), dtype=np.uint32)
        numbers[holders] = holders[first_places(meetings.astype(np.uint64))]
        groups = numbers[groups]
    return groups


def _ids_of_groups(kind: int, groups: Places, records: Records, live: Mask, trust: Places) -> Keys:
    """One id of this kind for each group, or 0. With no more than one, a join never leads to another."""
    values = np.zeros(len(groups), np.uint64)
    given = np.flatnonzero((records.claims.kind == kind) & live[records.claims.record])
    given = given[np.argsort(trust[records.claims.record[given]], kind="stable")]
    values[groups[records.claims.record[given]]] = records.claims.key[given]
    own = live & (records.kind == kind)
    values[groups[own]] = records.key[own]
    return values


def _of_one_source(holders: Places, meetings: Places, groups: Places, sources: NDArray[np.uint32]) -> Mask:
    """Marks the holders that meet another from one of their sources. `groups` and `sources` are by record."""
    members = IdIndex(holders.astype(np.uint64)).find(groups.astype(np.uint64), 1)
    members, sources = members[members != ABSENT], sources[members != ABSENT]
    together = first_places(meetings[members].astype(np.uint64) << 32 | sources)
    found = np.zeros(len(holders), bool)
    found[members[_differ(together, members + np.uint64(1))]] = True
    return found


def _differ(meetings: Places, values: Keys) -> Mask:
    """Marks all that have a value, where those of one meeting are not all the same."""
    has = values != 0
    one = np.zeros(len(meetings), np.uint64)
    one[meetings[has]] = values[has]
    return has & _any_in_group(meetings, has & (values != one[meetings]))


def _retracted(groups: Places, records: Records, live: Mask, trust: NDArray[np.uint32]) -> Mask:
    """Spreads by ids, so it also reaches doubtful records that stay apart, but never another PMID's."""
    found = _any_in_group(groups, live & records.retracted)
    if not found.any():
        return found
    has_pmid = (_ids_of_groups(PMID_KIND, groups, records, live, trust) != 0)[groups]
    for kind in (*range(len(ID_KINDS)), PMID_KIND):  # a DOI may have led to a PMID
        holders, keys = records.ids(kind, live)
        is_told_apart = has_pmid[holders] & (kind != PMID_KIND)
        reached = np.isin(keys, keys[found[holders] & ~is_told_apart])
        reached[~is_told_apart] = np.isin(keys[~is_told_apart], keys[found[holders]])
        found[holders[reached]] = True
        found = _any_in_group(groups, found)
    return found


def _any_in_group(groups: Places, marked: Mask) -> Mask:
    found = np.zeros(len(groups), bool)
    found[groups[marked]] = True
    return found[groups]


def _highest(groups: Places, scores: NDArray[np.integer], among: Mask) -> Mask:
    """Marks, of those `among` each group, the last that has the highest score."""
    if not among.any():
        return among
    ranks = scores.astype(np.uint64) << 32 | np.arange(len(groups), dtype=np.uint32)
    ranks[~among] = 0
    best = np.zeros(len(groups), np.uint64)
    np.maximum.at(best, groups, ranks)
    return among & (best[groups] == ranks)
