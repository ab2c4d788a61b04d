"""Small datasets whose papers are known by number, for tests of what a model has read."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

import cite_megatron as cm
from cite_megatron.dataset.store.reader import Dataset

STORED = Path(__file__).parent / "compatibility" / "stored"
COUNT = 300
QUIET = {"steps": 1, "batch_rows": 1, "log_to": (), "heldout_rows": 0, "label_trials": 0}


def original(n):
    title = f"The long story of gene {n}, in mice." if n % 50 else "Editorial"
    return {"id": str(n), "doi": f"10.1000/p{n}", "title": title, "abstract": f"We measured gene {n}."}


def build(folder, model, listing=original, **settings):
    folder.mkdir()
    with (folder / "papers.jsonl").open("w") as stream:
        for n in range(1, COUNT + 1):
            cited = [listing(other)["id"] for other in (n - 1, n - 2, n // 2) if other > 0]
            print(json.dumps({**listing(n), "references": cited}), file=stream)
    config = cm.BuildConfig(**{"tokenizer": model, "pairs": 60, "row_tokens": 256, **settings})
    cm.build_dataset([folder / "papers.jsonl"], folder / "data", config, workers=1)
    return Dataset.open(folder / "data")


def papers_in(dataset, arm="aware"):
    samples = dataset.samples(arm).to_pydict()
    return {*samples["first"], *samples["second"]}


def change_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][3] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
