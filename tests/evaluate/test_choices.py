"""A choice is scored on its own text, whatever the tokenizer does at its edges."""

import random
import shutil

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from cite_megatron.evaluate.config import EvalConfig
from cite_megatron.evaluate.encoding import ChoiceEncoder
from cite_megatron.evaluate.finetune import FinetuneConfig
from cite_megatron.evaluate.harness import evaluate_model
from cite_megatron.evaluate.scores import Scores
from tests.evaluate.made_tasks import load_questions
from tests.evaluate.test_finetune import samples
from tests.train.tiny import END_OF_TEXT


def changed(model, folder, append_end=False, added=()):
    rules = Tokenizer.from_file(str(model / "tokenizer.json"))
    rules.add_tokens(list(added))
    if append_end:
        rules.post_processor = processors.TemplateProcessing(
            single=f"$A {END_OF_TEXT}", special_tokens=[(END_OF_TEXT, 0)]
        )
    rules.save(str(shutil.copytree(model, folder) / "tokenizer.json"))
    return folder


ODD_TOKENIZERS = [
    {"append_end": True},
    {"added": [": C"]},
    {"added": ["Answer: A", ": B"], "append_end": True},
]


@pytest.mark.quick
@pytest.mark.parametrize("batch_tokens", [None, 2000])
@pytest.mark.parametrize("change", ODD_TOKENIZERS, ids=str)
def test_an_odd_tokenizer_gives_lm_evals_scores_for_the_plain_one(
    change, batch_tokens, model, task_data, tmp_path
):
    config = EvalConfig(tasks=("medmcqa",), task_data=str(task_data), fewshot=0, batch_tokens=batch_tokens)
    evaluate_model(changed(model, tmp_path / "odd", **change), tmp_path / "scores", config)
    requests = [pair for question in load_questions("medmcqa", config) for pair in question.requests]
    instances = [Instance("loglikelihood", {}, pair, 0) for pair in requests]
    expected = [value for value, _ in HFLM(str(model), device="cpu").loglikelihood(instances, True)]
    scores = Scores.open(tmp_path / "scores")
    found = [value for row in scores.outcomes["medmcqa"] for value in row["loglikelihoods"]]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("change", ODD_TOKENIZERS, ids=str)
def test_fine_tuning_puts_its_loss_on_the_choices_own_text(change, model, task_data, tmp_path):
    config = FinetuneConfig(tasks=("medmcqa",), task_data=str(task_data))
    assert sorted(samples(changed(model, tmp_path / "odd", **change), config)) == sorted(
        samples(model, config)
    )


def test_the_tokens_spell_the_prompt_and_the_choice_under_any_added_tokens(model, tmp_path):
    draw = random.Random(0)

    def text(most):
        return "".join(draw.choices("ab: \n", k=draw.randint(0, most))) + draw.choice("ab:")

    odd = changed(model, tmp_path / "odd", True, {text(2) + text(1) for _ in range(30)})
    requests = [(text(6), text(4)) for _ in range(500)]
    decode = AutoTokenizer.from_pretrained(odd).decode
    encoded = ChoiceEncoder(odd).choices(requests)
    assert [(decode(each.prompt), decode(each.choice)) for each in encoded] == requests


@pytest.mark.parametrize("family", ["Llama-3.2-3B-Instruct", "Phi-3.5-mini-instruct"])
def test_real_tokenizers_add_no_space_to_a_choice_that_joins_the_prompts_last_word(family, real_data):
    encoder = ChoiceEncoder(real_data / "models" / family)
    for prompt, choice in (("The pro", "tein"), ("It is so.", "\n\nYes"), ("Answer:", " yes")):
        ((before, own),) = encoder.choices([(prompt, choice)])
        assert encoder.tokenizer.decode(before, skip_special_tokens=True) == prompt
        assert encoder.tokenizer.decode(before + own, skip_special_tokens=True) == prompt + choice
