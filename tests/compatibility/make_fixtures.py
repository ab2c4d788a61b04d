"""Stores tiny results and their inputs in today's formats: python -m tests.compatibility.make_fixtures NAME

They are a study, which holds a folder of most kinds that users keep, an unfinished run, a LoRA run, and the
exports for other tools. Run this when a format's version rises.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import yaml

import cite_megatron as cm
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.study.synthetic import write_synthetic_pubmed
from cite_megatron.workers import STOP_FILE_VARIABLE
from tests.train.tiny import write_tiny_model

STORED = Path(__file__).parent / "stored"
SETTINGS = {
    "model": "base",
    "output": "study",
    "inputs": "papers",
    "arms": ["aware"],
    "build": {"pairs": 8, "row_tokens": 512, "heldout_pairs": 4},
    "train": {"steps": 2, "batch_rows": 1, "lr": 0.01, "log_to": []},
    "eval": {"tasks": ["heldout_pairs", "pair_probes"], "limit": 4},
    "workers": 1,
}
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
SHAPE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}  # which stock megatron has


def make_fixtures(folder):
    folder.mkdir(parents=True)
    with contextlib.chdir(folder), _base_by_relative_path():
        write_synthetic_pubmed("papers", 150, words=10)
        write_tiny_model("base", **SHAPE)
        Path("study.yaml").write_text(yaml.safe_dump(SETTINGS, sort_keys=False))
        cm.run_study(cm.load_config(cm.StudyConfig, Path("study.yaml")))

        # The stopped run leaves its batch to the default, and the LoRA run its rate.
        [dataset] = Path("study/datasets").iterdir()
        given = {"model": "base", "data": str(dataset), "steps": 2, "log_to": []}
        cm.train_model(
            cm.TrainConfig(**given, output="lora", batch_rows=1, lora={"rank": 2, "targets": ["v_proj"]})
        )
        stop = {STOP_FILE_VARIABLE: "study.yaml"}  # any file that exists
        with mock.patch.dict(os.environ, stop), contextlib.suppress(cm.StoppedError):
            cm.train_model(cm.TrainConfig(**given, output="unfinished"))
        cm.export_model("lora", "adapter", format="adapter")
        [run] = Path("study/runs").glob("*/")
        cm.export_model(run, "megatron", format="megatron")
    # These name the machine that made them, and nothing needs them.
    for file in [*folder.rglob(".*.lock"), *folder.rglob(".inputs.json"), *folder.rglob(".runs")]:
        file.unlink()
    (folder / "unfinished/.run.lock").touch()  # with no manifest, this tells what the folder is


def _base_by_relative_path():
    """A run records where its base model lies, which would be a folder of this machine."""
    return mock.patch.object(Pretrained, "pinned", "base")


if __name__ == "__main__":
    make_fixtures(STORED / sys.argv[1])
