"""Has transformers' own module read a micro-batch so that no sample sees another, and proves that it does.

Positions that restart keep packed samples apart in attention, and not in a convolution, a Mamba layer or
linear attention. So nothing is assumed: each way is compared with the samples alone before it is used.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel

from cite_megatron.errors import UnsupportedError, one_line
from cite_megatron.model.attend import attend_within_samples
from cite_megatron.model.batch import MicroBatch, Row, pack
from cite_megatron.model.execution import Execution
from cite_megatron.pretrained.network import Network

PACKED, PADDED, ALONE = "packed rows", "padded batches of like lengths", "one sample at a time"

_LIKE_LENGTHS = 0.85  # the shortest sample of a padded batch, against its longest
_PROBE_LENGTHS = (7, 12, 11)
# Of the outputs from those of the samples alone. Only rounding is to be allowed for.
_OUTPUT_LIMITS = {"fp32": 2e-5, "bf16": 0.05}
# Of an output's gradient to a token that it must not see. It is exactly 0 in any precision, except where a
# running sum's terms cancel.
_NEIGHBOUR_LIMIT, _FUTURE_LIMIT = 1e-7, 1e-2
_FLASH_HEAD_SIZE = 256


class Reader:
    """`call` takes a batch of tokens, and gives a vector for each token and the balancing loss."""

    def __init__(self, network: Network, module: Any, execution: Execution, call: Callable[..., Any]) -> None:
        self._network, self._embedding, self._execution = network, module.get_input_embeddings(), execution
        self._call, self._config = call, network.text_config
        configs = (each.config for each in module.modules() if isinstance(each, PreTrainedModel))
        self._own_attention = [(config, config._attn_implementation) for config in configs]
        self._longest_shared = longest_with_fixed_rope(self._config)
        self.way = ALONE

    def settle(self, row: Row, row_tokens: int) -> str:
        """Takes the quickest way that passes, and says why the quicker ones do not."""
        probe = Row(np.resize(row.tokens, sum(_PROBE_LENGTHS)), np.array(_PROBE_LENGTHS))
        batches = [pack([each]).to(self._execution.device) for each in (probe, row)]
        self.use(ALONE)
        if fault := self._leak(batches[0]):
            raise UnsupportedError(f"{self._network.source}: not a causal language model, since {fault}")
        expected, faults = [self._outputs(batch) for batch in batches], []
        if row_tokens > self._longest_shared:
            faults.append(f"in {PACKED}, a long sample would change the RoPE of all")
        for way in (PADDED,) if faults else (PACKED, PADDED):
            self.use(way)
            try:
                fault = self._leak(batches[0]) or self._difference(batches, expected)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # of any kind, from a model that does not take the bounds
                fault = f"{type(error).__name__}: {one_line(error)}"
            if not fault:
                break
            faults.append(f"in {way}, {fault}")
        else:
            self.use(ALONE)
        return self.way + (f" ({'; '.join(faults)})" if faults else "")

    def use(self, way: str) -> None:
        self.way = way
        for config, own in self._own_attention:
            config._attn_implementation = "packed" if way == PACKED else own

    def read(self, batch: MicroBatch) -> tuple[torch.Tensor, Any]:
        """The vector of each token, and the balancing loss as a mean over the tokens."""
        if self.way == PACKED:
            return self._read_packed(batch)
        samples = batch.tokens.split(batch.lengths)
        outputs: list[Any] = [None] * len(samples)
        balancing = 0.0
        for group in self._groups(batch.lengths):
            tokens = [samples[number] for number in group]
            mask = pad_sequence([torch.ones_like(each) for each in tokens], batch_first=True)
            vectors, loss = self._call(pad_sequence(tokens, batch_first=True), attention_mask=mask)
            balancing = balancing + loss * sum(map(len, tokens)) / len(batch.tokens)
            for number, padded in zip(group, vectors, strict=True):
                outputs[number] = padded[: batch.lengths[number]]
        return torch.cat(outputs), balancing

    def _groups(self, lengths: list[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
            longest = lengths[groups[-1][0]] if groups else 0
            if (
                self.way == PADDED
                and _LIKE_LENGTHS * longest <= lengths[number] <= longest <= self._longest_shared
            ):
                groups[-1].append(number)
            else:
                groups.append([number])
        return groups

    def _read_packed(self, batch: MicroBatch) -> tuple[torch.Tensor, Any]:
        windows: set[int | None] = set()
        vectors, balancing = self._call(
            batch.tokens[None],
            position_ids=batch.positions[None],
            # The names under which transformers hands the bounds on to causal-conv1d, mamba-ssm and fla.
            seq_idx=((batch.positions == 0).cumsum(0) - 1).int()[None],
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.bounds),
            **dict.fromkeys(("max_length_q", "max_length_k"), max(batch.lengths)),
            packing=(self._execution.attention, batch, windows),
        )
        if _masked_span(self._config) not in (None, *windows):
            raise UnsupportedError("it limits attention by a mask alone")
        return vectors[0], balancing

    @torch.no_grad()
    def _outputs(self, batch: MicroBatch) -> torch.Tensor:
        return self.read(batch)[0][:, :4096].float()  # of logits, that many are enough

    def _difference(self, batches: list[MicroBatch], expected: list[torch.Tensor]) -> str | None:
        for batch, alone in zip(batches, expected, strict=True):
            errors = (self._outputs(batch) - alone).norm(dim=1) / alone.norm(dim=1).clamp(min=1e-12)
            if not (error := errors.mean().item()) <= _OUTPUT_LIMITS[self._execution.precision]:
                return f"its outputs are {error:.3%} from those of the samples alone"
        return None

    def _leak(self, probe: MicroBatch) -> str | None:
        """Follows the gradient from the first half of the middle sample back to every token.

        Unlike a comparison of values, this is as sharp in BF16 as in fp32.
        """
        nudges = []

        def nudge(_embedding: Any, _tokens: Any, vectors: torch.Tensor) -> torch.Tensor:
            nudges.append(torch.zeros_like(vectors, requires_grad=True))
            return vectors + nudges[-1]

        with self._embedding.register_forward_hook(nudge), torch.enable_grad():
            first, middle, _ = _PROBE_LENGTHS
            watched = self.read(probe)[0][first : first + middle // 2].float()
            pattern = torch.arange(watched.numel(), device=watched.device).view_as(watched).sin()
            gradients = torch.autograd.grad((watched * pattern).sum(), nudges, materialize_grads=True)
        # In every way but packed rows, the middle sample is the longest and so comes first.
        sizes = torch.cat([each.float().abs().sum(-1).flatten() for each in gradients]).tolist()
        start = first if self.way == PACKED else 0
        own, future = sizes[start : start + middle // 2], sizes[start + middle // 2 : start + middle]
        if not sum(sizes[:start] + sizes[start + middle :]) <= _NEIGHBOUR_LIMIT * sum(own):
            return "a sample sees its neighbours"
        return None if sum(future) <= _FUTURE_LIMIT * sum(own) else "a token sees those that follow it"


def longest_with_fixed_rope(config: Any) -> float:
    """Past this length, transformers changes the frequencies for everything in the same batch."""
    given = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for rope in [each for each in given.values() if isinstance(each, dict)] or [given]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


def _masked_span(config: Any) -> int | None:
    """The window or chunk that the model's own masks would set for some layer."""
    kinds = getattr(config, "layer_types", None) or ("sliding_attention",)
    if "chunked_attention" in kinds:
        return config.attention_chunk_size
    return getattr(config, "sliding_window", None) or None if "sliding_attention" in kinds else None


