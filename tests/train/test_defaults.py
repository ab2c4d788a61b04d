"""The batch and the rate that a run gets if none is given, and that it keeps them, from any release."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from pytest import approx

from cite_megatron.errors import InputError, SettingsError
from cite_megatron.export.stage import export_model
from cite_megatron.reading import EARLIER_RELEASE, Reading
from cite_megatron.run.checkpoints import Checkpoints
from cite_megatron.run.config import TrainConfig, default_batch_rows
from cite_megatron.run.record import Run
from cite_megatron.train.loop import train_model
from tests.train.oracles import assert_same_bits, curve, reference_model, stored_tensors

STORED = Path(__file__).parents[1] / "compatibility/stored"


def began_with(config):
    settings = Run.open(config.output).start["settings"]
    return settings["batch_rows"], settings["lr"]


@given(st.integers(1, 10**7))
def test_the_default_batch_is_the_largest_that_gives_an_epoch_100_steps(rows):
    fitting = [2**power for power in range(9) if rows / 2**power >= 100]
    assert default_batch_rows(rows) == max(fitting, default=1)


@pytest.mark.parametrize(("lora", "lr"), [({}, 2e-5), ({"rank": 1}, 2e-4)])
def test_a_small_dataset_gets_a_small_batch_and_lora_its_own_rate(lora, lr, configure, tmp_path):
    train_model(config := configure(tmp_path / "run", steps=None, batch_rows=None, lr=None, lora=lora))
    assert len(curve(config)) == Run.open(config.output).start["rows"] > 10
    assert max(curve(config, "lr")) == approx(lr)


def test_a_resumed_run_keeps_the_values_that_it_began_with(configure, tmp_path):
    train_model(config := configure(tmp_path / "run", steps=1))
    train_model(replace(config, steps=2, batch_rows=None, lr=None))
    assert began_with(config) == (3, 3e-3) and Run.open(config.output).manifest["rows"] == 6
    with pytest.raises(SettingsError, match="started with batch_rows=3, not 1"):
        train_model(replace(config, batch_rows=1))


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """The settings that the release's runs share, in a copy of its folder."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "stored"))
    return {"model": "base", "data": str(*Path("study/datasets").iterdir()), "log_to": []}


@pytest.mark.parametrize("stored", ["0.1", "0.2"], indirect=True)
def test_a_released_run_goes_on_and_its_finished_model_stays(stored):
    [run], [model] = Path("study/runs").glob("*/"), Path("study/models").glob("*/")
    weights = {name: value.clone() for name, value in stored_tensors(model).items()}
    train_model(config := TrainConfig(**stored, output=run, steps=4, save_every=1, keep_checkpoints=1))
    assert began_with(config) == (1, 0.01) and Checkpoints(run).steps() == [2, 4]

    train_model(replace(config, model=str(model), output="next", steps=1))
    with pytest.raises(InputError, match="cannot give again"):
        export_model("next", model)
    assert Reading.of_model(export_model("next", "next-model")).unknown == (EARLIER_RELEASE,)
    assert_same_bits(stored_tensors(export_model(run, model, step=2)), weights)


@pytest.mark.parametrize("stored", ["0.2"], indirect=True)
def test_released_runs_keep_the_defaults_of_their_release(stored):
    train_model(stopped := TrainConfig(**stored, output="unfinished", steps=2))
    assert began_with(stopped) == (256, 2e-5) and len(curve(stopped)) == 2

    ids = torch.arange(5, 60)[None]
    expected = PeftModel.from_pretrained(reference_model("base"), "adapter")(ids).logits
    assert reference_model(export_model("lora", "merged"))(ids).logits.allclose(expected, atol=1e-5)
    adapters = {name: value.clone() for name, value in stored_tensors(Path("adapter")).items()}
    assert_same_bits(stored_tensors(export_model("lora", "adapter", format="adapter")), adapters)
    export_model(*Path("study/runs").glob("*/"), "megatron", format="megatron")
    train_model(
        lora := TrainConfig(**stored, output="lora", steps=3, lora={"rank": 2, "targets": ["v_proj"]})
    )
    assert began_with(lora) == (1, 2e-5) and len(curve(lora)) == 3
