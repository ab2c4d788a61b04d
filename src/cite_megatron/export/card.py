"""An export's model card: the README.md that the Hugging Face Hub shows. It names no local folder."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from cite_megatron.errors import DamagedError, InputError
from cite_megatron.folders.digests import checksum_of
from cite_megatron.folders.files import atomic_file
from cite_megatron.folders.results import read_manifest
from cite_megatron.hub import split_revision
from cite_megatron.reading import Reading
from cite_megatron.run.checkpoints import Checkpoint
from cite_megatron.run.record import START, Run, loss_warning

CARD = "README.md"

_METHOD = (
    "Asada, Tsujimura, Ishigaki, Egami, Fukuda and Takamura (AIST), "
    "*Citation-Aware Continual Pre-Training for Biomedical Language Models*"
)
# The last section, which `eval` adds. Its checksum tells whether the user has edited it.
_SCORES = re.compile(rb"\n(## Scores\n.*\n)<!-- (\w+) -->\n\Z", re.DOTALL)


def model_card(run: Run, checkpoint: Checkpoint, dtype: str) -> str:
    start, settings = run.start, dict(run.start["settings"])
    on_hub = start.get("base_on_hub", False)
    base = public_name(start)
    revision = f" at revision {_code(start['base_revision'])}" if start.get("base_revision") else ""
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": base} if on_hub else {}
    data = dict(start.get("data") or {})  # release 0.1 recorded none
    template, names = data.pop("template", None), data.pop("blend", None)
    weights = [source["weight"] for source in settings.pop("blend")]
    data |= {"arm": settings.pop("arm"), "fingerprint": start["inputs"]["dataset"]}
    data["blend"] = dict(zip(names or range(1, len(weights) + 1), weights, strict=True)) or None
    data["excluded_papers"] = (start["excluded"] or {}).get("papers")
    measured = {}
    for name, found in run.heldout_figures(checkpoint.step).items():
        size = "pairs" if name == "label_accuracy" else "tokens"
        measured[name] = {
            "step 0": found["start"],
            f"step {checkpoint.step}": found["end"],
            size: found["size"],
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
        "Held-out figures": (
            "On papers and blended text that this run did not read. Step 0 is the base model.",
            _rounded(measured),
        ),
    }
    trained = f"with cite-megatron up to step {checkpoint.step:,}, on {checkpoint.tokens:,} tokens"
    if onto := start.get("onto"):
        origin = (
            f"plus {onto['scale']:g} times the change from training {_code(onto['trained_from'])} {trained}"
        )
    else:
        origin = f"trained further {trained}"
    parts = [
        f"---\n{yaml.safe_dump({**header, 'tags': ['cite-megatron', 'continual-pretraining']})}---",
        "# A continually pre-trained model",
        f"This is {_code(base)}{revision}, {origin}. Its weights are in {dtype}. "
        + ("The licences of both models apply to it." if onto else "The base model's licence applies to it."),
        *([f"**Warning:** {warning}."] if warning else []),
        *(f"## {title}\n\n{text}\n\n{_block(body)}" for title, (text, body) in sections.items() if body),
        f"## Citation\n\nThe method is that of {_METHOD}.",
    ]
    return "\n\n".join(parts) + "\n"


def public_name(start: Mapping[str, Any]) -> str:
    """Of a run's base model."""
    name = start["base_model"]
    return split_revision(name)[0] if start.get("base_on_hub") else Path(name).name


def is_own_card(export: Path) -> bool:
    """Whether the folder's card is as `export` wrote it, or as `add_scores` left it."""
    try:
        expected = read_manifest(export, "model").get("card")
    except (InputError, DamagedError):
        return False
    return (export / CARD).is_file() and checksum_of(_without_scores(export)) == expected


def require_own_card(export: Path) -> None:
    if not is_own_card(export):
        raise InputError(
            f"{export}: has no model card as `export` wrote it; give an export whose README.md is unedited, "
            "or leave out --card"
        )


def add_scores(export: Path, figures: Mapping[str, Any]) -> None:
    """In place of any that were added before."""
    require_own_card(export)
    text = "`count` is the number of questions or texts, and `interval` the 95% interval."
    section = f"## Scores\n\n{text}\n\n{_block(_rounded(figures))}\n\n".encode()
    card = b"%s\n%s<!-- %s -->\n" % (_without_scores(export), section, checksum_of(section).encode())
    if card != (export / CARD).read_bytes():
        with atomic_file(export / CARD) as partial:
            partial.write_bytes(card)


def _without_scores(export: Path) -> bytes:
    card = (export / CARD).read_bytes()
    found = _SCORES.search(card)
    return card[: found.start()] if found and checksum_of(found[1]).encode() == found[2] else card


def _rounded(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values), parse_float=lambda number: round(float(number), 4))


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
