"""Saves checkpoints while training goes on, as far as the host's memory and the disk allow."""

import math
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cite_megatron.errors import DivergedError, UnsupportedError
from cite_megatron.host import free_disk_bytes, free_memory_bytes, local_processes
from cite_megatron.processes import Processes
from cite_megatron.progress import log
from cite_megatron.run.checkpoints import Checkpoint, Checkpoints, KeptModels, checkpoint_bytes
from cite_megatron.run.config import TrainConfig, steps_at
from cite_megatron.run.tensors import Piece, file_names, first_not_finite, read_pieces, write_pieces
from cite_megatron.train.trainer import Trainer

_MEMORY_MARGIN = 1.25
# Each takes less of the disk than those before it, with which it adds up.
_DISK_SAVINGS = ({"keep_checkpoints": 1}, {"checkpoint_moments": "bf16"}, {"overwrite_checkpoint": True})


def diverged(step: int, what: str, last_good: Checkpoint | None) -> DivergedError:
    return DivergedError(
        f"step {step}: {what} is not finite; last good checkpoint: "
        f"{last_good.folder if last_good else 'none'}; try a lower lr, or BF16 in place of FP8"
    )


class Saver:
    """Every rank calls each method, in the same order. One save runs at a time.

    `writers` are the same ranks in a group of their own, which the background thread may use.
    """

    def __init__(
        self,
        trainer: Trainer,
        config: TrainConfig,
        checkpoints: Checkpoints,
        processes: Processes,
        writers: Processes,
        resumed_from: Checkpoint | None,
    ) -> None:
        self._trainer, self._config, self._processes, self._writers = trainer, config, processes, writers
        self._run, self._checkpoints = Path(config.output), checkpoints
        self._newest = resumed_from
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[Checkpoint] | None = None

    def save(self, step: int, tokens: int, in_background: bool) -> None:
        """In the background, only the copy to host memory holds training up."""
        self.wait()
        pieces = owned_pieces(self._trainer, step, self._config.checkpoint_moments)
        sizes = self._processes.gather(sum(piece.stored_bytes for piece in pieces))
        if in_background and self._config.save_in_background and self._fits_in_memory(max(sizes)):
            copies = [piece.on_host(copy=True) for piece in pieces]
            self._pending = self._thread.submit(self._write, copies, step, tokens, sum(sizes))
        else:
            self._newest = self._write(pieces, step, tokens, sum(sizes))

    def keep(self, step: int, tokens: int) -> None:
        """The weights alone. Training waits, so that a run which resumes after this step has them."""
        self.wait()
        pieces = owned_pieces(self._trainer, step, moments=None)
        self._refuse_not_finite(pieces, step)
        log.info("kept %s", self._store(KeptModels(self._run), pieces, step, tokens).folder)

    def has_failed(self) -> bool:
        """Asks this rank alone, and does not wait."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> Checkpoint | None:
        """The newest checkpoint, once any save in the background has ended. Raises that save's error."""
        if pending := self._pending:
            self._pending = None
            self._newest = pending.result()
        return self._newest

    def last_before(self, step: int) -> Checkpoint | None:
        self.wait()
        steps = [kept for kept in self._checkpoints.steps() if kept < step]
        return Checkpoint.open(self._checkpoints.folder(steps[-1])) if steps else None

    def close(self) -> None:
        """A save that has begun is finished even when training fails."""
        self._thread.shutdown()

    def _fits_in_memory(self, rank_bytes: int) -> bool:
        needed = rank_bytes * local_processes()
        fits = all(self._processes.gather(needed * _MEMORY_MARGIN < free_memory_bytes()))
        if not fits:
            log.info("host memory has no room for a copy of %s, so training waits for this save", _gb(needed))
        return fits

    def _write(self, pieces: list[Piece], step: int, tokens: int, size: int) -> Checkpoint:
        writers = self._writers
        try:
            self._refuse_not_finite(pieces, step)
            if self._config.overwrite_checkpoint:
                writers.first(lambda: self._make_room(size))
            checkpoint = self._store(self._checkpoints, pieces, step, tokens)
        finally:
            pieces.clear()  # the executor or a traceback may hold the list for long
        writers.first(lambda: self._checkpoints.prune(self._config.keep_checkpoints))
        log.info("saved %s", checkpoint.folder)
        return checkpoint

    def _refuse_not_finite(self, pieces: list[Piece], step: int) -> None:
        for key in filter(None, self._writers.gather(first_not_finite((p.key, p.values) for p in pieces))):
            raise diverged(step, f"after its update, {key}", self._newest)

    def _store(self, among: Checkpoints, pieces: list[Piece], step: int, tokens: int) -> Checkpoint:
        writers = self._writers
        return among.save(
            step, tokens, file_names(writers.count), lambda to: write_pieces(to, pieces, writers), writers
        )

    def _make_room(self, size: int) -> None:
        for keep in reversed(range(len(self._checkpoints.replaceable()))):
            if free_disk_bytes(self._run) >= _with_overhead(size):
                return
            if keep == 0:
                log.warning("the only checkpoint makes room for the next; until that is saved there is none")
            self._checkpoints.prune(keep)


