"""Kills, a full disk, two writers, and datasets that were damaged afterwards."""

import errno
import json
import random
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cite_megatron.dataset import build as build_module
from cite_megatron.dataset.show import show_dataset
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import CiteMegatronError
from tests.dataset import made, oracles

SETTINGS = {"pairs": 100, "heldout_pairs": 20, "row_tokens": 96}


def visible(folder):
    return {name: content for name, content in oracles.contents(folder).items() if name[0] != "."}


def test_a_killed_build_harms_nothing_and_runs_again_to_the_same_bytes(
    build, corpus, byte_tokenizer, tmp_path
):
    start = tmp_path / "start"
    build(output=start / "dataset", seed=1, arms=["aware", "unlabelled"], cache=str(start / "cache"))
    shutil.rmtree(start / "cache" / "tokens")
    old, new = oracles.contents(start / "dataset"), oracles.contents(build(**SETTINGS))
    rng = random.Random(0)
    moments = [*rng.sample(range(30), 8), *rng.sample(range(-30, 0), 6)]
    killed = [shutil.copytree(start, tmp_path / str(moment)) for moment in moments]
    first_builds = killed[:8:3]
    for folder in first_builds:
        shutil.rmtree(folder / "dataset")
    script = Path(__file__).with_name("killed_builds.py")
    arguments = corpus, byte_tokenizer, json.dumps(SETTINGS), start, *killed
    subprocess.run([sys.executable, script, *arguments], check=True)

    for folder in killed:
        dataset = folder / "dataset"
        if (dataset / "manifest.json").exists():
            assert visible(dataset) in (old, new)
        elif folder not in first_builds:  # only while the new one, which is whole, is moved into place
            assert (dataset / ".complete" / "manifest.json").read_bytes() == new["manifest.json"]
        assert oracles.contents(build(output=dataset, cache=str(folder / "cache"), **SETTINGS)) == new


@pytest.mark.parametrize("room_bytes", [0, 3_000, 20_000, 60_000])
def test_a_full_disk_harms_nothing(build, tmp_path, room_bytes):
    """A limit on the size of files makes writes fail part way, as a full disk does."""
    cache, settings = str(tmp_path / "cache"), {**SETTINGS, "pairs": 1000}
    existing = build(pairs=5, cache=cache)
    old = oracles.contents(existing)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for output in (existing, tmp_path / "new"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                build(output=output, cache=cache, **settings)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.errno == errno.EFBIG
    assert oracles.contents(existing) == old
    assert not (tmp_path / "new").exists()
    assert not list(tmp_path.rglob("*.partial"))
    assert oracles.contents(build(output=existing, cache=cache, **settings)) == oracles.contents(
        build(**settings)
    )


def test_a_second_writer_is_refused(build, tmp_path, monkeypatch):
    right, write_heldout = oracles.contents(build()), build_module._write_heldout
    refusals = []

    def meanwhile(*arguments):
        with pytest.raises(CiteMegatronError, match="another command is writing") as raised:
            build(output=tmp_path / "dataset", seed=1)
        refusals.append(raised)
        return write_heldout(*arguments)

    monkeypatch.setattr(build_module, "_write_heldout", meanwhile)
    assert oracles.contents(build(output=tmp_path / "dataset")) == right
    assert len(refusals) == 1


def test_builds_may_share_an_empty_cache(build, tmp_path):
    def shared(seed):
        return build(output=tmp_path / str(seed), seed=seed, cache=str(tmp_path / "cache"))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(shared, range(3)))
    for seed in range(3):
        assert oracles.contents(tmp_path / str(seed)) == oracles.contents(build(seed=seed))
    assert oracles.contents(shared(3)) == oracles.contents(build(seed=3))


def test_a_folder_of_something_else_is_left_alone(build, corpus, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in ((tmp_path, "holds other files"), (corpus, "holds a corpus")):
        before = oracles.contents(folder)
        with pytest.raises(CiteMegatronError, match=message):
            build(output=folder)
        assert oracles.contents(folder) == before


def test_a_newer_format_is_refused(build):
    folder = build()
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "format_version": 99}))
    for action in (Dataset.open, verify_dataset, lambda folder: build(output=folder)):
        with pytest.raises(CiteMegatronError, match="version 99"):
            action(folder)


def test_any_damaged_file_is_an_error_and_never_a_wrong_sample(build):
    folder, rng = build(), random.Random(0)
    shown = show_dataset(folder)
    for name, content in oracles.contents(folder).items():
        for damage in (made.flip_a_bit, made.cut_short, lambda file, _: file.unlink()):
            damage(folder / name, rng)
            with pytest.raises(CiteMegatronError, match=Path(name).name):
                verify_dataset(folder)
            try:
                assert show_dataset(folder) == shown
            except CiteMegatronError as error:
                assert Path(name).name in str(error)
            if name in ("aware.bin", "aware.idx"):
                with pytest.raises(CiteMegatronError, match=name):
                    Dataset.open(folder).prefix("aware")
            (folder / name).write_bytes(content)


@pytest.mark.parametrize("name", ["graph/offsets.i64", "graph/targets.u32", "graph/keys.u64"])
def test_a_damaged_corpus_is_refused(build, corpus, tmp_path, name):
    copy = shutil.copytree(corpus, tmp_path / "copy")
    made.flip_a_bit(copy / name, random.Random(0))
    with pytest.raises(CiteMegatronError, match=f"{name}: missing or damaged"):
        build(copy)
