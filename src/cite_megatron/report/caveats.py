"""What a reader must know before trusting the scores."""

from collections.abc import Iterator

from cite_megatron.evaluate.config import PAIR_PROBES, PUBLISHED_SIZES
from cite_megatron.evaluate.measures import favourite_share
from cite_megatron.report.comparison import Comparison
from cite_megatron.report.document import Text
from cite_megatron.report.setup import Training, spread
from cite_megatron.report.wording import label_of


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


def _blown_up(training: Training) -> Iterator[str]:
    for arm, seeds in training.items():
        for facts in seeds:
            if (change := facts.get("loss_change")) and change["far_above_start"]:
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
            from cite_megatron.run.record import Run

            if any(tensor["dtype"] != "float32" for tensor in Run.open(entry.run).start["tensors"].values()):
                earlier[entry.arm] = None
    loss = "which can remove much of what a short run has learned"
    if earlier:
        yield f"An earlier release rounded the scored weights of {', '.join(earlier)} to 16 bits, {loss}."
    if narrowed:
        yield f"The weights of {', '.join(narrowed)} were rounded to 16 bits for scoring, {loss}."
