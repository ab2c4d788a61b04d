"""The steps that make and score a study's models. Each returns its result at once if that is finished and
still right, and makes it first if not."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import yaml

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import DamagedError, InputError, StoppedError
from cite_megatron.evaluate.config import FINETUNE_ARM, EvalConfig
from cite_megatron.evaluate.finetune import FinetuneConfig, finetune_model, training_dataset
from cite_megatron.evaluate.origin import loadable_model, model_digest
from cite_megatron.evaluate.questions import scores_provenance
from cite_megatron.evaluate.scores import Scores
from cite_megatron.export.card import add_scores, is_own_card
from cite_megatron.export.stage import export_model, is_current
from cite_megatron.folders.digests import Provenance, fingerprint
from cite_megatron.folders.files import atomic_file
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.folders.results import MANIFEST, read_manifest
from cite_megatron.hardware import gpu_count
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.progress import log
from cite_megatron.reading import is_edited
from cite_megatron.run.checkpoints import Checkpoints, KeptModels, stored_weights
from cite_megatron.run.config import TrainConfig, TrainSettings, resolved, steps_at
from cite_megatron.run.record import Run, run_provenance
from cite_megatron.settings import from_dict, to_dict
from cite_megatron.study.config import StudyConfig
from cite_megatron.study.data import Slot, StepFolders, is_earlier
from cite_megatron.study.recipes import Recipe, Recipes, has_begun, with_earlier_defaults
from cite_megatron.workers import STOP_FILE_VARIABLE, stop_requests

_STOP_FILE = ".stop"


@dataclass(frozen=True)
class Model:
    source: str  # a Hugging Face name or folder
    run: Path | None = None
    earlier_export: Path | None = None  # of the same run, which an earlier release may have fine-tuned


@dataclass(frozen=True)
class Stage:
    """One piece of work, as a command and as a call that does the same."""

    arguments: Sequence[str]
    settings: Any
    output: Path
    call: Callable[[], object]
    trains: bool = True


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

    def curve(self, slot: Slot, model: Model) -> Iterator[tuple[Slot, Model]]:
        """What the run of `model` was at each share of `curve`."""
        assert model.run
        run = Run.open(model.run)
        for step, share in steps_at(self._config.curve, run.steps).items():
            if self._has_model(slot, run, step):
                yield slot._replace(share=share), self._exported(f"{slot.label}-step{step}", run, step)
            else:
                log.warning(
                    "%s: kept no model at %g of its training, so the curve lacks that point; name its arm "
                    "and seed to train it again",
                    *(run.path, share),
                )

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
        self._folders.use("eval", folder, finished=(finished := _holds_scores(folder)), minor=slot.share < 1)
        if not finished:
            from cite_megatron.evaluate.harness import evaluate_model

            call = partial(evaluate_model, model.source, folder, settings)
            run_stage(Stage(["eval", model.source], settings, folder, call, trains=False), self._config)
        if model.run and not is_earlier(export := Path(model.source)) and is_own_card(export):
            add_scores(export, Scores.open(folder).figures())
        return folder

    @cached_property
    def _scoring(self) -> tuple[EvalConfig, Provenance]:
        """What all models share is read once. They get the same questions, in the base model's template."""
        probes, base = self._recipes.probes, self.base.source
        trained_on = dict.fromkeys(str(recipe.dataset.path) for recipe in self._recipes.by_arm.values())
        settings = replace(self._config.scoring, probes=str(probes.path), unread_by=(base, *trained_on))
        if settings.chat_template or settings.text:
            settings = replace(settings, chat_template_from=settings.chat_template_from or base)
        return settings, scores_provenance(settings, model=None, probes=probes.fingerprint)

    def _made(
        self, slot: Slot, recipe: Recipe, starts: Sequence[str], stage: Callable[[_Job], Stage] | None
    ) -> Model | None:
        job = self._job(slot, recipe, starts, may_train=bool(stage))
        finished = (job.folder / MANIFEST).exists()
        if not (finished or stage):
            return None
        self._folders.use("finetune" if slot.finetuned else "train", job.folder, finished=finished)
        if stage and not finished:
            run_stage(stage(job), self._config)
        return self._exported(slot.label, Run.open(job.folder))

    def _job(self, slot: Slot, recipe: Recipe, starts: Sequence[str], may_train: bool) -> _Job:
        """A run's own record says whether it is the one, since its name depends on the release."""
        seed, models = slot.seed or 0, [Pretrained.open(start) for start in starts]
        found = [
            _Job(folder, model.name, settings)
            for model in models
            for folder in self._folders.stored("runs", slot.label)
            if (settings := recipe.settings_of(folder, seed, model))
        ]
        with_curve = [job for job in found if slot.finetuned or self._gives_curve(slot, job.folder)]
        if usable := with_curve if may_train else found:
            return max(usable, key=lambda job: ((job.folder / MANIFEST).exists(), job in with_curve))
        for job in found[:1]:
            log.warning("%s: lacks a model of `curve`, so it stays and is trained again beside", job.folder)
        settings, weights = replace(recipe.settings[0], seed=seed), models[0].fingerprint()
        key = run_provenance(
            settings,
            model=weights,
            dataset=recipe.dataset.fingerprint,
            arm=recipe.files,
            base=models[0].folder,
        ).key
        return _Job(self._folders.vacant("runs", slot.label, key, has_begun), starts[0], settings)

    def _gives_curve(self, slot: Slot, folder: Path) -> bool:
        """Whether the run has each model of `curve`, or has yet to reach it."""
        run = Run.open(folder)
        reached = run.steps if run.finished else max(Checkpoints(folder).steps(), default=0)
        wanted = steps_at(self._config.curve, run.steps)
        return all(self._has_model(slot, run, step) for step in wanted if step <= reached)

    def _has_model(self, slot: Slot, run: Run, step: int) -> bool:
        # An unfinished run may yet prune a checkpoint.
        stored = stored_weights(run.path) if run.finished else KeptModels(run.path).steps()
        exports = self._folders.stored("models", f"{slot.label}-step{step}")
        return step in stored or any(is_current(export, run.path, step) for export in exports)

    def _exported(self, label: str, run: Run, step: int | None = None) -> Model:
        """An export that is outdated or was edited stays where it is: it may be the only copy of a model."""
        key = fingerprint([run.fingerprint])
        first = self._folders.named("models", label, key)
        earlier = first if is_earlier(first) and not is_edited(first, read_manifest(first)) else None
        # Only its name tells whose an earlier release's export is.
        stored = (
            each for each in self._folders.stored("models", label) if each == first or not is_earlier(each)
        )
        folder = next((export for export in stored if is_current(export, run.path, step)), None)
        if folder is None and step is None and not Checkpoints(run.path).steps():
            if (folder := earlier) is None:
                raise InputError(
                    f"{run.path}: has no checkpoint left, and no export that is as it was written; "
                    "restore either, or move the run away to train it again"
                )
            log.warning("%s: is scored as it is, since its run has no checkpoint left to export", folder)
        finished = folder is not None
        folder = folder or self._folders.vacant("models", label, key, _is_model)
        self._folders.use("export", folder, finished=finished, minor=True)
        if not finished:
            export_model(run.path, folder, step=step)
        return Model(str(folder), run.path, earlier if earlier != folder else None)


