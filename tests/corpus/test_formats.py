"""Papers and edges give the same corpus in every format, however the file was saved."""

import bz2
import csv
import io
import json
import lzma
import unicodedata
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

from cite_megatron import tables
from cite_megatron.corpus import batches
from tests.corpus.made_files import article, as_bytes, gzipped, lines, pubmed, tar
from tests.corpus.stored import pairs

ROWS = [
    {
        "id": "ab/1",
        "title": "One, two",
        "abstract": 'A "naïve"; β\ttest,\nin 5%.',
        "year": 2001,
        "references": [],
    },
    {"id": "ab/2", "title": "Three", "abstract": "Second | text.", "year": 2002, "references": ["ab/1"]},
    {"id": "é3", "title": "", "abstract": "Third text.", "year": None, "references": ["ab/1", "ab/2"]},
]
EXPECTED = {
    "ab/1": ('A "naïve"; β test, in 5%.', "One, two", 2001),
    "ab/2": ("Second | text.", "Three", 2002),
    "é3": ("Third text.", "", None),
}
EDGES = pairs("ab/2>ab/1 é3>ab/1 é3>ab/2")
NUMBERED = pubmed(article(11), article(12, cites=[11]), article(13), article(14))


def delimited(header=tuple(ROWS[0]), join=";".join, **dialect):
    text = io.StringIO()
    rows = [[join(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in ROWS]
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return sink.getvalue()


PAPER_FILES = {
    "csv": delimited(),
    "tsv": delimited(delimiter="\t", lineterminator="\n"),
    "semicolons": delimited(delimiter=";", join=" ".join),
    "bars": delimited(delimiter="|", quoting=csv.QUOTE_ALL),
    "excel": "\ufeffsep=;\r\n" + delimited(delimiter=";"),
    "old mac": delimited(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title and empty rows": "My papers, May\n\n" + delimited(lineterminator="\n,,,,\n\n"),
    "other names": delimited([" Paper ID", "Article Title", "ABSTRACT", "Publication_Year", "Refs"]),
    "python lists": delimited(join=repr),
    "joined files": delimited() + delimited(),
    "json lines": lines(ROWS),
    "json lines from windows": "\ufeff" + lines(ROWS).replace("\n", "\r\n\r\n"),
    "json array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "api pages": lines([{"meta": {}, "results": ROWS[:1]}, {"meta": {}, "results": ROWS[1:]}]),
    "references as objects": lines(
        {**r, "references": [{"paperId": id} for id in r["references"]]} for r in ROWS
    ),
    "decomposed id": lines({**row, "id": unicodedata.normalize("NFD", row["id"])} for row in ROWS),
    "parquet": parquet(ROWS),
    "gzip": gzipped(lines(ROWS)),
    "bzip2": bz2.compress(as_bytes(delimited())),
    "xz": lzma.compress(as_bytes(delimited())),
    "zstandard": zstd.compress(as_bytes(lines(ROWS))),
    "zip": zipped(
        {"a.jsonl": lines(ROWS[:1]), "__MACOSX/._a.jsonl": "\0", "b.jsonl.gz": gzipped(lines(ROWS[1:]))}
    ),
    "tar": gzipped(tar({"README.txt": "Papers.", "papers/all.csv": delimited()})),
}


@pytest.mark.parametrize("form", PAPER_FILES)
def test_papers(read, form):
    corpus = read(PAPER_FILES[form])
    assert {id: (p["text"], p["title"], p["year"]) for id, p in corpus.papers.items()} == EXPECTED
    assert corpus.edges == EDGES


def test_papers_across_blocks_and_batches(read, monkeypatch):
    monkeypatch.setattr(tables.json_values, "_BLOCK_CHARACTERS", 7)
    monkeypatch.setattr(batches, "_BATCH_RECORDS", 2)
    for form in ("json lines", "json array", "csv", "parquet"):
        assert read(PAPER_FILES[form]).edges == EDGES


EDGE_FILES = {
    "nih": zipped({"open_citation_collection.csv": "citing,referenced\n13,11\n14,13\n12,11\n"}),
    "no header": "13\t11\n14\t13\n",
    "spaces and comments": "# A graph\n# FromNodeId ToNodeId\n13 11\n14 13",
    "columns swapped": "Cited PMID;Year;Citing PMID\r\n11;2001;13\r\n\r\n13;2002;14\r\n",
    "from r": '"","source","target"\n"1","13","11"\n"2","14","13"\n"3","14",NA\n',
    "from pandas": ",citing,cited\n0,13,11.0\n1,14,13.0\n2,14,\n",
    "prefixes": "citing,cited\nPMID: 13,pmid:11\nhttps://pubmed.ncbi.nlm.nih.gov/14/,１３\n",
    "icite": 'pmid,title,cited_by,references\n13,"A, b",14,11 404\n14,C,,\n',
    "icite json": lines([{"pmid": 13, "cited_by": [14], "references": [11]}]),
    "json": lines([{"citing": 13, "cited": "11"}, {"citing": 14, "cited": 13}]),
    "parquet": parquet(pa.table({"citing": [13, 14, 14], "cited": [11.0, 13.0, None]})),
    "parquet of text": parquet(pa.table({"src": ["13", "14"], "dst": ["11", "13"]})),
}


@pytest.mark.parametrize("form", EDGE_FILES)
def test_edges_are_merged_with_the_xmls_own(read, form):
    assert read(NUMBERED, citations=[EDGE_FILES[form]]).edges == pairs("12>11 13>11 14>13")


def test_a_headed_table_of_edges_needs_no_flag(read):
    assert read(NUMBERED, EDGE_FILES["nih"]).dropped("references") == {"repeated": 1}


def test_a_long_table_of_edges_that_turns_untidy(read, refusal, monkeypatch):
    monkeypatch.setattr(tables.delimited, "_BLOCK_CHARACTERS", 100)
    tidy = "citing,cited\r\n" + "13,11\r\n" * 300
    corpus = read(NUMBERED, citations=[tidy + ' "14", 13\r\n' + "14,12\r\n" * 50])
    assert corpus.edges == pairs("12>11 13>11 14>13 14>12")
    assert corpus.summary["references"]["read"] == 352
    assert "citations0, line 302: " in refusal(NUMBERED, citations=[tidy + "14,13,12\n"])


def test_openalex(read):
    def work(number, words, cites=(), **others):
        return {
            "id": f"https://openalex.org/W{number}",
            "doi": f"https://doi.org/10.1/x{number}",
            "abstract_inverted_index": words,
            "referenced_works": [f"https://openalex.org/W{each}" for each in cites],
            "mesh": [{"descriptor_name": "Mice", "qualifier_name": name} for name in ("blood", None)],
            **others,
        }

    corpus = read(
        lines(
            [
                work(1, {"be": [1, 5], "to": [0, 4], "or": [2], "not": [3]}, [2, 3, 4]),
                work(2, json.dumps({"Text.": [0]})),
                work(3, None),
                work(4, {"Wrong.": [0]}, is_retracted=True),
            ]
        )
    )
    assert (corpus.texts, corpus.edges) == ({"W1": "to be or not to be", "W2": "Text."}, pairs("W1>W2"))
    assert corpus.papers["W1"]["mesh"] == ["Mice"]


def test_dois_match_in_any_spelling(read):
    papers = "doi,abstract\n10.1000/ABC,One.\nhttps://doi.org/10.1000/def,Two.\n"
    assert read(papers, citations=["doi:10.1000/DEF,10.1000/abc\n"]).edges == pairs("10.1000/def>10.1000/abc")


def test_a_doi_in_a_list_may_hold_separators(read):
    sici = "10.1002/(sici)1097-0258(19980430)17:8<857::aid-sim777>3.0.co;2-e"
    for cell in (f"{sici}; 10.1000/b", f"{sici};10.1000/b", f"['{sici}', '10.1000/b']"):
        papers = f'doi,abstract,references\n{sici},A.,\n10.1000/b,B.,\n10.1000/c,C.,"{cell}"\n'
        assert read(papers).edges == {("10.1000/c", sici), ("10.1000/c", "10.1000/b")}


@pytest.mark.parametrize(
    "date", ["2016", "2016.0", "2016-03-14", "14/3/2016", "Mar 2016", "20160314", "201603"]
)
def test_dates(read, date):
    assert read(f"id,abstract,date\n1,A.,{date}\n").papers["1"]["year"] == 2016


def test_missing_values_are_counted(read):
    corpus = read("id,abstract\n1,A.\n2,NA\n3,[No abstract available]\n,Text.\n")
    assert (list(corpus.papers), corpus.dropped("records")) == (["1"], {"no_abstract": 2, "no_id": 1})


MEDLINE = """
PMID- 11
DP  - 2016 Winter
TI  - A title that goes
      on.
AB  - AIMS: To wrap a
      line - twice.
LA  - eng
PT  - Letter
MH  - *Mice, Nude/blood/*genetics
MH  - Humans

PMID- 12
TI  - No abstract.

PMID- 13
AB  - Wrong.
RIN - A journal. 2017. PMID: 14
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_medline(read, ending):
    corpus = read("\ufeff" + MEDLINE.replace("\n", ending))
    assert [list(paper.values()) for paper in corpus.papers.values()] == [
        [
            *("11", "AIMS: To wrap a line - twice.", "A title that goes on.", 2016),
            *(["eng"], ["Letter"], ["Mice, Nude", "Humans"]),
        ]
    ]
    assert corpus.dropped("records") == {"no_abstract": 1, "retracted": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,abstract\n1,A.\n2,Two, with a comma.\n", "line 3: the header has 2 cells and this row 3"),
        ('id,abstract\n1,"Not closed.\n2,B.\n', "line 2: unexpected end of data"),
        ("id,abstract\n1,café\n".encode("cp1252"), "line 2: not UTF-8"),
        ("id,abstract\n1,A.\n".encode("utf-16"), "save it as UTF-8"),
        ("id,abstract,Abstract\n1,A.,B.\n", "two columns are named abstract"),
        ("number,summary\n1,A.\n", "papers need an id and an abstract"),
        ("PMID,Title,Journal/Book\n1,A,B\n", "PubMed's CSV export has no abstracts"),
        ("1,2\n3,4\n", "give a table of edges with --citations"),
        ("id,abstract\n1.23457E+07,A.\n", "the id 1.23457E+07 was formatted as a quantity"),
        ("id,abstract,date\n1,A.,42443\n", "line 2: the date 42443 does not show its year"),
        ("id,abstract,date\n1,A.,3/14/16\n", "line 2: the date 3/14/16 does not show its year"),
        ('{"id": 1, "text": "A."}\n{"id": 2, "text": "B.",}\n', "line 2: not valid JSON"),
        ('{"id": 1, "text": "A."}\n{"id": 2, "text": "B', "line 2: the JSON is cut short"),
        ('[{"id": 1, "text": "A."},\n', "the JSON is cut short"),
        ('```json\n{"id": 1, "text": "A."}\n```\n', "line 1: not valid JSON"),
        ('{"id": [1], "text": "A."}', "line 1: expected text or a number"),
        ('{"id": 1, "text": "\\ud800"}', "line 1: text that is not UTF-8"),
        (MEDLINE.replace("      line", "line"), "line 7: neither a MEDLINE field"),
        ("<!DOCTYPE html><html><body>Not found</body></html>", "is a web page"),
        (zipped({"[Content_Types].xml": "<Types/>"}), "save the sheet as 'CSV UTF-8'"),
        (zipped({"photo.jpg": "x"}), "the archive holds no input files"),
        (gzipped(parquet(ROWS)), "unpack it first"),
        (parquet(ROWS)[:-9], "cannot be read as Parquet"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:25],
)
def test_what_cannot_be_read_is_named_with_its_cause(refusal, content, message):
    said = refusal(content)
    assert "input0" in said and message in said


def test_citations_must_be_edges(refusal):
    assert "without --citations" in refusal(NUMBERED, citations=[NUMBERED])
    assert "columns named citing and cited" in refusal(NUMBERED, citations=["11,12,13\n"])
