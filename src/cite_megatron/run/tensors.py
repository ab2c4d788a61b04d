"""Writes and reads tensors in the files of a megatron-core distributed checkpoint, which are torch's.

Each rank saves the pieces that it owns, straight from the optimizer, under the keys `weights.NAME`,
`exp_avg.NAME` and `exp_avg_sq.NAME`, where NAME is a Hugging Face tensor. No tensor is gathered, and the
result does not depend on the layout, the backend or the kind of optimizer that wrote it.

torch's own writer keeps a host copy of every tensor until it has written the last, and its reader gives the
index, `.metadata`, to plain pickle, which would call whatever the file names. These do neither.
"""

import json
import math
import pickle
import stat
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from cite_megatron.errors import DamagedError, UnsupportedError, one_line
from cite_megatron.folders.digests import checksum, new_checksum
from cite_megatron.folders.files import naming, sync
from cite_megatron.processes import Processes

_INDEX, _COMMON_STATE, _FORMAT = ".metadata", "common.pt", "metadata.json"
_INDEX_PARTS = {
    "torch": {"Size", "float32", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True)
class Piece:
    """A rectangle of the stored tensor `key`."""

    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    values: torch.Tensor
    stored_type: torch.dtype

    @classmethod
    def whole(cls, key: str, values: torch.Tensor) -> "Piece":
        return cls(key, tuple(values.shape), (0,) * values.ndim, values, values.dtype)

    @property
    def stored_bytes(self) -> int:
        return self.values.numel() * self.stored_type.itemsize

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offset), self.values.shape)

    def on_host(self, copy: bool = False) -> "Piece":
        """In its stored type, and in memory of its own, since torch saves all that a view looks into."""
        copy = copy or self.values.untyped_storage().nbytes() != self.values.nbytes
        return replace(self, values=self.values.to("cpu", self.stored_type, copy=copy))


def first_not_finite(tensors: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """The name of the first that holds a NaN or an infinity. It copies none, and waits for a device once."""
    bounds = [(name, bound.float()) for name, each in tensors if each.numel() for bound in each.aminmax()]
    values = torch.stack([bound for _, bound in bounds]).tolist() if bounds else []
    return next(
        (name for (name, _), value in zip(bounds, values, strict=True) if not math.isfinite(value)), None
    )


def write_safetensors(file: Path, tensors: dict[str, torch.Tensor]) -> None:
    file.touch()
    mode = stat.S_IMODE(file.stat().st_mode)
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # it turns the system's errors into text
        raise UnsupportedError(f"{file}: {error}; free some space and run the same command again") from None
    file.chmod(mode)  # safetensors makes its file private, and a model is read by others too


def file_names(ranks: int) -> list[str]:
    """All that `write_pieces` may leave in its folder."""
    return [*map(_rank_file, range(ranks)), _INDEX, f"{_INDEX}.tmp", _COMMON_STATE, _FORMAT]


def write_pieces(folder: Path, pieces: Sequence[Piece], processes: Processes) -> dict[str, str]:
    """Every rank calls this with its own pieces. Returns the checksum of each file."""
    in_order = [piece for group in _by_key(pieces).values() for piece in group]
    shares = processes.each(lambda: _write_share(folder / _rank_file(processes.rank), in_order, {}))
    checksums = processes.first(lambda: _write_index(folder, shares))
    checksums |= {_rank_file(rank): share.checksum for rank, share in enumerate(shares)}
    return dict(sorted(checksums.items()))


def write_whole(folder: Path, pieces: Iterable[Piece], objects: Mapping[str, Any]) -> None:
    """From one process, which holds one piece at a time. `objects` are stored beside the tensors."""
    _write_index(folder, [_write_share(folder / _rank_file(0), pieces, objects)])


def read_pieces(folder: Path, pieces: Iterable[Piece]) -> None:
    """Fills the pieces in place. It needs no other process, whichever layout wrote the checkpoint."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({}, storage_reader=_Reader(folder), planner=_PieceLoader(pieces), no_dist=True)
    except dcp.CheckpointException as error:
        cause, _trace = next(iter(error.failures.values()))
        raise DamagedError(f"{folder}: damaged ({one_line(cause)}); remove it and train again") from None


def _by_key(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    grouped: dict[str, list[Piece]] = {}
    for piece in pieces:
        grouped.setdefault(piece.key, []).append(piece)
    return grouped


def _rank_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


@dataclass(frozen=True)
class _RankFile:
    items: list[WriteItem]
    places: list[WriteResult]
    checksum: str


class _Stream:
    """Takes a checksum of what it is given to write, against which the file can be read back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum, self.flush = file, new_checksum(), file.flush
        self._fault: OSError | None = None

    def write(self, content: bytes) -> int:
        self.checksum.update(content)
        try:
            return self._file.write(content)
        except OSError as error:
            self._fault = error
            raise

    def save(self, value: Any) -> tuple[int, int]:
        """Returns its start and its size."""
        start = self._file.tell()
        try:
            torch.save(value, self)  # type: ignore[arg-type]
        except RuntimeError as error:  # after a failed write, torch fails again in closing its archive
            raise self._fault or error from None
        return start, self._file.tell() - start


def _write_share(file: Path, pieces: Iterable[Piece], objects: Mapping[str, Any]) -> _RankFile:
    items, places = [], []
    with naming(file), file.open("wb") as opened:
        stream = _Stream(opened)

        def add(item: WriteItem, value: Any) -> None:
            start, size = stream.save(value)
            items.append(item)
            places.append(WriteResult(item.index, size, _StorageInfo(file.name, start, size)))

        for key, value in objects.items():
            add(WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO), value)
        for piece in pieces:
            layout = TensorWriteData(
                piece.chunk, TensorProperties(piece.stored_type), torch.Size(piece.whole_shape)
            )
            index = MetadataIndex(piece.key, piece.offset)
            add(WriteItem(index, WriteItemType.SHARD, tensor_data=layout), piece.on_host().values)
    sync(file)
    return _RankFile(items, places, stream.checksum.hexdigest())


def _write_index(folder: Path, shares: Sequence[_RankFile]) -> dict[str, str]:
    # The planner also checks that the ranks' pieces neither overlap nor leave a gap.
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    _, index = planner.create_global_plan([dcp.SavePlan(share.items) for share in shares])
    backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    backends |= {"common_backend": "torch", "common_backend_version": 1}
    with naming(folder):
        _Writer(folder).finish(index, [share.places for share in shares])
        (folder / _FORMAT).write_text(json.dumps(backends))
        with (folder / _COMMON_STATE).open("wb") as common:
            _Stream(common).save({})  # megatron's loader asks for this file, and ours never does
    return {name: checksum(folder / name) for name in (_INDEX, _COMMON_STATE, _FORMAT)}


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leaves out the path and the random id, so that the same state gives the same bytes."""


class _PieceLoader(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = _by_key(pieces)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, pieces in self._pieces.items():
            stored = self.metadata.state_dict_metadata.get(key)
            if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != pieces[0].whole_shape:
                raise ValueError(f"it has no {key} of shape {pieces[0].whole_shape}")
            items += create_read_items_for_chunk_list(key, stored, [piece.chunk for piece in pieces])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        assert index.index is not None
        return self._pieces[index.fqn][index.index].values


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with (Path(self.path) / _INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which is never loaded")
        return super().find_class(module, name)
