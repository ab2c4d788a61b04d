"""Each publisher's download, laid out as its documentation describes it."""

import json

import pyarrow as pa
import pytest

from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.show import show_paper
from cite_megatron.dataset.sources import open_corpus
from tests.corpus.made_files import (
    article,
    full_text,
    gzipped,
    lines,
    other_ids,
    pubmed,
    tar,
    work,
    write,
    xref,
)
from tests.corpus.stored import Stored, pairs
from tests.corpus.test_formats import parquet

PUBMED = pubmed(*(article(n, in_data=other_ids(doi=f"10.1/p{n}")) for n in (1, 2, 3)))
INDEX = {"to": [0, 4], "be": [1, 5], "or": [2], "not": [3]}


def unpacked(folder, files):
    for name, content in files.items():
        write(folder / name, gzipped(content) if name.endswith(".gz") else content)
    return folder


def article_folder(number, version=1, body="", cites=(), **facts):
    name = f"PMC{number}.{version}"
    about = {"pmcid": f"PMC{number}", "version": version, "pmid": number, "is_retracted": False, **facts}
    return {
        f"{name}/{name}.xml": full_text(number, body, cites).replace(">77<", f">PMC{number}<"),
        f"{name}/{name}.json": json.dumps(about, indent=1),
        f"{name}/{name}.txt": "The article, as plain text.",
        f"{name}/{name}.pdf": b"%PDF",
        f"{name}/table_s1.csv": "id,abstract\n999,A supplement.\n",
        f"metadata/{name}.json": json.dumps(about),
    }


@pytest.mark.quick
@pytest.mark.parametrize("way", ["folder", "glob", "archive"])
def test_pubmed_centrals_article_folders(tmp_path, way):
    files = article_folder(1, doi="10.1/a") | article_folder(3, is_retracted=True)
    for version in (2, 10):
        files |= article_folder(2, version, f"<p>Version {version} [{xref(1)}].</p>", [1])
    folder = unpacked(tmp_path / "pmc", files)
    given = {"folder": folder, "glob": f"{folder}/**/*", "archive": write(tmp_path / "pmc.tar", tar(files))}
    ingest(given[way], tmp_path / "corpus")
    corpus = Stored(tmp_path / "corpus")
    assert (set(corpus.papers), corpus.passages) == ({"1", "2"}, {("2", "1", "Version 10 [1].")})
    assert json.loads(show_paper(tmp_path / "corpus", "10.1/a", as_json=True))["cited_by"] == ["2"]


def test_a_new_article_costs_only_its_group(tmp_path, monkeypatch, parsed):
    monkeypatch.setattr("cite_megatron.corpus.inputs.GROUP_ARTICLES", 4)
    for number in set(range(1, 31)) - {17}:
        unpacked(tmp_path / "pmc", {k: v for k, v in article_folder(number).items() if k.startswith("PMC")})
    assert 3 < ingest(tmp_path / "pmc", tmp_path / "corpus")["files"] < 15
    parsed.clear()
    unpacked(tmp_path / "pmc", {k: v for k, v in article_folder(17).items() if k.startswith("PMC")})
    summary = ingest(tmp_path / "pmc", tmp_path / "corpus")
    assert (summary["papers"], summary["records"]["dropped"]["replaced"]) == (30, 0) and len(parsed) <= 2


@pytest.mark.parametrize("prefix", ["", "j:"])
def test_jats_in_a_namespace(read, prefix):
    xml = full_text(9, f"<p>See [{xref(1)}].</p>", [1]).replace("</", "\0").replace("<", f"<{prefix}")
    declared = f'article xmlns{":j" if prefix else ""}="https://jats.nlm.nih.gov/ns/archiving/1.3/" '
    corpus = read(PUBMED, xml.replace("\0", f"</{prefix}").replace("article ", declared, 1))
    assert (corpus.texts["9"], corpus.passages) == ("From the full text.", {("9", "1", "See [1].")})


