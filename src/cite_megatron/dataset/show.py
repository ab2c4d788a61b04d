"""Describes a dataset: its counts, the lengths of its samples, and a few of them decoded."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from cite_megatron.dataset.store.reader import WATCHED, Dataset
from cite_megatron.dataset.template import PLACES
from cite_megatron.dataset.tokens.tokenizer import RULES, Tokenizer
from cite_megatron.progress import printable

_PERCENTILES = {"shortest": 0, "median": 50, "99%": 99, "longest": 100}


def show_dataset(path: str | Path, samples: int = 3, as_json: bool = False) -> str:
    dataset = Dataset.open(path)
    arms = {
        arm: {**dataset.manifest["arms"][arm], **_look_inside(dataset, arm, samples)} for arm in dataset.arms
    }
    if as_json:
        return json.dumps({**dataset.manifest, "arms": arms}, indent=2)
    lines = [summary_text(dataset.manifest)]
    for name, arm in arms.items():
        lengths = ", ".join(f"{word} {tokens:,}" for word, tokens in arm["sample_tokens"].items())
        lines += ["", f"== {name}: tokens in a sample: {lengths}"]
        for number, sample in enumerate(arm["examples"]):
            about = [str(sample[key]) for key in ("paper", *PLACES, "kind") if key in sample]
            lines += [
                "",
                f"-- sample {number}: {', '.join([*about, str(sample['tokens'])])} tokens",
                sample["text"],
            ]
    return printable("\n".join(lines), keep="\n\t")


def summary_text(manifest: dict[str, Any]) -> str:
    lines = [f"{'arm':<12}{'samples':>14}{'tokens':>17}{'rows':>12}{'full':>9}"]
    for name, arm in manifest["arms"].items():
        lines.append(
            f"{name:<12}{arm['samples']:>14,}{arm['tokens']:>17,}{arm['rows']:>12,}{arm['fill']:>9.2%}"
        )
    tokenizer = manifest["tokenizer"]["name"]
    lines.append(f"rows of {manifest['row_tokens']:,} tokens ({manifest['dtype']}), tokenizer {tokenizer}")
    for name, arm in manifest["arms"].items():
        if "groups" in arm:
            gain = 1 + arm["borrowed_tokens"] / arm["tokens"]
            lines.append(
                f"{name}: a first paper is read once for {arm['samples'] / arm['groups']:.1f} partners, "
                f"which gives {gain:.2f} times the pairs for each token"
            )
    if "training" in manifest:
        training, heldout, settings = manifest["training"], manifest["heldout"], manifest["settings"]
        drawn = f"chains of {size}" if (size := settings.get("papers_per_sample")) else "pairs"
        held = heldout.get("reserved", heldout["papers"])
        watched = f" and {heldout[WATCHED]['pairs']:,} for training to watch" if WATCHED in heldout else ""
        lines += [
            f"{training['linked']:,} linked and {training['unlinked']:,} {settings['negatives']} "
            f"unlinked {drawn}; {training['cut_pairs']:,} cut to fit a row",
            f"held out: {held:,} papers, with {heldout['pairs']:,} pairs to score{watched}",
            f"of the corpus's {manifest['corpus']['papers']:,} papers, {manifest['filtered_papers']:,} "
            f"fail the filters and {manifest['excluded']['papers']:,} are excluded",
        ]
    if "similarity" in manifest:
        kinds = manifest["similarity"]["kinds"]
        lines.append(
            "mean similarity: " + ", ".join(f"{kind} {each['mean']:.3f}" for kind, each in kinds.items())
        )
    return "\n".join(lines)


def _look_inside(dataset: Dataset, arm: str, count: int) -> dict[str, Any]:
    """Rows are shuffled, so the first samples are as good as any."""
    stored = dataset.whole_samples(arm)
    lengths = np.percentile(stored.lengths, list(_PERCENTILES.values()), method="nearest").tolist()
    examples = []
    if count := min(count, len(stored.lengths)):
        dataset.checked(RULES)
        table = dataset.samples(arm)
        facts = [{}] * count if table is None else table.slice(0, count).to_pylist()
        for number, fact in enumerate(facts):
            ids = stored[number].tolist()
            examples.append({**fact, "tokens": len(ids), "text": _decoded(dataset.tokenizer, ids)})
    return {"sample_tokens": dict(zip(_PERCENTILES, lengths, strict=True)), "examples": examples}


def _decoded(tokenizer: Tokenizer, sample: list[int]) -> str:
    """With its special tokens spelled out."""
    begin, names = tokenizer.begin_ids, tokenizer.specials
    start = len(begin) if sample[: len(begin)] == begin else 0
    end = len(sample) - (sample[-1] == tokenizer.end_id)
    before, after = ("".join(names.get(str(id), "") for id in ids) for ids in (sample[:start], sample[end:]))
    return before + tokenizer.reference.library().decode(sample[start:end], skip_special_tokens=False) + after
