"""`eval --text` and `finetune --conversations`, held to transformers' own loss and chat template."""

import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cite_megatron as cm
from benchmarks.training.tiny_models import tiny_config
from cite_megatron.evaluate.questions import read_texts
from cite_megatron.pretrained.network import auto_class
from cite_megatron.reading import UNNAMED, Reading
from cite_megatron.run.record import Run
from tests.evaluate.made_tasks import write_json_lines
from tests.train.tiny import write_tiny_model, write_tiny_tokenizer

TEXTS = ["The protein rose in mice.", "A gene, and <|endoftext|> as text. " * 4, "Risk fell."]
TEMPLATE = (
    "{% for each in messages %}{{ each.role }}:\n{{ each.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def conversation(*turns):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


CHATS = [conversation("Which gene?", "This one.", "Why?", "It rose in mice."), conversation("Hello", "Yes")]


@pytest.fixture(scope="module")
def chatting(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("chatting") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_json_lines(folder.parent / "chats.jsonl", [{"messages": each} for each in CHATS])
    return folder


@torch.no_grad()
def in_transformers(model, samples):
    """The mean loss, and the number of tokens that it is over."""
    network, total, count = AutoModelForCausalLM.from_pretrained(model), 0, 0
    for ids, start in samples:
        labels = torch.tensor([[-100] * start + ids[start:]])
        total += float(network(torch.tensor([ids]), labels=labels).loss) * (len(ids) - start)
        count += len(ids) - start
    return pytest.approx(total / count, abs=1e-5), count


def answers(model):
    write = AutoTokenizer.from_pretrained(model).apply_chat_template
    return [
        (write(chat[: at + 1])["input_ids"], len(write(chat[:at], add_generation_prompt=True)["input_ids"]))
        for chat in CHATS
        for at in range(1, len(chat), 2)
    ]


@pytest.mark.parametrize("batch_tokens", [None, 500])
def test_the_losses_are_those_of_transformers(batch_tokens, model, chatting, tmp_path):
    write_json_lines(tmp_path / "notes.jsonl", [{"text": text} for text in TEXTS])
    files = str(tmp_path / "notes.jsonl"), str(chatting.parent / "chats.jsonl")
    config = cm.EvalConfig(text=files, chat_template_from=str(chatting), batch_tokens=batch_tokens)
    results = cm.evaluate_model(model, tmp_path / "scores", config)
    plain = AutoTokenizer.from_pretrained(model)(TEXTS, split_special_tokens=True)["input_ids"]
    notes, chats = results["losses"]["loss/notes"], results["losses"]["loss/chats"]
    assert (notes["value"], notes["tokens"]) == in_transformers(model, [(ids, 1) for ids in plain])
    assert (chats["value"], chats["tokens"]) == in_transformers(model, answers(chatting))
    assert (notes["count"], chats["count"], results["tasks"]) == (3, 2, {})


def test_each_token_of_a_text_longer_than_the_context_is_scored_once(tmp_path):
    short = write_tiny_model(tmp_path / "short", max_position_embeddings=16)
    (tmp_path / "long.txt").write_text(
        text := "The protein rose in mice, and the risk fell. " * 5 + "So it was"
    )
    ids = AutoTokenizer.from_pretrained(short).encode(text)
    whole, rest = divmod(len(ids) - 1, 16)
    assert whole > 1 and rest
    windows = [(ids[16 * at : 16 * at + 17], 1) for at in range(whole)] + [(ids[-17:], 17 - rest)]
    config = cm.EvalConfig(text=(str(tmp_path / "long.txt"),))
    found = cm.evaluate_model(short, tmp_path / "scores", config)["losses"]["loss/long"]
    assert (found["value"], found["tokens"]) == in_transformers(short, windows)


def test_texts_may_be_saved_in_any_form(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffid;Text\r\n1;one, two\r\n2;\r\n3;three\r\n")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfone, two\r\n \r\n\r\nthree\r\n"))
    (tmp_path / "c.json").write_text(json.dumps([{"text": "one, two"}, {"text": None}, {"text": "three"}]))
    pq.write_table(pa.table({"text": ["one, two", "three"]}), tmp_path / "d.parquet")
    assert [[text for _, text in read_texts(file)] for file in tmp_path.iterdir()] == 4 * [
        ["one, two", "three"]
    ]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"body": "a"}, "line 1: has no `text` or `messages`"),
        ({"text": 7}, "line 1: is not text"),
        ({"text": " "}, "holds no text"),
        ({"text": "a"}, "no text has a second token"),
        ({"messages": "[]"}, "line 1: `messages` is not a list"),
        ({"messages": [{"from": "human"}]}, "line 1: .* each message needs"),
        ({"messages": conversation("Hello")}, "line 1: the assistant answers nothing"),
    ],
)
def test_a_faulty_file_is_refused(row, message, chatting, tmp_path):
    write_json_lines(tmp_path / "bad.jsonl", [row])
    with pytest.raises(cm.InputError, match=message):
        cm.evaluate_model(chatting, tmp_path / "scores", cm.EvalConfig(text=(str(tmp_path / "bad.jsonl"),)))


def test_fine_tuning_on_conversations_has_the_loss_of_the_answers_alone(chatting, tmp_path):
    config = cm.FinetuneConfig(conversations=str(chatting.parent / "chats.jsonl"), steps=1, log_to=())
    cm.finetune_model(chatting, tmp_path / "run", config)
    run = Run.open(tmp_path / "run")
    assert run.metrics()[-1]["loss"] == in_transformers(chatting, answers(chatting))[0]
    assert Reading.read(run.path / "start", run.start).unknown == (UNNAMED,)


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5", "nemotron_h", "mistral3"])
def test_a_model_without_tuned_layers_gets_transformers_likelihoods(model_type, outcomes, tmp_path):
    shape = tiny_config(model_type)
    (network := auto_class(shape).from_config(shape, dtype=torch.float32).eval()).save_pretrained(tmp_path)
    encode = AutoTokenizer.from_pretrained(write_tiny_tokenizer(tmp_path)).encode
    choices, prompts = (
        ["rose in mice", "fell", "did not change at all"],
        ["The protein", "A gene and its risk"],
    )
    asked = [{"prompt": prompt, "choices": choices, "answer": "fell"} for prompt in prompts]
    write_json_lines(tmp_path / "tasks/planted_stated.jsonl", asked)

    @torch.no_grad()
    def alone(prompt, choice):
        ids = torch.tensor(encode(f"{prompt} {choice}"))
        each = network(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return pytest.approx(float(each[len(encode(prompt)) - 1 :].sum()), abs=1e-3)

    for batch_tokens in (None, 500):
        config = cm.EvalConfig(
            tasks=("planted_stated",), task_data=str(tmp_path / "tasks"), batch_tokens=batch_tokens
        )
        cm.evaluate_model(tmp_path, tmp_path / "scores", config)
        found = [row["loglikelihoods"] for row in outcomes(tmp_path / "scores", "planted_stated")]
        assert found == [[alone(prompt, choice) for choice in choices] for prompt in prompts]
