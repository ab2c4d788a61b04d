"""The log-likelihoods of the ends of token sequences, without reading the same tokens twice."""

import copy
import inspect
import os
from collections.abc import Iterator, Sequence
from itertools import compress, groupby
from typing import Any, NamedTuple

import torch

from cite_megatron.errors import InputError
from cite_megatron.pretrained.architecture import FAMILIES, MULTIMODAL


class Ending(NamedTuple):
    """Asks for the log-likelihood of each of the last `scored` tokens."""

    tokens: list[int]
    scored: int


class Likelihoods:
    def __init__(self, network: Any, context_tokens: int, batch_tokens: int | None) -> None:
        self._network, self._context_tokens, self._batch_tokens = network, context_tokens, batch_tokens or 0
        # LongRoPE changes every position's frequencies once a forward pass is longer than this.
        self._switch = getattr(network.config, "original_max_position_embeddings", None) or 0
        # Other models may have a recurrent state, which padding or a continued cache can silently upset.
        self._plain = network.config.model_type not in FAMILIES | MULTIMODAL
        # transformers has renamed this argument and output between the releases that are supported.
        self._arguments = inspect.signature(network.forward).parameters
        self._cache_name = "cache" if "cache" in self._arguments else "past_key_values"

    def overflows(self, tokens: Sequence[int]) -> bool:
        return len(tokens) > self._context_tokens + 1

    def require_fit(self, scored: int) -> None:
        if scored > self._context_tokens:
            raise InputError(
                f"a text of {scored} tokens does not fit the model's context of {self._context_tokens}; "
                "choose other tasks"
            )

    @torch.inference_mode()
    def of(self, groups: Sequence[Sequence[Ending]]) -> list[list[torch.Tensor]]:
        """The endings of a group share their start, as a question's choices do. Long ones lose that start."""
        self.require_fit(max(ending.scored for group in groups for ending in group))
        kept = self._context_tokens + 1
        groups = [[Ending(tokens[-kept:], scored) for tokens, scored in group] for group in groups]
        fits = [
            self._plain or sum(map(len, set(map(_inputs, group)))) <= self._batch_tokens for group in groups
        ]
        batched = iter(self._in_batches([each for group in compress(groups, fits) for each in group]))
        return [
            [next(batched) for _ in group] if fit else self._after_shared_start(group)
            for group, fit in zip(groups, fits, strict=True)
        ]

    def _in_batches(self, endings: list[Ending]) -> list[torch.Tensor]:
        """Choices of one token have the same inputs, and so take one row."""
        askers: dict[tuple[int, ...], list[int]] = {}
        for number, ending in enumerate(endings):
            askers.setdefault(_inputs(ending), []).append(number)
        found = {}
        for batch in self._batches(sorted(askers, key=len, reverse=True)):
            logits = self._padded(
                batch, max(endings[number].scored for row in batch for number in askers[row])
            )
            for row, row_logits in zip(batch, logits, strict=True):
                log_probabilities = row_logits.float().log_softmax(-1)
                for number in askers[row]:
                    tokens, scored = endings[number]
                    found[number] = _picked(log_probabilities[-scored:], tokens[-scored:])
        return [found[number] for number in range(len(endings))]

    def _batches(self, longest_first: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
        """The rows of a plain model's batch have one length, and so need no padding."""
        for _, alike in groupby(longest_first, len if self._plain else lambda row: len(row) > self._switch):
            rows = list(alike)
            while rows:
                count = max(1, self._batch_tokens // len(rows[0]))
                yield rows[:count]
                del rows[:count]

    def _padded(self, rows: list[tuple[int, ...]], last: int) -> torch.Tensor:
        """Logits at the `last` positions. Padding is on the left, so that every row ends there."""
        width, device = len(rows[0]), self._network.device
        inputs = torch.tensor([(0,) * (width - len(row)) + row for row in rows], device=device)
        padding = torch.tensor([[width - len(row)] for row in rows], device=device)
        positions = torch.arange(width, device=device) - padding
        placed = {"attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(min=0)}
        kept = {"logits_to_keep": last} if "logits_to_keep" in self._arguments else {}
        output = self._network(inputs, use_cache=False, **kept, **({} if self._plain else placed))
        return output.logits[:, -last:]

    def _after_shared_start(self, group: Sequence[Ending]) -> list[torch.Tensor]:
        shared = len(os.path.commonprefix([tokens[:-1] for tokens, _ in group]))
        if shared <= self._switch < max(len(tokens) for tokens, _ in group) - 1:
            shared = 0
        first_scored = min(len(tokens) - scored - 1 for tokens, scored in group)
        head, cache = self._continue(group[0].tokens[:shared], shared - first_scored, None)
        found = []
        for tokens, scored in group:
            own = tokens[shared:-1]
            rest, _ = self._continue(own, scored, copy.deepcopy(cache) if own else None)
            targets, in_head = tokens[-scored:], scored - len(rest)
            parts = _picked(head[len(head) - in_head :], targets[:in_head]), _picked(rest, targets[in_head:])
            found.append(torch.cat(parts))
        return found

    def _continue(self, tokens: list[int], last: int, cache: Any) -> tuple[torch.Tensor, Any]:
        """Log-probabilities at no more than the `last` positions, and the key-value cache after them."""
        if not tokens:
            return torch.empty(0, 1, device=self._network.device), cache
        last = max(1, min(last, len(tokens)))
        inputs = torch.tensor([tokens], device=self._network.device)
        output = self._network(inputs, use_cache=True, logits_to_keep=last, **{self._cache_name: cache})
        return output.logits[0, -last:].float().log_softmax(-1), output[self._cache_name]


def _inputs(ending: Ending) -> tuple[int, ...]:
    """Position p predicts token p + 1, so the last token is never an input."""
    return tuple(ending.tokens[:-1])


def _picked(log_probabilities: torch.Tensor, targets: list[int]) -> torch.Tensor:
    ids = torch.tensor(targets, dtype=torch.long, device=log_probabilities.device)
    return log_probabilities.gather(1, ids[:, None])[:, 0].double()
