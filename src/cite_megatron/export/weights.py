"""A run's weights at one checkpoint, under a Hugging Face text model's names, with any adapters merged in."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch

from cite_megatron.errors import DamagedError, DivergedError, DownloadError, InputError
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.files import Pretrained, StoredTensor, read_tensor
from cite_megatron.pretrained.mapping import DOWN, EMBEDDING, HEAD, UP, adapter_shapes, checked_targets
from cite_megatron.pretrained.network import Network
from cite_megatron.progress import log
from cite_megatron.run.base import base_samples, sample_of
from cite_megatron.run.checkpoints import Checkpoint, Checkpoints, stored_weights
from cite_megatron.run.record import MODEL_FILES, START, Run
from cite_megatron.run.tensors import Piece, first_not_finite, read_pieces

StoredType = Literal["base", "float32", "bfloat16", "float16"]  # "base": as the base model has each tensor


class RunWeights:
    """What the run did not train is read from its base model, which `open_base` gives if it is needed."""

    def __init__(self, run: Run, step: int | None, open_base: Callable[[], Pretrained]) -> None:
        self.run, self.checkpoint = run, _checkpoint(run, step)
        self.lora = run.start["settings"].get("lora")
        self._open_base = open_base

    @cached_property
    def architecture(self) -> Architecture | Network:
        found = Pretrained.open(str(self.run.path / START / MODEL_FILES)).architecture
        return found if isinstance(found, Network) else replace(found, tied=self.run.start["tied"])

    @property
    def targets(self) -> tuple[str, ...]:
        return checked_targets(self.architecture, tuple(self.lora["targets"]))

    @cached_property
    def base(self) -> Pretrained:
        return self._open_base()

    @cached_property
    def base_tensors(self) -> dict[str, StoredTensor]:
        return self.base.tensors()

    def type_of(self, name: str, dtype: StoredType) -> torch.dtype:
        own = getattr(torch, self.run.start["tensors"][name]["dtype"])
        return getattr(torch, dtype) if dtype != "base" and own.is_floating_point else own

    def read(self, names: Iterable[str], dtype: StoredType) -> dict[str, torch.Tensor]:
        start, names = self.run.start, list(names)
        # Some tied models store their head as well, and then so does their export.
        if start["tied"] and HEAD in names and EMBEDDING in start["tensors"]:
            head = self.read([EMBEDDING], dtype)[EMBEDDING]
            return {HEAD: head, **self.read((name for name in names if name != HEAD), dtype)}
        frozen = [name for name in names if self.lora or name in start.get("untrained", ())]
        values = {
            name: torch.empty(start["tensors"][name]["shape"], dtype=self.type_of(name, dtype))
            for name in names
            if name not in frozen
        }
        self._fill(values)
        values |= {name: self._merged(name).to(self.type_of(name, dtype)) for name in frozen}
        return self.finite(values)

    @cached_property
    def adapters(self) -> dict[str, torch.Tensor]:
        shapes = adapter_shapes(self.architecture, self.lora["rank"], self.targets) if self.lora else {}
        self._fill(values := {name: torch.empty(shape) for name, shape in shapes.items()})
        return values

    def finite(self, values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if name := first_not_finite(values.items()):
            narrow = values[name].dtype == torch.float16
            raise DivergedError(
                f"{self.checkpoint.folder}: {name} is not finite"
                + (" in float16; give another --dtype" if narrow else "; export an earlier --step")
            )
        return values

    def _fill(self, values: dict[str, torch.Tensor]) -> None:
        if values:
            read_pieces(self.checkpoint.folder, [Piece.whole(f"weights.{n}", t) for n, t in values.items()])

    def _merged(self, name: str) -> torch.Tensor:
        weight = read_tensor(self.base_tensors, name)
        down, up = (self.adapters.get(name.removesuffix("weight") + part) for part in (DOWN, UP))
        if down is None or up is None:
            return weight
        if isinstance(shape := self.architecture, Network) and shape.is_transposed(
            name.removesuffix(".weight")
        ):
            up, down = down.T, up.T
        return weight.float().addmm(up, down, alpha=self.lora["alpha"] / self.lora["rank"])


def _checkpoint(run: Run, step: int | None) -> Checkpoint:
    folders = stored_weights(run.path)
    kept = ", ".join(map(str, folders)) or "none"
    if step is None:
        if run.manifest is None:
            raise InputError(
                f"{run.path}: not finished; train again to finish it, or give --step (kept: {kept})"
            )
        step = run.manifest["steps"]
    if step not in folders:
        raise InputError(
            f"{run.path}: has no checkpoint of step {step}; give a --step that is kept ({kept}), "
            "or use an export that was made earlier"
        )
    try:
        checkpoint = Checkpoint.open(folders[step])
        checkpoint.verify()
    except DamagedError as error:
        if folders[step] != Checkpoints(run.path).folder(step):
            raise DamagedError(f"{error}; restore that kept model, or remove it and train anew") from None
        raise DamagedError(f"{error}; the run's train command makes it anew from an earlier one") from None
    return checkpoint


# BF16 has 8 bits of precision, and the updates of a short run are smaller than the gap between two of its
# numbers. So an export takes the base model's type only if the rounding error is short enough, as a share of
# the length of the change from the base model.
_NOTICEABLE = 0.1


def base_type(run: Run) -> str:
    """The one in which transformers loads the base model: its config's, or else that of most weights."""
    sizes: Counter[str] = Counter()
    for tensor in run.start["tensors"].values():
        sizes[tensor["dtype"]] += math.prod(tensor["shape"])
    config = json.loads((run.path / START / MODEL_FILES / "config.json").read_bytes())
    return config.get("dtype") or config.get("torch_dtype") or sizes.most_common(1)[0][0]


def faithful_type(weights: RunWeights) -> StoredType:
    loaded_as = base_type(weights.run)
    if {loaded_as, *(tensor["dtype"] for tensor in weights.run.start["tensors"].values())} == {"float32"}:
        return "base"
    if (origins := _origins(weights)) is None:
        log.info("keeping float32, since the base model is not at hand to tell what rounding would lose")
        return "float32"
    error = change = 0.0
    for name, origin in origins.items():
        if not (tensor := weights.read([name], "float32")[name]).is_floating_point():
            continue
        trained, stands_for = sample_of(tensor), tensor.numel() / len(origin)
        rounded = trained.to(weights.type_of(name, "base")).to(getattr(torch, loaded_as)).float()
        error += stands_for * float((rounded - trained).double().square().sum())
        change += stands_for * float((trained - origin).double().square().sum())
    if error <= _NOTICEABLE**2 * change:
        return "base"
    share = f"{math.sqrt(error / change):.0%}" if error < change else "all"
    log.info("keeping float32, since rounding to %s would be as large as %s of the change", loaded_as, share)
    return "float32"


def _origins(weights: RunWeights) -> dict[str, torch.Tensor] | None:
    if kept := base_samples(weights.run):
        return kept
    try:
        return {name: sample_of(read_tensor(weights.base_tensors, name)) for name in weights.base_tensors}
    except (InputError, DownloadError):
        return None
