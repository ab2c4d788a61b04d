"""The output layer and the cross-entropy in one, a chunk of tokens at a time.

Whole fp32 logits of a 4,096-token row take 2.1 GB at Llama 3's vocabulary, and autograd keeps several such
tensors. Here a chunk's logits give their gradients at once and are dropped, so none is kept or computed
twice. Under tensor parallelism each rank holds a range of the vocabulary, and two numbers a token are shared.
"""

from typing import Any

import torch
import torch.distributed as dist

from cite_megatron.model.execution import Execution
from cite_megatron.model.fp8 import Cast
from cite_megatron.model.gemm import Gemms, already_added
from cite_megatron.model.linear import all_gather


class HeadLoss:
    def __init__(self, execution: Execution, group: dist.ProcessGroup, vocabulary: int, chunk: int) -> None:
        self._group, self._vocabulary, self._chunk = group, vocabulary, chunk
        self.gemms = Gemms(execution, execution.fp8_output_layer)
        # Held-out losses are measured with the output layer that an export will have.
        self._measuring_gemms = Gemms(execution, in_fp8=False)
        self._score, self._differentiate = execution.kernel(score), execution.kernel(differentiate)
        if execution.fused:
            from cite_megatron.model.tuned import vocabulary as kernels

            self._score, self._differentiate = kernels.score, kernels.differentiate

    def losses(
        self,
        hidden: torch.Tensor,
        weight: Any,
        targets: torch.Tensor,
        weights: torch.Tensor,
        gradient: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The weighted loss of each target. With `gradient`, also forms the gradients of their sum."""
        gemms = self._measuring_gemms if gradient is None else self.gemms
        first_id = self._group.rank() * len(weight)
        ids = first_id, self._vocabulary - first_id
        losses = hidden.new_empty(len(targets), dtype=torch.float32)
        for start in range(0, len(targets), self._chunk):
            chunk = slice(start, start + self._chunk)
            inputs = gemms.operand(hidden[chunk], gemms.input_cast)
            logits: Any = gemms.multiply(inputs, gemms.weight(weight))
            normalizer, chosen = self._over_ranks(self._score(logits, targets[chunk], *ids))
            torch.mul(normalizer - chosen, weights[chunk], out=losses[chunk])
            if gradient is not None:
                cast = gemms.gradient_cast
                logits = self._differentiate(logits, targets[chunk], *ids, normalizer, weights[chunk], cast)
                logits = gemms.operand(logits, cast)
                gemms.multiply(logits, gemms.weight(weight, transposed=True), out=gradient[chunk])
                if weight.requires_grad:
                    gemms.accumulate(weight, logits.T, inputs.T)
            del logits  # or two chunks' would be alive at once
        return losses

    def total(
        self, hidden: torch.Tensor, weight: Any, targets: torch.Tensor, weights: torch.Tensor, tied: bool
    ) -> torch.Tensor:
        """The summed loss. It must be the root of a backward pass, since its gradients are already formed."""
        return _Total.apply(hidden, weight, targets, weights, self, tied)

    def _over_ranks(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._group.size() == 1:
            return scores[0], scores[1]
        gathered = scores.new_empty((2 * self._group.size(), scores.shape[1]))
        all_gather(gathered, scores, group=self._group)
        return gathered[0::2].logsumexp(0), gathered[1::2].sum(0)


def score(logits: torch.Tensor, targets: torch.Tensor, first_id: int, real_ids: int) -> torch.Tensor:
    """For each token: the log of the summed exponentials, and the target's logit if this rank has it."""
    width, columns = logits.shape[1], targets - first_id
    chosen = logits.gather(1, columns.clamp(0, width - 1)[:, None])[:, 0].float()
    chosen = torch.where((columns >= 0) & (columns < width), chosen, 0)
    return torch.stack([_without_padding(logits, real_ids).logsumexp(1), chosen])


def differentiate(
    logits: torch.Tensor,
    targets: torch.Tensor,
    first_id: int,
    real_ids: int,
    normalizer: torch.Tensor,
    weights: torch.Tensor,
    _cast: Cast | None,
) -> torch.Tensor:
    """The gradient of the weighted losses. Only the Triton kernel of this name casts it on the way."""
    probabilities = (_without_padding(logits, real_ids) - normalizer[:, None]).exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == (targets - first_id)[:, None]
    return probabilities.add_(is_target, alpha=-1).mul_(weights[:, None]).to(logits.dtype)


def _without_padding(logits: torch.Tensor, real_ids: int) -> torch.Tensor:
    if real_ids >= logits.shape[1]:
        return logits.float()
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= real_ids
    return logits.float().masked_fill(is_padding, -torch.inf)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        weights: torch.Tensor,
        head: HeadLoss,
        tied: bool,
    ) -> torch.Tensor:
        gradient = torch.empty_like(hidden)
        total = head.losses(hidden, weight, targets, weights, gradient).sum()
        ctx.save_for_backward(gradient)
        ctx.weight, ctx.tied = weight, tied
        return total

    @staticmethod
    def backward(ctx: Any, _one: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # A tied weight also gets the embedding's gradient, which megatron's hook must still add.
        return ctx.saved_tensors[0], None if ctx.tied else already_added(ctx.weight), None, None, None, None
