"""One paper, many ids: which records merge, and which paper an id names."""

import json
import random

import pyarrow.parquet as pq
import pytest

from cite_megatron.corpus import batches, files
from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.merge import aliases
from cite_megatron.corpus.merge import write as merging
from cite_megatron.corpus.show import show_paper
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.pairs.eligible import find_excluded
from cite_megatron.errors import InputError
from tests.corpus.made_files import (
    article,
    deletion,
    full_text,
    lines,
    other_ids,
    pubmed,
    reference,
    work,
    write,
    xref,
)
from tests.corpus.stored import Stored, pairs


@pytest.mark.quick
def test_edges_and_show_take_any_id(tmp_path):
    by_doi = reference("10.1/A", ' IdType="doi"')
    xml = pubmed(
        article(1, in_data=other_ids(doi="10.1/a", pmc="PMC11")),
        article(2, in_data=f"{other_ids(doi='10.1/b')}<ReferenceList>{by_doi}</ReferenceList>"),
        article(3),
    )
    inputs = [write(tmp_path / "a.xml", xml), write(tmp_path / "b.jsonl", lines([work(30, pmid=3)]))]
    edges = write(tmp_path / "edges.csv", "citing,cited\nW30,https://doi.org/10.1/B\n3,pmc11\n")
    ingest(inputs, tmp_path / "corpus", citations=edges)
    assert Stored(tmp_path / "corpus").edges == pairs("2>1 3>2 3>1")
    for id in ("1", "PMC11", "doi:10.1/A"):
        paper = json.loads(show_paper(tmp_path / "corpus", id, as_json=True))
        assert (paper["id"], paper["other_ids"]) == ("1", {"pmcid": ["PMC11"], "doi": ["10.1/a"]})
    assert "Other ids: W30" in show_paper(tmp_path / "corpus", "https://openalex.org/W30")


def test_an_id_that_two_papers_claim_links_neither_and_excludes_both(tmp_path):
    xml = pubmed(*(article(n, in_data=other_ids(doi="10.1/same")) for n in (1, 2)), article(3))
    edges = write(tmp_path / "edges.csv", "3,10.1/same\n10.1/same,3\n3,1\n3,2\n")
    summary = ingest(write(tmp_path / "a.xml", xml), tmp_path / "corpus", citations=edges)
    stored = Stored(tmp_path / "corpus")
    assert (summary["shared_ids"], stored.dropped("references")) == (1, {"shared_id": 2})
    assert stored.edges == pairs("3>1 3>2")
    found = Corpus.open(tmp_path / "corpus").resolve(["10.1/same", "3", "404"])
    assert (found.nodes.tolist(), found.matched.tolist()) == ([-1, 2, -1], [True, True, False])
    assert found.papers.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="several papers claim .* '1', '2'"):
        show_paper(tmp_path / "corpus", "10.1/same")


def test_exclusions_use_any_id(tmp_path):
    works = [work(1, pmid=901), work(2, doi="10.1/b"), work(3, pmcid="PMC7"), work(4, pmid=904)]
    ingest(write(tmp_path / "works.jsonl", lines(works)), tmp_path / "corpus")
    lists = {"qa.json": '{"901": {}, "4": {}}', "table.csv": "pmid,doi,pmcid\n902,10.1/B,\n,,7\n"}
    names = tuple(str(write(tmp_path / name, content)) for name, content in lists.items())
    nodes, account = find_excluded(Corpus.open(tmp_path / "corpus"), names, keep_pubmedqa=True)
    assert (nodes.tolist(), [file["papers"] for file in account["files"]]) == ([0, 1, 2], [1, 2])


ONE = article(1, in_data=other_ids(doi="10.1/a"))
MERGES = {
    "by pmid, though the dois differ": ([ONE], [work(5, pmid=1, doi="10.1/b")], {"1"}),
    "by doi": ([ONE], [work(5, doi="10.1/a")], {"1"}),
    "not by doi if the pmids differ": ([ONE], [work(5, pmid=2, doi="10.1/a")], {"1", "W5"}),
    "not two of one source": ([ONE], [work(5, pmid=1), work(6, pmid=1)], {"1", "W5", "W6"}),
    "the one that the doi singles out": (
        [ONE],
        [work(5, pmid=1, doi="10.1/a"), work(6, pmid=1)],
        {"1", "W6"},
    ),
    "an abstract from either": ([article(1, "")], [work(5, pmid=1)], {"W5"}),
    "a retraction from either": ([ONE, article(2)], [work(5, pmid=1, is_retracted=True)], {"2"}),
    "not with what is deleted": ([ONE, deletion(1)], [work(5, pmid=1)], {"W5"}),
    "not by a replaced record's id": ([ONE, article(1)], [work(5, doi="10.1/a")], {"1", "W5"}),
}


@pytest.mark.parametrize("case", MERGES)
def test_which_records_merge_in_either_order(read, case):
    records, works, papers = MERGES[case]
    for contents in ([pubmed(*records), lines(works)], [lines(works), pubmed(*records)]):
        assert set(read(*contents).papers) == papers


