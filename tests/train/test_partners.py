"""Pairs that share a beginning train as transformers does on the separate pairs, with that beginning once."""

import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pytest import approx
from transformers import AutoTokenizer

from cite_megatron.dataset.build import build_dataset
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.model import attend
from cite_megatron.model.batch import Row, pack
from cite_megatron.train.loop import train_model
from tests.dataset import made, oracles
from tests.model.emulation import emulated_gpu
from tests.train import work
from tests.train.oracles import assert_gradients, curve, reference_model, summed_loss, weighted_loss
from tests.train.tiny import FAMILIES, UNLIKE_LLAMA, write_tiny_model

ROW_TOKENS = 72
# For each row and group: the shared tokens, and each member's own. The tiny models have a window of 16, and
# LongRoPE changes past 32, which the first row's second group reaches with one partner.
SHAPES = [[(5, (4, 1, 9)), (20, (6, 14, 3))], [(18, (7, 12, 2, 9)), (1, (3, 3))], [(9, (8,))]]


def made_rows(seed=0):
    """The rows, the separate pairs, and where each pair's own targets begin."""
    generator, rows, pairs, first_targets = np.random.default_rng(seed), [], [], []
    for groups in SHAPES:
        stored, borrowed = [], []
        for shared, own in groups:
            beginning = generator.integers(384, size=shared).tolist()
            for place, count in enumerate(own):
                pairs.append(beginning + generator.integers(384, size=count).tolist())
                borrowed.append(shared if place else 0)
                stored.append(pairs[-1][borrowed[-1] :])
                first_targets.append(shared if place else 1)
        rows.append(Row(np.concatenate(stored), np.array([*map(len, stored)]), borrowed=np.array(borrowed)))
    return rows, pairs, first_targets


ROWS, PAIRS, FIRST_TARGETS = made_rows()


def flash_by_its_manual(heads, samples, looks_back, scale):
    """Query i of q sees the keys up to i + k - q, and a window counts back from there."""
    query_bounds, key_bounds, longest, most_keys = samples
    query, key, value = heads
    query_sample, key_sample = (
        torch.bucketize(torch.arange(len(part)), bounds[1:], right=True)
        for part, bounds in ((query, query_bounds), (key, key_bounds))
    )
    assert query_bounds.diff().max() <= longest and key_bounds.diff().max() <= most_keys
    from_end = query_bounds[1:][query_sample] - torch.arange(len(query))
    back = (key_bounds[1:][key_sample] - torch.arange(len(key)))[None] - from_end[:, None]
    seen = (query_sample[:, None] == key_sample) & (back >= 0) & ((back <= looks_back) | (looks_back < 0))
    return _Attention.apply(query, key, value, seen, scale)


class _Attention(torch.autograd.Function):
    """Saves q, k and v as they came, as the real kernels do."""

    @staticmethod
    def forward(ctx, *arguments):
        ctx.save_for_backward(*arguments[:3])
        ctx.rest = arguments[3:]
        return _attention(*arguments)

    @staticmethod
    def backward(ctx, gradient):
        heads = [part.detach().requires_grad_() for part in ctx.saved_tensors]
        with torch.enable_grad():
            return *torch.autograd.grad(_attention(*heads, *ctx.rest), heads, gradient), None, None


def _attention(query, key, value, seen, scale):
    heads = (part.transpose(0, 1)[None] for part in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1).contiguous()


def results(model, execution):
    with emulated_gpu(), patch.dict(attend._KERNELS, flash2=flash_by_its_manual):
        return work.loss_and_gradients(model, ROWS, execution, ROW_TOKENS)


def assert_like_transformers(model, found):
    assert_gradients(model, PAIRS, found, loss_limit=1e-6, limit=1e-5, first_targets=FIRST_TARGETS)


@pytest.mark.parametrize("family", FAMILIES + UNLIKE_LLAMA)
def test_each_family(family, tmp_path):
    model = write_tiny_model(tmp_path, family)
    assert_like_transformers(model, [work.loss_and_gradients(model, ROWS, {}, ROW_TOKENS)])


@pytest.mark.parametrize(
    ("family", "processes", "execution"),
    [
        ("llama", 2, {}),
        ("phi3", 2, {"micro_rows": 2}),
        ("qwen3", 2, {"tensor_parallel": 2}),
        ("mistral", 2, {"tensor_parallel": 2, "sequence_parallel": True, "recompute_layers": 1}),
        ("phi3", 2, {"pipeline_parallel": 2}),
        ("llama", 4, {"tensor_parallel": 2}),
        ("llama", 4, {"tensor_parallel": 2, "sequence_parallel": True, "pipeline_parallel": 2}),
        ("mistral", 1, {"attention": "flash2", "micro_rows": 3}),
        ("qwen3", 1, {"attention": "flash2", "micro_rows": 2, "fused": True, "recompute_layers": 1}),
    ],
)
def test_each_layout_and_kernel(family, processes, execution, models, ranks):
    assert_like_transformers(models[family], ranks.run(processes, results, models[family], execution))


def test_gathered_keys_are_not_kept_for_the_backward_pass():
    batch, gathered = pack(ROWS), []
    heads = tuple(torch.randn(len(batch.tokens), 2, 8, requires_grad=True) for _ in "qkv")

    def kernel(heads, *rest):
        gathered.extend(weakref.ref(part.untyped_storage()) for part in heads[1:])
        return flash_by_its_manual(heads, *rest)

    with patch.dict(attend._KERNELS, flash2=kernel):
        attended = attend.attend_within_samples("flash2", heads, batch, None, None)
    assert attended.requires_grad and [each() for each in gathered] == [None, None]


def test_each_samples_loss_is_that_of_its_own_tokens(models):
    reference = reference_model(models["phi3"])
    with work.loaded_trainer(models["phi3"], ROW_TOKENS) as trainer:
        losses = trainer.sample_losses(ROWS)
    expected = [summed_loss(reference, *each).item() for each in zip(PAIRS, FIRST_TARGETS, strict=True)]
    assert losses == approx(expected, rel=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_a_built_dataset_trains_with_weighted_labels(backend, configure, models, tmp_path):
    """One step on all rows, against the pairs as the corpus and the dataset's table give them."""
    papers, data = made.make_papers(100, words=(1, 6)), tmp_path / "dataset"
    build = BuildConfig(tokenizer=str(models["llama"]), pairs=24, partners=4, row_tokens=300, heldout_pairs=4)
    rows = build_dataset(made.write_corpus(tmp_path, papers), data, build, workers=1)["arms"]["aware"]["rows"]
    settings = {"steps": 1, "batch_rows": rows, "label_weight": 20, "backend": backend}
    train_model(config := configure(tmp_path / "run", data=data, **settings))

    tokenizer, weights = AutoTokenizer.from_pretrained(models["llama"]), {}
    texts = oracles.expected_texts(data, "aware", oracles.abstracts_of(papers), oracles.edges_of(papers))
    for text, stored in zip(texts, oracles.sample_lengths(data, "aware"), strict=True):
        ids = (*oracles.whole_sample_encoder(models["llama"])([text])[0],)
        label = len(tokenizer.encode(text.rpartition("\n")[2]))
        weights[ids] = [0] * (len(ids) - stored) + [1] * (stored - label - 1) + [20] * label + [1]
    assert sum(each[0] == 0 for each in weights.values()) >= 12
    loss = weighted_loss(model := reference_model(config.model), list(weights), weights.get)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert curve(config) == approx([loss.item()], rel=1e-5)
    assert curve(config, "grad_norm") == approx([norm.item()], rel=1e-5)
