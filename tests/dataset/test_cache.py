"""The same bytes come out wherever the tokenising ran, and whatever the cache held."""

import logging
import random
import shutil

import pytest

from cite_megatron.errors import CiteMegatronError
from tests.dataset import made, oracles


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    corpus = made.write_corpus(
        tmp_path_factory.mktemp("sharded"), made.make_papers(8400, words=(1, 6)), files=2
    )
    assert len(list(corpus.glob("papers/*"))) == 2
    return corpus


@pytest.fixture
def cache(tmp_path, caplog):
    caplog.set_level(logging.INFO, "cite_megatron")
    return tmp_path / "cache"


def test_workers_change_no_byte(build, sharded, cache, monkeypatch):
    monkeypatch.setattr("cite_megatron.dataset.tokens.encoder._PARALLEL_FROM_BYTES", 0)
    options = {"pairs": 20_000, "row_tokens": 64, "negatives": "matched"}
    one = oracles.contents(build(sharded, **options))
    assert oracles.contents(build(sharded, workers=5, cache=str(cache), **options)) == one
    assert oracles.contents(build(sharded, seed=1, **options))["aware.bin"] != one["aware.bin"]


def test_a_dask_cluster_changes_no_byte(build, sharded, cache):
    from distributed import LocalCluster

    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": cache.with_name("dask")}
    with LocalCluster(n_workers=1, threads_per_worker=2, scheduler_kwargs=scheduler, **options) as cluster:
        folder = build(sharded, scheduler=cluster.scheduler_address, cache=str(cache))
        assert cluster.scheduler.n_tasks == 2
    assert oracles.contents(folder) == oracles.contents(build(sharded))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"papers_per_sample": 3},
        {"negatives": "matched", "arms": ["aware", "unaware", "unlabelled", "topical"]},
        {"partners": 8},
        {"partners": 8, "row_tokens": 90},
        {"partners": 8, "tokens": 30_000, "row_tokens": 512, "arms": ["aware", "unaware", "topical"]},
    ],
    ids=str,
)
def test_earlier_builds_change_no_byte(build, cache, settings):
    for seed in (1, 2):
        build(pairs=60, heldout_pairs=0, seed=seed, cache=str(cache))
    cold = oracles.contents(build(cache=str(cache.with_name("empty")), **settings))
    assert oracles.contents(build(cache=str(cache), **settings)) == cold


def test_only_drawn_papers_are_tokenised_and_only_once(build, cache, caplog):
    first = build(pairs=50, heldout_pairs=0, cache=str(cache))
    drawn = oracles.papers_in(first, "aware")
    assert f"tokenising {len(drawn)} papers; 0 were cached" in caplog.text
    caplog.clear()
    assert oracles.contents(build(pairs=50, heldout_pairs=0, cache=str(cache))) == oracles.contents(first)
    assert "tokenising" not in caplog.text
    more = oracles.papers_in(build(pairs=50, heldout_pairs=0, seed=1, cache=str(cache)), "aware")
    assert f"tokenising {len(more - drawn)} papers; {len(more & drawn)} were cached" in caplog.text


def test_many_small_builds_keep_few_segments(build, papers, byte_tokenizer, cache):
    for seed in range(10):
        folder = build(pairs=10, heldout_pairs=0, seed=seed, cache=str(cache))
    assert len(list(cache.rglob("*.arrow"))) == 8
    oracles.assert_exact(folder, byte_tokenizer, oracles.abstracts_of(papers), oracles.edges_of(papers))


def test_a_revised_paper_is_not_served_from_the_cache(build, papers, byte_tokenizer, tmp_path):
    build(made.write_corpus(tmp_path / "papers", papers))
    revised = {id: {**paper, "abstract": "Now " + paper["abstract"]} for id, paper in papers.items()}
    folder = build(made.write_corpus(tmp_path / "papers", revised))
    oracles.assert_exact(folder, byte_tokenizer, oracles.abstracts_of(revised), oracles.edges_of(papers))


def test_damage_anywhere_in_the_cache_is_repaired(build, cache):
    right = oracles.contents(build(cache=str(cache)))
    rng = random.Random(0)
    for pattern in ("*.arrow", "*.arrow", "tokenizer.json", "fast.json", "facts.json", ".digests.json"):
        for damage in (made.flip_a_bit, made.cut_short):
            (file,) = cache.rglob(pattern)
            damage(file, rng)
            assert oracles.contents(build(cache=str(cache))) == right


def test_a_segment_in_the_wrong_place_is_not_believed(build, sharded, cache, caplog):
    right = oracles.contents(build(sharded, cache=str(cache)))
    first, second = cache.rglob("*.arrow")
    shutil.move(first, second.parent)
    assert oracles.contents(build(sharded, cache=str(cache))) == right
    assert "damaged, so its papers are tokenised again" in caplog.text


def test_swapped_shards_of_the_corpus_never_reach_the_cache(build, sharded, cache, tmp_path):
    copy = shutil.copytree(sharded, tmp_path / "copy")
    shutil.copyfile(*copy.glob("papers/*"))
    with pytest.raises(CiteMegatronError, match="parquet: missing or damaged"):
        build(copy, heldout_pairs=0, cache=str(cache))
    assert oracles.contents(build(sharded, cache=str(cache))) == oracles.contents(build(sharded))
