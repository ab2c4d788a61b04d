"""LoRA trains as PEFT does, in every layout, and PEFT loads what it exports."""

import functools
import signal
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from pytest import approx

from cite_megatron.errors import InputError, SettingsError
from cite_megatron.export.stage import export_model
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import write_dataset
from tests.train.oracles import assert_same_bits, curve, exported_tensors, plain_loop, reference_model
from tests.train.tiny import write_tiny_model

IDS = torch.arange(5, 300, 7)[None]


@pytest.fixture(scope="module")
def trained(configure, tmp_path_factory):
    @functools.cache
    def run(family, targets=()):
        folder, places = tmp_path_factory.mktemp("lora"), {}
        if family == "gemma3":
            model = write_tiny_model(folder / "base", family)
            places = {"model": model, "data": write_dataset(folder / "data", model)}
        lora = {"rank": 3, "alpha": 5, "targets": targets}
        train_model(
            config := configure(folder / "run", "llama" if places else family, steps=5, lora=lora, **places)
        )
        return config

    return run


def with_adapter(config, folder, **options):
    adapter = export_model(config.output, folder, format="adapter")
    return PeftModel.from_pretrained(reference_model(config.model), adapter, **options)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", ()), ("phi3", ()), ("qwen2", ("v_proj", "up_proj")), ("gemma3", ("q_proj",))],
)
def test_training_and_both_exports_are_pefts(trained, tmp_path, family, targets):
    config = trained(family, targets)
    train_model(start := replace(config, steps=0, output=str(tmp_path / "start")))
    expected, losses, norms = plain_loop(
        config, model=with_adapter(start, tmp_path / "first", is_trainable=True)
    )
    assert curve(config) == approx(losses, abs=1e-4) and curve(config, "grad_norm") == approx(norms, rel=1e-3)

    logits = expected(IDS).logits
    assert (logits - reference_model(config.model)(IDS).logits).abs().max() > 0.05
    merged = reference_model(export_model(config.output, tmp_path / "merged"))
    for model in (with_adapter(config, tmp_path / "adapter"), merged):
        assert (model(IDS).logits - logits).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "processes", "layout"),
    [
        ("llama", 2, {"tensor_parallel": 2}),
        ("phi3", 2, {"tensor_parallel": 2, "sequence_parallel": True, "recompute_layers": 2}),
        ("llama", 4, {"pipeline_parallel": 2, "recompute_layers": 1}),
    ],
)
def test_a_layout_gives_the_one_process_run(trained, ranks, tmp_path, family, processes, layout):
    expected = trained(family, ())
    config = replace(expected, output=str(tmp_path / "run"), **layout)
    ranks.run(processes, work.train_in_small_buckets, config)
    for key in ("loss", "grad_norm", "heldout_loss"):
        assert curve(config, key) == approx(curve(expected, key), abs=1e-4), key
    weights = exported_tensors(expected)
    assert all(
        (tensor - weights[name]).abs().max() < 2e-4 for name, tensor in exported_tensors(config).items()
    )


def test_a_killed_run_resumes_to_the_same_bits(trained, ranks, tmp_path):
    expected = trained("llama", ())
    config = replace(expected, output=str(tmp_path / "run"), save_every=2)
    (outcome,) = ranks.attempt(1, work.signalled_in_step, config, 4, signal.SIGKILL)
    assert outcome.exit_code == -signal.SIGKILL
    with pytest.raises(SettingsError, match="was started with lora="):
        train_model(replace(config, lora={"rank": 4}))
    train_model(config)
    assert curve(config) == curve(expected)
    assert_same_bits(exported_tensors(config), exported_tensors(expected))


def test_what_cannot_be_adapted_is_refused(configure, tmp_path):
    with pytest.raises(
        SettingsError, match="has no q_proj; choose from qkv_proj, gate_up_proj, o_proj, down_proj"
    ):
        train_model(configure(tmp_path / "run", "phi3", lora={"rank": 2, "targets": ["q_proj"]}))
    with pytest.raises(SettingsError, match="without lora.rank"):
        configure(tmp_path / "run", lora={"alpha": 2})
    train_model(configure(tmp_path / "run", steps=0))
    with pytest.raises(InputError, match="has no adapters"):
        export_model(tmp_path / "run", tmp_path / "adapter", format="adapter")
