"""What people export from a literature search, and what in such files is no reference."""

import csv
import io
import json
import shlex

import pytest

from tests.corpus.made_files import article, lines, pubmed
from tests.corpus.stored import pairs

# Whose PMIDs are a count, a year, a volume and a page below.
BYSTANDERS = pubmed(*map(article, (3, 12, 45, 2019)))


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def ris(*fields):
    return "TY  - JOUR\n" + "".join(f"{each[:2]}  - {each[3:]}\n" for each in fields) + "ER  - \n\n"


CITED = "Roe A, 2019, POND LETT, V12, P45, DOI 10.5555/a_1"
TWO_PAPERS = {
    "ris": ris("TI Newts", "PY 2019/03//", "DO 10.5555/A_1", "AB Newts regrow\ntails, 5% & more.")
    + ris("N2 Frogs sing.", "UR https://doi.org/10.5555/b", f"N1 References: Moe, 3, 45; {CITED}."),
    "web of science": "\ufeffFN Clarivate Analytics Web of Science\nVR 1.0\nPT J\nTI Newts\nPY 2019\n"
    "AB Newts regrow\n   tails, 5% & more.\nDI 10.5555/a_1\nUT WOS:1\nER\n\n"
    f"PT J\nAB Frogs sing.\nCR Moe D, 2019, MARSH, V3, P12\n   {CITED}\nDI 10.5555/b\nUT WOS:2\nER\n\nEF",
    "web of science, with tabs": "PT\tTI\tAB\tCR\tPY\tDI\tUT\n"
    "J\tNewts\tNewts regrow tails, 5% & more.\t\t2019\t10.5555/a_1\tWOS:1\n"
    f"J\t\tFrogs sing.\tMoe D, 2019, MARSH, V3, P12; {CITED}\t\t10.5555/b\tWOS:2\n",
    "bibtex": "% A note\n@article{ WOS:1,\nTitle = {{N}ewts},\nYear = 2019,\nDOI = {10.5555/a\\_1},\n"
    "Abstract = {Newts \\emph{regrow}\n   tails, 5% \\& more.},\n}\n\n"
    '@ARTICLE{12, abstract = "Frogs sing.", doi = {10.5555/b},\n'
    f"Cited-References = {{Moe, 45.\n {CITED}.}}}}",
    "scopus": table(
        ["Title", "Year", "DOI", "Abstract", "References", "PubMed ID", "EID"],
        ["Newts", 2019, "10.5555/a_1", "Newts regrow tails, 5% & more.", "", "", "2-s2.0-1"],
        [
            "",
            "",
            "10.5555/b",
            "Frogs sing.",
            "Moe, (2019) Pond, 12, 45; Roe, 3, doi:10.5555/a_1.",
            "",
            "2-s2.0-2",
        ],
    ),
    "dimensions": table(
        ["About the data: exported today."],
        ["Publication ID", "DOI", "Title", "Abstract", "PubYear", "Times cited", "Cited references"],
        ["pub.1000000001", "10.5555/a_1", "Newts", "Newts regrow tails, 5% & more.", 2019, 3, ""],
        [
            "pub.1000000002",
            "10.5555/b",
            "",
            "Frogs sing.",
            "",
            0,
            "[Roe; Poe]|[]|Pond|2019|12|45||pub.1000000001|3",
        ],
    ),
    "lens": table(
        ["Lens ID", "Title", "Publication Year", "Abstract", "PMID", "DOI", "References"],
        ["001-111-111-111-111", "Newts", 2019, "Newts regrow tails, 5% &amp; more.", "", "10.5555/a_1", ""],
        [
            "002-222-222-222-22X",
            "",
            "",
            "Frogs sing.",
            "",
            "10.5555/b",
            "001-111-111-111-111; 009-999-999-999-999",
        ],
    ),
    "lens's api": json.dumps(
        {
            "total": 2,
            "data": [
                {
                    "lens_id": "001-111-111-111-111",
                    "title": "Newts",
                    "year_published": 2019,
                    "abstract": "<p>Newts regrow tails, 5% & more.</p>",
                    "external_ids": [
                        {"type": "doi", "value": "10.5555/a_1"},
                        {"type": "magid", "value": "12"},
                    ],
                },
                {
                    "lens_id": "002-222-222-222-22X",
                    "abstract": "Frogs sing.",
                    "external_ids": [{"type": "doi", "value": "10.5555/b"}],
                    "references": [{"lens_id": "001-111-111-111-111"}],
                },
            ],
        }
    ),
}


