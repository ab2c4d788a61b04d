"""A run's folder: what decides its result, and reading it.

docs/formats/run.md describes it. Reading imports no torch.
"""

import json
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cite_megatron.errors import DamagedError, InputError
from cite_megatron.folders.digests import Provenance, checksum, fingerprint, sampled_digest
from cite_megatron.folders.results import MANIFEST, read_sealed
from cite_megatron.run.blend import blend_fingerprint
from cite_megatron.run.checkpoints import Checkpoints, stored_weights
from cite_megatron.run.config import Blend, TrainConfig, TrainSettings, resolved
from cite_megatron.settings import load_config, to_dict

if TYPE_CHECKING:
    from cite_megatron.dataset.store.reader import Dataset
    from cite_megatron.pretrained.files import Pretrained

START = "start"  # a folder with a manifest of its own, since the run's is written only at the end
MODEL_FILES = "model"  # inside START
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
BASELINE = "baseline.json"
BLEND_LOSS = "blend_loss/"  # in the metrics, followed by the source's name

# Rises when the same inputs and settings come to learn something else.
_VERSION = 1
# These say how a run is carried out and watched. Like libraries' versions, they only change its rounding.
_OPERATIONAL = {
    *("backend", "attention", "compile", "micro_rows", "recompute_layers", "offload"),
    *("tensor_parallel", "pipeline_parallel", "sequence_parallel", "distributed_optimizer"),
    *("save_every", "keep_checkpoints", "save_in_background", "checkpoint_moments", "overwrite_checkpoint"),
    *("heldout_every", "heldout_rows", "label_trials", "log_to", "keep_at"),
}
# Settings that came after release 0.1, with the values that train as it did.
_AS_RELEASED = {"fp8_output_layer": False, "label_weight": 1.0, "lora": None}
# A run may be made longer, so its manifests hold these as `rows`.
LENGTH = ("steps", "epochs")
# A rise in nats that no run recovers from by chance. The training loss also varies with the batch.
_FAR_ABOVE = {"heldout_loss": 0.5, "loss": 1.0}
_LAST_STEPS = 5


def run_provenance(
    settings: TrainSettings, *, model: str, dataset: str, arm: str, base: Path | None = None
) -> Provenance:
    """What decides a run's weights. `model` and `dataset` are fingerprints, and `base` the model's folder."""
    from cite_megatron.hardware import gpu_count

    precision = settings.precision_on(gpu_count() > 0)
    values = to_dict(settings) | {"fp8_output_layer": settings.fp8_output_layer and precision == "fp8"}
    values["lora"] = settings.lora.resolved()
    values |= {"batch_rows": settings.step_rows, "lr": settings.peak_lr}
    worked_out = {
        "blend": [
            {"data": blend_fingerprint(source, base), "weight": source.weight} for source in settings.blend
        ],
        "precision": f"fp8 {settings.fp8_recipe}" if precision == "fp8" else precision,
        "steps": settings.steps,
        "epochs": settings.epochs if settings.steps is None else None,
    }
    left_out = {*_OPERATIONAL, *worked_out, "fp8_recipe"}
    left_out |= {key for key, value in _AS_RELEASED.items() if values[key] == value}
    plain = {field.name: values[field.name] for field in fields(TrainSettings) if field.name not in left_out}
    return Provenance(
        settings={"arm": arm, **plain, **worked_out},
        inputs={"model": model, "dataset": dataset},
        versions={"train": _VERSION},
    )


