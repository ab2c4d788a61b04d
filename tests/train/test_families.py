"""The families whose layers are not Llama's give the logits and gradients of transformers, in each layout."""

import functools
import shutil

import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM

from cite_megatron.errors import InputError
from cite_megatron.export.stage import export_model
from cite_megatron.train.loop import train_model
from tests.train import work
from tests.train.conftest import random_samples, write_dataset
from tests.train.oracles import assert_gradients, curve, plain_loop, reference_logits, stored_tensors
from tests.train.tiny import UNLIKE_LLAMA, write_tiny_model

# The windows are 16 tokens long.
ROWS = [random_samples(3, seed, longest=80) for seed in (1, 2)]
SAMPLES = [sample for row in ROWS for sample in row]
LAYOUTS = [
    {"tensor_parallel": 2},
    {"tensor_parallel": 2, "sequence_parallel": True, "recompute_layers": 1},
    {"pipeline_parallel": 2},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("family", [*UNLIKE_LLAMA, "gemma3"])
def test_logits(model, family):
    assert max(map(len, SAMPLES)) > 64
    assert (
        abs(work.packed_logits(model(family), SAMPLES) - reference_logits(model(family), SAMPLES)).max()
        < 1e-4
    )


@pytest.mark.parametrize("family", UNLIKE_LLAMA)
def test_gradients_alone_and_in_parallel(model, family, ranks):
    assert_gradients(model(family), SAMPLES, [work.loss_and_gradients(model(family), ROWS, {})])
    by_rank = ranks.run(2, work.in_each_layout, model(family), ROWS, LAYOUTS)
    for results in zip(*by_rank, strict=True):
        assert_gradients(model(family), SAMPLES, results)


def test_a_multimodal_model_comes_back_whole_with_its_text_model_trained(model, configure, tmp_path):
    base = shutil.copytree(model("gemma3"), tmp_path / "base")
    train_model(
        config := configure(
            tmp_path / "run", model=base, data=write_dataset(tmp_path / "data", base), steps=3
        )
    )
    reference, losses, _ = plain_loop(config)
    assert curve(config) == approx(losses, abs=1e-4)

    base = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="give that model with --base"):
        export_model(config.output, tmp_path / "model")
    with pytest.raises(InputError, match="is another model"):
        export_model(config.output, tmp_path / "model", base=model("olmo2"))
    output = export_model(config.output, tmp_path / "model", base=base)
    before, after = stored_tensors(base), stored_tensors(output)
    assert before.keys() == after.keys() and any("vision_tower" in name for name in before)
    assert all(after[name].equal(tensor) == ("language_model" not in name) for name, tensor in before.items())
    loaded, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    ids = torch.tensor(SAMPLES[:1])
    assert (loaded(ids).logits - reference(ids).logits).abs().max() < 1e-3
