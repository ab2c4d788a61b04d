"""Which files `ingest` reads, in what order, and what it keeps from one run to the next."""

import errno
import json
import os
import shutil

import pytest

from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.merge import write as merging
from cite_megatron.errors import CiteMegatronError
from tests.corpus.made_files import article, deletion, gzipped, pubmed, retracted, write
from tests.corpus.stored import Stored, contents, pairs


@pytest.fixture
def files(tmp_path):
    """A baseline of two files, and an update."""
    xml = {
        "baseline/pubmed26n0001.xml.gz": pubmed(article(1), article(2, cites=[1])),
        "baseline/pubmed26n0002.xml.gz": pubmed(article(3, cites=[1, 2, 5]), article(4, cites=[3])),
        "updatefiles/pubmed26n0003.xml.gz": pubmed(article(4, "New.", [1]), article(5), deletion(2)),
    }
    return [write(tmp_path / "in" / name, gzipped(content)) for name, content in xml.items()]


def assert_whole(folder):
    corpus = Stored(folder)
    assert corpus.texts == {"1": "Paper 1.", "3": "Paper 3.", "4": "New.", "5": "Paper 5."}
    assert corpus.edges == pairs("3>1 3>5 4>1")


def test_files_folders_and_globs_give_the_same_bytes(files, tmp_path, warned):
    for name in ("README.txt", "pubmed26n0001.xml.gz.md5", ".DS_Store", "notes.docx"):
        write(files[0].with_name(name), "not papers")
    ways = [files, files[::-1], tmp_path / "in", f"{tmp_path}/in/**/pubmed*", [*files, tmp_path / "in"]]
    for number, inputs in enumerate(ways):
        ingest(inputs, tmp_path / str(number))
        assert contents(tmp_path / str(number)) == contents(tmp_path / "0")
    assert_whole(tmp_path / "0")
    assert not warned()


def test_other_files_apply_in_natural_order(tmp_path):
    for number in (10, 9):
        write(tmp_path / f"in [a]/part{number}.XML", pubmed(article(1, f"From {number}.")))
    ingest(tmp_path / "in [a]", tmp_path / "in [a]/corpus")
    ingest(tmp_path / "in [a]", tmp_path / "in [a]/corpus")
    assert Stored(tmp_path / "in [a]/corpus").texts == {"1": "From 10."}


def test_an_update_is_added_without_the_old_files(files, tmp_path, parsed):
    ingest(files, tmp_path / "at once")
    ingest(files[:2], tmp_path / "corpus")
    assert Stored(tmp_path / "corpus").edges == pairs("2>1 3>1 3>2 4>3")
    shutil.rmtree(tmp_path / "in/baseline")
    parsed.clear()
    ingest(files[2], tmp_path / "corpus")
    assert parsed == [files[2].name]
    assert contents(tmp_path / "corpus") == contents(tmp_path / "at once")


def test_a_file_that_comes_late_takes_its_place_by_number(files, tmp_path):
    for file in files[::-1]:
        ingest(file, tmp_path / "corpus")
    assert_whole(tmp_path / "corpus")


def test_moved_files_are_known_by_their_content(files, tmp_path, parsed):
    ingest(files, tmp_path / "corpus")
    parsed.clear()
    assert ingest((tmp_path / "in").rename(tmp_path / "moved"), tmp_path / "corpus")["files"] == 3
    assert not parsed
    assert_whole(tmp_path / "corpus")


def test_a_changed_file_replaces_its_earlier_self(tmp_path):
    file = write(tmp_path / "papers.csv", "id,abstract\na,One.\nb,Two.\n")
    ingest(file, tmp_path / "corpus")
    ingest(write(file, "id,abstract\na,Uno.\n"), tmp_path / "corpus")
    assert Stored(tmp_path / "corpus").texts == {"a": "Uno."}
    assert len(list((tmp_path / "corpus/parts").iterdir())) == 1


def test_citations_are_added_later_and_replace_drops_them(files, tmp_path):
    ingest(files, tmp_path / "corpus")
    ingest((), tmp_path / "corpus", citations=write(tmp_path / "edges.csv", "5,1\n"))
    assert ("5", "1") in Stored(tmp_path / "corpus").edges
    ingest(files, tmp_path / "corpus", replace=True)
    assert_whole(tmp_path / "corpus")


def test_another_rule_for_retractions_needs_replace(tmp_path):
    file = write(tmp_path / "a.xml", pubmed(article(1), retracted(2)))
    ingest(file, tmp_path / "corpus")
    with pytest.raises(CiteMegatronError, match="was made without --keep-retracted"):
        ingest(file, tmp_path / "corpus", keep_retracted=True)
    assert ingest(file, tmp_path / "corpus", keep_retracted=True, replace=True)["papers"] == 2


