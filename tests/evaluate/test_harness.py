"""`eval`: settings, workers, faulty models, and faults while it runs."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cite_megatron.cli.app import main
from cite_megatron.errors import CiteMegatronError, InputError
from cite_megatron.evaluate.config import PAPER_TASKS, EvalConfig
from cite_megatron.evaluate.harness import evaluate_model
from cite_megatron.evaluate.scorer import Scorer, choose_devices
from cite_megatron.evaluate.scores import Scores
from cite_megatron.folders.results import locked
from cite_megatron.settings import load_config
from tests.evaluate.faults import assert_survives_faults, contents
from tests.train.tiny import write_tiny_model


@pytest.fixture
def config(task_data):
    return EvalConfig(tasks=("medmcqa",), task_data=str(task_data), limit=3)


def test_tasks_are_chosen_by_name_and_sized_by_part():
    assert EvalConfig().task_names == PAPER_TASKS
    probes = ("heldout_pairs", "two_hop", "pair_probes")
    assert EvalConfig(probes="dataset").task_names == PAPER_TASKS + probes
    config = load_config(EvalConfig, overrides=["tasks=two_hop, PubMedQA,paper", "limit=7", "limits.paper=2"])
    assert config.task_names == (*PAPER_TASKS, "two_hop")
    assert (config.limit_of("medmcqa"), config.limit_of("two_hop")) == (2, 7)


@pytest.mark.parametrize(
    "setting, message",
    [
        ("tasks=pubmed_qa", "did you mean pubmedqa"),
        ("dtype=half", "give auto, float32, bfloat16 or float16"),
        ("limit=0", "limit is 0"),
        ("limits.two_hop=-1", "limits.two_hop is -1"),
        ("fewshot=-1", "fewshot is -1"),
    ],
)
def test_faulty_settings_are_refused(setting, message):
    with pytest.raises(CiteMegatronError, match=message):
        load_config(EvalConfig, overrides=[setting])


def test_the_command_prints_a_table_or_json(model, task_data, tmp_path, capsys):
    command = ["eval", str(model), "--output", str(tmp_path), "--task-data", str(task_data), "--limit", "2"]
    printed = []
    for more in (["--tasks", "medmcqa,pubmedqa"], ["--json", "--tasks", "medhop", "dtype=bfloat16"]):
        with pytest.raises(SystemExit, match="^0$"):
            main(command + more)
        printed.append(capsys.readouterr().out)
    rows = [line.split("|")[1].strip() for line in printed[0].splitlines()[2:]]
    assert rows == ["PubMedQA", "MedMCQA", "Mean of tasks", "Mean over questions"]
    assert json.loads(printed[1]) == json.loads((tmp_path / "results.json").read_text())
    scores = Scores.open(tmp_path)
    assert scores.settings["dtype"] == "bfloat16"
    assert [file.name for file in (tmp_path / "outcomes").iterdir()] == ["medhop.jsonl"]


def test_several_workers_give_the_same_bytes(model, task_data, dataset, tmp_path):
    tasks = ("medmcqa", "medhop", "pair_probes")
    config = EvalConfig(tasks=tasks, task_data=str(task_data), probes=str(dataset), limit=8)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as each worker then has: the number of threads moves the last digits
    try:
        evaluate_model(model, tmp_path / "one", config)
        evaluate_model(model, tmp_path / "two", config, workers=2)
    finally:
        torch.set_num_threads(threads)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


def test_batches_change_no_answer(model, task_data, tmp_path, outcomes):
    for size in (1, 3):
        config = EvalConfig(tasks=("medmcqa",), task_data=str(task_data), batch_size=size)
        evaluate_model(model, tmp_path / str(size), config)
    for one, batched in zip(
        outcomes(tmp_path / "1", "medmcqa"), outcomes(tmp_path / "3", "medmcqa"), strict=True
    ):
        assert batched == {**one, "loglikelihoods": pytest.approx(one["loglikelihoods"], abs=1e-4)}


def test_a_gpu_batches_by_tokens_unless_told_otherwise():
    assert EvalConfig().batching(on_gpu=True) == {"batch_size": None, "batch_tokens": 16384}
    assert EvalConfig().batching(on_gpu=False) == {"batch_size": 1}
    assert EvalConfig(batch_size=4).batching(on_gpu=True) == {"batch_size": 4}


@pytest.mark.quick
def test_a_stopped_evaluation_scores_no_question_twice(model, task_data, tmp_path, monkeypatch):
    config = EvalConfig(tasks=("medmcqa", "pubmedqa"), task_data=str(task_data), fewshot=0)
    evaluate_model(model, tmp_path / "unbroken", config)
    answer, jobs = Scorer.answer_as_lm_eval, []

    def stop_at_the_fourth(scorer, questions):
        jobs.append(questions)
        if len(jobs) % 4 == 0:
            raise KeyboardInterrupt
        return answer(scorer, questions)

    monkeypatch.setattr(Scorer, "answer_as_lm_eval", stop_at_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        evaluate_model(model, tmp_path / "broken", config)
    (tmp_path / "broken/notes.txt").write_text("mine")
    copy = shutil.copytree(tmp_path / "broken", tmp_path / "copy")
    evaluate_model(model, tmp_path / "broken", config)
    assert jobs[4:] == [jobs[3]]
    assert contents(tmp_path / "broken") == {**contents(tmp_path / "unbroken"), "notes.txt": b"mine"}

    # Another model must not be given the first one's answers.
    monkeypatch.setattr(Scorer, "answer_as_lm_eval", answer)
    other = write_tiny_model(tmp_path / "other", seed=1)
    evaluate_model(other, copy, config)
    evaluate_model(other, tmp_path / "fresh", config)
    assert Scores.open(copy).outcomes == Scores.open(tmp_path / "fresh").outcomes


def test_another_models_scores_are_not_replaced(model, config, tmp_path):
    evaluate_model(model, tmp_path / "scores", config)
    before = contents(tmp_path / "scores")
    with pytest.raises(InputError, match="holds the scores of another model"):
        evaluate_model(write_tiny_model(tmp_path / "other", seed=1), tmp_path / "scores", config)
    assert contents(tmp_path / "scores") == before


def test_no_file_of_the_users_is_lost_among_scores(model, config, task_data, tmp_path):
    evaluate_model(model, tmp_path, config)
    mine = {"outcomes/notes.jsonl": b"a", "outcomes/pubmedqa.jsonl": b"b", "unfinished.jsonl": b"c"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    other = EvalConfig(tasks=("pubmedqa",), task_data=str(task_data), limit=1)
    for name in ("unfinished.jsonl", "outcomes/pubmedqa.jsonl"):
        with pytest.raises(CiteMegatronError, match=f"{name}: is not a file of"):
            evaluate_model(model, tmp_path, other)
        assert mine.items() <= contents(tmp_path).items()
        (tmp_path / name).unlink()
        del mine[name]
    evaluate_model(model, tmp_path, other)
    assert {file.name for file in (tmp_path / "outcomes").iterdir()} == {"notes.jsonl", "pubmedqa.jsonl"}


def test_every_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_devices(None) == ["cuda:0", "cuda:1"]
    assert choose_devices(3) == ["cuda:0", "cuda:1", "cuda:0"]


def test_a_prompt_past_the_context_is_counted(config, tmp_path):
    short = write_tiny_model(tmp_path / "model", max_position_embeddings=64)
    assert evaluate_model(short, tmp_path / "scores", config)["tasks"]["medmcqa"]["truncated"] == 3


def remove_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


def plant_a_nan(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, folder / "model.safetensors")


def keep_only_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def name_remote_code(folder):
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))


def remove_the_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    "damage, message",
    [
        (remove_a_tensor, "the weights lack model.norm.weight"),
        (plant_a_nan, "not finite"),
        (keep_only_a_pickle, "safetensors"),
        (name_remote_code, "cannot be loaded"),
        (remove_the_tokenizer, "cannot be loaded"),
        (lambda folder: os.truncate(folder / "model.safetensors", 999), "cannot be loaded"),
        (lambda folder: (folder / ".model.lock").touch(), "not a finished"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_faulty_model_is_refused_and_nothing_is_left(damage, message, model, config, tmp_path):
    damage(shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(CiteMegatronError, match=message) as refusal:
        evaluate_model(tmp_path / "model", tmp_path / "scores", config)
    assert "\n" not in str(refusal.value) and not (tmp_path / "scores").exists()


def test_one_faulty_task_fails_the_run_and_spares_earlier_scores(model, config, own_task_data, tmp_path):
    evaluate_model(model, tmp_path / "scores", config)
    before = contents(tmp_path / "scores")
    (own_task_data / "data/test/medical_genetics_test.csv").unlink()
    with pytest.raises(CiteMegatronError, match="found no MMLU medical_genetics_test.csv"):
        evaluate_model(model, tmp_path / "scores", EvalConfig(task_data=str(own_task_data)))
    assert contents(tmp_path / "scores") == before


def test_a_second_writer_and_torchrun_are_refused(model, config, tmp_path, monkeypatch):
    with locked(tmp_path, "scores"), pytest.raises(CiteMegatronError, match="another command is writing"):
        evaluate_model(model, tmp_path, config)
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(CiteMegatronError, match="without torchrun"):
        evaluate_model(model, tmp_path, config)


def test_killed_or_out_of_disk_and_started_again_gives_the_same_bytes(model, config, tmp_path):
    assert_survives_faults(lambda output: evaluate_model(model, output, config), tmp_path)
