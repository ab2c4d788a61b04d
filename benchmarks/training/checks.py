"""Checks one backend on this machine: against transformers, over some steps, and across a checkpoint."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from cite_megatron.model.batch import Row
from cite_megatron.model.execution import Execution
from cite_megatron.run.tensors import write_pieces
from cite_megatron.train.bench import GRADIENT_LIMITS, LOSS_LIMITS
from cite_megatron.train.saving import load_state, owned_pieces
from cite_megatron.train.trainer import Trainer, start_trainer
from training.findings import Finding
from training.workload import Workload

TRACKED_STEPS = 50


class Checker:
    """Every backend starts from the weights of one transformers model, which in fp32 is the reference."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        torch.manual_seed(0)
        with work.hardware.device:
            self._model = AutoModelForCausalLM.from_config(work.architecture.config, dtype=torch.float32)
        self._rows = self._batch(0)
        targets = sum(row.targets for row in self._rows)
        self._loss = 0.0
        for row in (each for shared in self._rows for each in shared.separated(work.row_tokens)):
            samples = np.split(row.tokens, row.lengths.cumsum()[:-1])
            for sample, first in zip(samples, row.first_targets.tolist(), strict=True):
                ids = torch.as_tensor(sample, device=work.hardware.device)
                logits = self._model(ids[None], use_cache=False).logits[0, first - 1 : -1]
                loss = torch.nn.functional.cross_entropy(logits, ids[first:], reduction="sum") / targets
                loss.backward()
                self._loss += loss.item()
        self._bf16_curves: dict[str, np.ndarray] = {}

    def compare(self, execution: Execution) -> list[Finding]:
        """The quick part of `check`: one step's loss and gradients."""
        with self._trainer(execution) as trainer:
            return [self._isolation(trainer), *self._against_reference(trainer)]

    def check(self, execution: Execution) -> list[Finding]:
        if execution.precision == "fp8" and execution.backend not in self._bf16_curves:
            with self._trainer(replace(execution, precision="bf16", fp8_output_layer=False)) as trainer:
                trainer.step(self._rows)
                self._learning(trainer)
        with tempfile.TemporaryDirectory() as folder:
            with self._trainer(execution) as trainer:
                findings = [self._isolation(trainer), *self._against_reference(trainer)]
                findings += self._learning(trainer)
                write_pieces(Path(folder), owned_pieces(trainer, TRACKED_STEPS + 1), self._work.processes)
                saved = _state(trainer)
                unbroken = [trainer.step(self._batch(step)).loss for step in (100, 101)]
                if execution.device.type == "cuda":
                    findings.append(self._synchronisations(trainer))
            with self._trainer(execution) as trainer:
                load_state(trainer, Path(folder), TRACKED_STEPS + 1)
                changed = sum(not a.equal(b) for a, b in zip(saved, _state(trainer), strict=True))
                resumed = [trainer.step(self._batch(step)).loss for step in (100, 101)]
        return [
            *findings,
            Finding("tensors changed by save and load", changed, 0),
            # Not zero, since fused attention adds up its gradients in no fixed order.
            Finding("loss after resuming", _worst_relative_error(resumed, unbroken), 1e-3),
        ]

    @contextmanager
    def _trainer(self, execution: Execution) -> Iterator[Trainer]:
        work, weights = self._work, self._model.state_dict()
        settings = replace(work.settings, clip_norm=0.0)
        with start_trainer(
            work.architecture, execution, settings, work.row_tokens, 2 * TRACKED_STEPS
        ) as trainer:
            for block, view in trainer.weights():
                view.copy_(weights[block.tensor][block.region])
            trainer.optimizer.publish()
            yield trainer

    def _batch(self, step: int) -> list[Row]:
        """Noisy counting, so that there is something to learn and the loss stays well above zero."""
        generator, rows = np.random.default_rng(step), []
        for _ in range(self._work.settings.step_rows):
            lengths = (generator.dirichlet([4] * 5) * (self._work.row_tokens - 20)).astype(int) + 2
            borrowed = np.array([0, 0, 1, 1, 1]) * (lengths[1] * 2 // 3) if self._work.partners > 1 else None
            rows.append(
                Row(generator.integers(1, 5, lengths.sum()).cumsum() % 256, lengths, borrowed=borrowed)
            )
        return rows

    def _isolation(self, trainer: Trainer) -> Finding:
        """How far the other samples' losses move when the first of a row is replaced."""
        row = self._rows[0]
        first = row.lengths[0]
        changed = replace(row, tokens=np.concatenate([row.tokens[:first][::-1] + 256, row.tokens[first:]]))
        before, after = (trainer.sample_losses([each], as_trained=True)[1:] for each in (row, changed))
        # With one scale for a whole tensor, FP8 lets a neighbour change how a sample is rounded.
        limit = 1e-2 if trainer.execution.precision == "fp8" else 0.0
        return Finding("loss moved by a packed neighbour", _worst_relative_error(after, before), limit)

    def _against_reference(self, trainer: Trainer) -> list[Finding]:
        loss, precision = trainer.step(self._rows).loss, trainer.execution.precision
        expected: dict[str, Any] = {name: value.grad for name, value in self._model.named_parameters()}
        errors = []
        for block, gradient in trainer.gradients():
            reference = expected[block.tensor][block.region]
            errors.append((gradient - reference).norm() / reference.norm())
        return [
            Finding(
                "loss against fp32 transformers",
                _worst_relative_error(loss, self._loss),
                LOSS_LIMITS[precision],
            ),
            Finding(
                "worst gradient against it", torch.stack(errors).max().item(), GRADIENT_LIMITS[precision]
            ),
        ]

    def _learning(self, trainer: Trainer) -> list[Finding]:
        execution = trainer.execution
        curve = np.array([trainer.step(self._batch(step)).loss for step in range(1, TRACKED_STEPS + 1)])
        findings = [
            Finding.of_ratio(f"loss after {TRACKED_STEPS} steps, of the first", curve[-1], self._loss, 0.8)
        ]
        if execution.precision == "bf16":
            self._bf16_curves[execution.backend] = curve
        if execution.precision == "fp8":
            bf16 = self._bf16_curves[execution.backend]
            gap = np.abs(curve - bf16).mean()
            findings.append(Finding.of_ratio("mean gap from BF16 over those steps", gap, bf16.mean(), 0.03))
        return findings

    def _synchronisations(self, trainer: Trainer) -> Finding:
        batch = trainer.prepare(self._rows)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            trainer.step(batch)
            torch.cuda.set_sync_debug_mode("default")
        waits = sum("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)
        return Finding("waits for the GPU in a step", waits, 1)


def _worst_relative_error(actual: Any, expected: Any) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):  # the result then fails its check
        return float(np.abs(np.divide(actual, expected) - 1).max())


def _state(trainer: Trainer) -> list[torch.Tensor]:
    optimizer = trainer.optimizer
    tensors = [tensor for shard in optimizer.shards for tensor in optimizer.state(shard).values()]
    return [tensor.detach().clone() for tensor in (*tensors, *trainer.model.parameters())]
