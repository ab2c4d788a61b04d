"""The positive control: its world, and a small form of its study."""

import csv
import json
from pathlib import Path

import pytest
from scipy.stats import binomtest

from cite_megatron import SettingsError, StudyConfig, load_config, run_study
from cite_megatron.study.planted import PlantedConfig, write_world

EXAMPLE = Path(__file__).parents[2] / "examples/study_planted.yaml"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("length", [2, 3])
def test_only_following_citations_gives_the_inferred_answers(length, tmp_path):
    shares = {"whole": (0, 0), "shuffled": (0, 1), "missing": (0.3, 0), "both": (0.2, 0.4)}
    worlds = {
        name: PlantedConfig(chains=20, chain_papers=length, missing=m, wrong=w)
        for name, (m, w) in shares.items()
    }
    write_world(worlds["whole"], worlds, tmp_path)
    questions = lines(tmp_path / "questions/planted_inferred.jsonl")
    whole = {paper["id"]: paper["abstract"][:-1].split() for paper in lines(tmp_path / "whole.jsonl")}
    for name, (missing, wrong) in shares.items():
        papers = {paper["id"]: paper for paper in lines(tmp_path / f"{name}.jsonl")}
        assert {id: paper["abstract"][:-1].split() for id, paper in papers.items()} == whole
        rights = [
            whole[id][2] == whole[cited][0] for id, each in papers.items() for cited in each["references"]
        ]
        citations = 20 * (length - 1)
        assert (len(rights), rights.count(False)) == (
            round(citations * (1 - missing)),
            round(citations * wrong),
        )
    cites = {paper["id"]: paper["references"] for paper in lines(tmp_path / "whole.jsonl")}
    assert len(questions) == 10
    for question in questions:
        drug = question["prompt"].split()[0]
        (id,) = (id for id, words in whole.items() if drug in words)
        assert question["answer"] not in whole[id]
        while cites[id]:
            (id,) = cites[id]
        assert whole[id][1:] == ["causes", question["answer"]]


def test_chains_teach_what_no_paper_says(tmp_path):
    """tests/test_readme.py runs the quickstart, which has the pairs and the controls."""
    small = ["planted={chains: 60, chain_papers: 3}", "seeds=0", "train.steps=350", "build.pairs=8000"]
    run_study(load_config(StudyConfig, EXAMPLE, [*small, "arms=chains"], {"output": tmp_path}))
    with (tmp_path / "report/scores.csv").open() as stream:
        shares = {(row["arm"], row["measure"]): float(row["value"]) for row in csv.DictReader(stream)}
    right = round(30 * shares["chains", "planted_inferred"])
    assert binomtest(right, 30, 1 / 30, alternative="greater").pvalue < 0.001, shares
    assert shares["chains", "planted_stated"] > 0.9


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("inputs=papers", "either inputs"),
        ("planted={missing: 0.6, wrong: 0.6}", "their sum is over 1"),
        ("planted.wrong=0.01", "one citation to shuffle"),
        ("custom_arms.shuffled.planted.chains=9", "only missing and wrong"),
        ("eval.task_data=tasks", "cannot be set"),
    ],
)
def test_a_world_that_cannot_be_is_refused(setting, message):
    with pytest.raises(SettingsError, match=message):
        load_config(StudyConfig, EXAMPLE, [setting])
