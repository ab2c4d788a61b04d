"""The same files give the same corpus in any order, and one source never undoes another."""

import itertools
import json
import random
import shlex

import pytest

from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.store import Corpus
from cite_megatron.errors import InputError
from tests.corpus.made_files import article, lines, other_ids, pubmed, retracted, work, write
from tests.corpus.stored import Stored, pairs


def in_every_order(read, *contents):
    first, *others = (read(*order) for order in itertools.permutations(contents))
    assert all((each.papers, each.edges) == (first.papers, first.edges) for each in others)
    return first


def test_a_table_of_pmids_takes_nothing_from_pubmed(read):
    xml = pubmed(article(1), article(2, cites=[1]), retracted(4), article(5), article(6, cites=[5, 7]))
    corpus = in_every_order(read, xml, "pmid,abstract\n2,My copy.\n4,My copy.\n5,\n7,New.\n")
    assert corpus.texts == {"1": "Paper 1.", "2": "Paper 2.", "5": "Paper 5.", "6": "Paper 6.", "7": "New."}
    assert corpus.edges == pairs("2>1 6>5 6>7")


def test_pubmeds_export_keeps_the_references_of_its_xml(read):
    xml = pubmed(article(1), article(2, cites=[1]))
    assert in_every_order(read, xml, "PMID- 2\nAB  - Exported.\n").edges == pairs("2>1")


def test_exports_with_ids_of_their_own_merge_and_tables_that_share_ids_update(read):
    header = "id,pmid,doi,abstract,references\n"
    first = header + "a1,1,10.1/a,Mice.,\na2,,10.1/b,Rats.,a1\n"
    corpus = read(first, header + "b1,1,,Mice.,\nb2,,10.1/b,Rats.,\nb3,3,,Voles.,b2\n")
    assert (len(corpus.papers), len(corpus.edges)) == (3, 2)
    corpus = read(first, header + "a2,,10.1/b,Corrected.,\n")
    assert (corpus.texts, corpus.edges) == ({"a1": "Mice.", "a2": "Corrected."}, set())


def test_a_file_that_comes_late_still_applies_by_name(tmp_path):
    write(tmp_path / "months/02.csv", "id,abstract\n1,Corrected.\n")
    ingest(tmp_path / "months", tmp_path / "corpus")
    write(tmp_path / "months/01.csv", "id,abstract\n1,Outdated.\n2,Other.\n")
    ingest(tmp_path / "months", tmp_path / "corpus")
    assert Stored(tmp_path / "corpus").texts == {"1": "Corrected.", "2": "Other."}


def test_a_retraction_reaches_every_record_of_the_paper(read):
    xml = pubmed(article(1), retracted(4), article(5, in_data=other_ids(doi="10.1/e")))
    works = lines([work(4, pmid=4, doi="10.1/d"), work(44, pmid=4), work(45, doi="10.1/d")])
    table = "doi,abstract,retracted\n10.1/d,Copy.,no\n10.1/e,,yes\n"
    assert set(in_every_order(read, xml, works, table).papers) == {"1"}


A, B = "a" * 40, "b" * 40
BATCH = [
    {"paperId": A, "title": "Newts", "abstract": "Newts.", "references": [{"paperId": B}]},
    {"paperId": B, "title": "Frogs", "abstract": "Frogs.", "references": []},
]


@pytest.mark.parametrize(
    "page",
    [
        {
            "offset": 0,
            "data": [{"citedPaper": {"paperId": id, "title": None, "abstract": None}} for id in (A, B)],
        },
        {"data": None, "citingPaperInfo": {"title": "Withheld"}},
        [{"paperId": A, "abstract": "Newts.", "references": []}],
    ],
)
def test_a_partial_answer_erases_nothing(read, page):
    corpus = in_every_order(read, json.dumps(BATCH), json.dumps(page))
    assert (corpus.texts, corpus.edges) == ({A: "Newts.", B: "Frogs."}, {(A, B)})
    assert corpus.papers[A]["title"] == "Newts"


def test_a_selection_of_openalexs_fields_adds_and_an_update_replaces(read):
    works = lines([work(1, is_retracted=False), work(2, [1], is_retracted=False), work(3, is_retracted=True)])
    corpus = in_every_order(
        read, works, lines([work(2), work(3), {"id": "W1", "ids": {}, "publication_year": 1999}])
    )
    assert (set(corpus.papers), corpus.edges, corpus.papers["W1"]["year"]) == (
        {"W1", "W2"},
        pairs("W2>W1"),
        1999,
    )
    assert read(works, lines([work(2, is_retracted=False)])).edges == set()


MINE = "id,abstract,references\n1,Bridges.,\n2,Roads.,1\n"


@pytest.mark.parametrize("held", [1, 9], ids=["as a paper", "only as a reference"])
@pytest.mark.parametrize("table_first", [False, True])
def test_own_numbers_beside_pubmed_are_refused_with_advice_that_works(tmp_path, held, table_first):
    files = [
        write(tmp_path / "p.xml", pubmed(article(held), article(8, cites=[1]))),
        write(tmp_path / "t.csv", MINE),
    ]
    first, second = reversed(files) if table_first else files
    ingest(first, tmp_path / "corpus")
    with pytest.raises(InputError, match="t.csv: the ids in its column 'id' .* --id-prefix NAME"):
        ingest(second, tmp_path / "corpus")
    ingest(files[1], tmp_path / "corpus", id_prefix="my")
    ingest(files[0], tmp_path / "corpus")
    corpus = Stored(tmp_path / "corpus")
    assert set(corpus.papers) == {str(held), "8", "my1", "my2"}
    assert corpus.edges == pairs("my2>my1 8>1" if held == 1 else "my2>my1")