@pytest.mark.parametrize("export", TWO_PAPERS)
def test_an_export_gives_its_papers_and_only_the_references_that_are_ids(read, export):
    corpus = read(BYSTANDERS, TWO_PAPERS[export].replace("\r", "").replace("\n", "\r\n"))
    newts = corpus.papers["10.5555/a_1"]
    assert (newts["title"], newts["year"], newts["text"]) == ("Newts", 2019, "Newts regrow tails, 5% & more.")
    assert (len(corpus.papers), corpus.texts["10.5555/b"]) == (6, "Frogs sing.")
    assert corpus.edges == pairs("10.5555/b>10.5555/a_1")


def test_all_the_exports_together_are_two_papers(read):
    corpus = read(*TWO_PAPERS.values())
    assert (len(corpus.papers), corpus.edges) == (2, pairs("10.5555/b>10.5555/a_1"))


@pytest.mark.parametrize(
    ("fields", "is_pmid"),
    [
        (["DB Scopus", "C2 12"], True),
        (["DP NLM", "AN 12", "ID 3"], True),
        (["DB Ovid MEDLINE(R)", "ID 12"], True),
        (["DB Medline", "UR https://www.embase.com/search", "C5 12"], True),
        (["C3 PUBMED 12,EMBASE 3"], True),
        (["UR https://pubmed.ncbi.nlm.nih.gov/12/"], True),
        (["ID 12", "AN 12", "C2 12", "C5 12"], False),
        (["DB Embase", "DB Medline", "ID 12", "AN 12"], False),
        (["DB Ovid MEDLINE(R)", "DP Ovid Technologies", "ID 12"], False),
    ],
)
def test_a_number_in_ris_is_a_pmid_only_where_its_writer_puts_one(read, fields, is_pmid):
    ids = set(read(ris("AB Text.", "DO 10.5555/a", *fields)).papers)
    assert ids == {"12" if is_pmid else "10.5555/a"}


def test_ris_that_went_through_a_word_processor(read):
    assert read(TWO_PAPERS["ris"].replace("  - ", " \u00a0\u2013 ")).edges == pairs("10.5555/b>10.5555/a_1")


def test_entries_with_no_id_stay_apart_though_their_keys_are_alike(read):
    entries = ["@misc{roe, abstract = {M\\\"{u}ller's $\\alpha$.}}", "@misc{roe, abstract = {Other.}}"]
    assert sorted(read(*entries, "\n".join(entries)).texts.values()) == ["Müller's α.", "Other."]


@pytest.mark.parametrize(
    "cut",
    ["TY  - JOUR\nAB  - Cut", "PT J\nAB Cut", "@article{a,\nabstract = {Cut"],
    ids=["ris", "wos", "bib"],
)
def test_an_export_that_is_cut_short_is_refused(refusal, cut):
    assert "input0, line 1" in refusal(cut)


