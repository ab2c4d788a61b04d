"""`score --top`, against scikit-learn's TF-IDF and plain forward passes of transformers."""

import csv
import json
import random
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import cite_megatron as cm
from benchmarks.suggestions import draw_queries, recalls
from cite_megatron.cli.app import app
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.identities import keys_of_ids
from cite_megatron.evaluate.links import shortlist
from cite_megatron.evaluate.links.queries import Query
from cite_megatron.reading import Reading
from tests.evaluate.test_links import TEMPLATE, expected, write_csv

RANDOM = random.Random(0)


def words(count):
    """By Zipf's law, so that some words are common and most are rare."""
    drawn = RANDOM.choices(range(400), [1 / (n + 1) for n in range(400)], k=count)
    return " ".join(f"w{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in drawn)


PAPERS = [
    {
        "id": str(n),
        "title": f"=SUM {words(2)}" if n % 5 else "",
        "abstract": words(14),
        "year": 1990 + n // 20 if n % 11 else None,
        "references": [str(each) for each in RANDOM.sample(range(1, n), min(n - 1, 6))],
    }
    for n in range(1, 201)
]
SEEN = " ".join(paper["abstract"] for paper in PAPERS).split()
NEW = {"title": " ".join(RANDOM.sample(SEEN, 2)), "abstract": " ".join(RANDOM.sample(SEEN, 14))}


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suggestions")
    for name, papers in (("a", PAPERS[:120]), ("b", PAPERS[120:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(paper) + "\n" for paper in papers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cite_megatron.corpus.merge.write._SMALL_SHARD_PAPERS", 1)
        cm.ingest([folder / "a.jsonl", folder / "b.jsonl"], folder / "corpus", workers=1)
    assert len(Corpus.open(folder / "corpus").shards) == 2
    for name, paper in (("dataset", TEMPLATE["paper"]), ("titles", "{title}")):
        options = {"template": TEMPLATE | {"paper": paper}, "papers": {"max_words": 9}}
        build = cm.BuildConfig(tokenizer=model, pairs=4, heldout_pairs=0, **options)
        cm.build_dataset([folder / "corpus"], folder / name, build, workers=1)
    return folder


@pytest.fixture
def suggest(model, folder, tmp_path):
    def run(content, dataset="dataset", **options):
        file = tmp_path / "queries"
        if isinstance(content, pa.Table):
            pq.write_table(content, file)
        else:
            file.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
        options = {"top": 4, "shortlist": 4, "dataset": folder / dataset} | options
        return cm.suggest_references(model, file, corpus=folder / "corpus", **options)

    return run


def cosines(query):
    def text(paper):
        return f"{paper.get('title', '')} {paper['abstract']}"

    vectorizer = TfidfVectorizer(sublinear_tf=True)
    vectors = vectorizer.fit_transform(map(text, PAPERS))
    # scikit-learn drops a word that no paper has, where ours counts it as the rarest.
    assert set(vectorizer.build_analyzer()(text(query))) <= set(vectorizer.vocabulary_)
    return (vectors @ vectorizer.transform([text(query)]).T).toarray().ravel()


def written(paper):
    return " ".join("{title}: {abstract}".format(**paper).split()[:9])


@pytest.mark.parametrize("count", [1, 7, 10**12])
def test_the_shortlist_is_the_most_similar_papers_up_to_the_querys_year(count, folder, monkeypatch):
    monkeypatch.setattr(shortlist, "_CHUNK_PAPERS", 100)
    rng = random.Random(count)
    queries = [Query("", "", " ".join(rng.sample(SEEN, 20)), "", year) for year in [None, 1990, 1995] * 8]
    chunks = shortlist.shortlists(Corpus.open(folder / "corpus"), queries, count)
    found = [each for chunk in chunks for each in chunk]
    assert [query for query, _ in found] == queries
    for query, listed in found:
        allowed = [(paper["year"] or 0) <= (query.year or 9999) for paper in PAPERS]
        right = cosines({"abstract": query.text}) * allowed
        best = np.sort(right[allowed])[::-1][:count]
        ids = np.array(listed["id"].to_pylist(), int)
        assert len(set(ids)) == len(ids) and np.array(allowed)[ids - 1].all()
        # Weights have ten bits, so papers that are all but equally similar may change places.
        assert listed["similarity"].to_pylist() == pytest.approx(best, abs=0.002)
        assert right[ids - 1] == pytest.approx(best, abs=0.003)


@pytest.mark.quick
def test_the_model_ranks_the_shortlist_in_its_template(model, folder, tmp_path, capsys):
    rows = [["My draft"], [], ["Abstract", "ID", "Title"], [NEW["abstract"], "@mine", NEW["title"]]]
    command = [
        "score",
        model,
        write_csv(tmp_path / "queries.csv", rows, delimiter=";"),
        "--top=3",
        "--shortlist=8",
    ]
    command += ["--corpus", folder / "corpus", "--dataset", folder / "dataset"]
    app(list(map(str, command)), standalone_mode=False)
    printed = capsys.readouterr().out
    app(list(map(str, [*command, "-o", tmp_path / "out.csv"])), standalone_mode=False)
    assert (tmp_path / "out.csv").read_text() == printed

    listed = np.argsort(-cosines(NEW))[:8]
    chances = expected(model, [(written(NEW), written(PAPERS[at])) for at in listed]).expected
    best = sorted(zip(chances, listed, strict=True), reverse=True)[:3]
    assert [at for _, at in best] != listed[:3].tolist()
    header, *found = csv.reader(printed.splitlines())
    assert header == ["first", "second", "p_linked", "rank", "title", "similarity"]
    for rank, (row, (chance, at)) in enumerate(zip(found, best, strict=True), 1):
        assert row[:2] == ["'@mine", PAPERS[at]["id"]]
        assert row[3:5] == [str(rank), PAPERS[at]["title"].replace("=", "'=")]
        assert float(row[2]) == pytest.approx(chance, rel=1e-3)
        assert float(row[5]) == pytest.approx(cosines(NEW)[at], abs=0.002)
    with pytest.raises(cm.InputError, match="exists already"):
        app(list(map(str, [*command, "-o", tmp_path / "out.csv"])), standalone_mode=False)


def test_a_text_under_first_is_a_whole_paper_and_gets_all_its_rows(suggest, model, tmp_path):
    rarest = min(SEEN, key=SEEN.count)
    texts = [f" {NEW['abstract']}", f"Only {rarest} is known"]
    assert np.count_nonzero(cosines({"abstract": rarest})) < 6
    suggest("First\n" + "\n".join(texts), output=tmp_path / "out.csv", top=6, shortlist=200)
    with (tmp_path / "out.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [row["first"] for row in rows] == [text for text in texts for _ in range(6)]
    for text in texts:
        pairs = [(" ".join(text.split()[:9]), written(paper)) for paper in PAPERS]
        chances = np.array(expected(model, pairs).expected)
        own = [row for row in rows if row["first"] == text]
        best = pytest.approx(np.sort(chances)[::-1][:6], rel=1e-3)
        assert [float(row["p_linked"]) for row in own] == best
        assert [chances[int(row["second"]) - 1] for row in own] == best


def test_a_paper_of_the_corpus_gets_the_same_references_however_it_is_given(suggest):
    paper = {key: PAPERS[61][key] for key in ("title", "abstract", "year")}
    right = suggest("62 \n")
    assert [each.first for each in right] == ["62"] * 4
    assert all(each.second != "62" and (PAPERS[int(each.second) - 1]["year"] or 0) <= 1993 for each in right)
    for name, content in (
        ("PMID: 62", "pmid,abstract\nPMID: 62,NA\n"),
        ("62", "first,id\n62,7\n"),
        (paper["abstract"], "first,title,year\n{abstract},{title},{year}\n".format(**paper)),
        (paper["abstract"], [paper | {"abstract": paper["abstract"].replace(" ", "\n ").split(" ")}]),
        ("x", pa.Table.from_pylist([paper | {"id": "x", "year": "1993-05-01"}])),
    ):
        assert suggest(content) == [each._replace(first=name) for each in right]


def test_a_query_is_known_by_its_id_its_abstract_or_its_title(suggest):
    title, abstract = PAPERS[61]["title"], PAPERS[61]["abstract"]
    revised = f"{abstract} and more"
    found = suggest(
        [
            {"id": "62", "abstract": revised},
            {"id": "by abstract", "abstract": abstract.upper() + "."},
            {"id": "by title", "abstract": revised, "title": title.lower()},
            {"id": "another paper", "abstract": revised},
        ]
    )
    assert len(found) == 16
    assert [each.first for each in found if each.second == "62"] == ["another paper"]


def test_an_accent_saved_apart_from_its_letter_changes_nothing(suggest):
    composed, apart = (
        suggest([{"abstract": f"{word} {NEW['abstract']}"}]) for word in ("caf\xe9", "cafe\u0301")
    )
    assert composed == apart


def test_a_model_of_titles_needs_titles(suggest):
    found = suggest([{"title": PAPERS[4]["abstract"]}], "titles", top=60, shortlist=60)
    assert len(found) == 60 and all(each.title for each in found)
    with pytest.raises(cm.InputError, match="line 1: has no title, and no id"):
        suggest([{"abstract": NEW["abstract"]}], "titles")
    with pytest.raises(cm.InputError, match="line 1: has no title, nor has the corpus"):
        suggest("5\n", "titles")


def test_a_query_that_gets_nothing_is_named(suggest, caplog):
    assert {each.first for each in suggest([{"abstract": "quite other words"}, NEW])} == {NEW["abstract"]}
    assert "1 row got no suggestion, such as 'quite other words'" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("first,second\n1,2\n", "holds pairs; leave out --top"),
        ("first,abstract\na b,c d\n", "has both first and 'abstract'"),
        ("one,two\n1,2\n", "needs a column first, abstract or id, .* it has one, two"),
        ("first\nSmith 2020\n", "line 2: has no abstract, and 'Smith 2020' names no single paper"),
        ("first\n1.2E+07\n", "line 2: the id .* was formatted as a quantity"),
        ("", "it has none"),
        ("1\n2,3\n", "needs a column first, abstract or id"),
        ("id,abstract\n", "has no queries"),
        ("abstract,Abstract\na b,c d\n", "two columns are named"),
        ("id\n1\n999\n", "line 3: has no abstract, and '999' names no single paper"),
        ("corpusid\n1\n", "line 2: has no abstract, and '1' names no single paper"),
        ("id\n1.2E+07\n", "line 2: the id .* was formatted as a quantity"),
        ("title,abstract\nA title,\n", "line 2: has no abstract, and no id"),
        ("abstract\n10.1000/a\n", "line 2: '10.1000/a' looks like an id"),
        ("id,year\n1,02\n", "line 2: '02' shows no year"),
        ('{"abstract": {"a": "b"}}', "line 1: the abstract .* is data"),
        ("abstract\nquite other words\n", "nothing can be suggested"),
    ],
)
def test_faulty_queries_are_refused_by_place(content, message, suggest, tmp_path):
    with pytest.raises(cm.InputError, match=message):
        suggest(content, output=tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top 5", "needs --corpus"),
        ("--shortlist 5 -o out.csv", "needs --top"),
        ("--corpus c", "give --output"),
        ("--corpus c --top 0", "top"),
        ("--corpus c --top 5 --shortlist 4", "at least 5 papers"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(cm.SettingsError, match=message):
        app(["score", "model", "queries.csv", *flags.split()], standalone_mode=False)


def test_the_benchmark_asks_about_later_unread_papers_and_counts_their_earlier_references(folder):
    reading = Reading(keys=keys_of_ids(pa.array(map(str, range(1, 190)))))
    for id, references in draw_queries(Corpus.open(folder / "corpus"), reading, 1999, 3, seed=0).items():
        assert int(id) >= 190
        assert references == {
            each for each in PAPERS[int(id) - 1]["references"] if int(each) < 180 and int(each) % 11
        }

    similarities = {"a": 0.1, "b": 0.4, "c": 0.2, "d": 0.3, "e": 0.5}
    ranked = [SimpleNamespace(second=id, similarity=value) for id, value in similarities.items()]
    assert recalls(ranked, set("bexy"), 2) == {"model": 0.25, "shortlist": 0.5, "both": 0.25, "ceiling": 0.5}
    assert recalls(ranked, set("b"), 1) == {"model": 0, "shortlist": 0, "both": 1, "ceiling": 1}