MATHML, TEX = "<mml:math><mml:mi>β</mml:mi></mml:math>", r"<tex-math>\beta</tex-math>"
ANNOTATED = r"<mml:semantics><mml:mi>β</mml:mi><mml:annotation>\beta</mml:annotation></mml:semantics>"


@pytest.mark.parametrize(
    "forms",
    [
        MATHML + TEX,
        f"<alternatives>{TEX}<inline-graphic/>{MATHML}</alternatives>",
        f"<mml:math>{ANNOTATED}</mml:math>",
    ],
)
def test_a_formula_appears_once(read, forms):
    abstract = f"<abstract><p>The rate <inline-formula>{forms}</inline-formula> fell.</p></abstract>"
    assert read(full_text(1, "", abstract=abstract)).texts == {"1": "The rate β fell."}


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_openalexs_snapshot(tmp_path, form, warned):
    def part(*works):
        flat = [
            {**each, "abstract_inverted_index": json.dumps(each["abstract_inverted_index"])} for each in works
        ]
        ids = pa.array([list(each["ids"].items()) for each in works], pa.map_(pa.string(), pa.string()))
        table = pa.Table.from_pylist([{k: v for k, v in each.items() if k != "ids"} for each in flat])
        return lines(works) if form == "jsonl" else parquet(table.append_column("ids", ids))

    name, dead = f"part_0000.{'gz' if form == 'jsonl' else form}", "https://openalex.org/W3,2026-08-14\n"
    files = {
        "manifest.json": '{"date": "2026-09-01", "entities": []}',
        "authors/updated_date=2026-07-01/part_0000.gz": lines([{"id": "https://openalex.org/A1"}]),
        "works/manifest.json": '{"files": []}',
        "works/deleted_ids.csv.gz": f"work_id,deleted_date\n{dead}",
        f"works/updated_date=2026-07-01/{name}": part(work(1, pmid=71), work(2, text="Old."), work(3, [1])),
        f"works/updated_date=2026-08-01/{name}": part(work(2, [1, 3], "New text."), work(4, [2])),
    }
    folder = unpacked(tmp_path / form, files)
    corpus = open_corpus(folder, tmp_path / "cache", workers=1)
    stored = Stored(corpus.path)
    assert stored.texts == {"W1": "A work.", "W2": "New text.", "W4": "A work."}
    assert (stored.edges, stored.dropped("records")) == (pairs("W2>W1 W4>W2"), {"replaced": 1, "deleted": 1})
    assert corpus.find(["71"]).tolist() == [0] and not warned()


@pytest.mark.parametrize(
    "index",
    [
        INDEX,
        json.dumps(INDEX),
        repr(INDEX),
        {"IndexLength": 6, "InvertedIndex": INDEX},
        json.dumps({"IndexLength": 6, "InvertedIndex": INDEX}),
        [[word, places] for word, places in INDEX.items()],
        [{"key": word, "value": places} for word, places in INDEX.items()],
    ],
)
@pytest.mark.parametrize("column", ["abstract_inverted_index", "abstract"])
def test_every_spelling_of_an_inverted_index(read, index, column):
    assert read(lines([{"id": "W1", column: index}])).texts == {"W1": "to be or not to be"}


def test_every_spelling_of_a_works_address(read):
    spellings = ["w{}", "openalex:W{}", "openalex.org/W{}", "https://openalex.org/works/w{}"]
    spellings += ["https://api.openalex.org/works/W{}", "http://www.openalex.org/W{}/"]
    rows = "".join(f"{each.format(n)},Text.,{each.format(n - 1)}\n" for n, each in enumerate(spellings, 1))
    assert read(f"id,abstract,references\n{rows}").edges == {(f"W{n + 1}", f"W{n}") for n in range(1, 6)}


def test_openalexs_pages_end_in_an_empty_one(read):
    pages = [json.dumps({"meta": {"count": 2}, "results": each}) for each in ([work(1), work(2, [1])], [])]
    assert read(*pages).edges == pairs("W2>W1")


