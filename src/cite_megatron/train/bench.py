"""Checks and times one candidate on a short model with random weights, at the size at which it would run.

The model has this rank's widths and its whole share of the vocabulary. It takes two different micro-batches
of the planned size, whose gradients must add up to those of plain torch in fp32.
"""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cite_megatron.model.apart import longest_with_fixed_rope
from cite_megatron.model.batch import MicroBatch, Row, pack
from cite_megatron.model.execution import Execution
from cite_megatron.model.gpt import PackedGPT, gather_gradient
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.mapping import EMBEDDING, Block
from cite_megatron.train.trainer import gap_of, loss_error, products

# Relative errors of the loss and of each tensor's gradient. BF16 keeps 8 bits of a number, FP8 3 or 4.
LOSS_LIMITS = {"fp32": 1e-5, "bf16": 2e-3, "fp8": 1e-2}
GRADIENT_LIMITS = {"fp32": 1e-3, "bf16": 0.05, "fp8": 0.35}
LENGTH_LIMIT = 0.05
# A head's norm has so few weights that FP8's rounding does not average out of its gradient's length.
_FP8_HEAD_NORM_LIMIT = 0.15

# Of a row, in each micro-batch. The first is like a row of pairs, and the second leaves more padding.
_SAMPLE_SHARES = ((0.13, 0.27, 0.04, 0.19, 0.21, 0.15), (0.02, 0.77, 0.11))
_TIMED_PASSES = 3
_ENGINE_KERNELS = {
    "flash_attention": "FlashAttention",
    "fused_attention": "cuDNN attention",
    "unfused_attention": "unfused attention",
}


