"""The settings of `eval`, and the names of its tasks."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cite_megatron.errors import SettingsError
from cite_megatron.settings import Count, PositiveCount, Settings

MMLU_SUBJECTS = (
    "anatomy",
    "clinical_knowledge",
    "college_biology",
    "college_medicine",
    "medical_genetics",
    "professional_medicine",
)
TRAINABLE_TASKS = ("pubmedqa", "medmcqa", "medqa_4options")
PAPER_TASKS = (*TRAINABLE_TASKS, *(f"mmlu_{subject}" for subject in MMLU_SUBJECTS))
PUBLISHED_SIZES = dict(zip(PAPER_TASKS, (500, 4183, 1273, 135, 265, 144, 173, 100, 272), strict=True))
PAIR_PROBES, RANKING = "pair_probes", "ranking"
_DEFAULT_PROBES = ("heldout_pairs", "two_hop", PAIR_PROBES)  # many a dataset has no questions for `ranking`
HELDOUT_TASKS = (*_DEFAULT_PROBES, RANKING)
PLANTED_INFERRED, PLANTED_STATED = PLANTED_TASKS = ("planted_inferred", "planted_stated")
TASKS = (*PAPER_TASKS, "medhop", *HELDOUT_TASKS, *PLANTED_TASKS)
FINETUNE_ARM = "finetune"  # the arm that a fine-tuned model records
# A measure's name begins so for a file of text, and for a perplexity task.
TEXT_LOSS, BITS_PER_BYTE = LOSSES = ("loss/", "bits_per_byte/")
TASK_FILE_SUFFIXES = (".yaml", ".yml")

GPU_BATCH_TOKENS = 16384

_GROUPS = {"paper": PAPER_TASKS, **{task: (task,) for task in TASKS}}


@dataclass(frozen=True, kw_only=True)
class Limits(Settings):
    """The most questions in each task of one part. A part left unset takes `limit`."""

    paper: PositiveCount | None = None
    medhop: PositiveCount | None = None
    heldout_pairs: PositiveCount | None = None
    two_hop: PositiveCount | None = None
    pair_probes: PositiveCount | None = None
    ranking: PositiveCount | None = None


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
    tasks: tuple[str, ...] = ()  # none: the paper's nine, and with `probes` three held-out tasks too
    text: tuple[str, ...] = ()  # files of texts or conversations, each of which gets a loss
    task_data: str | None = None  # a folder of the publishers' files; without it, the Hugging Face hub
    probes: str | None = None  # the dataset whose held-out papers make the held-out tasks
    unread_by: tuple[str, ...] = ()  # models, runs or datasets whose papers those tasks leave out as well
    limit: PositiveCount | None = None
    limits: Limits = field(default_factory=Limits)
    seed: Count = 0  # of the sample that a limit draws
    fewshot: Count = 3  # for the paper's tasks
    chat_template: bool = False
    chat_template_from: str | None = None  # a model whose template takes the place of the scored one's
    batch_size: PositiveCount | None = None
    batch_tokens: PositiveCount | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    add_bos_token: bool | None = None  # None: as the tokenizer does

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size and self.batch_tokens:
            raise SettingsError("give either batch_size or batch_tokens, not both")
        if self.chat_template_from and not (self.chat_template or self.text):
            raise SettingsError("chat_template_from does nothing without chat_template=true; set that too")
        split_tasks(self.tasks)
        if len(self.text_files) < len(self.text):
            raise SettingsError(
                "text: a loss is named after its file, and two files have one name; rename one"
            )

    @property
    def text_files(self) -> dict[str, Path]:
        """By the names of their losses."""
        files = (Path(name).expanduser() for name in self.text)
        return {
            TEXT_LOSS + (re.sub(r"[^\w+=-]", "_", file.name.split(".")[0])[:60] or "text"): file
            for file in files
        }

    @property
    def task_names(self) -> tuple[str, ...]:
        """Those that are built in."""
        built_in, others = split_tasks(self.tasks)
        text_alone = self.text and not (self.task_data or self.probes)
        if built_in or others or text_alone:
            return built_in
        return PAPER_TASKS + (_DEFAULT_PROBES if self.probes else ())

    @property
    def asks_heldout(self) -> bool:
        return any(name in HELDOUT_TASKS for name in self.task_names)

    @property
    def other_tasks(self) -> tuple[str, ...]:
        """Names that lm-eval knows, and task files."""
        return split_tasks(self.tasks)[1]

    def limit_of(self, task: str) -> int | None:
        return vars(self.limits).get("paper" if task in PAPER_TASKS else task) or self.limit

    def batching(self, on_gpu: bool) -> dict[str, int | None]:
        """Unless one is set, a GPU batches by tokens, and a CPU reads one prompt at a time."""
        if self.batch_size or not (self.batch_tokens or on_gpu):
            return {"batch_size": self.batch_size or 1}
        return {"batch_size": None, "batch_tokens": self.batch_tokens or GPU_BATCH_TOKENS}

    @property
    def scoring_dtype(self) -> str:
        """16 bits would round most of a short run away, and a base model is scored like its arms."""
        return "float32" if self.dtype == "auto" else self.dtype


def split_tasks(items: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The built-in tasks in the order of TASKS, and the others. An item may hold several, with commas."""
    names: list[str] = []
    for part in map(str.strip, ",".join(items).split(",")):
        names += [part] if part.lower().endswith(TASK_FILE_SUFFIXES) else part.split()
    chosen = {task for name in names for task in _GROUPS.get(name.lower(), ())}
    others = tuple(dict.fromkeys(name for name in names if name.lower() not in _GROUPS))
    spellings = {_letters(name): name for name in _GROUPS}
    for name in others:
        if meant := spellings.get(_letters(name)):
            raise SettingsError(f"tasks: unknown task {name}; did you mean {meant}?")
    return tuple(task for task in TASKS if task in chosen), others


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
