"""All that one evaluation asks of a model."""

import dataclasses
from dataclasses import dataclass

from cite_megatron.evaluate.config import PAIR_PROBES, EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.origin import loadable_model
from cite_megatron.evaluate.other_tasks import load_other_exams
from cite_megatron.evaluate.probes import HeldoutPapers, Probe, open_probes
from cite_megatron.evaluate.tasks import Exam, load_exam
from cite_megatron.evaluate.unread import read_papers
from cite_megatron.folders.digests import fingerprint
from cite_megatron.progress import log
from cite_megatron.reading import Reading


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


def _log_exposure(exposure: dict[str, dict[str, int]], reading: Reading) -> None:
    if (probes := exposure.get("probes")) and probes["left_out"]:
        log.info("the probes leave out %(left_out)d of %(papers)d held-out papers, which were read", probes)
    if (pubmedqa := exposure.get("pubmedqa")) and pubmedqa["read"]:
        log.warning("pubmedqa: the papers of %(read)d of %(questions)d questions were trained on", pubmedqa)
    if exposure and reading.unknown:
        log.warning("the model may have read the questions' papers: %s", ", and ".join(reading.unknown))
