"""Tells what a model is: a run, an export of one, or any other Hugging Face model."""

from pathlib import Path
from typing import Any

from cite_megatron.folders.digests import digest, fingerprint
from cite_megatron.folders.results import MANIFEST
from cite_megatron.hub import fetch_model
from cite_megatron.reading import Reading, export_manifest, is_edited

# The weights, an adapter, the config, and the tokenizer with its chat templates.
_DECIDING_FILES = (
    *("*.safetensors", "adapter_model.*", "*.json", "*.jinja", "*.model*", "*.txt", "*.tiktoken"),
    "additional_chat_templates/*",
)


def loadable_model(model: str | Path) -> str:
    """A name or folder that transformers loads. A run is exported first."""
    from cite_megatron.export.stage import model_folder

    path = Path(model).expanduser()
    return model_folder(str(path if path.exists() else model))


def model_origin(model: str, reading: Reading) -> dict[str, Any]:
    """An export is known by its manifest, wherever it lies; any other model by the name given."""
    manifest, facts = export_manifest(model), {"digest": model_digest(model), "reading": reading.summary()}
    if not manifest:
        return {"name": model, **facts}
    if is_edited(model, manifest):  # then it is no longer the arm that the manifest describes
        edited = {"fingerprint": facts["digest"], "arm": None, "seed": None, "edited": True}
        return {"name": manifest["base_model"], **edited, **facts}
    kept = {key: manifest.get(key) for key in ("fingerprint", "arm", "seed")}
    return {"name": manifest["base_model"], **kept, **facts, "training": training_facts(manifest)}


def training_facts(manifest: dict[str, Any]) -> dict[str, Any]:
    """From the manifest of a run or an export. What an earlier release did not record is None."""
    return {
        "pairs": (manifest.get("data") or {}).get("pairs"),
        **{key: manifest.get(key) for key in ("tokens", "steps", "versions", "dtype", "loss_change")},
        **{key: manifest.get("settings", {}).get(key) for key in ("lr", "batch_rows")},
    }


def model_digest(model: str) -> str:
    """Of all that decides a model's answers, wherever it lies. A model on the Hub is known by its commit."""
    folder = fetch_model(model, ["config.json"])
    if not Path(model).expanduser().exists():
        return folder.name
    files = {file for pattern in _DECIDING_FILES for file in folder.glob(pattern) if file.is_file()}
    names = {file.relative_to(folder).as_posix() for file in files if not file.name.startswith(".")}
    return fingerprint({name: digest(folder / name) for name in names - {MANIFEST}})
