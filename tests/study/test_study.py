"""Whole studies on a tiny model."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoTokenizer

from cite_megatron import CiteMegatronError, StudyConfig, build_dataset, load_config, run_study
from cite_megatron.cli.app import app
from cite_megatron.folders.results import locked
from cite_megatron.run.config import TrainSettings
from cite_megatron.study import dry_run, steps
from cite_megatron.study.steps import run_stage
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.evaluate.made_tasks import write_task_data
from tests.study.studies import printed, report_of, results, start_of, steps_done, steps_of


def test_the_arms_differ_only_in_their_data(first):
    base, *trained = results(first)
    assert [result["arm"] for result in (base, *trained)] == ["base", "unaware", "aware"]
    unaware, aware = (yaml.safe_load((first / r["run"] / "config.yaml").read_text()) for r in trained)
    assert {key for key in aware if aware[key] != unaware[key]} == {"arm", "output"}
    weights = {file.read_bytes() for file in first.glob("models/*/*.safetensors")}
    assert len(weights) == 2


@pytest.mark.quick
def test_a_finished_study_does_nothing_again_even_if_moved(first, copy, study_file):
    idle = [
        "train.save_every=1",
        "train.distributed_optimizer=false",
        "workers=2",
    ]
    spelt_out = ["train.precision=fp32", "eval.dtype=float32", "eval.batch_size=1"] * (
        not torch.cuda.is_available()
    )
    graph = {file: file.stat().st_mtime_ns for file in copy.glob("corpus/graph/*")}
    assert steps_done(copy, study_file, *idle, *spelt_out) == set()
    assert graph and graph == {file: file.stat().st_mtime_ns for file in graph}
    assert (copy / "report/report.md").read_bytes() == (first / "report/report.md").read_bytes()


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("eval.limit=4", {"scores/base", "scores/unaware-seed0", "scores/aware-seed0"}),
        ("train.lr=0.02", steps_of("unaware-seed0", "aware-seed0")),
        ("eval.batch_tokens=999", {"scores/base", "scores/unaware-seed0", "scores/aware-seed0"}),
        ("seeds=[0, 5]", steps_of("unaware-seed5", "aware-seed5")),
        ("arms=[aware, topical]", {"datasets/topical", *steps_of("topical-seed0")}),
        ("build.seed=1", {"datasets/paper", "scores/base", *steps_of("unaware-seed0", "aware-seed0")}),
    ],
)
def test_a_changed_setting_redoes_what_it_outdates(copy, study_file, setting, expected):
    assert steps_done(copy, study_file, setting) == expected
    assert steps_done(copy, study_file) == set()


def test_a_changed_default_trains_again(copy, study_file, monkeypatch):
    monkeypatch.setitem(TrainSettings.__init__.__kwdefaults__, "weight_decay", 0.5)
    monkeypatch.setattr(TrainSettings.__dataclass_fields__["weight_decay"], "default", 0.5)
    assert steps_done(copy, study_file, "arms=aware") == steps_of("aware-seed0")


def test_a_custom_arm_may_train_otherwise_on_the_same_data(copy, study_file):
    done = steps_done(copy, study_file, "custom_arms.long.train.steps=6", "arms=[aware, long]")
    assert done == steps_of("long-seed0")
    *_, aware, long = (
        r["run"] and yaml.safe_load((copy / r["run"] / "config.yaml").read_text()) for r in results(copy)
    )
    assert (long["steps"], long["lr"], Path(long["data"]).name) == (6, 0.01, Path(aware["data"]).name)
    assert "The arms differ in steps: unaware 4, aware 4, long 6." in (copy / "report/report.md").read_text()


def test_an_unfinished_study_has_a_report_that_says_so(copy, study_file, monkeypatch, capsys):
    def run_all_but_one(stage, config):
        if stage.output.name.startswith("aware-seed1"):
            raise KeyboardInterrupt
        run_stage(stage, config)

    (copy / "manifest.json").unlink()
    monkeypatch.setattr(steps, "run_stage", run_all_but_one)
    with pytest.raises(KeyboardInterrupt):
        steps_done(copy, study_file, "seeds=[0, 1]")
    app(["report", str(copy)], standalone_mode=False)
    assert "the study is unfinished" in capsys.readouterr().out
    report = report_of(copy)
    assert "unfinished, with 1 model still to score: aware-seed1." in report
    assert "| unaware | 2 | 30 |" in report and "| aware | 1 | 30 |" in report
    steps_done(copy, study_file)
    app(["report", str(copy)], standalone_mode=False)
    assert "is unfinished" not in capsys.readouterr().out


def test_no_file_of_the_users_is_lost_in_a_study(copy, study_file):
    mine = ["notes.txt", "runs/notes.yaml", "corpus/papers/mine.csv", "synthetic/synthetic0001.xml.gz"]
    mine += ["report/figures/mine.svg", "unfinished.json"]
    for name in mine:
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("mine")
    assert steps_done(copy, study_file) == set()
    for settings in (["inputs=[]", "synthetic_papers=50"], ["eval.limit=2"]):
        with pytest.raises(CiteMegatronError, match="would be overwritten"):
            steps_done(copy, study_file, *settings)
    assert [(copy / name).read_text() for name in mine] == ["mine"] * len(mine)


def test_show_describes_a_run_its_export_its_scores_and_the_study(copy, capsys):
    aware = results(copy)[-1]
    run, scores, [export] = copy / aware["run"], copy / aware["scores"], copy.glob("models/aware-*")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    accuracy = json.loads((scores / "results.json").read_text())["tasks"]["heldout_pairs"]["accuracy"]
    (run / "manifest.json").unlink()
    shown = {
        folder: json.loads(printed(capsys, "show", folder, "--json"))
        for folder in (run, export, scores, copy)
    }
    assert [shown[run][key] for key in ("finished", "steps", "loss", "checkpoints")] == [
        False,
        4,
        last["loss"],
        [2, 4],
    ]
    assert (shown[export]["tokens"], shown[export]["pairs"]) == (last["tokens"], 30)
    assert shown[scores]["tasks"]["heldout_pairs"]["accuracy"] == accuracy
    assert shown[copy]["results"][-1]["values"] == {"heldout_pairs": accuracy}
    expected = {
        run: "finished no",
        export: "lr 0.01",
        scores: "| Held-out pairs | 6 |",
        copy: f"| aware | 0 | {100 * accuracy:.1f} |",
    }
    for folder, text in expected.items():
        assert text in " ".join(printed(capsys, "show", folder).split())


@pytest.mark.parametrize(
    "size", ["build.pairs=900", "build={tokens: 200k, row_tokens: 512, heldout_pairs: 12}"]
)
def test_a_dry_run_writes_nothing_and_is_near_the_real_sizes(size, study_file, model, tmp_path, capsys):
    settings = [size, "train.steps=null", "seeds=[0, 1]"]
    text = printed(capsys, "study", study_file, *settings, "-o", tmp_path / "study", "--dry-run")
    assert not (tmp_path / "study").exists() and "in 4 runs" in text and "minutes of training" in text
    build = load_config(StudyConfig, study_file, settings).arm("aware").build
    arms = build_dataset(study_file.parent / "papers", tmp_path / "dataset", build, workers=1)["arms"]
    for line in text.splitlines()[2:4]:
        arm, _, steps, tokens, disk, _ = (
            cell.strip().replace(",", "") for cell in line.strip("|").split("|")
        )
        rows = arms["aware"]["rows"]
        expected = rows, arms[arm]["tokens"] * rows / arms[arm]["rows"]
        assert (int(steps), int(tokens)) == pytest.approx(expected, rel=0.1)
        # Two checkpoints of three times this, and an export.
        weights = (model / "model.safetensors").stat().st_size
        assert float(disk.removesuffix(" MiB")) == pytest.approx(7 * weights / 2**20, rel=0.1)


def test_a_dry_run_counts_only_the_adapters_in_a_lora_checkpoint(copy, study_file, capsys):
    settings = ["train.lora.rank=8", "arms=aware"]
    text = printed(capsys, "study", study_file, *settings, "--dry-run")
    for part in ("runs", "models"):
        shutil.rmtree(copy / part)
    steps_done(copy, study_file, *settings)
    stored = sum(file.stat().st_size for file in copy.glob("models/*/*.safetensors"))
    for checkpoint in copy.glob("runs/*/checkpoints/step-*"):
        entries = FileSystemReader(checkpoint).read_metadata().state_dict_metadata.values()
        stored += sum(e.size.numel() * e.properties.dtype.itemsize for e in entries if hasattr(e, "size"))
    disk = text.splitlines()[2].strip("|").split("|")[4].strip().removesuffix(" MiB")
    assert float(disk) == pytest.approx(stored / 2**20, abs=0.06)  # it is printed in tenths


def test_a_cut_manifest_is_repaired(first, copy, study_file):
    os.truncate(copy / "manifest.json", 99)
    assert steps_done(copy, study_file) == set() and results(copy) == results(first)


def test_a_table_with_columns_of_its_own_can_be_studied(copy, study_file, tmp_path):
    rows = [f"P{n}\tWhat patent {n} claims.\tP{n - 1} P{n // 2}\n" for n in range(1, 200)]
    (tmp_path / "patents.tsv").write_text("".join(["number\tclaim\tearlier\n", *rows, "a short row\n"]))
    reading = ["columns={id: number, abstract: claim, references: earlier}", "skip_bad=true", "arms=aware"]
    (tmp_path / "dump").mkdir()
    (tmp_path / "patents.tsv").rename(tmp_path / "dump/patents.tsv")
    (tmp_path / "dump/manifest.json").write_text('{"entries": []}')  # the publisher's own, as OpenAlex has
    assert "datasets/paper" in steps_done(copy, study_file, f"inputs={tmp_path / 'dump'}", *reading)


def test_changed_papers_outdate_everything(copy, study_file, tmp_path):
    write_synthetic_pubmed(tmp_path / "papers", 300, seed=1, words=15)
    done = steps_done(copy, study_file, f"inputs={tmp_path / 'papers'}", "arms=aware")
    assert done == {"datasets/paper", "scores/base", *steps_of("aware-seed0")}


def test_adding_pubmedqa_trains_nothing_and_fine_tuning_gives_a_second_table(copy, study_file, tmp_path):
    tasks = write_task_data(tmp_path / "tasks")
    settings = [f"eval={{tasks: pubmedqa, task_data: {tasks}, limit: 2, fewshot: 0}}", "arms=aware"]
    settings.append("finetune={tasks: pubmedqa, steps: 1}")
    rescored = {"scores/base", "scores/unaware-seed0", "scores/aware-seed0"}
    finetuned = steps_of("base-seed0-finetuned", "aware-seed0-finetuned")
    assert steps_done(copy, study_file, *settings) == rescored | finetuned
    assert re.search("^## .*, then fine-tuned$", (copy / "report/report.md").read_text(), re.MULTILINE)
    assert "of unaware and aware took in none of the papers of these PubMedQA questions." in report_of(copy)

    (tasks / "another_task.jsonl").write_text("{}")
    assert not any(step.startswith("runs") for step in steps_done(copy, study_file, *settings))


def test_seeds_and_arms_that_are_run_one_at_a_time_make_one_report(copy, study_file, caplog):
    fast = "custom_arms.fast.train.lr=0.02"
    assert steps_done(copy, study_file, "seeds=1", "arms=aware") == steps_of("aware-seed1")
    assert steps_done(copy, study_file, fast, "arms=fast") == steps_of("fast-seed0")
    caplog.clear()
    with caplog.at_level("INFO", "cite_megatron"):
        assert steps_done(copy, study_file, "arms=unaware") == set()
    every = {("base", None), ("unaware", 0), ("aware", 0), ("aware", 1), ("fast", 0)}
    assert {(result["arm"], result["seed"]) for result in results(copy)} == every
    assert "| aware | 2 | 30 |" in report_of(copy) and "kept, though" not in caplog.text

    # Models that were trained otherwise stay, and are not mixed in. The fast arm sets its own rate.
    with caplog.at_level("INFO", "cite_megatron"):
        assert steps_done(copy, study_file, "arms=aware", "train.lr=0.03") == steps_of("aware-seed0")
    assert [(result["arm"], result["seed"]) for result in results(copy)[1:]] == [("fast", 0), ("aware", 0)]
    assert "runs/aware-seed1" in caplog.text and "delete" not in caplog.text


def test_the_arms_get_the_steps_of_the_aware_arms_epoch(copy, study_file):
    steps_done(copy, study_file, "train={batch_rows: 2, label_trials: 0}", "train.steps=null")
    [dataset] = copy.glob("datasets/*")
    rows = {
        arm: each["rows"] for arm, each in json.loads((dataset / "manifest.json").read_text())["arms"].items()
    }
    assert rows["unaware"] < rows["aware"] - 1
    for result in results(copy)[1:]:
        assert start_of(copy, result)["rows"] == rows["aware"]
        assert len((copy / result["run"] / "metrics.jsonl").read_text().splitlines()) == -(
            -rows["aware"] // 2
        )
    assert "differ in steps" not in report_of(copy)
    assert f"| {round(rows['aware'] / rows['unaware'], 2)} | | aware |" in report_of(copy)


def test_a_sweep_compares_each_arm_with_its_own_control(copy, study_file, capsys):
    sweep = [f"custom_arms.{arm}_hi={{arm: {arm}, train: {{lr: 9}}}}" for arm in ("aware", "unaware")]
    steps_done(copy, study_file, *sweep, "arms=[unaware, aware, unaware_hi, aware_hi]")
    report = report_of(copy)
    assert "aware_hi − unaware_hi" in report and "aware − unaware:" in report
    assert " aware_hi − unaware:" not in report and " aware − unaware_hi" not in report
    assert "The held-out loss of aware_hi ended far above its start" in report
    assert "loss of aware ended" not in report
    printed(capsys, "report", copy)
    assert report_of(copy) == report


def test_an_edited_export_stays_and_is_not_scored_as_the_run(copy, study_file):
    [file] = copy.glob("models/aware-*/model.safetensors")
    before = results(copy)
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    edited = file.read_bytes()
    assert steps_done(copy, study_file) == {"models/aware-seed0"}
    assert steps_done(copy, study_file) == set()
    assert file.read_bytes() == edited and results(copy) == before


def test_a_study_whose_checkpoints_were_removed_is_still_finished(copy, study_file):
    for checkpoints in copy.glob("runs/*/checkpoints"):
        shutil.rmtree(checkpoints)
    assert steps_done(copy, study_file) == set()
    shutil.rmtree(*copy.glob("models/aware-*"))
    with pytest.raises(CiteMegatronError, match="has no checkpoint left"):
        steps_done(copy, study_file)


def test_damaged_scores_are_made_again(copy, study_file):
    file = copy / results(copy)[-1]["scores"] / "outcomes/heldout_pairs.jsonl"
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    run_study(load_config(StudyConfig, study_file, flags={"output": copy}))
    assert file.read_bytes() == whole


def test_an_edited_base_model_outdates_what_depends_on_the_edit(copy, study_file, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/linked").symlink_to(tasks := write_task_data(tmp_path / "elsewhere"))
    asked = "eval=" + json.dumps(
        {
            "tasks": "pubmedqa",
            "task_data": f"{tmp_path}/tasks",
            "limit": 2,
            "fewshot": 0,
            "chat_template": True,
        }
    )
    settings, rescored = [f"model={base}", "arms=aware", asked], {"scores/base", "scores/aware-seed0"}
    shutil.rmtree(*copy.glob("runs/unaware-*/"))
    assert steps_done(copy, study_file, *settings) == rescored
    assert "The chat template was used" in report_of(copy)

    (base / "chat_template.jinja").write_text("{% for m in messages %}User: {{ m.content }}\n{% endfor %}A:")
    assert steps_done(copy, study_file, *settings) == rescored

    for file in tasks.glob("pubmedqa/data/*.json"):
        file.write_text(file.read_text().replace('"QUESTION": "', '"QUESTION": "So, '))
    assert steps_done(copy, study_file, *settings) == rescored

    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"][3] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert steps_done(copy, study_file, *settings) == rescored | steps_of("aware-seed0")


def test_a_finished_study_is_not_trained_again_where_auto_is_another_precision(copy, study_file):
    """As if it had run on a GPU, where auto is BF16."""
    for part in ("runs", "models"):
        shutil.rmtree(copy / part)
    steps_done(copy, study_file, "arms=aware", "train.precision=bf16")
    [config] = copy.glob("runs/*/config.yaml")
    config.write_text(config.read_text().replace("precision: bf16", "precision: auto"))
    assert steps_done(copy, study_file, "arms=aware") == set()


def test_a_dry_run_refuses_what_the_corpus_cannot_give_or_says_that_it_did_not_look(
    study_file, tmp_path, capsys, monkeypatch
):
    too_much = ["study", study_file, "build.pairs=null", "build.tokens=1.8B", "--dry-run"]
    write_synthetic_pubmed(tmp_path / "papers", 200, words=15, papers_per_file=40)
    elsewhere = [f"inputs={tmp_path / 'papers'}", f"output={tmp_path / 'study'}"]
    with pytest.raises(CiteMegatronError, match="repeats"):
        printed(capsys, *too_much, *elsewhere)
    monkeypatch.setattr(dry_run, "_QUICKLY_READ_BYTES", 0)
    assert "NOT CHECKED: only 3 of 5 input files were read" in printed(capsys, *too_much, *elsewhere)


def test_an_arm_that_could_train_on_the_probes_is_refused(copy, study_file):
    with pytest.raises(CiteMegatronError, match="the arm other could train on papers that the probes use"):
        steps_done(copy, study_file, "custom_arms.other.seed=1", "arms=other")


def test_an_arm_that_reads_a_heldout_abstract_under_another_id_is_not_refused(copy, study_file, tmp_path):
    rows = [f"P{n}\tWhat paper {n % 160} shows.\tP{n - 1} P{n // 2}\n" for n in range(1, 201)]
    (tmp_path / "papers.tsv").write_text("".join(["id\tabstract\treferences\n", *rows]))
    settings = f"inputs={tmp_path / 'papers.tsv'}", "build.pairs=200", "arms=unlabelled"
    assert steps_done(copy, study_file, *settings) >= steps_of("unlabelled-seed0")
    assert "held-out papers, which a model had read" in report_of(copy)


def test_a_second_writer_is_refused(copy, study_file, cli):
    with locked(copy, "study"):
        assert "another command" in cli("study", study_file, "--output", copy, fails=True).stderr


def test_a_study_stopped_again_and_again_ends_as_an_unbroken_one(first, copy, study_file, tmp_path):
    unbroken = {
        file.relative_to(first): file.read_bytes()
        for pattern in ("datasets/*/[!.]*.*", "models/*/*", "scores/*/**/*.json*", "report/*.[cmt]*")
        for file in first.glob(pattern)
    }
    for step in [*copy.glob("*/aware-*/"), *copy.glob("datasets/*"), copy / "report"]:
        shutil.rmtree(step)
    # As srun does, this launcher turns SIGTERM into a kill.
    (tmp_path / "launcher").write_text(
        f"{sys.executable} \"$@\" & trap 'kill -KILL $!' TERM; echo launched; wait $!"
    )
    command = [sys.executable, "-m", "cite_megatron", "study", study_file, "--output", copy]
    command.append(f"launcher=[sh, {tmp_path / 'launcher'}]")
    draw = random.Random(0)
    for line_start, stop in (("== build", signal.SIGKILL), ("launched", signal.SIGTERM)):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as study:
            next(line for line in study.stderr if line.startswith(line_start))
            with pytest.raises(subprocess.TimeoutExpired):
                study.wait(draw.uniform(0, 0.05))
            # A scheduler signals the study alone, which must pass it on to the trainer.
            (os.killpg if stop == signal.SIGKILL else os.kill)(study.pid, stop)
            said = study.stderr.read()
        assert study.returncode != 0
    assert "which is saved in" in said and "the same study command goes on from here" in said

    steps_done(copy, study_file)
    assert {name: (copy / name).read_bytes() for name in unbroken} == unbroken


def test_torchrun_imports_nothing_from_the_working_folder(copy, study_file, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('the script was imported')")
    monkeypatch.chdir(tmp_path)
    settings = "processes=2", "train.batch_rows=2", "arms=[aware]"
    assert steps_done(copy, study_file, *settings) >= steps_of("aware-seed0")


def test_forgetting_reaches_the_report_and_the_card_with_its_sample_size(study_file, model, tmp_path):
    texts = [f"General text number {number}." for number in range(300)]
    (tmp_path / "general.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "mine.txt").write_text("\n\n".join(texts[:5]))
    blend = f"train.blend=[{{data: {tmp_path / 'general.jsonl'}, weight: 0.5}}]"
    settings = "arms=aware", blend, f"eval.text={tmp_path / 'mine.txt'}"
    steps_done(study := tmp_path / "study", study_file, *settings)
    tokenizer = AutoTokenizer.from_pretrained(model)
    scored = sum(len(tokenizer.encode(text)) - 1 for text in texts[:5])
    blended = sum(len(tokenizer.encode(text)) for text in texts if not zlib.crc32(text.encode()) % 50)
    before = json.loads(next(study.glob("runs/*/baseline.json")).read_text())["blend_loss/general"]
    assert f"Loss on mine is a mean over {scored} tokens" in report_of(study)
    assert f"| aware | general | 0 | {blended} | {before:.4f} |" in report_of(study)
    card = next(study.glob("models/*/README.md")).read_text()
    heldout, scores = (yaml.safe_load(block.partition("```")[0]) for block in card.split("```yaml")[-2:])
    assert (heldout["blend_loss/general"]["tokens"], scores["loss/mine"]["tokens"]) == (blended, scored)

    assert steps_done(study, study_file, *settings) == set()
    (tmp_path / "mine.txt").write_text("\n\n".join(texts[:6]))
    assert steps_done(study, study_file, *settings) == {"scores/base", "scores/aware-seed0"}
    assert next(study.glob("models/*/README.md")).read_text().count("## Scores") == 1
