"""The held-out papers: who they are, what they cost, and that they stay."""

import itertools
from collections import Counter

import numpy as np
import pytest

from cite_megatron.corpus.ingest import ingest
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.pairs import heldout
from cite_megatron.dataset.store.reader import Dataset
from tests.dataset import made, oracles

SIDES = ("first", "second")


def held_out(folder):
    return {row["id"] for row in oracles.read_table(folder, "heldout/papers")}


def links_of(papers):
    return set(map(frozenset, oracles.edges_of(papers)))


def growing_field(count, references=6):
    """Each paper cites earlier ones, and those most that are cited most already."""
    random, cited, papers = np.random.default_rng(0), [0], {}
    for number in range(1, count + 1):
        chosen = {cited[place] for place in random.integers(len(cited), size=references)} - {0}
        papers[str(number)] = {"abstract": f"Paper {number}.", "references": sorted(map(str, chosen))}
        cited += [*chosen, number, number]
    return papers


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    papers = growing_field(2000)
    return papers, made.write_corpus(tmp_path_factory.mktemp("field"), papers)


@pytest.mark.quick
def test_held_out_papers_are_in_no_training_sample(build, papers):
    arms = ["aware", "unaware", "unlabelled", "topical"]
    folder = build(pairs=3000, arms=arms, negatives="matched")
    held = held_out(folder)
    assert len(held) > 20
    for arm in arms:
        assert not oracles.papers_in(folder, arm) & held
        assert oracles.papers_in(folder, f"heldout/{arm}") <= held
    dataset = Dataset.open(folder)
    ids = dataset.heldout_papers()["id"].to_pylist()
    assert dataset.heldout_papers()["text"].to_pylist() == [papers[id]["abstract"] for id in ids]
    edges = {(ids[citing], ids[cited]) for citing, cited in dataset.heldout_edges()}
    assert edges == oracles.edges_of(papers) & set(itertools.product(ids, ids))
    pairs = dataset.heldout_pairs().to_pylist()
    assert Counter(pair["kind"] for pair in pairs) == {"linked": 10, "matched": 20, "uniform": 10}
    for pair in pairs:
        assert pair["linked"] == (frozenset((pair["first"], pair["second"])) in links_of(papers))
        assert pair["first_text"] == papers[pair["first"]]["abstract"]


def test_label_trials_are_held_out_samples_with_either_label(build, papers, byte_tokenizer):
    folder = build(row_tokens=96)
    trials = Dataset.open(folder).heldout_label_trials()
    assert [trial.linked for trial in trials] == [True, False] * 10
    true = [
        trial.context_ids + (trial.linked_ids if trial.linked else trial.unlinked_ids) for trial in trials
    ]
    assert sorted(true) == sorted(sample[:-1] for sample in oracles.read_samples(folder, "heldout/aware"))


def test_held_out_papers_ignore_the_training_settings(build, tmp_path):
    other = made.write_byte_tokenizer(tmp_path / "tokenizer", added=["brain"])
    held = held_out(build())
    for settings in (
        {"pairs": 2000, "linked_share": 0.8, "damping": 1, "repeats": True},
        {"tokens": 20_000, "row_tokens": 96, "tokenizer": other},
        {"negatives": "matched", "arms": ["topical"], "template": {"paper": "{title} {abstract}"}},
    ):
        assert held_out(build(**settings)) == held
    assert held_out(build(seed=1)) != held


def test_held_out_papers_that_give_way_leave_a_subset(build, papers):
    fewer = held_out(build(pairs=int(1.9 * len(links_of(papers)))))
    assert set() < fewer < held_out(build())


def test_training_watches_other_papers_than_are_scored(build):
    folder = build(arms=["aware", "unaware", "topical"])
    dataset = Dataset.open(folder)
    scored = set(dataset.heldout_papers()["id"].to_pylist())
    assert {row[side] for row in oracles.read_table(folder, "heldout/pairs") for side in SIDES} <= scored
    watched = set().union(*(oracles.papers_in(folder, f"heldout/{arm}") for arm in dataset.arms))
    assert len(watched) > 5 and watched <= held_out(folder) - scored
    assert len(oracles.read_table(folder, "heldout/aware")) == len(dataset.heldout_label_trials()) == 20


@pytest.mark.parametrize("seed", range(3))
def test_it_costs_what_a_random_tenth_costs_and_gives_more_links(build, field, seed):
    papers, corpus = field
    folder, links = build(corpus, seed=seed, heldout_pairs=1000), links_of(papers)
    held = held_out(folder)
    assert len(held) <= len(papers) / 10
    assert sum(bool(link & held) for link in links) < 0.21 * len(links)
    assert len(Dataset.open(folder).heldout_edges()) > 2 * 0.07**2 * len(links)


@pytest.mark.parametrize("heldout_pairs", [40, 1000])
def test_it_stays_as_later_papers_arrive_and_whatever_their_order(build, field, tmp_path, heldout_pairs):
    papers, corpus = field
    earlier = dict(reversed(list(papers.items())[:1900]))
    now, before = (
        held_out(build(source, heldout_pairs=heldout_pairs))
        for source in (corpus, made.write_corpus(tmp_path / "earlier", earlier))
    )
    assert len(now & before) >= 0.9 * len(now & set(earlier))


def test_a_large_corpus_lists_only_the_papers_of_use(build, field, monkeypatch):
    papers, corpus = field
    whole = build(corpus, heldout_pairs=8)
    monkeypatch.setattr(heldout, "_ALWAYS_LISTED", 6)
    fewer = build(corpus, heldout_pairs=8)
    assert held_out(fewer) < held_out(whole)
    assert (fewer / "aware.bin").read_bytes() == (whole / "aware.bin").read_bytes()
    dataset = Dataset.open(fewer)
    assert dataset.manifest["heldout"]["reserved"] == len(held_out(whole))
    assert len(dataset.heldout_pairs()) == len(dataset.heldout_label_trials()) == 8
    assert np.count_nonzero(np.bincount(dataset.heldout_edges().ravel()) > 1) >= 4


@pytest.mark.parametrize(("count", "watched"), [(30, 0), (60, 2)])
def test_a_tiny_corpus_holds_out_a_pair_of_each_kind(build, tmp_path, count, watched):
    papers = {str(n): {"abstract": "Text.", "references": [str(n - 1)]} for n in range(1, count + 1)}
    dataset = Dataset.open(build(made.write_corpus(tmp_path / "papers", papers), pairs=10))
    assert (len(dataset.heldout_pairs()), len(dataset.heldout_label_trials())) == (2, watched)


def test_the_real_corpus_keeps_its_landmarks(build, real_data, tmp_path):
    ingest([real_data / "alzheimer"], tmp_path / "corpus", workers=1)
    folder = build(tmp_path / "corpus", heldout_pairs=1000, papers={"max_words": 3})
    corpus = Corpus.open(tmp_path / "corpus")
    held = np.zeros(corpus.papers, bool)
    held[corpus.find(list(held_out(folder)))] = True
    assert held[np.argsort(np.bincount(corpus.targets))[-10:]].sum() <= 1
    assert np.mean(np.repeat(held, np.diff(corpus.offsets)) | held[corpus.targets]) < 0.2
    assert len(Dataset.open(folder).heldout_pairs()) > 600
