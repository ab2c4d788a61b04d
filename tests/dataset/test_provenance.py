"""A dataset's provenance changes when its content can, and only then."""

import pytest

from cite_megatron.dataset.config import BuildConfig, build_provenance
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.folders import digests as provenance
from cite_megatron.settings import from_dict

pytestmark = pytest.mark.quick


def key(corpus="c", tokenizer_fingerprint="t", **settings):
    config = from_dict(BuildConfig, {"tokenizer": "model", "pairs": 400, **settings})
    return build_provenance(config, corpus, tokenizer_fingerprint).key


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"matching": {"searches": 9}}, False),
        ({"pairs": "0.4k", "seed": 0}, False),
        ({"seed": 1}, True),
        ({"negatives": "matched"}, True),
        ({"template": {"paper": "{title} {abstract}"}}, True),
    ],
)
def test_the_key_changes_exactly_when_the_files_do(build, settings, changes):
    before, after = (Dataset.open(build(**each)).fingerprint for each in ({}, settings))
    assert (key(**settings) != key(), after != before) == (changes, changes)


def test_inputs_count_by_content(tmp_path):
    for name, content in {"a": "1", "b": "1", "c": "2"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = (key(exclude=[tmp_path / name]) for name in "abc")
    assert a == b != c
    assert key(tokenizer="elsewhere", cache="elsewhere") == key()
    assert len({key(), key(corpus="other"), key(tokenizer_fingerprint="other")}) == 3


def test_another_fast_tokenizer_finds_no_cached_tokens(build, tmp_path, monkeypatch):
    cache, before = tmp_path / "cache", key()
    build(cache=cache)
    build(cache=cache)
    assert len(list((cache / "tokens").iterdir())) == 1
    installed = provenance.version
    monkeypatch.setattr(provenance, "version", lambda name: "9" if name == "gigatoken" else installed(name))
    build(cache=cache)
    assert len(list((cache / "tokens").iterdir())) == 2
    assert key() != before
