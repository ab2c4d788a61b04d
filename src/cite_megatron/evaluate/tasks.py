"""Turns a task into its questions, through lm-eval's own definitions, prompts and choice of examples."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.config import HELDOUT_TASKS, PAPER_TASKS, EvalConfig
from cite_megatron.evaluate.task_readers import Doc, question_key, read_split
from cite_megatron.folders.digests import fingerprint

if TYPE_CHECKING:
    from lm_eval.api.task import ConfigurableTask

FEWSHOT_SEED = 1234  # lm-eval's default
MULTIPLE_CHOICE, GENERATING, ROLLING = "multiple_choice", "generate_until", "loglikelihood_rolling"

ChatTemplate = Callable[..., str]


@dataclass(frozen=True)
class Question:
    requests: tuple[Any, ...]  # lm-eval's; in multiple choice, a prompt and a continuation for each
    answer: int | None  # None where several choices are right, or the task itself decides
    papers: tuple[str, ...] = ()  # the held-out papers that it is made of
    number: int = 0  # its place in the whole task
    chat: bool = False  # whether a chat template wrote the prompt


@dataclass(frozen=True)
class Exam:
    """The questions that are asked of one task."""

    name: str
    questions: list[Question]
    available: int | None  # the questions in the whole task; None if more could be made, but not how many
    # For a task with a rule of its own: the mark, from 0 to 1, that a question's log-likelihoods earn.
    mark: Callable[[Question, list[float]], float] | None = field(default=None, compare=False)
    kind: str = MULTIPLE_CHOICE  # or another of lm-eval's output types, whose response `grade` judges
    grade: Callable[[Question, Any], dict[str, Any]] | None = field(default=None, compare=False)
    rule: str | None = None  # a digest of what `mark` or `grade` does
    pmids: tuple[str, ...] = ()  # of the papers that give the questions' answers away

    @property
    def digest(self) -> str:
        keys = ("requests", "answer", "papers")
        asked = [{key: getattr(question, key) for key in keys} for question in self.questions]
        return fingerprint([asked, self.rule] if self.rule else asked)


def sample_places(task: str, count: int, limit: int | None, seed: int) -> list[int]:
    """Ascending. Files are often sorted by answer or topic. A higher limit keeps what a lower one drew."""
    places = list(range(count))
    random.Random(f"{task} {seed}").shuffle(places)
    return sorted(places[:limit])


def load_exam(
    name: str, config: EvalConfig, chat: ChatTemplate | None = None, read: Sequence[str] = ()
) -> Exam:
    """A built-in task, as one lm-eval process would ask it, however many workers then score it.

    No question is made of a held-out paper whose id is in `read`.
    """
    limit = config.limit_of(name)
    if name not in PAPER_TASKS:
        settings = _definition(Path(__file__).parent / "lm_tasks" / f"{name}.yaml")
        # One question more than the limit shows whether the limit cut the task.
        inputs = {"task_data": config.task_data, "probes": config.probes, "limit": limit and limit + 1}
        task = _task({**settings, "metadata": settings["metadata"] | inputs | {"read": list(read)}})
        if name not in HELDOUT_TASKS:
            return sampled_exam(name, task, config, chat)
        made = len(task.eval_docs)  # in random order already, and balanced at any length
        questions = _questions(name, task, range(made)[:limit], None)
        return Exam(name, questions, None if name == "two_hop" and made > len(questions) else made)
    examples = read_split(name, config.task_data, training=True) if config.fewshot else []
    scored = read_split(name, config.task_data, training=False)
    task = _stock_task(name, scored, examples)
    if config.fewshot:
        if len(examples) < config.fewshot:
            raise SettingsError(f"fewshot is {config.fewshot}, but {name} has {len(examples)} examples")
        task.set_config(key="num_fewshot", value=config.fewshot)
        task.set_fewshot_seed(FEWSHOT_SEED)
        task.sampler = _OtherQuestions(name, task.sampler, examples, scored)
    exam = sampled_exam(name, task, config, chat)
    if name == "pubmedqa":
        return replace(exam, pmids=tuple(scored[question.number]["PMID"] for question in exam.questions))
    return exam


def sampled_exam(name: str, task: "ConfigurableTask", config: EvalConfig, chat: ChatTemplate | None) -> Exam:
    count = len(task.task_docs)
    places = sample_places(name, count, config.limit_of(name), config.seed)
    return Exam(name, _questions(name, task, places, chat), count)


def render_questions(name: str, docs: list[Doc]) -> list[Question]:
    """Any questions of one of the paper's tasks, in its prompt, without examples."""
    return _questions(name, _stock_task(name, docs, []), range(len(docs)), None)


