"""Scores one model on the chosen tasks, and keeps every question's outcome."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cite_megatron.errors import DamagedError, InputError
from cite_megatron.evaluate.config import PAIR_PROBES, PAPER_TASKS, RANKING, EvalConfig
from cite_megatron.evaluate.origin import loadable_model, model_origin
from cite_megatron.evaluate.probes import CONTEXTS, Probe
from cite_megatron.evaluate.questions import SCORING_VERSION, Questions, Text
from cite_megatron.evaluate.rankings import Rankings
from cite_megatron.evaluate.scorer import Scorer, ScorerMap, choose_devices, job_size, require_finite, scorers
from cite_megatron.evaluate.scores import Outcomes, Scores, favourite_share, summarize, write_scores
from cite_megatron.evaluate.tasks import ROLLING, Exam
from cite_megatron.export.card import add_scores, require_own_card
from cite_megatron.folders.digests import checksum_of, fingerprint, library_versions
from cite_megatron.folders.files import naming
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.folders.results import locked, own_files, publish, read_sealed
from cite_megatron.progress import log, progress
from cite_megatron.reading import Reading

JOURNAL = "unfinished.jsonl"
_JOURNAL_VERSION = 1


def evaluate_model(
    model: str | Path,
    output: str | Path,
    config: EvalConfig | None = None,
    *,
    workers: int | None = None,
    card: bool = False,
) -> dict[str, Any]:
    """Scores a run or a Hugging Face model, and returns the contents of results.json.

    By default each visible GPU gets a worker. The scores do not depend on the number of workers, nor on how
    often the work was stopped and started again. With `card`, they also go into an export's model card.
    """
    config, output = config or EvalConfig(), Path(output).expanduser()
    devices, exported = choose_devices(workers), Path(model).expanduser()
    with locked(output, "scores", replace=True):
        if card:
            require_own_card(exported)
        model = loadable_model(model)
        reading = Reading.of_model(model)
        origin = model_origin(model, reading)
        _refuse_to_lose_scores(output, origin)
        # All tasks are read before the model, so that a faulty one costs no GPU time.
        asked = Questions.load(model, reading, config)
        digests = asked.digests()
        versions = library_versions("cite-megatron", "torch", "transformers", "tokenizers")
        device = devices[0].partition(":")[0]
        with scorers(model, config, devices) as run:
            settings = _settings(run, config)
            journal = Journal(
                output, fingerprint([origin["digest"], settings, device, versions, SCORING_VERSION])
            )
            evaluation = _Evaluation(run, settings, journal)
            outcomes = {
                exam.name: (evaluation.respond if exam.grade else evaluation.answer)(exam)
                for exam in asked.exams
            }
            if asked.probes:
                outcomes[PAIR_PROBES] = evaluation.probe(asked.probes, digests[PAIR_PROBES])
            if asked.rankings:
                outcomes[RANKING] = evaluation.rank(asked.rankings, digests[RANKING])
            for name, texts in asked.texts.items():
                outcomes[name] = evaluation.read(name, texts, digests[name])
        about = {
            "model": origin,
            "settings": settings,
            "device": device,
            "questions": digests,
            "limited": asked.limited,
            "exposure": asked.exposure,
            "scoring": {"version": SCORING_VERSION},
            "versions": versions,
        }
        results = summarize(outcomes)
        with publish(output) as folder:
            write_scores(folder, about, outcomes, results)
        journal.remove()
    if card:
        add_scores(exported, Scores.open(output).figures())
    return results


class Journal:
    """Keeps each finished job in the output folder, so that a killed evaluation goes on from there.

    The caller holds the folder's lock. A line is a checksum, then JSON, and is used only if it has the same
    `key`, a digest of the model and the settings. One that a kill cut short fails its checksum.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._file, self._key = folder, folder / JOURNAL, key
        self._done: dict[str, list[Any]] = {}
        if JOURNAL in own_files(folder) and self._file.is_file():
            for line in self._file.read_bytes().splitlines():
                expected, _, content = line.partition(b" ")
                if checksum_of(content).encode() == expected:
                    record = json.loads(content)
                    if (record["format_version"], record["key"]) == (_JOURNAL_VERSION, key):
                        self._done[record["job"]] = record["results"]

    def get(self, job: str) -> list[Any] | None:
        return self._done.get(job)

    def add(self, job: str, results: list[Any]) -> None:
        claim(self._folder, self._file)
        record = {"format_version": _JOURNAL_VERSION, "key": self._key, "job": job, "results": results}
        content = json.dumps(record).encode()
        with naming(self._file), self._file.open("ab") as stream:
            stream.write(b"\n%s %s" % (checksum_of(content).encode(), content))
        self._done[job] = results

    def remove(self) -> None:
        remove_own(self._folder, self._file)


def _refuse_to_lose_scores(output: Path, origin: dict[str, Any]) -> None:
    """The model that they are of may be gone."""
    try:
        scored = read_sealed(output, "scores", "run eval again")["model"]
    except (InputError, DamagedError):
        return
    deciding = ("digest",) if "digest" in scored else ("name", "fingerprint")  # earlier releases kept none
    if any(scored.get(key) != origin.get(key) for key in deciding):
        raise InputError(
            f"{output}: holds the scores of another model, or of this one before it was changed; "
            "give another folder, or remove that one"
        )


