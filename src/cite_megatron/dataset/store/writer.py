"""Fills a dataset folder: packed rows, the files beside them, and a manifest with every checksum."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cite_megatron._native.samples import Splicer, pack_rows
from cite_megatron.dataset.store.reader import BORROWED, HELDOUT, Index, stem
from cite_megatron.dataset.tokens.texts import Layout, Pools, Runs
from cite_megatron.dataset.tokens.tokenizer import RULES, Tokenizer, load_tokenizer
from cite_megatron.errors import InputError
from cite_megatron.folders.digests import checksum, fingerprint, new_checksum
from cite_megatron.folders.files import naming
from cite_megatron.folders.results import staged, write_sealed

# Small enough to stay in the processor's cache from splicing to writing.
_BLOCK_BYTES = 2 << 20
_IN_FLIGHT_BYTES = 128 << 20


class DatasetWriter:
    """Different arms may be written from different threads."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, row_tokens: int, seed: int) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.row_tokens = row_tokens
        self.seed = seed
        self.counts: dict[str, dict[str, Any]] = {}
        self._checksums: dict[str, str] = {}

    def write_rows(
        self,
        name: str,
        pools: Pools,
        samples: Runs,
        threads: int = 1,
        advance: Callable[[int], None] = lambda samples: None,
        layout: Layout | None = None,
    ) -> np.ndarray:
        """Packs the samples unless they have a `layout`, and returns which is at each place."""
        lengths = samples.sample_lengths()
        layout = layout or Layout(*pack_rows(lengths, self.row_tokens, self.seed))
        order, lengths = layout.order, lengths[layout.order]
        longest = int(lengths.max())
        if layout.borrowed is not None:
            lengths -= layout.borrowed
            self.write_numbers(f"{name}.{BORROWED}", layout.borrowed)
        index = Index(self.tokenizer.dtype, lengths, layout.bounds)
        index.write(self.path(f"{name}.idx"))
        self._checksums[f"{name}.bin"] = write_tokens(
            self.path(f"{name}.bin"), pools.splicer(samples), layout, index, threads, advance
        )
        tokens, rows = int(index.lengths.sum(dtype=np.int64)), len(index.bounds) - 1
        self.counts[name] = {
            "samples": len(order),
            "tokens": tokens,
            "rows": rows,
            "fill": round(tokens / (rows * self.row_tokens), 6),
            "longest_sample": longest,
        }
        if layout.borrowed is not None:
            self.counts[name]["groups"] = int(np.count_nonzero(layout.borrowed == 0))
            self.counts[name]["borrowed_tokens"] = int(layout.borrowed.sum(dtype=np.int64))
        return order

    def write_lists(self, name: str, samples: Sequence[Sequence[int]]) -> np.ndarray:
        """As `write_rows`, from ids."""
        pools = Pools(self.tokenizer.dtype)
        return self.write_rows(name, pools, Runs.side_by_side([pools.add_lists(samples)]))

    def write_numbers(self, name: str, numbers: np.ndarray) -> None:
        with naming(file := self.path(name)):
            file.write_bytes(np.ascontiguousarray(numbers, "<i4").data)

    def write_table(self, name: str, table: pa.Table) -> None:
        repetitive = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        with naming(file := self.path(f"{name}.parquet")):
            pq.write_table(table, file, use_dictionary=repetitive, write_statistics=False)

    def path(self, name: str) -> Path:
        file = self.folder / name
        file.parent.mkdir(exist_ok=True)
        return file

    def finish(self, tokenizer_name: str, arms: tuple[str, ...], body: Mapping[str, Any]) -> None:
        shutil.copyfile(self.tokenizer.rules, self.folder / RULES)
        files = {}
        for file in sorted(file for file in self.folder.rglob("*") if file.is_file()):
            name = file.relative_to(self.folder).as_posix()
            files[name] = {
                "bytes": file.stat().st_size,
                "xxh128": self._checksums.get(name) or checksum(file),
            }
        manifest = {
            "fingerprint": fingerprint([files, self.row_tokens, self.tokenizer.fingerprint]),
            "row_tokens": self.row_tokens,
            "dtype": self.tokenizer.dtype.name,
            "tokenizer": {"name": tokenizer_name, **self.tokenizer.facts()},
            "arms": {arm: {**self.counts[arm], HELDOUT: self.counts.get(stem(arm, True))} for arm in arms},
            **body,
            "files": files,
        }
        write_sealed(self.folder, "dataset", manifest)


def write_tokens(
    file: Path,
    splicer: Splicer,
    layout: Layout,
    index: Index,
    threads: int,
    advance: Callable[[int], None],
) -> str:
    """Writes the .bin of the samples, and returns its checksum."""
    offsets = index.token_offsets()
    block_tokens = threads * _BLOCK_BYTES // index.dtype.itemsize
    starts = np.unique(np.searchsorted(offsets, np.arange(0, offsets[-1], block_tokens)))
    buffer = np.empty((block_tokens + index.lengths.max()) * index.dtype.itemsize, np.uint8)
    digest = new_checksum()
    with naming(file), file.open("wb") as stream:
        for number, part in enumerate(map(slice, starts, [*starts[1:], None])):
            samples, skipped = layout.order[part], None if layout.borrowed is None else layout.borrowed[part]
            block = buffer[: splicer.splice(samples, buffer, threads, skipped)].data
            digest.update(block)
            stream.write(block)
            if number % 8 == 7:
                let_go(stream)
            advance(len(samples))
    return digest.hexdigest()


def let_go(stream: BinaryIO) -> None:
    """Sends what was just written on its way to the disk, and frees the memory of what has arrived.

    Otherwise the output pushes the token cache out of memory, and all waiting for the disk comes at the end.
    """
    if hasattr(os, "posix_fadvise"):  # macOS lacks it
        os.posix_fadvise(stream.fileno(), max(0, stream.tell() - _IN_FLIGHT_BYTES), 0, os.POSIX_FADV_DONTNEED)


def write_token_dataset(
    output: str | Path,
    arm: str,
    samples: Sequence[Sequence[int]],
    *,
    tokenizer: str | Path,
    row_tokens: int,
    loss_starts: Sequence[int] | None = None,
    seed: int = 0,
    source: Mapping[str, Any],
) -> None:
    """Packs samples, as they are, into a dataset of one arm. `source` goes into the manifest."""
    if len(samples) == 0:
        raise InputError(f"{output}: there are no samples to write")
    loaded = load_tokenizer(tokenizer)
    with staged(Path(output), "dataset") as folder:
        writer = DatasetWriter(folder, loaded, row_tokens, seed)
        order = writer.write_lists(arm, samples)
        if loss_starts is not None:
            writer.write_numbers(f"{arm}.loss_starts", np.asarray(loss_starts)[order])
        writer.finish(str(tokenizer), (arm,), {"source": dict(source), "excluded": None})
