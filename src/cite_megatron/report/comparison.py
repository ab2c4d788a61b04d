"""Gathers scores into arms and seeds, and works out every figure that a report shows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cite_megatron.dataset.arms import AWARE, UNAWARE
from cite_megatron.errors import DamagedError, InputError, NewerFormatError
from cite_megatron.evaluate.config import FINETUNE_ARM, LOSSES, PAIR_PROBES, PAPER_TASKS, TASKS
from cite_megatron.evaluate.scores import (
    MEAN,
    MEAN_OVER_QUESTIONS,
    RESERVED_NAMES,
    Scores,
    link_aucs,
    measures_of,
)
from cite_megatron.evaluate.statistics import Difference, Estimate, difference, estimate, holm
from cite_megatron.folders.results import FORMAT_VERSIONS, MANIFEST, own_files, read_manifest

BASE = "base"  # the arm that had no continual pre-training
UNFINISHED = "unfinished.json"  # lists a study's scores until its manifest does


MEANS = (MEAN, MEAN_OVER_QUESTIONS)
_TITLES = ("Benchmarks", "Across documents", "Other tasks", "Loss on other text")
BENCHMARKS, _ACROSS_DOCUMENTS, _OTHER_TASKS, OTHER_TEXT = _TITLES


@dataclass(frozen=True)
class Entry:
    """One scored model. Entries that differ only in `seed` are repeats of one arm."""

    model: str
    arm: str
    seed: int | None
    finetuned: bool
    scores: Path
    run: Path | None = None
    against: tuple[str, ...] | None = None  # the arms to subtract from it besides the base; None: by name
    share: float = 1.0  # of its training that the model had had; those below 1 are only on the curve


@dataclass(frozen=True)
class StudyResults:
    entries: list[Entry]
    datasets: list[Path]
    missing: list[str]  # the models that are yet to be scored
    custom_arms: dict[str, dict[str, Any]] = field(default_factory=dict)  # of this start and earlier ones

    @classmethod
    def open(cls, study: Path) -> "StudyResults":
        """Of the study's last start that scored anything, whether it came to an end or not."""
        file = study / (UNFINISHED if UNFINISHED in own_files(study) else MANIFEST)
        if not file.exists():
            raise InputError(f"{study}: lists no scores yet; run the study until it has scored a model")
        try:
            stored = read_manifest(study, "study") if file.name == MANIFEST else json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSIONS["study"]:
                raise NewerFormatError(f"{file}: is newer than this release reads; upgrade cite-megatron")
            return cls(
                [_stored_entry(each, study) for each in stored["results"]],
                [study / name for name in stored["datasets"]],
                stored.get("missing", []),
                dict(stored.get("custom_arms") or stored.get("settings", {}).get("custom_arms", {})),
            )
        except (KeyError, TypeError, ValueError):
            raise DamagedError(f"{file}: damaged; run the study again") from None

    def stored(self, study: Path) -> dict[str, Any]:
        """With paths relative to the study, so that it may be moved."""

        def relative(value: Any) -> Any:
            return value.relative_to(study).as_posix() if isinstance(value, Path) else value

        def result(entry: Entry) -> dict[str, Any]:
            return {
                key: relative(value) for key, value in vars(entry).items() if (key, value) != ("share", 1)
            }

        return {
            "results": list(map(result, self.entries)),
            "datasets": list(map(relative, self.datasets)),
            **({"missing": self.missing} if self.missing else {}),
            **({"custom_arms": self.custom_arms} if self.custom_arms else {}),
        }


@dataclass(frozen=True)
class Contrast:
    """One arm minus another, on each measure of a set."""

    first: str
    second: str
    differences: dict[str, Difference]
    corrected: dict[str, float]  # the p-values; a mean is one test, and needs no correction


@dataclass(frozen=True)
class MeasureSet:
    """Measures whose p-values are corrected together."""

    title: str
    questions: dict[str, int]  # by measure
    estimates: dict[str, dict[str, Estimate]]  # by arm, then measure
    contrasts: list[Contrast]
    tf_idf: dict[str, Estimate]  # what word overlap alone scores, on the measures that it can take

    @property
    def benchmarks(self) -> bool:
        return self.title == BENCHMARKS


@dataclass(frozen=True)
class Comparison:
    """The arms of one model, before or after fine-tuning."""

    model: str
    finetuned: bool
    arms: dict[str, list[tuple[Entry, Scores]]]
    sets: list[MeasureSet]

    @property
    def members(self) -> list[tuple[Entry, Scores]]:
        return [member for members in self.arms.values() for member in members]


def named_entries(arguments: Sequence[str]) -> list[Entry]:
    """Each argument is NAME=SCORES, or a folder that gives its own name. All are compared with each other."""
    entries = []
    for argument in arguments:
        name, folder = _split(argument)
        model = Scores.open(folder).model
        entries.append(
            Entry(model["name"], name, model.get("seed"), model.get("arm") == FINETUNE_ARM, folder)
        )
    alike = len({entry.model for entry in entries}) == 1
    finetuned = all(entry.finetuned for entry in entries)
    return [replace(entry, model=entry.model if alike else "", finetuned=finetuned) for entry in entries]


