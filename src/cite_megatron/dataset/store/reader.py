"""Opens a dataset folder, and checks each file as it is asked for."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cite_megatron.dataset.template import PLACES, Template
from cite_megatron.dataset.tokens.encoder import label_shifts
from cite_megatron.dataset.tokens.tokenizer import RULES, Tokenizer
from cite_megatron.errors import DamagedError, InputError, UnsupportedError
from cite_megatron.folders.digests import checksum
from cite_megatron.folders.files import naming
from cite_megatron.folders.results import read_sealed

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_MAGIC = b"MMIDIDX\0\0"
_DTYPES: dict[int, np.dtype] = {4: np.dtype("<i4"), 8: np.dtype("<u2")}

Item = TypeVar("Item")

# Every rank of a training run opens the dataset, so only one of them reads a larger .bin through.
_ALWAYS_READ_BYTES = 256 << 20

LABEL_SPANS = "label_spans"  # the suffix of the file that `Dataset.label_spans` reads
BORROWED = "borrowed"  # likewise
HELDOUT = "heldout"
WATCHED = "watched"  # the held-out papers that training measures itself on, and that are never scored
HELDOUT_PAPERS = pa.schema({"id": pa.string(), "title": pa.string(), "text": pa.string()})
HELDOUT_EDGES = pa.schema({"citing": pa.int64(), "cited": pa.int64()})
HELDOUT_PAIRS = pa.schema(
    {
        "first": pa.string(),
        "second": pa.string(),
        "first_text": pa.string(),
        "second_text": pa.string(),
        "kind": pa.string(),
        "linked": pa.bool_(),
        "first_cites": pa.bool_(),
        "label": pa.string(),
    }
)
HELDOUT_RANKINGS = pa.schema(
    {"query": pa.string(), **dict.fromkeys(("cited", "others"), pa.list_(pa.int32()))}
)
HELDOUT_CANDIDATES = pa.schema({"id": pa.string(), "text": pa.string(), "citations": pa.int64()})
HELDOUT_TRIALS = pa.schema(
    {
        **dict.fromkeys(("context_ids", "linked_ids", "unlinked_ids"), pa.list_(pa.int32())),
        "linked": pa.bool_(),
    }
)


@dataclass(frozen=True)
class Index:
    """Megatron's .idx file. A Megatron sequence is one sample, and a document is one packed row.

    Samples of 3, 2 and 4 two-byte tokens, in rows of 5, have lengths [3, 2, 4], byte offsets [0, 6, 10] and
    row bounds [0, 2, 3]. The .bin is their nine tokens, with no padding.
    """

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


class WholeSamples:
    """An arm's samples in file order, each with the tokens that it borrows."""

    def __init__(self, tokens: np.ndarray, index: Index, borrowed: np.ndarray | None) -> None:
        self._tokens, self._offsets = np.asarray(tokens), index.token_offsets()
        self._borrowed = np.zeros_like(index.lengths) if borrowed is None else borrowed
        self._leads = np.maximum.accumulate(np.where(self._borrowed == 0, self._offsets[:-1], 0))
        self.lengths = index.lengths + self._borrowed

    def __getitem__(self, number: int) -> np.ndarray:
        own, lead = self._tokens[self._offsets[number] : self._offsets[number + 1]], self._leads[number]
        return np.append(self._tokens[lead : lead + count], own) if (count := self._borrowed[number]) else own


def stem(arm: str, heldout: bool) -> str:
    """The name of an arm's files within the folder, without a suffix."""
    return f"{HELDOUT}/{arm}" if heldout else arm


def in_turn(linked: Iterable[Item], unlinked: Iterable[Item]) -> list[Item]:
    """One of each after another, until either runs out, so that any first few are balanced."""
    return [item for both in zip(linked, unlinked, strict=False) for item in both]


class LabelTrial(NamedTuple):
    """A held-out pair up to its label, and the two ways to go on. Either way fits a row."""

    context_ids: list[int]
    linked_ids: list[int]
    unlinked_ids: list[int]
    linked: bool


