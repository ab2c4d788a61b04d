"""The check of a build's ids, when Hugging Face's library runs in a process of its own."""

import json

import psutil
import pytest
from tokenizers import Tokenizer

from cite_megatron.dataset.tokens import reference
from cite_megatron.dataset.tokens.encoder import Encoder
from cite_megatron.dataset.tokens.tokenizer import load_tokenizer
from cite_megatron.errors import StoppedError
from tests.dataset import made, oracles


@pytest.fixture(autouse=True)
def always_apart(monkeypatch):
    monkeypatch.setattr(reference, "_APART_FROM_BYTES", 0)


@pytest.fixture
def tokenizer(byte_tokenizer):
    return load_tokenizer(byte_tokenizer)


def new_children(before):
    return {
        child
        for child in set(psutil.Process().children()) - set(before)
        if "tracker" not in str(child.cmdline())
    }


def test_any_text_reaches_the_process_whole_in_any_locale(tokenizer, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    texts = [*made.AWKWARD, "", "a\nb\r\n\u2028c", "\U0001f9e0 tau " * 50_000]
    library = Tokenizer.from_file(str(tokenizer.rules))
    before = psutil.Process().children()
    with tokenizer.reference.loading(workers=2) as asked:
        assert len(new_children(before)) == 1
        for some in (texts, [], texts[::-1]):
            assert asked.ids(some) == [library.encode(text).ids for text in some]
    assert not new_children(before)


def test_one_worker_starts_no_process(tokenizer):
    before = psutil.Process().children()
    with tokenizer.reference.loading(workers=1):
        assert not new_children(before)


def test_a_process_that_dies_is_an_error(tokenizer):
    before = psutil.Process().children()
    with (
        pytest.raises(StoppedError, match="fewer --workers"),
        tokenizer.reference.loading(workers=2) as asked,
    ):
        new_children(before).pop().kill()
        asked.ids(["tau"])


def test_the_process_finds_a_planted_fault(build, papers, byte_tokenizer, tmp_path, monkeypatch):
    encode_fast = Encoder._encode_fast

    def wrong_ids(self, texts):
        bounds, tokens = encode_fast(self, texts)
        return bounds, tokens + (tokens % 10 == 1)

    monkeypatch.setattr(Encoder, "_encode_fast", wrong_ids)
    folder = build(cache=str(tmp_path / "cache"), workers=2)
    encoding = json.loads((folder / "manifest.json").read_text())["encoding"]
    assert encoding == {"fast_library": False, "spliced": True}
    oracles.assert_exact(folder, byte_tokenizer, oracles.abstracts_of(papers), oracles.edges_of(papers))


def test_the_process_imports_nothing_from_the_working_folder(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("raise SystemExit('the script was imported')")
    monkeypatch.chdir(tmp_path)
    with tokenizer.reference.loading(workers=2) as asked:
        assert asked.ids(["tau"]) == [Tokenizer.from_file(str(tokenizer.rules)).encode("tau").ids]
