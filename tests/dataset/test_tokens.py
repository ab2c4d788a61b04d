"""Every sample has the ids of its whole text, by the tokenizer's own library."""

import json
import unicodedata
from collections import Counter

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from cite_megatron.corpus.ingest import ingest
from cite_megatron.dataset.template import Template
from cite_megatron.dataset.tokens.composer import Composer
from cite_megatron.dataset.tokens.encoder import Encoder
from cite_megatron.dataset.tokens.tokenizer import load_tokenizer, tokenizer_fingerprint
from cite_megatron.errors import CiteMegatronError
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.dataset import made, oracles


def encoding_of(folder):
    return json.loads((folder / "manifest.json").read_text())["encoding"]


@pytest.mark.parametrize("row_tokens", [4096, 72])
def test_spliced_samples_equal_whole_ones(build, papers, any_tokenizer, row_tokens):
    folder = build(tokenizer=any_tokenizer, row_tokens=row_tokens)
    assert encoding_of(folder) == {"fast_library": True, "spliced": True}
    oracles.assert_exact(folder, any_tokenizer, oracles.abstracts_of(papers), oracles.edges_of(papers))


_characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0")
_words = st.lists(st.sampled_from([*made.AWKWARD, "the", "a", "tau."]) | st.text(_characters, max_size=3))
_texts = _words.map(lambda words: " ".join(["", *words][-5:])).map(lambda text: " ".join(text.split()) or "?")
_glue = st.lists(st.sampled_from([" ", "\n", ":", ".", "A", "and b", "é", "'s", "1", "\t"]), max_size=4).map(
    "".join
)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_texts, min_size=24, max_size=24), st.tuples(_glue, _glue, _glue))
@example([f"{word} x {word}" for word in made.AWKWARD], ("", "", ""))
@example([f"{word} {word}" for word in made.AWKWARD], (" ", "  ", " \n "))
def test_any_text_in_any_template(build, any_tokenizer, tmp_path, texts, glue):
    ids = [str(number + 1) for number in range(len(texts))]
    listed = {id: {"abstract": text, "references": ids[:3]} for id, text in zip(ids, texts, strict=True)}
    corpus = made.write_corpus(tmp_path / "papers", listed)
    pair = "{first}".join([glue[0], glue[1] + "{second}" + glue[2] + "{label}"])
    folder = build(corpus, tokenizer=any_tokenizer, pairs=100, heldout_pairs=0, template={"pair": pair})
    stored = oracles.corpus_texts(corpus)
    wholes = [
        pair.format(first=stored[row["first"]], second=stored[row["second"]], label=row["label"])
        for row in oracles.read_table(folder, "aware")
    ]
    assert encoding_of(folder)["spliced"]
    assert oracles.read_samples(folder, "aware") == oracles.whole_sample_encoder(any_tokenizer)(wholes)


def test_text_that_spells_a_special_token_stays_text(build, papers, any_tokenizer):
    folder = build(tokenizer=any_tokenizer)
    facts = json.loads((folder / "manifest.json").read_text())["tokenizer"]
    spelled = [papers[id]["abstract"] for id in oracles.papers_in(folder, "aware")]
    assert all(any(special in text for text in spelled) for special in facts["specials"].values())
    for sample in oracles.read_samples(folder, "aware"):
        assert not {facts["end_id"], *facts["begin_ids"]} & set(sample[len(facts["begin_ids"]) : -1])


@pytest.mark.parametrize(
    ("name", "begin", "end"),
    [("Llama-3.2-3B-Instruct", [128000], 128001), ("Phi-3.5-mini-instruct", [], 32000)],
)
def test_instruct_models_end_a_text_and_not_a_turn(real_data, name, begin, end):
    tokenizer = load_tokenizer(real_data / "models" / name)
    assert (tokenizer.begin_ids, tokenizer.end_id) == (begin, end)


def test_labels_agree_with_lxml(build, byte_tokenizer, tmp_path):
    files = write_synthetic_pubmed(tmp_path / "xml", 300, papers_per_file=100)
    ingest(files, tmp_path / "corpus", workers=1)
    texts = oracles.corpus_texts(tmp_path / "corpus")
    oracles.assert_exact(build(tmp_path / "xml"), byte_tokenizer, texts, oracles.edges_by_lxml(files))


