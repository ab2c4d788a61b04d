"""The record of what a model has read, against the papers that the datasets' own tables name."""

import json
import shutil

import numpy as np
import pytest

import cite_megatron as cm
from cite_megatron import reading as module
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.store.writer import write_token_dataset
from cite_megatron.reading import BLENDED, EARLIER_RELEASE, EDITED, READING_FILE, UNNAMED, Reading
from tests.made_readers import COUNT, QUIET, STORED, build, change_a_weight, papers_in
from tests.train.tiny import write_tiny_model

# How another corpus may list paper n, and whether it can then be told for the same paper.
LISTINGS = {
    "pmid": (lambda n: {"id": f"PMID: {n}", "abstract": f"Reworded {n}."}, True),
    "doi": (lambda n: {"id": f"https://doi.org/10.1000/P{n}", "abstract": f"Reworded {n}."}, True),
    "alias": (lambda n: {"id": f"W{n}", "pmid": str(n), "abstract": f"Reworded {n}."}, True),
    "abstract": (lambda n: {"id": f"mine-{n}", "abstract": f"We  measured gene {n}."}, True),
    "title": (
        lambda n: {
            "id": f"mine-{n}",
            "abstract": f"Reworded {n}.",
            "title": f"THE LONG STORY OF GENE-{n} in mice",
        },
        True,
    ),
    "nothing": (lambda n: {"id": f"mine-{n}", "abstract": f"Reworded {n}.", "title": "Editorial"}, False),
}


def all_read(reading):
    ids = [str(n) for n in range(1, COUNT + 1)]
    return set(np.array(ids)[reading.has_read_ids(ids)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def first(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "a"
    return build(folder, model, pairs=100, heldout_pairs=0, arms=("aware", "unaware", "topical"))


@pytest.fixture(scope="module")
def export(model, first, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    cm.train_model(cm.TrainConfig(model=model, data=first.path, output=folder / "run", **QUIET))
    return cm.export_model(folder / "run", folder / "model")


@pytest.mark.parametrize("name", LISTINGS)
def test_a_paper_is_recognised_in_another_corpus(name, model, first, tmp_path):
    listing, recognisable = LISTINGS[name]
    other = build(tmp_path / "b", model, listing, pairs=4)
    papers = other.heldout_papers().to_pydict()
    numbers = [text.split()[-1].rstrip(".") for text in papers["text"]]
    read = [n in papers_in(first) and (name != "title" or int(n) % 50 > 0) for n in numbers]
    assert 0 < sum(read) < len(read)
    found = Reading().after(first, "aware").has_read(other, papers["id"])
    assert found.tolist() == [each and recognisable for each in read]


def test_only_the_arm_that_was_read_counts(first):
    assert papers_in(first) != papers_in(first, "topical")
    for arm, like in (("aware", "aware"), ("unaware", "aware"), ("topical", "topical")):
        reading = Reading().after(first, arm)
        assert all_read(reading) == papers_in(first, like)
        assert (reading.stages[0]["papers"], reading.stages[0]["without_pmid"]) == (len(all_read(reading)), 0)


def test_papers_without_a_pmid_are_counted(model, tmp_path):
    dataset = build(tmp_path / "b", model, LISTINGS["doi"][0], heldout_pairs=0)
    assert Reading().after(dataset, "aware").stages[0]["without_pmid"] == len(papers_in(dataset))


def test_the_record_follows_a_model_through_runs_and_names_no_folder(model, first, export, tmp_path):
    second = build(tmp_path / "b", model, pairs=10, seed=5, heldout_pairs=0)
    (tmp_path / "general.jsonl").write_text('{"text": "Some general text about mice and men."}\n' * 99)
    blend = [{"data": str(tmp_path / "general.jsonl"), "weight": 0.5}]
    moved = shutil.copytree(export, tmp_path / "moved")
    cm.train_model(
        cm.TrainConfig(model=moved, data=second.path, output=tmp_path / "run", blend=blend, **QUIET)
    )
    shutil.rmtree(moved)
    assert Reading.of_model(export).unknown == () and Reading.of_model(model).summary()["stages"] == []
    reading = Reading.of_model(cm.export_model(tmp_path / "run", tmp_path / "model"))
    assert all_read(reading) == papers_in(first) | papers_in(second) != papers_in(first)
    assert [stage["dataset"] for stage in reading.stages] == [first.fingerprint, second.fingerprint]
    assert reading.unknown == (BLENDED,) and "/" not in json.dumps(reading.summary())


@pytest.mark.parametrize("edit", [change_a_weight, lambda folder: (folder / "adapter_config.json").touch()])
def test_an_edited_export_may_have_read_anything_more(edit, first, export, tmp_path):
    edit(shutil.copytree(export, tmp_path / "model"))
    reading = Reading.of_model(tmp_path / "model")
    assert reading.unknown == (EDITED,) and all_read(reading) == papers_in(first)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_what_earlier_releases_stored(release, tmp_path):
    (stored,) = (STORED / release).glob("study/models/*/")
    assert Reading.of_model(stored).unknown == (EARLIER_RELEASE,)
    change_a_weight(shutil.copytree(stored, tmp_path / "model"))
    assert Reading.of_model(tmp_path / "model").unknown == (EARLIER_RELEASE, EDITED)
    dataset = Dataset.open(next((STORED / release).glob("study/datasets/*/")))
    reading = Reading().after(dataset, "aware")
    assert reading.unknown == () and reading.has_read(dataset, sorted(papers_in(dataset))).all()
    assert not reading.has_read(dataset, dataset.heldout_papers()["id"]).any()


def test_samples_that_name_no_papers_make_the_record_unknown(model, tmp_path):
    write_token_dataset(tmp_path, "a", [[1, 2, 3]], tokenizer=model, row_tokens=16, source={})
    assert Reading().after(Dataset.open(tmp_path), "a").unknown == (UNNAMED,)


def test_an_export_on_the_hub_keeps_its_record(first, export, tmp_path, monkeypatch):
    def download(name, patterns):
        for file in (file for pattern in patterns for file in export.glob(pattern)):
            shutil.copy(file, tmp_path)
        return tmp_path

    monkeypatch.setattr(module, "fetch_model", download)
    reading = Reading.of_model("someone/model")
    assert reading.unknown == () and all_read(reading) == papers_in(first)


def test_a_lost_record_is_not_taken_for_an_empty_one(export, tmp_path):
    (shutil.copytree(export, tmp_path / "model") / READING_FILE).unlink()
    with pytest.raises(cm.DamagedError, match=f"{READING_FILE}: missing or damaged"):
        Reading.of_model(tmp_path / "model")
