"""A report on the ranking probe with its baselines, and on models that were scored during training."""

from dataclasses import replace

import numpy as np
import pytest
from lxml import etree
from scipy import stats
from sklearn.metrics import average_precision_score
from statsmodels.stats.proportion import proportion_confint

from cite_megatron.errors import InputError
from cite_megatron.evaluate.scores import summarize
from cite_megatron.folders.results import write_manifest
from cite_megatron.report import plots
from cite_megatron.report.comparison import StudyResults
from cite_megatron.report.show import show_result
from cite_megatron.report.wording import results_table
from cite_megatron.report.write import write_report
from tests.evaluate.made_reports import draw_ranking, made, report, table, trained

SKILLS = {"unaware": 0.2, "aware": 2.0, "partners": 3.2}
RANKINGS = {
    ("base", 1): draw_ranking(9, 0.1),
    **{
        (arm, share): draw_ranking(len(arm) + int(40 * share), skill * share)
        for arm, skill in SKILLS.items()
        for share in (1, 0.25)
    },
}


def precisions(arm, share=1, key="log_odds"):
    return np.array([average_precision_score(row["cited"], row[key]) for row in RANKINGS[arm, share]])


def figures(row, *keys):
    return pytest.approx([float(row[key]) for key in keys], rel=1e-4)


def with_interval(values):
    return [values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Through a study's manifest and the command, with what was drawn."""
    folder = tmp_path_factory.mktemp("study")
    against = {"aware": ("unaware", "partners"), "partners": ("unaware",)}
    entries = []
    for (arm, share), rows in RANKINGS.items():
        origin = None if arm == "base" else trained(tokens=int(8000 * share))
        entry = made(folder, arm, correct={}, share=share, more={"ranking": rows}, origin=origin)
        entries.append(replace(entry, against=against.get(arm, ())))
    write_manifest(folder, "study", StudyResults(entries, [], []).stored(folder))
    drawn, save = [], plots.Figure.savefig
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            plots.Figure, "savefig", lambda self, *a, **k: (drawn.append(self), save(self, *a, **k))
        )
        assert report(folder) == 0
    return folder, drawn


def test_ranking_and_its_baselines_have_the_figures_of_scikit_learn_and_scipy(study):
    values = {arm: precisions(arm) for arm in ("base", *SKILLS)}
    values |= {
        "TF-IDF": precisions("base", key="similarity"),
        "popularity": precisions("base", key="popularity"),
    }
    scores = {row["arm"]: row for row in table(study[0] / "report/scores.csv")}
    for arm, each in values.items():
        assert each.mean() == pytest.approx(float(scores[arm]["value"]), rel=1e-5)
        # Wilson's form, which leans away from 0 and 1, has nearly the width of Student's.
        low, high = with_interval(each)[1:]
        assert float(scores[arm]["high"]) - float(scores[arm]["low"]) == pytest.approx(high - low, rel=0.02)

    rows = {(row["arm"], row["minus_arm"]): row for row in table(study[0] / "report/differences.csv")}
    assert next(iter(rows)) == ("aware", "unaware") and ("aware", "partners") not in rows
    assert rows.keys() >= {("partners", "aware"), *((arm, "TF-IDF") for arm in ("base", *SKILLS))}
    for (one, two), row in rows.items():
        expected = [
            *with_interval(values[one] - values[two]),
            stats.ttest_rel(values[one], values[two]).pvalue,
        ]
        assert expected == figures(row, "difference", "low", "high", "p")


def test_the_verdict_places_the_model_among_arms_and_baselines(study):
    assert (study[0] / "report/summary.txt").read_text().splitlines()[1] == (
        "On that measure, aware is better than base and popularity, is worse than partners, "
        "and cannot be told from TF-IDF."
    )


def test_the_curve_starts_at_the_base_model_and_is_drawn_as_it_is_stored(study):
    folder, drawn = study
    rows = table(folder / "report/curve.csv")
    lines = [np.transpose(line.get_data()).tolist() for line in drawn[1].axes[0].lines]
    for arm in SKILLS:
        values = [precisions(*key).mean() for key in (("base", 1), (arm, 0.25), (arm, 1))]
        expected = np.transpose([(0, 2000, 8000), values])
        stored = [(row["tokens"], row["value"]) for row in rows if row["arm"] == arm]
        assert np.array(stored, float) == pytest.approx(expected, rel=1e-5)
        assert any(len(line) == 3 and np.allclose(line, expected) for line in lines)
    levels = [precisions("base", key=key).mean() for key in ("similarity", "popularity")]
    assert [line[0][1] for line in lines[3:5]] == pytest.approx(levels)
    assert [line.get_xdata()[0] for line in drawn[0].axes[0].lines[-3:-1]] == pytest.approx(levels)


def test_each_plot_says_which_way_is_better(study):
    for file in sorted((study[0] / "report/figures").iterdir()):
        assert " is better" in "".join(etree.parse(file).getroot().itertext()), file
    assert len(study[1]) == 3


def test_show_and_eval_name_shares_and_baselines(study):
    assert "aware, at 25%" in show_result(study[0], "study")
    header, _, row = results_table(summarize({"ranking": RANKINGS["base", 1]})).splitlines()
    assert header.replace("|", " ").split()[-2:] == ["TF-IDF", "popularity"]
    levels = [f"{precisions('base', key=key).mean():.3f}" for key in ("similarity", "popularity")]
    assert row.replace("|", " ").split()[-2:] == levels


def point(folder, arm, seed, share, right, tokens, **options):
    correct = {"mine": np.arange(100) < right}
    return made(folder, arm, seed, correct=correct, share=share, origin=trained(tokens=tokens), **options)


def test_seeds_are_pooled_at_each_share_and_an_unfinished_arm_is_only_on_the_curve(tmp_path):
    entries = [
        point(tmp_path, "aware", 0, 0.5, 40, 100),
        point(tmp_path, "aware", 1, 0.5, 60, 104),
        point(tmp_path, "base", None, 1, 20, None),
    ]
    write_report(entries, tmp_path / "report")
    start, half = table(tmp_path / "report/curve.csv")
    assert [0, 0.2, *proportion_confint(20, 100, method="wilson")] == figures(
        start, "tokens", "value", "low", "high"
    )
    assert [0.5, 102, 2, 0.5, np.std([0.4, 0.6], ddof=1)] == figures(
        half, "share", "tokens", "seeds", "value", "seed_sd"
    )
    assert float(half["low"]) < proportion_confint(50, 100, method="wilson")[0]
    assert [row["arm"] for row in table(tmp_path / "report/scores.csv")] == ["base"]

    write_report(entries[2:], tmp_path / "report")
    assert not (tmp_path / "report/curve.csv").exists()


@pytest.mark.parametrize(
    "share, tokens, options, message",
    [
        (0.5, None, {}, "does not say how many tokens"),
        (0.5, 9, {"fewshot": 0}, "cannot be compared"),
        (50, 9, {}, "its share of training is 50"),
    ],
)
def test_a_point_that_does_not_fit_the_curve_is_refused(share, tokens, options, message, tmp_path):
    entries = [
        point(tmp_path, "aware", 0, 1, 50, 20),
        point(tmp_path, "aware", 0, share, 40, tokens, **options),
    ]
    with pytest.raises(InputError, match=message):
        write_report(entries, tmp_path / "report")
