"""The log-likelihoods of the ends of token sequences, without reading the same tokens twice."""

import copy
import inspect
import os
from collections.abc import Iterator, Sequence
from itertools import compress, groupby
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from cite_megatron.errors import InputError
from cite_megatron.pretrained.architecture import FAMILIES, MULTIMODAL

_BRANCH_TOKENS = 2048  # in one pass over branches, unless batch_tokens is set
_FULL, _SLIDING = "full_attention", "sliding_attention"


class Ending(NamedTuple):
    """Asks for the log-likelihood of each of the last `scored` tokens."""

    tokens: list[int]
    scored: int


class _Fork(NamedTuple):
    """A group as one row: a stem, and then each ending's own tokens, all at the positions after the stem."""

    tokens: list[int]
    positions: list[int]
    owners: list[int]  # 0 in the stem, and then the ending's number from 1
    predictors: list[list[int]]  # for each ending, where its tokens are predicted, from the row's end

    @classmethod
    def of(cls, group: Sequence[Ending], start: int) -> "_Fork":
        stem = len(group[0].tokens) - group[0].scored
        tokens, positions, owners = group[0].tokens[start:stem], [*range(start, stem)], [0] * (stem - start)
        places = []
        for owner, ending in enumerate(group, 1):
            own = ending.tokens[stem:-1]
            places.append([stem - start - 1, *range(len(tokens), len(tokens) + len(own))])
            tokens += own
            positions += range(stem, stem + len(own))
            owners += [owner] * len(own)
        return cls(tokens, positions, owners, [[at - len(tokens) for at in each] for each in places])


class Likelihoods:
    def __init__(self, network: Any, context_tokens: int, batch_tokens: int | None) -> None:
        self._network, self._context_tokens, self._batch_tokens = network, context_tokens, batch_tokens or 0
        # LongRoPE changes every position's frequencies once a forward pass is longer than this.
        rope = getattr(network.config, "rope_parameters", None) or {}
        self._switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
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

    @torch.inference_mode()
    def of_branches(self, groups: Sequence[Sequence[Ending]]) -> list[list[torch.Tensor]]:
        """As `of`, for groups that all start alike, and whose endings fit and differ only where scored.

        That start is read once. Each group then takes one row, in which an ending sees no other.
        """
        windows = None if self._plain else _windows(self._network.config)
        longest = self._switch or self._context_tokens
        fits = [bool(windows) and all(len(_inputs(each)) <= longest for each in group) for group in groups]
        others = [group for group, fit in zip(groups, fits, strict=True) if not fit]
        slow = iter(self.of(others) if others else ())
        fast = iter(self._forked(list(compress(groups, fits)), windows) if windows and any(fits) else ())
        return [next(fast if fit else slow) for fit in fits]

    def _forked(
        self, groups: list[Sequence[Ending]], windows: dict[str, int | None]
    ) -> list[list[torch.Tensor]]:
        start = list(os.path.commonprefix([tokens[: -scored - 1] for (tokens, scored), *_ in groups]))
        cache = DynamicCache()  # with no config it drops nothing, so only the masks apply the windows
        if start:
            self._masked([_Fork(start, [*range(len(start))], [0] * len(start), [[-1]])], cache, windows)
        forks = [_Fork.of(group, len(start)) for group in groups]
        waiting = sorted(range(len(forks)), key=lambda number: -len(forks[number].tokens))
        found = {}
        while waiting:
            # Each row has a copy of the start's keys and values, so those count too.
            row_tokens = len(start) + len(forks[waiting[0]].tokens)
            count = max(1, (self._batch_tokens or _BRANCH_TOKENS) // row_tokens)
            batch, waiting = waiting[:count], waiting[count:]
            copies = copy.deepcopy(cache)
            copies.batch_repeat_interleave(len(batch))
            logits = self._masked([forks[number] for number in batch], copies, windows)
            for number, row_logits in zip(batch, logits, strict=True):
                found[number] = [
                    _picked(row_logits[places].float().log_softmax(-1), tokens[-scored:])
                    for places, (tokens, scored) in zip(forks[number].predictors, groups[number], strict=True)
                ]
        return [found[number] for number in range(len(forks))]

    def _masked(self, rows: list[_Fork], cache: DynamicCache, windows: dict[str, int | None]) -> torch.Tensor:
        """Logits from the stems' ends on. Padding lies between the cache and a row, and has the owner -1."""
        width, cached, device = len(rows[0].tokens), cache.get_seq_length(), self._network.device

        def padded(lists: Iterator[list[int]], filler: int) -> torch.Tensor:
            return torch.tensor([[filler] * (width - len(each)) + each for each in lists], device=device)

        positions = padded((row.positions for row in rows), 0)
        owners = padded((row.owners for row in rows), -1)
        before = torch.arange(cached, device=device).expand(len(rows), -1)
        key_owners = torch.cat([torch.zeros_like(before), owners], 1)[:, None]
        distances = positions[:, :, None] - torch.cat([before, positions], 1)[:, None]
        seen = (distances >= 0) & ((key_owners == 0) | (key_owners == owners[:, :, None]))
        masks = {}
        for kind, window in windows.items():
            hidden = ~seen | (distances >= window) if window else ~seen
            masks[kind] = hidden[:, None].to(self._network.dtype) * torch.finfo(self._network.dtype).min
        return self._network(
            padded((row.tokens for row in rows), 0),
            attention_mask=masks if len(masks) > 1 else masks[_FULL],
            position_ids=positions,
            use_cache=True,
            logits_to_keep=max(-row.predictors[0][0] for row in rows),
            **{self._cache_name: cache},
        ).logits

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


def _windows(whole: Any) -> dict[str, int | None] | None:
    """How far back each of the masks that transformers takes for this model reaches. None if unknown."""
    config = whole.get_text_config()
    rule = FAMILIES[MULTIMODAL.get(whole.model_type, whole.model_type)].windows
    if rule == "all":
        return {_FULL: config.sliding_window}
    if _SLIDING not in (getattr(config, "layer_types", None) or ()):
        return {_FULL: None}
    return {_FULL: None, _SLIDING: config.sliding_window} if rule == "typed" else None


def _inputs(ending: Ending) -> tuple[int, ...]:
    """Position p predicts token p + 1, so the last token is never an input."""
    return tuple(ending.tokens[:-1])


def _picked(log_probabilities: torch.Tensor, targets: list[int]) -> torch.Tensor:
    ids = torch.tensor(targets, dtype=torch.long, device=log_probabilities.device)
    return log_probabilities.gather(1, ids[:, None])[:, 0].double()
