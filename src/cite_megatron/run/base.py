"""What a run keeps of its base model, so that an export needs nothing but the run."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from cite_megatron.errors import InputError
from cite_megatron.folders.digests import checksum, digest
from cite_megatron.folders.files import atomic_file, cache_folder, naming, sync
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.folders.results import MANIFEST, own_files
from cite_megatron.pretrained.files import WEIGHTS_INDEX, Pretrained, StoredTensor, read_tensor
from cite_megatron.pretrained.network import in_transformers
from cite_megatron.reading import READING_FILE
from cite_megatron.run.record import MODEL_FILES, START, Run
from cite_megatron.run.tensors import write_safetensors

_SAMPLE = "base_sample.safetensors"  # inside START
_SAMPLED_VALUES = 1024  # of each tensor
_TEXT = "The first paper: β-amyloid (Aβ42) rose 3.5-fold in 1,024 mice; 阿尔茨海默病.\n\nOne paper cites it."


def keep_base(run: Path, model: Pretrained, tensors: dict[str, StoredTensor], needed: bool) -> dict[str, Any]:
    """Returns what the start's manifest says of it. `needed`: an export will read the base's weights."""
    folder, tokenizer = run / START / MODEL_FILES, open_tokenizer(model.folder)
    files = model_files(model, tokenizer)
    # Weights that lie in the cache may go at any time, and the run that they came from may change.
    source = model.folder.resolve()
    keeps_weights = source == folder.resolve() or (needed and source.is_relative_to(cache_folder().resolve()))
    weights = {file.name for file in model.weight_files()} if keeps_weights else set()
    weights |= {WEIGHTS_INDEX} if len(weights) > 1 else set()
    # An exported adapter names this folder as its base, so it must tell what those weights have read.
    weights |= {name for name in (MANIFEST, READING_FILE) if keeps_weights and (source / name).is_file()}

    copies = {name: folder / name for name in (*files, *weights)}
    for file in {run / name for name in own_files(run)} - {*copies.values()}:
        if file.is_relative_to(folder):
            remove_own(run, file)
    claim(run, run / START / _SAMPLE, *copies.values())
    for name, copy in copies.items():
        if not (copy.is_file() and digest(copy) == digest(model.folder / name)):
            _duplicate(model.folder / name, copy, link=name in weights)
    if _behaviour(open_tokenizer(folder)) != _behaviour(tokenizer):
        raise InputError(
            f"{model.name}: its tokenizer needs a file that an export would lack; "
            "save the tokenizer there again with save_pretrained"
        )
    with atomic_file(run / START / _SAMPLE) as partial:
        write_safetensors(partial, {name: sample_of(read_tensor(tensors, name)) for name in tensors})
    sync(run / START)
    return {
        "model_files": files,
        "token_ids": token_ids(tokenizer),
        "base_sample": checksum(run / START / _SAMPLE),
        "base_kept": keeps_weights,
        "base_source": str(folder.resolve()) if keeps_weights else model.pinned,
    }


def model_files(model: Pretrained, tokenizer: Any) -> dict[str, str]:
    """The checksum of each file that goes with the weights. A tokenizer's class may name more of them."""
    named = [model.folder / name for name in tokenizer.vocab_files_names.values()]
    files = {*model.companion_files(), *filter(Path.is_file, named)}
    return {file.relative_to(model.folder).as_posix(): checksum(file) for file in sorted(files)}


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same places in every tensor of this size, spread over its rows and columns."""
    flat = tensor.reshape(-1)
    return flat[:: flat.numel() // _SAMPLED_VALUES | 1].to(torch.float32, copy=True)


def base_samples(run: Run) -> dict[str, torch.Tensor] | None:
    """`sample_of` each of the base's tensors. Runs of format version 1 kept none."""
    file = run.path / START / _SAMPLE
    return load_file(file) if file.is_file() and checksum(file) == run.start.get("base_sample") else None


def open_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    with in_transformers(f"{folder}: transformers cannot load its tokenizer"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def token_ids(tokenizer: Any) -> list[int]:
    """Of a text by which an export's tokenizer is checked."""
    return tokenizer.encode(_TEXT, add_special_tokens=False)


def _behaviour(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.encode(_TEXT), tokenizer.get_vocab(), tokenizer.chat_template


def _duplicate(file: Path, copy: Path, link: bool) -> None:
    """A hard link takes no room, and outlives the name that it was made from."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)
    if link:
        try:
            return os.link(file, copy)
        except OSError:  # another disk, or one without links
            pass
    with naming(copy):
        shutil.copyfile(file, copy)