def quiet_lm_eval() -> None:
    """Its warnings are advice about its own command line."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)


class _OtherQuestions:
    """lm-eval's draw of examples, with any copy of the question being asked replaced.

    lm-eval itself checks only when examples and questions come from one split. The replacement uses no
    random number, so every other question keeps the examples that lm-eval gives it.
    """

    def __init__(self, name: str, sampler: Any, examples: list[Doc], scored: list[Doc]) -> None:
        self._name, self._sampler, self._examples = name, sampler, examples
        self._asked = iter(scored)  # lm-eval draws once for each question, in order

    def sample(self, n: int, **options: Any) -> list[Doc]:
        asked = question_key(self._name, next(self._asked))
        drawn = self._sampler.sample(n=n, **options)
        kept = [doc for doc in drawn if question_key(self._name, doc) != asked]
        spare = (doc for doc in self._examples if doc not in kept and question_key(self._name, doc) != asked)
        while len(kept) < n:
            if (doc := next(spare, None)) is None:
                raise SettingsError(
                    f"{self._name}: fewer than {n} examples differ from the question {asked!r:.60}; "
                    "lower fewshot"
                )
            kept.append(doc)
        return kept


def _stock_task(name: str, scored: list[Doc], examples: list[Doc]) -> "ConfigurableTask":
    import lm_eval.tasks
    from datasets import Dataset, DatasetDict

    # Naming the file spares the index of lm-eval's thousands of tasks, which takes seconds to build.
    file = {"pubmedqa": "pubmedqa/pubmedqa", "medmcqa": "medmcqa/medmcqa", "medqa_4options": "medqa/medqa"}
    folder = Path(lm_eval.tasks.__file__).parent
    settings = _definition(folder / f"{file.get(name, f'mmlu/default/{name}')}.yaml")
    splits = {
        settings.get("fewshot_split") or settings["training_split"]: Dataset.from_list(examples),
        settings["test_split"]: Dataset.from_list(scored),
    }
    return _task({**settings, "custom_dataset": lambda **_: DatasetDict(splits)})


def _definition(file: Path) -> dict[str, Any]:
    from lm_eval.tasks._yaml_loader import load_yaml

    return load_yaml(file)


def _task(settings: dict[str, Any]) -> "ConfigurableTask":
    from lm_eval.api.task import ConfigurableTask

    quiet_lm_eval()
    return ConfigurableTask(config=settings)


def _questions(
    name: str, task: "ConfigurableTask", places: Sequence[int], chat: ChatTemplate | None
) -> list[Question]:
    shots, wanted, chatting = task.config.num_fewshot or 0, set(places), chat is not None
    questions = []
    for number, doc in task.doc_iterator(limit=places[-1] + 1):
        if number not in wanted:
            if shots:  # drawn all the same, so that a limit changes no question's examples
                own_split = task.fewshot_cfg.split == task.config.test_split
                task.sampler.sample(n=shots, eval_doc=doc if own_split else None)
            continue
        prompt = task.fewshot_context(
            doc,
            num_fewshot=shots,
            apply_chat_template=chatting,
            fewshot_as_multiturn=chatting,
            chat_template=chat,
            gen_prefix=task.doc_to_prefix(doc),
        )
        instances = task.construct_requests(
            doc=doc, ctx=prompt, metadata=(name, number, 1), apply_chat_template=chatting
        )
        requests = tuple(each.args for each in (instances if isinstance(instances, list) else [instances]))
        papers = tuple(doc["papers"]) if name in HELDOUT_TASKS else ()
        questions.append(Question(requests, _answer(name, task, doc, number), papers, number, chatting))
    return questions


def _answer(name: str, task: "ConfigurableTask", doc: Doc, number: int) -> int | None:
    """lm-eval would score a question whose answer is no choice as merely wrong."""
    if task.config.process_results or task.OUTPUT_TYPE != MULTIPLE_CHOICE:
        return None
    choices = task.doc_to_choice(doc)
    target = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    if isinstance(target, str) and target in choices:
        return choices.index(target)
    places = target if isinstance(target, list) else [target]
    if not all(isinstance(place, int) and 0 <= place < len(choices) for place in places):
        raise InputError(
            f"{name}, question {number + 1}: the answer {target!r:.60} is none of its {len(choices)} "
            "choices; fix the task's data"
        )
    return None if isinstance(target, list) else int(target)
