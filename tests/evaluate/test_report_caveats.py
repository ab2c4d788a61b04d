"""A report's warnings, and what it says of how its models were made."""

import numpy as np
import pytest

from cite_megatron.report.write import write_report
from tests.evaluate.made_reports import FACTS, made
from tests.evaluate.made_scores import draw_probes

STAGE = {"papers": 9, "without_pmid": 0}
ASKED = "the papers of these PubMedQA questions"
CLEARED = f"The training of aware took in none of {ASKED} or the held-out papers."


@pytest.mark.parametrize(
    "origin, read, said",
    [
        ({"reading": {"stages": [STAGE], "unknown": []}}, 0, CLEARED),
        (
            {"reading": {"stages": [STAGE], "unknown": []}},
            7,
            "aware has read the papers of 7 of PubMedQA's 60",
        ),
        (
            {"reading": {"stages": [STAGE], "unknown": ["it read blended text"]}},
            0,
            f"unknown whether aware has read {ASKED} or the held-out papers, since it read blended",
        ),
        (
            {"reading": {"stages": [{**STAGE, "without_pmid": 1}, STAGE], "unknown": []}},
            0,
            f"unknown whether aware has read {ASKED}, since it read papers that have no PMID",
        ),
        (
            {"excluded": {"files": [{"name": "ori_pqal.json", "format": "pubmedqa", "papers": 7}]}},
            0,
            "since an earlier release trained it",
        ),
        ({"reading": {"stages": [], "unknown": []}}, 0, "No record shows what the base model's makers gave"),
    ],
)
def test_the_report_claims_no_more_than_the_models_record_shows(origin, read, said, tmp_path):
    about = {"limited": {}, "exposure": {"pubmedqa": {"questions": 60, "read": read}}}
    entry = made(tmp_path, "aware", probes=draw_probes(0, 1), origin={"name": "m", **origin}, about=about)
    markdown = write_report([entry], tmp_path / "report")
    assert said in markdown
    assert (f"none of {ASKED}" in markdown) == (said == CLEARED)
    assert bool(warnings_of(markdown)) == (not said.startswith(("The training", "No record")))


@pytest.mark.parametrize(
    "used, said", [(True, "The chat template was used"), (False, "No chat template was")]
)
def test_the_report_says_whether_a_chat_template_was_used(used, said, tmp_path):
    assert said in write_report([made(tmp_path, "base", chat_template=used)], tmp_path / "report")


@pytest.mark.parametrize("exported, scored", [("float32", "bfloat16"), ("float32",) * 2, ("bfloat16",) * 2])
def test_scoring_a_rounded_copy_is_warned_of(exported, scored, tmp_path):
    entry = made(
        tmp_path, "aware", origin={"name": "m", "training": {**FACTS, "dtype": exported}}, dtype=scored
    )
    assert ("aware were rounded to 16 bits" in write_report([entry], tmp_path / "report")) == (
        exported != scored
    )


def warnings_of(markdown):
    return [line for line in markdown.splitlines() if line.startswith("> **Warning")]


@pytest.mark.parametrize(
    "about, warning",
    [
        ({"limited": {"pubmedqa": 450}}, "random sample of their questions: PubMedQA (60 of 450)."),
        ({}, "PubMedQA (60 of 500). Its limit took the first questions"),
    ],
)
def test_a_limit_is_warned_of(about, warning, tmp_path):
    (found,) = warnings_of(write_report([made(tmp_path, "base", about=about)], tmp_path / "report"))
    assert warning in found


@pytest.mark.quick
def test_one_answer_for_nearly_every_question_is_warned_of(tmp_path):
    rights = {"base": 3, "unaware": 30, "aware": 60}  # a wrong answer is always the same one here
    entries = [made(tmp_path, arm, correct={"pubmedqa": np.arange(60) < n}) for arm, n in rights.items()]
    (found,) = warnings_of(write_report(entries, tmp_path / "report"))
    assert "the same answer from base (95%)." in found


@pytest.mark.parametrize("steps", [40, 37])
def test_the_set_up_is_stated_and_unequal_steps_are_warned_of(steps, tmp_path):
    entries = [
        made(tmp_path, arm, origin={"name": "m", "training": {**FACTS, "steps": count}})
        for arm, count in (("unaware", steps), ("aware", 40))
    ]
    markdown = write_report(entries, tmp_path / "report")
    assert "| aware | 1 | 2,000 | 1,234,567 | 40 | 8 | 2e-05 |" in " ".join(markdown.split())
    assert "Trained with torch 2.1. Scored with lm-eval 0.4.13." in markdown
    assert ["unaware 37, aware 40" in each for each in warnings_of(markdown)] == [True] * (steps != 40)
