"""Writes a run's weights as a Hugging Face folder, one shard of memory at a time, and checks that folder."""

import json
import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from cite_megatron.errors import DamagedError, InputError
from cite_megatron.export.card import CARD, is_own_card, model_card
from cite_megatron.export.weights import RunWeights, StoredType, base_type
from cite_megatron.folders.digests import checksum, checksum_of, fingerprint
from cite_megatron.folders.files import naming, write_json
from cite_megatron.folders.results import own_files
from cite_megatron.hub import split_revision
from cite_megatron.pretrained.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    VOCABULARY_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from cite_megatron.pretrained.network import Network, auto_class, in_transformers
from cite_megatron.progress import log, progress
from cite_megatron.run.base import model_files, open_tokenizer, token_ids
from cite_megatron.run.record import MODEL_FILES, START
from cite_megatron.run.tensors import write_safetensors

SHARD_BYTES = 4 * 10**9


def write_model(trained: RunWeights, folder: Path, dtype: StoredType) -> dict[str, Any]:
    """`folder` is the empty one that `staged` yields. Returns what only a model's manifest holds."""
    run, start = trained.run, trained.run.start
    copied = _copy_model_files(trained, folder)
    _drop_absent_code(folder)
    if dtype != "base":
        _declare_type(folder / "config.json", dtype)
    written_as = base_type(run) if dtype == "base" else dtype
    card = _write_card(model_card(run, trained.checkpoint, written_as), folder.parent, folder)
    weights = (_save_network if isinstance(trained.architecture, Network) else _write_weights)(
        trained, folder, dtype
    )
    _check(trained, folder, written_as)
    # Of a config whose type alone was changed, the weights' checksums tell.
    return {
        "fingerprint": fingerprint([list(weights.values()), copied]),
        **{key: start.get(key) for key in ("base_model", "base_revision")},
        **{key: start["settings"][key] for key in ("arm", "seed")},
        "tokens": trained.checkpoint.tokens,
        **{key: start.get(key) for key in ("inputs", "excluded", "data", "settings", "versions")},
        "dtype": written_as,
        "base_dtype": base_type(run),
        "files": weights,
        "card": card,
    }


def _copy_model_files(trained: RunWeights, folder: Path) -> dict[str, str]:
    source, files = trained.run.path / START / MODEL_FILES, dict(trained.run.start["model_files"])
    for name, expected in files.items():
        _copy(source, name, expected, folder)
    # Runs of format version 1 did not keep a vocabulary under each of its names.
    kept = {file.name for pattern in VOCABULARY_FILES for file in folder.glob(pattern)}
    if "token_ids" not in trained.run.start and kept <= {"tokenizer_config.json"}:
        for name, expected in model_files(trained.base, open_tokenizer(trained.base.folder)).items():
            if name not in files:
                _copy(trained.base.folder, name, files.setdefault(name, expected), folder)
    return files


def _copy(source: Path, name: str, expected: str, folder: Path) -> None:
    file, copy = source / name, folder / name
    if not (
        copy.resolve().is_relative_to(folder.resolve()) and file.is_file() and checksum(file) == expected
    ):
        raise DamagedError(f"{file}: missing or changed; copy it from the base model again")
    copy.parent.mkdir(exist_ok=True)
    with naming(copy):
        shutil.copyfile(file, copy)


def _drop_absent_code(folder: Path) -> None:
    """With `trust_remote_code`, transformers fails on a config whose `auto_map` names a file that is absent.
    Without that entry it uses its own class, as training did."""

    def is_absent(classes: str | list[str | None]) -> bool:
        names = filter(None, [classes] if isinstance(classes, str) else classes)
        # REPOSITORY--module.Class is fetched from the Hub.
        return any("--" not in name and not (folder / f"{name.split('.')[0]}.py").is_file() for name in names)

    for file in (folder / "config.json", folder / "tokenizer_config.json"):
        config = json.loads(file.read_bytes()) if file.is_file() else {}
        if isinstance(named := config.get("auto_map"), dict) and any(map(is_absent, named.values())):
            config["auto_map"] = {kind: classes for kind, classes in named.items() if not is_absent(classes)}
            write_json(file, {key: value for key, value in config.items() if key != "auto_map" or value})


def _declare_type(file: Path, dtype: str) -> None:
    """transformers converts the weights to the config's type as it loads them, whatever the files hold."""
    config = json.loads(file.read_bytes())
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    if config != json.loads(file.read_bytes()):
        write_json(file, config)


