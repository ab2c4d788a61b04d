"""`export --onto` gives MODEL + scale x (trained - base), and `eval` takes our own adapters."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import cite_megatron as cm
from benchmarks.training.tiny_models import tiny_config
from cite_megatron.export.stage import is_current
from cite_megatron.folders.results import read_manifest
from cite_megatron.reading import Reading
from tests.train.conftest import edit_config, random_samples, write_dataset
from tests.train.tiny import write_tiny_model, write_tiny_tokenizer


@pytest.fixture(scope="module")
def runs(configure, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, lora in (("whole", {}), ("lora", {"rank": 2})):
        cm.train_model(configure(folder / name, steps=2, lora=lora, log_to=()))
        cm.export_model(folder / name, folder / f"{name}-model")
    return folder


@pytest.fixture
def sibling(tmp_path):
    folder = write_tiny_model(tmp_path / "sibling", dtype="bfloat16", eos_token_id=5)
    stir(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def stir(model):
    """As fine-tuning would."""
    file, generator = model / "model.safetensors", torch.Generator().manual_seed(1)
    noisy = {
        n: t + 0.05 * torch.randn(t.shape, generator=generator).to(t) for n, t in load_file(file).items()
    }
    save_file(noisy, file, {"format": "pt"})


def weights(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype="float32").state_dict()


@pytest.mark.parametrize("run", ["whole", "lora"])
def test_the_change_is_added_to_the_model_whose_files_it_keeps(run, runs, models, sibling, tmp_path):
    output = cm.export_model(runs / run, tmp_path / "out", onto=sibling, scale=0.05)
    trained, base = weights(runs / f"{run}-model"), weights(models["llama"])
    expected = {name: own + 0.05 * (trained[name] - base[name]) for name, own in weights(sibling).items()}
    # Loaded as a user would, since BF16 would round this change away.
    found = AutoModelForCausalLM.from_pretrained(output)
    torch.testing.assert_close(found.state_dict(), expected, rtol=0, atol=2e-7)
    assert found.config.eos_token_id == 5
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer.json"):
        assert (output / name).read_bytes() == (sibling / name).read_bytes()
    card = (output / "README.md").read_text()
    assert "`sibling`, plus 0.05 times" in card and "heldout_loss" not in card and str(tmp_path) not in card
    assert not is_current(output, runs / run)
    assert read_manifest(cm.export_model(runs / run, output, onto=sibling, scale=0))["dtype"] == "bfloat16"


def test_a_mixture_of_experts_without_tuned_layers_is_carried_over(configure, tmp_path):
    AutoModelForCausalLM.from_config(tiny_config("qwen3_moe")).save_pretrained(tmp_path / "base")
    stir(shutil.copytree(write_tiny_tokenizer(tmp_path / "base"), tmp_path / "sibling"))
    data = write_dataset(tmp_path / "data", tmp_path / "base")
    cm.train_model(configure(tmp_path / "run", model=tmp_path / "base", data=data, steps=2, log_to=()))
    trained, base = (
        weights(cm.export_model(tmp_path / "run", tmp_path / "trained")),
        weights(tmp_path / "base"),
    )
    expected = {
        name: own + (trained[name] - base[name]) for name, own in weights(tmp_path / "sibling").items()
    }
    output = cm.export_model(tmp_path / "run", tmp_path / "out", onto=tmp_path / "sibling")
    torch.testing.assert_close(weights(output), expected, rtol=0, atol=2e-7)


def test_the_record_is_that_of_both_and_no_model_is_lost(runs, configure, sibling, tmp_path):
    output = cm.export_model(runs / "whole", tmp_path / "out", onto=sibling)
    for onto in (None, runs / "lora-model"):
        with pytest.raises(cm.InputError, match="holds an export onto a model that this command does not"):
            cm.export_model(runs / "whole", output, onto=onto)
    with pytest.raises(cm.InputError, match="cannot give again"):
        cm.export_model(runs / "lora", output, onto=sibling)
    with pytest.raises(cm.InputError, match="is the model that --onto names"):
        cm.export_model(runs / "whole", runs / "whole-model", onto=runs / "whole-model")
    with pytest.raises(cm.SettingsError, match="--scale needs --onto"):
        cm.export_model(runs / "whole", tmp_path / "new", scale=0.5)

    data = write_dataset(tmp_path / "data", sibling, random_samples(9, seed=7))
    cm.train_model(configure(tmp_path / "tuned", model=sibling, data=data, steps=1, log_to=()))
    mixed = Reading.of_model(cm.export_model(runs / "whole", tmp_path / "mixed", onto=tmp_path / "tuned"))
    own = Reading.of_model(runs / "whole-model").stages[0]["dataset"]
    assert [stage["dataset"] for stage in mixed.stages] == [read_manifest(data)["fingerprint"], own]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"num_hidden_layers": 1}, "its num_hidden_layers is 1"),
        ({"num_attention_heads": 8, "head_dim": 4}, "its (num_attention_heads|head_dim) is"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}, "its rope_parameters is"),
        ({}, "its vocabulary differs"),
    ],
)
def test_an_unlike_model_is_refused(change, message, runs, sibling, tmp_path):
    edit_config(sibling, **change)
    if not change:
        rules = json.loads((sibling / "tokenizer.json").read_text())
        words = rules["model"]["vocab"]
        words["a"], words["b"] = words["b"], words["a"]
        (sibling / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(cm.InputError, match=message):
        cm.export_model(runs / "whole", tmp_path / "out", onto=sibling)
    assert not (tmp_path / "out").exists()


def test_a_model_of_the_same_shape_that_was_trained_apart_is_refused(runs, tmp_path):
    with pytest.raises(cm.InputError, match="its weights were trained apart"):
        cm.export_model(runs / "whole", tmp_path / "out", onto=write_tiny_model(tmp_path / "other", seed=1))


def test_an_adapter_is_scored_as_its_run_and_only_on_its_own_base(runs, sibling, tmp_path):
    (tmp_path / "a.txt").write_text("The protein rose in mice.")
    config = cm.EvalConfig(text=(str(tmp_path / "a.txt"),))

    def loss(model, **options):
        scores = tmp_path / f"{model.name}-scores"
        return cm.evaluate_model(model, scores, config, **options)["losses"]["loss/a"]["value"]

    adapter = cm.export_model(runs / "lora", tmp_path / "adapter", format="adapter")
    merged = shutil.copytree(runs / "lora-model", tmp_path / "merged")
    assert loss(adapter) == pytest.approx(expected := loss(merged, card=True), abs=1e-5)
    scored = read_manifest(tmp_path / "adapter-scores")["model"]
    assert (scored["arm"], scored["reading"]) == ("aware", Reading.of_model(merged).summary())
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(sibling)
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(cm.InputError, match="sibling is another model"):
        loss(adapter)

    # The card's scores go with the weights that they are of, unless the user has edited them.
    card = (merged / "README.md").read_text()
    assert f'"value": {round(expected, 4)}' in card
    assert "## Scores" not in (cm.export_model(runs / "lora", merged) / "README.md").read_text()
    (merged / "README.md").write_text(card.replace("## Scores\n", "## Scores\nMine."))
    with pytest.raises(cm.InputError, match="has no model card as `export` wrote it"):
        loss(merged, card=True)
