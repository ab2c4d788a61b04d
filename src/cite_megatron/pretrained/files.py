"""A Hugging Face model on disk: finds or downloads it, checks its tensors, and reads parts of them."""

import copy
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from cite_megatron.errors import InputError
from cite_megatron.folders.digests import digest, fingerprint
from cite_megatron.hub import fetch_model, split_revision
from cite_megatron.pretrained.architecture import Architecture, read_model
from cite_megatron.pretrained.mapping import EMBEDDING, HEAD, Block, tensor_shapes
from cite_megatron.pretrained.network import Network

if TYPE_CHECKING:
    import torch

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# All the names under which transformers looks for a vocabulary, and SentencePiece's and tiktoken's kin.
VOCABULARY_FILES = ("*tokenizer*", "*tekken*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "*.spm")
# What goes with the weights into an export.
COMPANION_FILES = (
    "config.json",
    "generation_config.json",
    *VOCABULARY_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "*processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "configuration_*.py",  # code that an `auto_map` may name, which we copy and never run
    "modeling_*.py",
    "tokenization_*.py",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class StoredTensor:
    source: Any  # its file, or the tensor itself where transformers has loaded it
    shape: tuple[int, ...]
    dtype: str
    name: str  # in the file, where a multimodal model has a prefix before those of its text model


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path
    architecture: Architecture | Network

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        """Fetches and checks all but the weights, so that an unfit model is refused before they come."""
        folder = fetch_model(name, (*COMPANION_FILES, ADAPTER_CONFIG))
        if (folder / ADAPTER_CONFIG).exists():
            raise InputError(
                f"{name}: holds a PEFT adapter ({ADAPTER_CONFIG}), which training would leave out; give the "
                "model that PEFT's merge_and_unload() saves, or move the adapter's files away"
            )
        if not (folder / "config.json").is_file():
            raise InputError(f"{name}: has no config.json; give a Hugging Face model's folder or name")
        return cls(name, folder, read_model(_read_object(folder / "config.json"), f"{name}/config.json"))

    @property
    def revision(self) -> str | None:
        """The commit that the Hub gave. A model in a folder has none."""
        return None if Path(self.name).expanduser().exists() else self.folder.name

    @property
    def pinned(self) -> str:
        """A name that gives these files again, from any working folder."""
        if self.revision:
            return f"{split_revision(self.name)[0]}@{self.revision}"
        return str(self.folder.resolve())

    def companion_files(self) -> list[Path]:
        return sorted(
            {file for pattern in COMPANION_FILES for file in self.folder.glob(pattern) if file.is_file()}
        )

    def tensors(self) -> dict[str, StoredTensor]:
        """Fetches the weights, and checks them against the config. The keys are a text model's names."""
        files, stored = self.weight_files(), {}
        if isinstance(network := self.architecture, Network):
            for name, (own_name, tensor) in network.stored(network.load(self.folder)).items():
                dtype = str(tensor.dtype).removeprefix("torch.")
                stored[name] = StoredTensor(tensor.detach(), tuple(tensor.shape), dtype, own_name)
            return stored
        for file in files:
            try:
                with safe_open(file, "pt") as shard:
                    # Older files hold the RoPE frequencies, which transformers also derives from the config.
                    for name in filter(lambda name: not name.endswith("rotary_emb.inv_freq"), shard.keys()):
                        header = shard.get_slice(name)
                        dtype = _DTYPES.get(header.get_dtype(), header.get_dtype())
                        stored[self._text_name(name)] = StoredTensor(
                            file, tuple(header.get_shape()), dtype, name
                        )
            except (SafetensorError, OSError) as error:
                raise InputError(f"{file}: cannot be read ({error}); fetch the model again") from None
        if self.architecture.tied and EMBEDDING not in stored and HEAD in stored:
            stored[EMBEDDING] = stored.pop(HEAD)  # of two tied tensors, safetensors keeps either
        self._check(stored)
        return stored

    def as_stored(self, tensors: dict[str, StoredTensor]) -> "Pretrained":
        """transformers unties a head that differs from the embedding, whatever the config says."""
        architecture = self.architecture
        if isinstance(architecture, Network):
            embeddings = architecture.outline.get_input_embeddings().weight
            names = architecture.outline.named_parameters(remove_duplicate=False)
            if sum(architecture.name_of(name) in tensors for name, each in names if each is embeddings) < 2:
                return self
            config = copy.deepcopy(architecture.config)
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            return replace(self, architecture=replace(architecture, config=config))
        both = architecture.tied and HEAD in tensors
        if both and not read_tensor(tensors, HEAD).equal(read_tensor(tensors, EMBEDDING)):
            return replace(self, architecture=replace(architecture, tied=False))
        return self

    def deciding_files(self) -> list[Path]:
        """Those that decide what training makes of given tokens."""
        return [self.folder / "config.json", *self.weight_files()]

    def fingerprint(self) -> str:
        return fingerprint([digest(file) for file in self.deciding_files()])

    def _text_name(self, name: str) -> str:
        if not self.architecture.multimodal:
            return name
        return re.sub(r"^model\.language_model\.", "model.", name.removeprefix("language_model."))

    def weight_files(self) -> list[Path]:
        # A snapshot's folder is named after its commit, which keeps the weights with their config.
        folder = fetch_model(self.name, ("model*.safetensors", WEIGHTS_INDEX), revision=self.folder.name)
        if (folder / WEIGHTS).is_file():
            return [folder / WEIGHTS]
        if not (folder / WEIGHTS_INDEX).is_file():
            raise InputError(
                f"{self.name}: has no {WEIGHTS}; convert any .bin weights first, as pickles are not loaded"
            )
        files = _read_object(folder / WEIGHTS_INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise InputError(f"{folder / WEIGHTS_INDEX}: has no weight_map; fetch the model again")
        return [folder / name for name in sorted(set(map(str, files.values())))]

    def _check(self, stored: dict[str, StoredTensor]) -> None:
        expected = tensor_shapes(self.architecture)
        if self.architecture.tied and HEAD in stored:
            expected[HEAD] = expected[EMBEDDING]
        for name in expected | stored:
            if self.architecture.multimodal and _VISION.match(name):
                continue
            if name not in stored:
                fault = "is missing from the weights"
            elif name not in expected:
                fault = "has no place in the model that config.json describes"
            elif stored[name].shape != expected[name]:
                fault = f"has shape {stored[name].shape}, where config.json gives {expected[name]}"
            elif stored[name].dtype not in _DTYPES.values():
                fault = f"has the type {stored[name].dtype}, which cannot be trained"
            else:
                continue
            raise InputError(f"{self.name}: {name} {fault}; use the model as it was released")


def copy_blocks(stored: dict[str, StoredTensor], targets: Iterable[tuple[Block, "torch.Tensor"]]) -> None:
    """Fills each target from its block. One file is mapped at a time, and only the blocks are read."""
    by_file: dict[Path, list[tuple[Block, torch.Tensor]]] = {}
    for block, target in targets:
        if isinstance(source := stored[block.tensor].source, Path):
            by_file.setdefault(source, []).append((block, target))
        else:
            target.copy_(source[block.region])
    for file, pairs in by_file.items():
        with safe_open(file, "pt") as shard:
            for block, target in pairs:
                target.copy_(shard.get_slice(stored[block.tensor].name)[block.region])


def read_tensor(stored: dict[str, StoredTensor], name: str) -> "torch.Tensor":
    if not isinstance(source := stored[name].source, Path):
        return source
    with safe_open(source, "pt") as shard:
        return shard.get_tensor(stored[name].name)


def _read_object(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes(), object_hook=_with_infinities)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error}); fix it, or fetch it again") from None
    if not isinstance(values, dict):
        raise InputError(f"{file}: expected a JSON object; fix it, or fetch it again")
    return values


def _with_infinities(values: dict[str, Any]) -> Any:
    """JSON has none, so transformers writes one as an object."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values
