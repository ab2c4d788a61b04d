"""Says what a study will cost before it starts: its steps, its disk space and its time.

It refuses datasets that cannot be built. A small pilot, made in a temporary folder, stands for each.
"""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cite_megatron.corpus.ingest import stored_corpus
from cite_megatron.corpus.inputs import find_inputs, is_result
from cite_megatron.dataset.arms import ARMS, AWARE, Group
from cite_megatron.dataset.build import build_dataset, check_build
from cite_megatron.errors import InputError, UnsupportedError
from cite_megatron.hardware import gpu_count
from cite_megatron.plan.dry_run import Forecast, forecast, time_span
from cite_megatron.pretrained.mapping import adapter_parameters, tensor_shapes
from cite_megatron.progress import counted
from cite_megatron.report.document import TextTable, to_markdown
from cite_megatron.run.checkpoints import checkpoint_bytes
from cite_megatron.run.config import TrainConfig, steps_at
from cite_megatron.settings import from_dict
from cite_megatron.study.config import PAPER_DATASET, StudyArm, StudyConfig
from cite_megatron.study.data import StepFolders, StudyData
from cite_megatron.study.recipes import Yardstick
from cite_megatron.study.run import planned_models

_PILOT_PAIRS = 2000
_PILOT_FILES = 3
_QUICKLY_READ_BYTES = 256 << 20  # of input files, which take well under a minute


def plan_study(config: StudyConfig) -> str:
    """For the whole study, whatever of it is finished. Nothing is written to its folder."""
    inputs, unread = _pilot_inputs(config)
    with tempfile.TemporaryDirectory(prefix="cite-megatron-") as folder:
        citations = config.citations if inputs == config.inputs else ()
        pilot = replace(config, output=folder, inputs=inputs, citations=citations)
        paper, arms = pilot.arm(AWARE.name), [pilot.arm(name) for name in config.arms]
        data = StudyData(pilot, StepFolders(Path(folder)), arms)

        def tried(arm: StudyArm) -> _Pilot:
            if not unread:
                _check(arm, data, config)
            return _Pilot.build(arm, pilot, data)

        own = tried(paper)
        yardstick = Yardstick.of(paper.build, own.manifest, own.scale)
        pilots = {arm.name: own if arm == paper else tried(yardstick.sized(arm)) for arm in arms}
        costs = [pilots[arm.name].estimate(arm, pilot, yardstick) for arm in arms]
    runs, seeds = [run for run, _ in costs], len(config.seeds)
    for arm, run in zip(arms, runs, strict=True):
        # With no GPU here and no number given, the plan is only a guess at the machine.
        if not run.fits and (config.processes or gpu_count()):
            raise UnsupportedError(
                f"the arm {arm.name} does not fit the memory of {run.plan.job.gpus} x "
                f"{run.plan.job.hardware.name}; train --dry-run suggests a layout"
            )
    disk = [_run_bytes(arm, run) for arm, run in zip(arms, runs, strict=True)]
    datasets = sum(
        {(arm.dataset, arm.files): size for arm, (_, size) in zip(arms, costs, strict=True)}.values()
    )
    rows = [
        [
            arm.name,
            str(seeds),
            f"{run.plan.stream.steps:,}",
            f"{run.tokens:,.0f}",
            _size(size),
            _time([run]),
        ]
        for arm, run, size in zip(arms, runs, disk, strict=True)
    ]
    table = TextTable(["Arm", "Runs", "Steps a run", "Tokens a run", "Disk a run", "Time a run"], rows)
    planned = list(planned_models(config))
    steps_in_all = seeds * sum(run.plan.stream.steps for run in runs)
    finetunings = counted(sum(slot.finetuned for slot in planned), "fine-tuning run")
    evaluations = counted(len(planned) + seeds * sum(map(_points, runs)), "evaluation")
    lines = {
        "datasets": f"NOT CHECKED: {unread}"
        if unread
        else "the corpus and this machine's memory can give them",
        "backend": runs[0].backend,
        "memory": "fits"
        if all(run.fits for run in runs)
        else "DOES NOT FIT; train --dry-run suggests a layout",
        "steps": f"about {steps_in_all:,}, in {counted(seeds * len(runs), 'run')}",
        "disk": f"about {_size(datasets + seeds * sum(disk))}, of which {_size(datasets)} is datasets",
        "time": f"{_time(runs * seeds)} of training, at an assumed speed",
        "not counted": f"the corpus, {finetunings} and {evaluations}",
    }
    return "\n".join([to_markdown([table]), *(f"{name:<13}{text}" for name, text in lines.items())])