def run_stage(stage: Stage, config: StudyConfig) -> None:
    """Lets a trainer save when the study is told to stop.

    The settings are saved beside the output, so that the stage can also be run by hand.
    """
    study, file = Path(config.output), stage.output.with_name(f"{stage.output.name}.settings.yaml")
    claim(study, file)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(file) as partial:
        partial.write_text(yaml.safe_dump(to_dict(stage.settings), sort_keys=False), encoding="utf-8")
    launcher = _launcher(config, stage.trains)
    if not (launcher or stage.trains):
        stage.call()  # scoring keeps its answers as it goes, so SIGTERM may simply end it
        return
    with stop_requests() as request:
        if launcher:
            words = ["-m", "cite_megatron", *stage.arguments, f"--output={stage.output}", f"--config={file}"]
            failed = _run_command([*launcher, *words], stage, config, request.is_set)
        else:
            stage.call()
            failed = False
        if failed or request.is_set():
            cause = "was told to stop" if request.is_set() else "failed, as said above"
            raise StoppedError(
                f"{stage.output}: {stage.arguments[0]} {cause}; the same study command goes on from here"
            )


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


def _launcher(config: StudyConfig, trains: bool) -> Sequence[str]:
    """What stands before `-m cite_megatron`, or nothing for work that is done in this process.

    A stage on GPUs gets a process of its own, so that it starts with their whole memory.
    """
    gpus = gpu_count()
    processes = config.processes or gpus
    if trains and config.launcher:
        return config.launcher
    if trains and processes > 1:
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={processes}"]
    return [sys.executable] if gpus else []


def _run_command(
    command: Sequence[str], stage: Stage, config: StudyConfig, must_stop: Callable[[], bool]
) -> bool:
    """Whether it failed. A trainer is asked to stop through a file, since launchers kill what they signal."""
    study = Path(config.output)
    stop_file = study / _STOP_FILE
    remove_own(study, stop_file)
    claim(study, stop_file)
    environment = {**os.environ, STOP_FILE_VARIABLE: str(stop_file.absolute())}
    if not (stage.trains and config.launcher):  # a user's launcher may import the files beside it
        environment["PYTHONSAFEPATH"] = "1"  # or a script in the working folder could shadow a library
    try:
        # A stage's own results are progress here: stdout is for the study's table.
        with subprocess.Popen(command, stdout=2, env=environment) as process:
            while process.returncode is None and not must_stop():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            if stage.trains:
                stop_file.touch()
            else:
                process.terminate()
        return process.returncode != 0
    finally:
        remove_own(study, stop_file)