def test_a_tables_own_numbers_are_not_its_pmids(read, refusal):
    table = "id,pmid,abstract,references\n1,2,First.,\n2,77,Second.,1\n3,,Third.,2\n"
    corpus = read(table, citations=["77,3\n"])
    assert (len(corpus.papers), corpus.edges) == (3, pairs("2>1 3>2 2>3"))
    assert "1 is also the PMID" in refusal(table, pubmed(ONE))


def test_a_reference_with_only_a_doi_gives_one_passage(read):
    text = full_text(2, f"<p>See [{xref(1)}] and [{xref(2)}]. Also [{xref(2)}].</p>", [1, "10.1/A"])
    text = text.replace('"pmid">10.1/A', '"doi">10.1/A')
    corpus = read(pubmed(ONE, article(2, "")), text)
    assert corpus.texts["2"] == "From the full text."
    assert corpus.passages == {("2", "1", "See [1] and [2]."), ("2", "1", "Also [2].")}


def spellings(number):
    return {
        "pmid": str(number),
        "doi": f"10.5555/p{number}",
        "openalex": f"W{number + 100}",
        "s2_corpus": f"CorpusId:{number + 200}",
    }


@pytest.mark.parametrize("seed", range(12))
def test_a_world_that_three_sources_describe(tmp_path, monkeypatch, seed):
    """Each source lists some papers and citations. All give the DOI, so the true graph is their union."""
    for module, name in (
        (merging, "_SMALL_SHARD_PAPERS"),
        (aliases, "_FILE_ROWS"),
        (batches, "_BATCH_RECORDS"),
    ):
        monkeypatch.setattr(module, name, 7)
    monkeypatch.setattr(files, "_GATHERED_BYTES", 500)
    rng, world = random.Random(seed), range(1, 41)
    in_pubmed, in_openalex, in_s2 = (set(rng.sample(world, 22)) for _ in range(3))
    with_pmid, with_abstract = set(rng.sample(world, 20)), set(rng.sample(sorted(in_s2), 12))
    cites = [{n: rng.sample(world, 3) for n in source} for source in (in_pubmed, in_openalex, in_s2)]
    known = {n: {"doi"} | ({"pmid"} if n in in_pubmed | in_openalex & with_pmid else set()) for n in world}
    for kind, source in (("openalex", in_openalex), ("s2_corpus", in_s2)):
        for n in source:
            known[n].add(kind)
    doi = {n: spellings(n)["doi"] for n in world}
    contents = [
        pubmed(*(article(n, cites=c, in_data=other_ids(doi=doi[n].upper())) for n, c in cites[0].items())),
        lines(
            work(n + 100, [m + 100 for m in c], f"Paper {n}.", doi=doi[n], pmid=n if n in with_pmid else None)
            for n, c in cites[1].items()
        ),
        lines(
            {"corpusid": n + 200, "externalids": {"DOI": doi[n]}, "title": f"T{n}", "year": 1950}
            for n in in_s2
        ),
        lines(
            {"corpusid": n + 200, "openaccessinfo": None, "abstract": f"Paper {n}."} for n in with_abstract
        ),
        lines({"citingcorpusid": n + 200, "citedcorpusid": m + 200} for n, c in cites[2].items() for m in c),
    ]
    rng.shuffle(contents)
    summary = ingest([write(tmp_path / str(at), each) for at, each in enumerate(contents)], tmp_path / "c")

    papers = in_pubmed | in_openalex | with_abstract
    edges = {
        (n, m)
        for kind, source in zip(("pmid", "openalex", "s2_corpus"), cites, strict=True)
        for n, cited in source.items()
        for m in cited
        if n != m and {n, m} <= papers and kind in known[m]
    }
    stored = Stored(tmp_path / "c")
    number = {id: int(text[6:-1]) for id, text in stored.texts.items()}
    assert sorted(number.values()) == sorted(papers)
    assert {(number[a], number[b]) for a, b in stored.edges} == edges
    assert (summary["records"]["read"], summary["references"]["read"]) == (78, 198)
    for id, n in number.items():
        given = (f"Title {n}", 2001) if n in in_pubmed else (f"T{n}", 1950) if n in in_s2 else ("", None)
        assert (stored.papers[id]["title"], stored.papers[id]["year"]) == given
    assert stored.summary["years"].get("1950", 0) == len(papers & in_s2 - in_pubmed)

    ids = list(number.items())
    ids += [(row["id"], ids[row["node"]][1]) for row in pq.read_table(tmp_path / "c/ids").to_pylist()]
    assert sorted(ids) == sorted((spellings(n)[kind], n) for n in papers for kind in known[n])
    nodes = Corpus.open(tmp_path / "c").find([id for id, _ in ids])
    assert [ids[node][1] for node in nodes] == [n for _, n in ids]
