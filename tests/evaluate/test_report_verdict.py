"""A report's verdict: what it claims, what it must not, and what the terminal gets."""

import numpy as np
import pytest
from lxml import html
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from cite_megatron.evaluate.scores import Scores, measures_of
from cite_megatron.report import plots
from cite_megatron.report.wording import label_of
from cite_megatron.report.write import write_report
from tests.evaluate.made_reports import draw_ranking, made, report, table, trained
from tests.evaluate.made_scores import SIZES, draw_probes

BLOWN_UP = {"of": "loss", "start": 2.0, "end": 9.0, "far_above_start": True}


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr(plots, "_panels", lambda *_, **__: "<svg></svg>")


def first(right, task="pubmedqa"):
    """Two such models differ in just the questions between their numbers."""
    return {task: np.arange(100) < right}


def verdict(folder, entries, **options):
    write_report(entries, folder / "report", **options)
    sentences = (folder / "report/summary.txt").read_text().partition("\n\n")[0].splitlines()
    assert len(sentences) == 3 and all(each.endswith(".") and ". " not in each for each in sentences)
    return sentences


def verdict_on(folder, **rights):
    return verdict(folder, [made(folder, arm, correct=first(right)) for arm, right in rights.items()])


@pytest.mark.quick
@pytest.mark.parametrize("aware", [40, 46, 47, 50, 53, 54, 60])
def test_the_verdict_is_mcnemars(aware, tmp_path):
    p = mcnemar([[0, abs(aware - 50)], [0, 0]], exact=False, correction=False).pvalue if aware != 50 else 1
    relation = "cannot be told from" if p >= 0.05 else "is better than" if aware > 50 else "is worse than"
    said = verdict_on(tmp_path, base=20, unaware=50, aware=aware)
    assert said[0].startswith(f"On PubMedQA, aware {relation} its control, unaware: {aware}.0% against 50.0%")
    assert said[1] == "On that measure, aware is better than base."
    assert said[2] == "This rests on one seed, so training again may give another result."


@pytest.mark.parametrize("change, relation", [(-0.1, "is better than"), (0.1, "is worse than")])
def test_a_lower_loss_is_the_better_one(change, relation, tmp_path):
    def text(seed, mean):
        losses = np.random.default_rng(seed).normal(mean, 0.02, 30)
        return {"loss/news": [{"loss": 50 * loss, "tokens": 50} for loss in losses]}

    arms = {"unaware": text(0, 2), "aware": text(1, 2 + change)}
    said = verdict(tmp_path, [made(tmp_path, arm, correct={}, more=more) for arm, more in arms.items()])
    assert said[0].startswith(f"On the loss on news, where lower is better, aware {relation} its control")


def test_every_loss_and_nothing_else_is_better_when_lower(tmp_path):
    more = {"ranking": draw_ranking(0, 1, 5), "loss/a": [{"loss": 1, "tokens": 1}] * 2}
    more["bits_per_byte/b"] = [{"loss": 1, "bytes": 1}] * 2
    scores = Scores.open(made(tmp_path, "base", probes=draw_probes(0, 1), more=more).scores)
    for name, measure in measures_of(scores.outcomes).items():
        assert label_of(name).lower_is_better == (measure.scale == "loss"), name


def test_more_arms_are_more_chances_of_a_false_finding_but_leave_the_main_comparison_alone(tmp_path):
    assert "aware is better than a:" in verdict_on(tmp_path, a=50, aware=55)[0]
    said = verdict_on(tmp_path, unaware=50, aware=55, a=50, b=54, c=55)
    assert "aware is better than its control" in said[0]
    assert said[1] == "On that measure, aware cannot be told from a, b and c."
    main, *others = table(tmp_path / "report/differences.csv")
    assert main["p_corrected"] == main["p"] == others[0]["p"]
    expected = multipletests([float(row["p"]) for row in others], method="holm")[1]
    assert [float(row["p_corrected"]) for row in others] == pytest.approx(expected, rel=1e-4)


def test_an_interval_beyond_zero_that_the_correction_overrules_is_explained(tmp_path):
    entries = [
        made(tmp_path, arm, correct=first(right, "a") | first(50, "b") | first(50, "c"))
        for arm, right in (("unaware", 50), ("aware", 55))
    ]
    said, rest, _ = verdict(tmp_path, entries)
    assert rest == "Of the 2 other measures, none shows aware clearly better or worse than unaware."
    assert "cannot be told from its control, unaware, once the number of comparisons is allowed for" in said
    assert "interval +" in said
    detectable = float(table(tmp_path / "report/differences.csv")[0]["detectable"])
    assert (
        f"A true difference of {100 * detectable:.1f} points" in (tmp_path / "report/report.md").read_text()
    )


def test_a_gain_on_the_headline_hides_no_loss_elsewhere(tmp_path):
    entries = [
        made(tmp_path, arm, correct=first(right) | first(100 - right, "a") | first(50, "b"))
        for arm, right in (("unaware", 40), ("aware", 60))
    ]
    said = verdict(tmp_path, entries)
    assert "is better than" in said[0]
    assert "measures, aware is clearly better than unaware on none and clearly worse on 1." in said[1]


