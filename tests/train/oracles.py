"""What transformers and torch make of the same weights and samples."""

import math

import numpy as np
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from cite_megatron.export.stage import export_model
from cite_megatron.run.record import Run
from tests.train.work import planned


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def reference_logits(folder, samples):
    model = reference_model(folder)
    return torch.cat([model(torch.tensor([sample])).logits[0] for sample in samples]).numpy()


def summed_loss(model, sample, first_target=1):
    ids = torch.tensor(np.asarray(sample, dtype=np.int64))
    logits = model(ids[None]).logits[0]
    return torch.nn.functional.cross_entropy(
        logits[first_target - 1 : -1], ids[first_target:], reduction="sum"
    )


def assert_gradients(model, samples, results, loss_limit=1e-6, limit=1e-4, first_targets=None):
    """`results` has each rank's loss and blocks of gradients. The limits are relative."""
    reference = reference_model(model)
    both = list(zip(samples, first_targets or [1] * len(samples), strict=True))
    loss = sum(summed_loss(reference, *each) for each in both) / sum(len(s) - first for s, first in both)
    loss.backward()
    expected = {name: weight.grad.numpy() for name, weight in reference.named_parameters()}
    actual = {name: np.full_like(gradient, np.nan) for name, gradient in expected.items()}
    for our_loss, blocks in results:
        assert our_loss == approx(loss.item(), rel=loss_limit)
        for block, gradient in blocks:
            actual[block.tensor][block.region] = gradient
    for name, gradient in expected.items():
        assert np.linalg.norm(actual[name] - gradient) < limit * np.linalg.norm(gradient), name


def unpacked(row):
    return [sample.tolist() for sample in np.split(row.tokens, row.lengths.cumsum()[:-1])]


def cosine_rate(config, step):
    warmup = round(config.warmup_share * config.steps)
    if step <= warmup:
        return config.lr * step / warmup
    wave = (1 + math.cos(math.pi * (step - warmup) / (config.steps + 1 - warmup))) / 2
    return config.lr * (config.min_lr_share + (1 - config.min_lr_share) * wave)


def weighted_loss(model, samples, weights_of):
    total = count = 0
    for sample in samples:
        ids, weights = torch.tensor(sample), torch.tensor(weights_of(sample)[1:], dtype=torch.float32)
        losses = torch.nn.functional.cross_entropy(
            model(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none"
        )
        total, count = total + losses @ weights, count + weights.sum()
    return total / count


def plain_loop(config, first_target=lambda sample: 1, weights_of=None, model=None):
    """transformers and AdamW, one sample at a time. Returns the model, the losses and the gradient norms."""
    model, stream = model or reference_model(config.model), planned(config).stream
    matrices = [weight for weight in model.parameters() if weight.ndim != 1]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    losses, norms = [], []
    weights_of = weights_of or (lambda sample: np.arange(len(sample)) >= first_target(sample))
    for step in range(1, config.steps + 1):
        samples = [sample for row in stream.batch(step) for sample in unpacked(row)]
        loss = weighted_loss(model, samples, weights_of)
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm).item())
        for group in optimizer.param_groups:
            group["lr"] = cosine_rate(config, step)
        optimizer.step()
        losses.append(loss.item())
    return model, losses, norms


def curve(config, key="loss"):
    return [line[key] for line in Run.open(config.output).metrics() if key in line]


def stored_tensors(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def exported_tensors(config):
    return stored_tensors(export_model(config.output, f"{config.output}-model"))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert actual[name].view(torch.uint8).equal(tensor.view(torch.uint8)), name
