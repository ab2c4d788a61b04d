"""`finetune`: what is trained on, where the loss falls, and the way from a run to scores and curves."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lxml import html
from transformers import AutoModelForCausalLM, AutoTokenizer

from cite_megatron.cli.app import main
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import CiteMegatronError
from cite_megatron.evaluate.finetune import FinetuneConfig, finetune_model, training_dataset
from cite_megatron.evaluate.scores import Scores
from cite_megatron.report.write import Entry, write_report
from cite_megatron.run.config import resolved
from cite_megatron.run.record import Run
from tests.evaluate.faults import contents
from tests.evaluate.made_tasks import write_json_lines


def samples(model, config):
    """Each sample's tokens, and where its loss starts, as Megatron's own reader gives them."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = Dataset.open(training_dataset(model, config))
    stored = IndexedDataset(str(dataset.prefix("finetune")))
    return [(stored[at].tolist(), start) for at, start in enumerate(dataset.loss_starts("finetune"))]


def texts(model, config):
    decode = AutoTokenizer.from_pretrained(model).decode
    return {decode(tokens[:start]): decode(tokens[start:]) for tokens, start in samples(model, config)}


def medmcqa(folder, split):
    return [json.loads(line) for line in (folder / f"MedMCQA/{split}.json").read_text().splitlines()]


def test_a_sample_is_lm_evals_prompt_and_the_right_answer(model, task_data):
    found = texts(model, FinetuneConfig(task_data=str(task_data)))
    assert len(found) == 3 * 8
    assert set(found.values()) <= {" A", " B", " C", " D", " yes", " no", " maybe"}
    for row in medmcqa(task_data, "train"):
        choices = "".join(f"{letter}. {row['op' + letter.lower()]}\n" for letter in "ABCD")
        assert (
            found[f"Question: {row['question']}\nChoices:\n{choices}Answer:"] == " " + "ABCD"[row["cop"] - 1]
        )


@pytest.mark.parametrize("family", ["Llama-3.2-3B-Instruct", "Phi-3.5-mini-instruct"])
def test_real_tokenizers_give_the_tokens_that_eval_reads(family, real_data):
    model = real_data / "models" / family
    tokenizer = AutoTokenizer.from_pretrained(model)
    for tokens, start in samples(model, FinetuneConfig(task_data=str(real_data / "benchmarks"), limit=5)):
        assert tokenizer.encode(tokenizer.decode(tokens, skip_special_tokens=True)) == tokens
        assert tokenizer.decode(tokens[:start]).endswith("Answer:") and start == len(tokens) - 1


def test_no_test_question_of_any_task_is_trained_on(model, own_task_data):
    rows = medmcqa(own_task_data, "train")
    (own_task_data / "data/test/anatomy_test.csv").write_text("Also in MMLU?,a,b,c,d,A\n")
    rows[0]["question"], rows[1]["question"] = "also in  MMLU?", medmcqa(own_task_data, "dev")[0]["question"]
    write_json_lines(own_task_data / "MedMCQA/train.json", rows)
    prompts = "".join(texts(model, FinetuneConfig(task_data=str(own_task_data))))
    assert [row["question"] in prompts for row in rows] == [False, False] + [True] * 6


def test_a_limit_draws_a_seeded_sample_of_the_training_questions(model, own_task_data):
    rows = [
        {**medmcqa(own_task_data, "train")[0], "question": f"{at}?", "cop": 1 + at // 30} for at in range(120)
    ]
    write_json_lines(own_task_data / "MedMCQA/train.json", rows)
    settings = {"task_data": str(own_task_data), "tasks": ("medmcqa",), "limit": 24}
    first, second = (texts(model, FinetuneConfig(**settings, seed=seed)) for seed in (0, 1))
    assert len(first) == 24 and set(first.values()) == {" A", " B", " C", " D"} and first != second


def test_a_long_prompt_loses_its_start_and_never_its_answer(model, task_data):
    config = FinetuneConfig(task_data=str(task_data), tasks=("pubmedqa",), row_tokens=16)
    assert {len(tokens) for tokens, _ in samples(model, config)} == {16}
    assert all(prompt.endswith("Answer:") and answer for prompt, answer in texts(model, config).items())


@pytest.mark.parametrize(("settings", "lr"), [({}, 1e-5), ({"lora": {"rank": 2}}, 2e-4)])
def test_the_default_batch_shrinks_on_few_questions_and_lora_has_its_own_rate(
    settings, lr, model, task_data, tmp_path
):
    config = FinetuneConfig(
        task_data=str(task_data), tasks=("medmcqa",), row_tokens=256, log_to=(), **settings
    )
    finetune_model(model, tmp_path, config)
    run, rows = (
        Run.open(tmp_path),
        Dataset.open(training_dataset(model, config)).manifest["arms"]["finetune"]["rows"],
    )
    assert (run.manifest["steps"], run.manifest["settings"]["lr"]) == (rows, lr) and rows > 1
    many = SimpleNamespace(manifest={"arms": {"finetune": {"rows": 99_999}}})
    assert resolved(config, many).batch_rows == 8


@pytest.mark.parametrize("name", ["finetune.bin", "finetune.loss_starts", "manifest.json"])
def test_damaged_samples_in_the_cache_are_made_again(name, model, task_data):
    config = FinetuneConfig(task_data=str(task_data), limit=2)
    folder = training_dataset(model, config)
    before = contents(folder)
    (folder / name).write_bytes(before[name][::-1])
    assert contents(training_dataset(model, config)) == before


def test_tasks_without_a_training_split_are_refused():
    with pytest.raises(CiteMegatronError, match="none has a training split"):
        FinetuneConfig(tasks=("mmlu_anatomy",))


def test_from_fine_tuning_to_scores_and_curves(model, task_data, tmp_path):
    def command(*arguments):
        with pytest.raises(SystemExit, match="^0$"):
            main([*map(str, arguments), "--task-data", str(task_data), "tasks=medmcqa"])

    # One row holds all the questions, so the first step's loss is that of the untouched model on them all.
    command("finetune", model, "--output", tmp_path / "run", "--steps", 6, "--batch-rows", 1, "--lr", 0.01)
    network, losses = AutoModelForCausalLM.from_pretrained(model), []
    for tokens, start in samples(model, FinetuneConfig(task_data=str(task_data), tasks=("medmcqa",))):
        logits = network(torch.tensor([tokens])).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(tokens[start:]), reduction="none"
        ).tolist()
    metrics = Run.open(tmp_path / "run").metrics()
    assert metrics[0]["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 1

    command("eval", tmp_path / "run", "--output", tmp_path / "scores", "--limit", 2)
    assert Scores.open(tmp_path / "scores").model["arm"] == "finetune"
    write_report([Entry("m", "_base", 0, True, tmp_path / "scores", tmp_path / "run")], tmp_path / "report")
    assert {"Training loss", "_base"} <= set(
        html.parse(tmp_path / "report/report.html").xpath("//svg//text/text()")
    )
    assert "6 | 1 | 0.01 |" in " ".join((tmp_path / "report/report.md").read_text().split())

    config = FinetuneConfig(task_data=str(task_data), tasks=("medmcqa",), steps=1, batch_rows=1)
    finetune_model(tmp_path / "run", tmp_path / "again", config)
    assert Run.open(tmp_path / "again").metrics()[0]["loss"] < metrics[0]["loss"] - 1
