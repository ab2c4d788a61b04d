"""The steps that make and score a study's models. Each returns its result at once if that is finished and
still right, and makes it first if not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import DamagedError, InputError
from cite_megatron.evaluate.config import FINETUNE_ARM, EvalConfig
from cite_megatron.evaluate.finetune import FinetuneConfig, finetune_model, training_dataset
from cite_megatron.evaluate.origin import loadable_model, model_digest
from cite_megatron.evaluate.provenance import scores_provenance
from cite_megatron.evaluate.scores import Scores
from cite_megatron.export.stage import export_model, is_current
from cite_megatron.folders.digests import Provenance, fingerprint
from cite_megatron.folders.results import MANIFEST, read_manifest
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.progress import log
from cite_megatron.reading import is_edited
from cite_megatron.run.checkpoints import Checkpoints
from cite_megatron.run.config import TrainConfig, TrainSettings, resolved
from cite_megatron.run.record import Run, run_provenance
from cite_megatron.settings import from_dict
from cite_megatron.study.config import StudyConfig
from cite_megatron.study.earlier import with_earlier_defaults
from cite_megatron.study.folders import Slot, StepFolders, is_earlier
from cite_megatron.study.launch import Stage, run_stage
from cite_megatron.study.recipes import Recipe, Recipes, has_begun


@dataclass(frozen=True)
class Model:
    source: str  # a Hugging Face name or folder
    run: Path | None = None
    earlier_export: Path | None = None  # of the same run, which an earlier release may have fine-tuned


@dataclass(frozen=True)
class _Job:
    """A run, which may be finished, begun or neither."""

    folder: Path
    start: str
    settings: TrainSettings


class Steps:
    """With `train=False` a step makes no run and finishes none, and returns None if it would have to."""

    def __init__(self, config: StudyConfig, folders: StepFolders, recipes: Recipes) -> None:
        self._config, self._folders, self._recipes = config, folders, recipes
        self._questions: dict[int, Dataset] = {}
        self.base = Model(loadable_model(config.base_model))

    def trained(self, slot: Slot, train: bool) -> Model | None:
        recipe = self._recipes.by_arm[slot.arm]

        def stage(job: _Job) -> Stage:
            from cite_megatron.train.entry import train_model

            given = {"model": job.start, "data": str(recipe.dataset.path), "arm": recipe.files}
            whole = from_dict(TrainConfig, {**vars(job.settings), **given, "output": job.folder})
            arguments = ["train", *(f"--{key}={value}" for key, value in given.items())]
            return Stage(arguments, job.settings, job.folder, partial(train_model, whole))

        return self._made(slot, recipe, [self.base.source], stage if train else None)

    def finetuned(self, slot: Slot, model: Model, settings: FinetuneConfig, train: bool) -> Model | None:
        seed, task_data = slot.seed or 0, settings.task_data or self._config.eval.task_data
        settings = replace(settings, seed=seed, task_data=task_data)
        settings = with_earlier_defaults(settings) if self._recipes.earlier else settings
        if seed not in self._questions:  # all the models share a tokenizer
            self._questions[seed] = Dataset.open(training_dataset(self.base.source, settings))
        questions = self._questions[seed]
        recipe = Recipe(questions, FINETUNE_ARM, (resolved(settings, questions),))

        def stage(job: _Job) -> Stage:
            assert isinstance(job.settings, FinetuneConfig)
            call = partial(finetune_model, job.start, job.folder, job.settings)
            return Stage(["finetune", job.start], job.settings, job.folder, call)

        starts = [model.source, *([str(model.earlier_export)] if model.earlier_export else [])]
        return self._made(slot, recipe, starts, stage if train else None)

    def scores(self, slot: Slot, model: Model) -> Path:
        settings, shared = self._scoring
        key = replace(shared, inputs={**shared.inputs, "model": model_digest(model.source)}).key
        folder = self._folders.named("scores", slot.label, key)
        self._folders.use("eval", folder, finished=(finished := _holds_scores(folder)))
        if not finished:
            from cite_megatron.evaluate.harness import evaluate_model

            call = partial(evaluate_model, model.source, folder, settings)
            run_stage(Stage(["eval", model.source], settings, folder, call, trains=False), self._config)
        return folder

    @cached_property
    def _scoring(self) -> tuple[EvalConfig, Provenance]:
        """What all models share is read once. They get the same questions, in the base model's template."""
        probes, base = self._recipes.probes, self.base.source
        trained_on = dict.fromkeys(str(recipe.dataset.path) for recipe in self._recipes.by_arm.values())
        settings = replace(self._config.scoring, probes=str(probes.path), unread_by=(base, *trained_on))
        if settings.chat_template:
            settings = replace(settings, chat_template_from=settings.chat_template_from or base)
        return settings, scores_provenance(settings, model=None, probes=probes.fingerprint)

    def _made(
        self, slot: Slot, recipe: Recipe, starts: Sequence[str], stage: Callable[[_Job], Stage] | None
    ) -> Model | None:
        job = self._job(slot, recipe, starts)
        finished = (job.folder / MANIFEST).exists()
        if not (finished or stage):
            return None
        self._folders.use("finetune" if slot.finetuned else "train", job.folder, finished=finished)
        if stage and not finished:
            run_stage(stage(job), self._config)
        return self._exported(slot.label, Run.open(job.folder))

    def _job(self, slot: Slot, recipe: Recipe, starts: Sequence[str]) -> _Job:
        """A run's own record says whether it is the one, since its name depends on the release."""
        seed, models = slot.seed or 0, [Pretrained.open(start) for start in starts]
        found = [
            _Job(folder, model.name, settings)
            for model in models
            for folder in self._folders.stored("runs", slot.label)
            if (settings := recipe.settings_of(folder, seed, model))
        ]
        if found:
            return max(found, key=lambda job: (job.folder / MANIFEST).exists())
        settings, weights = replace(recipe.settings[0], seed=seed), models[0].fingerprint(models[0].tensors())
        key = run_provenance(
            settings,
            model=weights,
            dataset=recipe.dataset.fingerprint,
            arm=recipe.files,
            base=models[0].folder,
        ).key
        return _Job(self._folders.vacant("runs", slot.label, key, has_begun), starts[0], settings)

    def _exported(self, label: str, run: Run) -> Model:
        """An export that is outdated or was edited stays where it is: it may be the only copy of a model."""
        key = fingerprint([run.fingerprint])
        first = self._folders.named("models", label, key)
        earlier = first if is_earlier(first) and not is_edited(first, read_manifest(first)) else None
        # Only its name tells whose an earlier release's export is.
        stored = (
            each for each in self._folders.stored("models", label) if each == first or not is_earlier(each)
        )
        folder = next((export for export in stored if is_current(export, run.path)), None)
        if folder is None and not Checkpoints(run.path).steps():
            if (folder := earlier) is None:
                raise InputError(
                    f"{run.path}: has no checkpoint left, and no export that is as it was written; "
                    "restore either, or move the run away to train it again"
                )
            log.warning("%s: is scored as it is, since its run has no checkpoint left to export", folder)
        finished = folder is not None
        folder = folder or self._folders.vacant("models", label, key, _is_model)
        self._folders.use("export", folder, finished=finished)
        if not finished:
            export_model(run.path, folder)
        return Model(str(folder), run.path, earlier if earlier != folder else None)


def _is_model(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def _holds_scores(folder: Path) -> bool:
    if not (folder / MANIFEST).exists():
        return False
    try:
        Scores.open(folder)
    except DamagedError:
        log.warning("%s: is damaged, so the model is scored again", folder)
        return False
    return True
