"""Kills, a full disk and a second writer: running `ingest` again gives the bytes of an unbroken run."""

import resource
import subprocess
import sys

import pytest

from cite_megatron.corpus.ingest import ingest
from cite_megatron.folders.results import locked
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.conftest import REPOSITORY
from tests.corpus.made_files import article, deletion, full_text, pubmed, write, xref
from tests.corpus.stored import contents


def result(folder):
    """What a reader of the corpus sees."""
    return {name: data for name, data in contents(folder).items() if not name.startswith((".", "parts/"))}


@pytest.mark.parametrize(("fault", "update"), [("kill", False), ("kill", True), ("full", True)])
def test_a_fault_at_every_change_to_the_disk(tmp_path, fault, update):
    first = write(tmp_path / "in/1.xml", pubmed(article(1), article(2, cites=[1]), article(3)))
    write(tmp_path / "in/2.xml", pubmed(article(4, cites=[1]), deletion(3)))
    write(tmp_path / "in/3.xml", full_text(5, f"<p>See [{xref(1)}].</p>", [4]))
    ingest(tmp_path / "in", tmp_path / "unbroken")
    whole = [result(tmp_path / "unbroken")]
    if update:
        ingest(first, tmp_path / "old")
        whole.append(result(tmp_path / "old"))

    command = [sys.executable, "-m", "tests.corpus.interrupted", fault, tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    reruns = list((tmp_path / "rerun").iterdir())
    assert len(reruns) > 20
    for folder in reruns:
        assert contents(folder) == contents(tmp_path / "unbroken"), folder.name
    for folder in (tmp_path / "left").iterdir():
        assert not (folder / "manifest.json").exists() or result(folder) in whole, folder.name


def test_a_write_that_the_system_refuses_is_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would keep the files that the limit cut short
    write_synthetic_pubmed(tmp_path / "in", 400, papers_per_file=200)
    ingest(tmp_path / "in", tmp_path / "unbroken")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    run = cli("ingest", tmp_path / "in", "-o", tmp_path / "corpus", fails=True, preexec_fn=limit_file_size)
    assert ".parquet: File too large" in run.stderr
    assert not (tmp_path / "corpus/manifest.json").exists()
    ingest(tmp_path / "in", tmp_path / "corpus")
    assert contents(tmp_path / "corpus") == contents(tmp_path / "unbroken")


def test_a_second_writer_is_refused(cli, tmp_path):
    file = write(tmp_path / "a.xml", pubmed(article(1)))
    with locked(tmp_path / "corpus", "corpus"):
        run = cli("ingest", file, "--output", tmp_path / "corpus", fails=True)
        assert "another command is writing here" in run.stderr
        assert not contents(tmp_path / "corpus")
