"""Scores folders with outcomes drawn at random, for testing reports without a model."""

import numpy as np

from cite_megatron.evaluate.config import PAPER_TASKS
from cite_megatron.evaluate.scores import summarize, write_scores
from cite_megatron.folders.results import staged

SIZES = dict(zip(PAPER_TASKS, (500, 4183, 1273, 135, 265, 144, 173, 100, 272), strict=True))
SETTINGS = {"fewshot": 3, "batch_size": 1, "dtype": "float32", "add_bos_token": False, "lm_eval": "0.4.13"}


def draw_correct(seed, gain=0.0, sizes=SIZES):
    """Every model meets the same questions, and about 8% of answers flip between two models."""
    random = np.random.default_rng(seed)
    ease = {task: np.random.default_rng(count).normal(0.5, 1, count) for task, count in sizes.items()}
    return {task: each + random.normal(gain, 0.16, len(each)) > 0 for task, each in ease.items()}


def draw_probes(seed, skill, count=80):
    random = np.random.default_rng(seed)
    losses = np.random.default_rng(0).normal(2.6, 0.3, count)
    return [
        {
            "question": index,
            "papers": [f"p{paper}" for paper in (index, 100 + index // 2, 200 + index, 300 + index)],
            **{
                context: {
                    "similarity": overlap + 0.001 * index,
                    "log_odds": random.normal(skill * closeness),
                    "loss": random.normal(losses[index] - 0.1 * closeness - 0.02 * skill, 0.03),
                    "tokens": 300,
                }
                for context, overlap, closeness in (
                    ("cited", 0.2, 1),
                    ("matched", 0.2, 0.7),
                    ("random", 0, 0),
                )
            },
        }
        for index in range(count)
    ]


def write_made_scores(folder, correct, probes=None, model=None, questions="same", about=None, **settings):
    outcomes = {
        task: [
            {
                "question": index,
                "answer": 0,
                "prediction": int(not right),
                "correct": bool(right),
                "truncated": False,
            }
            for index, right in enumerate(each)
        ]
        for task, each in correct.items()
    }
    if probes:
        outcomes["pair_probes"] = probes
    about = {
        "model": model or {"name": "made"},
        "settings": SETTINGS | settings,
        "device": "cpu",
        **({"limited": {}} if about is None else about),
        "questions": {task: f"{questions} {len(rows)}" for task, rows in outcomes.items()},
    }
    with staged(folder, "scores") as partial:
        write_scores(partial, about, outcomes, summarize(outcomes))
    return folder
