"""Says whether the models have read the papers that they were asked about, as far as their records show."""

from collections.abc import Iterable, Iterator
from typing import Any

from cite_megatron.evaluate.config import HELDOUT_TASKS
from cite_megatron.evaluate.scores import Scores
from cite_megatron.progress import counted
from cite_megatron.reading import EARLIER_RELEASE
from cite_megatron.report.comparison import Comparison
from cite_megatron.report.document import Text
from cite_megatron.report.setup import spread

_PUBMEDQA = "pubmedqa"
_STAKES = "Their conclusions give the answers away, so PubMedQA and the means may be too high."


def exposure_blocks(group: Comparison) -> Iterator[Text]:
    first = group.members[0][1]
    papers = {
        **({_PUBMEDQA: "the papers of these PubMedQA questions"} if _PUBMEDQA in first.outcomes else {}),
        **({"probes": "the held-out papers"} if first.outcomes.keys() & HELDOUT_TASKS else {}),
    }
    trained = {
        arm: every
        for arm, members in group.arms.items()
        if (every := [scores for _, scores in members if any(_record(scores).values())])
    }
    doubts: dict[tuple[str, str], list[str]] = {}  # the arms, by the papers in doubt and the reason
    cleared: dict[str, list[str]] = {}  # the arms, by the papers that they have not read
    for arm, every in trained.items():
        reasons = {kind: ", and ".join(_doubts(every, kind)) for kind in papers}
        read = [_exposure(scores, _PUBMEDQA).get("read", 0) for scores in every]
        if any(read):
            asked = counted(len(first.outcomes[_PUBMEDQA]), "question")
            yield Text(
                "warning", f"{arm} has read the papers of {spread(read)} of PubMedQA's {asked}. {_STAKES}"
            )
            del reasons[_PUBMEDQA]
        for reason in dict.fromkeys(reasons.values()):
            which = " or ".join(papers[kind] for kind in reasons if reasons[kind] == reason)
            (doubts.setdefault((which, reason), []) if reason else cleared.setdefault(which, [])).append(arm)

    for (which, reason), arms in doubts.items():
        whether = f"{arms[0]} has" if len(arms) == 1 else f"each of {_listed(arms)} has"
        stakes = f" {_STAKES}" if which == papers.get(_PUBMEDQA) else ""
        yield Text("warning", f"It is unknown whether {whether} read {which}, since {reason}.{stakes}")
    notes = [f"The training of {_listed(arms)} took in none of {which}." for which, arms in cleared.items()]
    if (probes := _exposure(first, "probes")).get("left_out"):
        counts = f"{probes['left_out']:,} of the {probes['papers']:,} held-out papers"
        notes.append(f"The questions leave out {counts}, which a model had read.")
    if papers:
        yield Text(
            "note", " ".join([*notes, "No record shows what the base model's makers gave it to read."])
        )


def _record(scores: Scores) -> dict[str, Any]:
    """Earlier releases kept none, and noted exclusions only for the models that they had trained."""
    unrecorded = {"stages": [], "unknown": [EARLIER_RELEASE] if "excluded" in scores.model else []}
    return scores.model.get("reading", unrecorded)


def _exposure(scores: Scores, kind: str) -> dict[str, int]:
    return (scores.exposure or {}).get(kind, {})


def _doubts(seeds: Iterable[Scores], kind: str) -> list[str]:
    reasons = []
    for record in map(_record, seeds):
        reasons += record["unknown"]
        if kind == _PUBMEDQA and any(stage.get("without_pmid") for stage in record["stages"]):
            reasons.append("it read papers that have no PMID to be matched by")
    return list(dict.fromkeys(reasons))


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
