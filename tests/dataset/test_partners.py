"""Pairs that share a first paper: their draw, their ids, their rows, and the arms and files beside them."""

import collections
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cite_megatron._native.samples import pack_groups, sample_stars
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.export import export_dataset
from cite_megatron.dataset.show import show_dataset
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import DamagedError, InputError, SettingsError
from tests.dataset import made, oracles


def groups_in(folder, arm="aware"):
    """Each is a list of (its line of the table, its whole ids, how many it borrows), by megatron's reader."""
    borrowed, groups = np.fromfile(folder / f"{arm}.borrowed", "<i4").tolist(), []
    stored = oracles.open_arm(folder, arm)
    assert not any(borrowed[first] for first in stored.document_indices[:-1])
    for line, own, count in zip(
        oracles.read_table(folder, arm), oracles.read_samples(folder, arm), borrowed, strict=True
    ):
        if count == 0:
            groups.append([(line, own, 0)])
        else:
            groups[-1].append((line, groups[-1][0][1][:count] + own, count))
    return groups


def assert_exact(folder, tokenizer, papers):
    texts = oracles.expected_texts(folder, "aware", oracles.abstracts_of(papers), oracles.edges_of(papers))
    expected = oracles.whole_sample_encoder(tokenizer)(list(texts))
    assert [ids for group in groups_in(folder) for _, ids, _ in group] == expected


def test_partners_share_all_up_to_the_second_paper(build, papers, any_tokenizer):
    folder = build(tokenizer=any_tokenizer, partners=8, pairs=200)
    assert_exact(folder, any_tokenizer, papers)
    decode, groups = oracles.decoder(any_tokenizer), groups_in(folder)
    assert max(map(len, groups)) == 8 and len(groups) < 60
    for group in groups:
        assert len({line["first"] for line, _, _ in group}) == 1
        assert all(decode(ids[:count]).endswith("The second paper:") for _, ids, count in group[1:])


@pytest.mark.parametrize("by_word", [True, False])
@pytest.mark.parametrize("pair", ["{first}{second}{label}", "{first}\n{second} {label}"])
def test_ids_stay_exact_where_the_papers_share_a_token(build, corpus, papers, tmp_path, pair, by_word):
    tokenizer = made.write_byte_tokenizer(tmp_path / "tokenizer", by_word=by_word)
    folder = build(tokenizer=tokenizer, partners=4, template={"pair": pair}, arms=["aware", "unlabelled"])
    members, abstracts = [each for group in groups_in(folder) for each in group], oracles.abstracts_of(papers)
    texts = [
        pair.format(first=abstracts[line["first"]], second=abstracts[line["second"]], label=line["label"])
        for line, _, _ in members
    ]
    assert [ids for _, ids, _ in members] == oracles.whole_sample_encoder(tokenizer)(texts)
    verify_dataset(folder, corpus, samples=None)


@pytest.mark.parametrize(
    "settings",
    [
        {"row_tokens": 90},
        {"negatives": "matched", "arms": ["aware", "unaware", "unlabelled", "topical"]},
        {"tokens": 30_000, "row_tokens": 512, "arms": ["aware", "unaware", "topical"]},
        {"pairs": 6000, "repeats": True, "linked_share": 0.75},
    ],
)
def test_the_control_reads_each_text_as_often_as_it_is_computed(
    build, corpus, papers, byte_tokenizer, settings
):
    folder = build(partners=8, **settings)
    assert_exact(folder, byte_tokenizer, papers)
    computed = collections.Counter()
    for group in groups_in(folder):
        computed[group[0][0]["first"], group[0][0]["first_bytes"]] += 1
        computed.update((line["second"], line["second_bytes"]) for line, _, _ in group)
    read = collections.Counter(
        (line["paper"], line["paper_bytes"]) for line in oracles.read_table(folder, "unaware")
    )
    assert read == computed
    verify_dataset(folder, corpus, samples=None)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["training"]["pairs"] == len(oracles.read_table(folder, "aware"))
    if "tokens" in settings:
        assert 0 <= oracles.sample_lengths(folder, "aware").sum() - 30_000 < 512
    else:
        assert manifest["training"]["pairs"] == settings.get("pairs", 400)


@pytest.mark.parametrize("negatives", ["uniform", "matched"])
@pytest.mark.parametrize("share", [0.5, 0.25])
def test_neither_the_first_paper_nor_the_place_tells_the_label(build, papers, negatives, share):
    edges, by_place = oracles.edges_of(papers), np.zeros((8, 2))
    for seed in range(8):  # one dataset is too small to show a bias of a few points
        folder = build(partners=8, pairs=2400, negatives=negatives, linked_share=share, seed=seed)
        by_paper = collections.defaultdict(list)
        for group in groups_in(folder):
            for place, (line, _, _) in enumerate(group):
                linked = bool({(line["first"], line["second"]), (line["second"], line["first"])} & edges)
                by_paper[line["first"]].append(linked)
                by_place[place, int(linked)] += 1
        assert {np.mean(labels) for labels in by_paper.values()} == {share}
    assert stats.chi2_contingency(by_place).pvalue > 0.01


