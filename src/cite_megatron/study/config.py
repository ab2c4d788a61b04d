"""The settings of a study, and what each of its arms is trained on. docs/study.md explains each key."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from cite_megatron.corpus.origin import Columns
from cite_megatron.dataset.arms import ARMS, AWARE, PAPER_ARMS
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.errors import SettingsError
from cite_megatron.evaluate.config import PLANTED_TASKS, EvalConfig
from cite_megatron.evaluate.finetune import FinetuneConfig
from cite_megatron.report.comparison import BASE
from cite_megatron.run.config import TrainedShare, TrainSettings
from cite_megatron.settings import OneOf, PositiveCount, Range, Settings, checked, from_dict, to_dict
from cite_megatron.study.planted import QUESTIONS, UNTRAINED, WORLD, PlantedConfig

PAPER_DATASET = "paper"

_ARM_NAME = re.compile(r"[a-z0-9][a-z0-9_]{0,39}")


@dataclass(frozen=True)
class StudyArm:
    """An arm with all its settings."""

    name: str
    kind: str  # the built-in arm that it is, or starts from
    # The paper's two arms share a dataset. Any other has its own, so that adding one outdates nothing.
    dataset: str
    build: BuildConfig
    files: str  # the arm of that dataset which is trained on
    train: TrainSettings
    planted: PlantedConfig | None  # the world that its papers come from


@dataclass(frozen=True, kw_only=True)
class StudyConfig(Settings):
    model: str
    output: str
    inputs: tuple[str, ...] = ()  # files, folders and globs, or one corpus
    citations: tuple[str, ...] = ()
    columns: Columns = field(default_factory=dict)
    skip_bad: bool = False
    synthetic_papers: PositiveCount | None = None  # in place of `inputs`
    planted: PlantedConfig | None = None  # likewise
    arms: tuple[str, ...] = tuple(arm.name for arm in PAPER_ARMS)
    custom_arms: dict[str, dict[str, Any]] = field(default_factory=dict)
    seeds: tuple[Annotated[int, Range(0, 2**63 - 1)], ...] = (0,)
    curve: tuple[TrainedShare, ...] = ()  # the shares of training at which each model is scored too

    build: dict[str, Any] = field(default_factory=dict)
    train: TrainSettings = field(default_factory=TrainSettings)
    finetune: FinetuneConfig | None = None
    eval: EvalConfig = field(default_factory=EvalConfig)

    processes: PositiveCount | None = None  # that train together; by default one for each GPU
    launcher: tuple[str, ...] = ()  # starts training in place of torchrun on this machine
    workers: PositiveCount | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.inputs, self.synthetic_papers, self.planted))) != 1:
            raise SettingsError(
                "give the study's papers as either inputs=PATH, synthetic_papers=N or planted"
            )
        for key in ("arms", "seeds"):
            values = getattr(self, key)
            if not values or len(set(values)) < len(values):
                raise SettingsError(f"{key} must list one or more, each once")
        object.__setattr__(self, "output", os.path.expanduser(self.output))
        self._check_arms()

    @property
    def base_model(self) -> str:
        return (
            os.path.join(self.output, WORLD, UNTRAINED)
            if self.planted and self.model == UNTRAINED
            else self.model
        )

    @property
    def scoring(self) -> EvalConfig:
        """`eval`, in which a planted world sets its own questions."""
        if not self.planted:
            return self.eval
        questions = os.path.join(self.output, WORLD, QUESTIONS)
        return replace(self.eval, tasks=self.eval.tasks or PLANTED_TASKS, task_data=questions)

    def arm(self, name: str) -> StudyArm:
        changes = dict(self.custom_arms.get(name, {}))
        source = f"custom_arms.{name}" if name in self.custom_arms else "build"
        given = ARMS.get(name, AWARE).name
        kind = ARMS[checked(f"{source}.arm", changes.pop("arm", given), Annotated[str, OneOf(ARMS)])]
        training = checked(f"{source}.train", changes.pop("train", {}), dict[str, Any])
        train = from_dict(TrainSettings, _merged(to_dict(self.train), training), f"{source}.train")
        planted = self._world(
            checked(f"{source}.planted", changes.pop("planted", {}), dict[str, Any]), source
        )
        as_paper = kind in PAPER_ARMS and not changes and planted == self.planted
        shared = as_paper and (name == kind.name or bool(training))
        values = _merged(_merged(self.build, kind.settings), changes)
        _refuse_what_the_study_sets(
            {
                "build.tokenizer": ("tokenizer" in values, "the model's own is used"),
                "build.arms": ("arms" in values, "list them in the study's arms"),
                "train.seed": (train.seed, "list it in seeds"),
                "train.keep_at": (train.keep_at, "list those shares in curve"),
            }
        )
        train = replace(train, keep_at=self.curve)
        files = sorted(arm.name for arm in PAPER_ARMS) if shared else [kind.files]
        build = from_dict(BuildConfig, {**values, "tokenizer": self.model, "arms": files}, source)
        return StudyArm(name, kind.name, PAPER_DATASET if shared else name, build, kind.files, train, planted)

    def _world(self, changes: dict[str, Any], source: str) -> PlantedConfig | None:
        if not changes:
            return self.planted
        if not self.planted or changes.keys() - {"missing", "wrong"}:
            raise SettingsError(
                f"{source}.planted: an arm may change only missing and wrong, of the study's planted"
            )
        return from_dict(PlantedConfig, {**to_dict(self.planted), **changes}, f"{source}.planted")

    def _check_arms(self) -> None:
        _refuse_what_the_study_sets(
            {
                "finetune.seed": (self.finetune and self.finetune.seed, "list it in seeds"),
                "eval.task_data": (self.planted and self.eval.task_data, "`planted` makes the questions"),
                "eval.probes": (self.eval.probes, "the study's own held-out papers are used"),
                "eval.unread_by": (self.eval.unread_by, "the base model and the study's datasets are used"),
            }
        )
        for name in self.custom_arms:
            if name in (BASE, PAPER_DATASET, *ARMS) or not _ARM_NAME.fullmatch(name):
                raise SettingsError(
                    f"custom_arms: {name!r} is taken or unfit; use a new name of up to 40 of a-z, 0-9 and _"
                )
        known = (*ARMS, *self.custom_arms)
        for name in (AWARE.name, *self.arms):
            if name not in known:
                raise SettingsError(
                    f"arms: unknown arm {name}; the arms are {', '.join(known)} ({BASE} is always scored)"
                )
            self.arm(name)


def _refuse_what_the_study_sets(taken: Mapping[str, tuple[object, str]]) -> None:
    for key, (given, advice) in taken.items():
        if given:
            raise SettingsError(f"{key} cannot be set in a study; {advice}")


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, change in changes.items():
        both_sections = isinstance(change, dict) and isinstance(values.get(key), dict)
        merged[key] = _merged(values[key], change) if both_sections else change
    return merged
