"""`score`, against plain forward passes of transformers."""

import csv
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import cite_megatron as cm
from cite_megatron.cli.app import app
from tests.evaluate.test_probes import token_loglikelihoods
from tests.made_readers import STORED
from tests.train.tiny import write_tiny_model

TEMPLATE = {
    "paper": "{title}: {abstract}",
    "pair": "A {first} B {second}\n{label}",
    "linked": "yes",
    "unlinked": "no",
}
PAPERS = [
    {
        "id": str(n),
        "title": f"Title {n}",
        "abstract": f"We measured gene {n}, in mice.",
        "references": [str(n // 2)],
    }
    for n in range(1, 41)
]
PAIRS = [(7, 3), (1, 40), (12, 5), (3, 7), (7, 3)]


def text(number):
    return "{title}: {abstract}".format(**PAPERS[number - 1])


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("links")
    (folder / "papers.jsonl").write_text("".join(json.dumps(paper) + "\n" for paper in PAPERS))
    cm.ingest(folder / "papers.jsonl", folder / "corpus")
    build = cm.BuildConfig(tokenizer=model, pairs=20, row_tokens=256, heldout_pairs=0, template=TEMPLATE)
    cm.build_dataset([folder / "corpus"], folder / "dataset", build, workers=1)
    cm.train_model(
        cm.TrainConfig(model=model, data=folder / "dataset", output=folder / "run", steps=1, batch_rows=1)
    )
    cm.export_model(folder / "run", folder / "model")
    return folder


def expected(model, pairs):
    network, encode = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model).encode
    chances = []
    for first, second in pairs:
        both = [encode(f"A {first} B {second}\n{label}") for label in ("yes", "no")]
        yes, no = (float(token_loglikelihoods(network, tokens).double().sum()) for tokens in both)
        chances.append(1 / (1 + math.exp(no - yes)))
    return pytest.approx(chances, rel=1e-3)


def write_csv(file, rows, **options):
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, **options).writerows(rows)
    return file


@pytest.mark.quick
def test_ids_are_scored_in_the_models_own_template_and_the_rows_are_kept(folder, tmp_path):
    notes = ["=1+1", "-2.5", 'two\nlines, "quoted"', "", " β (95% CI; -0.3) "]
    rows = [[note, second, first] for note, (first, second) in zip(notes, PAIRS, strict=True)]
    file = write_csv(
        tmp_path / "pairs.csv", [["My pairs"], [], ["My note", "Second", "FIRST"], *rows], delimiter=";"
    )
    words = ["score", folder / "run", file, "--corpus", folder / "corpus", "-o", tmp_path / "out.csv"]
    app(list(map(str, words)), standalone_mode=False)
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as stream:
        header, *found = csv.reader(stream)
    assert header == ["My note", "Second", "FIRST", "p_linked"]
    rows[0][0] = "'=1+1"
    assert [row[:3] for row in found] == [list(map(str, row)) for row in rows]
    assert [float(row[3]) for row in found] == expected(folder / "model", [map(text, pair) for pair in PAIRS])


def test_texts_are_scored_alike_from_any_format_and_in_batches(folder, tmp_path):
    records = [{"first": text(first), "second": text(second)} for first, second in PAIRS]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "pairs.parquet")
    right = expected(folder / "model", [record.values() for record in records])
    assert cm.score_pairs(folder / "model", tmp_path / "pairs.jsonl") == right
    assert cm.score_pairs(folder / "model", tmp_path / "pairs.parquet", batch_tokens=999) == right


def test_a_pair_past_the_context_keeps_its_template_and_the_start_of_both_texts(folder, tmp_path):
    encode = AutoTokenizer.from_pretrained(folder / "model").encode
    kept = "x" * 30  # each of these letters is a token
    context = max(len(encode(f"A {kept} B {text(2)}\n{label}")) for label in ("yes", "no")) - 1
    short = write_tiny_model(tmp_path / "model", max_position_embeddings=context)
    file = write_csv(tmp_path / "pairs.csv", [["first", "second"], ["x" * 99 + " and more", text(2)]])
    assert cm.score_pairs(short, file, dataset=folder / "dataset") == expected(short, [(kept, text(2))])


