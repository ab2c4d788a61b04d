"""transformers' own module trains, saves and exports as transformers and AdamW would, each sample alone."""

import functools
import json
import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from benchmarks.training.tiny_models import tiny_config
from cite_megatron.errors import InputError, SettingsError, UnsupportedError
from cite_megatron.export.stage import export_model
from cite_megatron.pretrained.network import auto_class
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import edit_config, write_dataset
from tests.train.oracles import assert_same_bits, curve, plain_loop, stored_tensors
from tests.train.tiny import write_tiny_model, write_tiny_tokenizer

IDS = torch.arange(5, 300, 13)[None]
QUIET = {
    "steps": 2,
    "warmup_share": 0.5,
    "batch_rows": 1,
    "lr": 1e-3,
    "heldout_rows": 1,
    "label_trials": 0,
    "log_to": (),
}
NO_BALANCING = {"router_aux_loss_coef": 0.0}


def loaded(folder):
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(actual, expected, limit=1e-3):
    assert (actual(IDS, use_cache=False).logits - expected(IDS, use_cache=False).logits).abs().max() < limit


@pytest.fixture(scope="module")
def setup(configure, tmp_path_factory):
    @functools.cache
    def places(model_type, **changes):
        folder, config = tmp_path_factory.mktemp(model_type), tiny_config(model_type, **changes)
        torch.manual_seed(0)
        auto_class(config).from_config(config, dtype=torch.float32).save_pretrained(folder / "model")
        write_tiny_tokenizer(folder / "model")
        return {"model": folder / "model", "data": write_dataset(folder / "data", folder / "model")}

    def setup(output, model_type, changes=None, **settings):
        return configure(output, **places(model_type, **changes or {}), **QUIET | settings)

    return setup


@pytest.mark.parametrize(
    ("model_type", "changes", "way"),
    [
        ("qwen3_5", {}, "padded"),
        ("gemma4", {}, "packed rows"),
        ("mistral3", {}, "packed rows, with the chunked loss"),
        ("qwen3_moe", NO_BALANCING, "packed rows"),
        ("gpt_oss", NO_BALANCING, "packed rows"),
        ("lfm2", {}, "padded"),
        ("granitemoehybrid", NO_BALANCING | {"logits_scaling": 4.0}, "padded"),
        ("nemotron_h", {}, "padded"),
        ("gpt2", {}, "packed rows"),
    ],
)
def test_a_run_and_its_export_are_transformers(setup, tmp_path, caplog, model_type, changes, way):
    config = setup(tmp_path / "run", model_type, changes, recompute_layers=2)
    with caplog.at_level(logging.INFO, "cite_megatron"):
        train_model(config)
    assert f"samples are shown to stay apart in {way}" in caplog.text
    expected, losses, norms = plain_loop(config, model=loaded(config.model))
    assert curve(config) == approx(losses, rel=1e-5) and curve(config, "grad_norm") == approx(norms, rel=1e-4)
    export = export_model(config.output, tmp_path / "export")
    assert_same_logits(loaded(export), expected, 0.02)
    assert stored_tensors(export).keys() == stored_tensors(Path(config.model)).keys()


def test_a_vision_tower_is_exported_untouched(setup, tmp_path):
    train_model(config := setup(tmp_path / "run", "mistral3", steps=1))
    folders = export_model(config.output, tmp_path / "export"), Path(config.model)
    after, before = ({n: t for n, t in stored_tensors(each).items() if "vision" in n} for each in folders)
    assert after
    assert_same_bits(after, before)


@pytest.mark.parametrize("family", ["phi3", "mistral"])
def test_a_run_of_our_layers_goes_on_in_transformers(configure, tmp_path, caplog, family):
    """Phi-3's LongRoPE changes with the longest sample of a batch, which some of these pass."""
    settings = {"schedule": "wsd", "wsd_decay_share": 0, "warmup_share": 0, "family": family, "steps": 3}
    train_model(ours := configure(tmp_path / "ours", **settings))
    train_model(mixed := configure(tmp_path / "mixed", **settings | {"steps": 1}))
    with caplog.at_level(logging.INFO, "cite_megatron"):
        train_model(replace(mixed, steps=3, backend="transformers"))
    assert ("apart in padded" in caplog.text) == (family == "phi3")
    assert curve(mixed) == approx(curve(ours), abs=1e-5)
    assert curve(mixed, "heldout_loss")[-1] == approx(curve(ours, "heldout_loss")[-1], abs=1e-5)


def test_a_leak_is_found_in_bf16_too(setup, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "cite_megatron"):
        train_model(setup(tmp_path / "run", "bloom", precision="bf16", steps=1))
    assert "(in packed rows, a sample sees its neighbours)" in caplog.text