@dataclass(frozen=True)
class Run:
    """Finished or not."""

    path: Path
    start: dict[str, Any]  # what the run began from
    manifest: dict[str, Any] | None

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        path = Path(path)
        started_only = (path / START / MANIFEST).exists() and not (path / MANIFEST).exists()
        manifest = None if started_only else _read_record(path)
        return cls(path, _read_record(path / START), manifest)

    @classmethod
    def with_work(cls, path: Path) -> "Run | None":
        """None if nothing there would be lost by starting anew: no weights, and no finished run."""
        if stored_weights(path) or (path / MANIFEST).exists():
            return cls.open(path)
        with suppress(InputError, DamagedError):
            if (run := cls.open(path)).finished_steps:
                return run
        return None

    @property
    def finished(self) -> bool:
        return self.manifest is not None

    @property
    def steps(self) -> int:
        """How many it has when it is finished."""
        return self._steps_of(self.start["rows"])

    @property
    def finished_steps(self) -> list[int]:
        """Where it reached the end of a schedule, also before it was made longer."""
        lengths = self.start["earlier_lengths"]
        earlier = [
            each["until_step"] for each in lengths if each["until_step"] == self._steps_of(each["rows"])
        ]
        reached = self.finished or self.steps in Checkpoints(self.path).steps()
        return [*earlier, self.steps] if reached else earlier

    @property
    def begun_in_format(self) -> int:
        """Resuming writes the newest format, and this stays."""
        return self.start.get("begun_in_format", 1)

    @property
    def config(self) -> TrainConfig:
        """As it was last started."""
        return load_config(TrainConfig, self.path / CONFIG)

    @property
    def fingerprint(self) -> str:
        """Of the inputs and the settings, and once the run is finished of its weights too."""
        return (self.manifest or self.start)["fingerprint"]

    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step so far, after one for step 0 if the base model was measured."""
        baseline = self.path / BASELINE
        first = _lines(baseline, whole=True) if baseline.exists() else []
        return first + read_steps(self.path)

    def heldout_figures(self, step: int | None = None) -> dict[str, dict[str, Any]]:
        """Each one at the start and at `step`, by default the last, and the size of its sample, if known."""
        lines = {line["step"]: line for line in self.metrics()}
        first, last = lines.get(0, {}), lines.get(max(lines, default=0) if step is None else step, {})
        return {
            name: {"start": first.get(name), "end": last.get(name), "size": last.get(sample_size_of(name))}
            for name in {**first, **last}
            if name in ("heldout_loss", "label_accuracy") or name.startswith(BLEND_LOSS)
        }

    def loss_change(self, step: int | None = None) -> dict[str, Any] | None:
        """From the start to `step`, by default the last: of the held-out loss, or else the training loss."""
        lines = [line for line in self.metrics() if step is None or line["step"] <= step]
        if len(lines) > 1 and lines[0]["step"] == 0 and all("heldout_loss" in lines[at] for at in (0, -1)):
            name, start, end = "heldout_loss", lines[0]["heldout_loss"], lines[-1]["heldout_loss"]
        elif len(losses := [line["loss"] for line in lines if "loss" in line]) > 1:
            name, start, end = "loss", losses[0], statistics.median(losses[1:][-_LAST_STEPS:])
        else:
            return None
        return {
            "of": name,
            "start": start,
            "end": end,
            "far_above_start": not end - start <= _FAR_ABOVE[name],
        }

    def has_base(self, model: "Pretrained") -> bool:
        """Whether it began from these weights."""
        stored = self.start["inputs"]["model"]
        if self.start["format_version"] == 1:
            return stored == sampled_model_fingerprint(model.deciding_files())
        return stored == model.fingerprint()

    def began_with(
        self, settings: TrainSettings, *, model: "Pretrained", dataset: "Dataset", arm: str
    ) -> bool:
        """Whether this is the run that these ask for, its length aside.

        A `batch_rows` or `lr` that is not set asks for the default of today, or of the run's release.
        """
        stored, wanted = self.start["settings"], resolved(settings, dataset)
        earlier = {"batch_rows": settings.FULL_BATCH_ROWS, "lr": settings.FULL_LR}
        kept: dict[str, Any] = {
            key: default
            for key, default in earlier.items()
            if self.begun_in_format == 1 and getattr(settings, key) is None and stored[key] == default
        }
        wanted = replace(wanted, **kept)
        base = model.fingerprint()
        provenance = run_provenance(
            wanted, model=base, dataset=dataset.fingerprint, arm=arm, base=model.folder
        )
        return self.difference(provenance, wanted, model) is None

    def difference(
        self, wanted: Provenance, settings: TrainSettings, model: "Pretrained"
    ) -> tuple[str, str, Any, Any] | None:
        """As `Provenance.difference`, length aside. `wanted` is that of these settings and model."""
        stored = {
            "settings": self.start["settings"] | {key: wanted.settings[key] for key in LENGTH},
            "inputs": dict(self.start["inputs"]),
            "versions": {"train": self.start.get("versions", {}).get("train", 1)},
        }
        if self.start["format_version"] == 1:
            if self.has_base(model):
                stored["inputs"]["model"] = wanted.inputs["model"]
            as_then = [
                now | {"data": sampled_blend_fingerprint(source) or now["data"]}
                for source, now in zip(settings.blend, wanted.settings["blend"], strict=True)
            ]
            if stored["settings"]["blend"] == as_then:
                stored["settings"]["blend"] = wanted.settings["blend"]
        match found := wanted.difference(stored):
            case ("settings", key, then, now):
                then, now = (_AS_RELEASED.get(key) if value is None else value for value in (then, now))
                return "settings", key, then, now
        return found

    def _steps_of(self, rows: int) -> int:
        return math.ceil(rows / self.start["settings"]["batch_rows"])


def sample_size_of(figure: str) -> str:
    """The metric that counts the tokens or the pairs which a held-out figure is a mean of."""
    return "label_trials" if figure == "label_accuracy" else figure.replace("_loss", "_tokens", 1)


def loss_warning(change: dict[str, Any] | None) -> str | None:
    """The words for a `Run.loss_change` that is far above its start."""
    if not (change and change["far_above_start"]):
        return None
    name = "held-out" if change["of"] == "heldout_loss" else "training"
    return (
        f"the {name} loss rose from {change['start']:.3f} to {change['end']:.3f}, so training made the "
        "model worse; try a lower lr, or fewer epochs"
    )


def released_files(run: Path) -> Iterator[Path]:
    """What release 0.1, which kept no list of its files, wrote into a run's folder."""
    with suppress(InputError, DamagedError):
        start = _read_record(run / START)
        yield from (run / START / MODEL_FILES / name for name in start["model_files"])
        yield from (run / name for name in (CONFIG, METRICS, BASELINE, f"{START}/{MANIFEST}"))
        yield from Checkpoints(run).files()


def read_steps(run: Path) -> list[dict[str, Any]]:
    return _lines(run / METRICS) if (run / METRICS).exists() else []


def _read_record(folder: Path) -> dict[str, Any]:
    return read_sealed(folder, "run", "restore it, or train into a new folder")


def _lines(file: Path, whole: bool = False) -> list[dict[str, Any]]:
    content = file.read_bytes()
    # What follows the last newline is a line that is still being written, or that a kill cut short.
    lines = [content] if whole else content.split(b"\n")[:-1]
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
            raise DamagedError(f"{file}, line {number}: damaged; remove that line")
        records.append(record)
    return records


def sampled_model_fingerprint(files: list[Path]) -> str:
    return fingerprint([sampled_digest(file) for file in files])


def sampled_blend_fingerprint(source: Blend) -> str | None:
    """Of a Megatron dataset. Text was always read whole."""
    prefix = str(Path(source.data).expanduser()).removesuffix(".bin").removesuffix(".idx")
    index, tokens = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    return fingerprint([checksum(index), sampled_digest(tokens)]) if index.is_file() else None