def _packed_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *, packing: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """In transformers' form: [1, heads, tokens, size] in, and [1, tokens, heads, size] out."""
    kernel, batch, windows = packing
    windows.add(window := options.get("sliding_window"))
    if attention_mask is not None:
        raise UnsupportedError("its attention has a mask of its own")
    if options.get("softcap") or options.get("s_aux") is not None:  # which torch's kernels lack
        eager, parts = sys.modules[type(module).__module__].eager_attention_forward, []
        for sample in zip(*(each.split(batch.lengths, 2) for each in (query, key, value)), strict=True):
            seen = query.new_ones((sample[0].shape[2],) * 2, dtype=torch.bool).tril()
            seen = seen.triu(1 - window) if window else seen
            hidden = query.new_zeros(seen.shape).masked_fill(~seen, -math.inf)
            parts.append(eager(module, *sample, hidden[None, None], **options)[0])
        return torch.cat(parts, 1), None
    if not query.shape[-1] == value.shape[-1] <= _FLASH_HEAD_SIZE or query.shape[-1] % 8:
        kernel = "sdpa"
    heads = tuple(each[0].transpose(0, 1) for each in (query, key, value))
    return attend_within_samples(kernel, heads, batch, window, options.get("scaling"))[None], None


AttentionInterface.register("packed", _packed_attention)
