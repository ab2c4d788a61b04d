"""`--exclude`: the files that people have, and papers that must then be nowhere."""

import gzip
import json

import pytest

from cite_megatron.dataset.pairs import eligible as exclusions
from cite_megatron.dataset.pairs.eligible import PMIDS, read_exclusions
from cite_megatron.errors import CiteMegatronError, InputError
from tests.dataset import made, oracles

IDS = ["1001", "1002", "1003"]


@pytest.mark.parametrize(
    "content",
    [
        b"1001\n1002\n1003\n1001",
        b"\xef\xbb\xbf1001\r\n\r\n 1002 \r\n1003\r\n",
        b"1001\r1002\r1003\r",
        b"# test questions\n1001\n1002\n1003\n",
        b"1001, 1002, 1003",
        b"1001 1002 1003",
        b"PMID: 1001\nPMID: 1002\nPMID: 1003\n",
        b"PMID:1001\nhttps://pubmed.ncbi.nlm.nih.gov/1002/\n1003.0\n",
        b"PMID\n1001\n1002\n1003\n",
        b'My list\n\nYear;PubMed ID;Title\n2001;1001;"a; b"\n2002;1002;c\n;;\n2003;1003;d\n',
        b"id\tpmid\n1\t1001\n2\t1002\n3\t1003\n",
        b"pmid,cited in 2020\n1001,4\n1002,5\n1003,6\n",
        b'[1001, "1002", 1003]',
        gzip.compress(b"1001\n1002\n1003\n", mtime=0),
    ],
)
def test_lists_as_people_save_them(tmp_path, content):
    (tmp_path / "ids").write_bytes(content)
    assert read_exclusions(tmp_path / "ids") == ("ids", IDS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no ids"),
        (b"pmid\n", "holds no ids"),
        (b'{"1001": ', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"ids": [1001]}', "expected a JSON list of ids"),
        (b'["\\ud800"]', "expected a JSON list of ids"),
        (b"pmid\n1.23457E+07\n", "formatted as a quantity"),
        (b"12,345,678\n23,456,789\n", "formatted as a quantity"),
        ("1001\n".encode("utf-16"), "line 1: not UTF-8"),
        (gzip.compress(b"1001\n" * 1000)[:-9], "cut short"),
    ],
    ids=range(10),
)
def test_an_unreadable_list_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "ids").write_bytes(content)
    with pytest.raises(CiteMegatronError, match=f"^{tmp_path}/ids.*{message}"):
        read_exclusions(tmp_path / "ids")


def test_json_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(exclusions, "MAX_JSON_BYTES", 100)
    (tmp_path / "ids").write_text(json.dumps(list(range(100))))
    with pytest.raises(CiteMegatronError, match="over 100 bytes"):
        read_exclusions(tmp_path / "ids")


def test_excluded_papers_are_nowhere_and_are_counted(build, papers, tmp_path):
    listed, asked = list(papers)[:100], list(papers)[80:150]
    (tmp_path / "ids.txt").write_text("\n".join([*listed, "999999"]))
    (tmp_path / "ori_pqal.json").write_text(json.dumps({id: {"QUESTION": "Is it?"} for id in asked}))
    arms = ["aware", "unaware", "unlabelled", "topical"]
    folder = build(
        pairs=1500, arms=arms, exclude=[str(tmp_path / "ids.txt"), str(tmp_path / "ori_pqal.json")]
    )
    used = [oracles.papers_in(folder, place + arm) for arm in arms for place in ("", "heldout/")]
    held = {row["id"] for row in oracles.read_table(folder, "heldout/papers")}
    assert held.union(*used) == set(papers) - {*listed, *asked}
    assert json.loads((folder / "manifest.json").read_text())["excluded"] == {
        "files": [
            {"name": "PubMedQA", "format": "pubmedqa", "ids": 1000, "papers": 0},
            {"name": "ids.txt", "format": "ids", "ids": 101, "papers": 100},
            {"name": "ori_pqal.json", "format": "pubmedqa", "ids": 70, "papers": 70},
        ],
        "papers": 150,
    }


def test_a_list_of_papers_that_the_corpus_lacks_gets_a_warning(build, tmp_path, caplog):
    (tmp_path / "ids.txt").write_text("PMC123\n")
    build(exclude=str(tmp_path / "ids.txt"))
    assert "none of its ids, such as 'PMC123', is in the corpus" in caplog.text


@pytest.mark.parametrize("content", ["pmid,year\n1001,1\n1002,2\n10O3,3\n", "10O3\n"])
def test_a_mistyped_id_is_refused(build, tmp_path, content):
    (tmp_path / "ids.txt").write_text(content)
    with pytest.raises(InputError, match="ids.txt: 1 of its cells, such as '10O3', are not ids"):
        build(exclude=str(tmp_path / "ids.txt"))


@pytest.mark.parametrize(("name", "count"), [("ori_pqal.json.gz", 1000), ("test_ground_truth.json", 500)])
def test_pubmedqa_s_own_files(build, real_data, tmp_path, name, count):
    file = real_data / "benchmarks" / "pubmedqa" / name
    ids = list(json.loads(gzip.decompress(file.read_bytes()) if name.endswith(".gz") else file.read_bytes()))
    papers = {id: {"abstract": "Some text.", "references": ["1"]} for id in [*ids, "1", "2", "3"]}
    corpus = made.write_corpus(tmp_path / "papers", papers)
    folder = build(corpus, pairs=2, exclude=str(file), keep_pubmedqa=True)
    assert oracles.papers_in(folder, "aware") <= {"1", "2", "3"}
    assert len(oracles.read_table(folder, "excluded")) == count


def test_the_shipped_pmids_are_pubmedqa_s(real_data):
    with gzip.open(real_data / "benchmarks" / "pubmedqa" / "ori_pqal.json.gz") as file:
        assert sorted(PMIDS) == sorted(json.load(file))


@pytest.mark.quick
def test_pubmedqa_s_papers_are_left_out_unless_kept(build, tmp_path):
    asked = {PMIDS[0]: {}, "10.1000/x": {"pmid": PMIDS[1]}, "7": {"pmid": f"PMID: {PMIDS[2]}"}}
    others = {PMIDS[3]: {"pmid": "55"}, "1": {}, "2": {}}  # the first is a table's own number
    papers = {id: {"abstract": "Text.", "references": ["1"], **ids} for id, ids in (asked | others).items()}
    corpus = made.write_corpus(tmp_path / "papers", papers)
    settings = {"pairs": 10, "repeats": True, "heldout_pairs": 0}
    left, kept = build(corpus, **settings), build(corpus, keep_pubmedqa=True, **settings)
    assert oracles.papers_in(left, "aware") == set(others)
    assert oracles.papers_in(kept, "aware") == set(papers)
    assert [json.loads((folder / "manifest.json").read_text())["excluded"] for folder in (left, kept)] == [
        {"files": [{"name": "PubMedQA", "format": "pubmedqa", "ids": 1000, "papers": 3}], "papers": 3},
        {"files": [], "papers": 0},
    ]
