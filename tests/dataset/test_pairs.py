"""Which pairs a build draws, and how it cuts them."""

import json
from collections import Counter

import pytest

from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import CiteMegatronError
from tests.dataset import made, oracles


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def pairs_of(folder, kind=None):
    rows = oracles.read_table(folder, "aware")
    return [frozenset((row["first"], row["second"])) for row in rows if kind in (None, row["kind"])]


def held_out(folder):
    return {row["id"] for row in oracles.read_table(folder, "heldout/papers")}


def links_of(papers):
    return set(map(frozenset, oracles.edges_of(papers)))


@pytest.mark.parametrize(("pairs", "share", "linked"), [(1, 0.5, 1), (301, 0.3, 90), (50, 0, 0), (50, 1, 50)])
def test_the_linked_share_is_exact_and_no_pair_repeats(build, papers, pairs, share, linked):
    drawn = pairs_of(build(pairs=pairs, linked_share=share))
    assert len(drawn) == len(set(drawn)) == pairs
    assert len(set(drawn) & links_of(papers)) == linked


def test_the_stated_maximum_can_be_built_and_takes_every_link_once(build, papers, caplog):
    most = 2 * len(links_of(papers))
    with pytest.raises(CiteMegatronError, match=f"at most --pairs {most}, or set repeats=true"):
        build(pairs=most + 1)
    folder = build(pairs=most)
    assert Counter(pairs_of(folder, "linked")) == Counter(links_of(papers))
    assert held_out(folder) == set()
    assert "training needs the others" in caplog.text
    assert Dataset.open(folder).prefix("aware", heldout=True) is None


def test_repeats_use_every_link_equally(build, papers):
    counts = Counter(pairs_of(build(pairs=12_000, repeats=True, heldout_pairs=0), "linked"))
    assert set(counts) == links_of(papers)
    assert set(counts.values()) == {2, 3}


@pytest.mark.parametrize("settings", [{}, {"negatives": "matched", "arms": ["aware", "topical"]}])
def test_tokens_gives_just_enough_pairs(build, settings):
    folder = build(tokens="50k", **settings)
    lengths = oracles.sample_lengths(folder, "aware")
    assert 50_000 <= lengths.sum() < 50_000 + lengths.max()
    assert len(pairs_of(folder, "linked")) == (len(lengths) + 1) // 2


def test_tokens_are_reached_even_if_the_estimate_is_far_off(build, monkeypatch):
    monkeypatch.setattr("cite_megatron.dataset.size.Demand.pairs", lambda *_: 3)
    lengths = oracles.sample_lengths(build(tokens=50_000), "aware")
    assert 50_000 <= lengths.sum() < 50_000 + lengths.max()
    with pytest.raises(CiteMegatronError, match="repeats=true"):
        build(tokens="5M")


@pytest.mark.parametrize("amount", [4_000_000, 4e6, "4M", "4 m", "4,000,000", "4_000_000", "4e6", "0.004B"])
def test_amounts_as_people_type_them(amount):
    assert (
        BuildConfig(tokenizer="t", pairs=amount).pairs
        == BuildConfig(tokenizer="t", tokens=amount).tokens
        == 4_000_000
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pairs": None}, "either --pairs or --tokens"),
        ({"tokens": 5}, "either --pairs or --tokens"),
        *(({"pairs": amount}, "pairs is") for amount in (0, -3, 1.5, "4.000", "4,00", "many", "2B", True)),
        ({"linked_share": float("nan")}, "linked_share is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"arms": ("aware", "aware")}, "each once"),
        ({"negatives": "hard"}, "uniform or matched"),
        ({"negatives": "matched", "linked_share": 0}, "raise linked_share"),
        ({"negatives": "matched", "form": "passages"}, "use form=abstracts"),
    ],
)
def test_settings_out_of_range_are_refused(settings, message):
    with pytest.raises(CiteMegatronError, match=message):
        BuildConfig(tokenizer="t", **{"pairs": 10, **settings})


@pytest.mark.parametrize(
    ("rules", "passes"),
    [
        ({"min_year": 2003, "max_year": 2008}, lambda paper: 2003 <= (paper["year"] or 0) <= 2008),
        ({"languages": "ENG"}, lambda paper: paper["language"] == "eng"),
        ({"min_characters": 30, "max_characters": 200}, lambda paper: 30 <= len(paper["abstract"]) <= 200),
    ],
)
def test_filters_keep_exactly_the_papers_that_pass(build, papers, rules, passes):
    folder = build(papers=rules, pairs=5000, linked_share=0.02)
    passing = {id for id, paper in papers.items() if passes(paper)}
    assert oracles.papers_in(folder, "aware") | held_out(folder) == passing
    assert manifest_of(folder)["filtered_papers"] == len(papers) - len(passing)


