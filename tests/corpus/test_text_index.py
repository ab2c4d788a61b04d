"""Texts copied through a shard's index are those that a Parquet reader finds."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cite_megatron.corpus import files
from cite_megatron.corpus.batches import PAPER_SCHEMA
from cite_megatron.corpus.files import INDEXED, copy_indexed
from cite_megatron.corpus.store import Shard
from cite_megatron.errors import CiteMegatronError


def write_shard(path, texts, count):
    rows = [
        {"id": str(n), "text": texts[n % len(texts)], "title": texts[n // 2 % len(texts)], "mesh": ["a"]}
        for n in range(count + 3)
    ]
    table = pa.Table.from_pylist(rows, PAPER_SCHEMA)[3:]
    return Shard(path, 0, count, files.write_papers(table, path)), table


@given(st.lists(st.text("a1β\0\4", max_size=6), min_size=1), st.integers(1, 600), st.randoms())
def test_any_rows_of_any_texts(tmp_path_factory, texts, count, rng):
    shard, table = write_shard(tmp_path_factory.getbasetemp() / "shard.parquet", texts, count)
    assert pq.read_table(shard.path, page_checksum_verification=True).to_pylist() == table.to_pylist()
    rows = np.array(rng.choices(range(count), k=9))
    assert copy_indexed(shard.path, count, rows, INDEXED) == table.select(INDEXED).take(rows)


def test_a_row_group_of_several_pages(tmp_path):
    shard, table = write_shard(tmp_path / "shard.parquet", ["long " * 20_000, "short", ""], 300)
    assert shard.take(np.arange(300), ["text", "title"]) == table.select(["text", "title"])


def test_a_changed_byte_never_gives_another_text(tmp_path):
    shard, table = write_shard(tmp_path / "shard.parquet", ["first text", "the second"], 3)
    sound, refused = shard.path.read_bytes(), 0
    for at in range(sound.index(b"CMTEXT01") + 8):
        shard.path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            assert shard.take(np.arange(3), INDEXED) == table.select(INDEXED)
        except CiteMegatronError as error:
            refused += "shard.parquet: missing or damaged" in str(error)
    assert refused >= 16 * 3 * len(INDEXED)


@pytest.mark.parametrize("content", [b"", b"PAR1", b"\xff" * 40])
def test_a_file_that_is_no_shard(tmp_path, content):
    (tmp_path / "shard").write_bytes(content)
    with pytest.raises(CiteMegatronError, match="missing or damaged"):
        Shard(tmp_path / "shard", 0, 5, "").take(np.arange(2), ["text"])
