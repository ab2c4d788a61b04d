"""A config is implemented or refused, and the mapping covers each tensor once."""

import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from cite_megatron.errors import CiteMegatronError
from cite_megatron.model.layers import Rope
from cite_megatron.pretrained.architecture import FAMILIES, read_architecture
from cite_megatron.pretrained.mapping import Block, tensor_shapes

SHAPE = {
    "model_type": "llama",
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "pad_token_id": None,
}


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("attention_bias", {"attention_bias": True}),
        ("mlp_bias", {"mlp_bias": True}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("quantization_config", {"quantization_config": {"bits": 4}}),
        ("rope_type", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("partial_rotary_factor", {"partial_rotary_factor": 0.5}),
        ("use_sliding_window", {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}),
        ("num_attention_heads", {"num_key_value_heads": 4}),
        ("sliding_window", {"model_type": "mistral", "sliding_window": -3}),
        ("head_dim", {"model_type": "qwen3", "head_dim": -2}),
        ("final_logit_softcapping", {"model_type": "gemma3_text", "final_logit_softcapping": 30.0}),
        (
            "use_bidirectional_attention",
            {"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}},
        ),
        ("hidden_activation", {"model_type": "gemma3_text", "hidden_activation": "relu"}),
        ("model_type", {"model_type": "mixtral"}),
    ],
)
def test_our_layers_decline_by_name_what_they_do_not_compute(key, changes):
    with pytest.raises(CiteMegatronError, match=f"^config.json: {key}.* is not supported"):
        read_architecture(SHAPE | changes, "config.json")


def test_any_value_of_any_key_gives_a_model_or_an_error():
    keys = [*SHAPE, "head_dim", "rope_theta", "rope_scaling", "sliding_window", "rms_norm_eps", "layer_types"]
    keys += ["logits_scaling", "no_rope_layers", "query_pre_attn_scalar"]
    values = json.loads('[null, 0, -1, 3, 1.5, "x", true, [], [1], {}, {"rope_type": "llama3"}, {"type": 1}]')
    accepted = 0
    for family in FAMILIES:
        for changes in ({key: value} for key in keys for value in values):
            with contextlib.suppress(CiteMegatronError):
                architecture = read_architecture(SHAPE | {"model_type": family} | changes, "config.json")
                assert all(size > 0 for shape in tensor_shapes(architecture).values() for size in shape)
                rotation = Rope(architecture, torch.device("cpu"))(torch.arange(3), torch.full((3,), 3))
                assert rotation.isfinite().all(), changes
                assert 2 * rotation.shape[-1] <= architecture.head_size, changes
                accepted += 1
    assert accepted > 50


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tensors_are_those_of_transformers(family):
    architecture = read_architecture(SHAPE | {"model_type": family}, "config.json")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(architecture.config)
    assert tensor_shapes(architecture) == {name: value.shape for name, value in model.named_parameters()}


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(0, 99), st.integers(0, 99))
def test_a_flat_range_of_a_block_is_found_in_its_tensor(shape, start, end):
    tensor = np.arange(10 ** len(shape)).reshape([10] * len(shape))
    block = Block("name", (3, 2, 1)[: len(shape)], tuple(shape), start=4)
    parameter = [None] * 4 + tensor[block.region].ravel().tolist()
    parts = list(block.within(start, end))
    assert [n for part in parts for n in tensor[part.region].ravel()] == parameter[max(start, 4) : end]
    assert all(tensor[part.region].ravel().tolist() == parameter[part.start : part.end] for part in parts)