def test_damping_keeps_a_famous_paper_from_filling_the_set(build, papers, tmp_path):
    cite_one = {id: {**paper, "references": ["1000", paper["references"][0]]} for id, paper in papers.items()}
    corpus = made.write_corpus(tmp_path / "papers", cite_one)
    plain, damped = (
        sum("1000" in pair for pair in pairs_of(build(corpus, damping=damping, heldout_pairs=0), "linked"))
        for damping in (0, 1)
    )
    assert 70 < plain < 130
    assert damped < 6


@pytest.mark.parametrize(
    ("references", "settings", "message"),
    [
        ([], {}, "none of the corpus's 40 papers cites another.*--citations"),
        ([], {"tokens": 1000}, "none of the corpus's 40 papers cites another"),
        (range(1, 41), {}, "too dense.*it has 0"),
        (range(1, 41), {"repeats": True}, "too dense"),
        (range(1, 41), {"negatives": "matched"}, "too dense"),
        (range(1, 38), {}, "too dense.*it has 3; ask for fewer"),
        (range(1, 9), {"papers": {"min_year": 2000}}, "relax them"),
        (range(1, 9), {"form": "passages"}, "no citing passages"),
        (range(1, 9), {"row_tokens": 16}, "raise --row-tokens"),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_reason(build, tmp_path, references, settings, message):
    papers = {str(id): {"abstract": "We measured tau.", "references": [*references]} for id in range(1, 41)}
    with pytest.raises(CiteMegatronError, match=message):
        build(made.write_corpus(tmp_path / "papers", papers), tmp_path / "dataset", **settings)
    assert not (tmp_path / "dataset").exists()


def test_the_smallest_corpus_builds(build, tmp_path):
    papers = {"a": {"abstract": "A", "references": ["b"]}, "b": {"abstract": "B"}, "c": {"abstract": "C"}}
    folder = build(made.write_corpus(tmp_path / "papers", papers), pairs=2, heldout_pairs=1000)
    assert pairs_of(folder, "linked") == [{"a", "b"}]
    assert Dataset.open(folder).heldout_label_trials() == []


def test_a_long_pair_loses_the_end_of_its_longer_abstract(build, papers, byte_tokenizer):
    folder = build(row_tokens=96)
    texts, encode = oracles.abstracts_of(papers), oracles.whole_sample_encoder(byte_tokenizer)
    rows = oracles.read_table(folder, "aware")
    lengths = oracles.sample_lengths(folder, "aware")
    assert lengths.max() <= 96
    cuts = Counter()
    for row, length in zip(rows, lengths, strict=True):
        cut = [row[f"{side}_bytes"] is not None for side in ("first", "second")]
        cuts[sum(cut)] += 1
        first, second = texts[row["first"]], texts[row["second"]]
        assert all(oracles.texts_of(row, texts))
        # Whether a pair is cut must not depend on its label, or the cut would give the label away.
        whole = oracles.PAIR.format(first=first, second=second, label=oracles.UNLINKED)
        assert any(cut) == (len(encode([whole])[0]) > 96)
        if sum(cut) == 1:
            sizes = [len(ids) for ids in encode([first, second])]
            assert sizes[cut.index(True)] >= sizes[cut.index(False)]
        assert not any(cut) or length > 64
    assert min(cuts[0], cuts[1], cuts[2]) > 0
    counted = manifest_of(folder)["training"]
    assert (counted["cut_pairs"], counted["cut_texts"]) == (cuts[1] + cuts[2], cuts[1] + 2 * cuts[2])


@pytest.mark.parametrize(
    "text", ["word " * 200_000, "脳" * 30_000, "x" * 5_000], ids=["words", "cjk", "one word"]
)
def test_a_huge_abstract_is_cut_to_fit(build, byte_tokenizer, tmp_path, text):
    papers = {"1": {"abstract": text.strip(), "references": ["2"]}, "2": {"abstract": "Short one."}}
    folder = build(made.write_corpus(tmp_path / "papers", papers), pairs=1, row_tokens=256)
    assert 230 < oracles.sample_lengths(folder, "aware")[0] <= 256
    oracles.assert_exact(folder, byte_tokenizer, oracles.abstracts_of(papers), {("1", "2")})
