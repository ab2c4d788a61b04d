"""Hugging Face's tokenizers library, which says which ids are right.

A process of its own may run this module, and it starts sooner for importing so little.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers

from cite_megatron.workers import open_processes

# Smaller rules load about as fast as a process starts.
_APART_FROM_BYTES = 2 << 20


@dataclass(frozen=True)
class Reference:
    """Adds no special token. Each process loads the rules once."""

    rules: Path
    fingerprint: str  # a dataset that is built anew has other rules under the same name
    process: Executor | None = None  # that answers in place of this one

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def library(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_file(str(self.rules))

    def ids(self, texts: list[str]) -> list[list[int]]:
        return self._ask(_ids, texts)

    def offsets(self, texts: list[str]) -> list[list[tuple[int, int]]]:
        """The characters that each token holds, as (start, stop)."""
        return self._ask(_offsets, texts)

    @contextmanager
    def loading(self, workers: int) -> Iterator["Reference"]:
        """Loading holds the GIL, so large rules load in a process of their own while the block goes on."""
        if workers == 1 or self.rules.stat().st_size < _APART_FROM_BYTES:
            yield self
            return
        with open_processes(1, _ids, (self, [])) as process:
            process.submit(int)  # it starts with its first task
            yield replace(self, process=process)

    def _ask(self, question: Callable[["Reference", list[str]], Any], texts: list[str]) -> Any:
        if self.process is None:
            return question(self, texts)
        return self.process.submit(question, replace(self, process=None), texts).result()


def _ids(reference: Reference, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in reference.library().encode_batch_fast(texts, add_special_tokens=False)]


def _offsets(reference: Reference, texts: list[str]) -> list[list[tuple[int, int]]]:
    return [each.offsets for each in reference.library().encode_batch(texts, add_special_tokens=False)]
