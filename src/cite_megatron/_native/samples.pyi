from collections.abc import Sequence

import numpy as np

POOL_SHIFT: int

def sample_edges(
    offsets: np.ndarray,
    targets: np.ndarray,
    allowed: np.ndarray,
    count: int,
    damping: float,
    seed: int,
    threads: int,
) -> np.ndarray: ...
def sample_non_edges(
    offsets: np.ndarray,
    targets: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    count: int,
    seed: int,
    threads: int,
) -> np.ndarray: ...
def sample_stars(
    offsets: np.ndarray,
    targets: np.ndarray,
    allowed: np.ndarray,
    count: int,
    size: int,
    seed: int,
    threads: int,
) -> np.ndarray: ...
def sample_strangers(
    offsets: np.ndarray, targets: np.ndarray, firsts: np.ndarray, papers: np.ndarray, seed: int
) -> np.ndarray: ...
def extend_walks(
    offsets: np.ndarray,
    targets: np.ndarray,
    allowed: np.ndarray,
    pairs: np.ndarray,
    length: int,
    seed: int,
    threads: int,
    /,
) -> np.ndarray: ...
def extend_unlinked(
    offsets: np.ndarray,
    targets: np.ndarray,
    papers: np.ndarray,
    pairs: np.ndarray,
    length: int,
    seed: int,
    threads: int,
    /,
) -> np.ndarray: ...
def outer_seams(bounds: np.ndarray, data: np.ndarray) -> np.ndarray: ...
def cut_sizes(bounds: np.ndarray, data: np.ndarray, limits: np.ndarray) -> np.ndarray: ...
def beyond_ascii(data: np.ndarray) -> np.ndarray: ...
def first_words(bounds: np.ndarray, data: np.ndarray, words: int) -> np.ndarray: ...
def pack_rows(lengths: np.ndarray, row_tokens: int, seed: int) -> tuple[np.ndarray, np.ndarray]: ...
def pack_groups(
    lengths: np.ndarray,
    beginnings: np.ndarray,
    firsts: np.ndarray,
    order: np.ndarray,
    partners: int,
    row_tokens: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...

class Splicer:
    def __init__(
        self, pools: Sequence[np.ndarray], token_bytes: int, addresses: np.ndarray, lengths: np.ndarray
    ) -> None: ...
    def splice(
        self, samples: np.ndarray, output: np.ndarray, threads: int, skipped: np.ndarray | None = None
    ) -> int: ...
    def common_starts(self, other: Splicer, others: np.ndarray) -> np.ndarray: ...