class Bench:
    """Making one computes the reference, and runs nothing of the candidate's."""

    def __init__(
        self,
        architecture: Architecture,
        execution: Execution,
        groups: Any,
        row_tokens: int,
        shares: bool = False,
    ) -> None:
        self._groups = groups
        self.candidate, self._row_tokens = execution, row_tokens
        self._real_layers = architecture.layers // execution.pipeline_parallel
        self._architecture, self._alone = _shortened(architecture, execution)
        generator = np.random.default_rng(0)
        self._micro_batches = [
            [self._row(shares, generator) for _ in range(execution.micro_rows)] for shares in _SAMPLE_SHARES
        ]
        if shares:
            self._micro_batches[0] = [self._with_partners(row) for row in self._micro_batches[0]]
        self._loss, self._gradients = self._reference()

    def attempt(self) -> tuple[str | None, float, float, str | None]:
        """The fields of a `Trial`."""
        execution = self._alone
        tokens = execution.batch_tokens(execution.micro_rows * self._row_tokens)
        model = self._model(execution, tokens)
        kernels = _watch_engine_attention(model)
        chunk = execution.loss_chunk_tokens(tokens)
        batches = [pack(rows, tokens, chunk).to(execution.device) for rows in self._micro_batches]
        losses = {"the loss": sum(_train_on(model, batch) for batch in batches).item()}  # type: ignore[union-attr]
        attention = " and ".join(sorted(kernels)) or None
        with torch.no_grad():
            losses["the held-out loss"] = sum(model.eval()(batch).sum().item() for batch in batches)
        failure, error = self._judge(losses, _gradients(model))
        milliseconds = math.inf if failure else self._time(model.train(), batches[0])
        return failure, error, milliseconds, attention

    def _row(self, shares: tuple[float, ...], generator: np.random.Generator) -> Row:
        lengths = np.array([length for share in shares if (length := int(share * self._row_tokens))] or [2])
        return Row(generator.integers(self._architecture.vocabulary, size=lengths.sum()), lengths)

    def _with_partners(self, row: Row) -> Row:
        """In two groups, each of which shares two thirds of its lead."""
        numbers = np.arange(len(row.lengths))
        borrowed = np.where(numbers % 3 == 0, 0, row.lengths[numbers // 3 * 3] * 2 // 3)
        shared = replace(row, borrowed=borrowed)
        return (
            shared
            if shared.whole_lengths.max() <= longest_with_fixed_rope(self._architecture.config)
            else row
        )

    def _model(self, execution: Execution, tokens: int) -> PackedGPT:
        model = PackedGPT(self._architecture, execution, self._groups, tokens)
        # Beside a small embedding, a second layer would get nothing but the first one's output and its
        # rounding, and FP8 would then miss the limits though it is right.
        embedding = None if self._architecture.tied else 2 / self._architecture.scales.embedding
        for parameter, blocks in model.blocks():
            if parameter.requires_grad:
                gather_gradient(parameter, torch.zeros_like(parameter, dtype=torch.float32))
            for block in blocks:
                weights = torch.empty(block.shape, dtype=torch.bfloat16, device=execution.device)
                fill_randomly(block, weights, embedding)
                if self._architecture.family.centred_norms and "norm" in block.tensor:
                    weights -= 1
                parameter.detach().view(-1)[block.start : block.end] = weights.view(-1)
        return model

    def _reference(self) -> tuple[float, dict[str, torch.Tensor]]:
        """Of whole samples, a row at a time and added up here, to repeat no fault of the candidate."""
        device = self._alone.device
        model = self._model(Execution(device, adapters=self._alone.adapters), self._row_tokens)
        loss = 0.0
        totals: dict[str, Any] = defaultdict(float)
        separated = (each.separated(self._row_tokens) for rows in self._micro_batches for each in rows)
        for row in itertools.chain(*separated):
            loss += _train_on(model, pack([row]).to(device)).item()
            for name, gradient in _gradients(model).items():
                totals[name] += gradient
            parameter: Any
            for parameter in (each for each in model.parameters() if each.requires_grad):
                parameter.main_grad.zero_()
        return loss, totals

    def _judge(
        self, losses: dict[str, float], gradients: dict[str, torch.Tensor]
    ) -> tuple[str | None, float]:
        precision = self.candidate.precision
        gaps = {name: gap_of(products(gradients[name], total)) for name, total in self._gradients.items()}
        gaps = dict(sorted(gaps.items(), key=lambda item: -item[1].error))  # so that the worst is named

        def length_limit(name: str) -> float:
            is_noisy = precision == "fp8" and name.endswith(("q_norm.weight", "k_norm.weight"))
            return _FP8_HEAD_NORM_LIMIT if is_noisy else LENGTH_LIMIT

        checks = [
            *((what, loss_error(loss, self._loss), LOSS_LIMITS[precision]) for what, loss in losses.items()),
            *((f"the gradient of {n}", gap.error, GRADIENT_LIMITS[precision]) for n, gap in gaps.items()),
            *(
                (f"the scale of {n}'s gradient", abs(gap.length - 1), length_limit(n))
                for n, gap in gaps.items()
            ),
        ]
        for what, error, limit in checks:
            if not error <= limit:  # also where it is NaN
                return f"{what} is {error:.2%} from fp32, and the limit is {limit:.2%}", error
        return None, max(gap.error for gap in gaps.values())

    def _time(self, model: PackedGPT, batch: MicroBatch) -> float:
        """Of a micro-batch in the whole model. In the short one, the output layer would decide the race."""
        whole = _best_milliseconds(lambda: _train_on(model, batch))
        model.embedding.requires_grad_(False)

        def layers_alone() -> None:
            hidden = model.hidden_states(batch)
            hidden.backward(hidden.detach())

        return whole + _best_milliseconds(layers_alone) * (self._real_layers / self._architecture.layers - 1)


def _shortened(architecture: Architecture, execution: Execution) -> tuple[Architecture, Execution]:
    """One rank's share of a layer of each kind, and of two layers if only some are to save memory."""
    ranks, kinds = execution.tensor_parallel, tuple(dict.fromkeys(architecture.layer_kinds))
    recomputed, recast = min(execution.recompute_layers, 1), min(execution.recast_layers, 1)
    kinds = kinds * 2 if (recomputed or recast) and len(kinds) == 1 else kinds
    short = replace(
        architecture,
        layers=len(kinds),
        layer_kinds=kinds,
        heads=architecture.heads // ranks,
        kv_heads=architecture.kv_heads // ranks,
        mlp_size=architecture.mlp_size // ranks,
        vocabulary=math.ceil(architecture.vocabulary / ranks),
        # In a short random model, a tied embedding that is large gives each token a huge logit for
        # itself, whose rounding would be most of the loss's error.
        tied=architecture.tied and len(kinds) == 1 and architecture.scales.embedding <= 1,
    )
    alone = replace(execution, tensor_parallel=1, pipeline_parallel=1, sequence_parallel=False)
    return short, replace(alone, recompute_layers=recomputed, recast_layers=recast)


def fill_randomly(block: Block, weights: torch.Tensor, embedding: float | None = None) -> None:
    """A matrix keeps the size of its inputs, so rounding does the same at any width.

    The numbers depend on the block's place alone. `embedding` is the deviation of an untied one.
    """
    generator = torch.Generator(weights.device)
    generator.manual_seed(zlib.crc32(repr((block.tensor, block.offset)).encode()))
    deviation = block.shape[-1] ** -0.5 if len(block.shape) > 1 else 0.2
    deviation = embedding if embedding and block.tensor == EMBEDDING else deviation
    weights.normal_(1.0 if "norm" in block.tensor else 0.0, deviation, generator=generator)


def _train_on(model: PackedGPT, batch: MicroBatch) -> torch.Tensor:
    loss = model(batch)
    loss.backward()
    return loss.detach()


def _gradients(model: PackedGPT) -> dict[str, torch.Tensor]:
    parts = defaultdict(list)
    parameter: Any
    for parameter, blocks in model.blocks():
        for block in blocks if parameter.requires_grad else ():
            # The gradient of a key's bias is little but rounding, so the biases are judged as one.
            name = "the biases" if block.tensor.endswith(".bias") else block.tensor
            parts[name].append(parameter.main_grad.view(-1)[block.start : block.end])
    return {name: torch.cat(views) if len(views) > 1 else views[0] for name, views in parts.items()}


def _watch_engine_attention(model: PackedGPT) -> set[str]:
    """Fills with the kernels that Transformer Engine uses. It falls back to a slow one without a word."""
    used: set[str] = set()
    for name, module in model.named_modules():
        if kernel := _ENGINE_KERNELS.get(name.rpartition(".")[2]):
            module.register_forward_hook(lambda *_, kernel=kernel: used.add(kernel))
    return used


def _best_milliseconds(work: Callable[[], object]) -> float:
    """Of a few passes after a first, each queued behind the last as in a run."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_PASSES + 1)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in zip(marks, marks[1:], strict=False))
