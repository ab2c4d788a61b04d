"""The ranking probe's questions, checked against the papers as they were written."""

import re
from collections import Counter

import pytest
from scipy import stats

from cite_megatron.dataset import rankings
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import DamagedError
from tests.dataset import made


@pytest.fixture(scope="module")
def papers():
    return made.make_papers(600, words=(1, 12), references=14)


@pytest.fixture(scope="module")
def corpus(papers, tmp_path_factory):
    return made.write_corpus(tmp_path_factory.mktemp("papers"), papers)


@pytest.fixture
def build(build, corpus):
    return lambda **settings: Dataset.open(build(corpus, **{"heldout_pairs": 100, **settings}))


def questions(dataset):
    ids = dataset.heldout_candidates()["id"].to_pylist()
    rows = dataset.heldout_rankings().to_pylist()
    return [(row["query"], *([ids[at] for at in row[key]] for key in ("cited", "others"))) for row in rows]


@pytest.mark.quick
@pytest.mark.parametrize("year", [None, 2007])
def test_labels_and_popularity_are_true(year, build, papers, monkeypatch):
    """The limits are lowered, so that this corpus takes the ways of a large one."""
    monkeypatch.setattr(rankings, "_POOL_PAPERS", 150)
    monkeypatch.setattr(rankings, "_CHUNK_EDGES", 1000)
    monkeypatch.setattr(rankings, "_SIEVE_PAPERS", 256)
    dataset = build(heldout_from_year=year, papers={"languages": ["eng"]}, workers=2)
    scored = set(dataset.heldout_papers()["id"].to_pylist())
    allowed = {
        id
        for id, paper in papers.items()
        if paper["language"] == "eng" and (year is None or (paper["year"] or year) < year)
    } - {*scored, *dataset.watched_ids().to_pylist()}
    asked = questions(dataset)
    assert 10 < len({query for query, _, _ in asked}) == len(asked) == dataset.manifest["heldout"]["rankings"]
    for query, cited, others in asked:
        assert query in scored and (len({*cited}), len({*others})) == (5, 25)
        assert {*cited} <= allowed & {*papers[query]["references"]}
        assert {*others} <= allowed - {*papers[query]["references"]}
        assert not any(query in papers[other]["references"] for other in others)
    citations = Counter(cited for id in allowed for cited in {*papers[id]["references"]} - {id})
    stored = dataset.heldout_candidates().to_pydict()
    assert stored["citations"] == [citations[id] for id in stored["id"]]


def test_the_others_are_uniform_and_any_reference_may_be_asked(build, papers):
    asked = questions(build(heldout_from_year=2005, heldout_pairs=1000))
    early = [id for id, paper in papers.items() if (paper["year"] or 2005) < 2005]
    counts = Counter(other for _, _, others in asked for other in others)
    assert stats.chisquare([counts[id] for id in early]).pvalue > 0.01
    assert stats.ttest_1samp([int(id) for _, cited, _ in asked for id in cited], 1300).pvalue > 0.01


def test_only_the_seed_and_the_papers_decide_the_questions(build):
    first = build()
    for settings in ({"pairs": 50, "negatives": "matched"}, {"tokens": 9000, "row_tokens": 64, "workers": 2}):
        other = build(**settings)
        assert questions(other) == questions(first) != []
        assert other.heldout_candidates() == first.heldout_candidates()
    assert questions(build(seed=1)) != questions(first)


def test_candidates_are_written_as_in_training(build, papers):
    stored = build(template={"paper": "On: {abstract}"}, papers={"max_words": 3}).heldout_candidates()
    plain = [row for row in stored.to_pylist() if re.fullmatch(r"[\w .]+", papers[row["id"]]["abstract"])]
    assert len(plain) > 50
    for row in plain:
        assert row["text"].split() == ["On:", *papers[row["id"]]["abstract"].split()[:2]]


def test_verify_counts_the_questions_that_it_checked(build, corpus):
    dataset = build()
    line = f"so do the candidates of the {len(questions(dataset))} papers whose references are ranked"
    assert line in verify_dataset(dataset.path, corpus, samples=1)


@pytest.mark.parametrize(
    ("place", "source", "message"),
    [(0, 1, "is not held out"), (1, 30, "graph contradicts"), (30, 1, "graph contradicts")],
)
def test_verify_finds_a_paper_in_the_wrong_place(build, corpus, monkeypatch, place, source, message):
    right = rankings._questions

    def planted(*given):
        for number, row in enumerate(right(*given)):
            yield [*row[:place], row[source], *row[place + 1 :]] if number == 3 else row

    monkeypatch.setattr(rankings, "_questions", planted)
    with pytest.raises(DamagedError, match=f"rankings.parquet: query 3 .*{message}"):
        verify_dataset(build().path, corpus, samples=1)
