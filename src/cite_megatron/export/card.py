"""An export's model card: the README.md that the Hugging Face Hub shows. It names no local folder."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from cite_megatron.hub import split_revision
from cite_megatron.reading import Reading
from cite_megatron.run.checkpoints import Checkpoint
from cite_megatron.run.record import START, Run, loss_warning

CARD = "README.md"

_METHOD = (
    "Asada, Tsujimura, Ishigaki, Egami, Fukuda and Takamura (AIST), "
    "*Citation-Aware Continual Pre-Training for Biomedical Language Models*"
)
_HELD_OUT = ("heldout_loss", "label_accuracy")


def model_card(run: Run, checkpoint: Checkpoint, dtype: str) -> str:
    start, settings = run.start, dict(run.start["settings"])
    on_hub = start.get("base_on_hub", False)
    base = split_revision(start["base_model"])[0] if on_hub else Path(start["base_model"]).name
    revision = f" at revision {_code(start['base_revision'])}" if start.get("base_revision") else ""
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": base} if on_hub else {}
    data = dict(start.get("data") or {})  # release 0.1 recorded none
    template, names = data.pop("template", None), data.pop("blend", None)
    weights = [source["weight"] for source in settings.pop("blend")]
    data |= {"arm": settings.pop("arm"), "fingerprint": start["inputs"]["dataset"]}
    data["blend"] = dict(zip(names or range(1, len(weights) + 1), weights, strict=True)) or None
    data["excluded_papers"] = (start["excluded"] or {}).get("papers")
    measured = {
        f"step {line['step']}": figures
        for line in run.metrics()
        if line["step"] in (0, checkpoint.step)
        and (figures := {name: round(line[name], 4) for name in _HELD_OUT if name in line})
    }
    reading = Reading.read(run.path / START, start)
    stages = {f"run {number}": stage for number, stage in enumerate(reading.stages, 1)}
    warning = loss_warning(run.loss_change(checkpoint.step))
    sections = {
        "Data": ("The dataset, and the arm of it that the model read.", data),
        "What it has read": (
            "Every run since the base model's makers released it. `reading.parquet` identifies the papers. "
            "Where `unknown` gives a reason, the model may have read others too.",
            stages | {"unknown": list(reading.unknown) or None},
        ),
        "Template": ("How papers and labels were written. Prompt the model in the same form.", template),
        "Settings": ("Those that decide the weights.", settings),
        "Held-out figures": ("On papers that this run did not read. Step 0 is the base model.", measured),
    }
    parts = [
        f"---\n{yaml.safe_dump({**header, 'tags': ['cite-megatron', 'continual-pretraining']})}---",
        "# A continually pre-trained model",
        f"This is {_code(base)}{revision}, trained further with cite-megatron up to step "
        f"{checkpoint.step:,}, on {checkpoint.tokens:,} tokens. Its weights are in {dtype}. "
        "The base model's licence applies to it.",
        *([f"**Warning:** {warning}."] if warning else []),
        *(f"## {title}\n\n{text}\n\n{_block(body)}" for title, (text, body) in sections.items() if body),
        f"## Citation\n\nThe method is that of {_METHOD}.",
    ]
    return "\n\n".join(parts) + "\n"


def _block(values: Mapping[str, Any]) -> str:
    """A line of JSON for each value, so that no text of the user's can end the block."""
    lines = (
        f"{key}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value is not None
    )
    return "\n".join(["```yaml", *lines, "```"])


def _code(text: str) -> str:
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {' '.join(text.split())} {ticks}" if "`" in text else f"`{' '.join(text.split())}`"
