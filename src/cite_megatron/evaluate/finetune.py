"""Supervised training on the tasks' training splits or on conversations, with the loss on the answer alone.

The samples become an ordinary dataset, kept in the cache under a digest of all that went into it, and
the one training loop does the rest. So the run resumes, exports and shards like any other.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from cite_megatron.corpus.ids import clean_ids
from cite_megatron.dataset.tokens.chat import Sample, chat_fingerprint
from cite_megatron.errors import InputError, SettingsError
from cite_megatron.evaluate.config import FINETUNE_ARM, PAPER_TASKS, TRAINABLE_TASKS, split_tasks
from cite_megatron.evaluate.encoding import ChoiceEncoder, chat_encoder
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.evaluate.questions import read_texts
from cite_megatron.evaluate.task_readers import Doc, question_key, read_split
from cite_megatron.evaluate.tasks import render_questions, sample_places
from cite_megatron.folders.cache import cached
from cite_megatron.folders.digests import Provenance, fingerprint, library_versions
from cite_megatron.hub import fetch_model
from cite_megatron.pretrained.files import COMPANION_FILES
from cite_megatron.progress import log
from cite_megatron.run.config import TrainConfig, TrainSettings
from cite_megatron.settings import PositiveCount, Range

# Rises when the same questions come to give other samples. Release 0.1 is 1.
_SAMPLES_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class _Recipe(TrainSettings):
    """The defaults that differ from those of pre-training."""

    FULL_BATCH_ROWS: ClassVar[int] = 8  # about 200 questions
    FULL_LR: ClassVar[float] = 1e-5


@dataclass(frozen=True, kw_only=True)
class _Run(_Recipe, TrainConfig):
    """Leaves unset values to the trainer, which knows those that a resumed run began with."""


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(_Recipe):
    # None of these tasks' test questions is trained on; those with a training split give the samples.
    tasks: tuple[str, ...] = ()  # none: the paper's, unless there are conversations
    conversations: str | None = None  # a file with the column `messages`
    task_data: str | None = None
    limit: PositiveCount | None = None  # of each task's questions and of conversations, drawn with `seed`
    row_tokens: Annotated[int, Range(16)] = 2048

    def __post_init__(self) -> None:
        super().__post_init__()
        built_in, others = split_tasks(self.tasks)
        if others:
            raise SettingsError(f"tasks: unknown task {others[0]}; give paper, {', '.join(PAPER_TASKS)}")
        if built_in and not set(built_in) & set(TRAINABLE_TASKS):
            raise SettingsError(f"tasks: none has a training split; add one of {', '.join(TRAINABLE_TASKS)}")

    @property
    def task_names(self) -> list[str]:
        default = () if self.conversations else PAPER_TASKS
        return [task for task in split_tasks(self.tasks)[0] or default if task in PAPER_TASKS]


def finetune_model(model: str | Path, output: str | Path, config: FinetuneConfig | None = None) -> None:
    """Fine-tunes a run or a Hugging Face model into a run. Works alone and under torchrun, and resumes."""
    config = config or FinetuneConfig()
    data = training_dataset(model, config)

    from cite_megatron.train.entry import train_model

    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(TrainSettings)}
    train_model(_Run(model=str(model), data=str(data), output=str(output), arm=FINETUNE_ARM, **settings))


def training_dataset(model: str | Path, config: FinetuneConfig) -> Path:
    from cite_megatron.dataset.store.writer import write_token_dataset
    from cite_megatron.dataset.tokens.tokenizer import tokenizer_fingerprint

    model = loadable_model(model)
    docs = _training_docs(config)
    pmids = [doc["PMID"] for doc in docs.get("pubmedqa", ())]  # these prompts hold the papers' abstracts
    source: dict[str, Any] = {
        "questions": {task: len(each) for task, each in docs.items()},
        "papers": [id for id in clean_ids(pmids, spoilt=[]).to_pylist() if id],
        "digest": fingerprint(docs),
        "lm_eval": library_versions("lm-eval")["lm-eval"],
    }
    chats = _conversations(config)
    if chats:
        template = chat_fingerprint(fetch_model(model, COMPANION_FILES))
        source |= {"conversations": len(chats), "chat": fingerprint([[each for _, each in chats], template])}
    provenance = Provenance(
        settings={"row_tokens": config.row_tokens, "seed": config.seed},
        inputs={"source": source, "tokenizer": tokenizer_fingerprint(model)},
        versions={"samples": _SAMPLES_VERSION},
    )

    def pack(folder: Path) -> None:
        log.info("packing the samples into %s", folder)
        samples, loss_starts = _samples(model, docs, chats, config.row_tokens)
        write_token_dataset(
            folder,
            FINETUNE_ARM,
            samples,
            tokenizer=model,
            loss_starts=loss_starts,
            source=source,
            row_tokens=config.row_tokens,
            seed=config.seed,
        )

    return cached("finetune", provenance.key, pack)


def _training_docs(config: FinetuneConfig) -> dict[str, list[Doc]]:
    tasks = config.task_names
    scored = {
        question_key(task, doc)
        for task in tasks
        for doc in read_split(task, config.task_data, training=False)
    }
    chosen = {}
    for task in tasks:
        if task in TRAINABLE_TASKS:
            docs = read_split(task, config.task_data, training=True)
            unseen = [doc for doc in docs if question_key(task, doc) not in scored]
            if not unseen:
                raise InputError(f"{task}: every training question is a test question; replace the file")
            chosen[task] = [unseen[at] for at in sample_places(task, len(unseen), config.limit, config.seed)]
            left_out = len(docs) - len(unseen)
            log.info(
                "%s: %d training questions; %d left out as test questions", task, len(chosen[task]), left_out
            )
    return chosen


def _conversations(config: FinetuneConfig) -> list[tuple[str, Any]]:
    if not config.conversations:
        return []
    found = read_texts(Path(config.conversations).expanduser())
    for place, messages in found:
        if isinstance(messages, str):
            raise InputError(
                f"{place}: has no `messages`; give conversations, or blend plain text into `train`"
            )
    return [found[at] for at in sample_places("conversations", len(found), config.limit, config.seed)]


def _samples(
    model: str, docs: dict[str, list[Doc]], chats: list[tuple[str, Any]], row_tokens: int
) -> tuple[list[list[int]], list[int]]:
    """A question's is what `eval` reads for the right choice. No end token follows, as none does there."""
    encoder = ChoiceEncoder(model)
    whole: list[Sample] = []
    for task, each in docs.items():
        questions = render_questions(task, each)
        requests = [asked.requests[asked.answer] for asked in questions if asked.answer is not None]
        whole += [(prompt + choice, len(prompt)) for prompt, choice in encoder.choices(requests)]
    if chats:
        chat = chat_encoder(model)
        whole += [sample for place, messages in chats for sample in chat.answers(messages, place)]
    samples, loss_starts = [], []
    for tokens, start in whole:
        kept = len(encoder.begin) if tokens[: len(encoder.begin)] == encoder.begin else 0
        dropped = max(0, len(tokens) - row_tokens)
        samples.append(tokens[:kept] + tokens[kept + dropped :])
        loss_starts.append(max(start - dropped, kept, 1))
    if cut := sum(len(tokens) > row_tokens for tokens, _ in whole):
        log.warning("%d prompts are longer than row_tokens (%d), and lose their start", cut, row_tokens)
    return samples, loss_starts
