"""Gathers scores into arms, seeds and shares of training, and chooses which arms to compare."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cite_megatron.dataset.arms import AWARE, UNAWARE
from cite_megatron.errors import DamagedError, InputError, NewerFormatError
from cite_megatron.evaluate.config import FINETUNE_ARM
from cite_megatron.evaluate.scores import Scores
from cite_megatron.folders.results import FORMAT_VERSIONS, MANIFEST, own_files, read_manifest
from cite_megatron.report.measures import MeasureSet, Stage, measure_sets
from cite_megatron.run.record import Run

BASE = "base"  # the arm that had no continual pre-training
UNFINISHED = "unfinished.json"  # lists a study's scores until its manifest does

_PARTNERS = "partners"  # an arm whose name begins so is meant to improve on the aware one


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


_Member = tuple[Entry, Scores]
_Arms = dict[str, list[_Member]]


@dataclass(frozen=True)
class Comparison:
    """The arms of one model at the end of their training, before or after fine-tuning."""

    model: str
    finetuned: bool
    arms: _Arms
    sets: list[MeasureSet]

    @property
    def members(self) -> list[_Member]:
        return [member for members in self.arms.values() for member in members]

    @property
    def has_seeds(self) -> bool:
        return any(len(members) > 1 for members in self.arms.values())

    @property
    def controls(self) -> list[str]:
        return _controls(self.arms)

    def is_controlled(self, arm: str, other: str) -> bool:
        return _is_controlled(self.arms, arm, other)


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
    grouped: dict[tuple[str, bool], dict[float, _Arms]] = {}
    for entry in sorted(entries, key=lambda entry: entry.finetuned):
        if not 0 < entry.share <= 1:
            raise InputError(
                f"{entry.scores}: its share of training is {entry.share}; give one over 0, up to 1"
            )
        shares = grouped.setdefault((entry.model, entry.finetuned), {})
        members = shares.setdefault(entry.share, {}).setdefault(entry.arm, [])
        scores = Scores.open(Path(entry.scores))
        if any(scores.path.samefile(earlier.path) for _, earlier in members):
            raise InputError(f"{entry.scores}: given twice for one arm, as if two seeds; give it once")
        members.append((entry, scores))
    if not grouped or any(1 not in shares for shares in grouped.values()):
        raise InputError("there are no scores of a base model or a finished one to report; run eval first")
    groups = []
    for (model, finetuned), shares in grouped.items():
        arms = shares[1]
        seeds = {arm: [scores for _, scores in members] for arm, members in arms.items()}
        groups.append(Comparison(model, finetuned, arms, measure_sets(seeds, _pairs(arms), _stages(shares))))
    return groups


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


def _stages(shares: dict[float, _Arms]) -> dict[str, list[Stage]]:
    """Each arm's way from the base model to its end, if any model was scored between the two."""
    if len(shares) == 1:
        return {}
    start = [Stage(0.0, 0, [scores for _, scores in shares[1][BASE]])] if BASE in shares[1] else []
    stages: dict[str, list[Stage]] = {}
    for share, arms in sorted(shares.items()):
        for arm, members in arms.items():
            if arm != BASE:
                tokens = round(statistics.mean(_tokens(*member) for member in members))
                stage = Stage(float(share), tokens, [scores for _, scores in members])
                stages.setdefault(arm, start.copy()).append(stage)
    return stages


def _tokens(entry: Entry, scores: Scores) -> int:
    tokens = (scores.model.get("training") or {}).get("tokens")
    if tokens is None and entry.run and entry.share == 1:  # release 0.1 kept them in the run alone
        tokens = (Run.open(entry.run).manifest or {}).get("tokens")
    if tokens is None:
        raise InputError(
            f"{entry.scores}: does not say how many tokens its model trained on, so it has no place on a "
            "curve; run eval on a run or its export"
        )
    return tokens


def _controls(arms: _Arms) -> list[str]:
    """The arms that read their papers singly."""
    return [
        arm
        for arm, members in arms.items()
        if arm != BASE and UNAWARE.name in (arm, members[0][1].model.get("arm"))
    ]


def _is_controlled(arms: _Arms, arm: str, other: str) -> bool:
    controls = _controls(arms)
    return other in controls and arm not in (BASE, *controls)


def _pairs(arms: _Arms) -> list[tuple[str, str]]:
    """Each arm against the base (or the first arm), and against those that its entries or names ask for.

    The main comparison comes first: the aware arm, or else another, against its control if it has one.
    """
    aware, reference = AWARE.name, BASE if BASE in arms else next(iter(arms))
    if all(members[0][0].against is None for members in arms.values()):
        chosen = _pairs_by_name(arms)
    else:
        chosen = [(arm, other) for arm, members in arms.items() for other in members[0][0].against or ()]
    chosen = [(two, one) if one == aware and two.startswith(_PARTNERS) else (one, two) for one, two in chosen]
    with_reference = [(arm, reference) for arm in arms if (reference, arm) not in chosen]
    pairs = [
        pair
        for pair in dict.fromkeys(with_reference + chosen)
        if pair[0] != pair[1] and arms.keys() >= {*pair}
    ]
    return sorted(
        pairs, key=lambda pair: (aware not in pair, not _is_controlled(arms, *pair), pair[1] != UNAWARE.name)
    )


def _pairs_by_name(arms: _Arms) -> list[tuple[str, str]]:
    """The aware arm against every other, and each against its control.

    That is the unaware arm, unless the scores show that another was trained singly with the same settings.
    """

    def settings(arm: str) -> list[object]:
        facts = arms[arm][0][1].model.get("training") or {}
        return [facts.get(key) for key in ("pairs", "lr", "batch_rows")]

    trained, controls = [arm for arm in arms if arm != BASE], _controls(arms)
    own = {
        arm: [control for control in controls if any(settings(arm)) and settings(control) == settings(arm)]
        for arm in trained
        if arm not in controls
    }
    others_controls = {control for each in own.values() for control in each} - {*own.get(AWARE.name, ())}
    pairs = [(AWARE.name, arm) for arm in trained if AWARE.name in arms and arm not in others_controls]
    return pairs + [(arm, control) for arm in trained for control in own.get(arm) or [UNAWARE.name]]
