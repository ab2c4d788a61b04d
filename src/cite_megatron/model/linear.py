"""megatron's parallel linear layers, with the torch backend's GEMMs and communication overlapped.

Each has a forward half, `multiply`, and a backward half, `differentiate`, which work outside autograd so
that a fused layer can call them too. Under sequence parallelism a layer keeps only its own shard of the
tokens, and all-gathers them again in the backward pass.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel

from cite_megatron.model.fp8 import Cast, Operand, only_plain, only_transposed
from cite_megatron.model.gemm import Gemms, already_added

# torch 2.13 has renamed both, and deprecates the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Linear:
    """Keeps megatron's weights and their layout, and replaces all that it computes."""

    config: Any
    weight: Any
    bias: Any
    sequence_parallel: bool
    tp_group: dist.ProcessGroup

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        execution = self.config.execution
        self.gemms = Gemms(execution, execution.precision == "fp8")
        self.adapter: Any = None

    def forward(self, hidden: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        inputs = hidden.flatten(0, 1)
        output = _Differentiable.apply(inputs, self.weight, self)
        if self.adapter:
            output = output + self.adapter(inputs)
        return (output if self.bias is None else output + self.bias).unsqueeze(1), None

    def _all_gather(self, shard: Any) -> tuple[torch.Tensor, Any]:
        """All ranks' tokens, and the work to wait for before they are read."""
        whole = shard.new_empty((len(shard) * self.tp_group.size(), shard.shape[1]))
        return whole, all_gather(whole, shard.contiguous(), self.tp_group, async_op=True)

    def _sum_over_ranks(self, part: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Likewise the sum, of which sequence parallelism leaves each rank its own tokens."""
        if not self.sequence_parallel:
            return part, dist.all_reduce(part, group=self.tp_group, async_op=True)
        shard = part.new_empty((len(part) // self.tp_group.size(), part.shape[1]))
        return shard, _reduce_scatter(shard, part, group=self.tp_group, async_op=True)

    def _multiply_gathered(
        self, shard: Any, weight: Operand, cast: Cast | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Multiplies this rank's tokens while the others' arrive. Returns the result and all the tokens."""
        whole, arriving = self._all_gather(shard)
        output = whole.new_empty((len(whole), len(weight)))
        start = self.tp_group.rank() * len(shard)
        end = start + len(shard)
        self.gemms.multiply(self.gemms.operand(shard, only_plain(cast)), weight, out=output[start:end])
        arriving.wait()
        for others in (slice(0, start), slice(end, len(whole))):
            if others.start < others.stop:
                operand = self.gemms.operand(whole[others], only_plain(cast))
                self.gemms.multiply(operand, weight, out=output[others])
        return output, whole


class ColumnLinear(_Linear, tensor_parallel.ColumnParallelLinear):
    """Each rank has some of the output's channels."""

    @property
    def input_cast(self) -> Cast | None:
        """The form in which a kernel may hand over the inputs. Ranks exchange them before any FP8 cast."""
        return None if self.sequence_parallel else self.gemms.input_cast

    def multiply(self, inputs: Operand) -> tuple[torch.Tensor, Operand]:
        """The output without the bias, and what to keep for `differentiate`."""
        gemms, weight = self.gemms, self.gemms.weight(self.weight)
        if self.sequence_parallel:
            return self._multiply_gathered(inputs, weight, gemms.input_cast)[0], inputs
        inputs = gemms.operand(inputs, gemms.input_cast)
        return gemms.multiply(inputs, weight), inputs.T

    def differentiate(self, gradient: Operand, kept: Any) -> torch.Tensor:
        """Adds to the weight's gradient, unless nothing was kept for that, and returns the inputs'."""
        gemms, arriving, summing = self.gemms, None, None
        if self.sequence_parallel and kept is not None:
            kept, arriving = self._all_gather(kept)
        gradient = gemms.operand(gradient, gemms.gradient_cast)
        result = gemms.multiply(gradient, gemms.weight(self.weight, transposed=True))
        if arriving:
            arriving.wait()
            kept = gemms.operand(kept, only_transposed(gemms.input_cast)).T
        if self.tp_group.size() > 1:
            result, summing = self._sum_over_ranks(result)
        if kept is not None:
            gemms.accumulate(self.weight, gradient.T, kept)
        if summing:
            summing.wait()
        return result


class RowLinear(_Linear, tensor_parallel.RowParallelLinear):
    """Each rank has some of the input's channels."""

    @property
    def gradient_cast(self) -> Cast | None:
        return None if self.sequence_parallel else self.gemms.gradient_cast

    def multiply(self, inputs: Operand, residual: torch.Tensor | None = None) -> tuple[torch.Tensor, Operand]:
        gemms, weight = self.gemms, self.gemms.weight(self.weight)
        inputs = gemms.operand(inputs, gemms.input_cast)
        if self.tp_group.size() == 1:
            return gemms.multiply(inputs, weight, residual), inputs.T
        # The first half of the channels is summed while the second is multiplied. FP8 needs multiples of 16.
        middle = len(weight) // 32 * 16
        halves = (weight[:middle], weight[middle:]) if middle else (weight,)
        sums = [self._sum_over_ranks(gemms.multiply(inputs, half)) for half in halves]
        for _, summing in sums:
            summing.wait()
        output = torch.cat([half for half, _ in sums], dim=1)
        return output if residual is None else output.add_(residual), inputs.T

    def differentiate(self, gradient: Operand, kept: Any) -> torch.Tensor:
        gemms, weight = self.gemms, self.gemms.weight(self.weight, transposed=True)
        if self.sequence_parallel:
            result, whole = self._multiply_gathered(gradient, weight, gemms.gradient_cast)
            gradient = gemms.operand(whole, only_transposed(gemms.gradient_cast))
        else:
            gradient = gemms.operand(gradient, gemms.gradient_cast)
            result = gemms.multiply(gradient, weight)
        if kept is not None:
            gemms.accumulate(self.weight, gradient.T, kept)
        return result


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, layer: Any) -> torch.Tensor:
        ctx.layer = layer
        output, kept = layer.multiply(inputs)
        ctx.kept = kept if weight.requires_grad else None
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.layer.differentiate(gradient, take_kept(ctx)), already_added(ctx.layer.weight), None


def take_kept(ctx: Any) -> Any:
    """Autograd frees only what it saved itself, and its nodes live on into the next micro-batch."""
    return vars(ctx).pop("kept")
