"""A second model on the plain path, which shares a model's weights and so takes no memory of its own."""

from dataclasses import replace
from typing import Any

import torch

from cite_megatron.model.architecture import Architecture
from cite_megatron.model.execution import Execution
from cite_megatron.model.gpt import PackedGPT, gather_gradient

_SAMPLED_FROM_PARAMETERS = 10**7
_SAMPLING_STRIDE = 101  # a prime, so that the sample meets every column


class PlainTwin(PackedGPT):
    """Make it before the model, so that the weights are never in memory twice.

    It recomputes every layer, since plain layers keep more than the plan has room for.
    """

    def __init__(
        self, architecture: Architecture, execution: Execution, groups: Any, batch_tokens: int
    ) -> None:
        layers = architecture.layers // execution.pipeline_parallel
        super().__init__(
            architecture, replace(execution.plain(), recompute_layers=layers), groups, batch_tokens
        )
        self._by_place = [(blocks, parameter) for parameter, blocks in self.blocks()]
        for parameter in self.parameters():
            parameter.data = parameter.new_empty(0)

    def share_with(self, model: PackedGPT) -> None:
        """Call it once megatron has wrapped `model`, which moves its weights and gives it gradients."""
        originals: dict[Any, Any] = {tuple(blocks): parameter for parameter, blocks in model.blocks()}
        for blocks, parameter in self._by_place:
            original = originals[tuple(blocks)]
            parameter.data = original.data
            if parameter.requires_grad:
                gather_gradient(parameter, original.main_grad)


def sampled_gradient(model: PackedGPT) -> torch.Tensor:
    """An even sample of this rank's gradient. There is no room for a copy of a large model's whole."""
    parameters: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_large = sum(parameter.numel() for parameter in parameters) > _SAMPLED_FROM_PARAMETERS
    return torch.cat([each.main_grad.view(-1)[:: _SAMPLING_STRIDE if is_large else 1] for each in parameters])
