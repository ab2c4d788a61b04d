"""A run's weights at one checkpoint, under a Hugging Face text model's names, with any adapters merged in."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Literal

import torch

from cite_megatron.errors import DamagedError, DivergedError, InputError
from cite_megatron.model.architecture import Architecture
from cite_megatron.model.mapping import DOWN, EMBEDDING, HEAD, UP, adapter_shapes, checked_targets
from cite_megatron.model.pretrained import Pretrained, StoredTensor, read_tensor
from cite_megatron.train.checkpoints import Checkpoint, Checkpoints
from cite_megatron.train.run import MODEL_FILES, START, Run
from cite_megatron.train.tensor_files import Piece, first_not_finite, read_pieces

StoredType = Literal["base", "float32", "bfloat16", "float16"]  # "base": as the base model has each tensor


class RunWeights:
    """What the run did not train is read from its base model, which `open_base` gives if it is needed."""

    def __init__(self, run: Run, step: int | None, open_base: Callable[[], Pretrained]) -> None:
        self.run, self.checkpoint = run, _checkpoint(run, step)
        self.lora = run.start["settings"].get("lora")
        self._open_base = open_base

    @cached_property
    def architecture(self) -> Architecture:
        return Pretrained.open(str(self.run.path / START / MODEL_FILES)).architecture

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
        return getattr(torch, self.run.start["tensors"][name]["dtype"] if dtype == "base" else dtype)

    def read(self, names: Iterable[str], dtype: StoredType) -> dict[str, torch.Tensor]:
        start, names = self.run.start, list(names)
        # Some tied models store their head as well, and then so does their export.
        if start["tied"] and HEAD in names:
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
        return weight.float().addmm(up, down, alpha=self.lora["alpha"] / self.lora["rank"])


def _checkpoint(run: Run, step: int | None) -> Checkpoint:
    checkpoints = Checkpoints(run.path)
    kept = ", ".join(map(str, checkpoints.steps())) or "none"
    if step is None:
        if run.manifest is None:
            raise InputError(
                f"{run.path}: not finished; train again to finish it, or give --step (kept: {kept})"
            )
        step = run.manifest["steps"]
    if step not in checkpoints.steps():
        raise InputError(
            f"{run.path}: has no checkpoint of step {step}; give a --step that is kept ({kept}), "
            "or use an export that was made earlier"
        )
    try:
        checkpoint = Checkpoint.open(checkpoints.folder(step))
        checkpoint.verify()
    except DamagedError as error:
        raise DamagedError(f"{error}; the run's train command makes it anew from an earlier one") from None
    return checkpoint
