"""Models of the real widths and a dataset, for runs on the stand-in. tools/test_cuda.sh starts them."""

import json
import math
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.train.tiny import write_tiny_tokenizer

REPOSITORY = Path(__file__).parents[2]

if "STANDIN_LIBRARY" not in os.environ:
    collect_ignore_glob = ["test_*.py"]

_SPECIAL_IDS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_ROPE = {
    "llama-3.2-3b": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "phi-3.5-mini": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 48,
        "long_factor": [2.0] * 48,
        "original_max_position_embeddings": 4096,
    },
}


def write_hollow_weights(folder, shapes):
    """Zeros in BF16, as a sparse file that takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of a model of the benchmarks, with the changes to its config."""
    from cite_megatron.pretrained.architecture import read_architecture
    from cite_megatron.pretrained.mapping import tensor_shapes

    sys.path.append(str(REPOSITORY / "benchmarks"))
    from training.workload import MODELS

    @cache
    def model(name, **changes):
        folder = write_tiny_tokenizer(tmp_path_factory.mktemp("model"))
        config = MODELS[name] | {"rope_parameters": _ROPE.get(name), **_SPECIAL_IDS, **changes}
        (folder / "config.json").write_text(json.dumps(config))
        write_hollow_weights(folder, tensor_shapes(read_architecture(config, name)))
        return folder

    return model


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Rows of 4,096 tokens with many different counts of samples and of targets, to provoke a compilation."""
    from cite_megatron.dataset.store.reader import LabelTrial
    from tests.dataset.ready_made import write_with_heldout

    root, generator = tmp_path_factory.mktemp("dataset"), np.random.default_rng(0)

    def samples(count):
        lengths = generator.lognormal(6, 1, count).clip(2, 4000).astype(int)
        return [generator.integers(384, size=length).tolist() for length in lengths]

    trials = [LabelTrial(ids, [5, 9], [7], number % 2 == 0) for number, ids in enumerate(samples(4))]
    heldout, tokenizer = samples(12), write_tiny_tokenizer(root / "tokenizer")
    return write_with_heldout(root / "dataset", samples(200), heldout, trials, tokenizer, 4096)


@pytest.fixture(scope="session")
def partners(tmp_path_factory):
    """A built dataset in which first papers have up to eight partners."""
    from cite_megatron.dataset.build import build_dataset
    from cite_megatron.dataset.config import BuildConfig
    from tests.dataset import made

    root = tmp_path_factory.mktemp("partners")
    corpus = made.write_corpus(root, made.make_papers(200, words=(20, 150), references=12))
    tokenizer = str(write_tiny_tokenizer(root / "tokenizer"))
    config = BuildConfig(
        tokenizer=tokenizer, pairs=200, partners=8, heldout_pairs=4, cache=str(root / "cache")
    )
    build_dataset(corpus, root / "dataset", config, workers=1)
    return str(root / "dataset")


@pytest.fixture
def configure(dataset, tmp_path):
    """Three rows a step leave the last micro-batch of two half empty. Checkpoints go at once."""
    from cite_megatron.run.config import TrainConfig

    def configure(model, name="run", **settings):
        defaults = {"steps": 100, "batch_rows": 3, "heldout_every": 2, "save_every": 0, "log_to": ()}
        places = {"model": model, "data": dataset, "output": tmp_path / "runs" / name}
        return TrainConfig(**{key: str(place) for key, place in places.items()}, **defaults | settings)

    yield configure
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)
