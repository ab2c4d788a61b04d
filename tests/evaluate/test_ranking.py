"""The task `ranking`, against scikit-learn and transformers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import cite_megatron as cm
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.dataset.template import Template
from cite_megatron.evaluate.rankings import Rankings
from cite_megatron.evaluate.scores import Scores, chance_precision, ranking_maps
from tests.compatibility.make_fixtures import STORED
from tests.evaluate.made_tasks import write_json_lines
from tests.evaluate.test_candidates import whole_pairs


def topical(number):
    """A paper cites six of its own topic, whose words are all that it shares with any other."""
    return {
        "id": f"p{number}",
        "abstract": f"We study topic{number % 10} in case{number}.",
        "references": [f"p{(number + 10 * step) % 300}" for step in range(1, 7)],
    }


def built(folder, model, rows):
    write_json_lines(folder / "papers.jsonl", rows)
    config = cm.BuildConfig(tokenizer=model, pairs=20, heldout_pairs=20, row_tokens=256)
    cm.build_dataset([folder / "papers.jsonl"], folder / "data", config, workers=1)
    return str(folder / "data")


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    probes = built(tmp_path_factory.mktemp("topics"), model, list(map(topical, range(300))))
    return cm.EvalConfig(tasks=("ranking",), probes=probes, limit=3)


@pytest.mark.quick
def test_average_precision_is_scikit_learns_with_ties_and_in_any_order():
    random = np.random.default_rng(0)
    rows = [
        {"cited": random.permutation(30) < 5, "score": random.integers(0, levels, 30)}
        for levels in (1, 2, 3, 10, 1000) * 20
    ]
    expected = [average_precision_score(row["cited"], row["score"]) for row in rows]
    assert ranking_maps(rows, "score").values == pytest.approx(expected)


def test_chance_is_the_mean_over_all_orders():
    orders = [[place in cited for place in range(8)] for cited in itertools.combinations(range(8), 3)]
    expected = np.mean([average_precision_score(cited, range(8)) for cited in orders])
    assert chance_precision([{"cited": orders[0]}]) == pytest.approx(expected)


def test_eval_gives_the_models_score_beside_the_baselines(model, config, tmp_path):
    found = cm.evaluate_model(model, tmp_path / "scores", config)["probes"]["ranking"]
    scores = Scores.open(tmp_path / "scores")
    rows = scores.outcomes["ranking"]
    assert found["count"] == len(rows) == 3 < scores.limited["ranking"]
    query, *candidates = (topical(int(id[1:])) for id in rows[0]["papers"] + rows[0]["candidates"])
    assert rows[0]["cited"] == [each["id"] in query["references"] for each in candidates]
    texts = [each["abstract"] for each in candidates]
    expected = whole_pairs(model, Dataset.open(config.probes).template, query["abstract"], texts)
    assert rows[0]["log_odds"] == pytest.approx([*expected], abs=2e-4)
    same_topic = [each["id"][-1] == query["id"][-1] for each in candidates]
    assert average_precision_score(same_topic, rows[0]["similarity"]) == pytest.approx(1)
    for name, key in {"value": "log_odds", "word_overlap": "similarity", "popularity": "popularity"}.items():
        precisions = [average_precision_score(row["cited"], row[key]) for row in rows]
        assert found[name] == pytest.approx(np.mean(precisions))

    cm.evaluate_model(model, tmp_path / "fewer", replace(config, limit=2))
    assert Scores.open(tmp_path / "fewer").outcomes["ranking"] == rows[:2]


def test_a_query_that_was_read_is_left_out_and_changes_no_other(config):
    dataset = Dataset.open(config.probes)
    first, *rest = Rankings.load(dataset, [], None).queries
    assert Rankings.load(dataset, first.known["papers"], None).queries == rest != []
    with pytest.raises(cm.InputError, match="has read .* the rest have no references to rank"):
        Rankings.load(dataset, dataset.heldout_papers()["id"].to_pylist(), None)


def test_a_dataset_without_questions_says_why(model, config, tmp_path):
    sparse = [{**paper, "references": paper["references"][:4]} for paper in map(topical, range(300))]
    causes = {
        built(tmp_path, model, sparse): "cites 5 training papers",
        **{str(folder): "an earlier release" for folder in STORED.glob("*/study/datasets/*/")},
    }
    assert len(causes) >= 3
    for probes, cause in causes.items():
        with pytest.raises(cm.InputError, match=f"no questions for the task ranking.*{cause}"):
            cm.evaluate_model(model, tmp_path / "scores", replace(config, probes=probes))


def test_the_baselines_on_real_abstracts(real_data, model, tmp_path):
    """scikit-learn alone, on all 3,240 possible queries, gives 0.795 and 0.522."""
    hepth = real_data / "hepth"
    cm.ingest([hepth / "papers.jsonl.gz"], tmp_path / "corpus", citations=[hepth / "citations.csv.gz"])
    template = Template(paper="{title} {abstract}")
    config = cm.BuildConfig(tokenizer=model, pairs=20, heldout_from_year=2002, template=template)
    cm.build_dataset(tmp_path / "corpus", tmp_path / "data", config)
    rows = [query.known for query in Rankings.load(Dataset.open(tmp_path / "data"), [], None).queries]
    found = [ranking_maps(rows, key).values.mean() for key in ("similarity", "popularity")]
    print(f"{len(rows)} queries: TF-IDF {found[0]:.3f}, popularity {found[1]:.3f}")
    assert len(rows) == 500 and found == pytest.approx([0.795, 0.522], abs=0.02)
