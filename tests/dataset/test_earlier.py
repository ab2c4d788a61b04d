"""A build never takes a dataset away from a run that may need it."""

import json
import shutil
from pathlib import Path

import pytest

from cite_megatron.dataset.build import build_dataset
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.dataset.earlier import note_run
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import InputError
from cite_megatron.settings import from_dict
from tests.dataset import made, oracles

STORED = Path(__file__).parents[1] / "compatibility" / "stored"


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_same_command_keeps_an_earlier_release_s_dataset(release, tmp_path, caplog):
    stored = shutil.copytree(STORED / release, tmp_path / release)
    (folder,) = stored.glob("study/datasets/*/")
    before = Dataset.open(folder)
    settings = {**before.manifest["settings"], "tokenizer": stored / "base"}
    del settings["heldout_matched"]
    assert before.heldout_papers()["id"] == before.watched_ids() and len(before.heldout_edges())
    for source in (stored / "study" / "corpus", stored / "papers"):
        assert build_dataset(source, folder, from_dict(BuildConfig, settings), workers=1) == before.manifest
    assert "kept as it is" in caplog.text and len(verify_dataset(folder, stored / "study" / "corpus")) > 5
    other = from_dict(BuildConfig, {**settings, "seed": 5})
    with pytest.raises(InputError, match="other papers or settings.*earlier release.*--replace"):
        build_dataset(source, folder, other, workers=1)
    assert build_dataset(source, folder, other, workers=1, replace=True)["settings"]["seed"] == 5


def test_a_dataset_stays_until_its_run_is_finished(build, papers, tmp_path):
    folder, run = build(), tmp_path / "run"
    dataset = Dataset.open(folder)
    (run / "start").mkdir(parents=True)
    (run / "start" / "manifest.json").write_text(json.dumps({"inputs": {"dataset": dataset.fingerprint}}))
    note_run(dataset, run)
    note_run(dataset, tmp_path / "deleted since")
    grown = made.write_corpus(tmp_path / "grown", {**papers, "1": {"abstract": "New."}})
    (tmp_path / "ids").write_text("1001\n")
    for change in ({"source": grown}, {"pairs": 10}, {"exclude": tmp_path / "ids"}, {"keep_pubmedqa": True}):
        with pytest.raises(InputError, match=f"the unfinished run {run} needs it"):
            build(output=folder, **change)
    (folder / "aware.bin").write_bytes(b"damaged")
    assert len(Dataset.open(build(output=folder)).tokens("aware")) > 1000
    (run / "manifest.json").write_text("{}")
    assert Dataset.open(build(grown, folder)).fingerprint != dataset.fingerprint


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_earlier_dataset_trains_and_the_run_holds_it(release, tmp_path):
    from cite_megatron.run.config import TrainConfig
    from cite_megatron.train.loop import train_model

    stored, run = shutil.copytree(STORED / release, tmp_path / release), tmp_path / "run"
    (folder,) = stored.glob("study/datasets/*/")
    spans, decode = Dataset.open(folder).label_spans("aware"), oracles.decoder(stored / "base")
    samples = zip(oracles.read_samples(folder, "aware"), spans, strict=True)
    labels = [decode(ids[start:stop]) for ids, [(start, stop)] in samples]
    assert labels == [row["label"] for row in oracles.read_table(folder, "aware")]
    settings = {"steps": 1, "batch_rows": 2, "label_weight": 5}
    train_model(TrainConfig(model=stored / "base", data=folder, output=run, **settings))
    (run / "manifest.json").unlink()
    with pytest.raises(InputError, match=f"the unfinished run {run} needs it"):
        build_dataset(stored / "papers", folder, BuildConfig(tokenizer=stored / "base", pairs=2), workers=1)
