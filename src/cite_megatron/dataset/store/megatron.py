"""Megatron's .bin and .idx files. A Megatron sequence is one sample, and a document is one packed row.

Samples of 3, 2 and 4 two-byte tokens, in rows of 5, have lengths [3, 2, 4], byte offsets [0, 6, 10] and row
bounds [0, 2, 3]. The .bin is their nine tokens, with no padding.
"""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cite_megatron.errors import DamagedError
from cite_megatron.folders.durable import naming

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_DTYPES: dict[int, np.dtype] = {4: np.dtype("<i4"), 8: np.dtype("<u2")}


@dataclass(frozen=True)
class Index:
    dtype: np.dtype
    lengths: np.ndarray  # tokens in each sample
    bounds: np.ndarray  # the first sample of each row, then the number of samples

    def token_offsets(self) -> np.ndarray:
        """Where each sample begins, then where the last one ends."""
        return np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    def write(self, file: Path) -> None:
        code = next(code for code, dtype in _DTYPES.items() if dtype == self.dtype)
        with naming(file), file.open("wb") as stream:
            stream.write(_HEADER.pack(_MAGIC, 1, code, len(self.lengths), len(self.bounds)))
            stream.write(self.lengths.astype("<i4", copy=False).data)
            stream.write((self.token_offsets()[:-1] * self.dtype.itemsize).astype("<i8", copy=False).data)
            stream.write(self.bounds.astype("<i8", copy=False).data)

    @classmethod
    def read(cls, file: Path) -> "Index":
        data = file.read_bytes()
        damaged = DamagedError(f"{file}: damaged; build the dataset again")
        if len(data) < _HEADER.size:
            raise damaged
        magic, version, code, samples, bounds = _HEADER.unpack_from(data)
        size = _HEADER.size + 12 * samples + 8 * bounds
        if (magic, version, size) != (_MAGIC, 1, len(data)) or code not in _DTYPES:
            raise damaged
        return cls(
            _DTYPES[code],
            np.frombuffer(data, "<i4", samples, _HEADER.size),
            np.frombuffer(data, "<i8", bounds, _HEADER.size + 12 * samples),
        )
