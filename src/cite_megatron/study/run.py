"""Runs a study: the order of its steps, its manifest and its report."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from cite_megatron.dataset.arms import ARMS, UNAWARE
from cite_megatron.errors import DamagedError, InputError, SettingsError
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.files import write_json
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.folders.results import FORMAT_VERSIONS, locked, read_manifest, write_manifest
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.progress import log, outline
from cite_megatron.report.comparison import BASE, UNFINISHED, Entry, StudyResults
from cite_megatron.report.write import write_report
from cite_megatron.settings import to_dict
from cite_megatron.study.config import StudyArm, StudyConfig
from cite_megatron.study.data import Slot, StepFolders, StudyData
from cite_megatron.study.recipes import (
    Recipes,
    comparisons,
    earlier_recipes,
    peer,
    refuse_arms_that_read_the_probes,
    todays_recipes,
)
from cite_megatron.study.steps import Model, Steps


def run_study(config: StudyConfig) -> str:
    """Does whatever of the study is not finished, and returns the report as Markdown.

    The report also holds the other seeds and arms that were trained in its folder with the same settings.
    """
    folder = Path(config.output)
    with locked(folder, "study", replace=True, released=_released_files):
        folders = StepFolders(folder)
        custom_arms = _earlier_custom_arms(folder) | config.custom_arms
        arms = [*_other_arms(config, custom_arms, folders), *map(config.arm, config.arms)]
        data = StudyData(config, folders, arms)
        base = Pretrained.open(loadable_model(config.base_model))
        recipes = earlier_recipes(config, data, folders, arms, base) or todays_recipes(config, data, arms)
        refuse_arms_that_read_the_probes(config, recipes)
        arms = [arm for arm in arms if arm.name in recipes.by_arm]
        _warn_of_missing_controls(arms)

        for results in _results_so_far(config, folders, recipes, arms):
            stored = replace(results, custom_arms=custom_arms).stored(folder)
            if folders.worked:
                claim(folder, folder / UNFINISHED)
                write_json(folder / UNFINISHED, {"format_version": FORMAT_VERSIONS["study"], **stored})
        report = write_report(results.entries, folder / "report", datasets=results.datasets)
        digest = fingerprint([read_manifest(entry.scores)["fingerprint"] for entry in results.entries])
        write_manifest(folder, "study", {"settings": to_dict(config), **stored, "fingerprint": digest})
        remove_own(folder, folder / UNFINISHED)
    if unused := folders.unused():
        outline.info("kept, though this report does not use them: %s", ", ".join(unused))
    return report


def planned_models(config: StudyConfig) -> Iterator[Slot]:
    yield Slot(BASE, None)
    for seed in config.seeds:
        for arm in (BASE, *config.arms):
            if arm != BASE:
                yield Slot(arm, seed)
            if config.finetune:
                yield Slot(arm, seed, finetuned=True)


def _results_so_far(
    config: StudyConfig, folders: StepFolders, recipes: Recipes, arms: list[StudyArm]
) -> Iterator[StudyResults]:
    """After each model. The next is made only then, so that a fault in scoring shows before any training."""
    steps, missing = Steps(config, folders, recipes), list(planned_models(config))
    names = [BASE, *(arm.name for arm in arms)]
    others = [slot for slot in folders.slots_with_runs() if slot not in missing and slot.arm in names]
    models: dict[Slot, Model] = {}
    scores: dict[Slot, Path] = {}
    asked_for = set(missing)

    def made() -> Iterator[tuple[Slot, Model]]:
        for slot in [missing[0], *others, *missing[1:]]:
            model: Model | None = None
            if slot.seed is None:
                model = steps.base
            elif not slot.finetuned:
                model = steps.trained(slot, train=slot in asked_for)
            elif config.finetune:
                start = steps.base if slot.arm == BASE else models.get(Slot(slot.arm, slot.seed))
                model = start and steps.finetuned(slot, start, config.finetune, train=slot in asked_for)
            if model and model.run and not slot.finetuned:
                yield from steps.curve(slot, model)  # first, so the study is unfinished until they are scored
            if model:
                yield slot, model

    for slot, model in made():
        models[slot], scores[slot] = model, steps.scores(slot, model)
        missing = [each for each in missing if each != slot]

        # In one order, however the work was split between starts.
        done = sorted(scores, key=lambda at: (at.seed is not None, at.seed, names.index(at.arm), at[2:]))
        scored = [arm for arm in arms if any(at.arm == arm.name for at in done)]
        against = comparisons(scored)
        yield StudyResults(
            [
                Entry(config.model, *at[:3], scores[at], models[at].run, against.get(at.arm, ()), at.share)
                for at in done
            ],
            list(dict.fromkeys(recipes.by_arm[arm.name].dataset.path for arm in scored)),
            [each.label for each in missing],
        )


def _released_files(study: Path) -> Iterator[Path]:
    """What release 0.1, which kept no list of its files, wrote where this one writes too."""
    return study.glob("synthetic/synthetic[0-9][0-9][0-9][0-9].xml.gz")


def _earlier_custom_arms(study: Path) -> dict[str, dict[str, Any]]:
    with suppress(InputError, DamagedError):
        return StudyResults.open(study).custom_arms
    return {}


def _other_arms(
    config: StudyConfig, custom_arms: dict[str, dict[str, Any]], folders: StepFolders
) -> Iterator[StudyArm]:
    """Those that have runs here, though they are not asked for this time."""
    with_runs = {slot.arm for slot in folders.slots_with_runs()}
    for name in (UNAWARE.name, *(name for name in ARMS if name != UNAWARE.name), *custom_arms):
        if name in with_runs and name not in config.arms:
            with suppress(SettingsError):  # it cannot be had with today's settings
                own = {name: custom_arms[name]} if name in custom_arms else {}
                yield replace(config, arms=(name,), custom_arms=own).arm(name)


def _warn_of_missing_controls(arms: list[StudyArm]) -> None:
    controls = [arm for arm in arms if arm.kind == UNAWARE.name]
    for arm in arms:
        if controls and arm not in controls and not peer(UNAWARE.name, arm, arms):
            log.warning(
                "no control trains as the arm %s does, so the report compares it with none; for one, add a "
                "custom arm with `arm: unaware` and the same `train`",
                arm.name,
            )
