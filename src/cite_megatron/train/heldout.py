"""Measures a model on what it is not trained on: the loss on held-out papers and on each blended source,
and how often it prefers a held-out pair's true label."""

from collections.abc import Sequence

import numpy as np

from cite_megatron.dataset.store.reader import LabelTrial, in_turn
from cite_megatron.model.batch import Row
from cite_megatron.plan.resolve import Plan
from cite_megatron.plan.rows import GeneralRows, PackedRows
from cite_megatron.progress import log
from cite_megatron.run.record import BLEND_LOSS, sample_size_of
from cite_megatron.train.trainer import Trainer

# Rows and label trials, where the settings give none.
_ON_GPU = 128, 512
_ON_CPU = 2, 8


class HeldoutChecks:
    """The same rows and trials at every step, so that the figures of a run can be compared."""

    def __init__(self, plan: Plan) -> None:
        config, dataset = plan.config, plan.dataset
        rows, trials = _ON_GPU if plan.job.hardware.is_gpu else _ON_CPU
        rows = rows if config.heldout_rows is None else config.heldout_rows
        trials = trials if config.label_trials is None else config.label_trials
        papers = PackedRows(dataset, config.arm, heldout=True, vocabulary=plan.model.architecture.vocabulary)
        self._rows = {"heldout_loss": [papers[number] for number in range(min(rows, len(papers)))]}
        for number, source in enumerate(plan.blend if rows else ()):
            self._rows[BLEND_LOSS + source.name] = _general_rows(plan, number, rows)
        chosen = _balanced(dataset.heldout_label_trials(), trials) if trials else []
        self._linked = np.array([trial.linked for trial in chosen])
        self._trial_rows = _trial_rows(chosen, dataset.row_tokens)

    def measure(self, trainer: Trainer) -> dict[str, float]:
        figures = {}
        for name, rows in self._rows.items():
            if targets := sum(row.targets for row in rows):
                figures[name] = float(trainer.sample_losses(rows).sum() / targets)
                figures[sample_size_of(name)] = int(targets)
        if self._trial_rows:
            linked_loss, unlinked_loss = trainer.sample_losses(self._trial_rows).reshape(-1, 2).T
            figures["label_accuracy"] = float(np.mean((linked_loss < unlinked_loss) == self._linked))
            figures[sample_size_of("label_accuracy")] = len(self._linked)
        return figures


def _general_rows(plan: Plan, number: int, count: int) -> list[Row]:
    """From the documents that tokenising held out, or else from the rows that the run never reaches."""
    source = plan.blend[number]
    if source.heldout_prefix:
        vocabulary = plan.model.architecture.vocabulary
        rows = GeneralRows(source.heldout_prefix, plan.dataset.row_tokens, vocabulary)
        chosen = np.linspace(0, len(rows), min(count, len(rows)), endpoint=False, dtype=int)
    else:
        rows, chosen = plan.general[number], plan.stream.unreached(number)[:count]
    if len(chosen) == 0:
        log.warning("blend: the run trains on all of %s, so it has no held-out loss", source.name)
    return [rows[int(row)] for row in chosen]


def _balanced(trials: Sequence[LabelTrial], count: int) -> list[LabelTrial]:
    """As many of each label, where there are both, so that always saying the same scores a half."""
    linked, unlinked = ([trial for trial in trials if trial.linked == label] for label in (True, False))
    return (in_turn(linked, unlinked) or list(trials))[:count]


def _trial_rows(trials: Sequence[LabelTrial], row_tokens: int) -> list[Row]:
    """Two samples for each trial, in order, whose targets are the label's tokens."""
    groups: list[list[tuple[list[int], int]]] = []
    room = 0
    for trial in trials:
        for label in (trial.linked_ids, trial.unlinked_ids):
            sample = trial.context_ids + label
            if len(sample) > room:
                groups.append([])
                room = row_tokens
            groups[-1].append((sample, len(trial.context_ids)))
            room -= len(sample)
    return [Row.of(*zip(*group, strict=True)) for group in groups]
