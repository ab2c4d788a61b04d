"""Exports a run's checkpoint in one process, and never in place of a model that would be lost by it."""

import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from cite_megatron.errors import DamagedError, InputError, SettingsError
from cite_megatron.export.adapter import merged_adapter
from cite_megatron.export.card import CARD
from cite_megatron.export.huggingface import write_adapter, write_model
from cite_megatron.export.megatron import write_megatron
from cite_megatron.export.onto import carried
from cite_megatron.export.weights import RunWeights, StoredType, base_type, faithful_type
from cite_megatron.folders.cache import cached
from cite_megatron.folders.digests import checksum, digest, fingerprint
from cite_megatron.folders.files import cache_folder, files_under
from cite_megatron.folders.results import (
    MANIFEST,
    locked,
    own_files,
    publish,
    read_manifest,
    write_manifest,
)
from cite_megatron.pretrained.files import ADAPTER_CONFIG, Pretrained
from cite_megatron.progress import log
from cite_megatron.reading import Reading, is_edited
from cite_megatron.run.checkpoints import Checkpoint, stored_weights
from cite_megatron.run.record import MODEL_FILES, START, Run, loss_warning
from cite_megatron.settings import NotNegative, checked

Format = Literal["hf", "adapter", "megatron"]
Dtype = Literal["auto", StoredType]

_AS_PRECISION = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_WEIGHT_FILES = (".safetensors", ".distcp")


def export_model(
    run: str | Path,
    output: str | Path,
    *,
    step: int | None = None,
    format: Format = "hf",
    base: str | Path | None = None,
    dtype: Dtype = "auto",
    onto: str | Path | None = None,
    scale: float | None = None,
) -> Path:
    """Exports the end of a finished run, or the kept checkpoint of `step`. Returns `output`.

    With `onto`, the result is that model plus `scale` times what the run changed.
    """
    scale = checked("scale", scale, NotNegative | None)
    if onto is None and scale is not None:
        raise SettingsError("--scale needs --onto; to interpolate, give the run's base model there")
    if onto is not None and format != "hf":
        raise SettingsError("--onto writes a Hugging Face model; leave out --format and --adapter")
    format = checked("format", format, Format)
    dtype = checked("dtype", _AS_PRECISION.get(dtype, dtype), Dtype)
    source, output = Run.open(Path(run).expanduser()), Path(output).expanduser()
    weights = RunWeights(source, step, partial(_open_base, source, base))
    with ExitStack() as held:
        written = weights
        if onto is not None:
            model = Pretrained.open(merged_adapter(model_folder(os.path.expanduser(onto))))
            if model.folder.resolve() == output.resolve():
                raise InputError(f"{output}: is the model that --onto names; give another folder")
            written = held.enter_context(carried(weights, model, str(onto), 1.0 if scale is None else scale))
        held.enter_context(locked(output, _kind(format), replace=True))
        _refuse_to_lose_a_model(output, weights, written.run.start.get("onto"))
        _write(written, output, format, dtype, base)
    return output


def model_folder(model: str, dtype: Dtype = "auto") -> str:
    """`model` itself, unless it is a run. A run is exported into the cache, once."""
    path = Path(model).expanduser()
    if not (path / START / MANIFEST).is_file():
        return model
    run = Run.open(path)
    if not run.finished:
        raise InputError(f"{path}: not finished; train again to finish it, or export a kept --step first")

    def export(folder: Path) -> None:
        weights = RunWeights(run, None, partial(_open_base, run, None))
        with locked(folder, "model", replace=True):
            _write(weights, folder, "hf", dtype, None)

    return str(cached("exports", fingerprint([run.fingerprint, run.start["fingerprint"], dtype]), export))


def base_folder(model: str, run: Run | None) -> str:
    """`model_folder`, as `run` had it. Earlier releases rounded every run that was given as a model."""
    return model_folder(model, "base" if run and run.begun_in_format == 1 else "auto")


def is_current(export: Path, run: str | Path, step: int | None = None) -> bool:
    """Whether this is the finished run's end, or its `step`, unedited and as a default export gives it."""
    source = Run.open(run)
    try:
        manifest = read_manifest(export, "model")
    except (InputError, DamagedError):
        return False
    if "checkpoint" in manifest:
        if step is None:
            same = manifest["checkpoint"] == (source.manifest or {}).get("checkpoint")
        elif folder := stored_weights(source.path).get(step):
            same = manifest["checkpoint"] == Checkpoint.open(folder).fingerprint
        else:  # the export is the only copy
            same = (manifest["run"], manifest["steps"]) == (source.start["fingerprint"], step)
        by_default = manifest["dtype_setting"] == "auto" and "onto" not in manifest
        return same and by_default and not is_edited(export, manifest)
    types = {base_type(source), *(tensor["dtype"] for tensor in source.start["tensors"].values())}
    same = manifest["steps"] == (step or source.steps) and manifest["inputs"] == source.start["inputs"]
    return same and types == {"float32"} and not is_edited(export, manifest)


def _kind(format: Format) -> str:
    return "model" if format == "hf" else "export"


