"""All that one evaluation asks of a model, and so what decides its scores."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cite_megatron.dataset.tokens.chat import Sample
from cite_megatron.errors import InputError, one_line
from cite_megatron.evaluate.config import HELDOUT_TASKS, PAIR_PROBES, RANKING, EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder, chat_encoder
from cite_megatron.evaluate.origin import loadable_model, read_papers
from cite_megatron.evaluate.other_tasks import load_other_exams
from cite_megatron.evaluate.probes import HeldoutPapers, Probe, open_probes
from cite_megatron.evaluate.rankings import Rankings
from cite_megatron.evaluate.task_readers import TaskFolder
from cite_megatron.evaluate.tasks import (
    Exam,
    load_exam,
    sample_places,
)
from cite_megatron.folders.digests import Provenance, digest, fingerprint, library_versions
from cite_megatron.progress import log
from cite_megatron.reading import Reading
from cite_megatron.tables.delimited import column_name, decoded, is_text
from cite_megatron.tables.rows import Row, rows
from cite_megatron.tables.streams import open_streams

# Rises when the same model and settings come to give other scores. Release 0.1 is 1.
SCORING_VERSION = 3

Text = tuple[int, list[Sample]]  # its place in its file; a conversation has a sample for each answer


@dataclass(frozen=True)
class Questions:
    exams: list[Exam]
    probes: list[Probe]
    rankings: Rankings | None
    texts: dict[str, list[Text]]  # by the name of their file's loss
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
        with_choices = [name for name in config.task_names if name not in (PAIR_PROBES, RANKING)]
        exams = [load_exam(name, config, chat, read) for name in with_choices]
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
        rankings = None
        if RANKING in config.task_names:
            rankings = Rankings.load(dataset, read, config.limit_of(RANKING))
            if rankings.available > len(rankings.queries):
                limited[RANKING] = rankings.available
        texts = {}
        for name, file in config.text_files.items():
            texts[name], available = _scored_texts(file, model, config)
            if config.limit and available > config.limit:
                limited[name] = available
        _log_exposure(exposure, reading)
        return cls(exams, probes[:limit], rankings, texts, limited, exposure)

    def digests(self) -> dict[str, str]:
        digests = {exam.name: exam.digest for exam in self.exams}
        if self.probes:
            digests[PAIR_PROBES] = fingerprint([dataclasses.asdict(probe) for probe in self.probes])
        if self.rankings:
            digests[RANKING] = self.rankings.digest()
        return digests | {name: fingerprint(texts) for name, texts in self.texts.items()}


def scores_provenance(config: EvalConfig, *, model: Any, probes: str | None) -> Provenance:
    """`model` and `probes`, the dataset, are fingerprints. As in training, torch only changes rounding.

    If the model may have read some of the held-out papers, `config.unread_by` must name it or its datasets.
    """
    from cite_megatron.hardware import gpu_count

    names = config.task_names
    published = [name for name in names if name not in HELDOUT_TASKS]
    read = read_papers(open_probes(config.probes), config.unread_by) if config.asks_heldout else []
    texts = {
        name: fingerprint([text for _, text in read_texts(file)]) for name, file in config.text_files.items()
    }
    return Provenance(
        settings={
            "limits": {name: config.limit_of(name) for name in (*names, *texts)},
            "seed": config.seed if any(map(config.limit_of, [*published, *texts])) else None,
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
            "chat_template": fingerprint(_lent_template(config)),
            "task_data": _task_files(config.task_data) if published else [],
            "other_tasks": {exam.name: exam.digest for exam in load_other_exams(config)},
            **({"text": texts} if texts else {}),
        },
        versions={"scoring": SCORING_VERSION, **library_versions("lm-eval")},
    )


def read_texts(file: Path) -> list[tuple[str, str | list[Any]]]:
    """Each text or conversation of a table, with its place. In a .txt file, blank lines part the texts."""
    if not file.is_file():
        raise InputError(f"{file}: no such file; give one with a column `text` or `messages`, or a .txt file")
    found: list[tuple[str, str | list[Any]]] = []
    for place, row in _paragraphs(file) if ".txt" in map(str.lower, file.suffixes) else rows(file):
        named = {column_name(key): value for key, value in row.items()}
        if not named.keys() & {"messages", "text"}:
            raise InputError(f"{place}: has no `text` or `messages`, only {one_line(list(row))}; rename one")
        # A `text` beside `messages` is mostly the same conversation with its turn markers spelled out.
        messages, text = named.get("messages"), named.get("text")
        if messages and not isinstance(messages, list):
            raise InputError(
                f"{place}: `messages` is not a list; give conversations as JSON Lines or Parquet"
            )
        if not (messages or text is None or (isinstance(text, str) and is_text(text))):
            raise InputError(f"{place}: is not text in UTF-8; fix it, or save the file as UTF-8")
        if messages or (text and text.strip()):
            found.append((place, messages or str(text)))
    if not found:
        raise InputError(f"{file}: holds no text; give a table with a column `text` or `messages`")
    return found


def _paragraphs(file: Path) -> Iterator[Row]:
    with closing(open_streams(file)) as streams:
        for stream in streams:
            text = re.sub(r"\r\n?", "\n", decoded(stream.file).read())
            for number, paragraph in enumerate(re.split(r"\n\s*\n", text.strip()), 1):
                yield f"{stream.name}, paragraph {number}", {"text": paragraph.strip()}


def _scored_texts(file: Path, model: str, config: EvalConfig) -> tuple[list[Text], int]:
    """Those that the limit draws, and how many the file has. The draw is the same under any file name."""
    found, encoder = read_texts(file), ChoiceEncoder(model, config.add_bos_token)
    chat = functools.cache(lambda: chat_encoder(model, _lent_template(config)))
    texts = []
    for number in sample_places("text", len(found), config.limit, config.seed):
        place, text = found[number]
        samples = encoder.texts([text]) if isinstance(text, str) else chat().answers(text, place)
        if any(len(tokens) > start for tokens, start in samples):
            texts.append((number, samples))
    if not texts:
        raise InputError(f"{file}: no text has a second token, which a loss needs; give longer ones")
    return texts, len(found)


def _lent_template(config: EvalConfig) -> Any:
    if not (lender := config.chat_template_from):
        return None
    return ChoiceEncoder(loadable_model(lender)).tokenizer.chat_template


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
