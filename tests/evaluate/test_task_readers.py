"""Reading the benchmarks' files: as published, as people save them, and damaged."""

import collections
import csv
import gzip
import io
import json
import random
import shutil
import zipfile

import datasets
import huggingface_hub
import pytest
import scipy.stats

from cite_megatron.errors import CiteMegatronError
from cite_megatron.evaluate.config import PAPER_TASKS, PUBLISHED_SIZES, EvalConfig
from cite_megatron.evaluate.task_readers import read_split
from tests.evaluate.made_scores import SIZES
from tests.evaluate.made_tasks import MEDQA, load_questions, write_json_lines

FILES = {
    "pubmedqa": "pubmedqa/data/ori_pqal.json",
    "medmcqa": "MedMCQA/dev.json",
    "medqa_4options": f"{MEDQA}/phrases_no_exclude_test.jsonl",
    "mmlu_anatomy": "data/test/anatomy_test.csv",
    "medhop": "qangaroo_v1.1/medhop/dev.json",
}


def scored(task, folder):
    return read_split(task, folder and str(folder), training=False)


def records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_the_real_test_sets_are_whole(real_data):
    docs = {task: scored(task, real_data / "benchmarks") for task in PAPER_TASKS}
    assert {task: len(each) for task, each in docs.items()} == SIZES == PUBLISHED_SIZES
    decisions = [doc["final_decision"] for doc in docs["pubmedqa"]]
    assert [decisions.count(each) for each in ("yes", "no", "maybe")] == [276, 169, 55]


@pytest.mark.parametrize("task", FILES)
def test_a_file_saved_another_way_reads_the_same(task, task_data, own_task_data):
    file = own_task_data / FILES[task]
    saved = b"\xef\xbb\xbf" + (file.read_bytes() + b"\n\n").replace(b"\n", b"\r\n")
    file.with_name(f"._{file.name}").write_bytes(b"\0")
    file.with_name(file.name.upper() + ".gz").write_bytes(gzip.compress(saved))
    file.unlink()
    assert scored(task, own_task_data) == scored(task, task_data)


def test_mmlu_may_come_from_a_spreadsheet(task_data, own_task_data):
    file = own_task_data / FILES["mmlu_anatomy"]
    rows = [
        [*row[:5], row[5].lower(), ""] for row in csv.reader(io.StringIO(file.read_text(encoding="utf-8")))
    ]
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=";").writerows(
            [["Anatomy"], [], ["Question", *"ABCD", "Answer", ""], *rows]
        )
    assert scored("mmlu_anatomy", own_task_data) == scored("mmlu_anatomy", task_data)


def test_mmlu_columns_are_found_by_name_under_a_header(tmp_path):
    (tmp_path / "anatomy_test.csv").write_text(
        "id,Answer,Question,Option B,Option A,C,D\n7,B,Which?,2,1,3,4\n"
    )
    assert scored("mmlu_anatomy", tmp_path) == [{"question": "Which?", "choices": list("1234"), "answer": 1}]


def test_a_home_folder_may_be_written_with_a_tilde(task_data, monkeypatch):
    monkeypatch.setenv("HOME", str(task_data.parent))
    assert scored("medmcqa", f"~/{task_data.name}") == scored("medmcqa", task_data)


def test_a_space_round_an_mmlu_choice_is_part_of_it(tmp_path):
    (tmp_path / "anatomy_test.csv").write_text('Which?, one,"two, too",three ,four,B\n')
    expected = {"question": "Which?", "choices": [" one", "two, too", "three ", "four"], "answer": 1}
    assert scored("mmlu_anatomy", tmp_path) == [expected]


def test_json_lines_may_be_one_array_and_folders_may_be_links(task_data, tmp_path):
    write_json_lines(tmp_path / "far/dev.json", [records(task_data / FILES["medmcqa"])])
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/medmcqa").symlink_to(tmp_path / "far")
    (tmp_path / "tasks/loop").symlink_to(tmp_path / "tasks")
    assert scored("medmcqa", tmp_path / "tasks") == scored("medmcqa", task_data)


