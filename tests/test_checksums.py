"""A remembered digest is that of the whole file as it is now."""

import os
import time

import pytest
import xxhash

from cite_megatron.folders import digests as checksums
from cite_megatron.folders.cache import trim_cache
from cite_megatron.folders.digests import digest
from cite_megatron.folders.files import files_under

pytestmark = pytest.mark.quick


@pytest.fixture
def file(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(9 << 20))
    return tmp_path / "weights"


@pytest.fixture
def reads(monkeypatch):
    seen, checksum = [], checksums.checksum
    monkeypatch.setattr(checksums, "checksum", lambda file: seen.append(file) or checksum(file))
    return seen


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(checksums, "_SETTLED_NS", -(10**9))


def expected(file):
    return xxhash.xxh3_128_hexdigest(file.read_bytes())


def test_a_file_is_read_once_until_it_changes(file, reads, settled, tmp_path):
    assert [digest(file, tmp_path), digest(file, tmp_path)] == [expected(file)] * 2 and len(reads) == 1
    before = file.stat()
    time.sleep(0.02)
    with file.open("r+b") as stream:
        stream.seek(20_000)
        stream.write(b"x")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(file, tmp_path) == expected(file)
    trim_cache(tmp_path, 0)
    assert not any((tmp_path / "digests").iterdir())


def test_a_file_that_could_change_again_within_the_clocks_tick_is_not_remembered(file, tmp_path):
    file.touch()
    assert digest(file, tmp_path) == expected(file) and not (tmp_path / "digests").exists()


def test_a_damaged_note_and_a_cache_that_cannot_be_written_do_no_harm(file, settled, tmp_path):
    digest(file, tmp_path)
    (note,) = tmp_path.glob("digests/*/digest")
    for damaged in (b"", b"\xff", note.read_bytes()[:40], b"0" * 32 + note.read_bytes()[32:]):
        note.write_bytes(damaged)
        assert digest(file, tmp_path) == expected(file)
    assert digest(file, file / "cache") == expected(file)


def test_linked_folders_are_followed_without_looping(tmp_path):
    given, elsewhere = tmp_path / "given", tmp_path / "elsewhere"
    for folder in given, elsewhere:
        folder.mkdir()
        (folder / "a.txt").write_text("one")
        (folder / ".hidden").write_text("one")
        (folder / "back").symlink_to(given)
    (given / "linked").symlink_to(elsewhere)
    assert files_under(given) == [given / "a.txt", given / "linked/a.txt"]
