"""Tiny models, one dataset that suits them all, and ranks to train them on."""

import json
import os

import numpy as np
import pytest

from cite_megatron.dataset.store.reader import LabelTrial
from cite_megatron.dataset.store.writer import write_token_dataset
from cite_megatron.run.config import TrainConfig
from tests.dataset.ready_made import write_with_heldout
from tests.train.ranks import Ranks
from tests.train.tiny import FAMILIES, write_tiny_model

ROW_TOKENS = 96

# The tests hold fp32 on CPU to tight limits. benchmarks/check_gpu.py is the test of a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def random_samples(count, seed, longest=60):
    """Each ends in the end-of-text token, 0, which is also the id that pads."""
    generator = np.random.default_rng(seed)
    return [[*generator.integers(1, 384, generator.integers(2, longest)).tolist(), 0] for _ in range(count)]


def write_dataset(folder, tokenizer, samples=None, **options):
    samples = samples or random_samples(40, seed=0)
    write_token_dataset(
        folder, "aware", samples, tokenizer=tokenizer, row_tokens=ROW_TOKENS, source={}, **options
    )
    return folder


def edit_config(model, **changes):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="session")
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: write_tiny_model(root / family, family, max_shard_size="60KB") for family in FAMILIES}


@pytest.fixture(scope="session")
def datasets(tmp_path_factory, models):
    """The same samples for each family. transformers gives Qwen2 a tokenizer class of its own."""
    root = tmp_path_factory.mktemp("datasets")
    contexts = random_samples(12, seed=2)
    trials = [LabelTrial(ids, [5 + n, 9], [200 + n, 7], n % 2 == 0) for n, ids in enumerate(contexts)]
    parts = random_samples(40, seed=0), random_samples(7, seed=1), trials
    return {f: write_with_heldout(root / f, *parts, model, ROW_TOKENS) for f, model in models.items()}


@pytest.fixture(scope="session")
def configure(models, datasets):
    """Ten steps of three rows, which is over two epochs and gives two replicas unequal shares."""

    def configure(output, family="llama", **settings):
        defaults = {
            "model": models[family],
            "data": datasets[family],
            "steps": 10,
            "batch_rows": 3,
            "lr": 3e-3,
            "warmup_share": 0.2,
            "heldout_rows": 100,
            "label_trials": 2,
        }
        values = defaults | settings | {"output": output}
        return TrainConfig(**values | {key: str(values[key]) for key in ("model", "data", "output")})

    return configure
