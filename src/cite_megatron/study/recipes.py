"""What each arm of a study trains on and with which settings, and which stored run is the result.

To be compared fairly, arms train equally long, and each has a control with the same settings.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from cite_megatron.dataset.arms import AWARE, UNAWARE
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.config import HELDOUT_TASKS
from cite_megatron.folders.results import MANIFEST
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.progress import log
from cite_megatron.reading import Reading
from cite_megatron.run.config import TrainSettings, default_batch_rows, run_rows
from cite_megatron.run.record import START, Run
from cite_megatron.study.config import PAPER_DATASET, StudyArm, StudyConfig
from cite_megatron.study.data import StepFolders, StudyData

Training = TypeVar("Training", bound=TrainSettings)


@dataclass(frozen=True)
class Yardstick:
    """The size of the aware arm, whose epoch is every arm's. So adding an arm changes no other's length."""

    build: BuildConfig
    rows: float
    pairs: float
    tokens: float

    @classmethod
    def of(cls, build: BuildConfig, manifest: Mapping[str, Any], scale: float = 1) -> "Yardstick":
        """`manifest` is that of the study's dataset, or of a pilot that is `scale` times smaller."""
        aware = manifest["arms"][AWARE.name]
        pairs = manifest.get("training", {}).get("pairs", aware["samples"])
        return cls(build, scale * aware["rows"], scale * pairs, scale * aware["tokens"])

    def sized(self, arm: StudyArm) -> StudyArm:
        """Other `partners` make a pair cheaper or dearer. The arm gets as many as fill the same tokens."""
        own, build = arm.build, self.build
        if own.partners == build.partners or not build.pairs or own.pairs != build.pairs:
            return arm
        return replace(arm, build=replace(own, pairs=None, tokens=round(self.tokens)))

    def fitted(self, settings: TrainSettings, build: BuildConfig, arm_rows: int) -> TrainSettings:
        """With the study's batch, and as many epochs of an arm of `arm_rows` as give the study's length."""
        batch_rows = settings.batch_rows or default_batch_rows(round(self.rows))
        settings, rows = replace(settings, batch_rows=batch_rows, lr=settings.peak_lr), self._rows_of(build)
        if settings.steps is not None or rows == arm_rows:
            return settings
        return replace(settings, epochs=max(1, round(settings.epochs * rows)) / arm_rows)

    def _rows_of(self, build: BuildConfig) -> float:
        """An arm that asks for more pairs, or for shorter rows, asks for a longer epoch."""
        rows = self.rows * self.build.row_tokens / build.row_tokens
        if (build.pairs, build.tokens) == (self.build.pairs, self.build.tokens):
            return rows
        return rows * (int(build.pairs) / self.pairs if build.pairs else int(build.tokens or 0) / self.tokens)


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


def todays_recipes(config: StudyConfig, data: StudyData, arms: Sequence[StudyArm]) -> Recipes:
    """Builds the datasets of the arms that are asked for. Any other arm needs to have its own already."""
    paper = config.arm(AWARE.name)
    probes = data.dataset(paper)
    yardstick, recipes = Yardstick.of(paper.build, probes.manifest), {}
    for arm in arms:
        shared = arm.dataset == paper.dataset
        if dataset := probes if shared else _dataset_of(yardstick.sized(arm), config, data):
            recipes[arm.name] = Recipe(dataset, arm.files, (_fitted(arm, dataset, yardstick),))
    return Recipes(probes, recipes)


def earlier_recipes(
    config: StudyConfig, data: StudyData, folders: StepFolders, arms: Sequence[StudyArm], base: Pretrained
) -> Recipes | None:
    """Lets a study that release 0.1 or 0.2 began go on with its own datasets, and so with its trained runs.

    Those releases held out other papers, and had other defaults. If the settings leave none of their runs of
    use, there are no such recipes, and the study starts afresh with today's.
    """
    paper = config.arm(AWARE.name)
    if not (candidates := data.earlier_datasets(paper)):
        return None
    yardsticks = {each.path: Yardstick.of(paper.build, each.manifest) for each in candidates}

    def recipe(arm: StudyArm, dataset: Dataset, probes: Dataset) -> Recipe:
        arm = replace(arm, train=with_earlier_defaults(arm.train))
        # Each arm then counted epochs of its own rows.
        return Recipe(dataset, arm.files, (_fitted(arm, dataset, yardsticks[probes.path]), arm.train))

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
            sized = yardsticks[probes.path].sized(arm)
            dataset = _dataset_of(data.without_heldout_papers(sized, probes), config, data)
        elif dataset is not probes:
            folders.use("build", dataset.path, finished=True)
        if dataset:
            recipes[arm.name] = recipe(arm, dataset, probes)
    return Recipes(probes, recipes, earlier=True)


def with_earlier_defaults(settings: Training) -> Training:
    """One batch for any dataset, and one rate with or without LoRA. Later runs must match the earlier."""
    return replace(
        settings,
        batch_rows=settings.batch_rows or settings.FULL_BATCH_ROWS,
        lr=settings.lr or settings.FULL_LR,
    )


def comparisons(arms: Sequence[StudyArm]) -> dict[str, tuple[str, ...]]:
    """For each arm, the trained arms that the report subtracts from it."""
    pairs = set()
    for arm in arms:
        # An arm with no peer of its own shows the effect of its changes, against the built-in arm.
        if arm.name != AWARE.name:
            pairs.add((peer(AWARE.name, arm, arms) or AWARE.name, arm.name))
        pairs.add(
            (arm.name, UNAWARE.name if arm.kind == UNAWARE.name else peer(UNAWARE.name, arm, arms) or "")
        )
    names = [arm.name for arm in arms]
    return {one: tuple(two for two in names if one != two and (one, two) in pairs) for one in names}


def peer(kind: str, arm: StudyArm, arms: Sequence[StudyArm]) -> str | None:
    """The other arm of this kind that trains as `arm` does: on the same pairs, or else on the study's own."""
    alike = [
        each for each in arms if each.kind == kind and each.name != arm.name and _trains_alike(each, arm)
    ]
    same_pairs = [each for each in alike if _pairs_of(each) == _pairs_of(arm)]
    studys_own = [each for each in alike if each.dataset == PAPER_DATASET]
    return next((each.name for each in same_pairs + studys_own), None)


def has_begun(run: Path) -> bool:
    return (run / START / MANIFEST).exists()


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


def _dataset_of(arm: StudyArm, config: StudyConfig, data: StudyData) -> Dataset | None:
    if arm.name in config.arms:
        return data.dataset(arm)
    with suppress(FileNotFoundError, InputError):  # a file that it names has gone
        if (data.dataset_folder(arm) / MANIFEST).exists():
            return data.dataset(arm)
    return None


def _fitted(arm: StudyArm, dataset: Dataset, yardstick: Yardstick) -> TrainSettings:
    return yardstick.fitted(arm.train, arm.build, dataset.manifest["arms"][arm.files]["rows"])


def _trains_alike(one: StudyArm, other: StudyArm) -> bool:
    return replace(one.train, lr=one.train.peak_lr) == replace(other.train, lr=other.train.peak_lr)


def _pairs_of(arm: StudyArm) -> object:
    return replace(arm.build, arms=(AWARE.name,)), arm.planted


def _lists(dataset: Dataset) -> int:
    """How many of the lists that it excludes are PubMedQA's."""
    return sum(file.get("format") == "pubmedqa" for file in dataset.manifest["excluded"]["files"])
