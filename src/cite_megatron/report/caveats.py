"""What a reader must know before trusting the scores: how each arm was made, and what it has read."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cite_megatron.evaluate.config import HELDOUT_TASKS, PAIR_PROBES, PUBLISHED_SIZES
from cite_megatron.evaluate.origin import training_facts
from cite_megatron.evaluate.scores import Scores, favourite_share
from cite_megatron.progress import counted
from cite_megatron.reading import EARLIER_RELEASE
from cite_megatron.report.comparison import Comparison, Entry
from cite_megatron.report.document import Block, Text, TextTable
from cite_megatron.report.measures import MEANS
from cite_megatron.report.wording import label_of, listed
from cite_megatron.run.record import Run

Manifests = Mapping[Path, Mapping[str, Any]]
Training = dict[str, list[dict[str, Any]]]  # for each trained arm, the facts of each seed

_COLUMNS = {
    "pairs": "Pairs",
    "tokens": "Tokens",
    "steps": "Steps",
    "batch_rows": "Rows a step",
    "lr": "Learning rate",
    "epochs": "Epochs",
}
_HELD_EQUAL = {"steps": "steps", "batch_rows": "rows a step", "lr": "learning rate"}  # in an arm's control

_PUBMEDQA = "pubmedqa"
_STAKES = "Their conclusions give the answers away, so PubMedQA and the means may be too high."


def training_of(group: Comparison, datasets: Manifests) -> Training:
    arms = {
        arm: [facts for entry, scores in members if (facts := _facts(entry, scores, datasets))]
        for arm, members in group.arms.items()
    }
    return {arm: seeds for arm, seeds in arms.items() if seeds}


def warnings_about(group: Comparison, training: Training) -> Iterator[Text]:
    for text in (
        *_blown_up(training),
        *_rounded(group),
        *_steps(training),
        *_limits(group),
        *_truncation(group),
        *_one_answer(group),
    ):
        yield Text("warning", text)


def why_void(group: Comparison, training: Training, pair: tuple[str, str], measure: str) -> str:
    """Why a difference between these two on this measure would mislead, whatever its interval; or nothing."""
    for arm in (arm for arm in pair if arm in group.arms):  # the other may be a baseline
        every = [scores for _, scores in group.arms[arm]]
        if any(map(_is_blown_up, training.get(arm, ()))):
            return f"training has damaged {arm}"
        if measure in (_PUBMEDQA, *MEANS) and any(_exposure(each, _PUBMEDQA).get("read") for each in every):
            return f"{arm} has read the papers of PubMedQA's questions"
        if measure in every[0].outcomes and any(favourite_share(each.outcomes[measure]) for each in every):
            return f"{arm} gives nearly all questions the same answer"
    if group.is_controlled(*pair):
        for key, name in _HELD_EQUAL.items():
            one, other = (spread(facts.get(key) for facts in training.get(arm, ())) for arm in pair)
            if one and other and one != other:
                return f"they differ in {name} ({one} and {other})"
    return ""


def exposure_blocks(group: Comparison) -> Iterator[Text]:
    """Whether the models have read the papers that they were asked about, as far as their records show."""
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
        whether = f"{arms[0]} has" if len(arms) == 1 else f"each of {listed(arms)} has"
        stakes = f" {_STAKES}" if which == papers.get(_PUBMEDQA) else ""
        yield Text("warning", f"It is unknown whether {whether} read {which}, since {reason}.{stakes}")
    notes = [f"The training of {listed(arms)} took in none of {which}." for which, arms in cleared.items()]
    if (probes := _exposure(first, "probes")).get("left_out"):
        counts = f"{probes['left_out']:,} of the {probes['papers']:,} held-out papers"
        notes.append(f"The questions leave out {counts}, which a model had read.")
    if papers:
        yield Text(
            "note", " ".join([*notes, "No record shows what the base model's makers gave it to read."])
        )


def setup_blocks(group: Comparison, training: Training) -> Iterator[Block]:
    yield Text("subheading", "Set-up")
    if training:
        known = [
            key for key in _COLUMNS if any(facts.get(key) for each in training.values() for facts in each)
        ]
        rows = [
            [arm, str(len(seeds)), *(spread(facts.get(key) for facts in seeds) for key in known)]
            for arm, seeds in training.items()
        ]
        yield TextTable(["Arm", "Seeds", *(_COLUMNS[key] for key in known)], rows)
    sentences = []
    if trained := _versions(facts["versions"] for seeds in training.values() for facts in seeds):
        sentences.append(f"Trained with {trained}.")
    every = [scores for _, scores in group.members]
    scored = _versions({**(scores.versions or {}), "lm-eval": scores.settings["lm_eval"]} for scores in every)
    templated = every[0].settings.get("chat_template")
    chat = (
        "The chat template was used, but not for the probes." if templated else "No chat template was used."
    )
    yield Text("note", " ".join([*sentences, f"Scored with {scored}.", chat]))


def spread(values: Iterable[float | None]) -> str:
    """One figure, or the least and the most."""
    known = sorted({value for value in values if value is not None})
    shown = [f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in known[:1] + known[1:][-1:]]
    return " to ".join(shown)


def _facts(entry: Entry, scores: Scores, datasets: Manifests) -> dict[str, Any] | None:
    """Release 0.1 kept these in the run and the dataset alone."""
    if entry.run is None:
        facts = scores.model.get("training")
        return facts and {**facts, "seed": entry.seed}
    run = Run.open(entry.run)
    settings = run.start["settings"]
    facts = training_facts({**run.start, **(run.manifest or {})})
    for manifest in datasets.values():
        if manifest["fingerprint"] == run.start["inputs"]["dataset"]:
            own_rows = run.start["rows"] * (1 - sum(source["weight"] for source in settings["blend"]))
            facts["epochs"] = round(own_rows / manifest["arms"][settings["arm"]]["rows"], 2)
            facts["pairs"] = manifest.get("training", {}).get("pairs")
    return {**facts, "seed": entry.seed, "loss_change": run.loss_change(), "heldout": run.heldout_figures()}


def _versions(records: Iterable[Mapping[str, Any] | None]) -> str:
    """Of the libraries. A stage's own number means nothing to a reader."""
    found = {
        (name, each) for record in records for name, each in (record or {}).items() if isinstance(each, str)
    }
    return ", ".join(f"{name} {version}" for name, version in sorted(found))


