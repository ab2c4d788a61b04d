"""The arms beyond the paper's two, templates, and the passage form."""

import json
from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

from cite_megatron.corpus.ingest import ingest
from cite_megatron.dataset.template import Template
from cite_megatron.dataset.verify import verify_dataset
from cite_megatron.errors import CiteMegatronError
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.dataset import made, oracles

ARMS = ["aware", "unaware", "unlabelled", "topical"]


def assert_samples(folder, arm, tokenizer, write):
    wholes = [write(row) for row in oracles.read_table(folder, arm)]
    assert oracles.read_samples(folder, arm) == oracles.whole_sample_encoder(tokenizer)(wholes)


def test_the_arms_differ_in_the_template_alone(build, papers, byte_tokenizer):
    folder, texts = build(arms=ARMS, row_tokens=96), oracles.abstracts_of(papers)
    pairs = {
        arm: Counter(tuple(oracles.texts_of(row, texts)) for row in oracles.read_table(folder, arm))
        for arm in ARMS
    }
    assert pairs["unlabelled"] == pairs["aware"]
    assert pairs["unaware"] == Counter((text,) for pair in pairs["aware"].elements() for text in pair)
    bare = "The first paper: {}\nThe second paper: {}"
    assert_samples(
        folder, "unlabelled", byte_tokenizer, lambda row: bare.format(*oracles.texts_of(row, texts))
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"negatives": "matched"}, {"tokens": 30_000}, {"heldout_pairs": 1000}],
)
def test_an_arm_is_the_same_whichever_others_are_written(build, settings):
    together = oracles.contents(build(arms=ARMS, row_tokens=96, **settings))
    for arm in ARMS:
        alone = oracles.contents(build(arms=[arm], row_tokens=96, **settings))
        own = [f"{place}{arm}.{suffix}" for place in ("", "heldout/") for suffix in ("bin", "idx", "parquet")]
        for name in (*own, "heldout/papers.parquet", "heldout/trials.parquet"):
            assert alone[name] == together[name], name


@pytest.mark.parametrize("negatives", ["uniform", "matched"])
def test_too_few_held_out_matches_change_no_other_arm(build, tmp_path, negatives):
    """The held-out papers are nearly a clique, which leaves few unlinked pairs for stand-ins."""
    papers = made.make_papers(60, references=20)
    corpus = made.write_corpus(tmp_path / "papers", papers)
    options = {"pairs": 40, "negatives": negatives, "heldout_pairs": 100}
    alone, together = (build(corpus, arms=arms, **options) for arms in (["aware"], ["aware", "topical"]))
    aware, topical = (oracles.read_table(together, f"heldout/{arm}") for arm in ("aware", "topical"))
    assert len(topical) < len(aware)
    assert oracles.read_table(alone, "heldout/aware") == aware


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("topics")
    files = write_synthetic_pubmed(folder / "xml", 800)
    ingest(files, folder / "corpus", workers=1)
    return folder / "corpus", oracles.corpus_texts(folder / "corpus"), oracles.edges_by_lxml(files)


def word_overlap_auc(texts, linked, others):
    vectors = dict(zip(texts, TfidfVectorizer().fit_transform(texts.values()).toarray(), strict=True))
    cosines = [vectors[row["first"]] @ vectors[row["second"]] for row in linked + others]
    return roc_auc_score(np.arange(len(cosines)) < len(linked), cosines)


def of_kind(folder, arm, kind):
    return [row for row in oracles.read_table(folder, arm) if row["kind"] == kind]


def test_matched_negatives_are_unlinked_and_as_alike_as_linked_pairs(build, topics, byte_tokenizer):
    corpus, texts, edges = topics
    plain, hard = build(corpus, pairs=1000), build(corpus, pairs=1000, negatives="matched")
    oracles.assert_exact(hard, byte_tokenizer, texts, edges)
    linked, matched = of_kind(hard, "aware", "linked"), of_kind(hard, "aware", "matched")
    assert len(matched) == len({frozenset((row["first"], row["second"])) for row in matched}) == 500
    assert word_overlap_auc(texts, linked, of_kind(plain, "aware", "uniform")) > 0.85
    assert word_overlap_auc(texts, linked, matched) < 0.62
    kinds = json.loads((hard / "manifest.json").read_text())["similarity"]["kinds"]
    assert {kind: sum(each["histogram"]) for kind, each in kinds.items()} == dict.fromkeys(
        ("linked", "matched", "uniform"), 500
    )
    assert kinds["matched"]["mean"] == pytest.approx(kinds["linked"]["mean"], rel=0.1)
    assert kinds["uniform"]["mean"] < kinds["linked"]["mean"] / 2


def test_the_topical_arm_has_related_papers_where_the_aware_arm_has_linked_ones(
    build, topics, byte_tokenizer
):
    corpus, texts, edges = topics
    folder = build(corpus, arms=["aware", "topical"], template={"related": "The papers share a topic."})
    pairs = {(row["first"], row["second"]) for row in oracles.read_table(folder, "topical")}
    assert len(pairs) == 400
    assert not pairs & edges and not {pair[::-1] for pair in pairs} & edges
    assert {(row["first"], row["second"]) for row in of_kind(folder, "aware", "uniform")} < pairs
    assert (
        word_overlap_auc(texts, of_kind(folder, "aware", "linked"), of_kind(folder, "topical", "matched"))
        < 0.62
    )

    def write(row):
        label = "The papers share a topic." if row["kind"] == "matched" else oracles.UNLINKED
        return oracles.PAIR.format(first=texts[row["first"]], second=texts[row["second"]], label=label)

    assert_samples(folder, "topical", byte_tokenizer, write)


