"""A model with its optimizer, in megatron's wrapper and schedule. Runs and benchmarks drive it."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from cite_megatron.model.apart import longest_with_fixed_rope
from cite_megatron.model.batch import MicroBatch, Row, count_work, pack
from cite_megatron.model.execution import Execution
from cite_megatron.model.gpt import PackedGPT, PlainTwin, sampled_gradient
from cite_megatron.model.lora import initial_values
from cite_megatron.model.stock import StockModel
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.files import StoredTensor, copy_blocks
from cite_megatron.pretrained.mapping import Block, adapter_shapes, tensor_shapes
from cite_megatron.pretrained.network import Network
from cite_megatron.run.config import TrainSettings
from cite_megatron.train.megatron import Replicated, megatron_started, run_schedule, tensors_pass_for_cuda
from cite_megatron.train.offload import OffloadedOptimizer
from cite_megatron.train.optimizer import Optimizer


@dataclass(frozen=True)
class GlobalBatch:
    """This rank's micro-batches, and counts over the whole global batch, padding left out."""

    micro_batches: list[MicroBatch]
    tokens: int
    targets: float  # each counts by its weight
    flops: float


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    lr: float
    stop: bool  # some rank asked to stop
    balancing_loss: float | None = None  # of a mixture of experts, before its weight; `loss` leaves it out


@dataclass(frozen=True)
class Gap:
    """Both figures are relative to the length of the reference."""

    error: float  # the length of the difference
    length: float  # along the reference; rounding leaves this near 1, and a wrong scale does not


@contextmanager
def start_trainer(
    architecture: Architecture | Network,
    execution: Execution,
    settings: TrainSettings,
    row_tokens: int,
    steps: int,
) -> Iterator["Trainer"]:
    """Call inside `joined_processes`. `steps` is the length of the learning-rate schedule."""
    with megatron_started(execution) as groups:
        with tensors_pass_for_cuda() if execution.device.type == "cpu" else nullcontext():
            trainer = Trainer(architecture, execution, groups, settings, row_tokens, steps)
        try:
            yield trainer
        finally:
            trainer.release()


def trained_shapes(architecture: Architecture | Network, execution: Execution) -> dict[str, tuple[int, ...]]:
    if adapters := execution.adapters:
        return adapter_shapes(architecture, adapters.rank, adapters.targets)
    return tensor_shapes(architecture)


