"""How a report names its measures and spells their figures, and the figures that the paper published."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cite_megatron.dataset.arms import AWARE, UNAWARE
from cite_megatron.evaluate.config import (
    BITS_PER_BYTE,
    MMLU_SUBJECTS,
    PAPER_TASKS,
    PLANTED_INFERRED,
    PLANTED_STATED,
    RANKING,
    TEXT_LOSS,
)
from cite_megatron.evaluate.scores import MEAN, MEAN_OVER_QUESTIONS
from cite_megatron.evaluate.statistics import Difference, Estimate
from cite_megatron.report.comparison import BASE, Comparison
from cite_megatron.report.document import TextTable, to_markdown
from cite_megatron.report.measures import MEANS, POPULARITY, TF_IDF, Contrast

PAPER = "Asada et al., Citation-Aware Continual Pre-Training for Biomedical Language Models"

# The mean accuracy over the nine tasks, in percent, by model and whether it was then fine-tuned.
PUBLISHED_ARMS = (BASE, UNAWARE.name, AWARE.name)
PUBLISHED = {
    model: dict(zip(PUBLISHED_ARMS, means, strict=False))
    for model, means in {
        ("Phi-3.5-mini-instruct", False): (65.0, 65.1, 65.6),
        ("Llama-3.2-3B-Instruct", False): (68.9, 68.1, 69.4),
        ("BioMistral-7B", False): (51.7,),
        ("MedGemma-4B", False): (68.9,),
        ("Phi-3.5-mini-instruct", True): (69.2, 68.7, 70.5),
    }.items()
}


@dataclass(frozen=True)
class Label:
    title: str
    unit: str = "points"  # of a difference
    factor: int = 100
    decimals: int = 1
    phrase: str = ""  # in a sentence, where the title will not do
    lower_is_better: bool = False

    def figure(self, value: float, signed: bool = False) -> str:
        if math.isinf(value):
            return "unknown"
        return f"{value * self.factor:{'+' if signed else ''}z.{self.decimals}f}".replace("-", "−")

    def interval(self, low: float, high: float, signed: bool = False) -> str:
        return "unknown" if math.isinf(low) else f"{self.figure(low, signed)} to {self.figure(high, signed)}"

    def cell(self, found: Estimate | Difference, signed: bool = False) -> str:
        return f"{self.figure(found.value, signed)} ({self.interval(found.low, found.high, signed)})"

    def score(self, value: float) -> str:
        return f"{self.figure(value)}{'%' if self.factor == 100 else ''}"


def _loss(title: str, unit: str = "nats") -> Label:
    return Label(title, unit, 1, 4, f"the {title[0].lower()}{title[1:]}", lower_is_better=True)


_LABELS = {
    "pubmedqa": Label("PubMedQA"),
    "medmcqa": Label("MedMCQA"),
    "medqa_4options": Label("MedQA"),
    **{f"mmlu_{subject}": Label(f"MMLU {subject.replace('_', ' ')}") for subject in MMLU_SUBJECTS},
    MEAN: Label("Mean of tasks", phrase="the mean of the tasks"),
    MEAN_OVER_QUESTIONS: Label("Mean over questions"),
    "medhop": Label("MedHop"),
    "heldout_pairs": Label("Held-out pairs", phrase="held-out pairs"),
    "two_hop": Label("Two-hop", phrase="two-hop questions"),
    PLANTED_INFERRED: Label("Inferred facts", phrase="facts that must be inferred across a citation"),
    PLANTED_STATED: Label("Stated facts", phrase="facts that one paper states"),
    RANKING: Label("Ranking MAP", "MAP", 1, 3, "ranking cited papers (mean average precision)"),
    "link_auc_uniform": Label("Link AUC, uniform negatives", "AUC", 1, 3),
    "link_auc_matched": Label(
        "Link AUC, matched negatives", "AUC", 1, 3, "telling cited papers from others of their topic (AUC)"
    ),
    "loss_after_cited": _loss("Loss after a cited paper"),
    "loss_after_matched": _loss("Loss after a matched paper"),
    "loss_after_random": _loss("Loss after a random paper"),
    "gain_over_matched": Label("Loss saved, cited over matched", "nats", 1, 4),
    "gain_over_random": Label("Loss saved, cited over random", "nats", 1, 4),
}


def label_of(measure: str) -> Label:
    """A task that is not built in goes by its own name."""
    if measure.startswith(TEXT_LOSS):
        return _loss(f"Loss on {measure.removeprefix(TEXT_LOSS)}")
    if measure.startswith(BITS_PER_BYTE):
        return _loss(f"Bits a byte on {measure.removeprefix(BITS_PER_BYTE)}", "bits")
    return _LABELS.get(measure) or Label(measure)


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def contrast_name(contrast: Contrast) -> str:
    return f"{contrast.first} − {contrast.second}"


def published_for(group: Comparison) -> dict[str, float]:
    """The model may be given as a hub name or as a folder."""
    name = group.model.rstrip("/").rpartition("/")[2].casefold()
    matches = (
        means for key, means in PUBLISHED.items() if (key[0].casefold(), key[1]) == (name, group.finetuned)
    )
    return next(matches, {})


def results_table(results: Mapping[str, Any]) -> str:
    """One model's results.json, for the terminal."""
    rows, columns = {}, {"word_overlap": TF_IDF, "popularity": POPULARITY}
    baselines = [key for key in columns if any(key in found for found in results["probes"].values())]
    for name, found in (results["tasks"] | results["probes"] | results["losses"]).items():
        label, (low, high) = label_of(name), found["interval"]
        value = label.figure(found["accuracy"] if name in results["tasks"] else found["value"])
        interval = "unknown" if low is None else label.interval(low, high)
        size = "".join(f" ({found[unit]:,} {unit})" for unit in ("tokens", "bytes") if unit in found)
        rows[name] = [label.title, f"{found['count']:,}{size}", value, interval]
        rows[name] += [label.figure(found[key]) if key in found else "" for key in baselines]
    if len(results["tasks"].keys() & PAPER_TASKS) > 1:
        rows |= {name: [label_of(name).title, "", label_of(name).figure(results[name]), ""] for name in MEANS}
    header = ["Measure", "Questions", "Score", "95% interval", *(columns[key] for key in baselines)]
    ordered = [(rows[name] + ["", ""])[: len(header)] for name in {**_LABELS, **rows} if name in rows]
    return to_markdown([TextTable(header, ordered)]).rstrip()
