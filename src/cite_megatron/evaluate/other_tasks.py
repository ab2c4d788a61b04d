"""Multiple-choice tasks that are not built in: any of lm-eval's by name, and users' own task files."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cite_megatron.errors import CiteMegatronError, InputError, SettingsError, UnsupportedError
from cite_megatron.evaluate.config import TASK_FILE_SUFFIXES, TASKS, EvalConfig
from cite_megatron.evaluate.measures import RESERVED_NAMES
from cite_megatron.evaluate.tasks import (
    FEWSHOT_SEED,
    ChatTemplate,
    Exam,
    Question,
    quiet_lm_eval,
    sampled_exam,
)
from cite_megatron.folders.digests import fingerprint

_NAME = re.compile(r"\w[\w.+=-]{0,99}")  # it becomes a file's name
_METRICS = ("acc", "acc_norm")  # the first that a task has is its score


def load_other_exams(config: EvalConfig, chat: ChatTemplate | None = None) -> list[Exam]:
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
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:240]
        raise InputError(
            f"{given}: lm-eval cannot run this task ({cause}); check its file and data"
        ) from None
