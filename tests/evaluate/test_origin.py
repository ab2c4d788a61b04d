"""The model that is scored is the one in the folder, and old answers serve only that same model."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cite_megatron as cm
from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.origin import model_digest
from cite_megatron.evaluate.questions import scores_provenance
from cite_megatron.evaluate.scorer import Scorer, scorers
from cite_megatron.evaluate.scores import Scores
from tests.evaluate.lm_eval_command import write_definitions
from tests.made_readers import STORED, change_a_weight
from tests.train.tiny import write_tiny_model

TURNS = "{% for each in messages %}[{{ each.role }}]{{ each.content }}\n{% endfor %}[assistant]"


@pytest.fixture
def config(task_data):
    return EvalConfig(tasks=("medmcqa",), task_data=str(task_data), limit=2, fewshot=0)


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)


def scored(model, folder, config):
    cm.evaluate_model(model, folder, config)
    return Scores.open(folder)


def key(config):
    return scores_provenance(config, model="m", probes=None).key


def test_a_models_digest_covers_every_byte_that_decides_and_nothing_else(model, copy, tmp_path):
    (copy / "README.md").write_text("mine")
    assert model_digest(str(copy)) == model_digest(str(model))
    (tmp_path / "templates").mkdir()
    (copy / "additional_chat_templates").symlink_to(tmp_path / "templates")
    seen = {model_digest(str(copy))}
    names = ("model.safetensors", "chat_template.jinja", "additional_chat_templates/a.jinja", "tekken.json")
    for name in (*names, "adapter_model.safetensors"):
        for byte in b"ab":
            (copy / name).write_bytes(bytes(20_000) + bytes([byte]) + bytes(9 << 20))
            os.utime(copy / name, (1, 1))
            seen.add(model_digest(str(copy)))
    assert len(seen) == 11


def test_an_edited_export_is_another_model(config, tmp_path):
    (stored,) = STORED.glob("0.2/study/models/*/")
    before = scored(stored, tmp_path / "before", config).model
    change_a_weight(shutil.copytree(stored, tmp_path / "model"))
    after = scored(tmp_path / "model", tmp_path / "after", config).model
    assert (before["arm"], after["arm"], after["edited"]) == ("aware", None, True)
    assert before["fingerprint"] != after["fingerprint"]


def test_an_adapter_is_applied_or_refused(model, copy, config, tmp_path, monkeypatch):
    import peft

    settings = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), settings)
    adapted.save_pretrained(copy)
    adapted.merge_and_unload().save_pretrained(shutil.copytree(model, tmp_path / "merged"))
    beside, merged, plain = (
        scored(each, tmp_path / f"{each.name}-scores", config).outcomes["medmcqa"][0]["loglikelihoods"]
        for each in (copy, tmp_path / "merged", model)
    )
    assert beside == pytest.approx(merged, abs=1e-4) != plain
    monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)
    with pytest.raises(cm.UnsupportedError, match="pip install peft"):
        scored(copy, tmp_path / "scores", config)
    (copy / "config.json").unlink()
    with pytest.raises(cm.InputError, match="base model lies elsewhere"):
        scored(copy, tmp_path / "scores", config)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_change_below_16_bits_is_scored_and_its_base_alike(device, tmp_path, monkeypatch):
    base = write_tiny_model(tmp_path / "base", dtype="bfloat16")
    trained = shutil.copytree(base, tmp_path / "trained")
    weights = {name: each.float() * 1.001 for name, each in load_file(base / "model.safetensors").items()}
    save_file(weights, trained / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda network, _: network)
    both = [Scorer(str(each), EvalConfig(), device) for each in (base, trained)]
    assert both[0].describe() == both[1].describe()
    assert torch.equal(both[1]._lm.model.model.norm.weight, weights["model.norm.weight"])


def test_tf32_is_off_while_scoring(model):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with scorers(str(model), EvalConfig(), ["cpu"]) as run:
            assert list(run(lambda scorer: matmul.fp32_precision, [()])) == ["ieee"]
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    "ending",
    [
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        "{% if thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        "<think>\n{{ '' }}",
    ],
)
def test_a_chat_is_scored_with_thinking_off(ending, copy):
    (copy / "chat_template.jinja").write_text(TURNS + ending.replace("\n", "{{ '\\n' }}"))
    prompt = ChoiceEncoder(copy).chat([{"role": "user", "content": "Why?"}])
    assert prompt == "[user]Why?\n[assistant]<think>\n\n</think>\n\n"


def test_the_chat_template_is_recorded_and_may_be_another_models(model, copy, config, tmp_path):
    borrowing = replace(config, chat_template=True, chat_template_from=str(copy))
    before = key(borrowing)
    (copy / "chat_template.jinja").write_text(TURNS)
    assert key(borrowing) != before
    lender = scored(copy, tmp_path / "lender", replace(config, chat_template=True))
    assert scored(model, tmp_path / "borrower", borrowing).outcomes == lender.outcomes
    plain = scored(copy, tmp_path / "plain", config)
    assert (lender.settings["chat_template"], plain.settings["chat_template"]) == (True, False)
    with pytest.raises(cm.SettingsError, match="without chat_template=true"):
        replace(borrowing, chat_template=False)


def test_a_changed_file_in_a_linked_folder_of_tasks_decides(own_task_data, config, tmp_path):
    (own_task_data / "MedMCQA").rename(tmp_path / "elsewhere")
    (own_task_data / "MedMCQA").symlink_to(tmp_path / "elsewhere")
    linked = replace(config, task_data=str(own_task_data))
    assert key(linked) == key(config)
    with (tmp_path / "elsewhere/dev.json").open("a") as stream:
        stream.write("\n")
    assert key(linked) != key(config)


def test_a_task_files_way_of_marking_decides(task_data, tmp_path):
    write_definitions(task_data, tmp_path, "my_")
    config = EvalConfig(tasks=(str(tmp_path / "my_medmcqa.yaml"),), limit=2)
    before = key(config)
    with (tmp_path / "my_medmcqa.yaml").open("a") as stream:
        stream.write("metric_list: [{metric: acc_norm, aggregation: mean, higher_is_better: true}]\n")
    assert key(config) != before


def test_earlier_releases_scores_open_and_are_paired_only_with_their_own():
    old, newer = (
        [Scores.open(each) for each in STORED.glob(f"{name}/study/scores/*/")] for name in ("0.1", "0.2")
    )
    for one, other in (old, newer):
        one.require_like(other)
    with pytest.raises(cm.InputError, match="the release that scored them"):
        old[0].require_like(newer[0])
