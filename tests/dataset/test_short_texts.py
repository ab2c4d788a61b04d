"""Titles alone, `papers.max_words`, and where the labels' tokens lie."""

import re

import pytest

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import InputError, UnsupportedError
from tests.dataset import made, oracles


@pytest.mark.quick
def test_titles_alone_leave_out_papers_that_have_none(build, corpus, papers, byte_tokenizer):
    folder = build(template={"paper": "{title}"})
    titles = {id: paper["title"] for id, paper in papers.items() if paper["title"]}
    oracles.assert_exact(folder, byte_tokenizer, titles, oracles.edges_of(papers))
    assert Dataset.open(folder).manifest["filtered_papers"] == len(papers) - len(titles) > 0
    verify_dataset(folder, corpus, samples=None)


def test_a_corpus_with_no_titles_is_refused(build, papers, tmp_path):
    corpus = made.write_corpus(tmp_path / "in", {id: {**paper, "title": ""} for id, paper in papers.items()})
    with pytest.raises(InputError, match=r"0 papers .* have a title"):
        build(corpus, template={"paper": "{title}"})


@pytest.mark.parametrize("words", [1, 3, 20])
def test_max_words_cuts_every_arm_alike(build, corpus, papers, byte_tokenizer, words):
    template = {"paper": "{title}\n{abstract}"}
    build(template=template)  # the cache then holds the whole texts
    folder = build(template=template, papers={"max_words": words})
    first_words = re.compile(rf"\S+(\s+\S+){{0,{words - 1}}}", re.ASCII)
    texts = {id: first_words.search("{title}\n{abstract}".format(**paper))[0] for id, paper in papers.items()}
    oracles.assert_exact(folder, byte_tokenizer, texts, oracles.edges_of(papers))
    held = oracles.read_table(folder, "heldout/papers")
    assert held and all(paper["text"] == texts[paper["id"]] for paper in held)
    verify_dataset(folder, corpus, samples=None)


@pytest.mark.parametrize("pair", [oracles.PAIR, "{first} | {second} So: {label}"])
def test_label_spans_hold_the_label_and_nothing_else(build, any_tokenizer, pair):
    template = {"pair": pair, "linked_reverse": "Backwards."}
    folder = build(tokenizer=any_tokenizer, pairs=100, template=template)
    dataset, decode = Dataset.open(folder), oracles.decoder(any_tokenizer)
    for arm, heldout in (("aware", False), ("heldout/aware", True)):
        samples, spans = oracles.read_samples(folder, arm), dataset.label_spans("aware", heldout)
        found = [
            decode(ids[start:stop]).lstrip() for ids, [(start, stop)] in zip(samples, spans, strict=True)
        ]
        assert found == [row["label"] for row in oracles.read_table(folder, arm)]
    assert dataset.label_spans("unaware").shape == (200, 0, 2)


@pytest.mark.parametrize(
    ("size", "row_tokens", "further"),
    [(4, 200, "\nThen: {next}\n{label}"), (3, 4096, "\n{next} So: {label}")],
)
def test_each_label_of_a_chain_has_its_span(build, corpus, any_tokenizer, size, row_tokens, further):
    template = {"further": further, "linked_reverse": "Backwards"}
    folder = build(
        tokenizer=any_tokenizer, pairs=60, papers_per_sample=size, row_tokens=row_tokens, template=template
    )
    decode, spans = oracles.decoder(any_tokenizer), Dataset.open(folder).label_spans("aware")
    assert spans.shape == (60, size - 1, 2) and (spans[:, 1:, 0] > spans[:, :-1, 1]).all()
    samples, rows = oracles.read_samples(folder, "aware"), oracles.read_table(folder, "aware")
    for ids, places, row in zip(samples, spans, rows, strict=True):
        for start, stop in places:
            assert decode(ids[start:stop]).strip() == row["label"]
            assert row["label"] not in decode(ids[start + 1 : stop]) + "|" + decode(ids[start : stop - 1])
    verify_dataset(folder, corpus, samples=None)


@pytest.mark.parametrize(
    "settings",
    [
        {"template": {"pair": "{first} {second}{label}"}},
        {"template": {"further": "|{next} {label}"}, "papers_per_sample": 3},
    ],
)
def test_a_label_that_touches_the_text_has_no_span(build, settings):
    with pytest.raises(UnsupportedError, match="a space or a line break"):
        Dataset.open(build(**settings)).label_spans("aware")


def test_spans_are_read_without_the_tokenizer(build):
    folder = build()
    (folder / "tokenizer.json").unlink()
    assert Dataset.open(folder).label_spans("aware").shape == (400, 1, 2)
