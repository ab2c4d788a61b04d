"""A run that is stopped in any way goes on to the weights of an unbroken one."""

import functools
import json
import os
import pickle
import random
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx
from torch.distributed.checkpoint import FileSystemReader

from cite_megatron.errors import CiteMegatronError
from cite_megatron.export.stage import export_model
from cite_megatron.folders.results import locked
from cite_megatron.run.checkpoints import Checkpoint, Checkpoints, KeptModels
from cite_megatron.run.config import Lora
from cite_megatron.run.record import Run
from cite_megatron.run.tensors import read_pieces
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import random_samples, write_dataset
from tests.train.oracles import assert_same_bits, curve, exported_tensors, stored_tensors
from tests.train.tiny import write_tiny_model
from tests.train.work import planned

SETUPS = {
    "one process": (1, {}),
    "distributed optimizer": (2, {}),
    "distributed optimizer, BF16": (2, {"precision": "bf16"}),
    "tensor parallel": (2, {"tensor_parallel": 2}),
    "pipeline parallel": (2, {"pipeline_parallel": 2}),
    "LoRA": (1, {"lora": Lora(rank=2)}),
}


@pytest.fixture(scope="module")
def unbroken(configure, ranks, tmp_path_factory):
    @functools.cache
    def run(setup="one process"):
        processes, settings = SETUPS[setup]
        config = configure(tmp_path_factory.mktemp("unbroken") / "run", save_every=3, **settings)
        ranks.run(processes, train_model, config)
        return config

    return run


@pytest.fixture
def fresh(unbroken, tmp_path):
    return lambda setup="one process": replace(unbroken(setup), output=str(tmp_path / "run"))


@pytest.fixture
def finished(unbroken, fresh):
    """A copy of a finished run, with the checkpoints of steps 9 and 10."""
    shutil.copytree(unbroken().output, fresh().output)
    return fresh()


def checkpoint(config, step):
    return Checkpoints(Path(config.output)).folder(step)


def assert_same_run(config, expected):
    assert_same_bits(exported_tensors(config), exported_tensors(expected))
    for key in ("step", "loss", "lr", "grad_norm", "tokens", "heldout_loss"):
        assert curve(config, key) == curve(expected, key), key
    # The manifest holds the checksum of the last checkpoint's tensors, Adam's moments among them.
    assert Run.open(config.output).manifest == Run.open(expected.output).manifest
    assert sorted(os.listdir(config.output)) == sorted(os.listdir(expected.output))


@pytest.mark.parametrize("setup", list(SETUPS)[:3])
def test_killed_in_the_second_epoch(setup, unbroken, fresh, ranks):
    config, processes = fresh(setup), SETUPS[setup][0]
    outcomes = ranks.attempt(processes, work.signalled_in_step, config, 8, signal.SIGKILL)
    assert outcomes[0].exit_code == -signal.SIGKILL
    assert curve(config, "step") == list(range(8)) and not Run.open(config.output).finished
    assert 1 < planned(replace(config, steps=6)).stream.epochs < 2

    assert "resuming after step 6" in ranks.log(processes, train_model, config)
    assert_same_run(config, unbroken(setup))


@pytest.mark.parametrize("setup", list(SETUPS)[:2])
def test_killed_while_saving(setup, unbroken, fresh, ranks):
    config, processes = fresh(setup), SETUPS[setup][0]
    outcomes = ranks.attempt(processes, work.killed_in_save, config, 2)
    assert outcomes[0].exit_code == -signal.SIGKILL

    log = ranks.log(processes, train_model, config)
    assert "a save was cut short" in log and "resuming after step 3" in log
    assert_same_run(config, unbroken(setup))


