"""Entries with made scores, and ways to read the report on them."""

import csv

import numpy as np
import pytest

from cite_megatron.cli.app import main
from cite_megatron.evaluate.scores import Scores, summarize, write_scores
from cite_megatron.folders.results import read_manifest, staged
from cite_megatron.report.comparison import Entry
from tests.evaluate.made_scores import draw_correct, write_made_scores

SMALL = {"pubmedqa": 60}
FACTS = {
    "pairs": 2000,
    "tokens": 1234567,
    "steps": 40,
    "lr": 2e-5,
    "batch_rows": 8,
    "versions": {"torch": "2.1"},
}


def made(folder, arm, seed=None, model="m", finetuned=False, correct=None, share=1.0, more=None, **options):
    """`more` holds the outcomes of further tasks."""
    correct = draw_correct(len(arm), sizes=SMALL) if correct is None else correct
    path = folder / str(len(list(folder.iterdir())))
    write_made_scores(path, correct, model=options.pop("origin", None), **options)
    if more:
        outcomes = Scores.open(path).outcomes | more
        about = {key: read_manifest(path)[key] for key in ("model", "settings", "limited")}
        about["questions"] = {task: str(len(rows)) for task, rows in outcomes.items()}
        with staged(path := path.with_suffix(".more"), "scores") as partial:
            write_scores(partial, about, outcomes, summarize(outcomes))
    return Entry(model, arm, seed, finetuned, path, share=share)


def trained(**facts):
    return {"name": "m", "training": FACTS | facts}


def draw_ranking(seed, skill, count=60):
    """Every model meets the same queries, some easier than others, and the same baselines."""
    shared, own = np.random.default_rng(count), np.random.default_rng(seed)
    cited = np.arange(30) < 5
    return [
        {
            "question": index,
            "papers": [f"q{index}"],
            "cited": cited.tolist(),
            "log_odds": own.normal(skill * ease * cited).tolist(),
            "similarity": shared.normal(2 * ease * cited).tolist(),
            "popularity": shared.poisson(2 + 1.5 * cited).tolist(),
        }
        for index, ease in enumerate(shared.uniform(0.5, 1.5, count))
    ]


def table(file):
    with file.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def report(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["report", *map(str, arguments)])
    return stop.value.code
