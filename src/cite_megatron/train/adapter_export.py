"""Writes a LoRA run's adapters as a folder that PEFT loads."""

from pathlib import Path

import torch

from cite_megatron.durable import write_json
from cite_megatron.errors import InputError
from cite_megatron.hub import split_revision
from cite_megatron.model.pretrained import ADAPTER_CONFIG
from cite_megatron.train.tensor_files import write_safetensors
from cite_megatron.train.weights import RunWeights, StoredType


def write_adapter(weights: RunWeights, folder: Path, dtype: StoredType, base: str) -> None:
    """`base` is where PEFT will look for the base model."""
    if not weights.lora:
        raise InputError(f"{weights.run.path}: has no adapters, since it was trained without lora.rank")
    # PEFT goes by the modules of the loaded model. A vision tower has some of the same names.
    text_model = "model.language_model." if weights.architecture.multimodal else "model."
    name, revision = split_revision(base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": weights.lora["rank"],
        "lora_alpha": weights.lora["alpha"],
        "target_modules": rf"{text_model}layers\.\d+\.\w+\.({'|'.join(weights.targets)})",
    }
    write_json(folder / ADAPTER_CONFIG, config)
    stored_type = torch.float32 if dtype == "base" else getattr(torch, dtype)  # the base has no adapters
    tensors = {
        f"base_model.model.{text_model}{name.removeprefix('model.')}": values.to(stored_type)
        for name, values in weights.adapters.items()
    }
    write_safetensors(folder / "adapter_model.safetensors", weights.finite(tensors))
