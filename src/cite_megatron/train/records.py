"""Keeps a run's records while it trains, and refuses whatever would put another run in its place."""

import math
from pathlib import Path
from typing import Any

import yaml

from cite_megatron.dataset.earlier import note_run
from cite_megatron.errors import DamagedError, InputError, SettingsError
from cite_megatron.folders.digests import library_versions
from cite_megatron.folders.files import atomic_file
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.folders.results import FORMAT_VERSIONS, MANIFEST, write_sealed
from cite_megatron.plan.resolve import Plan
from cite_megatron.pretrained.mapping import HEAD, tensor_shapes
from cite_megatron.progress import log
from cite_megatron.reading import READING_FILE, Reading
from cite_megatron.run.base import keep_base
from cite_megatron.run.checkpoints import Checkpoint, Checkpoints, KeptModels
from cite_megatron.run.record import BASELINE, CONFIG, LENGTH, METRICS, START, Run
from cite_megatron.settings import to_dict

_LIBRARIES = ("cite-megatron", "torch", "megatron-core")


class RunWriter:
    """Only rank 0 calls these methods, while it holds the folder's lock. No other rank hashes an input."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._config = plan, plan.config
        self.path = Path(plan.config.output)
        self._before: Run | None = None
        self._outline: dict[str, Any] = {}  # what both manifests hold

    def refuse_another_run(self) -> list[int]:
        """Call this first. Returns the steps at which the run was finished, whose checkpoints must stay."""
        self._before = before = Run.with_work(self.path)
        if before is None:
            return []
        config = self._config
        match before.difference(self._plan.provenance, config, self._plan.model):
            case ("inputs", kind, _, _):
                name = config.data if kind == "dataset" else config.model
                raise InputError(
                    f"{self.path}: was started with another {kind} than {name} now holds; "
                    f"restore that {kind}, or give a new output folder"
                )
            case ("settings", "blend", _, _):
                raise SettingsError(
                    f"{self.path}: was started with other blend sources or weights; "
                    "restore them, or give a new output folder"
                )
            case ("settings", key, then, now):
                raise SettingsError(
                    f"{self.path}: was started with {key}={then}, not {now}; "
                    "use that value, or give a new output folder"
                )
            case ("versions", _, _, _):
                raise InputError(
                    f"{self.path}: was started by a release that trains otherwise; "
                    "finish it with that release, or give a new output folder"
                )
        checksums = before.start.get("blend_checksums", ()), self._plan.blend_checksums
        for source, then, now in zip(config.blend, *checksums, strict=False):
            if then != now:
                raise DamagedError(
                    f"blend: {source.data} is damaged or changed since {self.path} was started; "
                    "restore it, or give a new output folder"
                )
        # A last checkpoint that is made again is this run's end, and counts among those that are kept.
        same_length = before.start["rows"] == self._plan.stream.rows
        return [step for step in before.finished_steps if not (same_length and step == before.steps)]

    def is_finished(self, checkpoint: Checkpoint | None) -> bool:
        """Also refuses a new length that the run cannot reach from `checkpoint`, its newest."""
        before, stream = self._before, self._plan.stream
        if before is None:
            return False
        same_length, step = before.start["rows"] == stream.rows, checkpoint.step if checkpoint else -1
        if before.finished and same_length:
            if step < stream.steps and checkpoint and Checkpoints(self.path).was_set_aside(stream.steps):
                return False  # the last one is damaged, and the one before it gives it again
            if step < stream.steps:
                log.warning(
                    "%s: its last checkpoint is gone, so it can no longer be exported; "
                    "to train it again, give a new output folder",
                    self.path,
                )
            return True
        if step < (end := max(before.finished_steps, default=-1)):
            raise InputError(
                f"{self.path}: was finished at step {end}, and cannot go on without that checkpoint; "
                "restore it, or give a new output folder"
            )
        if not same_length and step >= stream.steps:
            raise SettingsError(
                f"{self.path}: has trained {step} steps already, and these settings give "
                f"{stream.steps}; ask for more, or give a new output folder"
            )
        return False

    def begin(self, checkpoint: Checkpoint | None) -> None:
        plan, before = self._plan, self._before if checkpoint else None
        model, tensors, start = plan.model, plan.tensors, self.path / START
        self._outline = {
            "base_model": plan.config.model,
            "base_revision": model.revision,
            "inputs": self._plan.provenance.inputs,
            "settings": {k: v for k, v in self._plan.provenance.settings.items() if k not in LENGTH},
            "rows": plan.stream.rows,
            "earlier_lengths": [],
            "excluded": plan.dataset.manifest["excluded"],
        }
        details: dict[str, Any] = {
            "tied": model.architecture.tied,
            "tensors": {
                name: {"shape": t.shape, "dtype": t.dtype, **({"name": t.name} if t.name != name else {})}
                for name, t in sorted(tensors.items())
            },
            "untrained": sorted(tensors.keys() - tensor_shapes(model.architecture).keys() - {HEAD}),
            "base_on_hub": model.revision is not None,
            "begun_in_format": FORMAT_VERSIONS["run"],
            "data": plan.description(),
            "blend_checksums": self._plan.blend_checksums,
            "versions": {**self._plan.provenance.versions, **library_versions(*_LIBRARIES)},
        }
        if before and checkpoint:
            self._carry_over(before, checkpoint.step, details)

        claim(self.path, self.path / CONFIG, self.path / METRICS, start / MANIFEST, start / READING_FILE)
        if checkpoint is None:
            remove_own(self.path, self.path / BASELINE)
        # A model that was kept after the checkpoint is no part of a run that goes on with another schedule.
        rescheduled = self._before and self._before.start["rows"] != plan.stream.rows
        resumed_at = checkpoint.step if checkpoint else 0
        KeptModels(self.path).clear_unfinished(after=resumed_at if rescheduled else math.inf)
        details |= keep_base(self.path, model, tensors, bool(plan.config.lora.rank or details["untrained"]))
        details["reading"] = (before and before.start.get("reading")) or self._reading().write(start)
        # A failure before this leaves a finished run finished.
        (self.path / MANIFEST).unlink(missing_ok=True)
        write_sealed(start, "run", self._outline | details)
        note_run(plan.dataset, self.path)
        with atomic_file(self.path / CONFIG) as partial:
            partial.write_text(yaml.safe_dump(to_dict(plan.config), sort_keys=False), encoding="utf-8")

    def finish(self, checkpoint: Checkpoint, checkpoints: Checkpoints) -> None:
        checkpoints.prune(self._config.keep_checkpoints)
        run = Run.open(self.path)
        end = {"steps": checkpoint.step, "tokens": checkpoint.tokens, "checkpoint": checkpoint.fingerprint}
        write_sealed(
            self.path, "run", self._outline | end | {"loss_change": run.loss_change(checkpoint.step)}
        )

    def _reading(self) -> Reading:
        plan = self._plan
        blend = [source.name for source in plan.blend]
        return Reading.of_model(plan.model.pinned).after(plan.dataset, plan.config.arm, blend)

    def _carry_over(self, before: Run, step: int, details: dict[str, Any]) -> None:
        start, lengths = before.start, before.start["earlier_lengths"]
        if start["rows"] != self._outline["rows"]:
            log.warning("the run's length changed; from step %d it follows the new schedule", step + 1)
            lengths = [*lengths, {"rows": start["rows"], "until_step": step}]
        self._outline |= {"base_model": start["base_model"], "earlier_lengths": lengths}
        details["begun_in_format"] = before.begun_in_format
        if start["base_model"] != self._config.model:  # the same weights, under another name
            self._outline["base_revision"] = start.get("base_revision")
            details["base_on_hub"] = start.get("base_on_hub", False)
        for name, now in details["versions"].items():
            if (then := start.get("versions", {}).get(name, now)) != now:
                log.warning(
                    "the run had %s %s and goes on with %s, which may round otherwise", name, then, now
                )
