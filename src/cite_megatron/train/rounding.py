"""Chooses an export's type: the base model's, unless rounding to it would lose part of the training.

BF16 has 8 bits of precision, and the updates of a short run are smaller than the gap between two of its
numbers. Most of them would be rounded away.
"""

import json
import math
from collections import Counter

import torch

from cite_megatron.errors import DownloadError, InputError
from cite_megatron.model.pretrained import read_tensor
from cite_megatron.progress import log
from cite_megatron.train.base import base_samples, sample_of
from cite_megatron.train.run import MODEL_FILES, START, Run
from cite_megatron.train.weights import RunWeights, StoredType

# The length of the rounding error, as a share of the length of the change from the base model.
_NOTICEABLE = 0.1


def base_type(run: Run) -> str:
    """The one in which transformers loads the base model: its config's, or else that of most weights."""
    sizes: Counter[str] = Counter()
    for tensor in run.start["tensors"].values():
        sizes[tensor["dtype"]] += math.prod(tensor["shape"])
    config = json.loads((run.path / START / MODEL_FILES / "config.json").read_bytes())
    return config.get("dtype") or config.get("torch_dtype") or sizes.most_common(1)[0][0]


def faithful_type(weights: RunWeights) -> StoredType:
    loaded_as = base_type(weights.run)
    if {loaded_as, *(tensor["dtype"] for tensor in weights.run.start["tensors"].values())} == {"float32"}:
        return "base"
    if (origins := _origins(weights)) is None:
        log.info("keeping float32, since the base model is not at hand to tell what rounding would lose")
        return "float32"
    error = change = 0.0
    for name, origin in origins.items():
        tensor = weights.read([name], "float32")[name]
        trained, stands_for = sample_of(tensor), tensor.numel() / len(origin)
        rounded = trained.to(weights.type_of(name, "base")).to(getattr(torch, loaded_as)).float()
        error += stands_for * float((rounded - trained).double().square().sum())
        change += stands_for * float((trained - origin).double().square().sum())
    if error <= _NOTICEABLE**2 * change:
        return "base"
    share = f"{math.sqrt(error / change):.0%}" if error < change else "all"
    log.info("keeping float32, since rounding to %s would be as large as %s of the change", loaded_as, share)
    return "float32"


def _origins(weights: RunWeights) -> dict[str, torch.Tensor] | None:
    if kept := base_samples(weights.run):
        return kept
    try:
        return {name: sample_of(read_tensor(weights.base_tensors, name)) for name in weights.base_tensors}
    except (InputError, DownloadError):
        return None