@pytest.fixture(scope="module")
def real_corpus(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    ingest(real_data / "alzheimer", folder, workers=1)
    return folder, oracles.corpus_texts(folder), oracles.edges_by_lxml((real_data / "alzheimer").iterdir())


def test_real_samples_and_labels(build, real_corpus, any_tokenizer):
    corpus, texts, edges = real_corpus
    folder = build(corpus, tokenizer=any_tokenizer, pairs=1000, row_tokens=1024)
    assert encoding_of(folder) == {"fast_library": True, "spliced": True}
    oracles.assert_exact(folder, any_tokenizer, texts, edges)
    aware, unaware = (
        Counter(text for row in oracles.read_table(folder, arm) for text in oracles.texts_of(row, texts))
        for arm in ("aware", "unaware")
    )
    assert aware == unaware


@pytest.fixture(scope="module")
def every_real_abstract(real_data, real_corpus, tmp_path_factory):
    files = [*real_data.glob("pubmed_xml/*.xml*"), *real_data.glob("formats/[mo]*/*")]
    folder = tmp_path_factory.mktemp("others")
    ingest([*files, *real_data.glob("formats/pmc_jats/*")], folder, keep_retracted=True, workers=1)
    return [*real_corpus[1].values(), *oracles.corpus_texts(folder).values()]


def test_the_fast_library_on_every_real_abstract(every_real_abstract, any_tokenizer):
    encoder = Encoder.fastest(load_tokenizer(any_tokenizer))
    assert encoder.fast
    assert len(every_real_abstract) > 4000
    right = oracles.whole_sample_encoder(any_tokenizer)(every_real_abstract)
    assert encoder.sample_ids(every_real_abstract) == right


@pytest.mark.parametrize(
    "options",
    [
        {"by_word": False},
        {"added": ["tau and amyloid"]},  # too rare for a spot check to meet
        {"added": [AddedToken("naïve", rstrip=True)]},
    ],
)
def test_a_tokenizer_that_joins_words_takes_the_slow_way(build, papers, tmp_path, caplog, options):
    tokenizer = made.write_byte_tokenizer(tmp_path / "tokenizer", **options)
    folder = build(tokenizer=tokenizer, row_tokens=96)
    assert not encoding_of(folder)["spliced"]
    assert "each sample is tokenised whole" in caplog.text
    oracles.assert_exact(folder, tokenizer, oracles.abstracts_of(papers), oracles.edges_of(papers))


def test_a_normaliser_and_plain_added_tokens_are_spliced_exactly(build, papers, tmp_path):
    """As Qwen has them."""
    tokenizer = made.write_byte_tokenizer(tmp_path / "tokenizer", added=["<|user|>"])
    rules = json.loads((tokenizer / "tokenizer.json").read_text())
    (tokenizer / "tokenizer.json").write_text(json.dumps({**rules, "normalizer": {"type": "NFC"}}))
    decomposed = {
        id: {**paper, "abstract": unicodedata.normalize("NFD", paper["abstract"])}
        for id, paper in papers.items()
    }
    folder = build(made.write_corpus(tmp_path / "papers", decomposed), tokenizer=tokenizer)
    assert encoding_of(folder) == {"fast_library": True, "spliced": True}
    oracles.assert_exact(folder, tokenizer, oracles.abstracts_of(decomposed), oracles.edges_of(papers))


def test_a_unigram_model_takes_the_slower_library(build, papers, tmp_path, caplog):
    model = made.write_sentencepiece(tmp_path / "model", model_type="unigram", hard_vocab_limit=False)
    plain = {
        id: {**paper, "abstract": "we measured tau in mice."[: 5 + int(id) % 19]}
        for id, paper in papers.items()
    }
    corpus = made.write_corpus(tmp_path / "papers", plain)
    folder = build(corpus, tokenizer=model)
    assert not encoding_of(folder)["fast_library"]
    assert "slower one is used" in caplog.text
    oracles.assert_exact(folder, model, oracles.corpus_texts(corpus), oracles.edges_of(plain))


@pytest.mark.parametrize("fault", ["fast_library", "spliced"])
def test_the_check_in_every_build_finds_a_planted_fault(
    build, papers, byte_tokenizer, tmp_path, monkeypatch, fault
):
    encode_fast, between = Encoder._encode_fast, Composer._between

    def wrong_ids(self, texts):
        bounds, tokens = encode_fast(self, texts)
        return bounds, tokens + (tokens % 10 == 1)

    if fault == "fast_library":
        monkeypatch.setattr(Encoder, "_encode_fast", wrong_ids)
    else:
        monkeypatch.setattr(Composer, "_between", lambda *arguments: between(*arguments)[::-1])
    folder = build(cache=str(tmp_path / "cache"))
    assert encoding_of(folder) == {"fast_library": True, "spliced": True, fault: False}
    oracles.assert_exact(folder, byte_tokenizer, oracles.abstracts_of(papers), oracles.edges_of(papers))


def test_the_fingerprint_follows_the_ids_and_not_the_files(byte_tokenizer, tmp_path):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(byte_tokenizer, model_max_length=7).save_pretrained(tmp_path / "saved")
    other = made.write_byte_tokenizer(tmp_path / "other", added=["brain"])
    assert tokenizer_fingerprint(tmp_path / "saved") == tokenizer_fingerprint(byte_tokenizer)
    assert tokenizer_fingerprint(other) != tokenizer_fingerprint(byte_tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"", "holds no tokenizer.json"),
        ("tokenizer.json", b'{"model": ', "cannot use this tokenizer"),
        ("tokenizer.model", b"\x80\x04\x95 not a model", "cannot use this tokenizer"),
    ],
)
def test_an_unusable_tokenizer_is_refused(build, tmp_path, name, content, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_bytes(content)
    with pytest.raises(CiteMegatronError, match=message):
        build(tokenizer=tmp_path / "model", output=tmp_path / "dataset")
    assert not (tmp_path / "dataset").exists()


def test_a_tokenizer_s_own_code_is_never_run(build, byte_tokenizer, tmp_path):
    folder = made.write_byte_tokenizer(tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config.update(tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CiteMegatronError, match="cannot use this tokenizer"):
        build(tokenizer=folder)
    assert not (tmp_path / "ran").exists()


def test_the_default_template_is_the_paper_s():
    assert Template().sample("A", "B", Template().label(True)) == (
        "The first paper: A\nThe second paper: B\nOne paper cites the other paper."
    )
