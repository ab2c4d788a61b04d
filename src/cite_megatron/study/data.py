"""A study's folder: the names of its steps' results, and the papers, corpus and datasets in it."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cite_megatron.corpus.ingest import current_corpus, stored_corpus
from cite_megatron.corpus.inputs import is_result
from cite_megatron.corpus.store import Corpus
from cite_megatron.dataset.build import build_dataset
from cite_megatron.dataset.config import BuildConfig, build_provenance
from cite_megatron.dataset.earlier import is_built_from
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.tokens.tokenizer import tokenizer_fingerprint
from cite_megatron.errors import DamagedError, SettingsError
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.files import write_json
from cite_megatron.folders.ownership import claim, place, scratch
from cite_megatron.folders.results import FORMAT_VERSIONS, MANIFEST, read_manifest
from cite_megatron.progress import log, outline
from cite_megatron.study.config import PAPER_DATASET, StudyArm, StudyConfig
from cite_megatron.study.planted import WORLD, write_world
from cite_megatron.study.synthetic import write_synthetic_pubmed

_KEY_DIGITS = 10
_ANY_KEY = "[0-9a-f]" * _KEY_DIGITS
_RUN_NAME = re.compile(r"(\w+)-seed(\d+)(-finetuned)?-\w+")
_PARTS = ("datasets", "runs", "models", "scores")


class Slot(NamedTuple):
    """A model's place in the study. The base model has no seed until it is fine-tuned."""

    arm: str
    seed: int | None
    finetuned: bool = False
    share: float = 1.0  # of its training

    @property
    def label(self) -> str:
        if self.seed is None:
            return self.arm
        stage = "-finetuned" if self.finetuned else f"-at{self.share:g}" if self.share < 1 else ""
        return f"{self.arm}-seed{self.seed}{stage}"


class StepFolders:
    """Each is named after what decides its result, so other settings get another and nothing is overwritten.

    It also notes which of them one start of the study uses.
    """

    def __init__(self, study: Path) -> None:
        self.study = study
        self.worked = False  # whether any step was not finished already
        self._used: set[Path] = set()

    def named(self, part: str, label: str, key: str) -> Path:
        return self.study / part / f"{label}-{key[:_KEY_DIGITS]}"

    def vacant(self, part: str, label: str, key: str, is_taken: Callable[[Path], bool]) -> Path:
        """The folder of `key`, or another if that holds work which was since changed or outdated."""
        keys = itertools.chain([key], (fingerprint([key, attempt]) for attempt in itertools.count(1)))
        return next(folder for each in keys if not is_taken(folder := self.named(part, label, each)))

    def stored(self, part: str, label: str = "*") -> list[Path]:
        """Whatever settings, and whichever release, made them."""
        return sorted((self.study / part).glob(f"{label}-{_ANY_KEY}/"))

    def slots_with_runs(self) -> list[Slot]:
        """A fine-tuned model comes after the one that it was made from."""
        names = (_RUN_NAME.fullmatch(run.name) for run in self.stored("runs"))
        return sorted({Slot(name[1], int(name[2]), bool(name[3])) for name in names if name})

    def use(self, stage: str, folder: Path, *, finished: bool, minor: bool = False) -> None:
        self._used.add(folder)
        self.worked |= not finished
        says = log if finished or minor else outline
        says.info("== %s %s%s", stage, folder.name, ": finished earlier" if finished else "")

    def unused(self) -> list[str]:
        present = (folder for part in _PARTS for folder in self.stored(part))
        return [folder.relative_to(self.study).as_posix() for folder in present if folder not in self._used]