def test_europe_pmc(read):
    def page(*results):
        return json.dumps({"hitCount": 3, "request": {"query": "newts"}, "resultList": {"result": results}})

    notice = {"commentCorrection": [{"id": "9", "source": "MED", "type": "Retraction in"}]}
    results = page(
        {
            "id": "101",
            "source": "MED",
            "pubYear": "2019",
            "abstractText": "<h4>Aim</h4>P<0.01 at >5 <i>mg</i>.",
        },
        {"id": "101", "source": "CBA", "pubYear": "2020", "abstractText": "Another database's 101."},
        {"id": "102", "source": "MED", "abstractText": "Wrong.", "commentCorrectionList": notice},
    )
    request = {"id": "101", "source": "CBA"}
    cited = {"reference": [{"id": "101", "source": "MED"}, {"id": "12", "source": "AGR"}, {"pubYear": 2019}]}
    references = [
        {"hitCount": 3, "request": request, "referenceList": cited},
        {"hitCount": 0, "request": request},
    ]
    corpus = read(BYSTANDERS, results, page(), *map(json.dumps, references))
    assert (len(corpus.papers), corpus.texts["101"]) == (6, "Aim: P<0.01 at >5 mg.")
    assert corpus.edges == pairs("CBA:101>101")


@pytest.mark.parametrize(
    "cell",
    [
        "Roe A. Newts. Pond 2019;12(3):45. doi:10.5555/a(1)b.",
        "Roe A, Pond, 2019, 12, 45, https://doi.org/10.5555/a(1)b/",
        "Roe A (2019) Pond 12 45 (doi: 10.5555/a(1)b).",
        "Roe|2019|12|45|[10.5555/a(1)b]",
        "Roe; 2019; 12; <https://doi.org/10.5555/a%281%29b?via=3>",
        '["Roe A, 2019, 12, DOI 10.5555/a(1)b.", "Moe D 2019 3 45"]',
        "https://doi.org/10.5555/a(1)b#section",
    ],
)
def test_a_formatted_reference_gives_its_doi_and_nothing_else(read, cell):
    rows = table(["doi", "abstract", "references"], ["10.5555/a(1)b", "A.", ""], ["10.5555/c", "C.", cell])
    assert read(BYSTANDERS, rows).edges == pairs("10.5555/c>10.5555/a(1)b")


def advised(message):
    """Each --column in a message, as a setting."""
    return [dict([shlex.split(each)[0].split("=")]) for each in message.split("--column ")[1:]]


@pytest.mark.parametrize(
    "rows",
    [
        "Cites,DOI,Abstract\n45,10.5555/a,A.\n12,10.5555/b,B.\n",
        "References,PMID,Abstract\n45,9001,A.\n12,9002,B.\n,9003,C.\n",
    ],
)
def test_a_column_that_may_be_a_count_is_refused_with_advice_that_works(read, refusal, rows):
    as_count, as_ids = advised(refusal(BYSTANDERS, rows))
    assert read(BYSTANDERS, rows, columns=as_count).edges == set()
    assert {cited for _, cited in read(BYSTANDERS, rows, columns=as_ids).edges} == {"45", "12"}


def test_a_retraction_that_is_no_yes_or_no_is_refused(read, refusal):
    rows = "id,abstract,Is retracted\na,A.,FALSE\nb,B.,2021-03-04\n"
    assert "line 3: '2021-03-04' in the column 'Is retracted'" in (message := refusal(rows))
    assert set(read(rows, columns=advised(message)[0]).papers) == {"a", "b"}
    assert set(read(rows, skip_bad=True).papers) == {"a"}


@pytest.mark.parametrize(
    "abstract",
    [
        "<jats:p>Newts &amp;amp; frogs&amp;nbsp;differ (p&amp;lt;0.05).</jats:p>",
        "&lt;p&gt;Newts &amp;amp; &lt;i&gt;frogs&lt;/i&gt; differ (p&amp;lt;0.05).&lt;/p&gt;",
        "<jats:p>&lt;p&gt;Newts &amp;amp; frogs differ (p&amp;lt;0.05).&lt;/p&gt;</jats:p>",
    ],
)
def test_crossrefs_markup_becomes_text_however_often_it_was_escaped(read, abstract):
    works = lines([{"DOI": "10.5555/a", "title": ["&lt;i&gt;Ponds&lt;/i&gt;"], "abstract": abstract}])
    paper = read(works).papers["10.5555/a"]
    assert (paper["title"], paper["text"]) == ("Ponds", "Newts & frogs differ (p<0.05).")