def test_numbers_that_are_pmids_link(read, refusal):
    xml = pubmed(article(1), article(8, cites=[2]))
    assert read(xml, MINE.replace("Bridges", "Paper 1")).edges == pairs("2>1 8>2")
    field, column = shlex.split(refusal(xml, MINE).rpartition("--column ")[2])[0].split("=")
    assert read(xml, MINE, columns={field: column}).edges == pairs("2>1 8>2")
    # No count gives such numbers by chance, unless the papers show it.
    xml = pubmed(article(31452104, cites=[19567890]), article(28000417))
    table = "id,abstract,references\n19567890,Mine.,28000417\n"
    assert read(xml, table).edges == pairs("31452104>19567890 19567890>28000417")
    assert "also the PMID" in refusal(xml, table + "31452104,A patent.,\n")


def test_two_tables_that_each_count_from_one_do_not_replace_each_other(refusal):
    tables = (f"id,doi,abstract\n1,10.1/{each}1,One.\n2,10.1/{each}2,Two.\n" for each in "ab")
    assert "papers with other DOIs" in refusal(*tables)


def world(rng):
    """Files of eight sources about 30 papers, and the papers and edges that they must give.

    Every record has its paper's DOI, and every reference names a DOI or a record of the same file.
    """
    numbers = range(1, 31)
    listed = [{n: rng.sample(numbers, 2) for n in rng.sample(numbers, 9)} for _ in range(8)]
    for source in listed[:3]:
        source.update({n: rng.sample(sorted(source), 2) for n in source})
    gone = {rng.choice(sorted(source)) for source in listed[:2]}  # retracted
    xml, alex, scholar, crossref, table, export, ris, wos = (each.items() for each in listed)

    def doi(n):
        return f"10.5555/p{n}"

    def dois(cited, between=" "):
        return between.join(map(doi, cited))

    def kinds(n):
        kind = "<PublicationType UI='D016441'>Retracted Publication</PublicationType>"
        return f"<PublicationTypeList>{kind}</PublicationTypeList>" * (n in gone)

    files = {
        "pubmed.xml": pubmed(
            *(article(n, f"P{n} xml", c, in_data=other_ids(doi=doi(n)), in_article=kinds(n)) for n, c in xml)
        ),
        "alex.jsonl": lines(work(n, c, f"P{n} alex", doi=doi(n), is_retracted=n in gone) for n, c in alex),
        "scholar.jsonl": lines(
            {
                "paperId": f"{n:a>40}",
                "externalIds": {"DOI": doi(n)},
                "abstract": f"P{n} scholar",
                "year": 1990,
                "references": [{"paperId": f"{m:a>40}"} for m in c],
            }
            for n, c in scholar
        ),
        "crossref.jsonl": lines(
            {"DOI": doi(n), "title": [f"T{n}"], "reference": [{"DOI": doi(m)} for m in c]}
            for n, c in crossref
        ),
        "table.csv": "pmid,doi,abstract,references\n"
        + "".join(f"{n},{doi(n)},P{n} table,{dois(c)}\n" for n, c in table),
        "export.csv": "id,doi,abstract,references\n"
        + "".join(f"x{n},{doi(n)},P{n} export,{dois(c)}\n" for n, c in export),
        "library.ris": "".join(
            f"TY  - JOUR\nDO  - {doi(n)}\nAB  - P{n} ris\nCR  - {dois(c, '; ')}\nER  - \n" for n, c in ris
        ),
        "wos.txt": "".join(
            f"PT J\nAB P{n} wos\nDI {doi(n)}\nCR DOI {doi(c[0])}\n   DOI {doi(c[1])}\nER\n" for n, c in wos
        ),
    }
    papers = {n for source in listed[:3] + listed[4:] for n in source} - gone
    edges = {(n, m) for source in listed for n in source for m in source[n] if n != m and {n, m} <= papers}
    return files, papers, edges


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_and_split_sources_give_the_corpus_of_one_call(tmp_path, seed):
    rng = random.Random(seed)
    files, papers, edges = world(rng)
    paths = [write(tmp_path / name, content) for name, content in files.items()]
    ingest(paths, tmp_path / "at_once")
    whole = Stored(tmp_path / "at_once")
    number = {id: int(text.split()[0][1:]) for id, text in whole.texts.items()}
    assert sorted(number.values()) == sorted(papers)
    assert {(number[a], number[b]) for a, b in whole.edges} == edges

    for trial in range(2):
        rng.shuffle(paths)
        for start, end in itertools.pairwise([0, *sorted(rng.sample(range(2, 8), 2)), 8]):
            summary = ingest(paths[start:end], tmp_path / str(trial))
        assert Corpus.open(tmp_path / str(trial)).fingerprint == whole.summary["fingerprint"]
        assert summary == {key: whole.summary[key] for key in summary}