def test_replicas_share_the_experts_and_resume_alone(setup, ranks, tmp_path):
    settings = {"schedule": "wsd", "wsd_decay_share": 0, "warmup_share": 0, "batch_rows": 3}
    train_model(alone := setup(tmp_path / "alone", "gpt_oss", **settings))
    ranks.run(2, train_model, shared := setup(tmp_path / "shared", "gpt_oss", **settings, steps=1))
    train_model(replace(shared, steps=2))
    for key in ("loss", "grad_norm", "balancing_loss"):
        assert curve(shared, key) == approx(curve(alone, key), rel=1e-4)


def test_the_balancing_loss_is_trained_on_and_reported_apart(setup, tmp_path):
    config = setup(tmp_path / "run", "qwen3_moe", {"router_aux_loss_coef": 0.5}, steps=1)
    data = write_dataset(tmp_path / "data", config.model, IDS.tolist())
    train_model(config := replace(config, data=str(data)))
    output = (model := loaded(config.model))(IDS, labels=IDS, output_router_logits=True)
    output.loss.backward()
    assert curve(config, "balancing_loss") == approx([output.aux_loss.item()], rel=1e-5)
    assert curve(config) == approx([(output.loss - 0.5 * output.aux_loss).item()], rel=1e-5)
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert curve(config, "grad_norm") == approx([norm.item()], rel=1e-5)


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3_5"])
def test_lora_and_both_of_its_exports_are_pefts(setup, tmp_path, model_type):
    def with_adapter(config, **options):
        train_model(config)
        adapter = export_model(config.output, f"{config.output}-adapter", format="adapter")
        return PeftModel.from_pretrained(loaded(config.model), adapter, **options)

    config = setup(tmp_path / "run", model_type, lora={"rank": 2}, lr=1e-2)
    start = with_adapter(replace(config, steps=0, output=str(tmp_path / "start")), is_trainable=True).eval()
    trained, (_, losses, _) = with_adapter(config), plain_loop(config, model=start)
    assert curve(config) == approx(losses, rel=1e-5)
    assert_same_logits(loaded(export_model(config.output, tmp_path / "merged")), trained)
    assert (trained(IDS).logits - loaded(config.model)(IDS).logits).abs().max() > 0.05


def test_experts_in_mxfp4_are_expanded(setup, tmp_path):
    """As gpt-oss is released."""
    config = setup(tmp_path / "run", "gpt_oss", {"intermediate_size": 32, "dtype": "bfloat16"}, steps=0)
    file, generator = Path(config.model, "model.safetensors"), torch.Generator().manual_seed(0)
    tensors = {name: values.bfloat16() for name, values in load_file(file).items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.full(groups, 122).byte()
    save_file(tensors, file, {"format": "pt"})
    edit_config(
        file.parent, dtype="bfloat16", quantization_config={"quant_method": "mxfp4", "dequantize": False}
    )
    train_model(config)
    export = export_model(config.output, tmp_path / "export")
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    experts = stored_tensors(export)["model.layers.0.mlp.experts.down_proj"].float()
    assert set((experts * 32).abs().unique().tolist()) == {0, 0.5, 1, 1.5, 2, 3, 4, 6}  # all that FP4 has


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("stored", ["the head alone", "another head"])
def test_a_tied_model_is_taken_as_transformers_loads_it(configure, tmp_path, backend, stored):
    folder = write_tiny_model(tmp_path / "model")
    edit_config(folder, architectures=["FSDPLlamaForCausalLM"], attention_dropout=0.5)
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight") if "alone" in stored else -embedding
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    train_model(config := configure(tmp_path / "run", model=folder, backend=backend, **QUIET))
    expected, losses, _ = plain_loop(config)
    assert curve(config) == approx(losses, rel=1e-5)
    assert_same_logits(loaded(export_model(config.output, tmp_path / "export")), expected)


def test_what_cannot_be_trained_is_refused(setup, tmp_path):
    with pytest.raises(UnsupportedError, match="not a causal language model, since a token sees"):
        train_model(setup(tmp_path / "run", "bert", {"is_decoder": False}))
    with pytest.raises(SettingsError, match="need the tuned layers, and its model_type='gpt2' is not"):
        train_model(setup(tmp_path / "run", "gpt2", tensor_parallel=2))
    config = setup(tmp_path / "run", "gpt2", {"n_layer": 1})
    edit_config(Path(config.model), n_layer=2)
    with pytest.raises(InputError, match=r"h\.1\..* is missing from the weights"):
        train_model(config)
    assert work.planned(replace(config, lora={"rank": 2})).job.execution.is_stock
