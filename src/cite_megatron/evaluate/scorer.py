"""Holds a Hugging Face model on a device, and scores questions and pairs with it. Several devices each get a
process with a whole copy."""

import bisect
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from cite_megatron.dataset.template import Template
from cite_megatron.dataset.tokens.chat import Sample
from cite_megatron.errors import InputError, UnsupportedError, one_line
from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder, Encoded, unloadable
from cite_megatron.evaluate.likelihoods import Ending, Likelihoods
from cite_megatron.evaluate.probes import PairText
from cite_megatron.evaluate.tasks import GENERATING, ROLLING, Question, quiet_lm_eval
from cite_megatron.hardware import gpu_count, tf32_off
from cite_megatron.hub import fetch_model
from cite_megatron.pretrained.network import auto_class
from cite_megatron.settings import PositiveCount, checked
from cite_megatron.workers import open_dedicated

# Calls a method of Scorer with each tuple of arguments, and yields the results in order.
ScorerMap = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterator[Any]]

_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json", "adapter_*")
_BATCHES_IN_A_JOB = 4
_WINDOW_TOKENS = 4096  # of a longer text, the logits of one pass would not fit the memory
_ITEMS_IN_A_JOB = 256  # when batches are by tokens


@dataclass(frozen=True)
class Answered:
    loglikelihoods: list[float]  # one for each choice
    truncated: bool  # the start of the prompt did not fit the model's context

    @property
    def figures(self) -> list[float]:
        return self.loglikelihoods


@dataclass(frozen=True)
class PairReading:
    log_odds: float  # of a link against none
    loss: float  # on the second abstract, in nats a token
    tokens: int

    @property
    def figures(self) -> list[float]:
        return [self.log_odds, self.loss]


@dataclass(frozen=True)
class Ranked:
    log_odds: list[float]  # for each candidate
    cut: int  # how many of the pairs were shortened to fit the model's context

    @property
    def figures(self) -> list[float]:
        return self.log_odds


@dataclass(frozen=True)
class Responded:
    response: Any  # as lm-eval gives it: a text, a log-likelihood, or one and whether it was the likeliest
    truncated: bool
    figures: list[float]


@dataclass(frozen=True)
class TextReading:
    loss: float  # in nats, summed over the tokens
    tokens: int

    @property
    def figures(self) -> list[float]:
        return [self.loss]