@dataclass(frozen=True)
class Dataset:
    path: Path
    manifest: dict[str, Any]
    fingerprint: str
    row_tokens: int
    arms: tuple[str, ...]
    tokenizer: Tokenizer
    template: Template

    @classmethod
    def open(cls, path: str | Path) -> "Dataset":
        path = Path(path)
        manifest = read_sealed(path, "dataset", "build the dataset again")
        return cls(
            path=path,
            manifest=manifest,
            fingerprint=manifest["fingerprint"],
            row_tokens=manifest["row_tokens"],
            arms=tuple(manifest["arms"]),
            tokenizer=Tokenizer.from_facts(path, manifest["tokenizer"]),
            template=Template(**manifest.get("template", {})),
        )

    @property
    def tokenizer_fingerprint(self) -> str:
        return self.tokenizer.fingerprint

    def prefix(self, arm: str, heldout: bool = False) -> Path | None:
        """The path of an arm's .bin and .idx, without the suffix. None if there are no held-out rows."""
        name = self._stem(arm, heldout)
        if f"{name}.idx" not in self.manifest["files"]:
            return None
        self.checked(f"{name}.idx")
        self.checked(f"{name}.bin")
        return self.path / name

    def parts(self) -> list[tuple[str, bool]]:
        """(arm, heldout) for each .bin that there is, the training ones first."""
        return [(arm, heldout) for heldout in (False, True) for arm in self.arms if self.prefix(arm, heldout)]

    def check_all(self) -> None:
        for name in self.manifest["files"]:
            self.checked(name, thorough=True)

    def index(self, arm: str, heldout: bool = False) -> Index:
        return Index.read(self.checked(f"{self._stem(arm, heldout)}.idx"))

    def tokens(self, arm: str, heldout: bool = False) -> np.ndarray:
        """All of an arm's tokens, memory-mapped."""
        return np.memmap(self.checked(f"{self._stem(arm, heldout)}.bin"), self.tokenizer.dtype, "r")

    def loss_starts(self, arm: str, heldout: bool = False) -> np.ndarray | None:
        """For each sample, the index of the first token that is a target. None: all are."""
        return self._numbers(f"{self._stem(arm, heldout)}.loss_starts")

    def borrowed(self, arm: str, heldout: bool = False) -> np.ndarray | None:
        """For each sample, how many tokens go before its stored ones. None: the arm has no partners.

        They are the first of its lead, which is the last sample before it that borrows none.
        """
        return self._numbers(f"{self._stem(arm, heldout)}.{BORROWED}")

    def whole_samples(self, arm: str, heldout: bool = False) -> WholeSamples:
        return WholeSamples(self.tokens(arm, heldout), self.index(arm, heldout), self.borrowed(arm, heldout))

    def label_spans(self, arm: str, heldout: bool = False) -> np.ndarray:
        """[sample, label, (start, stop)]: where the labels lie in each whole sample, in file order."""
        lengths = self.index(arm, heldout).lengths
        if (spans := self._numbers(f"{stem(arm, heldout)}.{LABEL_SPANS}")) is not None:
            return spans.reshape(len(lengths), -1, 2)
        table = f"{stem(arm, heldout)}.parquet"
        columns = pq.read_schema(self.checked(table)).names if table in self.manifest["files"] else []
        if "label" not in columns:
            return np.empty((len(lengths), 0, 2), np.int32)
        labels = pq.read_table(self.path / table, columns=["label"])["label"].combine_chunks()
        sentences, papers = labels.dictionary.to_pylist(), len(set(PLACES) & set(columns))
        if not self.template.sets_apart(papers, sentences):
            raise UnsupportedError(
                f"{self.path}: its labels cannot be told from the text beside them; build it with a space "
                "or a line break between {label} and each paper in the template"
            )
        # Format 1 stores no spans, but a pair's label is the last thing in its sample.
        if papers > 2:
            raise UnsupportedError(
                f"{self.path}: an earlier release built these chains, and did not store where their labels "
                "lie; build them again, or set label_weight=1"
            )
        self.checked(RULES)
        shifts = label_shifts(self.tokenizer.reference, self.template, papers, sentences)
        return lengths[:, None, None] + shifts[labels.indices.to_numpy()]

    def samples(self, arm: str, heldout: bool = False) -> pa.Table | None:
        """The papers and the label of each sample, in file order. None for ready-made samples."""
        name = f"{self._stem(arm, heldout)}.parquet"
        return pq.read_table(self.checked(name)) if name in self.manifest["files"] else None

    def heldout_papers(self) -> pa.Table:
        """The held-out papers that are scored. `text` is whole, and written as the template asks."""
        return (
            self._heldout_table("papers", HELDOUT_PAPERS).select(HELDOUT_PAPERS.names).filter(self._scored())
        )

    def heldout_edges(self) -> np.ndarray:
        """Every citation among the scored papers, as (citing, cited) rows of `heldout_papers`."""
        edges, scored = np.column_stack(self._heldout_table("edges", HELDOUT_EDGES).columns), self._scored()
        return (np.cumsum(scored) - 1)[edges[scored[edges].all(axis=1)]]

    def heldout_pairs(self) -> pa.Table:
        """Pairs of scored papers, of each `kind` (linked, uniform, matched), their texts cut to fit a row."""
        return self._heldout_table("pairs", HELDOUT_PAIRS)

    def heldout_rankings(self) -> pa.Table:
        """For some scored papers, rows of `heldout_candidates` that they cite, and others."""
        return self._heldout_table("rankings", HELDOUT_RANKINGS)

    def heldout_candidates(self) -> pa.Table:
        """Papers that training may hold, each with its `citations` from other such papers."""
        return self._heldout_table("candidates", HELDOUT_CANDIDATES)

    def watched_ids(self) -> pa.ChunkedArray:
        """The papers of the held-out rows and label trials. In format 1 those are the scored ones."""
        papers = self._heldout_table("papers", HELDOUT_PAPERS)
        return papers["id"].filter(papers[WATCHED]) if WATCHED in papers.column_names else papers["id"]

    def heldout_label_trials(self) -> list[LabelTrial]:
        """Of the watched papers."""
        return [LabelTrial(**trial) for trial in self._heldout_table("trials", HELDOUT_TRIALS).to_pylist()]

    def checked(self, name: str, thorough: bool = False) -> Path:
        """A file that agrees with the manifest. A large .bin is read through only if `thorough`."""
        file, expected = self.path / name, self.manifest["files"][name]
        whole = file.is_file() and file.stat().st_size == expected["bytes"]
        if whole and (thorough or file.suffix != ".bin" or expected["bytes"] <= _ALWAYS_READ_BYTES):
            whole = checksum(file) == expected["xxh128"]
        if not whole:
            raise DamagedError(
                f"{file}: missing, or not as the manifest describes it; copy or build the dataset again"
            )
        return file

    def _stem(self, arm: str, heldout: bool) -> str:
        if arm not in self.arms:
            raise InputError(f"{self.path}: has no arm {arm!r}; its arms are {', '.join(self.arms)}")
        return stem(arm, heldout)

    def _numbers(self, name: str) -> np.ndarray | None:
        return np.fromfile(self.checked(name), "<i4") if name in self.manifest["files"] else None

    def _scored(self) -> np.ndarray:
        papers = self._heldout_table("papers", HELDOUT_PAPERS)
        return ~papers[WATCHED].to_numpy() if WATCHED in papers.column_names else np.ones(len(papers), bool)

    def _heldout_table(self, name: str, schema: pa.Schema) -> pa.Table:
        file = f"{HELDOUT}/{name}.parquet"
        return pq.read_table(self.checked(file)) if file in self.manifest["files"] else schema.empty_table()
