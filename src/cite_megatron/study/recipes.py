"""What each arm of a study trains on and with which settings, and which stored run is the result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cite_megatron.dataset.arms import AWARE
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.config import HELDOUT_TASKS
from cite_megatron.folders.results import MANIFEST
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.reading import Reading
from cite_megatron.run.config import TrainSettings, run_rows
from cite_megatron.run.record import START, Run
from cite_megatron.study.config import StudyArm, StudyConfig
from cite_megatron.study.data import StudyData
from cite_megatron.study.fairness import Yardstick


@dataclass(frozen=True)
class Recipe:
    """All that decides a run but its seed and the model that it starts from."""

    dataset: Dataset
    files: str  # the dataset's arm
    # A new run takes the first. Any other is what an earlier release made of the same settings.
    settings: tuple[TrainSettings, ...]

    def settings_of(self, folder: Path, seed: int, model: Pretrained) -> TrainSettings | None:
        """Those with which the run in `folder` was begun, if it follows this recipe. It may be unfinished."""
        if not has_begun(folder):
            return None
        run, arm_rows = Run.open(folder), self.dataset.manifest["arms"][self.files]["rows"]
        for settings in (replace(each, seed=seed) for each in self.settings):
            if run.finished and settings.precision == "auto" == run.config.precision:
                # Otherwise a machine without GPUs would train a finished study all over again.
                settings = replace(settings, precision=run.start["settings"]["precision"])
            as_long = run.start["rows"] == run_rows(settings, arm_rows) and not run.start["earlier_lengths"]
            if as_long and run.began_with(settings, model=model, dataset=self.dataset, arm=self.files):
                return settings
        return None


@dataclass(frozen=True)
class Recipes:
    probes: Dataset  # whose held-out papers every model is asked about
    by_arm: dict[str, Recipe]
    earlier: bool = False  # whether the study goes on as an earlier release began it


def has_begun(run: Path) -> bool:
    return (run / START / MANIFEST).exists()


def todays_recipes(config: StudyConfig, data: StudyData, arms: Sequence[StudyArm]) -> Recipes:
    """Builds the datasets of the arms that are asked for. Any other arm needs to have its own already."""
    paper = config.arm(AWARE.name)
    probes = data.dataset(paper)
    yardstick, recipes = Yardstick.of(paper.build, probes.manifest), {}
    for arm in arms:
        if dataset := probes if arm.dataset == paper.dataset else dataset_of(arm, config, data):
            recipes[arm.name] = Recipe(dataset, arm.files, (fitted(arm, dataset, yardstick),))
    return Recipes(probes, recipes)


def dataset_of(arm: StudyArm, config: StudyConfig, data: StudyData) -> Dataset | None:
    if arm.name in config.arms:
        return data.dataset(arm)
    with suppress(FileNotFoundError, InputError):  # a file that it names has gone
        if (data.dataset_folder(arm) / MANIFEST).exists():
            return data.dataset(arm)
    return None


def fitted(arm: StudyArm, dataset: Dataset, yardstick: Yardstick) -> TrainSettings:
    return yardstick.fitted(arm.train, arm.build, dataset.manifest["arms"][arm.files]["rows"])


def refuse_arms_that_read_the_probes(config: StudyConfig, recipes: Recipes) -> None:
    """`eval` would drop those papers from every arm's questions, and leave the ones that are seldom drawn.

    Only ids count here. Any arm may read a held-out abstract under a second id, and `eval` drops those few.
    """
    if config.scoring.tasks and not set(config.scoring.task_names) & set(HELDOUT_TASKS):
        return
    probed = recipes.probes.heldout_papers()["id"].to_pylist()
    for name in config.arms:
        recipe = recipes.by_arm[name]
        if recipe.dataset.path == recipes.probes.path:
            continue
        if Reading().after(recipe.dataset, recipe.files).has_read_ids(probed).any():
            raise SettingsError(
                f"the arm {name} could train on papers that the probes use; give it the study's own "
                "seed, heldout_pairs, papers and exclude, or set eval.tasks=paper"
            )