class Trainer:
    """Every rank calls each method, with the same rows."""

    def __init__(
        self,
        architecture: Architecture | Network,
        execution: Execution,
        groups: Any,
        settings: TrainSettings,
        row_tokens: int,
        steps: int,
    ) -> None:
        self.architecture, self.execution = architecture, execution
        self.shapes = trained_shapes(architecture, execution)
        self._micro_rows, self._row_tokens = execution.micro_rows, row_tokens
        # A beginning has other angles in a longer sample, and transformers' own modules cannot share one.
        self._longest_sharing = 0 if execution.is_stock else longest_with_fixed_rope(architecture.config)
        self._batch_tokens = execution.batch_tokens(execution.micro_rows * row_tokens)
        self._groups, self._replica, self._replicas = groups, groups.dp.rank(), groups.dp.size()
        self._plain = None
        if isinstance(architecture, Network):
            self.model: Any = StockModel(architecture, execution, groups, self._batch_tokens)
        else:
            shape = architecture, execution, groups, self._batch_tokens
            self._plain = None if execution.is_plain else PlainTwin(*shape)
            self.model = PackedGPT(*shape)
        self._reports_loss = self.model.post_process and groups.tp.rank() == 0
        self._wrapped = Replicated(self.model, sharded=self._replicas > 1 and settings.distributed_optimizer)
        self.optimizer = (OffloadedOptimizer if execution.offload else Optimizer)(
            self._wrapped, settings, steps
        )
        if self._plain:
            self._plain.share_with(self.model)

    def load(self, tensors: dict[str, StoredTensor], seed: int = 0) -> None:
        """The start of a run. `seed` decides the adapters' first values."""
        self.load_frozen(tensors)
        if self.execution.adapters:
            for block, view in self.weights():
                view.copy_(initial_values(block.tensor, self.shapes[block.tensor], seed)[block.region])
        else:
            copy_blocks(tensors, self.weights())
        self.optimizer.publish()

    def load_frozen(self, tensors: dict[str, StoredTensor]) -> None:
        """These are in no checkpoint, and have no master weights."""
        frozen = [
            (block, parameter.detach().view(-1)[block.start : block.end].view(block.shape))
            for parameter, blocks in self.model.blocks()
            if not parameter.requires_grad
            for block in blocks
        ]
        copy_blocks(tensors, frozen)

    def weights(self) -> Iterator[tuple[Block, torch.Tensor]]:
        """This rank's fp32 master weights, as views, with their places in the Hugging Face tensors."""
        for shard in self.optimizer.shards:
            yield from shard.views(shard.master)

    def gradients(self) -> Iterator[tuple[Block, torch.Tensor]]:
        """Likewise the last step's gradients, after the mean and the clipping."""
        for shard in self.optimizer.shards:
            yield from shard.views(self.optimizer.gradient(shard))

    def readable(self, rows: Sequence[Row]) -> list[Row]:
        """Where this model cannot share a beginning, each partner gets a copy, which is no target."""

        def is_readable(row: Row) -> bool:
            return row.borrowed is None or row.whole_lengths.max() <= self._longest_sharing

        return [
            each for row in rows for each in ([row] if is_readable(row) else row.separated(self._row_tokens))
        ]

    def prepare(self, rows: Sequence[Row]) -> GlobalBatch:
        """The host's part of a step. Another thread may do it while the step before runs."""
        read = self.readable(rows)
        micro_batches = [self._pack([read[i] for i in numbers]) for numbers in self._share(len(read))]
        tokens, flops = count_work(self.architecture, rows, frozen=bool(self.execution.adapters))
        targets = sum(float(row.target_weights.sum(dtype=np.float64)) for row in rows)
        return GlobalBatch(micro_batches, tokens, targets, flops)

    def step(self, rows: Sequence[Row] | GlobalBatch, stop: Callable[[], bool] = lambda: False) -> StepResult:
        """One update from a global batch. It waits for the device once, at its end.

        `stop` is asked as late as possible, and its answer reaches the other ranks with the loss.
        """
        batch = rows if isinstance(rows, GlobalBatch) else self.prepare(rows)
        targets, lr = batch.targets or 1, self.optimizer.lr
        self.optimizer.zero_grad()
        shared = torch.zeros(3, dtype=torch.float64, device=self.execution.device)
        total, stops, balancing = shared
        for loss in self._run(self._wrapped, batch.micro_batches, training=True):
            total += loss
        if (summed := getattr(self.model, "balancing_loss", None)) is not None:
            balancing += summed
            summed.zero_()
        norm = self.optimizer.step(targets)
        stops.fill_(asked := stop())
        dist.all_reduce(shared)
        loss, asking, balance, grad_norm = torch.cat([shared / targets, norm[None]]).tolist()
        return StepResult(loss, grad_norm, lr, asked or asking > 0, None if summed is None else balance)

    @torch.no_grad()
    def sample_losses(self, rows: Sequence[Row], as_trained: bool = False) -> np.ndarray:
        """For each sample of the rows, in order, the summed loss of its targets.

        An FP8 run measures in BF16, as its export will run, unless `as_trained`.
        """
        model = self._wrapped
        if self._plain and self.execution.precision == "fp8" and not as_trained:
            self._wrapped.wait_for_weights()
            model = self._plain
        rows = self.readable(rows)
        first_samples = np.cumsum([0, *(len(row.lengths) for row in rows)])
        sums = np.zeros(first_samples[-1])
        outputs = self._run(model, self.prepare(rows).micro_batches, training=False)
        for numbers, losses in zip(self._share(len(rows)), outputs, strict=False):
            if not numbers:
                continue
            counts = np.concatenate([rows[i].lengths - rows[i].first_targets for i in numbers])
            samples = np.arange(first_samples[numbers[0]], first_samples[numbers[-1] + 1]).repeat(counts)
            np.add.at(sums, samples, losses[: len(samples)].cpu().numpy())
        shared = torch.from_numpy(sums).to(self.execution.device)
        dist.all_reduce(shared)
        return shared.cpu().numpy()

    def compare_with_plain(self, rows: Sequence[Row]) -> tuple[float, float, Gap]:
        """The mean loss, that of plain torch, and the gap between their gradients. It changes no weight.

        It takes the first rows that fill two micro-batches of each replica. Each keeps its own gradient.
        """
        assert self._plain
        batch = self.prepare(rows[: 2 * self._micro_rows * self._replicas])
        self._wrapped.wait_for_weights()
        losses, gradients = torch.zeros(2, dtype=torch.float64, device=self.execution.device), []
        model: Any
        for model, loss in zip((self._wrapped, self._plain), losses, strict=True):
            self.optimizer.zero_grad()
            unsynchronised = patch.multiple(model.config, no_sync_func=None, finalize_model_grads_func=None)
            with self._wrapped.no_sync(), unsynchronised:
                loss += sum(self._run(model, batch.micro_batches, training=True))
            gradients.append(sampled_gradient(self.model))
            self.model.forget_fp8_weights()
        sums = torch.cat([losses / (batch.targets or 1), products(*gradients)])
        dist.all_reduce(sums)
        return sums[0].item(), sums[1].item(), gap_of(sums[2:])

    def release(self) -> None:
        """Frees the device's memory, so that the process can go on to another model."""
        self._wrapped.release()
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()

    def _share(self, rows: int) -> list[range]:
        """The rows of each of this replica's micro-batches. All replicas get as many, some maybe empty."""
        size = self._micro_rows
        rounds = math.ceil(rows / (size * self._replicas))
        starts = (size * (turn * self._replicas + self._replica) for turn in range(rounds))
        return [range(start, min(start + size, rows)) for start in starts]

    def _pack(self, rows: Sequence[Row]) -> MicroBatch:
        sizes = self._batch_tokens, self.execution.loss_chunk_tokens(self._batch_tokens)
        batch = pack(rows, *sizes) if self.execution.static_shapes else pack(rows)
        return batch.pinned() if self.execution.on_gpu else batch

    def _run(self, model: Any, micro_batches: list[MicroBatch], training: bool) -> list[torch.Tensor]:
        """The model's output for each micro-batch, on one rank of each replica; nothing on the others."""

        def forward(batches: Iterator[MicroBatch], model: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
            output = model(next(batches).to(self.execution.device))
            return output, lambda loss: (loss, 0, loss.detach())

        model.train(training)
        options = {"seq_length": self._batch_tokens, "forward_only": not training}
        outputs = run_schedule(model, self._groups, forward, micro_batches, **options)
        return outputs if self._reports_loss else []


def products(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """What `gap_of` needs. Those of a vector's parts add up to those of the whole."""
    terms = (actual - expected).square_().sum(), (actual * expected).sum(), expected.square().sum()
    return torch.stack(terms).double()


def gap_of(summed_products: torch.Tensor) -> Gap:
    difference, along, reference = summed_products
    return Gap((difference / reference).sqrt().item(), (along / reference).item())


def loss_error(actual: float, expected: float) -> float:
    """Relative, except for a loss of under one nat, which is too small to divide by."""
    return abs(actual - expected) / max(expected, 1)
