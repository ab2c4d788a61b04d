"""What is kept from one run to the next: users' files always, and stored work while it is valid."""

import os
import shutil

import pytest

from cite_megatron.corpus import batches, origin
from cite_megatron.corpus.ingest import cached_corpus, current_corpus, ingest, stored_corpus
from cite_megatron.errors import DamagedError, InputError
from tests.compatibility.make_fixtures import STORED
from tests.corpus.made_files import article, lines, pubmed, work, write
from tests.corpus.stored import Stored, contents

TABLE = "id,abstract,doi,references\n1,It is safe.,10.1/a,\n2,Second.,,1\n"


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "papers.csv", TABLE)


@pytest.fixture(params=["0.1", "0.2"])
def released(request, tmp_path):
    """A corpus that a release wrote, and its input."""
    papers = shutil.copytree(STORED / request.param / "papers", tmp_path / "papers")
    return shutil.copytree(STORED / request.param / "study/corpus", tmp_path / "corpus"), papers


@pytest.mark.quick
def test_users_files_in_a_corpus_outlive_every_change(table, tmp_path):
    folder = tmp_path / "corpus"
    ingest(table, folder)
    [part] = (folder / "parts").iterdir()
    places = ["papers", "graph", "ids", "parts", "parts/chapter", f"parts/{'0' * 32}", part, "."]
    mine = [write(folder / place / "mine.csv", "id,abstract\n3,Mine.\n") for place in places]
    mine.append(write(folder / f"parts/{'0' * 32}/index", "id,abstract\n3,Mine.\n"))
    write(part / "00000.records.parquet", "damaged")
    assert ingest([table, mine[0]], folder)["papers"] == 3
    assert ingest(mine[0], folder, replace=True)["papers"] == 1
    assert {file.read_text() for file in mine} == {"id,abstract\n3,Mine.\n"}
    assert [file.name for file in part.iterdir()] == ["mine.csv"]


def test_a_file_in_the_way_is_refused(table, tmp_path):
    ingest(table, tmp_path / "corpus")
    with pytest.raises(InputError, match="00000.parquet: is a file of this corpus"):
        ingest(tmp_path / "corpus/papers/00000.parquet", tmp_path / "corpus")
    notes = write(tmp_path / "corpus/skipped.txt", "My notes.")
    with pytest.raises(InputError, match="skipped.txt: is not a file of cite-megatron's"):
        ingest(write(table, TABLE + "3\n"), tmp_path / "corpus", skip_bad=True)
    assert notes.read_text() == "My notes." and len(Stored(tmp_path / "corpus").papers) == 2


@pytest.mark.parametrize("replace", [False, True])
def test_an_edit_that_keeps_size_and_time_is_read(table, tmp_path, replace):
    ingest(table, tmp_path / "corpus")
    before = table.stat()
    os.utime(write(table, TABLE.replace("safe", "weak")), ns=(before.st_atime_ns, before.st_mtime_ns))
    ingest(table, tmp_path / "corpus", replace=replace)
    assert Stored(tmp_path / "corpus").texts["1"] == "It is weak."


@pytest.mark.parametrize("kept_bytes", [0, 10, 100])
def test_a_cut_manifest_is_repaired(table, tmp_path, kept_bytes):
    ingest(table, tmp_path / "corpus")
    sound = contents(tmp_path / "corpus")
    os.truncate(tmp_path / "corpus/manifest.json", kept_bytes)
    with pytest.raises(DamagedError, match="with --replace"):
        ingest(table, tmp_path / "corpus")
    ingest(table, tmp_path / "corpus", replace=True)
    assert contents(tmp_path / "corpus") == sound


def test_any_damage_to_a_cached_corpus_is_repaired(table, tmp_path):
    folder = cached_corpus([table], tmp_path / "cache").path
    sound = contents(folder)
    for name in (name for name in sound if not name.startswith((".", "parts"))):
        write(folder / name, sound[name][:-4])
        assert cached_corpus([table], tmp_path / "cache").path == folder
        assert contents(folder) == sound


def test_a_new_reader_reaches_the_earlier_files(table, tmp_path, parsed, monkeypatch, warned):
    gone = write(tmp_path / "gone.xml", pubmed(article(3)))
    ingest([table, gone], tmp_path / "corpus")
    gone.unlink()
    parsed.clear()
    monkeypatch.setattr(origin, "READER_VERSION", origin.READER_VERSION + 1)
    assert ingest(write(tmp_path / "new.xml", pubmed(article(4))), tmp_path / "corpus")["papers"] == 4
    assert parsed == ["papers.csv", "new.xml"]
    assert "such as gone.xml, had an earlier release's reader" in warned()


def test_a_valid_corpus_is_not_made_again(table, tmp_path, monkeypatch):
    current_corpus(table, tmp_path / "corpus")
    with monkeypatch.context() as patch:
        patch.setattr("cite_megatron.corpus.ingest._ingest", lambda *_, **__: pytest.fail("made again"))
        assert current_corpus(shutil.copy(table, tmp_path / "copy.csv"), tmp_path / "corpus").papers == 2
    assert current_corpus(write(table, TABLE + "3,Third.,,\n"), tmp_path / "corpus").papers == 3
    renamed = current_corpus(table, tmp_path / "corpus", columns={"id": "doi", "ignore": "references"})
    assert renamed.take([0], ["id"]).to_pylist() == [{"id": "10.1/a"}]


def test_a_new_reader_makes_the_current_corpus_again_and_leaves_the_stored_one(table, tmp_path, monkeypatch):
    folder = tmp_path / "corpus"
    with monkeypatch.context() as earlier:
        earlier.setattr(origin, "READER_VERSION", 0)
        earlier.setattr(batches, "plain_text", str.upper)
        current_corpus(table, folder)
    assert stored_corpus(table, folder).take([0], ["text"])["text"][0].as_py() == "IT IS SAFE."
    assert stored_corpus(table, folder, columns={"id": "doi"}) is None
    assert current_corpus(table, folder).take([0], ["text"])["text"][0].as_py() == "It is safe."
    assert stored_corpus(write(table, TABLE + "3,Third.,,\n"), folder) is None


def test_a_released_corpus_is_kept_and_reading_it_again_changes_no_paper_or_edge(released):
    folder, papers = released
    before, stored = contents(folder), Stored(folder)
    assert stored_corpus(papers, folder).papers == len(stored.papers)
    assert contents(folder) == before
    ingest(papers, folder)
    assert list(Stored(folder).papers.items()) == list(stored.papers.items())
    assert Stored(folder).summary["graph"] == stored.summary["graph"]
    assert len(list((folder / "parts").iterdir())) == 1


def test_a_table_takes_nothing_from_a_released_part(released, tmp_path):
    folder, papers = released
    shutil.rmtree(papers)
    before = Stored(folder)
    rows = "".join(f"{id},My copy.\n" for id in before.papers)
    ingest(write(tmp_path / "mine.csv", f"pmid,abstract\n{rows}"), folder)
    assert (Stored(folder).texts, Stored(folder).edges) == (before.texts, before.edges)


def test_a_released_part_merges_with_a_new_source(released, tmp_path):
    folder, papers = released
    shutil.rmtree(papers)
    before = Stored(folder)
    first = next(iter(before.papers))
    ingest(write(tmp_path / "works.jsonl", lines([work(1, pmid=first), work(2, [1])])), folder)
    assert Stored(folder).edges == before.edges | {("W2", first)}
