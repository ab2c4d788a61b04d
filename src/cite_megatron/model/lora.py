"""Low-rank adapters (LoRA) beside the frozen linear layers, in any parallel layout.

As in PEFT, a Hugging Face module's output gains `scale * B A x`. A layer that is split by output channels has
all of A and its own rows of B; one that is split by input channels has its own columns of A and all of B. So
the ranks exchange only `A x`, which has `rank` numbers a token.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from cite_megatron.model.execution import Adapters
from cite_megatron.pretrained.mapping import DOWN, UP, Block, projections


def initial_values(name: str, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    """PEFT's: B is zero, and A uniform. The whole tensor is drawn, so that the layout changes nothing."""
    if name.endswith(UP):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(repr((seed, name)).encode()))
    return torch.empty(shape).uniform_(-1, 1, generator=generator) / math.sqrt(shape[1])


class Adapter(torch.nn.Module):
    """Of one of megatron's linear layers, which may hold several Hugging Face modules, or parts of one."""

    def __init__(self, linear: Any, name: str, layer: int) -> None:
        super().__init__()
        config, self._group = linear.config, linear.tp_group
        self._adapters: Adapters = config.execution.adapters
        self._by_inputs = isinstance(linear, tensor_parallel.RowParallelLinear)
        self._sequence_parallel = config.sequence_parallel
        self._ranks = 1 if self._by_inputs else self._group.size()  # among which the output's rows are split
        # q, k and v lie in turns, a group of heads at a time.
        self._turns = config.num_query_groups // self._ranks if name.endswith("linear_qkv") else 1
        self._prefix, self._parts = f"model.layers.{layer}.", projections(config.architecture)[name]
        self._adapted = [part for part in self._parts if part[0].rpartition(".")[2] in self._adapters.targets]
        self._modules_adapted = list(dict.fromkeys(module for module, _, _ in self._adapted))

        def parameter(rows: int, columns: int, replicated: bool) -> Any:
            made: Any = torch.nn.Parameter(linear.weight.new_zeros((rows, columns)))
            made.sequence_parallel = replicated and config.sequence_parallel  # so megatron sums its gradients
            return made

        rank = self._adapters.rank
        self.down = parameter(rank * len(self._modules_adapted), linear.weight.shape[1], not self._by_inputs)
        self.up = torch.nn.ParameterList(
            parameter(rows // self._ranks, rank, self._by_inputs) for _, _, rows in self._adapted
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """What to add to the layer's output, for inputs of [tokens, channels]."""
        small = self._exchanged(F.linear(inputs, self.down)) * self._adapters.scale
        of_module = dict(zip(self._modules_adapted, small.split(self._adapters.rank, dim=1), strict=True))
        ups = dict(zip(self._adapted, self.up, strict=True))
        outputs = [
            F.linear(of_module[part[0]], ups[part])
            if part in ups
            else small.new_zeros((len(small), part[2] // self._ranks))
            for part in self._parts
        ]
        if len(outputs) == 1:
            return outputs[0]
        return torch.cat([each.unflatten(1, (self._turns, -1)) for each in outputs], dim=2).flatten(1)

    def blocks(self) -> Iterator[tuple[torch.nn.Parameter, list[Block]]]:
        rank, columns, by_inputs = self._adapters.rank, self.down.shape[1], self._by_inputs
        column_rank, row_rank = (self._group.rank(), 0) if by_inputs else (0, self._group.rank())
        names = [f"{self._prefix}{module}.{DOWN}" for module in self._modules_adapted]
        place = (0, column_rank * columns), (rank, columns)
        yield (
            self.down,
            [Block(name, *place, n * rank * columns, not by_inputs) for n, name in enumerate(names)],
        )
        for (module, first_row, _), up in zip(self._adapted, self.up, strict=True):
            offset = first_row + row_rank * len(up), 0
            yield up, [Block(f"{self._prefix}{module}.{UP}", offset, tuple(up.shape), replicated=by_inputs)]

    def _exchanged(self, small: torch.Tensor) -> torch.Tensor:
        exchange = {
            (False, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            (True, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[self._by_inputs, self._sequence_parallel]
        return exchange(small, group=self._group)


def add_adapters(model: Any) -> None:
    """Freezes every weight of a `PackedGPT`, and gives each targeted linear layer an adapter."""
    model.requires_grad_(False)
    targets = model.config.execution.adapters.targets
    for layer in model.decoder.layers:
        for name, parts in projections(model.architecture).items():
            if any(module.rpartition(".")[2] in targets for module, _, _ in parts):
                linear = layer.get_submodule(name)
                linear.adapter = Adapter(linear, name, layer.layer_number - 1)
