"""A query is read once for all its candidates, and the log-odds are those of the separate whole pairs."""

import os
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cite_megatron.dataset.template import Template
from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.scorer import Scorer
from tests.evaluate.test_choices import changed
from tests.train.tiny import FAMILIES, UNLIKE_LLAMA, write_tiny_model, write_tiny_tokenizer

WORDS = ["protein", "levels", "in", "mice.", "gene", "risk", "é", "the", "<|endoftext|>", "paper:"]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.1, 1.5, 2.0],
    "long_factor": [1.1, 3.0, 9.0, 40.0],
    "original_max_position_embeddings": 40,
}


def texts(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 14))) for _ in range(count)]


def whole_pairs(model, template, query, candidates):
    """By transformers alone, from the first token in which the two labelled texts differ."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)

    @torch.no_grad()
    def likelihoods(ids):
        logits = network(torch.tensor([ids[:-1]])).logits[0]
        return logits.double().log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    for candidate in candidates:
        linked, unlinked = (
            tokenizer.encode(
                template.pair.format(first=query, second=candidate, label=label), split_special_tokens=True
            )
            for label in (template.linked, template.unlinked)
        )
        same = len(os.path.commonprefix([linked, unlinked])) - 1
        yield float(likelihoods(linked)[same:].sum() - likelihoods(unlinked)[same:].sum())


def check(model, template=None, query="gene levels in mice.", candidates=None, **settings):
    template, candidates = template or Template(), candidates or texts(9)
    scorer = Scorer(str(model), EvalConfig(**settings), "cpu")
    (ranked,) = scorer.candidate_odds(template, [(query, candidates)])
    assert ranked.log_odds == pytest.approx([*whole_pairs(model, template, query, candidates)], abs=2e-4)
    assert ranked.cut == 0


@pytest.mark.parametrize("family", [*FAMILIES, *UNLIKE_LLAMA, "gemma3"])
def test_every_family_gives_the_odds_of_the_whole_pairs(family, tmp_path):
    """Their windows are shorter than a pair."""
    check(write_tiny_model(tmp_path, family), batch_tokens=500)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": LONGROPE}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40, "sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ],
)
def test_pairs_on_both_sides_of_longropes_switch_and_unusual_windows(family, settings, tmp_path):
    model = write_tiny_model(tmp_path, family, **settings)
    candidates = ["risk" + "!" * count for count in range(24)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    lengths = [len(tokenizer.encode(Template().sample("a", each, Template.linked))) for each in candidates]
    assert min(lengths) < 36 < 44 < max(lengths)
    check(model, query="a", candidates=candidates)


def test_a_model_with_a_recurrent_state_is_asked_the_slow_way(tmp_path):
    config = AutoConfig.for_model("mamba", vocab_size=389, hidden_size=16, num_hidden_layers=1, state_size=4)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    check(write_tiny_tokenizer(tmp_path), candidates=texts(3))


@pytest.mark.quick
def test_tokens_may_span_the_start_and_the_end_of_a_candidate(model, tmp_path):
    added = ["paper: gene", ": the", ".\nOne", "risk\nThe two", "mice.\nThe second paper: in"]
    candidates = ["gene risk", "the mice.", "in mice.", "risk", "risk", *texts(4)]
    check(changed(model, tmp_path / "odd", added=added), candidates=candidates)


@pytest.mark.parametrize(
    "template",
    [
        Template(linked="The first cites the second.", linked_reverse="The second cites the first."),
        Template(pair="{first}{second}{label}", linked="a", unlinked="b"),
        Template(linked="cited", unlinked="cited not"),
    ],
)
@pytest.mark.parametrize("count", [1, 4])
def test_any_labels_and_a_lone_candidate(template, count, model):
    check(model, template, "a", texts(count), batch_tokens=1)


@pytest.mark.quick
def test_the_query_is_read_once_and_each_candidate_once_with_logits_only_for_the_labels(model):
    scorer, template, passes = Scorer(str(model), EvalConfig(), "cpu"), Template(), []
    scorer._lm.model.register_forward_hook(
        lambda _, inputs, output: passes.append((inputs[0].numel(), output.logits.shape[:2].numel()))
    )
    query, candidates = " ".join(texts(3)), [f"{digit} gene risk" for digit in "0123456789"]
    scorer.candidate_odds(template, [(query, candidates)])
    encode = AutoTokenizer.from_pretrained(model)
    start, context = (
        len(encode.encode(text, split_special_tokens=True))
        for text in (f"The first paper: {query}\nThe second paper: ", template.context(query, candidates[0]))
    )
    labels = len(encode.encode(template.linked)) + len(encode.encode(template.unlinked))
    assert passes == [(start, 1), (10 * (context - start + labels - 2), 10 * (labels - 1))]


def test_a_pair_too_long_for_the_context_is_cut_as_a_lone_pair_is(tmp_path):
    model = write_tiny_model(tmp_path, "qwen2", max_position_embeddings=100)
    scorer, query, candidates = Scorer(str(model), EvalConfig(), "cpu"), "gene " * 12, ["risk", "mice " * 99]
    (ranked,) = scorer.candidate_odds(Template(), [(query, candidates)])
    alone = scorer.link_odds(Template(), [(query, each) for each in candidates])
    assert (ranked.cut, [cut for _, cut in alone]) == (1, [False, True])
    assert ranked.log_odds == pytest.approx([odds for odds, _ in alone], abs=2e-4)
