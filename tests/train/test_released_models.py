"""Released models: SmolLM2-135M itself, and the paper's two with their real configs and random weights."""

import json
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from pytest import approx
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cite_megatron.export.stage import export_model
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.pretrained.mapping import tensor_shapes
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import edit_config, write_dataset
from tests.train.oracles import (
    assert_same_bits,
    curve,
    exported_tensors,
    reference_logits,
    reference_model,
    stored_tensors,
    summed_loss,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TEXTS = ["The first paper: Amyloid plaques precede the tangles.\n", "One paper cites the other paper."]


@pytest.fixture(scope="module")
def smollm2():
    try:
        return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be fetched: {type(error).__name__}")


def test_smollm2s_logits_match_transformers(smollm2, ranks):
    samples = AutoTokenizer.from_pretrained(smollm2)(TEXTS).input_ids
    (logits,) = ranks.run(1, work.packed_logits, smollm2, samples)
    assert abs(logits - reference_logits(smollm2, samples)).max() < 1e-3


def test_smollm2_comes_back_bit_for_bit_after_zero_steps(smollm2, configure, ranks, tmp_path):
    data = write_dataset(tmp_path / "data", smollm2)
    ranks.run(1, train_model, config := configure(tmp_path / "run", model=SMOLLM2, data=data, steps=0))
    assert_same_bits(exported_tensors(config), stored_tensors(Pretrained.open(smollm2).folder))
    shutil.rmtree(tmp_path)


def test_the_mapping_covers_llamas_tensor_index(real_data):
    model = Pretrained.open(str(real_data / "models" / "Llama-3.2-3B-Instruct"))
    index = json.loads((model.folder / "model.safetensors.index.json").read_text())
    shapes = tensor_shapes(model.architecture)
    assert shapes.keys() == index["weight_map"].keys()
    assert sum(2 * torch.Size(shape).numel() for shape in shapes.values()) == index["metadata"]["total_size"]


def write_two_layers(source, folder, samples):
    """Returns transformers' mean loss on the samples."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.*"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    edit_config(folder, num_hidden_layers=2)
    released = (folder / "config.json").read_bytes()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
    ).save_pretrained(folder)
    (folder / "config.json").write_bytes(released)  # transformers would respell its keys
    return mean_loss(folder, samples)


@torch.no_grad()
def mean_loss(folder, samples):
    model = reference_model(folder)
    return sum(summed_loss(model, sample).item() for sample in samples) / sum(len(s) - 1 for s in samples)


@pytest.mark.parametrize("name", ["Llama-3.2-3B-Instruct", "Phi-3.5-mini-instruct"])
def test_a_real_config_cut_to_two_layers_trains_and_exports(name, real_data, configure, ranks, tmp_path):
    """Llama's takes 10 GB of memory and as much disk, so the large parts run in processes that end."""
    source, model = real_data / "models" / name, tmp_path / "model"
    samples = AutoTokenizer.from_pretrained(source)(TEXTS).input_ids
    (before,) = ranks.run(1, write_two_layers, source, model, samples)
    data = write_dataset(tmp_path / "data", model, samples)
    ranks.run(1, train_model, config := configure(tmp_path / "run", model=model, data=data, steps=1, lr=1e-4))
    assert curve(config) == approx([before], abs=1e-4)

    (output,) = ranks.run(1, export_model, config.output, tmp_path / "export")
    base_config = json.loads((model / "config.json").read_bytes())
    base_config.pop("auto_map", None)  # Phi's names code files, which neither folder has
    base_config["torch_dtype"] = "float32"  # BF16 would round much of one step away
    assert json.loads((output / "config.json").read_bytes()) == base_config
    with (
        safe_open(model / "model.safetensors", "pt") as old,
        safe_open(output / "model.safetensors", "pt") as new,
    ):
        assert old.keys() == new.keys()
    assert ranks.run(1, mean_loss, output, samples)[0] < before - 1
    shutil.rmtree(tmp_path)
