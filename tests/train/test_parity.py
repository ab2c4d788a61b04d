"""Every family, in every layout, computes what transformers computes."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from pytest import approx

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.pretrained import mapping
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import random_samples, write_dataset
from tests.train.oracles import (
    assert_same_bits,
    curve,
    exported_tensors,
    plain_loop,
    reference_logits,
    reference_model,
    stored_tensors,
    summed_loss,
)
from tests.train.tiny import FAMILIES, write_tiny_model

# The tiny models' original context is 32 tokens, and Mistral's window 16.
SAMPLES = [
    torch.randint(389, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (32, 33, 1, 90, 7)
]

LAYOUTS = {
    "TP=2": (2, {"tensor_parallel": 2}),
    "TP=2 SP": (2, {"tensor_parallel": 2, "sequence_parallel": True}),
    "DP=2": (2, {}),
    "PP=2": (2, {"pipeline_parallel": 2}),
    "TP=2 DP=2": (4, {"tensor_parallel": 2}),
}
MORE_LAYOUTS = {
    "DP=2 plain optimizer": (2, {"distributed_optimizer": False}),
    "DP=3 two-row micro-batches": (3, {"micro_rows": 2}),
    "PP=2 DP=2": (4, {"pipeline_parallel": 2}),
    "TP=2 SP PP=2 recomputed": (
        4,
        {"tensor_parallel": 2, "sequence_parallel": True, "pipeline_parallel": 2, "recompute_layers": 1},
    ),
    "recomputed": (1, {"recompute_layers": 2}),
}


def distance(actual, expected):
    return abs(actual - expected).max().item()


@pytest.fixture(scope="module")
def one_process(configure, tmp_path_factory):
    @functools.cache
    def run(family):
        config = configure(tmp_path_factory.mktemp("one") / "run", family)
        train_model(config)
        return config

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, models, ranks):
    expected = reference_logits(models[family], SAMPLES)
    assert distance(work.packed_logits(models[family], SAMPLES), expected) < 1e-4
    for logits in ranks.run(2, work.packed_logits, models[family], SAMPLES, 2):
        assert distance(logits, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": None, "num_key_value_heads": 4, "tie_word_embeddings": False}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}),
        (
            "qwen2",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 128.0,
                    "original_max_position_embeddings": 32,
                }
            },
        ),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.5}, "sliding_window": 20}),
    ],
)
def test_logits_match_for_other_settings(family, settings, tmp_path):
    model = write_tiny_model(tmp_path, family, **settings)
    assert distance(work.packed_logits(model, SAMPLES), reference_logits(model, SAMPLES)) < 1e-4


def test_a_planted_rope_factor_is_caught(models):
    architecture = Pretrained.open(str(models["llama"])).architecture
    config = copy.deepcopy(architecture.config)
    config.rope_parameters["factor"] = 8.0
    logits = work.packed_logits(models["llama"], SAMPLES, architecture=replace(architecture, config=config))
    assert distance(logits, reference_logits(models["llama"], SAMPLES)) > 1e-2


def test_a_planted_order_of_k_and_v_is_caught(models, monkeypatch):
    right = mapping._qkv
    monkeypatch.setattr(mapping, "_qkv", lambda architecture: [right(architecture)[n] for n in (0, 2, 1)])
    assert (
        distance(work.packed_logits(models["llama"], SAMPLES), reference_logits(models["llama"], SAMPLES))
        > 0.1
    )


@pytest.mark.quick
def test_a_neighbour_does_not_move_a_samples_logits(models):
    changed = [[SAMPLES[0][0] + 1, *SAMPLES[0][1:]], *SAMPLES[1:]]
    before, after = (work.packed_logits(models["llama"], samples) for samples in (SAMPLES, changed))
    assert distance(after[32:], before[32:]) == 0
    assert distance(after[31], before[31]) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_one_process_trains_as_a_transformers_loop_does(family, one_process):
    config = one_process(family)
    model, losses, norms = plain_loop(config)
    assert curve(config) == approx(losses, abs=1e-4)
    assert curve(config, "grad_norm") == approx(norms, rel=1e-4)
    for name, tensor in exported_tensors(config).items():
        # A key's bias has no effect on attention, so Adam scales up the rounding noise of its gradient.
        assert distance(tensor, model.state_dict()[name]) < (3e-2 if "k_proj.bias" in name else 2e-4), name


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, layout) for family in FAMILIES for layout in LAYOUTS]
    + [("qwen3", layout) for layout in MORE_LAYOUTS],
)
def test_a_layout_gives_the_one_process_run(family, layout, one_process, configure, ranks, tmp_path):
    processes, settings = (LAYOUTS | MORE_LAYOUTS)[layout]
    expected, config = one_process(family), configure(tmp_path / "run", family, **settings)
    ranks.run(processes, work.train_in_small_buckets, config)
    for key in ("loss", "grad_norm", "heldout_loss", "label_accuracy", "tokens"):
        assert curve(config, key) == approx(curve(expected, key), abs=1e-4), key
    weights = exported_tensors(expected)
    for name, tensor in exported_tensors(config).items():
        assert distance(tensor, weights[name]) < (3e-2 if "k_proj.bias" in name else 2e-4), name


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_steps_export_every_bit(family, models, configure, ranks, tmp_path):
    train_model(alone := configure(tmp_path / "alone", family, steps=0))
    # These fp32 weights have more bits than the BF16 that the run computes in.
    split = configure(tmp_path / "split", family, steps=0, tensor_parallel=2, precision="bf16")
    ranks.run(2, train_model, split)
    for config in (alone, split):
        assert_same_bits(exported_tensors(config), stored_tensors(models[family]))


def test_bf16_follows_fp32_in_parallel_too(one_process, configure, ranks, tmp_path):
    config = configure(tmp_path / "run", precision="bf16", tensor_parallel=2, sequence_parallel=True)
    ranks.run(4, train_model, config)
    assert curve(config) == approx(curve(one_process("llama")), abs=0.02)
    assert curve(config) != approx(curve(one_process("llama")), abs=1e-5)


def test_loss_starts_leave_the_prompt_out(models, configure, tmp_path):
    samples = random_samples(30, seed=3)
    starts = [len(sample) - 2 for sample in samples]
    data = write_dataset(tmp_path / "data", models["llama"], samples, loss_starts=starts)
    train_model(config := configure(tmp_path / "run", data=data))
    assert curve(config) == approx(plain_loop(config, lambda sample: len(sample) - 2)[1], abs=1e-4)


@pytest.mark.quick
def test_heldout_figures_are_those_of_the_base_and_the_exported_model(configure, tmp_path):
    train_model(config := configure(tmp_path / "run", label_trials=100))
    exported_tensors(config)
    heldout, trials = random_samples(7, seed=1), Dataset.open(config.data).heldout_label_trials()
    losses, accuracies = [], []
    for model in map(reference_model, (config.model, f"{config.output}-model")):
        losses.append(sum(summed_loss(model, s).item() for s in heldout) / sum(len(s) - 1 for s in heldout))
        right = [
            (
                summed_loss(model, context + linked, len(context))
                < summed_loss(model, context + other, len(context))
            )
            == truth
            for context, linked, other, truth in trials
        ]
        accuracies.append(sum(map(bool, right)) / len(trials))
    assert curve(config, "heldout_loss") == approx(losses, abs=1e-4)
    assert curve(config, "label_accuracy") == approx(accuracies)
