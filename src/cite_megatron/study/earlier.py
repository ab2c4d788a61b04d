"""Lets a study that release 0.1 or 0.2 began go on with its own datasets, and so with its trained runs.

Those releases held out other papers, and had other defaults. If the settings leave none of their runs of use,
the study starts afresh with today's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from cite_megatron.dataset.arms import AWARE
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.progress import log
from cite_megatron.run.config import TrainSettings
from cite_megatron.study.config import StudyArm, StudyConfig
from cite_megatron.study.data import StudyData
from cite_megatron.study.fairness import Yardstick
from cite_megatron.study.folders import StepFolders
from cite_megatron.study.recipes import Recipe, Recipes, dataset_of, fitted

Training = TypeVar("Training", bound=TrainSettings)


def released_files(study: Path) -> Iterator[Path]:
    """What release 0.1, which kept no list of its files, wrote where this one writes too."""
    return study.glob("synthetic/synthetic[0-9][0-9][0-9][0-9].xml.gz")


def with_earlier_defaults(settings: Training) -> Training:
    """One batch for any dataset, and one rate with or without LoRA. Later runs must match the earlier."""
    return replace(
        settings,
        batch_rows=settings.batch_rows or settings.FULL_BATCH_ROWS,
        lr=settings.lr or settings.FULL_LR,
    )


def earlier_recipes(
    config: StudyConfig, data: StudyData, folders: StepFolders, arms: Sequence[StudyArm], base: Pretrained
) -> Recipes | None:
    paper = config.arm(AWARE.name)
    if not (candidates := data.earlier_datasets(paper)):
        return None
    yardsticks = {each.path: Yardstick.of(paper.build, each.manifest) for each in candidates}

    def recipe(arm: StudyArm, dataset: Dataset, probes: Dataset) -> Recipe:
        arm = replace(arm, train=with_earlier_defaults(arm.train))
        # Each arm then counted epochs of its own rows.
        return Recipe(dataset, arm.files, (fitted(arm, dataset, yardsticks[probes.path]), arm.train))

    def runs(arm: StudyArm, dataset: Dataset, probes: Dataset) -> int:
        slots = [slot for slot in folders.slots_with_runs() if slot.arm == arm.name and not slot.finetuned]
        follows = recipe(arm, dataset, probes).settings_of
        return sum(
            any(follows(run, slot.seed or 0, base) for run in folders.stored("runs", slot.label))
            for slot in slots
        )

    def stored(arm: StudyArm, probes: Dataset) -> Dataset | None:
        if arm.dataset == paper.dataset:
            return probes
        alike = (each for each in data.earlier_datasets(arm) if _lists(each) == _lists(probes))
        return max(alike, key=lambda dataset: runs(arm, dataset, probes), default=None)

    def runs_in_all(probes: Dataset) -> int:
        return sum(runs(arm, dataset, probes) for arm in arms if (dataset := stored(arm, probes)))

    # There are two if PubMedQA was added to the tasks, which then left its papers out.
    probes = max(candidates, key=lambda each: (runs_in_all(each), _lists(each)))
    if not runs_in_all(probes):
        return None
    log.warning(
        "%s: goes on with the papers, hold-out and defaults that an earlier release gave it, so as to keep "
        "its runs; for today's, give a new output folder",
        folders.study,
    )
    recipes = {}
    folders.use("build", probes.path, finished=True)
    for arm in arms:
        if (dataset := stored(arm, probes)) is None:
            dataset = dataset_of(data.without_heldout_papers(arm, probes), config, data)
        elif dataset is not probes:
            folders.use("build", dataset.path, finished=True)
        if dataset:
            recipes[arm.name] = recipe(arm, dataset, probes)
    return Recipes(probes, recipes, earlier=True)


def _lists(dataset: Dataset) -> int:
    """How many of the lists that it excludes are PubMedQA's."""
    return sum(file.get("format") == "pubmedqa" for file in dataset.manifest["excluded"]["files"])