def compare(entries: Sequence[Entry]) -> list[Comparison]:
    if not entries:
        raise InputError("there are no scores to report; run eval first")
    grouped: dict[tuple[str, bool], dict[str, list[tuple[Entry, Scores]]]] = {}
    for entry in sorted((each for each in entries if each.share == 1), key=lambda entry: entry.finetuned):
        members = grouped.setdefault((entry.model, entry.finetuned), {}).setdefault(entry.arm, [])
        scores = Scores.open(Path(entry.scores))
        if any(scores.path.samefile(earlier.path) for _, earlier in members):
            raise InputError(f"{entry.scores}: given twice for one arm, as if two seeds; give it once")
        members.append((entry, scores))
    return [
        Comparison(model, finetuned, arms, _measure_sets(arms))
        for (model, finetuned), arms in grouped.items()
    ]


def has_benchmarks(groups: Sequence[Comparison]) -> bool:
    return any(measures.benchmarks for group in groups for measures in group.sets)


def _stored_entry(stored: dict[str, Any], study: Path) -> Entry:
    paths = {"scores": study / stored["scores"], "run": stored["run"] and study / stored["run"]}
    against = None if stored.get("against") is None else tuple(stored["against"])
    return Entry(**{**stored, **paths, "against": against})


def _split(argument: str) -> tuple[str, Path]:
    """A name and a path may both hold `=`, so the folder is the longest end that exists."""
    if "=" not in argument or Path(argument).is_dir():
        return Path(argument).resolve().name, Path(argument)
    cuts = [at for at, character in enumerate(argument) if character == "="]
    cut = next((at for at in cuts if Path(argument[at + 1 :]).is_dir()), cuts[-1])
    if not argument[:cut].strip() or not argument[cut + 1 :]:
        raise InputError(f"{argument!r}: write a name and a folder of scores, as NAME=SCORES")
    return argument[:cut], Path(argument[cut + 1 :]).expanduser()


def _title(measure: str) -> str:
    if measure in (*PAPER_TASKS, *MEANS):
        return BENCHMARKS
    if measure.startswith(LOSSES):
        return OTHER_TEXT
    return _ACROSS_DOCUMENTS if measure in (*TASKS, *RESERVED_NAMES) else _OTHER_TASKS


def _measure_sets(arms: dict[str, list[tuple[Entry, Scores]]]) -> list[MeasureSet]:
    first, *others = (scores for members in arms.values() for _, scores in members)
    for other in others:
        first.require_like(other)
    layout = measures_of(first.outcomes)
    values = {}
    for arm, members in arms.items():
        seeds = [measures_of(scores.outcomes) for _, scores in members]
        values[arm] = {name: np.stack([seed[name].values for seed in seeds]) for name in layout}

    sets = []
    baselines = link_aucs(first.outcomes[PAIR_PROBES], "similarity") if PAIR_PROBES in first.outcomes else {}
    for title in _TITLES:
        chosen = {name: each for name, each in layout.items() if _title(name) == title}
        if not chosen:
            continue
        estimates = {
            arm: {name: estimate(values[arm][name], each.design, each.scale) for name, each in chosen.items()}
            for arm in arms
        }
        contrasts = []
        for one, two in _pairs(arms):
            differences = {
                name: difference(values[one][name], values[two][name], each.design, each.scale)
                for name, each in chosen.items()
            }
            contrasts.append(Contrast(one, two, differences, _corrected(differences)))
        questions = {name: len(each.values) for name, each in chosen.items()}
        tf_idf = {name: each.estimate() for name, each in baselines.items() if name in chosen}
        sets.append(MeasureSet(title, questions, estimates, contrasts, tf_idf))
    return sets


def _pairs(arms: dict[str, list[tuple[Entry, Scores]]]) -> list[tuple[str, str]]:
    """The aware arm's comparisons, then the others against the base (or the first arm), then the rest."""
    aware, reference = AWARE.name, BASE if BASE in arms else next(iter(arms))
    if all(members[0][0].against is None for members in arms.values()):
        chosen = _pairs_by_name({arm: members[0][1] for arm, members in arms.items()})
    else:
        chosen = [(arm, other) for arm, members in arms.items() for other in members[0][0].against or ()]
    with_reference = [(arm, reference) for arm in arms if (reference, arm) not in chosen]
    pairs = [(one, two) for one, two in dict.fromkeys(with_reference + chosen) if one != two and two in arms]
    return sorted(pairs, key=lambda pair: pair[0] != aware)


def _pairs_by_name(arms: dict[str, Scores]) -> list[tuple[str, str]]:
    """The aware arm against every other, and each against its control.

    That is the unaware arm, unless the scores show that another was trained singly with the same settings.
    """

    def settings(arm: str) -> list[object]:
        facts = arms[arm].model.get("training") or {}
        return [facts.get(key) for key in ("pairs", "lr", "batch_rows")]

    trained = [arm for arm in arms if arm != BASE]
    controls = [arm for arm in trained if UNAWARE.name in (arm, arms[arm].model.get("arm"))]
    own = {
        arm: [control for control in controls if any(settings(arm)) and settings(control) == settings(arm)]
        for arm in trained
        if arm not in controls
    }
    others_controls = {control for each in own.values() for control in each} - {*own.get(AWARE.name, ())}
    pairs = [(AWARE.name, arm) for arm in trained if AWARE.name in arms and arm not in others_controls]
    return pairs + [(arm, control) for arm in trained for control in own.get(arm) or [UNAWARE.name]]


def _corrected(differences: dict[str, Difference]) -> dict[str, float]:
    p_values = {name: found.p for name, found in differences.items()}
    tasks = [name for name in differences if name not in MEANS]
    return p_values | dict(zip(tasks, holm([p_values[name] for name in tasks]), strict=True))
