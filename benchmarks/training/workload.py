"""The models and the rows that training is measured on. Both are made here, so nothing is downloaded."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cite_megatron._native.samples import pack_groups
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
ABSTRACT_TOKENS, _LOG_MEAN, _LOG_DEVIATION = 329, 5.738, 0.342
_TEMPLATE_TOKENS, _SHARED_TEMPLATE_TOKENS = 17, 9
_TYPICAL_ROWS = 512


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    settings: TrainSettings
    row_tokens: int
    hardware: Hardware
    processes: Processes
    partners: int = 1
    abstract_tokens: int = ABSTRACT_TOKENS  # on average

    def job(self, settings: TrainSettings) -> Job:
        return Job(
            settings,
            self.architecture,
            self.hardware,
            self.processes.count,
            self.row_tokens,
            self.partners > 1,
        )

    def rows(self, step: int, count: int) -> list[Row]:
        """Pairs of abstracts with random tokens. As in a built dataset, rows are almost full."""
        generator = np.random.default_rng(step)
        if self.partners > 1:
            return self._rows_with_partners(generator, count)
        rows = []
        for _ in range(count):
            room, lengths = self.row_tokens - int(generator.integers(self.row_tokens // 256 + 1)), []
            while room > 0:
                pair = int(self._abstracts(generator, 2).sum()) + _TEMPLATE_TOKENS
                lengths.append(min(pair, room))
                room -= pair
            rows.append(
                Row(generator.integers(self.architecture.vocabulary, size=sum(lengths)), np.array(lengths))
            )
        return rows

    def pairs_in_a_token(self) -> float:
        """Over many rows, since a few timed ones would tell it badly."""
        if self.partners == 1:
            return 1 / (2 * self.abstract_tokens + _TEMPLATE_TOKENS)
        rows = self.rows(0, _TYPICAL_ROWS)
        return sum(len(row.lengths) for row in rows) / sum(len(row.tokens) for row in rows)

    def _abstracts(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.lognormal(
            _LOG_MEAN + math.log(self.abstract_tokens / ABSTRACT_TOKENS), _LOG_DEVIATION, count
        )

    def _rows_with_partners(self, generator: np.random.Generator, count: int) -> list[Row]:
        """Every first paper has all its partners, and `build`'s own packer makes the rows."""
        groups_in_a_row = math.ceil(self.row_tokens / (self.partners * self.abstract_tokens))
        groups = 4 * max(count, _TYPICAL_ROWS) * groups_in_a_row
        firsts = np.arange(groups, dtype=np.int32).repeat(self.partners)
        first_papers = self._abstracts(generator, groups).round().astype(np.int32)
        beginnings = first_papers[firsts] + _SHARED_TEMPLATE_TOKENS
        own = self._abstracts(generator, len(firsts)).round() + _TEMPLATE_TOKENS - _SHARED_TEMPLATE_TOKENS
        whole = np.minimum(beginnings + own, self.row_tokens).astype(np.int32)
        in_order = np.arange(len(firsts), dtype=np.uint32)
        order, bounds, borrowed = pack_groups(
            whole, beginnings, firsts, in_order, self.partners, self.row_tokens, 0
        )
        lengths, vocabulary = whole[order] - borrowed, self.architecture.vocabulary
        parts = (slice(*ends) for ends in itertools.pairwise(bounds[: count + 1]))
        return [
            Row(
                generator.integers(vocabulary, size=lengths[part].sum()),
                lengths[part],
                borrowed=borrowed[part],
            )
            for part in parts
        ]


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
