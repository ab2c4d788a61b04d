"""Says which backends this machine has, whether they work, and how to get the others."""

import platform
from functools import partial
from importlib import metadata
from typing import Any

import torch

from cite_megatron.errors import UnsupportedError
from cite_megatron.model.architecture import read_architecture
from cite_megatron.train.backends import ATTENTION_KERNELS, FP8_NEEDS, attention_lack, candidates, name_of
from cite_megatron.train.config import TrainSettings
from cite_megatron.train.hardware import GET_ENGINE, Hardware
from cite_megatron.train.processes import joined_processes
from cite_megatron.train.selfcheck import Selection
from cite_megatron.train.trials import try_candidate

_PACKAGES = ("torch", "megatron-core", "transformers", "triton", "transformer_engine")

_ROW_TOKENS = 4096
_LLAMA = read_architecture(
    {
        "model_type": "llama",
        "num_hidden_layers": 28,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
    },
    "Llama-3.2-3B",
)


def examine_machine() -> str:
    gpus = torch.cuda.device_count()
    hardware = Hardware.of(torch.device("cuda", 0) if gpus else torch.device("cpu"))
    lines = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    lines["device"] = f"{gpus or 1} x {hardware.name}, {hardware.memory_bytes / 2**30:.0f} GiB"
    for name, lack in missing_parts(hardware).items():
        lines[name] = f"no: {lack}" if lack else "yes"
    report = _table(lines)
    if hardware.is_gpu and (trials := _trials(hardware)):
        report += f"\n\nThe self-check, with times for one row of Llama-3.2-3B:\n{_table(trials)}"
    return report


def missing_parts(hardware: Hardware) -> dict[str, str | None]:
    """For each backend, what it lacks here, or None."""

    def gpu_lack(capability: tuple[int, int]) -> str | None:
        if not hardware.is_gpu:
            build = (
                "torch finds none" if torch.version.cuda else "this torch is a CPU build; install a CUDA one"
            )
            return f"needs an NVIDIA GPU ({build})"
        if hardware.capability < capability:
            return f"needs a GPU of compute capability {capability[0]}.{capability[1]}"
        return None

    bf16 = gpu_lack((8, 0))
    engine_fault = hardware.engine_fault or "it is absent"
    engine = None if hardware.has_transformer_engine else f"{engine_fault}; {GET_ENGINE}"
    lacks = {
        "CPU, FP32 and BF16": None,
        "torch, BF16": bf16,
        "torch, FP8 tensorwise": gpu_lack(FP8_NEEDS["tensorwise"][0]),
        "fused Triton kernels": bf16 or (None if hardware.has_triton else "pip install triton"),
        "Transformer Engine, BF16": _both(bf16, engine),
    }
    for recipe, (capability, _multiple) in FP8_NEEDS.items():
        lacks[f"Transformer Engine, FP8 {recipe}"] = gpu_lack(capability) or engine
    for kernel in ("flash2", "flash3"):
        lacks[ATTENTION_KERNELS[kernel]] = bf16 or attention_lack(kernel, hardware)
    return lacks


def _trials(hardware: Hardware) -> dict[str, str]:
    """The self-check that a run starts with, for each precision that this GPU has."""
    verdicts = {}
    choices: list[dict[str, Any]] = [{"precision": "fp8", "fp8_recipe": recipe} for recipe in FP8_NEEDS]
    with joined_processes() as processes:
        attempt = partial(try_candidate, _LLAMA, row_tokens=_ROW_TOKENS, processes=processes)
        for choice in ({"precision": "bf16"}, *choices):
            try:
                selection = Selection(candidates(TrainSettings(**choice), _LLAMA, hardware, 1), attempt)
            except UnsupportedError:
                continue  # the first table says why
            selection.survey()
            verdicts |= {name_of(trial.execution): trial.verdict for trial in selection.trials}
    return verdicts


def _table(lines: dict[str, str]) -> str:
    width = max(map(len, lines)) + 2
    return "\n".join(f"{name:<{width}}{text}" for name, text in lines.items())


def _both(*lacks: str | None) -> str | None:
    return "; then ".join(filter(None, lacks)) or None


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
