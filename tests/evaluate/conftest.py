import json
import shutil

import pytest

from tests.evaluate.made_tasks import write_task_data
from tests.train.tiny import write_tiny_model


@pytest.fixture(scope="session")
def task_data(tmp_path_factory):
    return write_task_data(tmp_path_factory.mktemp("tasks"))


@pytest.fixture
def own_task_data(task_data, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(task_data, tmp_path / "tasks")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def papers(tmp_path_factory):
    from cite_megatron.study.synthetic import write_synthetic_pubmed

    return write_synthetic_pubmed(tmp_path_factory.mktemp("pubmed"), 1500, words=20)


@pytest.fixture(scope="session")
def dataset(papers, model, tmp_path_factory):
    from cite_megatron.dataset.build import build_dataset
    from cite_megatron.dataset.config import BuildConfig

    folder = tmp_path_factory.mktemp("dataset")
    config = BuildConfig(
        tokenizer=str(model), pairs=40, heldout_pairs=80, row_tokens=1024, negatives="matched"
    )
    build_dataset(papers, folder, config, workers=1)
    return folder


@pytest.fixture(scope="session")
def outcomes():
    def read(scores, task):
        return [json.loads(line) for line in (scores / f"outcomes/{task}.jsonl").read_text().splitlines()]

    return read
