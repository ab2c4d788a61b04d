"""All that one evaluation asks of a model, and so what decides its scores."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cite_megatron.errors import CiteMegatronError, InputError, SettingsError, UnsupportedError, one_line
from cite_megatron.evaluate.config import HELDOUT_TASKS, PAIR_PROBES, TASK_FILE_SUFFIXES, TASKS, EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.origin import loadable_model, read_papers
from cite_megatron.evaluate.probes import HeldoutPapers, Probe, open_probes
from cite_megatron.evaluate.scores import RESERVED_NAMES
from cite_megatron.evaluate.task_readers import TaskFolder
from cite_megatron.evaluate.tasks import (
    FEWSHOT_SEED,
    ChatTemplate,
    Exam,
    Question,
    load_exam,
    quiet_lm_eval,
    sampled_exam,
)
from cite_megatron.folders.digests import Provenance, digest, fingerprint, library_versions
from cite_megatron.progress import log
from cite_megatron.reading import Reading

# Rises when the same model and settings come to give other scores. Release 0.1 is 1.
SCORING_VERSION = 3


_NAME = re.compile(r"\w[\w.+=-]{0,99}")  # it becomes a file's name
_METRICS = ("acc", "acc_norm")  # the first that a task has is its score


@dataclass(frozen=True)
class Questions:
    exams: list[Exam]
    probes: list[Probe]
    limited: dict[str, int | None]  # for each task that a limit cut, its whole size if that is known
    exposure: dict[str, dict[str, int]]  # how many of the tasks' papers have been read

    @classmethod
    def load(cls, model: str, reading: Reading, config: EvalConfig) -> "Questions":
        read: list[str] = []
        exposure = {}
        if config.asks_heldout:
            dataset = open_probes(config.probes)
            read = read_papers(dataset, [reading, *config.unread_by])
            exposure["probes"] = {"papers": len(dataset.heldout_papers()), "left_out": len(read)}
        lender = config.chat_template_from
        chat = (
            ChoiceEncoder(loadable_model(lender) if lender else model).chat if config.chat_template else None
        )
        exams = [load_exam(name, config, chat, read) for name in config.task_names if name != PAIR_PROBES]
        exams += load_other_exams(config, chat)
        for exam in (exam for exam in exams if exam.pmids):
            count = int(reading.has_read_ids(exam.pmids).sum())
            exposure[exam.name] = {"questions": len(exam.pmids), "read": count}
        limited = {exam.name: exam.available for exam in exams if exam.available != len(exam.questions)}
        probes, limit = [], config.limit_of(PAIR_PROBES)
        if PAIR_PROBES in config.task_names:
            probes = HeldoutPapers(config.probes, read).probes(limit and limit + 1)
            if limit and len(probes) > limit:
                limited[PAIR_PROBES] = None
        _log_exposure(exposure, reading)
        return cls(exams, probes[:limit], limited, exposure)

    def digests(self) -> dict[str, str]:
        digests = {exam.name: exam.digest for exam in self.exams}
        if self.probes:
            digests[PAIR_PROBES] = fingerprint([dataclasses.asdict(probe) for probe in self.probes])
        return digests


def scores_provenance(config: EvalConfig, *, model: Any, probes: str | None) -> Provenance:
    """`model` and `probes`, the dataset, are fingerprints. As in training, torch only changes rounding.

    If the model may have read some of the held-out papers, `config.unread_by` must name it or its datasets.
    """
    from cite_megatron.hardware import gpu_count

    names = config.task_names
    published = [name for name in names if name not in HELDOUT_TASKS]
    read = read_papers(open_probes(config.probes), config.unread_by) if config.asks_heldout else []
    lender = config.chat_template_from
    chat = ChoiceEncoder(loadable_model(lender)).tokenizer.chat_template if lender else None
    return Provenance(
        settings={
            "limits": {name: config.limit_of(name) for name in names},
            "seed": config.seed if any(map(config.limit_of, published)) else None,
            "fewshot": config.fewshot,
            "chat_template": config.chat_template,
            **config.batching(gpu_count() > 0),
            "dtype": config.scoring_dtype,
            "add_bos_token": config.add_bos_token,
        },
        inputs={
            "model": model,
            "probes": probes if config.asks_heldout else None,
            "left_out": fingerprint(read),
            "chat_template": fingerprint(chat),
            "task_data": _task_files(config.task_data) if published else [],
            "other_tasks": {exam.name: exam.digest for exam in load_other_exams(config)},
        },
        versions={"scoring": SCORING_VERSION, **library_versions("lm-eval")},
    )


def load_other_exams(config: EvalConfig, chat: ChatTemplate | None = None) -> list[Exam]:
    """Those that are not built in: any of lm-eval's by name, and users' own task files."""
    exams: dict[str, Exam] = {}
    for given in config.other_tasks:
        with _reading(given):
            for name, task in _load(given).items():
                if name in TASKS and not given.lower().endswith(TASK_FILE_SUFFIXES):
                    raise SettingsError(
                        f"tasks: {given} holds {name}, which is built in; name its tasks singly"
                    )
                if name in (*TASKS, *RESERVED_NAMES, *exams) or not _NAME.fullmatch(name):
                    raise SettingsError(
                        f"{given}: the task's name {name!r:.60} is taken or unfit; give another"
                    )
                exams[name] = _exam(name, task, config, chat)
    return list(exams.values())


def _log_exposure(exposure: dict[str, dict[str, int]], reading: Reading) -> None:
    if (probes := exposure.get("probes")) and probes["left_out"]:
        log.info("the probes leave out %(left_out)d of %(papers)d held-out papers, which were read", probes)
    if (pubmedqa := exposure.get("pubmedqa")) and pubmedqa["read"]:
        log.warning("pubmedqa: the papers of %(read)d of %(questions)d questions were trained on", pubmedqa)
    if exposure and reading.unknown:
        log.warning("the model may have read the questions' papers: %s", ", and ".join(reading.unknown))


def _task_files(folder: str | None) -> list[list[str]]:
    """Of every file that a task could be read from. Its folder may decide which task that is."""
    if folder is None:
        return []
    found = TaskFolder(Path(folder))
    return [[file.relative_to(found.root).as_posix(), digest(file)] for file in found.files]


def _load(given: str) -> dict[str, Any]:
    """A group or a tag gives all its tasks."""
    quiet_lm_eval()
    if given.lower().endswith(TASK_FILE_SUFFIXES):
        if not (file := Path(given).expanduser()).is_file():
            raise InputError(f"{file}: no such task file; check the path")
        return _manager(stock=False).load(str(file))["tasks"]
    if given not in (known := _manager(stock=True).all_tasks):
        close = difflib.get_close_matches(given.lower(), [*TASKS, *known], n=1, cutoff=0.8)
        listed = f"give paper, {', '.join(TASKS)}, a multiple-choice task of lm-eval, or a .yaml file"
        raise SettingsError(
            f"tasks: unknown task {given}; {f'did you mean {close[0]}?' if close else listed}"
        )
    return _manager(stock=True).load(given)["tasks"]


@functools.cache
def _manager(stock: bool) -> Any:
    """The index of lm-eval's thousands of tasks takes seconds to build, and a task file needs none."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=stock)


