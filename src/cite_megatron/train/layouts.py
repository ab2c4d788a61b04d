"""Finds the parallel layouts that fit a model into the GPUs' memory, and how much each slows a run."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cite_megatron.errors import SettingsError, UnsupportedError
from cite_megatron.model.architecture import Architecture
from cite_megatron.model.execution import Execution
from cite_megatron.progress import counted
from cite_megatron.train.backends import candidates
from cite_megatron.train.config import Lora, TrainSettings
from cite_megatron.train.hardware import Hardware
from cite_megatron.train.memory import Memory, estimate_memory, fit_to_memory, gib

_MOST_GPUS = 1024
_GPUS_IN_A_NODE = 8
_SUGGESTED_LORA_RANK = 16


@dataclass(frozen=True)
class Layout:
    gpus: int
    execution: Execution
    memory: Memory
    fits: bool


@dataclass(frozen=True)
class Layouts:
    settings: TrainSettings
    architecture: Architecture
    hardware: Hardware
    row_tokens: int

    def planned(self, gpus: int, **changes: Any) -> Layout:
        """Of the first backend that fits, in its tuned form, or else of the last."""
        settings, architecture = replace(self.settings, **changes), self.architecture
        sizes = gpus, self.row_tokens
        for (first, *_), *_ in candidates(settings, architecture, self.hardware, gpus):
            execution = fit_to_memory(architecture, first, settings, self.hardware, *sizes)
            memory = estimate_memory(architecture, execution, settings, *sizes)
            if fits := memory.fits(self.hardware):
                break
        return Layout(gpus, execution, memory, fits)

    def refuse_unless_it_fits(self, gpus: int) -> None:
        if not (layout := self.planned(gpus)).fits:
            raise UnsupportedError(
                f"the run does not fit: it needs {gib(layout.memory.total)} on each GPU, and "
                f"{self.hardware.name} has {gib(self.hardware.usable_bytes)} for it; "
                f"use {self.suggestion(gpus)}"
            )

    def slowdown(self, layout: Layout) -> float:
        """Against plain data parallelism: a repeated forward pass, a pipeline's idle ends, idle replicas."""
        execution = layout.execution
        stages = execution.pipeline_parallel
        recomputed_share = execution.recompute_layers * stages / self.architecture.layers
        replicas = layout.gpus // (execution.tensor_parallel * stages)
        micro_batches = self.settings.step_rows / (execution.micro_rows * replicas)
        return (1 + recomputed_share / 3) * (math.ceil(micro_batches) + stages - 1) / micro_batches

    def suggestion(self, gpus: int) -> str:
        """The quickest layout that fits these GPUs. Or else LoRA on them, and the same run on more."""
        if here := self._quickest(gpus):
            return here
        ways = []
        if not self.settings.lora.rank:
            ways.append(self._quickest(gpus, lora=Lora(rank=_SUGGESTED_LORA_RANK)))
        larger = (self._quickest(gpus << n) for n in range(1, (_MOST_GPUS // gpus).bit_length()))
        ways.append(next(filter(None, larger), None))
        return ", or ".join(filter(None, ways)) or "a dataset with shorter rows, or a smaller model"

    def smaller_than(self, execution: Execution, gpus: int) -> str:
        """What to do if a plan runs out of memory after all."""
        layers = self.architecture.layers // execution.pipeline_parallel
        if execution.micro_rows > 1:
            return f"set micro_rows={execution.micro_rows // 2}"
        if execution.recompute_layers < layers:
            return f"set micro_rows=1 recompute_layers={layers}"
        needed = estimate_memory(self.architecture, execution, self.settings, gpus, self.row_tokens).total
        smaller = replace(self, hardware=replace(self.hardware, memory_bytes=int(0.9 * needed)))
        return f"use {smaller.suggestion(gpus)}"

    def _quickest(self, gpus: int, **changes: Any) -> str | None:
        changes |= {"distributed_optimizer": True, "micro_rows": None, "recompute_layers": None}
        fitting = []
        for tensor, stages in itertools.product(range(1, _GPUS_IN_A_NODE + 1), range(1, gpus + 1)):
            split = {"tensor_parallel": tensor, "pipeline_parallel": stages, "sequence_parallel": True}
            with suppress(SettingsError, UnsupportedError):
                if (layout := self.planned(gpus, **split, **changes)).fits:
                    fitting.append(layout)
        if not fitting:
            return None
        # Tensor parallelism is charged a tenth for each rank that it adds, for its communication.
        best = min(fitting, key=lambda fit: self.slowdown(fit) * (0.9 + fit.execution.tensor_parallel / 10))
        keys = ("tensor_parallel", "pipeline_parallel", "sequence_parallel", "micro_rows", "recompute_layers")
        values: dict[str, Any] = {"lora.rank": changes["lora"].rank} if "lora" in changes else {}
        values |= {key: getattr(best.execution, key) for key in keys}
        values |= {} if self.settings.distributed_optimizer else {"distributed_optimizer": True}
        words = " ".join(f"{key}={value}".lower() for key, value in values.items())
        return f"{counted(gpus, 'GPU')} with {words} (about {gib(best.memory.total)} each)"
