"""Scoring a study's models at shares of their training."""

import json
import shutil

import pytest

from cite_megatron import SettingsError, StudyConfig, load_config
from tests.study.studies import printed, results, steps_done


def test_a_finished_study_gains_a_curve_and_loses_nothing(first, copy, study_file, caplog):
    one = "arms=aware"
    # The runs still have their checkpoints of step 2.
    assert steps_done(copy, study_file, one, "curve=0.5") == {
        f"{part}/{arm}-seed0-{end}"
        for arm in ("aware", "unaware")
        for part, end in (("models", "step2"), ("scores", "at0.5"))
    }
    assert "curve" not in caplog.text.replace(str(copy), "")

    both = one, "curve=[0.25, 0.5]"
    again = {
        "runs/aware-seed0",
        "models/aware-seed0-step1",
        "models/aware-seed0-step2",
        "scores/aware-seed0-at0.25",
    }
    assert steps_done(copy, study_file, *both) == again
    assert "is trained again beside" in caplog.text and "the curve lacks that point" in caplog.text
    aware = [each for each in results(copy) if each["arm"] == "aware"]
    assert [each.get("share", 1) for each in aware] == [0.25, 0.5, 1]
    assert aware[-1]["scores"] == results(first)[-1]["scores"]  # so the weights are the same
    lines = map(json.loads, (copy / aware[-1]["run"] / "metrics.jsonl").read_text().splitlines())
    tokens = {line["step"]: line["tokens"] for line in lines}
    models = [json.loads((copy / each["scores"] / "manifest.json").read_text())["model"] for each in aware]
    assert [model["training"]["tokens"] for model in models] == [tokens[1], tokens[2], tokens[4]]
    assert all(model["reading"]["stages"][0]["papers"] for model in models)

    before = [each["scores"] for each in results(copy)]
    for folder in (*copy.glob("runs/*/kept"), *copy.glob("runs/*/checkpoints")):
        shutil.rmtree(folder)
    assert steps_done(copy, study_file, *both) == set()
    assert [each["scores"] for each in results(copy)] == before


def test_a_dry_run_counts_the_curve(study_file, model, capsys):
    text = printed(capsys, "study", study_file, "arms=aware", "curve=[0.25, 0.5, 1]", "--dry-run")
    disk = float(text.splitlines()[2].strip("|").split("|")[4].strip().removesuffix(" MiB"))
    # Two checkpoints of three times the weights, two kept models and three exports.
    assert disk == pytest.approx(11 * (model / "model.safetensors").stat().st_size / 2**20, rel=0.05)
    assert "4 evaluations" in text


@pytest.mark.parametrize("setting", ["curve=0", "curve=[25, 50]", "train.keep_at=0.5"])
def test_a_curve_that_cannot_be_is_refused(study_file, setting):
    with pytest.raises(SettingsError, match="curve"):
        load_config(StudyConfig, study_file, [setting])