@pytest.mark.quick
def test_every_citation_is_as_likely_either_way_round(tmp_path):
    """Those of a paper with one link as much as those of a paper with forty."""
    papers = made.make_papers(41, references=0)
    for number, paper in enumerate(papers.values()):
        paper["references"] = ["1000"] * (number > 0) + [str(1000 + number - 1)] * (number > 30)
    corpus = Corpus.open(made.write_corpus(tmp_path, papers))
    graph, seen = (corpus.offsets, corpus.targets, np.ones(41, bool)), collections.Counter()
    for seed in range(1500):
        seen.update(map(tuple, sample_stars(*graph, 20, 4, seed, 1).tolist()))
    assert len(seen) == 2 * 50
    assert stats.chisquare(list(seen.values())).pvalue > 0.001
    everything = {(a, b) if cites else (b, a) for a, b, cites in sample_stars(*graph, 999, 4, 0, 1).tolist()}
    assert everything == {(a, b) for a, b, cites in seen if cites}


@given(
    st.lists(
        st.tuples(st.integers(0, 20), st.lists(st.integers(1, 20), min_size=1, max_size=12)), max_size=12
    ),
    st.integers(1, 8),
    st.integers(40, 200),
)
def test_packing_places_each_pair_once_beside_its_first_paper(papers, partners, row_tokens):
    columns = [(shared + count, shared, paper) for paper, (shared, own) in enumerate(papers) for count in own]
    lengths, beginnings, firsts = np.array(columns, np.int32).reshape(-1, 3).T.copy()
    numbers = np.arange(len(lengths), dtype=np.uint32)
    order, bounds, borrowed = pack_groups(lengths, beginnings, firsts, numbers, partners, row_tokens, 0)
    assert sorted(order) == numbers.tolist() and not borrowed[bounds[:-1]].any()
    assert all(0 < row.sum() <= row_tokens for row in np.split(lengths[order] - borrowed, bounds[1:])[:-1])
    assert ((borrowed == 0) | (borrowed == beginnings[order])).all()
    for group in np.split(order, np.flatnonzero(borrowed == 0))[1:]:
        assert len(group) <= partners and len(set(firsts[group])) == 1


def test_rows_are_full_though_a_group_is_most_of_one(build):
    counts = json.loads((build(partners=8, pairs=3000, row_tokens=600) / "manifest.json").read_text())["arms"]
    assert counts["aware"]["fill"] > 0.97 and counts["aware"]["samples"] > 4 * counts["aware"]["groups"]


def test_other_trainers_and_readers_get_ordinary_pairs(build, papers, byte_tokenizer, tmp_path):
    folder = build(partners=8, pairs=60, row_tokens=512)
    texts = list(
        oracles.expected_texts(folder, "aware", oracles.abstracts_of(papers), oracles.edges_of(papers))
    )
    lines = (export_dataset(folder, tmp_path / "text") / "aware.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == texts
    shown = json.loads(show_dataset(folder, 60, as_json=True))["arms"]["aware"]["examples"]
    assert all(text in sample["text"] for text, sample in zip(texts, shown, strict=True))
    rows = oracles.read_samples(export_dataset(folder, tmp_path / "rows", format="megatron"), "aware")
    expected = oracles.whole_sample_encoder(byte_tokenizer)(texts)
    tokens, end = np.concatenate(rows), expected[0][-1]
    samples = (each.tolist() for each in np.split(tokens, np.flatnonzero(tokens == end) + 1))
    assert {len(row) for row in rows} == {512}
    assert sorted(each for each in samples if len(each) > 1) == sorted(expected)


def test_the_same_request_gives_the_same_files_and_the_same_held_out_pairs(build):
    one, two, plain = (
        oracles.contents(build(**each)) for each in ({"partners": 8}, {"partners": 8, "workers": 2}, {})
    )
    assert one == two and "aware.borrowed" not in plain and b"partners" not in plain["manifest.json"]
    heldout = [name for name in plain if name.startswith("heldout/")]
    assert heldout and all(one[name] == plain[name] for name in heldout)


def test_verify_finds_a_wrong_count_of_borrowed_tokens(build, corpus, monkeypatch):
    folder = build(partners=8)
    right = Dataset.borrowed
    monkeypatch.setattr(
        Dataset, "borrowed", lambda *a: None if (n := right(*a)) is None else np.maximum(n - 1, 0)
    )
    with pytest.raises(DamagedError, match="does not have the ids of its text"):
        verify_dataset(folder, corpus)


@pytest.mark.parametrize(
    "settings", [{"papers_per_sample": 3}, {"form": "passages"}, {"damping": 1}, {"linked_share": 0}]
)
def test_what_cannot_have_partners_is_refused(build, settings):
    with pytest.raises(SettingsError, match="partners"):
        build(partners=8, **settings)


def test_a_paper_that_is_linked_with_all_others_is_named_as_the_obstacle(build, tmp_path):
    papers = made.make_papers(30, references=0)
    papers["1000"]["references"] = list(papers)[1:]
    with pytest.raises(InputError, match="too dense for partners"):
        build(made.write_corpus(tmp_path / "star", papers), partners=8, pairs=40, heldout_pairs=0)