def _write_card(card: str, output: Path, folder: Path) -> str:
    """A README.md that the user wrote or edited stays. Returns the checksum of ours."""
    present = output / CARD
    if present.exists() and not (CARD in own_files(output) and is_own_card(output)):
        log.warning("%s: is kept as you wrote it; remove it for a new model card", present)
        if CARD in own_files(output):  # it would go with the earlier export
            shutil.copyfile(present, folder / CARD)
    else:
        (folder / CARD).write_bytes(card.encode())
    return checksum_of(card.encode())


def _write_weights(trained: RunWeights, folder: Path, dtype: StoredType) -> dict[str, str]:
    tensors = trained.run.start["tensors"]
    stored_as = {name: described.get("name", name) for name, described in tensors.items()}
    sizes = {
        name: math.prod(t["shape"]) * trained.type_of(name, dtype).itemsize for name, t in tensors.items()
    }
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    count = len(shards)
    files = (
        [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [WEIGHTS]
    )

    with progress("exporting", len(tensors)) as advance:
        for file, names in zip(files, shards, strict=True):
            write_safetensors(folder / file, {stored_as[n]: t for n, t in trained.read(names, dtype).items()})
            advance(len(names))
    if count > 1:
        places = {stored_as[name]: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(
            folder / WEIGHTS_INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        )
    return {file: checksum(folder / file) for file in files}


def _save_network(trained: RunWeights, folder: Path, dtype: StoredType) -> dict[str, str]:
    """transformers turns its module's tensors back into those of the files, such as one for each expert."""
    network, tensors = trained.architecture, trained.run.start["tensors"]
    assert isinstance(network, Network)
    config = json.loads((folder / "config.json").read_bytes())
    if config.pop("quantization_config", None):  # the weights were expanded as they loaded
        write_json(folder / "config.json", config)
    values = {tensors[name].get("name", name): each for name, each in trained.read(tensors, dtype).items()}
    with (
        tempfile.TemporaryDirectory(dir=folder) as saved,
        in_transformers(f"{folder.parent}: cannot be written"),
    ):
        network.outline.save_pretrained(saved, state_dict=values, max_shard_size=SHARD_BYTES)
        for file in Path(saved).glob("model*.safetensors*"):
            shutil.copymode(folder / "config.json", file)  # safetensors makes its files private
            file.rename(folder / file.name)
    return {file.name: checksum(file) for file in sorted(folder.glob("*.safetensors"))}


def _check(trained: RunWeights, folder: Path, dtype: str) -> None:
    """Loads the folder as a user will. transformers maps the weights' files, and does not copy them."""
    from transformers import AutoConfig

    failed = f"{trained.run.path}: its export failed its own check, and was not kept"
    with in_transformers(f"{failed}: transformers cannot load it"):
        model, report = auto_class(
            AutoConfig.from_pretrained(folder, trust_remote_code=False)
        ).from_pretrained(folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True)
        ids = token_ids(open_tokenizer(folder))
    faults = [f"{kind.replace('_', ' ')} {sorted(names)[0]}" for kind, names in report.items() if names]
    if (loaded_as := str(model.dtype).removeprefix("torch.")) != dtype:
        faults.append(f"it loads as {loaded_as}, not {dtype}")
    if not ids or ids != trained.run.start.get("token_ids", ids):
        faults.append("its tokenizer gives other ids than the run's did")
    if faults:
        raise InputError(f"{failed}: {faults[0]}; export it with the transformers that the run had")


def write_adapter(weights: RunWeights, folder: Path, dtype: StoredType, base: str) -> None:
    """`base` is where PEFT will look for the base model."""
    if not weights.lora:
        raise InputError(f"{weights.run.path}: has no adapters, since it was trained without lora.rank")
    # PEFT goes by the modules of the loaded model. A vision tower has some of the same names.
    shape, adapters = weights.architecture, weights.adapters
    text_model = "model.language_model." if shape.multimodal else "model."
    names = {name: re.sub(r"^model\.", text_model, name) for name in adapters}
    modules = sorted({own.rsplit(".", 2)[0] for own in names.values()})
    name, revision = split_revision(base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": weights.lora["rank"],
        "lora_alpha": weights.lora["alpha"],
        "target_modules": modules,
        "fan_in_fan_out": isinstance(shape, Network) and any(map(shape.is_transposed, shape.linears)),
    }
    write_json(folder / ADAPTER_CONFIG, config)
    stored_type = torch.float32 if dtype == "base" else getattr(torch, dtype)  # the base has no adapters
    tensors = {f"base_model.model.{names[name]}": values.to(stored_type) for name, values in adapters.items()}
    write_safetensors(folder / ADAPTER_WEIGHTS, weights.finite(tensors))
