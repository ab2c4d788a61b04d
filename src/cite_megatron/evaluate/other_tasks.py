"""Tasks that are not built in: any of lm-eval's by name, and users' own task files."""

import dataclasses
import difflib
import functools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cite_megatron.errors import CiteMegatronError, InputError, SettingsError, UnsupportedError, one_line
from cite_megatron.evaluate.config import (
    BITS_PER_BYTE,
    TASK_FILE_SUFFIXES,
    TASKS,
    EvalConfig,
)
from cite_megatron.evaluate.scores import RESERVED_NAMES
from cite_megatron.evaluate.tasks import (
    FEWSHOT_SEED,
    GENERATING,
    MULTIPLE_CHOICE,
    ROLLING,
    ChatTemplate,
    Exam,
    Question,
    quiet_lm_eval,
    sampled_exam,
)
from cite_megatron.folders.digests import fingerprint

_NAME = re.compile(r"\w[\w.+=-]{0,99}")  # it becomes a file's name
_METRICS = ("acc", "acc_norm")  # the first that a multiple-choice task has is its score
_BY_THE_BYTE = ("bits_per_byte", "byte_perplexity")  # likewise for a perplexity task
_LIKE_A_SHARE = re.compile("acc|match|f1|^em$")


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
                if task.config.unsafe_code or getattr(task, "MULTIMODAL", False) or task.config.repeats != 1:
                    raise _unsupported(name, "it runs generated code, is not on text alone, or has repeats")
                task.set_fewshot_seed(FEWSHOT_SEED)
                make = _choice_exam if task.OUTPUT_TYPE == MULTIPLE_CHOICE else _open_exam
                exams[name] = make(name, task, config, chat)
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
        listed = f"give paper, {', '.join(TASKS)}, a task of lm-eval, or a .yaml file"
        raise SettingsError(
            f"tasks: unknown task {given}; {f'did you mean {close[0]}?' if close else listed}"
        )
    return _manager(stock=True).load(given)["tasks"]


@functools.cache
def _manager(stock: bool) -> Any:
    """The index of lm-eval's thousands of tasks takes seconds to build, and a task file needs none."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=stock)


def _choice_exam(name: str, task: Any, config: EvalConfig, chat: ChatTemplate | None) -> Exam:
    metric = next((metric for metric in _METRICS if metric in task.aggregation()), None)
    if metric is None:
        raise _unsupported(name, "it has neither the metric acc nor acc_norm")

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


def _open_exam(name: str, task: Any, config: EvalConfig, chat: ChatTemplate | None) -> Exam:
    """The model writes an answer, or gives one text's likelihood. The task's first filter is applied."""
    from lm_eval.api.instance import Instance

    kind, cleaning, metric = task.OUTPUT_TYPE, task._filters[0], _open_metric(name, task)
    exam = sampled_exam(name, task, config, None if kind == ROLLING else chat)
    if any(len(question.requests) != 1 for question in exam.questions):
        raise _unsupported(name, "it makes several requests for one question")

    def grade(question: Question, response: Any) -> dict[str, Any]:
        doc = task.task_docs[question.number]
        with _reading(name):
            cleaning.apply([asked := Instance(kind, doc, question.requests[0], 0, resps=[response])])
            found = task.process_results(doc, [asked.filtered_resps[cleaning.name]])
            if kind == ROLLING:
                words = {"words": found["word_perplexity"][1]} if "word_perplexity" in found else {}
                return {"loss": -found[metric][0] / math.log(2), "bytes": found[metric][1], **words}
            mark = float(found[metric])
        if not 0 <= mark <= 1:
            raise _unsupported(name, f"its metric {metric} gives {mark:g}, which is not between 0 and 1")
        return {"response": response, "correct": bool(mark) if mark in (0, 1) else mark}

    # Grading the right answers shows a faulty rule before the model loads.
    targets = [str(task.doc_to_target(task.task_docs[question.number])) for question in exam.questions]
    marks = [
        grade(question, {ROLLING: -1.0, GENERATING: target}.get(kind, (-1.0, True)))
        for question, target in zip(exam.questions, targets, strict=True)
    ]
    rules = json.dumps([task.config.filter_list, task.config.metric_list], default=lambda each: each.__name__)
    name = BITS_PER_BYTE + name if kind == ROLLING else name
    rule = fingerprint([metric, rules, targets, marks])
    return dataclasses.replace(exam, name=name, kind=kind, grade=grade, rule=rule)


def _open_metric(name: str, task: Any) -> str:
    """A metric of a whole corpus, such as BLEU, has no value for one question, and so no error bar."""
    from lm_eval.api.metrics import mean

    if task.OUTPUT_TYPE == ROLLING:
        usable = [metric for metric in _BY_THE_BYTE if metric in task.aggregation()]
    else:
        means = [metric for metric, combine in task.aggregation().items() if combine is mean]
        usable = [metric for metric in means if task.higher_is_better().get(metric) is not False]
    if not usable:
        raise _unsupported(name, "none of its metrics is a mean of its questions' marks, or bits_per_byte")
    return next(filter(_LIKE_A_SHARE.search, usable), usable[0])


def _unsupported(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{name}: is not scored, since {reason}; run this one with lm_eval itself")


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
