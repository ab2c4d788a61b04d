"""Scores equal those of lm-eval's own command line, question by question."""

import json
import shutil
from pathlib import Path

import datasets
import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from cite_megatron.errors import CiteMegatronError
from cite_megatron.evaluate import lm_tasks, tasks
from cite_megatron.evaluate.config import PAPER_TASKS, EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.harness import evaluate_model
from cite_megatron.evaluate.questions import _manager
from tests.conftest import REAL_DATA
from tests.evaluate.lm_eval_command import run_lm_eval, write_definitions
from tests.evaluate.made_tasks import write_task_data

LIMIT = 4
THEIR_LIMIT = 5  # all of a made task
OWN_TASKS = ("medhop", "heldout_pairs", "two_hop")


@pytest.fixture(scope="module")
def task_data(tmp_path_factory):
    return write_task_data(tmp_path_factory.mktemp("tasks"), THEIR_LIMIT)


@pytest.fixture(scope="module")
def theirs(model, task_data, dataset, tmp_path_factory):
    """One launch serves every test, since starting lm-eval costs more than scoring."""
    folder = tmp_path_factory.mktemp("lm_eval")
    shutil.copytree(Path(lm_tasks.__file__).parent, folder, dirs_exist_ok=True)
    tasks = [*write_definitions(task_data, folder, "made_"), *OWN_TASKS]
    if REAL_DATA.is_dir():
        tasks += write_definitions(REAL_DATA / "benchmarks", folder, "real_")
    metadata = json.dumps({"task_data": str(task_data), "probes": str(dataset)})
    options = (
        "--model_args",
        f"pretrained={model}",
        "--device",
        "cpu",
        "--limit",
        THEIR_LIMIT,
        "--metadata",
        metadata,
    )
    return run_lm_eval(folder, tasks, *options)


def assert_same(ours, theirs, tolerance):
    """Returns lm-eval's accuracy on our sample."""
    assert len(ours) == LIMIT
    theirs = [theirs[row["question"]] for row in ours]
    for row, sample in zip(ours, theirs, strict=True):
        assert (row["question"], row["prompt_hash"]) == (sample["doc_id"], sample["prompt_hash"])
        assert row["correct"] == bool(sample["acc"])
        expected = [float(value) for value, _ in sample["filtered_resps"]]
        assert row["loglikelihoods"] == pytest.approx(expected, rel=tolerance, abs=0)
    return sum(sample["acc"] for sample in theirs) / LIMIT


@pytest.mark.parametrize("source", ["made", "real"])
def test_the_nine_tasks_to_the_last_digit(source, theirs, model, task_data, outcomes, tmp_path, request):
    folder = task_data if source == "made" else request.getfixturevalue("real_data") / "benchmarks"
    if source == "real":  # lm-eval has scored only the start of each
        request.getfixturevalue("monkeypatch").setattr(tasks, "sample_places", lambda *_: [0, 2, 3, 4])
    results = evaluate_model(model, tmp_path, EvalConfig(task_data=str(folder), limit=LIMIT))
    accuracies = [
        assert_same(outcomes(tmp_path, task), theirs[f"{source}_{task}"], 0) for task in PAPER_TASKS
    ]
    for task, accuracy in zip(PAPER_TASKS, accuracies, strict=True):
        assert (results["tasks"][task]["accuracy"], results["tasks"][task]["count"]) == (accuracy, LIMIT)
    assert results["mean"] == pytest.approx(sum(accuracies) / 9)
    assert results == json.loads((tmp_path / "results.json").read_text())


def test_our_own_tasks_run_in_stock_lm_eval(theirs, model, task_data, dataset, outcomes, tmp_path):
    config = EvalConfig(tasks=OWN_TASKS, task_data=str(task_data), probes=str(dataset), limit=LIMIT)
    evaluate_model(model, tmp_path, config)
    for task in OWN_TASKS:
        assert_same(outcomes(tmp_path, task), theirs[task], tolerance=1e-5)


def test_a_users_task_file_is_scored_as_lm_eval_scores_it(theirs, model, task_data, outcomes, tmp_path):
    write_definitions(task_data, tmp_path, "made_")
    config = EvalConfig(tasks=(str(tmp_path / "made_medmcqa.yaml"),), limit=LIMIT)
    evaluate_model(model, tmp_path / "scores", config)
    assert_same(outcomes(tmp_path / "scores", "made_medmcqa"), theirs["made_medmcqa"], tolerance=0)


def in_lm_eval(model, name, manager, **options):
    arguments = {"model_args": {"pretrained": str(model)}, "device": "cpu", "bootstrap_iters": 0}
    results = lm_eval.simple_evaluate("hf", tasks=[name], task_manager=manager, **arguments, **options)
    return results["samples"][name]


def test_the_chat_template_is_applied_as_lm_eval_applies_it(model, task_data, outcomes, tmp_path):
    chatting = shutil.copytree(model, tmp_path / "model")
    (chatting / "chat_template.jinja").write_text(
        "{% for each in messages %}{{ each.role }}: {{ each.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    write_definitions(task_data, tmp_path, "made_")
    config = EvalConfig(tasks=("medmcqa",), task_data=str(task_data), limit=LIMIT, chat_template=True)
    evaluate_model(chatting, tmp_path / "scores", config)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    samples = in_lm_eval(chatting, "made_medmcqa", manager, apply_chat_template=True)
    assert samples[0]["arguments"][0][0].count("user: ") == 4
    assert_same(outcomes(tmp_path / "scores", "medmcqa"), samples, tolerance=0)
    with pytest.raises(CiteMegatronError, match="a special token"):
        ChoiceEncoder(chatting).chat([{"role": "user", "content": "a <|endoftext|>"}])


def test_any_multiple_choice_task_of_lm_eval_is_taken_by_name(model, outcomes, tmp_path, monkeypatch):
    choices = {"text": ["gene", "the protein", "risk in mice"], "label": ["A", "B", "C"]}
    rows = [{"question": f"Why {at}?", "choices": choices, "answerKey": "ABC"[at % 3]} for at in range(8)]
    table = datasets.Dataset.from_list([{**row, "answer": "1"} for row in rows])
    splits = dict.fromkeys(("train", "validation", "test"), table)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(splits))
    evaluate_model(model, tmp_path, EvalConfig(tasks=("arc_easy",), limit=LIMIT))
    assert_same(outcomes(tmp_path, "arc_easy"), in_lm_eval(model, "arc_easy", _manager(stock=True)), 0)
    for name, message in (
        ("arc_esy", "did you mean arc_easy"),
        ("gsm8k", "only multiple_choice tasks"),
        ("no.yaml", "no such task"),
    ):
        with pytest.raises(CiteMegatronError, match=message):
            evaluate_model(model, tmp_path, EvalConfig(tasks=(name,)))