def owned_pieces(trainer: Trainer, step: int, moments: str | None = "fp32") -> list[Piece]:
    """This rank's part of a checkpoint, as views of the optimizer's tensors."""
    originals = (shard for shard in trainer.optimizer.shards if shard.original)
    pieces = _pieces(trainer, originals, step, torch.bfloat16 if moments == "bf16" else torch.float32)
    return [piece for piece in pieces if moments or piece.key.startswith("weights.")]


def load_state(trainer: Trainer, folder: Path, step: int) -> None:
    read_pieces(folder, _pieces(trainer, trainer.optimizer.shards, step, torch.float32))
    trainer.optimizer.set_step(step)
    trainer.optimizer.publish()


def _pieces(trainer: Trainer, shards: Iterable[Any], step: int, moments: torch.dtype) -> list[Piece]:
    return [
        Piece(
            f"{kind}.{block.tensor}",
            trainer.shapes[block.tensor],
            block.offset,
            view,
            view.dtype if kind == "weights" else moments,
        )
        for shard in shards
        for kind, tensor in trainer.optimizer.state(shard).items()
        if step > 0 or kind == "weights"  # the moments start at zero
        for block, view in shard.views(tensor)
    ]


def check_disk(
    config: TrainConfig,
    checkpoints: Checkpoints,
    newest: Checkpoint | None,
    parameters: int,
    last_step: int,
    export_bytes: int,
) -> None:
    """Refuses a run whose checkpoints will not fit, and names the settings with which they would."""
    run = Path(config.output)
    present = checkpoints.sizes()
    first_step, every = newest.step if newest else 0, config.save_every
    to_keep = sum(step > first_step for step in steps_at(config.keep_at, last_step))
    kept_bytes = to_keep * _with_overhead(checkpoint_bytes(parameters, None))
    room = max(free_disk_bytes(run) + sum(present) - kept_bytes, 0)
    saves = 1 + (max((last_step - 1) // every - first_step // every, 0) if every else 0)
    if newest and first_step == last_step:
        return

    def size(config: TrainConfig) -> int:
        moments = config.checkpoint_moments if last_step else None
        return _with_overhead(checkpoint_bytes(parameters, moments))

    def peak(config: TrainConfig) -> int:
        """A new checkpoint is written beside those that are kept."""
        if config.overwrite_checkpoint:
            return size(config)
        keep = config.keep_checkpoints
        sizes = [*present, *[size(config)] * min(saves, keep + 1)]
        later = (sum(sizes[max(n - keep, 0) : n + 1]) for n in range(len(present), len(sizes)))
        return max(sum(present) + size(config), *later)

    if peak(config) > room:
        advice = "give an output folder on a larger disk"
        changes: dict[str, Any] = {}
        for saving in _DISK_SAVINGS:
            changes |= {key: value for key, value in saving.items() if getattr(config, key) != value}
            if peak(replace(config, **changes)) <= room:
                settings = " ".join(f"{key}={value}".lower() for key, value in changes.items())
                risk = ", which leaves none during a save" if "overwrite_checkpoint" in changes else ""
                advice += f", or set {settings}{risk}"
                break
        beside = f" beside the {_gb(kept_bytes)} of the models that are to be kept" if to_keep else ""
        raise UnsupportedError(
            f"{run}: checkpoints of {_gb(size(config))} need {_gb(peak(config))} at once, "
            f"and the disk has {_gb(room)} for them{beside}; {advice}"
        )
    if peak(replace(config, overwrite_checkpoint=False)) > room:
        log.warning("old checkpoints will be removed before a save; a kill during it may lose the run")
    kept = min(len(present) + saves, config.keep_checkpoints, room // size(config))
    if kept * size(config) + export_bytes > room:
        log.warning("%s: its disk will have no room for the export (%s)", run, _gb(export_bytes))


def _with_overhead(tensor_bytes: int) -> int:
    """For the index, the pieces' headers, and the metrics that are written meanwhile."""
    return math.ceil(tensor_bytes * 1.005)


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
