import numpy as np
from numpy.typing import NDArray

from cite_megatron.errors import InputError

_Column = tuple[NDArray[np.int64], NDArray[np.uint8]]
_Papers = NDArray[np.uint32]

class TooDenseError(InputError): ...

class TermVectors:
    def __init__(self, papers: int, terms_per_paper: int, heading_weight: float, /) -> None: ...
    def count(self, texts: _Column, headings: _Column, threads: int, /) -> None: ...
    def add(self, first_paper: int, texts: _Column, headings: _Column, threads: int, /) -> None: ...
    def similarities(self, pairs: _Papers, threads: int, /) -> NDArray[np.float32]: ...
    def match(
        self,
        offsets: NDArray[np.int64],
        targets: _Papers,
        linked: _Papers,
        allowed: _Papers,
        avoided: _Papers,
        seed: int,
        tolerance: float,
        searches: int,
        threads: int,
        keep_first: bool,
        /,
    ) -> _Papers: ...

class Nearest:
    def __init__(
        self, queries: TermVectors, last_years: NDArray[np.int16], count: int, threads: int, /
    ) -> None: ...
    def offer(
        self, first_paper: int, texts: _Column, headings: _Column, years: NDArray[np.int16], /
    ) -> None: ...
    def of(self, query: int, /) -> tuple[_Papers, NDArray[np.float32]]: ...