def test_an_index_that_openalex_cut_short_is_skipped_unasked(read, warned):
    indexes = ['{"One":[0]}', '{"Two":[0]}', '{"Three":[0],"[12]}']
    corpus = read(parquet(pa.table({"id": ["W1", "W2", "W3"], "abstract_inverted_index": indexes})))
    assert (corpus.texts, corpus.dropped("records")) == ({"W1": "One", "W2": "Two"}, {"known_fault": 1})
    assert "input0, row 3: an inverted index that is cut short" in warned()


def test_semantic_scholars_datasets_are_joined(tmp_path):
    def paper(number, **ids):
        external = {"PubMed": None, "DOI": None, "CorpusId": str(number), **ids}
        facts = {"title": f"Title {number}", "year": 2000 + number, "publicationtypes": ["Review"]}
        return {"corpusid": number, "externalids": external, "citationcount": 4, **facts}

    def citation(citing, cited):
        return {"citationid": 9, "citingcorpusid": citing, "citedcorpusid": cited, "contexts": ["As in [1]."]}

    files = {
        "papers/20260901_a.gz": lines([paper(1, PubMed="3"), paper(2), paper(3)]),
        "abstracts/20260901_b.gz": lines(
            {"corpusid": n, "openaccessinfo": {"externalids": None}, "abstract": f"Text {n}."} for n in (2, 1)
        ),
        "citations/20260901_c.gz": lines(
            [citation(2, 1), citation("1", "2"), citation(2, None), citation(3, 1)]
        ),
        "authors/20260901_d.gz": lines([{"authorid": "1", "name": "A"}]),
    }
    ingest(unpacked(tmp_path / "s2", files), tmp_path / "corpus")
    corpus = Stored(tmp_path / "corpus")
    assert {
        id: (p["text"], p["title"], p["year"], p["publication_types"]) for id, p in corpus.papers.items()
    } == {f"CorpusId:{n}": (f"Text {n}.", f"Title {n}", 2000 + n, ["Review"]) for n in (1, 2)}
    assert corpus.edges == pairs("CorpusId:2>CorpusId:1 CorpusId:1>CorpusId:2")
    for id, text in (("3", "Text 1."), ("2", "Text 2.")):  # a PMID comes first
        assert json.loads(show_paper(tmp_path / "corpus", id, as_json=True))["text"] == text


@pytest.mark.parametrize("order", [1, -1])
def test_semantic_scholars_api_in_any_order_of_keys(read, order):
    a, b = "a" * 40, "b" * 40
    cited = [{"paperId": a, "title": "A"}, {"paperId": None, "title": "Unmatched"}]
    papers = [
        {
            "paperId": a,
            "corpusId": 5,
            "externalIds": {"DOI": "10.1/p1"},
            "abstract": None,
            "references": None,
        },
        {"paperId": b, "corpusId": 6, "externalIds": None, "abstract": "Two.", "references": cited},
    ]
    batch = json.dumps([None, *(dict(list(each.items())[::order]) for each in papers)])
    assert read(PUBMED, batch).edges == {(b, "1")}


def spans(text, *pieces):
    found = (
        {"start": (at := text.index(each)), "end": at + len(each), "attributes": a} for each, a in pieces
    )
    return json.dumps(list(found))


