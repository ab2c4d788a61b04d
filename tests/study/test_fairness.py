"""How long each arm trains, and which arms are compared."""

import json
import random

import pytest

from cite_megatron import StudyConfig
from cite_megatron.run.config import run_rows, run_steps
from cite_megatron.study.recipes import Yardstick, comparisons
from tests.study.studies import printed, results, steps_done

GIVEN = {"model": "m", "output": "o", "inputs": "papers", "build": {"pairs": 1000}}


def test_arms_of_any_size_get_the_same_batch_rows_and_steps():
    draw = random.Random(0)
    for _ in range(300):
        train = {"epochs": draw.choice([0.3, 1, 1.5, 2]), "batch_rows": draw.choice([None, 1, 7, 256])}
        blend = [{"data": "text", "weight": 0.25}] * draw.randrange(2)
        arm = StudyConfig(**GIVEN, train={**train, "blend": blend}).arm("aware")
        aware_rows, other_rows = draw.randrange(1, 10**6), draw.randrange(1, 10**6)
        yardstick = Yardstick(arm.build, aware_rows, 1000, 10**6)
        aware, other = (yardstick.fitted(arm.train, arm.build, rows) for rows in (aware_rows, other_rows))
        assert aware.epochs == train["epochs"] and aware.batch_rows == other.batch_rows
        assert run_rows(aware, aware_rows) == run_rows(other, other_rows)
        assert run_steps(aware, aware_rows) == run_steps(other, other_rows)


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({"damping": 0.5}, 400),
        ({"pairs": 3000}, 1200),
        ({"pairs": None, "tokens": 500_000}, 200),
        ({"row_tokens": 2048}, 800),
        ({"train": {"epochs": 2}}, 800),
    ],
)
def test_only_an_arm_that_asks_for_another_size_gets_another_length(changes, rows):
    config = StudyConfig(**GIVEN, custom_arms={"mine": changes})
    arm = config.arm("mine")
    settings = Yardstick(config.arm("aware").build, 400, 1000, 10**6).fitted(arm.train, arm.build, 123)
    assert run_rows(settings, 123) == rows


@pytest.mark.parametrize("size", ["build.pairs=200", "build={pairs: null, tokens: 60000}"])
def test_partners_read_more_pairs_once_in_the_tokens_of_aware(size, copy, study_file, capsys):
    settings = size, "arms=[aware, partners]", "build.row_tokens=2048", "train={steps: null, batch_rows: 8}"
    steps_done(copy, study_file, *settings)
    aware, partners = (json.loads((copy / r["run"] / "manifest.json").read_text()) for r in results(copy)[1:])
    assert partners["steps"] == aware["steps"]
    assert partners["tokens"] == pytest.approx(aware["tokens"], rel=0.05)
    [dataset] = (json.loads(file.read_text()) for file in copy.glob("datasets/partners-*/manifest.json"))
    assert partners["rows"] == pytest.approx(dataset["arms"]["aware"]["rows"], abs=1)  # one epoch
    pairs = json.loads((copy / results(copy)[1]["run"] / "start/manifest.json").read_text())["data"]["pairs"]
    assert dataset["training"]["pairs"] > 1.3 * pairs

    planned = printed(capsys, "study", study_file, *settings, "--dry-run").splitlines()[3].split("|")
    assert int(planned[4].replace(",", "")) == pytest.approx(partners["tokens"], rel=0.1)


def test_each_arm_meets_the_control_and_the_aware_arm_that_have_its_settings():
    hi = {"train": {"lr": 1e-3}}
    custom = {
        **{f"{kind}_hi": {"arm": kind, **hi} for kind in ("aware", "unaware", "topical")},
        "damped": {"damping": 0.5},
        "damped_singly": {"arm": "unaware", "damping": 0.5},
        "damped_hi": {"damping": 0.5, **hi},
        "alone": {"train": {"lr": 1}},
        "longer": {"arm": "unaware", "train": {"epochs": 2}},
    }
    config = StudyConfig(**GIVEN, custom_arms=custom, arms=("unaware", "aware", "topical", *custom))
    assert comparisons([config.arm(name) for name in config.arms]) == {
        "unaware": (),
        "aware": ("unaware", "topical", "aware_hi", "damped", "alone", "longer"),
        "topical": ("unaware",),
        "aware_hi": ("unaware_hi", "topical_hi", "damped_hi"),
        "unaware_hi": ("unaware",),
        "topical_hi": ("unaware_hi",),
        "damped": ("damped_singly",),
        "damped_singly": ("unaware",),
        "damped_hi": ("unaware_hi",),
        "alone": (),
        "longer": ("unaware",),
    }
