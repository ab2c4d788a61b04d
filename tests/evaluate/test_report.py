"""`report`: its figures, what it refuses, and names that must stay text."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from lxml import etree, html
from markdown_it import MarkdownIt
from sklearn.metrics import roc_auc_score
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

from cite_megatron.errors import CiteMegatronError
from cite_megatron.folders.results import locked, write_manifest
from cite_megatron.report.write import write_report
from tests.evaluate.faults import assert_survives_faults
from tests.evaluate.made_reports import FACTS, SMALL, made, report, table
from tests.evaluate.made_scores import SIZES, draw_correct, draw_probes, write_made_scores

NAMES = [
    '=HYPERLINK("x");+1',
    "<script>alert(1)</script> <b>b</b> &amp; </svg><1.@x.y>",
    r"a|b *c* _d_ [e](f) `g` ~~h~~ $i^2$ \input{j} 5% #k",
    "[first\rline]",
    "models--β ''x''",
]


def test_the_figures_are_those_of_statsmodels(tmp_path):
    correct = {"base": draw_correct(0), "unaware": draw_correct(1), "aware": draw_correct(2, gain=0.15)}
    entries = [
        made(tmp_path, arm, correct=each, model="meta-llama/Llama-3.2-3B-Instruct")
        for arm, each in correct.items()
    ]
    markdown = write_report(entries, tmp_path / "report")

    scores = {
        (row["source"], row["model"][-11:], row["arm"], row["measure"]): row
        for row in table(tmp_path / "report/scores.csv")
    }
    aware = correct["aware"].values()
    for name, expected in (
        ("mean", np.mean([each.mean() for each in aware])),
        ("mean_over_questions", np.concatenate(list(aware)).mean()),
    ):
        assert float(scores["measured", "3B-Instruct", "aware", name]["value"]) == pytest.approx(
            expected, abs=1e-6
        )
    assert scores["published", "3B-Instruct", "aware", "mean"]["value"] == "0.694"

    rows = table(tmp_path / "report/differences.csv")
    assert list(dict.fromkeys((row["arm"], row["minus_arm"]) for row in rows)) == [
        ("aware", "unaware"),
        ("aware", "base"),
        ("unaware", "base"),
    ]
    counts = (
        np.bincount(2 * correct["aware"][task] + correct["unaware"][task]).reshape(2, 2) for task in SIZES
    )
    expected = [mcnemar(each, exact=False, correction=False).pvalue for each in counts]
    assert [float(row["p"]) for row in rows[:9]] == pytest.approx(expected, rel=1e-5)
    assert [float(row["p_corrected"]) for row in rows[:9]] == pytest.approx(
        multipletests(expected, method="holm")[1], rel=1e-5
    )

    findings = [line for line in markdown.splitlines() if line.startswith("- ")]
    assert ["Here aware is better than" in line for line in findings] == [True, True]
    (published,) = (line for line in markdown.splitlines() if line.startswith("| Published mean"))
    assert published.replace("|", " ").split()[-3:] == ["68.9", "68.1", "69.4"]


def test_seeds_fine_tuning_and_probes_each_get_their_place(tmp_path):
    seeds = [{"pubmedqa": np.arange(100) < right} for right in (50, 60, 70)]
    entries = [
        made(tmp_path, "base", finetuned=True),
        made(tmp_path, "base", correct=seeds[0], probes=draw_probes(9, 0)),
    ]
    entries += [
        made(tmp_path, "aware", at, correct=each, probes=draw_probes(at, 3)) for at, each in enumerate(seeds)
    ]
    markdown = write_report(entries, tmp_path / "report")
    assert "Two seeds" not in markdown and "Two seeds" in write_report(entries[:-1], tmp_path / "fewer")
    assert "60.0 ±10.0" in markdown and "50.0, 60.0, 70.0" in markdown
    assert markdown.index("## m\n") < markdown.index("## m, then fine-tuned")
    differences = table(tmp_path / "report/differences.csv")
    rows = {row["measure"]: row for row in differences if row["minus_arm"] == "base"}
    assert float(rows["pubmedqa"]["low"]) < 0  # the seeds disagree, though no question is ever lost
    assert float(rows["link_auc_uniform"]["low"]) > 0.2
    assert float(rows["loss_after_cited"]["low"]) < -0.06 < float(rows["loss_after_cited"]["high"]) < 0


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    write_report([made(folder, name, model=NAMES[1]) for name in NAMES], folder / "report")
    return folder / "report"


def test_names_stay_text_in_the_page_and_in_markdown(named):
    rendered = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((named / "report.md").read_text())
    )
    for page in (html.parse(named / "report.html").getroot(), html.fromstring(rendered)):
        assert not page.xpath("//script | //b | //a | //em | //code | //s | //link")
        assert page.xpath("//img/@src") in ([], ["figures/1-scores.svg", "figures/2-differences.svg"])
        assert page.xpath("//h2")[0].text_content() == NAMES[1]
        header = [cell.text_content() for cell in page.xpath("(//table)[2]//th")]
        assert header[2:] == [name.replace("\r", r"\r") for name in NAMES]


def test_names_stay_text_in_a_spreadsheet(named):
    for name in ("scores.csv", "differences.csv"):
        arms = {row[key] for row in table(named / name) for key in ("arm", "minus_arm") if key in row}
        assert arms >= {"'=HYPERLINK(\"x\");'+1", *NAMES[1:]}


def test_arms_that_rank_every_pair_alike_are_not_said_to_detect_any_difference(tmp_path):
    entries = [made(tmp_path, arm, correct={}, probes=draw_probes(0, 1)) for arm in ("base", "aware")]
    markdown = write_report(entries, tmp_path / "report")
    assert "+0.000 AUC" in markdown and "would be detected" not in markdown


def test_names_stay_text_in_latex(named):
    source = (named / "report.tex").read_text()
    assert r"\$i\textasciicircum{}2\$ \textbackslash{}input\{j\} 5\% \#k" in source and "\n{[}first" in source
    assert r"models-{}-\textless{}U+03B2\textgreater{} '{}'x" in source


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX")
def test_the_latex_compiles_to_the_names_as_given(named, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", named / "report.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert compiled.returncode == 0, compiled.stdout[-1000:]
    text = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], encoding="utf-8")
    assert all(name in text for name in (*NAMES[:3], "[first line]", "models--<U+03B2>"))


def test_the_page_needs_no_other_file_and_is_the_same_each_time(tmp_path):
    entries = [made(tmp_path, "base"), made(tmp_path, "aware")]
    for name in ("one", "two"):
        write_report(entries, tmp_path / name)
    page = html.parse(tmp_path / "one/report.html")
    assert len(page.xpath("//svg")) == 2
    assert all(link.startswith("#") for link in page.xpath("//@src | //@*[contains(name(), 'href')]"))
    assert (tmp_path / "one/manifest.json").read_bytes() == (tmp_path / "two/manifest.json").read_bytes()


def test_named_scores_of_a_sweep_meet_their_own_control(tmp_path):
    entries = [
        made(tmp_path, f"{arm}{ending}", origin={"name": "m", "arm": arm, "training": {**FACTS, "lr": lr}})
        for ending, lr in (("", 1e-5), ("_hi", 1e-3))
        for arm in ("unaware", "aware")
    ]
    write_report([made(tmp_path, "base"), *entries], tmp_path / "report")
    pairs = {(row["arm"], row["minus_arm"]) for row in table(tmp_path / "report/differences.csv")}
    assert {pair for pair in pairs if pair[1] != "base"} == {
        ("aware", "unaware"),
        ("aware", "aware_hi"),
        ("aware_hi", "unaware_hi"),
        ("unaware_hi", "unaware"),
    }


def test_no_interval_reaches_past_what_is_possible(tmp_path):
    """Two seeds that disagree on a few questions give the widest intervals."""
    entries = [
        made(tmp_path, arm, at, correct={"pubmedqa": np.arange(3) < 3 * at}, probes=draw_probes(at, skill, 6))
        for arm, skills in (("base", (-90, 90)), ("aware", (90, 0)))
        for at, skill in enumerate(skills)
    ]
    write_report(entries, tmp_path / "report")
    for file, least in (("scores.csv", 0), ("differences.csv", -1)):
        for row in table(tmp_path / "report" / file):
            if row["low"] and row["measure"].startswith(("pubmedqa", "link_auc")):
                assert least <= float(row["low"]) <= float(row["high"]) <= 1, row
            elif row["low"] and row["measure"].startswith("loss") and not least:
                assert float(row["low"]) >= 0, row


def test_tf_idf_stands_beside_the_link_probes(tmp_path):
    probes = draw_probes(0, 1)
    markdown = write_report([made(tmp_path, "aware", probes=probes)], tmp_path / "report")
    rows = {row["measure"]: row for row in table(tmp_path / "report/scores.csv") if row["arm"] == "TF-IDF"}
    for name, context in (("uniform", "random"), ("matched", "matched")):
        similarities = [probe[each]["similarity"] for each in ("cited", context) for probe in probes]
        expected = roc_auc_score(np.repeat([1, 0], len(probes)), similarities)
        assert float(rows[f"link_auc_{name}"]["value"]) == pytest.approx(expected)
        lines = markdown.partition("### Across")[2].splitlines()
        line = next(line for line in lines if line.startswith(f"| Link AUC, {name}"))
        assert line.split("|")[-2].split()[0] == f"{expected:.3f}"


def test_other_tasks_stand_apart_from_the_papers_mean(tmp_path):
    correct = {
        task: np.arange(10) < right for task, right in {"pubmedqa": 2, "medmcqa": 4, "mine": 9}.items()
    }
    markdown = write_report([made(tmp_path, arm, correct=correct) for arm in "ab"], tmp_path / "report")
    values = {
        row["measure"]: row["value"] for row in table(tmp_path / "report/scores.csv") if row["arm"] == "a"
    }
    assert (values["mean"], values["mine"]) == ("0.3", "0.9")
    assert "mine" not in markdown.partition("## m")[2].partition("### Other tasks")[0]


def test_figures_are_files_too_and_the_users_own_stay(tmp_path):
    entries = [made(tmp_path, "base"), made(tmp_path, "aware")]
    figures = tmp_path / "report/figures"
    assert "(figures/2-differences.svg)" in write_report(entries, figures.parent)
    svg = etree.parse(figures / "2-differences.svg").getroot()
    assert svg.tag == "{http://www.w3.org/2000/svg}svg" and "aware − base" in svg.itertext()
    (figures / "mine.svg").write_text("mine")
    write_report(entries[:1], figures.parent)
    assert [file.name for file in figures.iterdir()] == ["mine.svg"]
    (figures / "2-differences.svg").write_text("mine too")
    with pytest.raises(CiteMegatronError, match="would be overwritten"):
        write_report(entries, figures.parent)
    assert (figures / "2-differences.svg").read_text() == "mine too"


@pytest.mark.parametrize(
    "unlike, message",
    [
        ({"dtype": "bfloat16"}, r"dtype \(float32 and bfloat16\)"),
        ({"add_bos_token": True}, "add_bos_token"),
        ({"batch_size": 8}, "batch_size"),
        ({"fewshot": 0}, "fewshot"),
        ({"chat_template": True}, "chat_template"),
        ({"about": {"scoring": {"version": 3}}}, "the release that scored them"),
        ({"questions": "other"}, "the prompts of pubmedqa"),
        ({"correct": draw_correct(0, sizes={"pubmedqa": 30})}, "60 and 30 questions"),
        ({"correct": draw_correct(0, sizes=SMALL | {"medmcqa": 9})}, "one lacks medmcqa"),
    ],
)
def test_unlike_runs_are_not_compared(unlike, message, tmp_path):
    with pytest.raises(CiteMegatronError, match=f"cannot be compared.*{message}"):
        write_report([made(tmp_path, "base"), made(tmp_path, "aware", **unlike)], tmp_path / "report")
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize(
    "file, old, new, message",
    [
        ("outcomes/pubmedqa.jsonl", "false", "true", "pubmedqa.jsonl: missing or damaged"),
        ("manifest.json", '"fewshot": 3', '"fewshot": 5', "manifest.json: damaged"),
        ("manifest.json", '"format_version": 2', '"format_version": 99', "version 99 is newer"),
    ],
)
def test_damaged_scores_are_refused(file, old, new, message, tmp_path):
    entry = made(tmp_path, "base")
    (entry.scores / file).write_text((entry.scores / file).read_text().replace(old, new, 1))
    with pytest.raises(CiteMegatronError, match=message):
        write_report([entry], tmp_path / "report")


def test_a_repeated_folder_and_a_second_writer_are_refused(tmp_path):
    entry = made(tmp_path, "base")
    with pytest.raises(CiteMegatronError, match="given twice"):
        write_report([entry, entry], tmp_path / "report")
    with locked(tmp_path / "report", "report"), pytest.raises(CiteMegatronError, match="another command"):
        write_report([entry], tmp_path / "report")


def test_the_command_takes_named_folders(tmp_path, capsys):
    for seed, name in enumerate(("before", "lr=1", "lr=2")):
        write_made_scores(tmp_path / name, draw_correct(seed, sizes=SMALL))
    arguments = [tmp_path / "before", f"=a=b={tmp_path}/lr=1", f"=a=b={tmp_path}/lr=2"]
    assert report(*arguments, "--output", tmp_path / "report") == 0
    assert capsys.readouterr().out.startswith((tmp_path / "report/summary.txt").read_text())
    rows = [(row["arm"], row["seeds"]) for row in table(tmp_path / "report/scores.csv")]
    assert rows[:2] == [("before", "1"), ("'=a=b", "2")]
    assert "give --output" in report(*arguments)
    assert "no such folder" in report(f"a={tmp_path}/nowhere", "--output", tmp_path / "report")


def test_fine_tuned_scores_stand_beside_the_papers_second_table(tmp_path):
    origin = {"name": "microsoft/Phi-3.5-mini-instruct", "arm": "finetune"}
    write_made_scores(tmp_path / "base", draw_correct(0, sizes=dict.fromkeys(SIZES, 9)), model=origin)
    assert report(tmp_path / "base", "--output", tmp_path / "report") == 0
    lines = (tmp_path / "report/report.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith("| Published mean"))
    assert "69.2" in row


def test_killed_or_out_of_disk_and_started_again_gives_the_same_bytes(tmp_path):
    entries = [made(tmp_path, "base"), made(tmp_path, "aware")]
    assert_survives_faults(lambda output: write_report(entries, output), tmp_path)


def test_the_command_takes_a_study_and_shows_its_similarities(dataset, tmp_path):
    shutil.copytree(dataset, tmp_path / "dataset")
    scores = made(tmp_path, "base").scores.name
    result = {"model": "m", "arm": "base", "seed": None, "finetuned": False, "scores": scores, "run": None}
    write_manifest(tmp_path, "study", {"results": [result], "datasets": ["dataset"]})
    assert report(tmp_path) == 0
    page = html.parse(tmp_path / "report/report.html")
    assert {"linked", "matched", "uniform"} <= set(page.xpath("//svg//text/text()"))
    auc = json.loads((dataset / "manifest.json").read_text())["similarity"]["auc"]["matched"]
    assert page.xpath("//tr[td='matched']/td[last()]/text()") == [f"{auc:.3f}"]