def test_gaps_and_mixed_baselines_are_warned_of(tmp_path, warned):
    for pmid, name in enumerate(["25n1200", "26n0001", "26n0003", "26n0007"], 1):
        write(tmp_path / f"in/pubmed{name}.xml", pubmed(article(pmid, cites=[1])))
    assert ingest(tmp_path / "in", tmp_path / "corpus")["papers"] == 4
    assert "missing pubmed26n0002, pubmed26n0004 to 0006" in warned()
    assert "mix the baselines of 2025 and 2026" in warned()


def test_a_corpus_without_references_is_written_with_a_warning(read, warned):
    assert len(read(pubmed(article(1), article(2))).papers) == 2
    assert "--citations" in warned()


def test_a_corpus_without_papers_is_refused(refusal):
    assert "no usable paper (1 no abstract, 1 retracted)" in refusal(pubmed(article(1, ""), retracted(2)))


SOUND = pubmed(*(article(pmid, f"{pmid**9:x}") for pmid in range(10, 300)))
PACKED = gzipped(SOUND)
FAULTY = {
    "truncated gzip": (PACKED[:2000], "cut short at byte 2,000"),
    "gzip without its checksum": (PACKED[:-8], "cut short at byte"),
    "wrong checksum": (PACKED[:-8] + bytes(4) + PACKED[-4:], "damaged before byte"),
    "empty": (b"", "is empty"),
    "empty gzip": (gzipped(""), "is empty"),
    "cut inside a record": (SOUND[:5000], "cut short"),
    "cut between records": (SOUND.removesuffix("</PubmedArticleSet>\n"), "cut short"),
    "malformed": (SOUND.replace("Title 12<", "Title <b>12<"), r"line 6 \(byte [\d,]+\): malformed XML"),
    "latin-1": (SOUND.replace("Title 12<", "é<").encode("latin-1"), "line 6 .* not UTF-8"),
    "undefined entity": (SOUND.replace("Title 12<", "&nbsp;<"), "line 6 .* entity"),
    "escaped nul": (SOUND.replace("Title 12<", "a&#0;b<"), "line 6 .* entity"),
    "hole of zeros": (SOUND.replace("Title 12<", "\0\0<"), "line 6 .* NUL"),
    "no pmid": (SOUND.replace(">12</PMID>", "></PMID>"), "line 6 .* PMID is missing"),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_file_is_named_and_the_work_on_the_others_is_kept(files, tmp_path, parsed, fault):
    content, message = FAULTY[fault]
    sound = files[1].read_bytes()
    write(files[1], content)
    with pytest.raises(CiteMegatronError, match=f"pubmed26n0002.xml.gz.*{message}"):
        ingest(files, tmp_path / "corpus")
    assert not (tmp_path / "corpus/manifest.json").exists()
    write(files[1], sound)
    parsed.clear()
    ingest(files, tmp_path / "corpus")
    assert parsed == [files[1].name]
    assert_whole(tmp_path / "corpus")


def test_every_faulty_file_is_named_and_an_earlier_corpus_stays(files, tmp_path, warned):
    ingest(files, tmp_path / "corpus")
    before = contents(tmp_path / "corpus")
    with pytest.raises(CiteMegatronError, match="a.xml: is empty.*2 files were refused"):
        ingest([write(tmp_path / name, "") for name in ("a.xml", "b.xml")], tmp_path / "corpus")
    assert "b.xml: is empty" in warned()
    assert contents(tmp_path / "corpus") == before


def test_wrong_paths_leave_nothing_behind(files, tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    write(tmp_path / "bad.xml", "<a>")
    causes = {
        "none*": "no such file",
        "empty": "no input files",
        "pipe": "is a pipe",
        "bad.xml": "not PubMed",
    }
    for name, cause in causes.items():
        with pytest.raises(CiteMegatronError, match=cause):
            ingest(tmp_path / name, tmp_path / "corpus")
        assert not (tmp_path / "corpus").exists()
    with pytest.raises(CiteMegatronError, match="holds other files"):
        ingest(files, tmp_path / "in/baseline")


def test_a_folder_that_links_to_itself_is_read_once(files, tmp_path):
    for name in ("here", "again"):
        (tmp_path / "in" / name).symlink_to(tmp_path / "in")
    assert ingest(tmp_path / "in", tmp_path / "corpus")["files"] == 3


def test_a_newer_format_is_refused(files, tmp_path):
    ingest(files, tmp_path / "corpus")
    manifest = tmp_path / "corpus/manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(CiteMegatronError, match="version 99"):
        ingest(files, tmp_path / "corpus", replace=True)


def test_a_file_system_without_hard_links(files, tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(merging, "_SMALL_SHARD_PAPERS", 1)
    ingest(files, tmp_path / "linked")
    assert (tmp_path / "linked/papers/00002.parquet").stat().st_nlink == 2
    monkeypatch.setattr(os, "link", refuse)
    ingest(files, tmp_path / "copied")
    assert contents(tmp_path / "copied") == contents(tmp_path / "linked")
    assert_whole(tmp_path / "copied")
