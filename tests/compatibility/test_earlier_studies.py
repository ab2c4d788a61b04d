"""A study that an earlier release began goes on with its dataset and its runs."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.compatibility.make_fixtures import STORED
from tests.evaluate.made_tasks import write_task_data
from tests.study.studies import report_of, results, start_of, steps_done, steps_of

RESCORED = {"scores/base", "scores/aware-seed0"}


@pytest.fixture
def study(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / getattr(request, "param", "0.2"), tmp_path / "stored"))
    return tmp_path / "stored/study"


def done(study, *settings):
    """An export may or may not need making again."""
    return steps_done(study, "study.yaml", *settings) - {"models/aware-seed0"}


@pytest.mark.parametrize("study", ["0.1", "0.2"], indirect=True)
def test_it_keeps_its_run_and_takes_more_arms(study):
    [_, before] = results(study)
    kept = {
        file: file.read_bytes()
        for file in study.glob("*/*/**/*.*")
        if file.suffix != ".lock" and file.is_file()
    }
    kept = {file: content for file, content in kept.items() if "report" not in file.parts}
    assert done(study) == RESCORED
    assert "unknown whether aware has read the held-out papers, since an earlier release" in report_of(study)

    assert done(study, "arms=unaware") == steps_of("unaware-seed0")
    _, aware, unaware = results(study)
    assert aware["run"] == before["run"]
    assert start_of(study, unaware)["inputs"]["dataset"] == start_of(study, aware)["inputs"]["dataset"]
    assert {file: file.read_bytes() for file in kept} == kept


def test_an_arm_with_a_new_dataset_reads_none_of_the_probes(study):
    [earlier] = study.glob("datasets/*")
    assert done(study, "arms=unlabelled") == RESCORED | {"datasets/unlabelled", *steps_of("unlabelled-seed0")}
    assert done(study) == set() and len(results(study)) == 3
    samples = pq.read_table(*study.glob("datasets/unlabelled-*/unlabelled.parquet")).to_pydict()
    probed = pq.read_table(earlier / "heldout/papers.parquet")["id"].to_pylist()
    assert probed and not {*probed} & {*samples["first"], *samples["second"]}


def test_its_unfinished_run_is_resumed_and_the_next_gets_the_same_batch(study):
    shutil.rmtree(*study.glob("runs/*/"))
    run = shutil.move("unfinished", study / "runs/aware-seed0-0123456789")
    first_step = (run / "metrics.jsonl").read_text()
    defaults = "train.batch_rows=null", "train.lr=null", "arms=[aware, unaware]"
    assert {step for step in done(study, *defaults) if "datasets" in step} == set()
    _, aware, unaware = results(study)
    assert study / aware["run"] == run and (run / "metrics.jsonl").read_text().startswith(first_step)
    assert [start_of(study, each)["settings"]["batch_rows"] for each in (aware, unaware)] == [256, 256]
    assert done(study, *defaults) == set()


def test_a_model_whose_checkpoints_are_gone_is_scored_from_its_export(study):
    shutil.rmtree(*study.glob("runs/*/checkpoints"))
    assert steps_done(study, "study.yaml") == RESCORED


def test_settings_that_keep_no_run_start_afresh_and_going_back_costs_nothing(study, tmp_path):
    [_, before] = results(study)
    # Today's hold-out finds no linked pair among these 60 papers.
    asked = f"eval={{tasks: mmlu_anatomy, task_data: {write_task_data(tmp_path / 'tasks')}, limit: 1}}"
    assert done(study, asked, "train.weight_decay=0.5") == RESCORED | {"datasets/paper", "runs/aware-seed0"}
    [dataset] = json.loads((study / "manifest.json").read_text())["datasets"]
    assert json.loads((study / dataset / "manifest.json").read_text())["format_version"] > 1
    assert done(study) == RESCORED
    assert results(study)[1]["run"] == before["run"]