def test_titles_and_directed_labels(build, corpus, papers, byte_tokenizer):
    template = {
        "paper": "{title}\n{abstract}",
        "pair": '{"a": "{first}", "b": "{second}"} => {label}',
        "linked": "a cites b",
        "linked_reverse": "b cites a",
        "unlinked": "neither",
    }
    folder, edges = build(template=template, pairs=1000), oracles.edges_of(papers)
    texts = {id: f"{paper['title']}\n{paper['abstract']}".strip() for id, paper in papers.items()}
    for row in oracles.read_table(folder, "aware"):
        pair = row["first"], row["second"]
        true = {label for label, way in (("a cites b", pair), ("b cites a", pair[::-1])) if way in edges}
        assert row["label"] in (true or {"neither"})

    def write(row):
        return f'{{"a": "{texts[row["first"]]}", "b": "{texts[row["second"]]}"}} => {row["label"]}'

    assert_samples(folder, "aware", byte_tokenizer, write)
    assert_samples(folder, "unaware", byte_tokenizer, lambda row: texts[row["paper"]])
    assert "1,020 pairs agree with the citation graph" in verify_dataset(folder, corpus, samples=20)


@pytest.mark.parametrize(
    "fields",
    [
        {"paper": "{title} {title}"},
        {"paper": "{abstract} {year}"},
        {"pair": "{second} {first} {label}"},
        {"pair": "{first} {label} {second}"},
        {"linked": " "},
        {"linked": "Same.", "unlinked": "Same."},
    ],
)
def test_an_unfit_template_is_refused(fields):
    with pytest.raises(CiteMegatronError, match="template"):
        Template(**fields)


def sentence(citing, cited):
    return f"Paper {citing} builds on the tau levels that paper {cited} measured in mice [{cited}]."


@pytest.fixture(scope="module")
def full_texts(papers, tmp_path_factory):
    """A corpus in which one paper in four has a full text, with a sentence for each reference."""
    folder = tmp_path_factory.mktemp("full")
    made.write_corpus(folder, {id: {**paper, "pmid": id} for id, paper in papers.items()})
    cites = {id: sorted(set(papers[id]["references"]) - {id}) for id in list(papers)[::4]}
    for id, cited in cites.items():
        body = "".join(
            "<p>"
            + sentence(id, each).replace(f"[{each}]", f'[<xref ref-type="bibr" rid="r{each}">{each}</xref>]')
            + "</p>"
            for each in cited
        )
        listed = "".join(
            f'<ref id="r{each}"><mixed-citation><pub-id pub-id-type="pmid">{each}</pub-id>'
            "</mixed-citation></ref>"
            for each in cited
        )
        (folder / f"{id}.nxml").write_text(
            f'<article><front><article-meta><article-id pub-id-type="pmid">{id}</article-id></article-meta>'
            f"</front><body>{body}</body><back><ref-list>{listed}</ref-list></back></article>"
        )
    ingest(sorted(folder.glob("*.nxml")), folder / "corpus", workers=1)
    return folder / "corpus", cites


def test_a_passage_is_paired_with_the_paper_that_it_cites(build, full_texts, papers, byte_tokenizer):
    from transformers import AutoTokenizer

    corpus, cites = full_texts
    folder, edges = build(corpus, form="passages"), oracles.edges_of(papers)
    decode = AutoTokenizer.from_pretrained(byte_tokenizer).decode
    parts = Counter()
    rows = oracles.read_table(folder, "aware")
    for row, sample in zip(rows, oracles.read_samples(folder, "aware"), strict=True):
        first, second, text = row["first"], row["second"], decode(sample[1:-1])
        if row["kind"] == "linked":
            passage, label = sentence(first, second), "The passage cites the paper."
        else:
            assert first != second and not {(first, second), (second, first)} & edges
            (passage,) = (sentence(first, each) for each in cites[first] if sentence(first, each) in text)
            label = "The passage does not cite the paper."
        assert text == f"The passage: {passage}\nThe paper: {papers[second]['abstract']}\n{label}"
        parts.update([passage, papers[second]["abstract"]])
    assert Counter(row["kind"] for row in rows) == {"linked": 200, "uniform": 200}
    assert Counter(decode(sample[1:-1]) for sample in oracles.read_samples(folder, "unaware")) == parts


def test_both_forms_hold_out_the_same_papers(build, full_texts):
    corpus, _ = full_texts
    passages, abstracts = build(corpus, form="passages", row_tokens=96, damping=0.5), build(corpus)
    held = oracles.read_table(passages, "heldout/papers")
    assert held == oracles.read_table(abstracts, "heldout/papers")
    assert not oracles.papers_in(passages, "aware") & {row["id"] for row in held}
    assert len(oracles.read_table(passages, "heldout/aware")) >= 10
    assert verify_dataset(passages, corpus, samples=None)[-1].endswith(
        "samples have the ids of their whole text"
    )
