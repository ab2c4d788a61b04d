"""Says which backends this machine has, whether they work, and how to get the others."""

import platform
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from cite_megatron.errors import UnsupportedError
from cite_megatron.hardware import Hardware, gpu_count, import_megatron
from cite_megatron.model.execution import Execution
from cite_megatron.plan.candidates import FP8_NEEDS, candidates, lacks, name_of
from cite_megatron.pretrained.architecture import read_architecture
from cite_megatron.processes import joined_processes
from cite_megatron.run.config import TrainSettings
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
    hardware = Hardware.here()
    lines = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    lines["device"] = f"{gpu_count() or 1} x {hardware.name}, {hardware.memory_bytes / 2**30:.0f} GiB"
    for name, lack in missing_parts(hardware).items():
        lines[name] = f"no: {lack}" if lack else "yes"
    report = _table(lines)
    if hardware.is_gpu and (trials := _trials(hardware)):
        report += f"\n\nThe self-check, with times for one row of Llama-3.2-3B:\n{_table(trials)}"
    return report


def missing_parts(hardware: Hardware) -> dict[str, str | None]:
    """For each backend, what it lacks here, or None."""

    flash = Execution(hardware.device, "bf16", attention="flash2")
    engine = Execution(hardware.device, "bf16", backend="transformer_engine")
    parts = {
        "CPU, FP32 and BF16": Execution(hardware.device),
        "torch, BF16": flash,
        "torch, FP8 tensorwise": replace(flash, precision="fp8"),
        "fused Triton kernels": replace(flash, compile=True),
        "FlashAttention-3": replace(flash, attention="flash3"),
        "Transformer Engine, BF16": engine,
        **{
            f"Transformer Engine, FP8 {each}": replace(engine, precision="fp8", fp8_recipe=each)
            for each in FP8_NEEDS
        },
    }
    return {name: "; it also ".join(lacks(part, _LLAMA, hardware)) or None for name, part in parts.items()}


def _trials(hardware: Hardware) -> dict[str, str]:
    """The self-check that a run starts with, for each precision that this GPU has."""
    import_megatron()
    from cite_megatron.train.selfcheck import Selection

    verdicts: dict[str, str] = {}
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


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
