"""General text that `train` tokenises itself, and its held-out loss."""

import gzip
import json
import lzma
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset
from pytest import approx
from transformers import AutoTokenizer

from cite_megatron.dataset.tokens.chat import ChatEncoder
from cite_megatron.errors import InputError
from cite_megatron.run.blend import blend_fingerprint
from cite_megatron.run.config import Blend
from cite_megatron.train.loop import train_model
from tests.train.oracles import curve, reference_model, summed_loss
from tests.train.work import planned

_WORDS = ["the", "cell", "naïve", "<|endoftext|>", "脳", "12", "\n"]
_RNG = random.Random(0)
TEXTS = [f"{number} {' '.join(_RNG.choices(_WORDS, k=3))}" for number in range(150)]


def write_lines(file, texts, column="text"):
    content = "".join(json.dumps({column: text}) + "\n" for text in texts).encode()
    file.write_bytes(gzip.compress(content) if file.suffix == ".gz" else content)
    return str(file)


def documents(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[number].tolist() for number in range(len(dataset))]


@pytest.mark.parametrize("name", ["text.jsonl", "text.jsonl.gz", "text.parquet"])
def test_text_gets_the_ids_of_transformers(configure, models, tmp_path, name):
    texts = [*TEXTS, None, " "]
    if name.endswith("parquet"):
        pq.write_table(pa.table({"body": texts}), tmp_path / name)
    else:
        write_lines(tmp_path / name, texts, "body")
    [source] = planned(configure(tmp_path, blend=(Blend(str(tmp_path / name), 0.5, "body"),))).blend
    expected = AutoTokenizer.from_pretrained(models["llama"])(TEXTS, split_special_tokens=True).input_ids
    training, heldout = documents(source.prefix), documents(source.heldout_prefix)
    assert sorted(training + heldout) == sorted([*ids, 0] for ids in expected)
    assert 0 < len(heldout) < 10


def test_each_source_has_the_heldout_loss_that_transformers_finds(configure, models, tmp_path):
    parts = {"news": TEXTS[:75], "books": TEXTS[75:]}
    blend = tuple(Blend(write_lines(tmp_path / f"{name}.jsonl", texts), 0.2) for name, texts in parts.items())
    train_model(config := configure(tmp_path / "run", steps=1, blend=blend))
    model = reference_model(models["llama"])
    for source in planned(config).blend:
        held = documents(source.heldout_prefix)
        with torch.no_grad():
            expected = sum(summed_loss(model, ids) for ids in held) / sum(len(ids) - 1 for ids in held)
        before, after = curve(config, f"blend_loss/{source.name}")
        assert before == approx(expected.item(), abs=1e-4) and after != before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": \n', "line [23]: .*JSON"),
        ("Entry not found", "neither JSON objects nor Parquet"),
        ('{"body": "a"}\n', "line 1: has no 'text'; .*'body'"),
        ('{"text": "a"}\n\n{"text": ["b"]}\n', "line 3: 'text' is not valid text"),
        ("", "too little text"),
    ],
)
def test_unfit_text_is_refused_by_its_place(configure, tmp_path, content, message):
    (tmp_path / "text.jsonl").write_text(content)
    with pytest.raises(InputError, match=f"text.jsonl.*{message}"):
        planned(configure(tmp_path, blend=(Blend(str(tmp_path / "text.jsonl"), 0.5),)))


def stored(configure, path, **settings):
    """All the documents of a source, sorted."""
    config = configure(path.parent / "run", blend=(Blend(str(path), 0.5),), **settings)
    [source] = planned(config).blend
    return sorted(ids for part in (source.prefix, source.heldout_prefix) if part for ids in documents(part))