@pytest.mark.parametrize(
    "task, change, message",
    [
        ("medmcqa", {"cop": 0}, r"dev.json, line 3: cop \(which counts from 1 .* is 0"),
        ("medmcqa", {"cop": 5}, "line 3: cop .* is 5; it must be one of 1, 2, 3, 4"),
        ("medmcqa", {"question": " "}, "line 3: the question is empty"),
        ("medmcqa", {"opb": None}, "line 3: opb is None"),
        ("medmcqa", {"question": "half \ud83d"}, "line 3: question is .* not text"),
        ("medqa_4options", {"answer_idx": "E"}, "line 3: answer_idx is 'E'"),
        ("medqa_4options", {"options": dict.fromkeys("ABCDE", "x")}, "line 3: options are not A, B, C and D"),
    ],
)
def test_a_faulty_question_is_refused_by_place(task, change, message, own_task_data):
    file = own_task_data / FILES[task]
    rows = records(file)
    rows[2] |= change
    write_json_lines(file, rows)
    with pytest.raises(CiteMegatronError, match=message):
        scored(task, own_task_data)


@pytest.mark.parametrize(
    "task, content, message",
    [
        ("medmcqa", b"", "test split of medmcqa is empty"),
        ("medmcqa", b'{"question": "x"}', "line 1: has no cop"),
        ("medmcqa", b"\n\n{<html> is no JSON at all}", "line 3: not valid JSON"),
        ("medmcqa", b"[" * 100_000, "too deep"),
        ("medmcqa", '{"cop": 1, "question": "é"}'.encode("cp1252"), "line 1: question .* not text in UTF-8"),
        ("pubmedqa", b"{}", "lacks PMID"),
        ("pubmedqa", b"[]", "expected one JSON object"),
        ("mmlu_anatomy", b"q,a,b,c,d,A\nq,a,b,c,d,E\n", "line 2: answer is 'E'"),
        ("mmlu_anatomy", b"q,a,b,c,d,A\nq,a,b,c,d,A\nq,a,b,c,A\n", "line 3: not the six cells"),
        ("mmlu_anatomy", b'q, a, "b, too", c, d, A\n', "line 1: has a space after each comma"),
        ("mmlu_anatomy", b"Title,,,,,\nq,a,b,c,d,A\n", "line 1: .*remove the line if it is not a question"),
        ("mmlu_anatomy", b"question,choices,answer\nq,abcd,A\n", "the header must name question, A, B"),
        (
            "medhop",
            b'[{"query": "q", "supports": ["s"], "candidates": ["a"], "answer": "b"}]',
            "answer is 'b'",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_is_refused(task, content, message, own_task_data):
    (own_task_data / FILES[task]).write_bytes(content)
    with pytest.raises(CiteMegatronError, match=message):
        scored(task, own_task_data)


def test_missing_doubled_cut_and_huge_files_are_refused(own_task_data):
    with pytest.raises(CiteMegatronError, match="no such folder"):
        scored("medmcqa", own_task_data / "nowhere")
    with pytest.raises(CiteMegatronError, match="found no PubMedQA ori_pqal.json"):
        scored("pubmedqa", own_task_data / "data")
    shutil.copy(own_task_data / FILES["mmlu_anatomy"], own_task_data)
    with pytest.raises(CiteMegatronError, match="stand for the same split"):
        scored("mmlu_anatomy", own_task_data)

    file = own_task_data / FILES["medmcqa"]
    packed = gzip.compress(file.read_bytes())
    file = file.rename(file.with_suffix(".json.gz"))
    file.write_bytes(packed[:-20])
    with pytest.raises(CiteMegatronError, match="damaged|cut"):
        scored("medmcqa", own_task_data)
    file.write_bytes(gzip.compress(b"{" + b" " * (1 << 20)) + gzip.compress(b" " * (1 << 20)) * 5000)
    with pytest.raises(CiteMegatronError, match="over 32 MiB|inflates to over"):
        scored("medmcqa", own_task_data)


@pytest.mark.parametrize("task", FILES)
def test_fuzzed_files_give_questions_or_one_line(task, own_task_data):
    file, draw = own_task_data / FILES[task], random.Random(0)
    clean, refused = file.read_bytes(), 0
    pieces = [
        b"",
        b'"',
        b",",
        b"\n",
        b"\0",
        b"\xff",
        b"{",
        b"]",
        b"null",
        b"[]",
        b"1e999",
        b"\\ud800",
        b'":7,"',
    ]
    for _ in range(100):
        at = draw.randrange(len(clean))
        file.write_bytes(clean[:at] + draw.choice(pieces) + clean[at + draw.choice([0, 1, 9, 300]) :])
        try:
            assert scored(task, own_task_data)
        except CiteMegatronError as error:
            assert "\n" not in str(error) and str(own_task_data) in str(error)
            refused += 1
    assert refused > 20


def test_an_example_is_never_the_question_being_asked(task_data, own_task_data):
    def prompts(folder):
        return [
            question.requests[0][0]
            for question in load_questions("medmcqa", EvalConfig(task_data=str(folder)))
        ]

    examples, asked = records(task_data / "MedMCQA/train.json"), records(task_data / FILES["medmcqa"])
    before = prompts(task_data)
    drawn = next(example for example in examples if example["question"] in before[2])
    asked[2]["question"] = f"  {drawn['question'].upper()}"
    write_json_lines(own_task_data / FILES["medmcqa"], asked)
    after = prompts(own_task_data)
    assert drawn["question"] not in after[2] and after[2].count("Answer:") == 4
    assert after[:2] + after[3:] == before[:2] + before[3:]


def test_examples_are_needed_only_for_few_shot(own_task_data):
    with pytest.raises(CiteMegatronError, match="fewshot is 6, but mmlu_anatomy has 5"):
        load_questions("mmlu_anatomy", EvalConfig(task_data=str(own_task_data), fewshot=6))
    (own_task_data / "MedMCQA/train.json").unlink()
    assert len(load_questions("medmcqa", EvalConfig(task_data=str(own_task_data), fewshot=0))) == 8
    with pytest.raises(CiteMegatronError, match="found no train.json beside"):
        load_questions("medmcqa", EvalConfig(task_data=str(own_task_data)))


@pytest.mark.quick
def test_a_limit_draws_a_fair_seeded_sample_of_a_file_that_is_sorted_by_answer(tmp_path):
    rows = [f"Question {at}?,a,b,c,d,{'ABCD'[at // 50]}\n" for at in range(200)]
    (tmp_path / "anatomy_test.csv").write_text("".join(rows))

    def drawn(limit, seed):
        config = EvalConfig(task_data=str(tmp_path), fewshot=0, limit=limit, seed=seed)
        questions = load_questions("mmlu_anatomy", config)
        assert all(f"Question {each.number}?" in each.requests[0][0] for each in questions)
        return {each.number: each.answer for each in questions}

    samples = [drawn(40, seed) for seed in range(8)]
    assert all(len(sample) == 40 and len(set(sample.values())) == 4 for sample in samples)
    counts = collections.Counter(answer for sample in samples for answer in sample.values())
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01
    assert drawn(40, 0) == samples[0] != samples[1]
    assert drawn(10, 0).items() < samples[0].items() and len(drawn(999, 0)) == 200


def test_pubmedqa_from_the_hubs_archive(task_data, tmp_path, monkeypatch):
    (labelled,) = records(task_data / FILES["pubmedqa"])
    (official,) = records(task_data / "pubmedqa/data/test_ground_truth.json")
    others = [pmid for pmid in labelled if pmid not in official]
    splits = {
        "pqal_test_set": official,
        "pqal_fold0/train_set": others[:6],
        "pqal_fold1/train_set": others[2:],
    }
    with zipfile.ZipFile(tmp_path / "pqal.zip", "w") as archive:
        for name, pmids in splits.items():
            archive.writestr(f"{name}.json", json.dumps({pmid: labelled[pmid] for pmid in pmids}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(tmp_path / "pqal.zip"))
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "extracted")
    assert scored("pubmedqa", None) == scored("pubmedqa", task_data)
    assert (
        read_split("pubmedqa", None, training=True)
        == read_split("pubmedqa", str(task_data), training=True)[:6]
    )


@pytest.mark.parametrize("task", ["medmcqa/medmcqa", "medqa/medqa", "mmlu/default/mmlu_anatomy"])
def test_the_hub_is_asked_for_what_lm_eval_names(task, task_data, monkeypatch):
    from lm_eval.tasks._yaml_loader import load_yaml

    from tests.evaluate.lm_eval_command import STOCK

    stock = load_yaml(STOCK / f"{task}.yaml")
    splits = {stock["test_split"]: False, stock.get("fewshot_split") or stock["training_split"]: True}

    def load_dataset(path, split, name=None):
        assert (path, name) == (stock["dataset_path"], stock.get("dataset_name"))
        return datasets.Dataset.from_list(read_split(stock["task"], str(task_data), training=splits[split]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    local = load_questions(stock["task"], EvalConfig(task_data=str(task_data)))
    assert load_questions(stock["task"], EvalConfig()) == local


def test_an_unreachable_hub_points_to_task_data(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(CiteMegatronError, match=r"^medhop: .*no route to the hub\).*--task-data$"):
        scored("medhop", None)
