"""Saving in the background, and on a disk that is too small for two checkpoints."""

import logging
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

from cite_megatron.errors import CiteMegatronError, UnsupportedError
from cite_megatron.export.stage import export_model
from cite_megatron.host import free_memory_bytes
from cite_megatron.run.checkpoints import Checkpoints
from cite_megatron.train import loop, saving
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.oracles import assert_same_bits, curve, exported_tensors, stored_tensors


def weights_at(config, step):
    return stored_tensors(export_model(config.output, f"{config.output}-{step}", step=step))


def test_a_save_that_lasts_into_later_steps_holds_its_own_steps_weights(configure, tmp_path, monkeypatch):
    settings = {"steps": 5, "save_every": 3}
    train_model(waiting := configure(tmp_path / "waiting", save_in_background=False, **settings))

    write, step, steps_taken = saving.write_pieces, loop.Trainer.step, threading.Semaphore(0)

    def counted_step(*arguments, **options):
        result = step(*arguments, **options)
        steps_taken.release()
        return result

    def late_write(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert all(steps_taken.acquire(timeout=60) for _ in range(5))
        return write(*arguments)

    monkeypatch.setattr(loop.Trainer, "step", counted_step)
    monkeypatch.setattr(saving, "write_pieces", late_write)
    train_model(config := configure(tmp_path / "background", **settings))
    assert not steps_taken.acquire(blocking=False)
    assert_same_bits(weights_at(config, 3), weights_at(waiting, 3))


def test_a_failed_save_in_the_background_stops_the_run(configure, tmp_path, monkeypatch):
    def full_disk(folder, *_):
        raise OSError(28, "No space left on device", str(folder))

    monkeypatch.setattr(saving, "write_pieces", full_disk)
    with pytest.raises((CiteMegatronError, OSError), match="No space left"):
        train_model(config := configure(tmp_path / "run", steps=200, save_every=1))
    assert Checkpoints(Path(config.output)).steps() == [] and len(curve(config)) <= 2


@pytest.fixture
def disk_for(configure, tmp_path, monkeypatch):
    """Makes the disk as large as so many checkpoints with fp32 moments."""

    def disk_for(checkpoints):
        stored = stored_tensors(Path(configure(tmp_path).model)).values()
        size = checkpoints * 12 * sum(tensor.numel() for tensor in stored)
        used = lambda run: sum(Checkpoints(run).sizes())  # noqa: E731
        monkeypatch.setattr(saving, "free_disk_bytes", lambda run: size - used(run))

    return disk_for


@pytest.mark.parametrize(
    ("checkpoints", "advice"),
    [
        (2.5, "or set keep_checkpoints=1$"),
        (1.7, "or set keep_checkpoints=1 checkpoint_moments=bf16$"),
        (1.0, "overwrite_checkpoint=true, which leaves none during a save$"),
        (0.5, "on a larger disk$"),
    ],
)
def test_a_small_disk_is_refused_before_the_first_step(configure, disk_for, tmp_path, checkpoints, advice):
    disk_for(checkpoints)
    with pytest.raises(UnsupportedError, match=advice):
        train_model(configure(tmp_path / "run", save_every=3))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_kept_models_need_room_too(configure, disk_for, tmp_path):
    disk_for(1.5)  # a kept model is a third of a checkpoint
    with pytest.raises(UnsupportedError, match="of the models that are to be kept"):
        train_model(configure(tmp_path / "run", keep_at=(0.3, 0.6)))


def test_a_disk_for_one_checkpoint_serves_with_the_advised_settings(configure, disk_for, tmp_path, caplog):
    train_model(plain := configure(tmp_path / "plain", steps=4))
    disk_for(1.0)
    small = {"keep_checkpoints": 1, "checkpoint_moments": "bf16", "overwrite_checkpoint": True}
    with caplog.at_level(logging.WARNING):
        train_model(config := configure(tmp_path / "run", steps=4, save_every=2, **small))
    assert "the only checkpoint makes room" in caplog.text
    assert Checkpoints(Path(config.output)).steps() == [4]
    assert_same_bits(exported_tensors(config), exported_tensors(plain))


def test_a_run_resumes_from_bf16_moments_to_nearly_the_same_losses(configure, tmp_path):
    settings = {"schedule": "wsd", "wsd_decay_share": 0, "warmup_share": 0}
    train_model(plain := configure(tmp_path / "plain", **settings))
    train_model(config := configure(tmp_path / "run", steps=5, checkpoint_moments="bf16", **settings))
    train_model(replace(config, steps=10))
    assert curve(config) == approx(curve(plain), abs=1e-3)
    assert curve(config) != curve(plain)


def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    (group := tmp_path / "sys/fs/cgroup/job").mkdir(parents=True)
    (group / "memory.max").write_text("5000\n")
    (group / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    assert free_memory_bytes(tmp_path) == 3500


def test_a_disk_that_fills_under_tensorboard_gives_one_error_that_names_the_file(configure, ranks, tmp_path):
    (outcome,) = ranks.attempt(1, work.with_full_disk, work.report_steps, [configure(tmp_path), 500], 2000)
    assert isinstance(outcome.error, OSError) and "events.out.tfevents" in outcome.error.filename
