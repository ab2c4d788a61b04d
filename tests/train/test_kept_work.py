"""What took GPU hours is never replaced or removed unasked, and nothing broken is kept as if it were good."""

import json
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cite_megatron.errors import DamagedError, DivergedError, InputError, SettingsError
from cite_megatron.export.stage import export_model, is_current
from cite_megatron.folders.digests import checksum
from cite_megatron.folders.results import locked, read_manifest
from cite_megatron.processes import Processes
from cite_megatron.run.checkpoints import Checkpoints
from cite_megatron.run.record import Run
from cite_megatron.train import loop
from cite_megatron.train.loop import train_model
from tests.train.oracles import assert_same_bits, stored_tensors
from tests.train.tiny import write_tiny_model

ALONE = Processes(0, 1, torch.device("cpu"))
RANK_FILES = ["__0_0.distcp", "__1_0.distcp"]


@pytest.fixture(scope="module")
def trained(configure, tmp_path_factory):
    train_model(config := configure(tmp_path_factory.mktemp("kept") / "run", steps=2, save_every=1))
    export_model(config.output, Path(config.output).with_name("model"))
    return config


@pytest.fixture
def finished(trained, tmp_path):
    """A copy of a run with the checkpoints of steps 1 and 2, beside its export, `model`."""
    shutil.copytree(Path(trained.output).parent, tmp_path, dirs_exist_ok=True)
    return replace(trained, output=str(tmp_path / "run"))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def change_one_weight(file):
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    largest = max(tensors.values(), key=torch.numel).view(-1)
    largest[len(largest) // 3] += 1
    save_file(tensors, file, {"format": "pt"})


def test_a_longer_run_keeps_each_finished_model(finished, tmp_path):
    for steps in (5, 9):
        train_model(replace(finished, steps=steps, keep_checkpoints=1))
    assert Checkpoints(tmp_path / "run").steps() == [2, 5, 9]
    again = export_model(finished.output, tmp_path / "again", step=2)
    assert_same_bits(stored_tensors(again), stored_tensors(tmp_path / "model"))
    assert not is_current(again, finished.output)


def test_a_finished_runs_records_outlive_its_checkpoints(finished, tmp_path, caplog):
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = contents(tmp_path)
    train_model(finished)
    assert "its last checkpoint is gone" in caplog.text
    with pytest.raises(SettingsError, match="was started with seed=0"):
        train_model(replace(finished, seed=1))
    with pytest.raises(InputError, match="cannot go on without that checkpoint"):
        train_model(replace(finished, steps=3))
    with pytest.raises(InputError, match="has no checkpoint of step 2"):
        export_model(finished.output, tmp_path / "model")
    assert contents(tmp_path) == before and is_current(tmp_path / "model", finished.output)


@pytest.mark.parametrize("cause", ["another run", "a pruned checkpoint", "an edit", "a lost manifest"])
def test_an_export_that_cannot_be_made_again_is_not_replaced(cause, finished, tmp_path):
    run, model = tmp_path / "run", tmp_path / "model"
    if cause == "a pruned checkpoint":
        export_model(run, model, step=1)
        shutil.rmtree(Checkpoints(run).folder(1))
    elif cause == "an edit":
        change_one_weight(model / "model.safetensors")
        assert not is_current(model, run)
    else:
        train_model(replace(finished, seed=1, output=str(run := tmp_path / "other")))
        if cause == "a lost manifest":
            (model / "manifest.json").write_text("")
    before = contents(model)
    with pytest.raises(InputError, match="cannot give again"):
        export_model(run, model)
    assert contents(model) == before


def break_update(monkeypatch, step, value, name=""):
    take_step, steps = loop.Trainer.step, iter(range(1, 9))

    def step_and_break(trainer, batch, stop):
        result = take_step(trainer, batch, stop)
        if next(steps) == step:
            for block, weight in trainer.weights():
                if name in block.tensor:
                    weight.fill_(value)
            trainer.optimizer.publish()
        return result

    monkeypatch.setattr(loop.Trainer, "step", step_and_break)


def test_a_checkpoint_whose_gradient_is_not_finite_is_not_called_good(configure, tmp_path, monkeypatch):
    break_update(monkeypatch, 2, 1e38)  # every norm then gives zeros, and so the loss is finite
    with pytest.raises(DivergedError, match="step 3: .* last good checkpoint: .*step-0*1;"):
        train_model(configure(tmp_path / "run", steps=3, save_every=1))


# 3e38 is finite, and overflows in use.
@pytest.mark.parametrize(("value", "step", "watched"), [(torch.nan, 3, 0), (3e38, 2, 0), (3e38, 3, 2)])
def test_a_broken_update_is_never_saved(value, step, watched, configure, tmp_path, monkeypatch):
    break_update(monkeypatch, step, value, "model.norm.weight")
    config = configure(tmp_path / "run", steps=3, save_every=1, heldout_rows=watched, label_trials=0)
    with pytest.raises(DivergedError, match=f"step {step}: .* last good checkpoint: .*step-0*{step - 1};"):
        train_model(config)
    assert Checkpoints(tmp_path / "run").steps()[-1] == step - 1 and not Run.open(config.output).finished


@pytest.mark.parametrize(("watched", "name"), [(2, "held-out"), (0, "training")])
def test_a_run_that_made_the_model_worse_says_so(watched, name, configure, trained, tmp_path, caplog):
    words = f"the {name} loss rose from"
    with caplog.at_level(logging.WARNING):
        train_model(configure(tmp_path / "run", steps=4, lr=5, heldout_rows=watched))
    model = export_model(tmp_path / "run", tmp_path / "model")
    assert caplog.text.count(words) == 2 and words in (model / "README.md").read_text()
    assert read_manifest(model)["loss_change"]["far_above_start"]
    assert not read_manifest(Path(trained.output))["loss_change"]["far_above_start"]


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_base_that_changed_in_one_place_is_another_model(file, configure, tmp_path):
    base = write_tiny_model(tmp_path / "base", vocab_size=70_001)  # earlier releases sampled such a file
    config = configure(tmp_path / "run", model=base, steps=0, heldout_rows=0, lora={"rank": 1})
    train_model(config := replace(config, label_trials=0))
    times = os.stat(base / file)
    if file == "config.json":
        (base / file).write_text(json.dumps(json.loads((base / file).read_text()) | {"rms_norm_eps": 0.1}))
    else:
        change_one_weight(base / file)
    os.utime(base / file, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(InputError, match="is another model"):
        export_model(config.output, tmp_path / "model")
    with pytest.raises(InputError, match="started with another model"):
        train_model(replace(config, steps=1))


def save_two_ranks(checkpoints, step, where_rank_1_writes):
    def write(folder):
        files = dict(zip(RANK_FILES, (folder, where_rank_1_writes(folder)), strict=True))
        for name, place in files.items():
            (place / name).write_text(f"step {step}")
        return {name: checksum(place / name) for name, place in files.items()}

    checkpoints.save(step, 0, RANK_FILES, write, ALONE)
    checkpoints.prune(2)


def test_a_node_that_remembers_folder_names_writes_into_no_earlier_checkpoint(tmp_path):
    """An NFS client keeps the folder that a name led to, whatever another node has renamed since."""
    checkpoints, remembered = Checkpoints(run := tmp_path / "run"), {}

    def as_remembered(folder):
        inode = remembered.setdefault(folder.name, folder.stat().st_ino)
        return next(each for each in folder.parent.iterdir() if each.stat().st_ino == inode)

    with locked(run, "run"):
        for step in (100, 200, 200, 203):
            save_two_ranks(checkpoints, step, as_remembered)
        assert checkpoints.newest_whole(ALONE).step == 203
    assert {file.parent.name: file.read_text() for file in run.glob("checkpoints/*/__1_0.distcp")} == {
        "step-00000200": "step 200",
        "step-00000203": "step 203",
    }


def test_nothing_is_placed_or_pruned_until_every_ranks_file_is_seen(tmp_path):
    checkpoints = Checkpoints(run := tmp_path / "run")
    with locked(run, "run"):
        for step in (1, 2):
            save_two_ranks(checkpoints, step, lambda folder: folder)
        before = contents(run)
        with pytest.raises(DamagedError, match="__1_0.distcp: .* nothing was saved or pruned"):
            save_two_ranks(checkpoints, 3, lambda _: tmp_path)  # a disk of that node's own
    assert contents(run) == before and len(list(run.glob("checkpoints/*"))) == 2
