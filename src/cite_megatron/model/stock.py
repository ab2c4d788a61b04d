"""transformers' own module in place of ours, with the same micro-batches, loss and optimizer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from torch.utils.checkpoint import checkpoint

from cite_megatron.model.apart import Reader
from cite_megatron.model.batch import NO_TARGET, MicroBatch, Row
from cite_megatron.model.execution import Execution
from cite_megatron.model.loss import HeadLoss
from cite_megatron.model.spec import runtime_config
from cite_megatron.pretrained.mapping import DOWN, UP, Block
from cite_megatron.pretrained.network import Network


class StockModel(MegatronModule):
    """Until `settle` has shown what else is exact, it reads each sample alone and computes all its logits."""

    pre_process = post_process = True
    share_embeddings_and_output_weights, model_type = False, ModelType.encoder_or_decoder

    def __init__(self, network: Network, execution: Execution, groups: Any, batch_tokens: int) -> None:
        super().__init__(runtime_config(execution))
        self.pg_collection, self._network = groups, network
        self.stock = module = network.build(execution.device, execution.dtype)
        trained = set(network.trained(module).values())
        for parameter in module.parameters():
            is_idle = network.multimodal and parameter not in trained  # text never reaches a vision tower
            parameter.data = parameter.new_empty(0) if is_idle else parameter.data.to(execution.dtype)
            parameter.requires_grad_(parameter in trained and not execution.adapters)
        self._blocks = [(each, name) for name, (_, each) in network.stored(module).items() if each.numel()]
        self.adapters = torch.nn.ParameterList()
        if execution.adapters:
            self._add_adapters(execution)
        for layer in network.layers_of(module)[: execution.recompute_layers]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

        self._reader = Reader(network, module, execution, self._call)
        self._chunk = execution.loss_chunk_tokens(batch_tokens)
        self._head = (module.get_output_embeddings(),)  # in a tuple, or it would be registered twice
        self._head_loss: HeadLoss | None = None
        self._balancing_weight = 0.0
        # Summed over the micro-batches, each weighted by its targets. None for a model without one.
        self.balancing_loss: torch.Tensor | None = None

    def train(self, mode: bool = True) -> "StockModel":
        """There is no dropout to switch off, and some models take other kernels for inference."""
        self.training = mode
        return self

    def settle(self, row: Row, row_tokens: int) -> str:
        """Finds the quickest exact way for the loaded weights, on a real row, and describes it."""
        execution, text = self.config.execution, self._network.text_config
        tokens = torch.tensor(row.tokens[None, :8].tolist(), device=execution.device)
        weight = getattr(text, "router_aux_loss_coef", None) or getattr(text, "aux_loss_coef", None)
        with torch.no_grad(), suppress(Exception):  # a dense member of a family of mixtures has no router
            if weight and torch.is_tensor(self.stock(tokens, output_router_logits=True).aux_loss):
                self._balancing_weight = weight
                self.balancing_loss = torch.zeros((), device=execution.device)
        if self._head_is_last(tokens):
            self._head_loss = HeadLoss(
                execution, self.pg_collection.tp, len(self._head[0].weight), self._chunk
            )
        loss = "the chunked loss" if self._head_loss else "whole logits"
        return f"{self._reader.settle(row, row_tokens)}, with {loss}"

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        """The summed loss in training, and each target's loss in evaluation."""
        outputs, balancing = self._reader.read(batch)
        predictors, targets, weights = outputs.index_select(0, batch.predictors), batch.targets, batch.weights
        if not self._head_loss:
            chunks = zip(predictors.split(self._chunk), targets.split(self._chunk), strict=True)
            losses = weights * torch.cat([checkpoint(_losses, *each, use_reentrant=False) for each in chunks])
            loss = losses.sum() if self.training else losses
        elif self.training:
            loss = self._head_loss.total(
                predictors, self._head[0].weight, targets, weights, self._network.tied
            )
        else:
            loss = self._head_loss.losses(predictors, self._head[0].weight, targets, weights)
        if self.training and self.balancing_loss is not None:
            balancing = balancing * weights.sum()
            self.balancing_loss += balancing.detach()
            loss = loss + self._balancing_weight * (balancing - balancing.detach())  # its gradient alone
        return loss

    def blocks(self) -> Iterator[tuple[torch.Tensor, list[Block]]]:
        for tensor, name in self._blocks:
            yield tensor, [Block(name, (0,) * tensor.ndim, tuple(tensor.shape))]

    def set_input_tensor(self, _received: Any) -> None:
        """There is no stage before it."""

    def forget_fp8_weights(self) -> None:
        """It has none."""

    def _call(self, tokens: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """For each token the logits, or what the output layer takes in. Also the balancing loss."""
        taken = []

        def take(_head: Any, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :1].detach()

        hook = self._head_loss and self._head[0].register_forward_pre_hook(take)
        inputs |= {"output_router_logits": True} if self._balancing_weight else {}
        try:
            output = self.stock(input_ids=tokens, use_cache=False, **inputs)
        finally:
            if hook:
                hook.remove()
        return taken[0] if taken else output.logits, output.aux_loss if self._balancing_weight else 0.0

    @torch.no_grad()
    def _head_is_last(self, tokens: torch.Tensor) -> bool:
        """Whether the logits are one matrix's product, with no bias, scale or cap after it."""
        (head,) = self._head
        if type(head) is not torch.nn.Linear or head.bias is not None:
            return False
        marks = torch.linspace(-90, 90, tokens.numel() * len(head.weight), device=tokens.device)
        marks = marks.to(head.weight.dtype).view(*tokens.shape, -1)
        with head.register_forward_hook(lambda *_: marks.clone()):
            logits = self._call(tokens)[0]
        return logits.shape == marks.shape and not (logits != marks).any()

    def _add_adapters(self, execution: Execution) -> None:
        """As PEFT does, and under its names."""
        assert execution.adapters
        rank, scale = execution.adapters.rank, execution.adapters.scale
        for name, linear in self._network.linears_of(self.stock).items():
            if name.rpartition(".")[2] in execution.adapters.targets:
                outputs, inputs = self._network.linears[name]
                down, up = (
                    torch.nn.Parameter(linear.weight.new_zeros(s)) for s in ((rank, inputs), (outputs, rank))
                )
                linear.register_forward_hook(partial(_adapted, down, up, scale))
                self.adapters.extend([down, up])
                self._blocks += [(down, f"{name}.{DOWN}"), (up, f"{name}.{UP}")]


def _adapted(down: Any, up: Any, scale: float, _linear: Any, inputs: Any, output: Any) -> torch.Tensor:
    return output + F.linear(F.linear(inputs[0], down) * scale, up)


def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="none", ignore_index=NO_TARGET)
