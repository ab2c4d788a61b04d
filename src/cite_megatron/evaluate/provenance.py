"""What decides a model's scores."""

from pathlib import Path
from typing import Any

from cite_megatron.evaluate.config import HELDOUT_TASKS, EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.evaluate.other_tasks import load_other_exams
from cite_megatron.evaluate.probes import open_probes
from cite_megatron.evaluate.task_files import TaskFolder
from cite_megatron.evaluate.unread import read_papers
from cite_megatron.folders.digests import Provenance, digest, fingerprint, library_versions

# Rises when the same model and settings come to give other scores. Release 0.1 is 1.
SCORING_VERSION = 3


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


def _task_files(folder: str | None) -> list[list[str]]:
    """Of every file that a task could be read from. Its folder may decide which task that is."""
    if folder is None:
        return []
    found = TaskFolder(Path(folder))
    return [[file.relative_to(found.root).as_posix(), digest(file)] for file in found.files]
