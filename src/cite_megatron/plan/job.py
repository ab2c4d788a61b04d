"""A model, its settings and a number of GPUs: how it would run there, or a layout in which it would fit."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cite_megatron.errors import SettingsError, UnsupportedError
from cite_megatron.hardware import Hardware
from cite_megatron.model.execution import Execution
from cite_megatron.plan.candidates import candidates
from cite_megatron.plan.memory import Memory, estimate_memory, fit_to_memory, gib
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.network import Network
from cite_megatron.progress import counted
from cite_megatron.run.config import Lora, TrainSettings

_MOST_GPUS = 1024
_GPUS_IN_A_NODE = 8
_SUGGESTED_LORA_RANK = 16
_OFFLOAD_COST = 0.05  # of a step of the default size, by benchmarks/gpu_budget.py


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    architecture: Architecture | Network
    hardware: Hardware
    gpus: int  # or processes on CPUs
    row_tokens: int
    shares: bool = False  # whether the rows have partners

    def __post_init__(self) -> None:
        if self.settings.backend == "transformers" and isinstance(self.architecture, Architecture):
            object.__setattr__(self, "architecture", self.architecture.network)

    @cached_property
    def candidates(self) -> list[Execution]:
        """Each with the micro-batch and the recomputation that suit the memory."""
        given = self.settings, self.hardware, self.gpus, self.row_tokens
        ways = candidates(self.settings, self.architecture, self.hardware, self.gpus)
        return [fit_to_memory(self.architecture, way, *given) for way in ways]

    @cached_property
    def execution(self) -> Execution:
        """The first candidate that fits, or else the smallest. It is untried, and serves for planning."""
        return next(filter(self.fits, self.candidates), min(self.candidates, key=self.bytes_of))

    def memory(self, execution: Execution) -> Memory:
        return estimate_memory(self.architecture, execution, self.settings, self.gpus, self.row_tokens)

    def bytes_of(self, execution: Execution) -> int:
        return self.memory(execution).total

    def fits(self, execution: Execution) -> bool:
        return not self.hardware.is_gpu or self.memory(execution).fits(self.hardware)

    def refuse_unless_it_fits(self) -> None:
        memory, hardware = self.memory(self.execution), self.hardware
        if not self.fits(self.execution):
            lack = f"{gib(memory.total)} on each GPU, and {hardware.name} has {gib(hardware.usable_bytes)}"
            if memory.total <= hardware.usable_bytes:
                lack = (
                    f"{gib(memory.host)} of host memory for each GPU, and there is {gib(hardware.host_bytes)}"
                )
            raise UnsupportedError(f"the run does not fit: it needs {lack} for it; use {self.suggestion()}")

    @property
    def slowdown(self) -> float:
        """Against plain data parallelism: a repeated forward pass, a pipeline's idle ends, idle replicas."""
        execution = self.execution
        stages = execution.pipeline_parallel
        recomputed_share = execution.recompute_layers * stages / self.architecture.layers
        replicas = self.gpus // (execution.tensor_parallel * stages)
        micro_batches = self.settings.step_rows / (execution.micro_rows * replicas)
        return (
            (1 + recomputed_share / 3 + _OFFLOAD_COST * execution.offload)
            * (math.ceil(micro_batches) + stages - 1)
            / micro_batches
        )

    def suggestion(self) -> str:
        """The quickest layout that fits these GPUs. Or else LoRA on them, and the same run on more."""
        if here := self._quickest(self.gpus):
            return here
        ways = []
        if not self.settings.lora.rank:
            ways.append(self._quickest(self.gpus, lora=Lora(rank=_SUGGESTED_LORA_RANK)))
        larger = (self._quickest(self.gpus << n) for n in range(1, (_MOST_GPUS // self.gpus).bit_length()))
        ways.append(next(filter(None, larger), None))
        return ", or ".join(filter(None, ways)) or "a dataset with shorter rows, or a smaller model"

    def smaller_than(self, execution: Execution) -> str:
        """What to do if a plan runs out of memory after all."""
        layers = self.architecture.layers // execution.pipeline_parallel
        if execution.micro_rows > 1:
            return f"set micro_rows={execution.micro_rows // 2}"
        if execution.recompute_layers < layers:
            return f"set micro_rows=1 recompute_layers={layers}"
        if not (execution.offload or execution.adapters):
            return "set offload=true"
        smaller = replace(self.hardware, memory_bytes=int(0.9 * self.bytes_of(execution)))
        return f"use {replace(self, hardware=smaller).suggestion()}"

    def _quickest(self, gpus: int, **changes: Any) -> str | None:
        changes |= {
            "distributed_optimizer": True,
            "micro_rows": None,
            "recompute_layers": None,
            "offload": None,
        }
        fitting = []
        most_stages = min(gpus, self.architecture.layers)
        for tensor, stages in itertools.product(range(1, _GPUS_IN_A_NODE + 1), range(1, most_stages + 1)):
            split: Any = {"tensor_parallel": tensor, "pipeline_parallel": stages, "sequence_parallel": True}
            job = replace(self, settings=replace(self.settings, **split, **changes), gpus=gpus)
            with suppress(SettingsError, UnsupportedError):
                if job.fits(job.execution):
                    fitting.append(job)
        if not fitting:
            return None
        # Tensor parallelism is charged a tenth for each rank that it adds, for its communication.
        best = min(fitting, key=lambda job: job.slowdown * (0.9 + job.execution.tensor_parallel / 10))
        keys = ("tensor_parallel", "pipeline_parallel", "sequence_parallel", "micro_rows", "recompute_layers")
        values: dict[str, Any] = {"lora.rank": changes["lora"].rank} if "lora" in changes else {}
        values |= {key: getattr(best.execution, key) for key in keys}
        values |= {} if self.settings.distributed_optimizer else {"distributed_optimizer": True}
        values |= {"offload": True} if best.execution.offload else {}
        words = " ".join(f"{key}={value}".lower() for key, value in values.items())
        return f"{counted(gpus, 'GPU')} with {words} (about {gib(best.bytes_of(best.execution))} each)"
