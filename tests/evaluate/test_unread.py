"""`eval` asks only about papers that the model never read, and says what it has read."""

import json
from dataclasses import replace

import pytest
from lm_eval.tasks import TaskManager

import cite_megatron as cm
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.evaluate import lm_tasks
from cite_megatron.evaluate.config import HELDOUT_TASKS, EvalConfig
from cite_megatron.evaluate.origin import loadable_model, read_papers
from cite_megatron.evaluate.probes import HeldoutPapers
from cite_megatron.evaluate.questions import scores_provenance
from cite_megatron.evaluate.scores import Scores
from tests.evaluate.made_tasks import write_json_lines
from tests.made_readers import QUIET, build, original, papers_in


def trained_on(ids, model, folder):
    """A run whose dataset holds all of these papers, and no other."""
    ids = sorted(ids)
    rows = [{"id": id, "abstract": f"On {id}.", "references": [ids[at - 1]]} for at, id in enumerate(ids)]
    write_json_lines(folder / "papers.jsonl", rows)
    config = cm.BuildConfig(tokenizer=model, pairs=2 * len(ids), heldout_pairs=0, row_tokens=256)
    cm.build_dataset([folder / "papers.jsonl"], folder / "data", config, workers=1)
    assert papers_in(Dataset.open(folder / "data")) == set(ids)
    cm.train_model(cm.TrainConfig(model=model, data=folder / "data", output=folder / "run", **QUIET))
    return folder / "run"


def asked(scores):
    return {paper for rows in scores.outcomes.values() for row in rows for paper in row["papers"]}


@pytest.fixture(scope="module")
def heldout(dataset):
    return Dataset.open(dataset).heldout_papers()["id"].to_pylist()


@pytest.fixture(scope="module")
def config(dataset):
    return EvalConfig(tasks=HELDOUT_TASKS, probes=str(dataset), limit=6)


@pytest.fixture(scope="module")
def base(model, config, tmp_path_factory):
    cm.evaluate_model(model, folder := tmp_path_factory.mktemp("base"), config)
    return Scores.open(folder)


@pytest.fixture(scope="module")
def read(base):
    """Some papers of each task's questions."""
    return {row["papers"][0] for rows in base.outcomes.values() for row in rows[:2]}


@pytest.fixture(scope="module")
def run(read, model, tmp_path_factory):
    return trained_on(read | {"1", "2", "3"}, model, tmp_path_factory.mktemp("reader"))


def test_papers_that_an_earlier_run_read_are_left_out(
    run, read, model, dataset, heldout, config, base, tmp_path
):
    cm.train_model(cm.TrainConfig(model=run, data=dataset, output=tmp_path / "run", **QUIET))
    cm.evaluate_model(tmp_path / "run", tmp_path / "scores", config)
    scores = Scores.open(tmp_path / "scores")
    assert not asked(scores) & read and all(len(rows) == 6 for rows in scores.outcomes.values())
    assert scores.exposure == {"probes": {"papers": len(heldout), "left_out": len(read)}}
    assert [row["answer"] for row in scores.outcomes["heldout_pairs"]] == [0, 1] * 3
    with pytest.raises(cm.InputError, match="the prompts of heldout_pairs.*unread_by"):
        scores.require_like(base)
    cm.evaluate_model(model, tmp_path / "base", replace(config, unread_by=(str(tmp_path / "run"),)))
    scores.require_like(Scores.open(tmp_path / "base"))


def test_a_run_its_export_and_its_dataset_name_the_same_papers(run, read, dataset, config):
    keys = set()
    for reader in (str(run), loadable_model(run), str(run.parent / "data")):
        assert set(read_papers(Dataset.open(dataset), [reader])) == read
        keys.add(scores_provenance(replace(config, unread_by=(reader,)), model="m", probes="p").key)
    assert len(keys) == 1 and scores_provenance(config, model="m", probes="p").key not in keys


def test_the_citations_among_the_rest_are_still_right(dataset, heldout, read):
    edges = {(heldout[a], heldout[b]) for a, b in Dataset.open(dataset).heldout_edges()}
    found = {(probe.papers[3], probe.papers[0]) for probe in HeldoutPapers(str(dataset), read).probes(None)}
    assert found == {edge for edge in edges if not read & set(edge)}


@pytest.mark.parametrize("task", ["heldout_pairs", "two_hop"])
def test_lm_eval_leaves_out_what_its_model_has_read(task, run, read, dataset):
    arguments = {"pretrained": loadable_model(run)}
    # As lm-eval's command line joins the two.
    metadata = {**arguments, "probes": str(dataset)}
    manager = TaskManager(include_path=lm_tasks.__path__[0], include_defaults=False, metadata=metadata)
    docs = manager.load(task)["tasks"][task].eval_docs
    assert len(docs) and not read & {paper for doc in docs for paper in doc["papers"]}


def test_a_model_that_has_read_them_all_is_refused(model, heldout, config, tmp_path):
    run = trained_on(heldout, model, tmp_path)
    for task in HELDOUT_TASKS:
        with pytest.raises(cm.InputError, match=f"has read {len(heldout)} of its {len(heldout)} held-out"):
            cm.evaluate_model(run, tmp_path / "scores", replace(config, tasks=(task,)))
    assert not (tmp_path / "scores").exists()


def test_a_copy_of_a_held_out_paper_in_its_own_dataset_counts(model, tmp_path):
    dataset = build(tmp_path / "a", model, lambda n: {**original(n), "abstract": f"Gene {n % 150}."})
    trained = {int(id) % 150 for id in papers_in(dataset)}
    copies = [id for id in dataset.heldout_papers()["id"].to_pylist() if int(id) % 150 in trained]
    assert copies and read_papers(dataset, []) == copies


def test_pubmedqas_papers_are_counted_through_fine_tuning(model, task_data, tmp_path):
    tested = list(json.loads((task_data / "pubmedqa/data/test_ground_truth.json").read_text()))
    run = trained_on([*tested[:3], "1", "2", "3"], model, tmp_path)
    tasks = {"tasks": ("pubmedqa",), "task_data": str(task_data)}
    cm.finetune_model(run, tmp_path / "tuned", cm.FinetuneConfig(**tasks, **QUIET))
    cm.evaluate_model(tmp_path / "tuned", tmp_path / "scores", EvalConfig(**tasks, fewshot=0))
    scores = Scores.open(tmp_path / "scores")
    assert scores.exposure == {"pubmedqa": {"questions": 8, "read": 3}}
    stages = scores.model["reading"]["stages"]
    assert [(stage["papers"], stage.get("questions")) for stage in stages] == [
        (6, None),
        (8, {"pubmedqa": 8}),
    ]
    assert scores.model["reading"]["unknown"] == []