class StudyData:
    def __init__(self, config: StudyConfig, folders: StepFolders, arms: list[StudyArm]) -> None:
        """Writes the papers of `arms`, if the study makes its own."""
        self._config, self._folders, self._study = config, folders, folders.study
        self._inputs = config.inputs or self._generate(arms)
        self._corpora: dict[Path, Corpus] = {}
        self._earlier_corpora: dict[Path, Corpus | None] = {}

    def build_settings(self, arm: StudyArm) -> BuildConfig:
        return replace(arm.build, tokenizer=self._model)

    def dataset(self, arm: StudyArm) -> Dataset:
        folder = self.dataset_folder(arm)
        self._folders.use("build", folder, finished=(finished := (folder / MANIFEST).exists()))
        if not finished:
            build_dataset([self.corpus(arm).path], folder, self.build_settings(arm), **self._resources)
        return Dataset.open(folder)

    def dataset_folder(self, arm: StudyArm) -> Path:
        provenance = build_provenance(arm.build, self.corpus(arm).fingerprint, self._tokenizer)
        return self._folders.named("datasets", arm.dataset, provenance.key)

    def earlier_datasets(self, arm: StudyArm) -> list[Dataset]:
        """Those that an earlier release built from these papers and settings, with the defaults it had."""
        stored = filter(is_earlier, self._folders.stored("datasets", arm.dataset))
        return [
            dataset
            for dataset in map(Dataset.open, stored)
            if (corpus := self._earlier_corpus(arm))
            # A corpus that is given may have been ingested again since, and the study's own has not.
            and (self._given_corpus or dataset.manifest["corpus"]["fingerprint"] == corpus.fingerprint)
            and is_built_from(dataset, self.build_settings(arm), corpus, self._tokenizer)
        ]

    def without_heldout_papers(self, arm: StudyArm, probes: Dataset) -> StudyArm:
        """For an arm that joins an earlier release's study, whose hold-out no build of today would draw."""
        file = probes.path.with_name(f"{probes.path.name}.heldout.json")
        ids = probes.heldout_papers()["id"].to_pylist()
        if not ids:
            return arm
        claim(self._study, file)
        write_json(file, ids)
        return replace(
            arm, build=replace(arm.build, exclude=(*arm.build.exclude, str(file)), heldout_pairs=0)
        )

    def corpus(self, arm: StudyArm) -> Corpus:
        if given := self._given_corpus:
            return given
        inputs, folder = self._source(arm)
        if is_earlier(folder) and self._folders.stored("runs"):  # it shows what those runs were trained on
            folder = folder.with_name(f"{folder.name}-{FORMAT_VERSIONS['corpus']}")
        if folder not in self._corpora:
            outline.info("== ingest %s", folder.name)
            self._corpora[folder] = current_corpus(inputs, folder, **self._reading, **self._resources)
        return self._corpora[folder]

    def _earlier_corpus(self, arm: StudyArm) -> Corpus | None:
        if given := self._given_corpus:
            return given
        inputs, folder = self._source(arm)
        if folder not in self._earlier_corpora:
            workers = self._config.workers
            self._earlier_corpora[folder] = stored_corpus(inputs, folder, **self._reading, workers=workers)
        return self._earlier_corpora[folder]

    def _source(self, arm: StudyArm) -> tuple[tuple[str, ...], Path]:
        """The arm's input files, and the folder of their corpus."""
        if arm.planted == self._config.planted:
            return self._inputs, self._study / "corpus"
        return (str(self._study / WORLD / f"{arm.dataset}.jsonl"),), self._study / "corpora" / arm.dataset

    @cached_property
    def _given_corpus(self) -> Corpus | None:
        if len(self._inputs) > 1 or not is_result(given := Path(self._inputs[0]).expanduser()):
            return None
        if self._config.citations:
            raise SettingsError(f"{given}: is a corpus already; add citations to it with ingest")
        return Corpus.open(given)

    def _generate(self, arms: list[StudyArm]) -> tuple[str, ...]:
        config = self._config
        outline.info("== generating papers; none of them is real")
        folder = self._study / (WORLD if config.planted else "synthetic")
        with scratch(self._study, self._study / ".generating") as unfinished:
            if config.planted:
                variants = {arm.dataset: arm.planted or config.planted for arm in arms}
                write_world(config.planted, {PAPER_DATASET: config.planted, **variants}, unfinished)
                names = [f"{PAPER_DATASET}.jsonl"]
            else:
                files = write_synthetic_pubmed(unfinished, config.synthetic_papers or 0)
                names = [file.name for file in files]
            place(self._study, unfinished, folder)
        return tuple(str(folder / name) for name in names)

    @cached_property
    def _model(self) -> str:
        return loadable_model(self._config.base_model)

    @cached_property
    def _tokenizer(self) -> str:
        return tokenizer_fingerprint(self._model)

    @property
    def _reading(self) -> dict[str, Any]:
        return {key: getattr(self._config, key) for key in ("citations", "columns", "skip_bad")}

    @property
    def _resources(self) -> dict[str, Any]:
        return {"workers": self._config.workers, "scheduler": self._config.scheduler}


def is_earlier(folder: Path) -> bool:
    """Whether release 0.1 or 0.2 wrote this corpus, dataset or export."""
    try:
        return (folder / MANIFEST).exists() and read_manifest(folder)["format_version"] == 1
    except DamagedError:
        return False