def test_every_file_of_a_folder_is_read_or_named(configure, tmp_path, caplog):
    general, elsewhere = tmp_path / "general", tmp_path / "elsewhere"
    general.mkdir(), elsewhere.mkdir()
    write_lines(general / "a.json", TEXTS[:50])
    write_lines(elsewhere / "b.NDJSON", TEXTS[50:100])
    (general / "linked").symlink_to(elsewhere)
    write_lines(packed := general / "c.jsonl.xz", TEXTS[100:])
    packed.write_bytes(lzma.compress(packed.read_bytes()))
    for name in ("README.md", "linked/.d.jsonl"):
        (general / name).write_text("other")
    write_lines(tmp_path / "whole.jsonl", TEXTS)
    with caplog.at_level("INFO", "cite_megatron"):
        assert stored(configure, general) == stored(configure, tmp_path / "whole.jsonl")
    assert f"not read: {general}/README.md, {general}/linked/.d.jsonl" in caplog.text
    (general / "e.txt").write_text("more")
    with pytest.raises(InputError, match="e.txt is no .jsonl or .parquet file"):
        stored(configure, general)
    (general / "d.jsonl").symlink_to("gone")
    with pytest.raises(InputError, match="d.jsonl is a broken link"):
        stored(configure, general)


def test_any_changed_token_of_a_megatron_dataset_changes_its_fingerprint(tmp_path):
    tokens, source = bytearray(8 << 20), Blend(str(tmp_path / "text"), 0.5)
    (tmp_path / "text.idx").write_bytes(b"index")
    (tmp_path / "text.bin").write_bytes(tokens)
    before, tokens[20_000] = blend_fingerprint(source), 1
    (tmp_path / "text.bin").write_bytes(tokens)
    assert blend_fingerprint(source) != before


def conversations(count, words=("the", "naïve", "脳", "12", "\n", " ", "<", "|>")):
    rng, roles = random.Random(0), ("system", "user", "assistant", "user", "assistant")
    return [
        [
            {"role": role, "content": " ".join(rng.choices(words, k=rng.randrange(5)))}
            for role in roles[n % 2 :]
        ]
        for n in range(count)
    ]


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.parquet"])
def test_conversations_go_through_the_model_s_own_template(configure, models, tmp_path, name):
    model, chats = shutil.copytree(models["llama"], tmp_path / "model"), conversations(60)
    chats[0][0]["name"] = "Ann"
    rows = [{"text": "spelled out", "messages": chat} for chat in chats]
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    else:
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    fingerprints = set()
    for turn in ("{{ m.role }}: {{ m.content }}", "{{ m.name }} {{ m.content }}"):
        template = f"{{% for m in messages %}}{turn}<|endoftext|>{{% endfor %}}"
        (model / "chat_template.jinja").write_text(template)
        expected = AutoTokenizer.from_pretrained(model).apply_chat_template(chats, return_dict=False)
        assert stored(configure, tmp_path / name, model=model) == sorted(expected)
        fingerprints.add(blend_fingerprint(Blend(str(tmp_path / name), 0.5), model))
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("template", "message", "cause"),
    [
        ("", {"role": "user", "content": "a"}, "no chat template"),
        ("{{ messages }}", {"from": "human", "value": "a"}, "each message needs text in `content`"),
        ("{{ raise_exception('take turns') }}", {"role": "user", "content": "a"}, "take turns"),
        ("nothing", {"role": "system", "content": "Be brief."}, "drops the system message"),
    ],
)
def test_an_unfit_conversation_is_refused_by_its_place(configure, models, tmp_path, template, message, cause):
    model = shutil.copytree(models["llama"], tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    write_lines(tmp_path / "chat.jsonl", [None, [message]], "messages")
    with pytest.raises(InputError, match=f"chat.jsonl, line 2: .*{cause}"):
        stored(configure, tmp_path / "chat.jsonl", model=model)


@pytest.mark.parametrize(
    ("name", "marker"), [("Llama-3.2-3B-Instruct", "<|eot_id|>"), ("Phi-3.5-mini-instruct", "<|end|>")]
)
def test_real_templates_keep_their_markers_and_a_message_its_text(real_data, name, marker):
    oracle, encoder = (
        load(real_data / "models" / name) for load in (AutoTokenizer.from_pretrained, ChatEncoder)
    )
    chats = conversations(200)
    spelled = [{"role": "user", "content": f"Is {marker} or </s> one token?"}]
    *found, ids = encoder.encode([encoder.render(chat, "here") for chat in [*chats, spelled]])
    options = {"date_string": "26 Jul 2024", "return_dict": False}
    assert found == oracle.apply_chat_template(chats, **options)
    plain = oracle.apply_chat_template([{"role": "user", "content": "a"}], **options)
    added = oracle.added_tokens_decoder
    assert [id for id in ids if id in added] == [id for id in plain if id in added]
    assert spelled[0]["content"] in oracle.decode(ids)
