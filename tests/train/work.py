"""What tests have ranks do."""

import os
import resource
import signal
import sys
from contextlib import closing, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

from cite_megatron.cli.app import main
from cite_megatron.errors import CiteMegatronError
from cite_megatron.hardware import Hardware
from cite_megatron.model.batch import Row, pack
from cite_megatron.model.execution import Execution
from cite_megatron.plan.resolve import resolve
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.processes import joined_processes
from cite_megatron.run import tensors as tensor_files
from cite_megatron.run.config import TrainSettings
from cite_megatron.train.loop import train_model
from cite_megatron.train.metrics import Metrics
from cite_megatron.train.saving import Saver
from cite_megatron.train.trainer import Trainer, start_trainer


def planned(config):
    return resolve(config, Hardware.here(), 1)


@contextmanager
def loaded_trainer(model, row_tokens=256, architecture=None, settings=None, **execution):
    pretrained = Pretrained.open(str(model))
    with joined_processes():
        path = Execution(torch.device("cpu"), **execution)
        shape = architecture or pretrained.architecture
        with start_trainer(shape, path, settings or TrainSettings(), row_tokens, steps=10) as trainer:
            trainer.load(pretrained.tensors())
            yield trainer


def packed_logits(model, samples, tensor_parallel=1, architecture=None):
    """Of the samples as one row, over the true vocabulary. megatron 0.21 stops tensors being unpickled."""
    with loaded_trainer(model, architecture=architecture, tensor_parallel=tensor_parallel) as trainer:
        logits = trainer.model.hidden_states(pack([Row.of(samples)]))[:, 0] @ trainer.model.head_weight.T
        parts = [torch.empty_like(logits) for _ in range(tensor_parallel)]
        dist.all_gather(parts, logits.detach())
        return torch.cat(parts, dim=1)[:, : trainer.architecture.vocabulary].numpy()


def loss_and_gradients(model, rows, execution, row_tokens=256):
    with loaded_trainer(model, row_tokens, settings=TrainSettings(clip_norm=0), **execution) as trainer:
        loss = trainer.step([row if isinstance(row, Row) else Row.of(row) for row in rows]).loss
        return loss, [(block, view.numpy()) for block, view in trainer.gradients()]


def in_each_layout(model, rows, layouts):
    with joined_processes():
        return [loss_and_gradients(model, rows, layout) for layout in layouts]


def train_in_small_slabs(*configs):
    with patch("cite_megatron.train.offload.SLAB", 1000), joined_processes():
        for config in configs:
            train_in_small_buckets(config)


def train_in_small_buckets(config):
    """A tiny model fits one of megatron's buckets. Small ones are padded and cut tensors, as in real runs."""
    with patch("cite_megatron.train.megatron.bucket_size", lambda *_: 5000):
        train_model(config)


def signalled_in_step(config, step, signal_number, rank=0):
    """`step` counts from the start of this attempt."""
    take_step, steps = Trainer.step, iter(range(1, 10**6))

    def step_and_signal(trainer, batch, stop):
        if next(steps) == step and dist.get_rank() == rank:
            os.kill(os.getpid(), signal_number)
        return take_step(trainer, batch, stop)

    with patch.object(Trainer, "step", step_and_signal), _each_save_awaited():
        train_model(config)


def _each_save_awaited():
    """So that a test knows which checkpoints there are at a given step."""
    save = Saver.save

    def save_and_wait(saver, *arguments, **options):
        save(saver, *arguments, **options)
        saver.wait()

    return patch.object(Saver, "save", save_and_wait)


def killed_in_save(config, number):
    """Once the tensors are written, and before their index is."""
    write_index, saves = tensor_files._write_index, iter(range(1, 10**6))

    def die_or_write(*arguments):
        if next(saves) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return write_index(*arguments)

    with patch.object(tensor_files, "_write_index", die_or_write):
        train_model(config)


def killed_at_file_event(function, arguments, folder, number):
    """Rank 0 is killed just before its `number`th use of a path under `folder`. Returns how many it made."""
    events = []

    def watch(event, details):
        on_file = event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
        # Relative names come from shutil.rmtree, which only ever works under the folder.
        inside = (
            str(details[0]).startswith(str(folder)) or event in ("os.remove", "os.rmdir")
            if on_file
            else False
        )
        if inside:
            events.append(event)
            if len(events) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 0:
        sys.addaudithook(watch)
    function(*arguments)
    return len(events)


def with_full_disk(function, arguments, largest_file_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file_bytes, limits[1]))
    try:
        function(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def poisoned_in_step(config, step):
    """Some of the weights that the last rank updates turn into NaN."""
    take_step, steps = Trainer.step, iter(range(1, 10**6))

    def poison_and_step(trainer, batch, stop):
        if next(steps) == step and dist.get_rank() == dist.get_world_size() - 1:
            next(trainer.weights())[1].fill_(torch.nan)
        return take_step(trainer, batch, stop)

    with patch.object(Trainer, "step", poison_and_step):
        train_model(config)


def error_line(arguments):
    """Raises the line with which the command ends. Any other exception would have been a traceback."""
    try:
        main(arguments)
    except SystemExit as end:
        raise CiteMegatronError(end.code) from None


def report_steps(config, count):
    with joined_processes() as processes, closing(Metrics(config, 0, processes)) as metrics:
        for step in range(1, count):
            metrics.report({"step": step})
        metrics.flush()
