"""An optimizer whose master weights and moments lie in host memory, and pass through the GPU for an update.

megatron's own offloading updates on the CPU, which torchrun gives one thread, and keeps the gradients there
too. Here the GPU does the same arithmetic as without offloading, and the host never waits for it.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.adamw import adamw

from cite_megatron.train.megatron import owned_ranges
from cite_megatron.train.optimizer import MOMENTS, Optimizer, ParameterShard

# In numbers. A power of two, since torch rounds page-locked memory up to one.
SLAB = 1 << 24


class OffloadedOptimizer(Optimizer):
    """The state is cut into slabs, so a large parameter has several shards."""

    def state(self, shard: ParameterShard) -> dict[str, torch.Tensor]:
        return self._states[shard.master]

    def gradient(self, shard: ParameterShard) -> torch.Tensor:
        return shard.of(shard.parameter.main_grad)

    def zero_grad(self) -> None:
        self._wrapped.zero_grad_buffer()

    def _prepare(self, config: Any) -> Any:
        self._config, self._step = config, 0
        self._slabs: list[tuple[list[torch.Tensor], list[ParameterShard]]] = []
        self._states: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        named = self._wrapped.module.named_parameters()
        self._decayed = {
            each for name, each in named if each.ndim != 1 and not name.endswith(".bias")
        }  # as in megatron
        execution = self._wrapped.config.execution
        for pieces in _in_slabs(owned_ranges(self._wrapped)):
            sizes = [end - start for _, start, end in pieces]
            slab = [torch.empty(sum(sizes), pin_memory=execution.on_gpu) for _ in range(1 + len(MOMENTS))]
            for each in slab:  # the GPU clears them faster than one thread of the host
                each.copy_(torch.zeros(len(each), device=execution.device))
            shards = []
            for (parameter, start, _), master, *moments in zip(
                pieces, *(each.split(sizes) for each in slab), strict=True
            ):
                shards.append(self._shard(parameter, master, start))
                self._states[master] = {"weights": master, **dict(zip(MOMENTS, moments, strict=True))}
            self._slabs.append((slab, shards))
        self.shards = [shard for _, shards in self._slabs for shard in shards]
        return SimpleNamespace(param_groups=[{}])  # in which the schedule keeps the rate

    def _set_counters(self, step: int) -> None:
        self._step = step

    def _collect_gradients(self) -> None:
        """They are read where megatron has summed them."""

    def _update(self) -> None:
        device, config = self._wrapped.config.execution.device, self._config
        options = {
            "beta1": config.adam_beta1,
            "beta2": config.adam_beta2,
            "eps": config.adam_eps,
            "lr": self.lr,
        }
        options |= {"fused": True, "amsgrad": False, "maximize": False}
        for slab, shards in self._slabs:
            there = [each.to(device, non_blocking=True) for each in slab]
            sizes = [len(shard.master) for shard in shards]
            for shard, master, mean, squares in zip(
                shards, *(each.split(sizes) for each in there), strict=True
            ):
                decay = config.weight_decay if shard.parameter in self._decayed else 0.0
                step = torch.full((), float(self._step), device=device)
                adamw(
                    [master],
                    [self.gradient(shard)],
                    [mean],
                    [squares],
                    [],
                    [step],
                    weight_decay=decay,
                    **options,
                )
                shard.of(shard.parameter).copy_(master)
            for host, updated in zip(slab, there, strict=True):
                host.copy_(updated, non_blocking=True)
        self._step += 1
        if self._wrapped.sharded and not self._wrapped.ddp_config.overlap_param_gather:
            self._wrapped.start_param_sync()


def _in_slabs(ranges: Iterator[tuple[Any, int, int]]) -> Iterator[list[tuple[Any, int, int]]]:
    pieces, room = [], SLAB
    for parameter, start, end in ranges:
        while start < end:
            taken = min(end - start, room)
            pieces.append((parameter, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield pieces
                pieces, room = [], SLAB
    if pieces:
        yield pieces
