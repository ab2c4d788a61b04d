"""Opening and showing a corpus, sound or damaged."""

import json
import random
import shutil

import numpy as np
import pandas
import pytest

from benchmarks.synthetic_bulk import write_synthetic_corpus
from cite_megatron.corpus.batches import PAPER_SCHEMA
from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.merge import write as merging
from cite_megatron.corpus.show import show_corpus, show_paper
from cite_megatron.corpus.store import Corpus
from cite_megatron.errors import CiteMegatronError
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.corpus import lxml_reading
from tests.corpus.made_files import article, full_text, pubmed, write, xref
from tests.corpus.stored import Stored, contents


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A corpus of two shards, beside its inputs."""
    folder = tmp_path_factory.mktemp("small")
    first = [article(1, date="<Year>1999</Year>"), article(2, "Tw\xf6\x9b2J.", [1]), article(3, cites=[1, 2])]
    write(folder / "in/1.xml", pubmed(*first, article(4, date="")))
    write(folder / "in/2.xml", full_text(5, f"<p>See [{xref(1)}].</p>", [1]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merging, "_SMALL_SHARD_PAPERS", 1)
        ingest(folder / "in", folder / "corpus")
    return folder / "corpus"


def test_ingest_and_show_on_the_command_line(cli, small, tmp_path):
    edges = write(tmp_path / "edges.csv", "4,2\n")
    run = cli("ingest", small.parent / "in", "--output", tmp_path / "c", "--citations", edges, "--json")
    summary = json.loads(run.stdout)
    assert (summary["papers"], summary["edges"]) == (5, 5)
    paper = json.loads(cli("show", tmp_path / "c", "--paper", "2", "--json").stdout)
    assert (paper["text"], paper["cites"], paper["cited_by"]) == ("Tw\xf6\x9b2J.", ["1"], ["3", "4"])


def test_a_paper_is_shown_in_any_locale(cli, small, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"Tw\xf6\x9b2J." in cli("show", small, "--paper", "2").stdout
    assert "Tw\xf6\\x9b2J." in show_paper(small, "2")


def test_show_gives_counts_and_distributions(small):
    facts = json.loads(show_corpus(small, as_json=True))
    assert facts["years"] == {"unknown": 1, "1999": 1, "2001": 2, "2012": 1}
    assert facts["degrees"] == {
        "cites": {"mean": 0.8, "max": 2, "papers": {"0": 2, "1": 2, "2-3": 1}},
        "cited_by": {"mean": 0.8, "max": 3, "papers": {"0": 3, "1": 1, "2-3": 1}},
    }
    assert facts["isolated_papers"] == 1
    text = show_corpus(small)
    assert text.startswith("5 papers and 4 edges, from 2 files") and "2000-2004           2 ##" in text


def test_show_a_paper(small):
    text = show_paper(small, "PMID:2")
    assert "Cites 1 paper\n  1  Title 1 (1999)" in text and "Cited by 1 paper\n  3  Title 3" in text
    assert "\u009b" not in text
    with pytest.raises(CiteMegatronError, match="no paper has the id '404'"):
        show_paper(small, "404")


def test_find_and_take_agree_with_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_SMALL_SHARD_PAPERS", 1)
    files = write_synthetic_pubmed(tmp_path / "in", 900, papers_per_file=600)
    ingest(files, tmp_path / "corpus")
    corpus, frame = Corpus.open(tmp_path / "corpus"), pandas.read_parquet(tmp_path / "corpus/papers")
    nodes = np.random.default_rng(0).integers(0, 900, 200)
    assert corpus.take(nodes, ["text"])["text"].to_pylist() == frame["text"][nodes].tolist()
    assert corpus.find([*frame["id"][nodes], "404"]).tolist() == [*nodes, -1]
    with pytest.raises(IndexError):
        corpus.take([900], ["id"])
    stored = Stored(tmp_path / "corpus")
    assert (stored.papers, stored.edges) == lxml_reading.read_pubmed(file.read_bytes() for file in files)


def test_generated_papers_depend_on_the_seed_alone(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_synthetic_pubmed(tmp_path / name / "xml", 30, seed)
        assert write_synthetic_corpus(tmp_path / name / "bulk", 500, 2000, seed)["papers"] == 500
    for kind in ("xml", "bulk"):
        assert contents(tmp_path / "a" / kind) == contents(tmp_path / "b" / kind)
        assert contents(tmp_path / "a" / kind) != contents(tmp_path / "c" / kind)


def everything(folder):
    """By both ways of reading papers, each of which has its own check."""
    corpus = Corpus.open(folder)
    corpus.verify()
    for way in (
        lambda: corpus.take(range(corpus.papers), PAPER_SCHEMA.names).to_pylist(),
        lambda: [shard.read(PAPER_SCHEMA.names).to_pylist() for shard in corpus.shards],
        lambda: (corpus.passages().to_pylist(), corpus.offsets.tolist(), corpus.targets.tolist()),
        lambda: show_corpus(folder),
        lambda: (corpus.find(["PMC77"]).tolist(), corpus.other_ids(0)),
    ):
        try:
            yield way()
        except CiteMegatronError:
            yield None


def damaged_forms(content, rng, changes):
    yield from (b"", content[:-1], content + b"\0", bytes(len(content)))
    for at in rng.sample(range(len(content)), min(changes, len(content))):
        yield content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


def test_a_damaged_file_is_an_error_and_never_a_wrong_value(small, tmp_path):
    folder, rng = shutil.copytree(small, tmp_path / "corpus"), random.Random(0)
    expected = list(everything(folder))
    assert None not in expected
    names = [name for name in contents(folder) if not name.startswith((".", "parts"))]
    assert len(names) == 8
    for name in names:
        sound = (folder / name).read_bytes()
        for content in damaged_forms(sound, rng, changes=60):
            write(folder / name, content)
            try:
                found = list(everything(folder))
            except CiteMegatronError as error:
                assert str(folder) in str(error)
            else:
                assert all(each in (None, wanted) for each, wanted in zip(found, expected, strict=True))
                assert None in found or name == "manifest.json"
        write(folder / name, sound)


def test_ingest_repairs_any_damaged_or_missing_file(small, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_SMALL_SHARD_PAPERS", 1)
    folder, sound = shutil.copytree(small, tmp_path / "corpus"), contents(small)
    for name in sound.keys() - {"manifest.json"}:
        for damage in (lambda file: file.write_bytes(b"[1]"), lambda file: file.unlink()):
            damage(folder / name)
            ingest(small.parent / "in", folder)
            assert contents(folder) == sound

    write(folder / "manifest.json", sound["manifest.json"].replace(b'"inputs"', b'"other"'))
    with pytest.raises(CiteMegatronError, match="damaged.*--replace"):
        ingest(small.parent / "in", folder)
    ingest(small.parent / "in", folder, replace=True)
    assert contents(folder) == sound


def test_a_damaged_part_whose_input_is_gone_is_named(tmp_path):
    first = write(tmp_path / "first.xml", pubmed(article(1)))
    ingest(first, tmp_path / "corpus")
    first.unlink()
    next((tmp_path / "corpus/parts").glob("*/*.records.parquet")).write_bytes(b"")
    with pytest.raises(
        CiteMegatronError, match="first.xml: not found as it was, and the corpus holds no sound copy"
    ):
        ingest(write(tmp_path / "second.xml", pubmed(article(2))), tmp_path / "corpus")
