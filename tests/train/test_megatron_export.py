"""megatron-core's stock GPTModel loads the export with its own loader, and gives transformers' logits."""

import json
from unittest.mock import patch

import pytest
import torch

from cite_megatron.errors import UnsupportedError
from cite_megatron.export.stage import export_model
from cite_megatron.model.execution import Execution
from cite_megatron.processes import joined_processes
from cite_megatron.train.loop import train_model
from cite_megatron.train.megatron import megatron_started
from tests.train.oracles import reference_logits
from tests.train.tiny import write_tiny_model

SAMPLE = list(range(3, 380, 9))
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}


def stock_logits(folder, ranks):
    from megatron.core import dist_checkpointing
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    arguments = json.loads((folder / "model_arguments.json").read_text())
    with joined_processes(), megatron_started(Execution(torch.device("cpu"), tensor_parallel=ranks)):
        options = {"use_cpu_initialization": True, "tensor_model_parallel_size": ranks}
        config = TransformerConfig(
            **arguments["TransformerConfig"], activation_func=torch.nn.functional.silu, **options
        )
        spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
        model = GPTModel(config, spec, **arguments["GPTModel"], parallel_output=False).eval()
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
        angles = model.rotary_pos_emb.get_emb(len(SAMPLE))  # megatron 0.21 keys its cache of these on a GPU
        future = torch.ones(len(SAMPLE), len(SAMPLE), dtype=torch.bool).triu(1)[None, None]
        with torch.no_grad(), patch.object(model.rotary_pos_emb, "forward", lambda *_, **__: angles):
            return model(torch.tensor([SAMPLE]), None, future)[0].numpy()


@pytest.mark.parametrize(
    ("family", "processes", "changes"),
    [
        ("llama", 2, {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
        ("qwen2", 1, {}),
        ("qwen3", 1, {}),
    ],
)
def test_the_stock_model_gives_the_same_logits(configure, ranks, tmp_path, family, processes, changes):
    model = write_tiny_model(
        tmp_path / "base", family, vocab_size=390, max_position_embeddings=131072, **changes
    )
    train_model(config := configure(tmp_path / "run", family, model=model, steps=1))
    expected = reference_logits(export_model(config.output, tmp_path / "model"), [SAMPLE])
    folder = export_model(config.output, tmp_path / "megatron", format="megatron")
    for logits in ranks.run(processes, stock_logits, folder, processes):
        assert abs(logits - expected).max() < 1e-4


def test_what_the_stock_model_would_compute_otherwise_is_refused(configure, tmp_path):
    train_model(config := configure(tmp_path / "run", "phi3", steps=0))
    with pytest.raises(UnsupportedError, match="lacks this model's longrope RoPE"):
        export_model(config.output, tmp_path / "megatron", format="megatron")
    assert not (tmp_path / "megatron").exists()