@pytest.mark.parametrize("release", ["s2orc", "s2orc_v2", "pdf_parses"])
def test_s2orcs_full_texts(read, release):
    text = "\nIt grows [1]. It stops [2].\nRoe. Doe."
    paragraph = spans(text, ("It grows [1]. It stops [2].", None))
    marks = spans(text, ("[1]", {"ref_id": "b0"}), ("[2]", {"ref_id": "b1"}))
    entries = spans(
        text, ("Roe.", {"id": "b0", "matched_paper_id": 5}), ("Doe.", {"id": "b1", "doi": "10.1/P2"})
    )
    record = {
        "s2orc": {
            "corpusid": 6,
            "content": {
                "text": text,
                "annotations": {"paragraph": paragraph, "bibref": marks, "bibentry": entries},
            },
        },
        "s2orc_v2": {
            "corpusid": 6,
            "body": {"text": text, "annotations": {"paragraph": paragraph, "bib_ref": marks}},
            "bibliography": {"text": text, "annotations": {"bib_entry": entries}},
        },
        "pdf_parses": {
            "paper_id": "6",
            "_pdf_hash": "",
            "abstract": [],
            "body_text": [
                {"text": text[:29], "cite_spans": [s | s["attributes"] for s in json.loads(marks)]}
            ],
            "bib_entries": {"b0": {"link": "5"}, "b1": {"link": "4"}},
        },
    }[release]
    ids = lines(
        {"corpusid": n, "externalids": {"PubMed": pmid}} for n, pmid in ((4, "2"), (5, "1"), (6, "3"))
    )
    corpus = read(PUBMED, ids, lines([record]))
    assert corpus.passages == {("3", "1", "It grows [1]."), ("3", "2", "It stops [2].")}


META = '"id","title","author","issue","volume","venue","page","pub_date","type","publisher","editor"\n'
EDGE_SOURCES = {
    "icite's newer api": [
        json.dumps({"data": [{"_id": "2", "pmid": 2, "citedPmids": [1], "citedByPmids": [3], "doi": None}]})
    ],
    "opencitations' api": [
        json.dumps(
            [
                {
                    "oci": "06-07",
                    "citing": "omid:br/06 doi:10.1/p2 openalex:W9",
                    "cited": "omid:br/07 pmid:1",
                },
                {"oci": "08-06", "citing": "pmid:404 doi:10.1/P3", "cited": "doi:10.1/p2"},
            ]
        )
    ],
    "opencitations' dumps": [
        "id,citing,cited,creation\noci:2-1,omid:br/2,omid:br/1,2020\noci:3-2,omid:br/3,omid:br/2,2021\n",
        META + "".join(f'"omid:br/{n} doi:10.1/p{n}","T",,,,,,"2001",,,\n' for n in (1, 2, 3)),
    ],
    "crossref": [
        json.dumps(
            {"items": [{"DOI": f"10.1/P{n}", "reference": [{"DOI": f"10.1/p{n - 1}"}]} for n in (2, 3)]}
        )
    ],
}


@pytest.mark.parametrize("source", EDGE_SOURCES)
def test_sources_of_edges_with_or_without_the_flag(read, source):
    for corpus in (read(PUBMED, citations=EDGE_SOURCES[source]), read(*EDGE_SOURCES[source], PUBMED)):
        assert (set(corpus.papers), corpus.edges) == ({"1", "2", "3"}, pairs("2>1 3>2"))


def test_crossrefs_works(read):
    abstract = (
        "<jats:title>Abstract</jats:title><jats:p>In <jats:italic>mice</jats:italic> &amp; rats.</jats:p>"
    )
    items = [
        {
            "DOI": "10.2/A",
            "title": ["On <i>mice</i>"],
            "abstract": abstract,
            "issued": {"date-parts": [[2011, 5]]},
            "reference": [{"key": "r1", "DOI": "10.1/p1"}, {"key": "r2", "unstructured": "Roe 2001"}],
        },
        {"DOI": "10.1/p2", "issued": {"date-parts": [[None]]}, "updated-by": [{"type": "retraction"}]},
    ]
    corpus = read(PUBMED, json.dumps({"status": "ok", "message": {"total-results": 2, "items": items}}))
    assert list(corpus.papers["10.2/a"].values())[1:4] == ["In mice & rats.", "On mice", 2011]
    assert (set(corpus.papers), corpus.edges) == ({"1", "3", "10.2/a"}, pairs("10.2/a>1"))
