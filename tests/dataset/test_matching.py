"""The matcher, judged by scikit-learn's TF-IDF and scipy's sparse matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array, triu
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

from benchmarks.synthetic_bulk import write_synthetic_corpus
from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.config import MatchConfig
from cite_megatron.dataset.pairs.matching import Matcher
from cite_megatron.errors import CiteMegatronError


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_synthetic_corpus(folder, 1500, 4000, workers=1)
    return Corpus.open(folder)


@pytest.fixture(scope="module")
def matcher(corpus):
    return Matcher(corpus, MatchConfig(), threads=2)


def links_of(corpus):
    cites = csr_array((np.ones(corpus.edges), corpus.targets, corpus.offsets), shape=(corpus.papers,) * 2)
    return cites + cites.T


def linked_pairs(corpus):
    return np.column_stack(triu(links_of(corpus)).nonzero()).astype(np.uint32)


def uniform_pairs(corpus, count):
    drawn = np.random.default_rng(0).integers(corpus.papers, size=(count, 2), dtype=np.uint32)
    return drawn[(drawn[:, 0] != drawn[:, 1]) & (links_of(corpus)[drawn[:, 0], drawn[:, 1]] == 0)]


def everyone(corpus):
    return np.ones(corpus.papers, bool)


def cosines(corpus, pairs, **options):
    texts = corpus.take(np.arange(corpus.papers), ["text"])["text"].to_pylist()
    vectors = csr_array(TfidfVectorizer(**options).fit_transform(texts))
    return (vectors[pairs[:, 0]] * vectors[pairs[:, 1]]).sum(axis=1)


def auc(corpus, linked, others, **options):
    pairs = np.concatenate([linked, others])
    return roc_auc_score(np.arange(len(pairs)) < len(linked), cosines(corpus, pairs, **options))


def unordered(pairs):
    return {frozenset(pair) for pair in pairs.tolist()}


@pytest.mark.parametrize("judge", [{}, {"stop_words": "english", "sublinear_tf": True}])
def test_topic_no_longer_gives_the_label_away_on_real_papers(real_data, tmp_path, judge):
    ingest(real_data / "alzheimer", tmp_path, workers=1)
    corpus = Corpus.open(tmp_path)
    linked = linked_pairs(corpus)
    matched = Matcher(corpus, MatchConfig(), threads=2).match(linked, everyone(corpus), seed=0)

    assert auc(corpus, linked, uniform_pairs(corpus, len(linked)), **judge) > 0.87
    assert 0.38 <= auc(corpus, linked, matched, **judge) <= 0.62
    assert not links_of(corpus)[matched[:, 0], matched[:, 1]].any()


def test_topic_no_longer_gives_the_label_away_on_generated_papers(corpus, matcher):
    linked = linked_pairs(corpus)
    matched = matcher.match(linked, everyone(corpus), seed=0)
    assert auc(corpus, linked, uniform_pairs(corpus, len(linked))) > 0.75
    assert 0.38 <= auc(corpus, linked, matched) <= 0.62


def test_similarity_is_the_cosine_of_tf_idf(corpus):
    pairs = linked_pairs(corpus)[:500]
    words_alone = Matcher(corpus, MatchConfig(mesh_weight=0), threads=1)
    expected = cosines(corpus, pairs, sublinear_tf=True)
    # Weights have ten bits, and two words may share a hash.
    assert np.quantile(abs(words_alone.similarities(pairs) - expected), 0.99) < 0.002


@settings(max_examples=12)
@given(seed=st.integers(0, 2**63 - 1), allowed_share=st.floats(0.1, 1), count=st.integers(0, 400))
def test_matches_are_distinct_allowed_and_never_edges(corpus, matcher, seed, allowed_share, count):
    rng = np.random.default_rng(seed)
    allowed = rng.random(corpus.papers) < allowed_share
    linked = linked_pairs(corpus)
    linked = rng.choice(linked[allowed[linked].all(axis=1)], count)  # with repeats
    first = matcher.match(linked, allowed, seed)
    second = matcher.match(linked, allowed, seed, avoid=first)

    both = np.concatenate([first, second])
    assert len(unordered(both)) == 2 * count
    assert allowed[both].all()
    assert (both[:, 0] != both[:, 1]).all()
    assert not unordered(both) & unordered(linked_pairs(corpus))


def test_the_seed_decides_the_matches_and_the_threads_do_not(corpus, matcher):
    linked, allowed = linked_pairs(corpus), everyone(corpus)
    expected = matcher.match(linked, allowed, seed=3)
    for threads in (1, 5):
        assert np.array_equal(Matcher(corpus, MatchConfig(), threads).match(linked, allowed, 3), expected)
    assert (matcher.match(linked, allowed, seed=4) != expected).any(axis=1).mean() > 0.5


def test_too_few_free_pairs_is_an_error(corpus, matcher):
    linked = linked_pairs(corpus)[:1]
    allowed = np.isin(np.arange(corpus.papers), linked)
    with pytest.raises(CiteMegatronError, match="too dense"):
        matcher.match(linked, allowed, seed=0)


def test_the_summary_agrees_with_scikit_learn(corpus, matcher):
    linked, uniform = linked_pairs(corpus), uniform_pairs(corpus, 1000)
    matched = matcher.match(linked, everyone(corpus), seed=0)
    summary = matcher.summary(linked, matched, uniform)
    for kind, others in (("matched", matched), ("uniform", uniform)):
        scores = matcher.similarities(np.concatenate([linked, others]))
        expected = roc_auc_score(np.arange(len(scores)) < len(linked), scores)
        assert summary["auc"][kind] == pytest.approx(expected, abs=1e-4)
        assert sum(summary["kinds"][kind]["histogram"]) == len(others)


def test_the_first_paper_can_always_be_kept_down_to_its_last_free_partner(corpus, matcher):
    linked, allowed = linked_pairs(corpus), everyone(corpus)
    assert np.array_equal(matcher.match(linked, allowed, 0, keep_first=True)[:, 0], linked[:, 0])

    first = linked[0, 0]
    *taken, last = (n for n in np.flatnonzero(links_of(corpus)[[first]].toarray()[0] == 0) if n != first)
    avoid = np.array([(first, paper) for paper in taken], np.uint32)
    assert matcher.match(linked[:1], allowed, 0, avoid, keep_first=True).tolist() == [[first, last]]
    with pytest.raises(CiteMegatronError, match="too dense"):
        matcher.match(linked[[0, 0]], allowed, 0, avoid, keep_first=True)
