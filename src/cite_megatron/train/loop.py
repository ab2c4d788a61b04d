"""The training loop: from the last whole checkpoint to the last step, a request to stop, or a fault."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cite_megatron.errors import DivergedError, StoppedError
from cite_megatron.folders.results import locked
from cite_megatron.hardware import Hardware
from cite_megatron.plan.resolve import Plan, resolve
from cite_megatron.processes import Processes, joined_processes
from cite_megatron.progress import counted, log, progress
from cite_megatron.run.checkpoints import Checkpoint, Checkpoints, KeptModels
from cite_megatron.run.config import TrainConfig, steps_at
from cite_megatron.run.record import Run, loss_warning, released_files
from cite_megatron.train.heldout import HeldoutChecks
from cite_megatron.train.metrics import Metrics, require_loggers
from cite_megatron.train.records import RunWriter
from cite_megatron.train.saving import Saver, check_disk, diverged, load_state
from cite_megatron.train.selfcheck import loaded_trainer
from cite_megatron.train.trainer import GlobalBatch, StepResult, Trainer, trained_shapes
from cite_megatron.workers import read_ahead, stop_requests


def train_model(config: TrainConfig) -> None:
    """Trains, or resumes, or returns at once if the run is finished. Under torchrun every rank calls it."""
    with joined_processes() as processes, ExitStack() as held:
        require_loggers(config)
        _train(resolve(config, Hardware.here(), processes), processes, held)


def _train(plan: Plan, processes: Processes, held: ExitStack) -> None:
    config, path, steps = plan.config, Path(plan.config.output), plan.stream.steps
    parameters = sum(map(math.prod, trained_shapes(plan.model.architecture, plan.job.execution).values()))
    run, heldout, tensors = RunWriter(plan), HeldoutChecks(plan), plan.tensors
    processes.first(lambda: held.enter_context(locked(path, "run", released=released_files)))
    checkpoints = Checkpoints(path, finished=processes.first(run.refuse_another_run))
    checkpoint = checkpoints.newest_whole(processes)
    processes.first(lambda: _warn_of_passed_steps(path, steps_at(config.keep_at, steps), checkpoint))
    if processes.first(lambda: run.is_finished(checkpoint)):
        log.info("%s: finished already", path)
        processes.first(lambda: _warn_if_worse(path))
        return

    export_bytes = 4 * sum(math.prod(tensor.shape) for tensor in tensors.values())  # it may keep fp32
    processes.first(lambda: check_disk(config, checkpoints, checkpoint, parameters, steps, export_bytes))

    def load(trainer: Trainer) -> None:
        if checkpoint:
            trainer.load_frozen(tensors)
            load_state(trainer, checkpoint.folder, checkpoint.step)
        else:
            trainer.load(tensors, config.seed)

    trainer = held.enter_context(loaded_trainer(plan, processes, load))
    writers = held.enter_context(processes.second_group())
    saver = held.enter_context(closing(Saver(trainer, config, checkpoints, processes, writers, checkpoint)))
    processes.first(lambda: run.begin(checkpoint))

    log.info(
        "%s on the %s arm: %s of %s, %s, at a peak rate of %g",
        *(config.model, config.arm, counted(steps, "step"), counted(config.step_rows, "row")),
        *(counted(plan.stream.epochs, "epoch"), config.peak_lr),
    )
    if checkpoint:
        log.info("resuming after step %d, from %s", checkpoint.step, checkpoint.folder)
    metrics = held.enter_context(closing(Metrics(config, checkpoint.step if checkpoint else 0, processes)))
    last = _Loop(plan, trainer, heldout, metrics, saver).run(checkpoint)
    processes.first(lambda: run.finish(last, checkpoints))
    processes.first(lambda: _warn_if_worse(path))


def _warn_of_passed_steps(run: Path, to_keep: Iterable[int], newest: Checkpoint | None) -> None:
    for step in to_keep:
        if newest and step <= newest.step and step not in KeptModels(run).steps():
            log.warning("%s: is past step %d already, so keep_at cannot keep that model", run, step)


def _warn_if_worse(run: Path) -> None:
    if warning := loss_warning(Run.open(run).loss_change()):
        log.warning("%s: %s", run, warning)


@dataclass
class _Loop:
    plan: Plan
    trainer: Trainer
    heldout: HeldoutChecks
    metrics: Metrics
    saver: Saver
    step: int = 0
    tokens: int = 0
    sound_at: int = -1  # the last step after whose update the model was seen to give a finite loss

    def run(self, resumed_from: Checkpoint | None) -> Checkpoint:
        """A step's only word between the ranks, and its only wait for the device, are in `trainer.step`."""
        config, stream = self.plan.config, self.plan.stream
        if resumed_from:
            self.step, self.tokens = resumed_from.step, resumed_from.tokens
            if not self._is_sound():
                raise DivergedError(
                    f"{resumed_from.folder}: its weights give a loss that is not finite; "
                    "remove it to go on from the checkpoint before it"
                )
        elif baseline := self._measure():
            self.metrics.report({"step": 0, **baseline})
        steps = range(self.step + 1, stream.steps + 1)
        to_keep = steps_at(config.keep_at, stream.steps)

        with stop_requests() as request, progress("training", stream.steps, self.step) as advance:

            def must_stop() -> bool:
                return request.is_set() or self.metrics.has_failed() or self.saver.has_failed()

            asked_at = time.perf_counter()
            for batch in read_ahead(self._prepared, steps):
                began_at = time.perf_counter()
                result = self.trainer.step(batch, stop=must_stop)
                self._record(batch, result, time.perf_counter() - asked_at, began_at - asked_at)
                advance(1)
                if self.step in to_keep:
                    self._refuse_unsound()
                    self.saver.keep(self.step, self.tokens)
                if self.step < stream.steps and result.stop:
                    raise StoppedError(
                        f"stopped by SIGTERM after step {self.step} of {stream.steps}, which is saved in "
                        f"{self._save_now().folder}; run the same command to go on"
                    )
                if self.step < stream.steps and self._is_due(config.save_every):
                    self._save(in_background=True)
                asked_at = time.perf_counter()
            return resumed_from if resumed_from and not steps else self._save_now()

    def _prepared(self, step: int) -> GlobalBatch:
        """On another thread, which would pin memory through GPU 0 and leave every rank's context there."""
        if (hardware := self.plan.job.hardware).is_gpu:
            torch.cuda.set_device(hardware.device)
        return self.trainer.prepare(self.plan.stream.batch(step))

    def _record(self, batch: GlobalBatch, result: StepResult, seconds: float, waited_seconds: float) -> None:
        self.step += 1
        self.tokens += batch.tokens
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            what = f"the loss ({result.loss}) or the gradient norm ({result.grad_norm})"
            # Both came from the weights of the step before, so a checkpoint of that one is not good.
            raise diverged(self.step, what, self.saver.last_before(self.step - 1))
        peak_flops = self.plan.job.hardware.peak_flops
        record: dict[str, Any] = {
            "step": self.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "tokens": self.tokens,
            "tokens_per_second": batch.tokens / seconds,
            "mfu": batch.flops / seconds / (peak_flops * self.plan.job.gpus) if peak_flops else None,
            "memory_gib": self.plan.job.hardware.peak_memory_bytes() / 2**30,
            "data_wait_share": waited_seconds / seconds,
        }
        if result.balancing_loss is not None:
            record["balancing_loss"] = result.balancing_loss
        if self.step == self.plan.stream.steps or self._is_due(self.plan.config.heldout_every):
            record |= self._measure()
        self.metrics.report(record)

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _measure(self) -> dict[str, float]:
        figures = self.heldout.measure(self.trainer)
        for name, value in figures.items():
            if not math.isfinite(value):
                raise diverged(self.step, f"{name} ({value})", self.saver.wait())
        if "heldout_loss" in figures:
            self.sound_at = self.step
        return figures

    def _is_sound(self) -> bool:
        """A step's loss is from before its update, and weights can be finite and yet overflow in use."""
        rows = [] if self.sound_at == self.step else self.plan.stream.batch(max(self.step, 1))[:1]
        return not rows or math.isfinite(self.trainer.sample_losses(rows).sum())

    def _refuse_unsound(self) -> None:
        if not self._is_sound():
            raise diverged(self.step, "after its update, the loss", self.saver.wait())

    def _save(self, in_background: bool) -> None:
        self.metrics.flush()
        self._refuse_unsound()
        self.saver.save(self.step, self.tokens, in_background=in_background)

    def _save_now(self) -> Checkpoint:
        """Raises, on every rank, whatever has failed since the last save."""
        self._save(in_background=False)
        saved = self.saver.wait()
        assert saved is not None
        return saved