class Scorer:
    def __init__(self, model: str, config: EvalConfig, device: str) -> None:
        quiet_lm_eval()
        self._encoder = ChoiceEncoder(model, config.add_bos_token)
        self._batching = config.batching(on_gpu=device != "cpu")
        folder = fetch_model(model, _MODEL_FILES)
        transformers.logging.disable_progress_bar()
        _require_usable_adapter(model, folder)
        try:
            shape = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            network, loading = auto_class(shape).from_pretrained(
                folder,
                dtype=config.scoring_dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            self._lm = HFLM(
                network.to(device),
                backend="causal",
                tokenizer=self._encoder.tokenizer,
                batch_size=config.batch_size or 1,
                add_bos_token=config.add_bos_token,
            )
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # transformers, safetensors and the hub share no class
            raise unloadable(model, error) from None
        if missing := sorted(loading["missing_keys"]):  # transformers would fill them with random numbers
            raise InputError(f"{model}: the weights lack {missing[0]}; export or download it again")
        self._likelihoods = Likelihoods(network, self._lm.max_length, self._batching.get("batch_tokens"))

    def describe(self) -> dict[str, Any]:
        """What the settings came to for this model and device."""
        return {
            **self._batching,
            "dtype": str(self._lm.model.dtype).removeprefix("torch."),
            "add_bos_token": self._encoder.begin[:1] == [self._encoder.tokenizer.bos_token_id],
        }

    def answer(self, questions: Sequence[Question]) -> list[Answered]:
        """Reads a prompt once for all its choices, where lm-eval reads it again for each long one."""
        encoded = self._encode(questions)
        groups = [
            [Ending(each.prompt + each.choice, len(each.choice)) for each in choices] for choices in encoded
        ]
        found = self._likelihoods.of(groups)
        return self._answered(encoded, (float(tail.sum()) for tails in found for tail in tails))

    def answer_as_lm_eval(self, questions: Sequence[Question]) -> list[Answered]:
        """Through lm-eval's own batching and arithmetic, so that the scores equal its to the last digit."""
        encoded = self._encode(questions)
        requests = [(None, each.prompt, each.choice) for choices in encoded for each in choices]
        self._likelihoods.require_fit(max(len(choice) for _, _, choice in requests))
        found = self._lm._loglikelihood_tokens(requests, disable_tqdm=True)
        return self._answered(encoded, (value for value, _ in found))

    def respond(self, kind: str, requests: Sequence[tuple[Any, ...]]) -> list[Responded]:
        """lm-eval does it all. `kind` is one of its output types other than multiple choice."""
        lm = self._lm
        torch.manual_seed(0)  # for the few tasks that sample
        try:
            responses = getattr(lm, kind)(
                [Instance(kind, {}, each, 0) for each in requests], disable_tqdm=True
            )
        except AssertionError as error:  # lm-eval's way to say that an answer cannot fit the context
            raise InputError(
                f"lm-eval cannot ask this model ({one_line(error)}); choose other tasks"
            ) from None
        found = []
        for (text, *rest), response in zip(requests, responses, strict=True):
            if kind == ROLLING:
                found.append(Responded(response, False, [response]))
            elif kind == GENERATING:
                room = lm.max_length - normalize_gen_kwargs(rest[0], lm.max_gen_toks)["max_gen_toks"]
                found.append(Responded(response, len(lm.tok_encode(text)) > room, []))
            else:
                cut = self._likelihoods.overflows(lm.tok_encode(text + rest[0]))
                found.append(Responded(response, cut, [response[0]]))
        return found

    def read_texts(self, texts: Sequence[list[Sample]]) -> list[TextReading]:
        window = min(self._lm.max_length, _WINDOW_TOKENS)
        pieces = [[each for sample in samples for each in _windows(sample, window)] for samples in texts]
        found = iter(self._likelihoods.of([[each] for own in pieces for each in own]))
        return [
            TextReading(-sum(float(next(found)[0].sum()) for _ in own), sum(each.scored for each in own))
            for own in pieces
        ]

    def read_pairs(self, pairs: Sequence[PairText]) -> list[PairReading]:
        """One pass over a pair gives both its second abstract's loss and its labels' likelihoods."""
        groups, lengths = [], []
        for pair in pairs:
            encoded = [self._encoder.with_spans(text, *pair.second_span) for text in pair.labelled_texts]
            start, stop = encoded[0][1]
            groups.append([Ending(tokens, len(tokens) - start) for tokens, _ in encoded])
            lengths.append(stop - start)
        return [
            PairReading(_log_odds(tails), -float(tails[0][:length].mean()), length)
            for length, tails in zip(lengths, self._likelihoods.of(groups), strict=True)
        ]

    def link_odds(self, template: Template, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """Only the log-odds, and whether the pair had to be shortened to fit the model's context."""
        fitted = [self._fitted(template, *pair) for pair in pairs]
        found = self._likelihoods.of([labels for labels, _ in fitted])
        return [(_log_odds(tails), cut) for tails, (_, cut) in zip(found, fitted, strict=True)]

    def candidate_odds(
        self, template: Template, queries: Sequence[tuple[str, Sequence[str]]]
    ) -> list[Ranked]:
        """The log-odds that each query cites each of its candidates. A query is read once for them all."""
        template, ranked = replace(template, linked_reverse=None), []
        for query, candidates in queries:
            fitted = [self._fitted(template, query, candidate) for candidate in candidates]
            found = self._likelihoods.of_branches([labels for labels, _ in fitted])
            ranked.append(Ranked(list(map(_log_odds, found)), sum(cut for _, cut in fitted)))
        return ranked

    def _fitted(self, template: Template, first: str, second: str) -> tuple[list[Ending], bool]:
        """The pair with each label, from where those differ. As in training, the longer text is cut first."""

        def endings(characters: int | None) -> list[Ending]:
            pair = PairText.of(template, first[:characters].rstrip(), second[:characters].rstrip())
            sequences = [self._encoder.with_spans(text)[0] for text in pair.labelled_texts]
            shared = len(os.path.commonprefix([tokens[:-1] for tokens in sequences]))
            return [Ending(tokens, len(tokens) - shared) for tokens in sequences]

        def overflows(labels: list[Ending]) -> bool:
            return any(self._likelihoods.overflows(tokens) for tokens, _ in labels)

        if not overflows(whole := endings(None)):
            return whole, False
        lengths = range(1, max(len(first), len(second)))
        if not (kept := bisect.bisect_left(lengths, True, key=lambda length: overflows(endings(length)))):
            raise InputError(
                "the template alone fills the model's context; give a model that was trained on it"
            )
        return endings(kept), True

    def _encode(self, questions: Sequence[Question]) -> list[list[Encoded]]:
        return [self._encoder.choices(question.requests, question.chat) for question in questions]

    def _answered(self, encoded: list[list[Encoded]], values: Iterator[float]) -> list[Answered]:
        return [
            Answered(
                [next(values) for _ in choices],
                any(self._likelihoods.overflows(each.prompt + each.choice) for each in choices),
            )
            for choices in encoded
        ]


def _require_usable_adapter(model: str, folder: Path) -> None:
    """Without PEFT, transformers drops an adapter. A base that it fetched would be in no fingerprint."""
    if not (folder / "adapter_config.json").exists():
        return
    if not (folder / "config.json").exists():
        raise InputError(
            f"{model}: has an adapter whose base model lies elsewhere; merge them, or put both in one folder"
        )
    if not transformers.utils.is_peft_available():
        raise UnsupportedError(f"{model}: holds an adapter; run `pip install peft` to apply it, or remove it")


def _windows(sample: Sample, window: int) -> Iterator[Ending]:
    """Each token is scored once. A short last piece reads back as far as the window goes, as in lm-eval."""
    tokens, first = sample
    for start in range(first, len(tokens), window):
        stop = min(start + window, len(tokens))
        yield Ending(tokens[max(0, stop - 1 - window) : stop], stop - start)


def _log_odds(tails: list[torch.Tensor]) -> float:
    """The unlinked label is the last. All that the texts share cancels in the difference."""
    totals = torch.stack([tail.sum() for tail in tails])
    return float(totals[:-1].logsumexp(0) - totals[-1])


def job_size(settings: Mapping[str, Any]) -> int:
    """Jobs are cut alike for any number of workers, since a batch's padding moves the last digits."""
    return _BATCHES_IN_A_JOB * settings["batch_size"] if settings["batch_size"] else _ITEMS_IN_A_JOB


def require_finite(values: Iterable[float], what: str) -> None:
    if not all(map(math.isfinite, values)):
        raise InputError(
            f"{what}: the model gives likelihoods that are not finite; its weights are damaged, "
            "or overflow in the dtype that you gave"
        )


def choose_devices(workers: int | None) -> list[str]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UnsupportedError("scoring uses every visible GPU by itself; start it once, without torchrun")
    gpus = gpu_count()
    count = checked("workers", workers, PositiveCount | None) or gpus or 1
    return [f"cuda:{index % gpus}" if gpus else "cpu" for index in range(count)]


@contextmanager
def scorers(model: str, config: EvalConfig, devices: list[str]) -> Iterator[ScorerMap]:
    try:
        if len(devices) == 1:
            scorer = Scorer(model, config, devices[0])
            yield lambda method, jobs: (_in_full_precision(method, scorer, job) for job in jobs)
        else:
            threads = max(1, torch.get_num_threads() // len(devices))
            with open_dedicated(_take_device, [(device, threads) for device in devices]) as pool:
                yield lambda method, jobs: pool.map(functools.partial(_call, model, config, method), jobs)
    except torch.OutOfMemoryError:
        raise UnsupportedError(
            "the GPU ran out of memory; lower batch_tokens or batch_size, or use dtype=bfloat16"
        ) from None


_device = "cpu"  # of this worker process
_worker_scorer = functools.cache(Scorer)


def _take_device(device: str, threads: int) -> None:
    global _device
    _device = device
    if device != "cpu":
        torch.cuda.set_device(device)  # or every worker would also take memory on the first GPU
    torch.set_num_threads(threads)


def _call(model: str, config: EvalConfig, method: Callable[..., Any], job: tuple[Any, ...]) -> Any:
    return _in_full_precision(method, _worker_scorer(model, config, _device), job)


def _in_full_precision(method: Callable[..., Any], scorer: Scorer, job: tuple[Any, ...]) -> Any:
    """TF32 would round float32 weights as 16 bits do, and RoPE's angles in any dtype."""
    with tf32_off():
        return method(scorer, *job)
