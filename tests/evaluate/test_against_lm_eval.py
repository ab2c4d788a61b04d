"""Scores equal those of lm-eval's own command line, question by question."""

import json
import shutil
from pathlib import Path

import datasets
import lm_eval
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from cite_megatron.errors import CiteMegatronError
from cite_megatron.evaluate import lm_tasks, tasks
from cite_megatron.evaluate.config import PAPER_TASKS, EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.harness import evaluate_model
from cite_megatron.evaluate.other_tasks import _manager
from tests.conftest import REAL_DATA
from tests.evaluate.lm_eval_command import run_lm_eval, write_definitions
from tests.evaluate.made_tasks import write_json_lines, write_task_data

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
        ("gsm8k_cot_self_consistency", "is not scored, since .* has repeats"),
        ("no.yaml", "no such task"),
    ):
        with pytest.raises(CiteMegatronError, match=message):
            evaluate_model(model, tmp_path, EvalConfig(tasks=(name,)))


def test_perplexity_and_generative_tasks_get_lm_evals_figures(model, outcomes, tmp_path):
    texts = [f"The protein {'binds the gene and ' * at}rose in mice." for at in range(1, 7)]
    # The model knows nothing, so half of the answers are what lm-eval lets it write.
    writing = {"until": ["\n"], "max_gen_toks": 4}
    asked = [Instance("generate_until", {}, (text, writing), 0) for text in texts]
    written = HFLM(str(model), device="cpu").generate_until(asked[:3])
    answers = [*(each.strip().upper() for each in written), "no", "no", "no"]
    write_json_lines(tmp_path / "rows.jsonl", [{"q": q, "a": a} for q, a in zip(texts, answers, strict=True)])
    cleaning = [{"function": each} for each in ("remove_whitespace", "uppercase", "take_first")]
    tasks = {
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"},
        "last_word": {"output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": " The"},
        "writing": {
            "output_type": "generate_until",
            "doc_to_text": "q",
            "doc_to_target": "a",
            "generation_kwargs": writing,
            "filter_list": [{"name": "none", "filter": cleaning}],
        },
    }
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    for name, own in tasks.items():
        shared = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(shared | own))
    config = EvalConfig(tasks=tuple(str(tmp_path / f"{name}.yaml") for name in tasks))
    ours = evaluate_model(model, tmp_path / "scores", config)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    arguments = {"model_args": {"pretrained": str(model)}, "device": "cpu", "bootstrap_iters": 0}
    theirs = lm_eval.simple_evaluate("hf", tasks=list(tasks), task_manager=manager, **arguments)

    found, expected = ours["losses"]["bits_per_byte/rolling"], theirs["results"]["rolling"]
    assert found["value"] == pytest.approx(expected["bits_per_byte,none"])
    assert found["word_perplexity"] == pytest.approx(expected["word_perplexity,none"])
    assert (found["count"], found["bytes"]) == (6, len("".join(texts)))
    assert ours["tasks"]["writing"]["accuracy"] == theirs["results"]["writing"]["exact_match,none"] == 0.5
    assert ours["tasks"]["last_word"]["accuracy"] == theirs["results"]["last_word"]["acc,none"]
    for name in ("writing", "last_word"):
        responses = [sample["resps"][0][0] for sample in theirs["samples"][name]]
        assert [row["response"] for row in outcomes(tmp_path / "scores", name)] == json.loads(
            json.dumps(responses)
        )