def test_a_column_of_ids_may_stand_beside_one_of_new_texts(folder, tmp_path):
    new = ["A new abstract, on 7 mice.", "脳の研究をマウスで行いました。"]
    pairs = [(text(7), new[0]), (text(3), new[1])]
    rows = [("PMID: 7", new[0]), ("3", new[1])]
    for header, order in ((["first", "second"], 1), (["second", "first"], -1)):
        file = write_csv(tmp_path / "pairs.csv", [header, *rows])
        right = expected(folder / "model", [pair[::order] for pair in pairs])
        assert cm.score_pairs(folder / "model", file, corpus=folder / "corpus") == right


@pytest.mark.parametrize(
    "id", ["17", "doi: 10.1000/a b c", "smith", "Müller 2020", "17; 18", "1.2E+07", "１７"]
)
def test_an_id_is_never_scored_as_a_text(id, folder, tmp_path):
    rows = [["first", "second"], [text(1), text(2)], [text(1), id]]
    file = write_csv(tmp_path / "pairs.csv", rows)
    with pytest.raises(cm.InputError, match="line 3: .* looks like an id"):
        cm.score_pairs(folder / "model", file)
    with pytest.raises(cm.InputError, match="names no single paper|formatted as a quantity"):
        cm.score_pairs(folder / "model", file, corpus=folder / "corpus")


def test_the_template_outlasts_fine_tuning_and_an_unknown_one_is_not_guessed(folder, task_data, tmp_path):
    config = cm.FinetuneConfig(tasks=("medmcqa",), task_data=task_data, steps=0, log_to=())
    cm.finetune_model(folder / "model", tmp_path / "tuned", config)
    file = write_csv(tmp_path / "pairs.csv", [["first", "second"], [text(1), text(2)]])
    assert cm.score_pairs(tmp_path / "tuned", file) == expected(folder / "model", [(text(1), text(2))])
    with pytest.raises(cm.InputError, match="does not record the template"):
        cm.score_pairs(next(STORED.glob("0.1/study/models/*/")), file)


@pytest.mark.parametrize(
    ("content", "by_id", "message"),
    [
        ("citing,cited\n1,2\n", True, "needs the columns first and second, each once; it has citing, cited"),
        ("first,second\n", True, "has no pairs"),
        ("first,second\n1,2\n3,\n", True, "line 3: second is empty"),
        ("first,second\n1,2\n3,99\n", True, "line 3: '99' names no single paper"),
        ("first,second\n1,2\n", False, "line 2: '1' looks like an id, .* give --corpus"),
        ("first,second\n1,2\n3,A new text\n", True, "line 3: .* keep ids and texts in columns of their own"),
        ("first,second,p_linked\n1,2,0.5\n", True, "has a column p_linked already"),
        ('{"first": "a b", "second": "\\ud800"}', False, "line 1: holds a NUL or half"),
    ],
)
def test_a_faulty_table_is_refused_by_place(content, by_id, message, folder, tmp_path):
    (tmp_path / "pairs").write_text(content)
    with pytest.raises(cm.InputError, match=message):
        corpus = folder / "corpus" if by_id else None
        cm.score_pairs(folder / "model", tmp_path / "pairs", tmp_path / "out.csv", corpus=corpus)
    assert not (tmp_path / "out.csv").exists()


def test_texts_and_papers_are_cut_to_the_words_that_the_model_was_trained_on(model, folder, tmp_path):
    build = cm.BuildConfig(
        tokenizer=model, pairs=4, heldout_pairs=0, template=TEMPLATE, papers={"max_words": 3}
    )
    cm.build_dataset([folder / "corpus"], tmp_path / "data", build, workers=1)
    cm.train_model(cm.TrainConfig(model=model, data=tmp_path / "data", output=tmp_path / "run", steps=0))
    right = expected(model, [("Title 7: We", "Title 3: We")])
    for pair, corpus in (((7, 3), folder / "corpus"), ((text(7), text(3)), None)):
        file = write_csv(tmp_path / "pairs.csv", [["first", "second"], pair])
        assert cm.score_pairs(tmp_path / "run", file, corpus=corpus) == right


def test_no_file_is_overwritten(folder, tmp_path):
    file = write_csv(tmp_path / "pairs.csv", [["first", "second"], ["a b", "c d"]])
    with pytest.raises(cm.InputError, match="exists already"):
        cm.score_pairs(folder / "model", file, file)