def _pilot_inputs(config: StudyConfig) -> tuple[tuple[str, ...], str | None]:
    """All the papers if they are at hand. Otherwise a few files, and what that leaves unchecked."""
    if not config.inputs or is_result(Path(config.inputs[0]).expanduser()):
        return config.inputs, None
    study = Path(config.output).absolute()
    reading: Any = {"citations": config.citations, "columns": config.columns, "skip_bad": config.skip_bad}
    if corpus := stored_corpus(config.inputs, study / "corpus", **reading, workers=config.workers):
        return (str(corpus.path),), None
    files = find_inputs(config.inputs, study)
    edges = find_inputs(config.citations, study) if config.citations else []
    if sum(path.stat().st_size for file in files + edges for path in file.paths()) <= _QUICKLY_READ_BYTES:
        return config.inputs, None
    if len(files) <= _PILOT_FILES and not edges:
        return config.inputs, None
    # Spread over the inputs, since abstracts have grown longer with the years.
    chosen = {files[(2 * part + 1) * len(files) // (2 * _PILOT_FILES)]: None for part in range(_PILOT_FILES)}
    return tuple(str(path) for file in chosen for path in file.paths()), (
        f"only {len(chosen)} of {len(files + edges):,} input files were read, so the papers may have too few "
        "citations, or memory be too small, for them; to check, give an ingested corpus as inputs"
    )


def _check(arm: StudyArm, data: StudyData, config: StudyConfig) -> None:
    try:
        check_build([data.corpus(arm).path], data.build_settings(arm), workers=config.workers)
    except InputError as error:
        if arm.dataset == PAPER_DATASET:
            raise
        raise InputError(f"the arm {arm.name}: {error}") from None


@dataclass(frozen=True)
class _Pilot:
    folder: Path
    files: str
    manifest: dict[str, Any]
    scale: float  # of the real dataset to this one

    @classmethod
    def build(cls, arm: StudyArm, pilot: StudyConfig, data: StudyData) -> "_Pilot":
        """Only lengths matter, so no pair need be matched, nor linked unless it has partners."""
        files = AWARE.name if Group.STAND_INS in ARMS[arm.files].groups else arm.files
        folder = Path(pilot.output) / "pilots" / arm.name
        build = replace(
            data.build_settings(arm),
            cache=pilot.output,
            arms=tuple({AWARE.name, files}),
            pairs=_PILOT_PAIRS,
            tokens=None,
            repeats=True,
            linked_share=arm.build.linked_share if arm.build.partners > 1 else 0,
            negatives="uniform",
            form="abstracts",
            exclude=(),
            heldout_pairs=0,
            heldout_from_year=None,
        )
        manifest = build_dataset([data.corpus(arm).path], folder, build, workers=pilot.workers)
        size = _PILOT_PAIRS if arm.build.pairs else manifest["arms"][AWARE.name]["tokens"]
        return cls(folder, files, manifest, int(arm.build.pairs or arm.build.tokens or 0) / size)

    def estimate(self, arm: StudyArm, pilot: StudyConfig, yardstick: Yardstick) -> tuple[Forecast, float]:
        """One run, which goes over the pilot's rows as often as its length needs, and its data's bytes."""
        settings = yardstick.fitted(arm.train, arm.build, self.manifest["arms"][self.files]["rows"])
        given = {"model": pilot.base_model, "data": self.folder, "arm": self.files, "output": ""}
        run = forecast(from_dict(TrainConfig, {**vars(settings), **given}), pilot.processes)
        files = self.manifest["files"]
        return run, self.scale * sum(
            files[name]["bytes"] for name in files if name.startswith(f"{self.files}.")
        )


def _run_bytes(arm: StudyArm, run: Forecast) -> int:
    """The checkpoints and models that are kept, and their exports, of at most four bytes a parameter."""
    settings = arm.train
    saves = math.ceil(run.plan.stream.steps / settings.save_every) if settings.save_every else 1
    kept = min(max(saves, 1), settings.keep_checkpoints)
    model, adapters = run.plan.model.architecture, run.plan.job.execution.adapters
    parameters = sum(map(math.prod, tensor_shapes(model).values()))
    trained = adapter_parameters(model, adapters.rank, adapters.targets) if adapters else parameters
    curve = _points(run) * (checkpoint_bytes(trained, None) + 4 * parameters)
    return kept * checkpoint_bytes(trained, settings.checkpoint_moments) + 4 * parameters + curve


def _points(run: Forecast) -> int:
    """How many of its models are scored before the last."""
    return len(steps_at(run.plan.config.keep_at, run.plan.stream.steps))


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _time(runs: list[Forecast]) -> str:
    hours = [run.hours for run in runs if run.hours is not None]
    return time_span(sum(hours)) if len(hours) == len(runs) else "unknown"