@pytest.mark.parametrize(
    "control, reason",
    [
        ({"origin": trained(steps=30)}, "they differ in steps (40 and 30)"),
        ({"origin": trained(lr=1e-3)}, "they differ in learning rate (2e-05 and 0.001)"),
        ({"origin": trained(loss_change=BLOWN_UP)}, "training has damaged unaware"),
        ({"about": {"limited": {}, "exposure": {"pubmedqa": {"read": 3}}}}, "unaware has read the papers"),
        ({"correct": first(2)}, "unaware gives nearly all questions the same answer"),
    ],
)
def test_a_void_comparison_names_no_winner(control, reason, tmp_path):
    entries = [
        made(tmp_path, "unaware", **{"correct": first(30), "origin": trained(), **control}),
        made(tmp_path, "aware", correct=first(70), origin=trained()),
    ]
    said = verdict(tmp_path, entries)
    assert f"aware cannot be judged against its control, unaware, since {reason}" in said[0]
    assert "is better than" not in (tmp_path / "report/report.md").read_text()


def test_with_no_control_nothing_is_put_down_to_citations(tmp_path):
    said = verdict_on(tmp_path, base=30, aware=70)
    assert "aware is better than base:" in said[0] and "does not show that citations matter" in said[2]


def test_one_model_is_only_described(tmp_path):
    said = verdict_on(tmp_path, base=30)
    assert said[0] == "On PubMedQA, base scores 30.0% (95% interval 21.9 to 39.6)."  # Wilson's
    assert said[1] == "Nothing else was compared."


@pytest.mark.parametrize(
    "controls, awares, relation, limit",
    [
        ((50, 50, 51), (69, 70, 71), "is better than", "the spread of 3 seeds"),
        ((50, 50, 51), (40, 70, 85), "cannot be told from", "the spread of 3 seeds"),
        ((50, 51), (69, 70, 71), "is better than", "two seeds"),
        ((50,), (69, 70, 71), "is better than", "one seed"),
    ],
)
def test_the_arm_with_fewer_seeds_sets_the_limit(controls, awares, relation, limit, tmp_path):
    entries = [
        made(tmp_path, arm, seed, correct=first(right))
        for arm, rights in (("base", [50]), ("unaware", controls), ("aware", awares))
        for seed, right in enumerate(rights)
    ]
    said = verdict(tmp_path, entries)
    assert f"aware {relation} its" in said[0] and limit in said[2]


def test_what_the_verdict_leaves_out_is_named(tmp_path):
    entries = [
        made(tmp_path, arm, finetuned=finetuned, about={"limited": {"pubmedqa": 500}})
        for finetuned in (True, False)
        for arm in ("unaware", "aware")
    ]
    assert verdict(tmp_path, entries, missing=["aware-seed1"])[2].endswith(
        "it is only of m, before fine-tuning; the study is unfinished; the report has 2 warnings."
    )


def test_a_generated_world_gets_no_warning_and_none_of_the_papers_figures(tmp_path):
    entries = [
        made(tmp_path, arm, correct=first(right, "planted_inferred"), origin=trained())
        for arm, right in (("unaware", 20), ("shuffled", 21), ("aware", 60))
    ]
    said = verdict(tmp_path, entries)
    assert "aware is better than shuffled" in said[1] and said[2].endswith("says nothing of real papers.")
    assert "Warning" not in (tmp_path / "report/report.md").read_text()


@pytest.mark.parametrize("tasks", [list(SIZES), list(SIZES)[1:], ["two_hop"]])
def test_the_papers_figures_stand_only_beside_its_nine_tasks(tasks, tmp_path):
    correct = {task: np.arange(10) < 5 for task in (*tasks, "mine")}
    entry = made(tmp_path, "base", model="meta-llama/Llama-3.2-3B-Instruct", correct=correct)
    beside, _, after = write_report([entry], tmp_path / "report").partition("### Other tasks")
    assert ("68.9" in beside) == ("published" in (tmp_path / "report/scores.csv").read_text())
    assert ("68.9" in beside) == (len(tasks) == 9) and "ublished" not in after


def test_the_terminal_gets_what_the_report_opens_with_and_the_pages_path(tmp_path, capsys):
    rights = {"base": 20, "unaware": 50, "aware": 70}
    scores = {arm: made(tmp_path, arm, correct=first(right)).scores for arm, right in rights.items()}
    assert report(*(f"{arm}={path}" for arm, path in scores.items()), "-o", tmp_path / "report") == 0
    printed = capsys.readouterr()
    sentences, rows, path = printed.out.split("\n\n")
    assert path == f"The page is {tmp_path}/report/report.html\n" and not printed.err
    opening = sentences.splitlines()
    assert (tmp_path / "report/report.md").read_text().split("\n\n")[1:5] == [*opening, rows]
    page = html.parse(tmp_path / "report/report.html")
    assert page.xpath("//h1/following-sibling::*[position() <= 3]/text()") == opening
    cells = [[cell.split()[:1] for cell in row.split("|")[1:-1]] for row in rows.splitlines()[2:]]
    assert cells == [
        [["base"], ["20.0"], ["−30.0"]],
        [["unaware"], ["50.0"], []],
        [["aware"], ["70.0"], ["+20.0"]],
    ]
