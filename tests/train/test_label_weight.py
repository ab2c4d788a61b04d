"""A weight on the label's tokens, against a transformers loop that finds the label by its text."""

import pytest
from pytest import approx
from transformers import AutoTokenizer

from cite_megatron.dataset.build import build_dataset
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.errors import SettingsError
from cite_megatron.train.loop import train_model
from tests.dataset import made, oracles
from tests.train.oracles import curve, plain_loop


@pytest.fixture(scope="module")
def pairs(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    corpus = made.write_corpus(folder, made.make_papers(100, words=(1, 6)))
    config = BuildConfig(tokenizer=str(models["llama"]), pairs=40, row_tokens=400, heldout_pairs=4)
    build_dataset(corpus, folder / "dataset", config, workers=1)
    return folder / "dataset"


@pytest.mark.quick
def test_the_last_line_counts_for_more(configure, models, pairs, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(models["llama"])

    def weights_of(sample):
        label = tokenizer.encode(tokenizer.decode(sample[:-1]).rpartition("\n")[2])
        return [1] * (len(sample) - len(label) - 1) + [20] * len(label) + [1]

    train_model(config := configure(tmp_path / "run", data=pairs, steps=4, label_weight=20, micro_rows=2))
    _, losses, norms = plain_loop(config, weights_of=weights_of)
    assert curve(config) == approx(losses, abs=1e-4) and curve(config, "grad_norm") == approx(norms, rel=1e-3)
    with pytest.raises(SettingsError, match="started with label_weight=20.*, not 1"):
        train_model(configure(tmp_path / "run", data=pairs, steps=4))


def test_every_label_of_a_chain_counts_for_more(configure, models, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(models["llama"])
    build = BuildConfig(
        tokenizer=str(models["llama"]), pairs=20, papers_per_sample=3, row_tokens=600, heldout_pairs=0
    )
    build_dataset(
        made.write_corpus(tmp_path, made.make_papers(100, words=(1, 6))), tmp_path / "chains", build
    )
    sentences = [tokenizer.encode(sentence) for sentence in (oracles.LINKED, oracles.UNLINKED)]

    def weights_of(sample):
        weights = [1] * len(sample)
        found = [
            (at, len(ids))
            for ids in sentences
            for at in range(len(sample))
            if sample[at : at + len(ids)] == ids
        ]
        for at, length in found:
            weights[at : at + length] = [20] * length
        assert len(found) == 2
        return weights

    train_model(config := configure(tmp_path / "run", data=tmp_path / "chains", steps=4, label_weight=20))
    assert curve(config) == approx(plain_loop(config, weights_of=weights_of)[1], abs=1e-4)


def test_an_arm_with_no_labels_trains_as_without_a_weight(configure, pairs, tmp_path):
    for weight in (1, 20):
        train_model(
            configure(tmp_path / str(weight), data=pairs, arm="unaware", steps=2, label_weight=weight)
        )
    assert curve(configure(tmp_path / "1")) == curve(configure(tmp_path / "20"))
