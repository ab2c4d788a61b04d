"""What cannot be trained is refused by name, before a weight is read or a file is written."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from cite_megatron.errors import CiteMegatronError
from cite_megatron.run.config import Blend, TrainSettings
from cite_megatron.train.loop import train_model
from tests.train.conftest import edit_config, write_dataset
from tests.train.tiny import write_tiny_model, write_tiny_tokenizer


@pytest.fixture
def refused(configure, tmp_path):
    def check(message, **settings):
        with pytest.raises(CiteMegatronError, match=re.escape(message)) as caught:
            train_model(configure(tmp_path / "run", **settings))
        assert "\n" not in str(caught.value)
        assert not (tmp_path / "run").exists()

    return check


@pytest.fixture
def weightless(models, tmp_path):
    """Whatever is refused for another cause than its missing weights is refused before they load."""
    return shutil.copytree(models["llama"], tmp_path / "model", ignore=shutil.ignore_patterns("model*"))


def test_another_tokenizer(refused, weightless, tmp_path):
    data = write_dataset(
        tmp_path / "data", write_tiny_tokenizer(tmp_path / "tokenizer", vocabulary=300), [[1, 2, 0]]
    )
    refused("was built with another tokenizer", model=weightless, data=data)


def test_one_changed_token_in_a_bin_of_any_size(refused, weightless, datasets, tmp_path, monkeypatch):
    monkeypatch.setattr("cite_megatron.dataset.store.reader._ALWAYS_READ_BYTES", 0)
    file = shutil.copytree(datasets["llama"], tmp_path / "data") / "aware.bin"
    content = file.read_bytes()
    file.write_bytes(content[:1000] + bytes([content[1000] ^ 1]) + content[1001:])
    refused("aware.bin: missing, or not as the manifest", model=weightless, data=file.parent)


def test_bin_and_idx_that_disagree(refused, weightless, datasets, tmp_path):
    data = shutil.copytree(datasets["llama"], tmp_path / "data")
    (data / "aware.bin").write_bytes((data / "aware.bin").read_bytes()[:-2])
    refused("aware.bin", model=weightless, data=data)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("tensor_parallel=3 does not divide the model's 4 attention heads", {"tensor_parallel": 3}),
        ("tensor_parallel=4 does not divide the model's 2 key/value heads", {"tensor_parallel": 4}),
        ("pipeline_parallel=3 does not divide the model's 2 layers", {"pipeline_parallel": 3}),
        ("start with torchrun --nproc-per-node 2", {"tensor_parallel": 2}),
        ("FP8 (tensorwise) cannot run: it needs an NVIDIA GPU", {"precision": "fp8"}),
        (
            "Transformer Engine layers, FP32 cannot run: it needs an NVIDIA GPU",
            {"backend": "transformer_engine"},
        ),
        ("has no arm 'unaware'", {"arm": "unaware"}),
        ("no such folder", {"data": "absent"}),
        ("give the prefix of a Megatron dataset", {"blend": (Blend("absent", 0.1),)}),
        ("has no model.safetensors", {}),
    ],
)
def test_unfit_settings(message, settings, refused, weightless):
    refused(message, model=weightless, **settings)


def test_an_unknown_model(refused, weightless, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("no-such/model: not a folder, nor a model that the Hugging Face Hub gives", model="no-such/model")
    edit_config(weightless, model_type="t5")
    refused("t5 is not a causal language model", model=weightless)
    edit_config(weightless, model_type="of_my_own")
    refused(
        "transformers has no model_type 'of_my_own', and a model's own code is never run", model=weightless
    )
    (weightless / "config.json").write_text("{")
    refused("config.json: not valid JSON", model=weightless)
    (weightless / "config.json").unlink()
    refused("has no config.json", model=weightless)


def test_pickled_weights(refused, weightless):
    torch.save({}, weightless / "pytorch_model.bin")
    refused("pickles are not loaded", model=weightless)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("model.norm.weight is missing", {"model.norm.weight": None}),
        ("score.weight has no place", {"score.weight": torch.ones(2)}),
        ("model.norm.weight has shape (31,)", {"model.norm.weight": torch.ones(31)}),
        ("has the type I8", {"model.norm.weight": torch.ones(32, dtype=torch.int8)}),
    ],
)
def test_weights_that_are_not_the_configs(message, changes, refused, tmp_path):
    file = write_tiny_model(tmp_path / "model") / "model.safetensors"
    tensors = {
        name: value.clone() for name, value in (load_file(file) | changes).items() if value is not None
    }
    save_file(tensors, file)
    refused(message, model=file.parent)


def test_a_cut_or_absent_shard(refused, models, tmp_path):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    shard = sorted(model.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(f"{shard}: cannot be read", model=model)
    shard.unlink()
    refused(f"{shard}: cannot be read", model=model)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": []}))
    refused("has no weight_map", model=model)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": -1},
        {"lr": float("nan")},
        {"batch_rows": 0},
        {"batch_rows": True},
        {"warmup_share": 3},
        {"keep_checkpoints": 0},
        {"blend": (Blend("a", 0.5), Blend("b", 0.5))},
    ],
)
def test_a_setting_out_of_range(settings):
    with pytest.raises(CiteMegatronError, match=f"^{next(iter(settings))}"):
        replace(TrainSettings(), **settings)