def _limits(group: Comparison) -> Iterator[str]:
    cut, firsts = {}, {}
    for _, scores in group.members:
        for task, rows in scores.outcomes.items():
            title = "Pair probes" if task == PAIR_PROBES else label_of(task).title
            whole = (scores.limited or {}).get(task)
            if scores.limited is None and len(rows) < PUBLISHED_SIZES.get(task, 0):
                firsts[task] = f"{title} ({len(rows):,} of {PUBLISHED_SIZES[task]:,})"
            elif task in (scores.limited or {}):
                cut[task] = f"{title} ({len(rows):,}{f' of {whole:,}' if whole else ''})"
    if cut:
        yield f"A limit cut these tasks to a random sample of their questions: {', '.join(cut.values())}."
    if firsts:
        yield (
            f"Release 0.1 scored only part of these tasks: {', '.join(firsts.values())}. "
            "Its limit took the first questions, which are no fair sample; if you gave one, run eval again."
        )


def _truncation(group: Comparison) -> Iterator[str]:
    every = [scores.outcomes for _, scores in group.members]
    for task, rows in every[0].items():
        if cut := max(sum(row.get("truncated", 0) for row in outcomes[task]) for outcomes in every):
            yield f"{cut:,} of {len(rows):,} prompts of {task} did not fit the model's context."


def _one_answer(group: Comparison) -> Iterator[str]:
    for task in group.members[0][1].outcomes:
        shares = {
            arm: max(favourite_share(scores.outcomes[task]) for _, scores in members)
            for arm, members in group.arms.items()
        }
        if named := [f"{arm} ({share:.0%})" for arm, share in shares.items() if share]:
            yield (
                f"{label_of(task).title}: nearly all questions get the same answer from {', '.join(named)}. "
                "Such an accuracy shows only how often that answer is right."
            )


def _steps(training: Training) -> Iterator[str]:
    steps = {arm: spread(facts["steps"] for facts in seeds) for arm, seeds in training.items()}
    if len(set(steps.values())) > 1:
        counts = ", ".join(f"{arm} {count}" for arm, count in steps.items())
        yield f"The arms differ in steps: {counts}. More training alone can move a score."


def _is_blown_up(facts: Mapping[str, Any]) -> bool:
    return bool((facts.get("loss_change") or {}).get("far_above_start"))


def _blown_up(training: Training) -> Iterator[str]:
    for arm, seeds in training.items():
        for facts in seeds:
            if _is_blown_up(facts):
                change = facts["loss_change"]
                loss = "held-out loss" if change["of"] == "heldout_loss" else "training loss"
                run = f"{arm}, seed {facts['seed']}," if len(seeds) > 1 else arm
                yield (
                    f"The {loss} of {run} ended far above its start: it went from {change['start']:.2f} to "
                    f"{change['end']:.2f}. Training has damaged this model; try a lower learning rate."
                )


def _rounded(group: Comparison) -> Iterator[str]:
    earlier: dict[str, None] = {}
    narrowed: dict[str, None] = {}
    for entry, scores in group.members:
        exported, scored = (scores.model.get("training") or {}).get("dtype"), scores.settings["dtype"]
        if exported == "float32" != scored:
            narrowed[entry.arm] = None
        elif exported is None and entry.run is not None:
            tensors = Run.open(entry.run).start["tensors"].values()
            if any(tensor["dtype"] != "float32" for tensor in tensors):
                earlier[entry.arm] = None
    loss = "which can remove much of what a short run has learned"
    if earlier:
        yield f"An earlier release rounded the scored weights of {', '.join(earlier)} to 16 bits, {loss}."
    if narrowed:
        yield f"The weights of {', '.join(narrowed)} were rounded to 16 bits for scoring, {loss}."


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