def _exam(name: str, task: Any, config: EvalConfig, chat: ChatTemplate | None) -> Exam:
    metric = next((metric for metric in _METRICS if metric in task.aggregation()), None)
    if (
        task.OUTPUT_TYPE != "multiple_choice"
        or metric is None
        or task.config.unsafe_code
        or getattr(task, "MULTIMODAL", False)
    ):
        raise UnsupportedError(
            f"{name}: only multiple_choice tasks on text, with the metric acc or acc_norm, are scored; "
            "run this one with lm_eval itself"
        )
    task.set_fewshot_seed(FEWSHOT_SEED)

    def mark(question: Question, loglikelihoods: list[float]) -> float:
        with _reading(name):
            results = [(value, False) for value in loglikelihoods]
            return float(task.process_results(task.task_docs[question.number], results)[metric])

    exam = sampled_exam(name, task, config, chat)
    for question in exam.questions:
        if not all(choice.strip() for _, choice in question.requests):
            raise InputError(
                f"{name}, question {question.number + 1}: a choice is empty; fix the task's data"
            )
    # The rule may lie in included files or in Python, so it is known by the marks that it gives. This also
    # shows a faulty one before the model loads.
    marks = [
        mark(question, [-1.0 if at == best else -2.0 for at in range(len(question.requests))])
        for question in exam.questions
        for best in range(len(question.requests))
    ]
    return dataclasses.replace(exam, mark=mark, rule=fingerprint([metric, marks]))


@contextmanager
def _reading(given: str) -> Iterator[None]:
    """A task runs templates, loaders and functions of its own, which may raise anything."""
    try:
        yield
    except (CiteMegatronError, MemoryError):
        raise
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}", 240)
        raise InputError(
            f"{given}: lm-eval cannot run this task ({cause}); check its file and data"
        ) from None
