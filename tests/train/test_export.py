"""An export is the source's folder with new weights."""

import json
import os
import random
import shutil
import signal

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cite_megatron.errors import CiteMegatronError
from cite_megatron.export import huggingface as hf_export
from cite_megatron.export.stage import export_model
from cite_megatron.folders.results import locked, read_manifest
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import edit_config
from tests.train.oracles import assert_same_bits, exported_tensors, stored_tensors
from tests.train.tiny import write_tiny_model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("source"), dtype="bfloat16", eos_token_id=[0, 7, 9])


@pytest.fixture(scope="module")
def run(source, configure, tmp_path_factory):
    """Its base model is gone, as on the machine that a run is copied to."""
    root = tmp_path_factory.mktemp("trained")
    model = shutil.copytree(source, root / "model")
    train_model(configure(root / "run", model=model, steps=2, save_every=1))
    shutil.rmtree(model)
    return root / "run"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_all_but_the_values_is_the_sources(source, run, tmp_path):
    output = export_model(run, tmp_path / "model")
    for name, content in contents(source).items():
        assert (contents(output)[name] == content) == (name != "model.safetensors"), name
    before, after = stored_tensors(source), stored_tensors(output)
    assert {n: (t.shape, t.dtype) for n, t in after.items()} == {
        n: (t.shape, t.dtype) for n, t in before.items()
    }
    assert "lm_head.weight" not in after and len(after["model.embed_tokens.weight"]) == 389

    model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == torch.bfloat16 and model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [0, 7, 9]
    chat = [{"role": "user", "content": "yes"}]
    assert AutoTokenizer.from_pretrained(output).apply_chat_template(chat, tokenize=False) == "yes\n"


def test_shards_load_as_one_file_does(run, tmp_path, monkeypatch):
    whole = stored_tensors(export_model(run, tmp_path / "model"))
    monkeypatch.setattr(hf_export, "SHARD_BYTES", 20_000)
    output = export_model(run, tmp_path / "model")
    assert len(list(output.glob("model-*.safetensors"))) >= 3 and not (output / "model.safetensors").exists()
    loaded = AutoModelForCausalLM.from_pretrained(output).state_dict()
    assert_same_bits({name: loaded[name] for name in whole}, whole)


def test_fp16_and_a_stored_tied_head_come_back_bit_for_bit(configure, tmp_path):
    file = write_tiny_model(tmp_path / "model", dtype="float16") / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, file)
    train_model(config := configure(tmp_path / "run", model=file.parent, steps=0, precision="bf16"))
    assert_same_bits(exported_tensors(config), tensors)


def test_an_unfinished_run_needs_a_step(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "manifest.json").unlink()
    with pytest.raises(CiteMegatronError, match=r"not finished; .* --step \(kept: 1, 2\)"):
        export_model(copy, tmp_path / "model")
    with pytest.raises(CiteMegatronError, match="no checkpoint of step 3"):
        export_model(copy, tmp_path / "model", step=3)
    first, last = export_model(copy, tmp_path / "first", step=1), export_model(run, tmp_path / "last")
    assert read_manifest(first)["steps"] == 1
    assert contents(first)["model.safetensors"] != contents(last)["model.safetensors"]


@pytest.mark.parametrize("name", ["checkpoints/step-00000002/__0_0.distcp", "start/model/tokenizer.json"])
def test_a_damaged_run_is_not_exported(name, run, tmp_path):
    file = shutil.copytree(run, tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(CiteMegatronError, match=name):
        export_model(tmp_path / "run", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_folder_in_use_or_of_the_users_is_not_written(source, run, tmp_path):
    with locked(tmp_path / "model", "model"), pytest.raises(CiteMegatronError, match="another command"):
        export_model(run, tmp_path / "model")
    with pytest.raises(CiteMegatronError, match="holds other files"):
        export_model(run, source)


def test_kills_and_a_full_disk_leave_no_half_model(run, ranks, tmp_path):
    expected, output = contents(export_model(run, tmp_path / "clean")), tmp_path / "model"
    (outcome,) = ranks.attempt(1, work.with_full_disk, export_model, [run, output], 30_000)
    assert "free some space" in str(outcome.error) and not output.exists()

    (events,) = ranks.run(1, work.killed_at_file_event, export_model, [run, output], output, 0)
    for moment in random.Random(0).sample(range(1, events), 8):
        shutil.rmtree(output)
        (outcome,) = ranks.attempt(1, work.killed_at_file_event, export_model, [run, output], output, moment)
        assert outcome.exit_code == -signal.SIGKILL
        if (output / "manifest.json").exists():
            assert all((output / name).read_bytes() == expected[name] for name in expected if name[0] != ".")
        assert contents(export_model(run, output)) == expected


def test_the_manifest_names_the_run(run, tmp_path):
    output = export_model(run, tmp_path / "model")
    last_step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    manifest = read_manifest(output, "model")
    assert (manifest["arm"], manifest["steps"], manifest["tokens"]) == ("aware", 2, last_step["tokens"])
    assert os.stat(output / "model.safetensors").st_mode == os.stat(output / "config.json").st_mode


def test_the_model_card_is_one_that_the_hub_reads(run, tmp_path):
    card = ModelCard.load(export_model(run, tmp_path / "model") / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None  # it was a local folder
    for fact in ("lr: 0.003", 'arm: "aware"', "up to step 2", "Citation-Aware Continual Pre-Training"):
        assert fact in card.text
    assert str(run.parent) not in card.content


def test_a_card_that_the_user_edited_stays(run, tmp_path):
    (export_model(run, tmp_path / "model") / "README.md").write_text("Mine.")
    assert (export_model(run, tmp_path / "model", step=1) / "README.md").read_text() == "Mine."


def test_an_export_loads_with_remote_code_trusted_though_it_has_none(configure, tmp_path):
    model = write_tiny_model(tmp_path / "base", "phi3")
    edit_config(model, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    train_model(config := configure(tmp_path / "run", "phi3", model=model, steps=0))
    output = export_model(config.output, tmp_path / "model")
    assert AutoModelForCausalLM.from_pretrained(output, trust_remote_code=True).config.model_type == "phi3"


def test_training_from_a_run_is_training_from_its_export(run, configure, tmp_path):
    train_model(direct := configure(tmp_path / "direct", model=run, steps=1))
    train_model(config := configure(tmp_path / "run", model=export_model(run, tmp_path / "model"), steps=1))
    assert_same_bits(exported_tensors(direct), exported_tensors(config))
