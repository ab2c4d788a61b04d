import shutil

import pytest
import yaml

from cite_megatron import StudyConfig, load_config, run_study
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.train.tiny import write_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def study_file(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write_synthetic_pubmed(folder / "papers", 300, words=15)
    settings = {
        "model": str(model),
        "output": str(folder / "first"),
        "inputs": str(folder / "papers"),
        "build": {"pairs": 30, "row_tokens": 512, "heldout_pairs": 12},
        "train": {"steps": 4, "batch_rows": 1, "lr": 0.01, "save_every": 2, "label_trials": 0},
        "eval": {"tasks": "heldout_pairs", "limit": 6},
        "workers": 1,
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(settings))
    return folder / "study.yaml"


@pytest.fixture(scope="session")
def first(study_file):
    run_study(load_config(StudyConfig, study_file))
    return study_file.parent / "first"


@pytest.fixture
def copy(first, tmp_path):
    return shutil.copytree(first, tmp_path / "study")