@pytest.mark.parametrize("setup", list(SETUPS)[2:])
def test_kept_models_outlast_a_kill_and_pruning_and_change_nothing(setup, unbroken, fresh, ranks, tmp_path):
    config, processes = (
        replace(fresh(setup), keep_at=(0.2, 0.7, 0.9, 1), keep_checkpoints=1),
        SETUPS[setup][0],
    )
    ranks.attempt(processes, work.signalled_in_step, config, 8, signal.SIGKILL)
    assert "resuming after step 6" in ranks.log(processes, train_model, config)
    plain, kept = unbroken(setup), KeptModels(Path(config.output))
    assert (
        curve(config) == curve(plain) and Run.open(config.output).manifest == Run.open(plain.output).manifest
    )
    assert (kept.steps(), Checkpoints(Path(config.output)).steps()) == ([2, 7, 9], [10])
    stored = FileSystemReader(kept.folder(9)).read_metadata().state_dict_metadata
    assert not any("exp_avg" in name for name in stored)
    ours, theirs = (
        export_model(each.output, tmp_path / str(n), step=9) for n, each in enumerate([config, plain])
    )
    assert_same_bits(stored_tensors(ours), stored_tensors(theirs))
    assert json.loads((ours / "manifest.json").read_text())["tokens"] == curve(plain, "tokens")[-2]


def test_a_kept_model_is_work_until_its_steps_are_taken_again_on_another_schedule(fresh, ranks, caplog):
    config = replace(fresh(), keep_at=(0.2,))
    ranks.attempt(1, work.signalled_in_step, config, 3, signal.SIGKILL)
    with pytest.raises(CiteMegatronError, match="was started with lr"):
        train_model(replace(config, lr=1e-4))
    train_model(shorter := replace(config, steps=5))
    assert KeptModels(Path(config.output)).steps() == [1]
    train_model(replace(shorter, keep_at=(0.4,)))
    assert "is past step 2 already" in caplog.text


def test_killed_at_random_moments(unbroken, fresh, ranks):
    config, generator, kills = fresh(), random.Random(0), 0
    for most_events in range(20, 400, 10):
        moment = generator.randint(1, most_events)
        (outcome,) = ranks.attempt(1, work.killed_at_file_event, train_model, [config], config.output, moment)
        if outcome.exit_code == 0:
            break
        kills += 1
    assert outcome.error is None and kills >= 5, outcome.log
    assert_same_run(config, unbroken())


@pytest.mark.parametrize(
    ("setup", "processes", "layout"),
    [
        ("tensor parallel", 1, {"tensor_parallel": 1}),
        ("distributed optimizer", 2, {"pipeline_parallel": 2}),
        ("one process", 3, {}),
    ],
)
def test_goes_on_under_another_layout(setup, processes, layout, unbroken, fresh, ranks):
    config = fresh(setup)
    shutil.copytree(unbroken(setup).output, config.output)
    (Path(config.output) / "manifest.json").unlink()
    shutil.rmtree(checkpoint(config, 10))
    assert "resuming after step 9" in ranks.log(processes, train_model, replace(config, **layout))
    assert curve(config) == approx(curve(unbroken()), abs=1e-4)
    # The last step moves a weight by about 1e-4, in a direction that depends on Adam's moments.
    expected = exported_tensors(unbroken(setup))
    for name, tensor in exported_tensors(config).items():
        assert (tensor - expected[name]).abs().max() < 1e-6, name


def test_sigterm_to_one_rank_saves_and_stops_all(unbroken, fresh, ranks):
    config = fresh("distributed optimizer")
    for outcome in ranks.attempt(2, work.signalled_in_step, config, 4, signal.SIGTERM, 1):
        assert "stopped by SIGTERM after step 4 of 10" in str(outcome.error)
    assert "resuming after step 4" in ranks.log(2, train_model, config)
    assert_same_run(config, unbroken("distributed optimizer"))


def test_when_one_rank_dies_the_other_stops(fresh, ranks):
    config = fresh("distributed optimizer")
    survivor, dead = ranks.attempt(
        2, work.signalled_in_step, config, 5, signal.SIGKILL, 1, kill_survivors=False
    )
    assert dead.exit_code == -signal.SIGKILL
    assert survivor.exit_code == 0 and survivor.error is not None
    assert Checkpoints(Path(config.output)).steps() == [3]
    Checkpoint.open(checkpoint(config, 3)).verify()


