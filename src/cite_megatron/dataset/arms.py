"""The arms of a study, as data: which pairs each takes, and whether it keeps them together and labelled.

To add an arm, make an `Arm` and list it in `ARMS`. `Split.arm` in tokens/samples.py writes its samples.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Group(IntEnum):
    """The sets of pairs that a build can draw."""

    LINKED = 0
    NEGATIVES = 1  # unlinked: uniform or matched, as the setting `negatives` says
    STAND_INS = 2  # unlinked, one for each linked pair and as alike in topic
    SPARES = 3  # held out only: uniform pairs, when the negatives are matched


@dataclass(frozen=True)
class Arm:
    name: str
    meaning: str
    groups: tuple[Group, ...] = (Group.LINKED, Group.NEGATIVES)
    together: bool = True  # whether the papers of a pair share a sample
    labelled: bool = True
    # An arm that is another one, built with other settings, names that arm and those settings.
    variant_of: "Arm | None" = None
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def files(self) -> str:
        """The name of the dataset's .bin and .idx that this arm trains on."""
        return (self.variant_of or self).name


AWARE = Arm("aware", "linked and unlinked pairs, each with its label")
UNAWARE = Arm("unaware", "the same abstracts, one to a sample", together=False, labelled=False)
UNLABELLED = Arm("unlabelled", "the same pairs without the label", labelled=False)
TOPICAL = Arm("topical", "pairs matched by topic in place of linked ones", (Group.NEGATIVES, Group.STAND_INS))
MATCHED = Arm(
    "matched", "unlinked pairs that are matched by topic", variant_of=AWARE, settings={"negatives": "matched"}
)
PASSAGES = Arm(
    "passages", "a citing passage with the cited abstract", variant_of=AWARE, settings={"form": "passages"}
)
PARTNERS = Arm(
    "partners", "pairs of which up to eight share a first paper", variant_of=AWARE, settings={"partners": 8}
)

ARMS = {arm.name: arm for arm in (AWARE, UNAWARE, UNLABELLED, TOPICAL, MATCHED, PASSAGES, PARTNERS)}
PAPER_ARMS = (UNAWARE, AWARE)  # the control and the treatment of the method's paper