def _write(weights: RunWeights, output: Path, format: Format, dtype: Dtype, base: str | Path | None) -> None:
    run, checkpoint = weights.run, weights.checkpoint
    with publish(output) as folder:
        facts: dict[str, Any] = {"format": format}
        if format == "adapter":
            write_adapter(weights, folder, "float32" if dtype == "auto" else dtype, _base_name(weights, base))
            facts |= _adapter_facts(weights)
        elif format == "megatron":
            write_megatron(weights, folder, faithful_type(weights) if dtype == "auto" else dtype)
        else:
            facts = write_model(weights, folder, faithful_type(weights) if dtype == "auto" else dtype)
        facts |= {
            "run": run.start["fingerprint"],
            "steps": checkpoint.step,
            "checkpoint": checkpoint.fingerprint,
            "base_revision": run.start.get("base_revision"),
            "dtype_setting": dtype,
            "loss_change": run.loss_change(checkpoint.step),
            "heldout": run.heldout_figures(checkpoint.step),
            **({"onto": run.start["onto"]} if "onto" in run.start else {}),
            "reading": Reading.read(run.path / START, run.start).write(folder),
        }
        known = facts.get("files", {})
        names = (file.relative_to(folder).as_posix() for file in files_under(folder))
        facts["files"] = {name: known.get(name) or checksum(folder / name) for name in names if name != CARD}
        write_manifest(folder, _kind(format), facts)
    if warning := loss_warning(facts["loss_change"]):
        log.warning("%s: %s", run.path, warning)


def _adapter_facts(weights: RunWeights) -> dict[str, Any]:
    """What `eval` tells of it. A run of format version 1 knew its base by a part of the bytes."""
    start = weights.run.start
    return {
        **{key: start.get(key) for key in ("base_model", "data", "settings", "versions")},
        **{key: start["settings"][key] for key in ("arm", "seed")},
        "tokens": weights.checkpoint.tokens,
        "base_fingerprint": start["inputs"]["model"] if start["format_version"] > 1 else None,
    }


def _base_name(weights: RunWeights, given: str | Path | None) -> str:
    """An adapter holds nothing of the base model, which is checked only where that costs no download."""
    name = _recorded_base(weights.run)
    if given or Path(name).is_dir() or _is_in_cache(name):
        return weights.base.pinned
    return name


def _recorded_base(run: Run) -> str:
    if run.start.get("base_kept"):
        return str(run.path / START / MODEL_FILES)
    return run.start.get("base_source") or run.start["base_model"]


def _is_in_cache(name: str) -> bool:
    return Path(name).is_relative_to(cache_folder().resolve())


def _open_base(run: Run, given: str | Path | None) -> Pretrained:
    name = str(given or _recorded_base(run))
    if not given and _is_in_cache(name) and not (Path(name) / MANIFEST).exists():
        name = run.start["base_model"]  # the run that the cache had an export of
    advice = f"{run.path} needs its base model's other weights; give that model with --base"
    try:
        if Path(name).expanduser().resolve() == run.path.resolve():
            raise InputError(f"{name} is the run itself")
        model = Pretrained.open(base_folder(name, run))
        is_base = run.has_base(model)
    except InputError as error:
        raise InputError(f"{advice} ({error})") from None
    if not is_base:
        raise InputError(f"{advice} ({name} is another model)")
    return model


def _refuse_to_lose_a_model(output: Path, weights: RunWeights, onto: dict[str, Any] | None) -> None:
    """Once a run's checkpoints are removed, or its export is edited, that export is the only copy."""
    own = own_files(output)
    if (output / ADAPTER_CONFIG).exists() and ADAPTER_CONFIG not in own:
        raise InputError(
            f"{output}: holds an adapter, which transformers would apply to the export; give another folder"
        )
    files = [output / name for name in sorted(own) if name.endswith(_WEIGHT_FILES)]
    files = [file for file in files if file.is_file()]
    try:
        manifest = read_manifest(output)
    except (InputError, DamagedError):
        manifest = {}
    if "dataset" in manifest:
        raise InputError(f"{output}: holds the export of a dataset; give another folder")
    if files and "onto" in manifest and manifest["onto"]["fingerprint"] != (onto or {}).get("fingerprint"):
        raise InputError(
            f"{output}: holds an export onto a model that this command does not name; "
            "give another folder, or remove that one"
        )
    if files and not _gives_again(weights, files, manifest):
        raise InputError(
            f"{output}: holds a model that {weights.run.path} cannot give again, since it is of another run "
            "or a pruned checkpoint, or was changed; give another folder, or remove that one"
        )


def _gives_again(weights: RunWeights, files: list[Path], manifest: dict[str, Any]) -> bool:
    run, step = weights.run, manifest.get("steps", weights.checkpoint.step)
    if step not in (folders := stored_weights(run.path)):
        return False
    if "checkpoint" in manifest:
        unedited = all(manifest["files"].get(file.name) == digest(file) for file in files)
        kept = Checkpoint.open(folders[step])
        return unedited and manifest["checkpoint"] == kept.fingerprint
    if "run" in manifest:
        return manifest["run"] == run.start["fingerprint"]
    # The manifest is damaged, or is an earlier release's and names no checkpoint. The weights tell.
    then = weights if step == weights.checkpoint.step else RunWeights(run, step, lambda: weights.base)
    return all(_holds_only(then, file) for file in files)


def _holds_only(weights: RunWeights, file: Path) -> bool:
    names = {tensor.get("name", name): name for name, tensor in weights.run.start["tensors"].items()}
    with suppress(SafetensorError, KeyError), safe_open(file, "pt") as shard:
        pairs = ((shard.get_tensor(stored), names[stored]) for stored in shard.keys())  # noqa: SIM118
        return all(held.equal(weights.read([name], "float32")[name].to(held.dtype)) for held, name in pairs)
    return False