def test_a_non_finite_loss_stops_all_ranks(unbroken, fresh, ranks):
    config = fresh("distributed optimizer")
    for outcome in ranks.attempt(2, work.poisoned_in_step, config, 6):
        assert isinstance(outcome.error, CiteMegatronError)
        assert str(outcome.error).startswith("step 6: the loss (nan)")
        assert f"last good checkpoint: {checkpoint(config, 3)};" in str(outcome.error)
    ranks.run(2, train_model, config)
    assert_same_run(config, unbroken("distributed optimizer"))


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "manifest.json"])
def test_a_corrupt_checkpoint_gives_way_to_the_one_before(name, unbroken, finished, ranks):
    file = checkpoint(finished, 10) / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    log = ranks.log(1, train_model, finished)
    assert "damaged" in log and "resuming after step 9" in log
    assert_same_run(finished, unbroken())


@pytest.mark.parametrize("largest_file_bytes", [100, 200_000])
def test_a_full_disk(largest_file_bytes, unbroken, fresh, ranks):
    config = fresh()
    (outcome,) = ranks.attempt(1, work.with_full_disk, train_model, [config], largest_file_bytes)
    assert isinstance(outcome.error, CiteMegatronError | OSError), outcome.log
    assert not list(Path(config.output).glob("checkpoints/*"))
    train_model(config)
    assert_same_run(config, unbroken())


def test_a_second_writer_is_refused(finished):
    with locked(Path(finished.output), "run"), pytest.raises(CiteMegatronError, match="another command"):
        train_model(finished)


def test_a_finished_run_is_left_alone(finished):
    def changed_at():
        return {f: f.stat().st_mtime_ns for f in Path(finished.output).rglob("[!.]*") if f.is_file()}

    before = changed_at()
    train_model(finished)
    assert changed_at() == before
    assert Checkpoints(Path(finished.output)).steps() == [9, 10]


def test_a_run_can_be_made_longer_but_not_shorter(unbroken, finished):
    with pytest.raises(CiteMegatronError, match="has trained 10 steps already"):
        train_model(replace(finished, steps=5))
    train_model(replace(finished, steps=12))
    assert curve(finished)[:10] == curve(unbroken()) and len(curve(finished)) == 12
    assert Run.open(finished.output).manifest["earlier_lengths"] == [{"rows": 30, "until_step": 10}]


def test_other_settings_or_weights_are_refused(finished, tmp_path):
    with pytest.raises(CiteMegatronError, match="started with lr=0.003, not 0.1"):
        train_model(replace(finished, lr=0.1))
    other = write_tiny_model(tmp_path / "other", seed=1, max_shard_size="60KB")
    with pytest.raises(CiteMegatronError, match="started with another model"):
        train_model(replace(finished, model=str(other)))
    assert Run.open(finished.output).finished


def test_a_dataset_rebuilt_in_place_is_refused(models, configure, tmp_path):
    data = write_dataset(tmp_path / "data", models["llama"])
    train_model(config := configure(tmp_path / "run", data=data, steps=1))
    write_dataset(data, models["llama"], random_samples(40, seed=9))
    with pytest.raises(CiteMegatronError, match="started with another dataset"):
        train_model(replace(config, steps=2))


def test_a_newer_checkpoint_is_refused_and_kept(finished):
    file = checkpoint(finished, 10) / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(CiteMegatronError, match="version 99"):
        train_model(finished)
    assert file.exists()


def test_a_checkpoints_index_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(CiteMegatronError, match="mkdir, which is never loaded"):
        read_pieces(tmp_path, [])
    assert not (tmp_path / "ran").exists()


def test_damaged_records_give_an_error_or_the_true_values(finished):
    root, generator = Path(finished.output), random.Random(0)
    expected = Run.open(root)
    for name in ("manifest.json", "start/manifest.json", "metrics.jsonl", "baseline.json"):
        whole, refused = (root / name).read_bytes(), 0
        for _ in range(60):
            at = generator.randrange(len(whole))
            (root / name).write_bytes(whole[:at] + generator.randbytes(1) + whole[at + 1 :])
            try:
                run = Run.open(root)
                run.metrics()
            except CiteMegatronError:
                refused += 1
            else:
                assert (run.fingerprint, run.start["tensors"]) == (
                    expected.fingerprint,
                    expected.start["tensors"],
                )
        (root / name).write_bytes(whole)
        assert refused > 20, name