def _settings(run: ScorerMap, config: EvalConfig) -> dict[str, Any]:
    """Two sets of scores are compared only if these are equal."""
    (resolved,) = run(Scorer.describe, [()])
    prompts = {"fewshot": config.fewshot, "chat_template": config.chat_template}
    return {**prompts, **resolved, "lm_eval": library_versions("lm-eval")["lm-eval"]}


@dataclass
class _Evaluation:
    """One model's work on all the tasks."""

    run: ScorerMap
    settings: dict[str, Any]
    journal: Journal

    def answer(self, exam: Exam) -> Outcomes:
        name, questions = exam.name, exam.questions
        # Longest first: batches need little padding, and a lack of memory shows at once.
        order = sorted(range(len(questions)), key=lambda index: -len(questions[index].requests[0][0]))
        through_lm_eval = self.settings["batch_size"] and (name in PAPER_TASKS or exam.mark)
        method = Scorer.answer_as_lm_eval if through_lm_eval else Scorer.answer
        done = self._in_jobs(method, [questions[index] for index in order], name, exam.digest)
        answers = dict(zip(order, done, strict=True))
        outcomes = []
        for index, question in enumerate(questions):
            values = answers[index]["loglikelihoods"]
            # A task that measures mutual information asks each choice a second time, with no prompt.
            prompted = sum(bool(prompt) for prompt, _ in question.requests)
            prediction = int(np.argmax(values[: prompted or None]))
            mark = exam.mark(question, values) if exam.mark else prediction == question.answer
            outcomes.append(
                {
                    "question": question.number,
                    "prompt_hash": hashlib.sha256(question.requests[0][0].encode()).hexdigest(),
                    "answer": question.answer,
                    "prediction": prediction,
                    "correct": bool(mark) if mark in (0, 1) else mark,
                    "loglikelihoods": values,
                    "truncated": answers[index]["truncated"],
                    **({"papers": question.papers} if question.papers else {}),
                }
            )
        _log_outcomes(name, outcomes)
        return outcomes

    def respond(self, exam: Exam) -> Outcomes:
        assert exam.grade
        requests = [question.requests[0] for question in exam.questions]
        done = self._in_jobs(Scorer.respond, requests, exam.name, exam.digest, exam.kind)
        outcomes = [
            {"question": asked.number, **exam.grade(asked, each["response"]), "truncated": each["truncated"]}
            for asked, each in zip(exam.questions, done, strict=True)
        ]
        if exam.kind != ROLLING:
            _log_outcomes(exam.name, outcomes)
        return outcomes

    def read(self, name: str, texts: list[Text], digest: str) -> Outcomes:
        done = self._in_jobs(Scorer.read_texts, [samples for _, samples in texts], name, digest)
        return [{"question": number, **each} for (number, _), each in zip(texts, done, strict=True)]

    def probe(self, probes: list[Probe], digest: str) -> Outcomes:
        pairs = list(itertools.chain.from_iterable(probe.pairs for probe in probes))
        readings = iter(self._in_jobs(Scorer.read_pairs, pairs, PAIR_PROBES, digest))
        return [
            {
                "question": index,
                "papers": probe.papers,
                **{
                    context: {"similarity": similarity, **next(readings)}
                    for context, similarity in zip(CONTEXTS, probe.similarities, strict=True)
                },
            }
            for index, probe in enumerate(probes)
        ]

    def rank(self, rankings: Rankings, digest: str) -> Outcomes:
        texts = [(query.text, query.candidate_texts) for query in rankings.queries]
        done = self._in_jobs(Scorer.candidate_odds, texts, RANKING, digest, rankings.template, size=1)
        if cut := sum(each["cut"] for each in done):
            log.warning("%s: %d pairs were cut to fit the model's context", RANKING, cut)
        return [{**query.known, **each} for query, each in zip(rankings.queries, done, strict=True)]

    def _in_jobs(
        self,
        method: Callable[..., Any],
        items: Sequence[Any],
        task: str,
        digest: str,
        *given: Any,
        size: int | None = None,
    ) -> list[dict[str, Any]]:
        size = size or job_size(self.settings)
        jobs = {
            f"{task} {digest} {start}": items[start : start + size] for start in range(0, len(items), size)
        }
        due = {job: part for job, part in jobs.items() if self.journal.get(job) is None}
        if earlier := len(items) - sum(map(len, due.values())):
            log.info("%s: %d of %d were scored before the last stop", task, earlier, len(items))
        with progress(task, len(items), earlier) as advance:
            for job, done in zip(
                due, self.run(method, [(*given, part) for part in due.values()]), strict=True
            ):
                require_finite((value for each in done for value in each.figures), task)
                self.journal.add(job, [dataclasses.asdict(each) for each in done])
                advance(len(done))
        return [result for job in jobs for result in self.journal.get(job) or ()]


def _log_outcomes(task: str, outcomes: Outcomes) -> None:
    log.info("%s: %g of %d right", task, sum(row["correct"] for row in outcomes), len(outcomes))
    if truncated := sum(row["truncated"] for row in outcomes):
        log.warning(
            "%s: %d prompts were longer than the model's context, and lost their start", task, truncated
        )
    if share := favourite_share(outcomes):
        log.warning("%s: the model gives the same answer to %.0f%% of the questions", task, 100 * share)
