"""The models and the rows that training is measured on. Both are made here, so nothing is downloaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cite_megatron.hardware import Hardware
from cite_megatron.model.batch import Row
from cite_megatron.plan.job import Job
from cite_megatron.pretrained.architecture import Architecture, read_architecture
from cite_megatron.processes import Processes
from cite_megatron.run.config import TrainSettings


def _dimensions(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, ids: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": ids,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
    }


# RoPE's constants cost no time, so they are left at their defaults.
MODELS = {
    "llama-3.2-3b": _dimensions(28, 3072, 8192, 24, 8, 128256),
    "phi-3.5-mini": _dimensions(32, 3072, 8192, 32, 32, 32064)
    | {"model_type": "phi3", "tie_word_embeddings": False},
    "llama-3.1-8b": _dimensions(32, 4096, 14336, 32, 8, 128256) | {"tie_word_embeddings": False},
    "gemma-3-4b": _dimensions(34, 2560, 10240, 8, 4, 262208)
    | {"model_type": "gemma3_text", "sliding_window": 1024},
    "smollm2-135m": _dimensions(30, 576, 1536, 9, 3, 49152),
    "tiny": _dimensions(2, 64, 128, 4, 2, 512),
}

# A PubMed abstract has 329 Llama tokens on average and 688 at the 99th percentile; this log-normal has both.
_LOG_MEAN, _LOG_DEVIATION = 5.738, 0.342
_TEMPLATE_TOKENS = 17


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    settings: TrainSettings
    row_tokens: int
    hardware: Hardware
    processes: Processes

    def job(self, settings: TrainSettings) -> Job:
        return Job(settings, self.architecture, self.hardware, self.processes.count, self.row_tokens)

    def rows(self, step: int, count: int) -> list[Row]:
        """Pairs of abstracts with random tokens. As in a built dataset, rows are almost full."""
        generator = np.random.default_rng(step)
        rows = []
        for _ in range(count):
            room, lengths = self.row_tokens - int(generator.integers(self.row_tokens // 256 + 1)), []
            while room > 0:
                pair = int(generator.lognormal(_LOG_MEAN, _LOG_DEVIATION, 2).sum()) + _TEMPLATE_TOKENS
                lengths.append(min(pair, room))
                room -= pair
            rows.append(
                Row(generator.integers(self.architecture.vocabulary, size=sum(lengths)), np.array(lengths))
            )
        return rows


@dataclass(frozen=True)
class Contender:
    """A training loop in two halves: the host's work on a batch, and the update, which gives the loss."""

    setup: str
    prepare: Callable[[Sequence[Row]], Any]
    step: Callable[[Any], float]


def architecture_of(model: str, **changes: Any) -> Architecture:
    return read_architecture(MODELS[model] | changes, model)


def randomize(trainer: Any) -> None:
    """Random weights, for measuring speed. They depend on the layout."""
    from cite_megatron.train.bench import fill_randomly

    for block, view in trainer.weights():
        fill_randomly(block, view)
        view *= 0.02 * view.shape[-1] ** 0.5 if view.ndim > 1 else 1  # the peers' deviation
    trainer.optimizer.publish()
