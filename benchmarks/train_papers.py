"""Runs the main job as a user would: trains with torchrun, stops the run, resumes it, and exports the model.

    python benchmarks/train_papers.py --model models/llama --data data/llama precision=fp8

Only the model's config and tokenizer are read, and its weights are random. The loss must fall, and
transformers must find the run's last held-out loss in the export. KEY=VALUE takes any training setting.
"""

import argparse
import gc
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from training.findings import Finding, print_findings, records
from transformers import AutoConfig, AutoModelForCausalLM

from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.errors import CiteMegatronError
from cite_megatron.export.stage import export_model
from cite_megatron.folders.files import write_json
from cite_megatron.hardware import Hardware, import_megatron
from cite_megatron.pretrained.files import Pretrained
from cite_megatron.run.record import BASELINE, METRICS, Run, read_steps

SCRIPT = Path(__file__).parents[1] / "examples" / "pretrain_llama_cite.sh"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_HELDOUT_ROWS = 4
_TRAINING = ["steps=24", "batch_rows=8", "lr=1e-4", "warmup_share=0.2", "label_trials=16", "log_to=[]"]
# The model, a checkpoint and the export of Llama-3.2-3B then fit on a disk of 64 GiB.
_SMALL_DISK = ["save_every=0", "keep_checkpoints=1", "checkpoint_moments=bf16", "overwrite_checkpoint=true"]


def write_random_model(name: str, folder: Path, layers: int | None) -> None:
    source = Pretrained.open(name)
    config = AutoConfig.from_pretrained(source.folder, **({"num_hidden_layers": layers} if layers else {}))
    torch.manual_seed(0)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for file in source.companion_files():
        if file.parent == source.folder and file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    gc.collect()
    torch.cuda.empty_cache()


def train(arguments: list[str], run: Path, stop: bool) -> None:
    """With `stop`, SIGTERM comes after the second step. It goes to the worker, which can take its time."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with subprocess.Popen([*torchrun, SCRIPT, f"--output={run}", *arguments]) as process:
        while stop and process.poll() is None:
            if (run / METRICS).exists() and len(read_steps(run)) >= 2:
                for worker in psutil.Process(process.pid).children():
                    worker.terminate()
                break
            time.sleep(0.01)
    if not (any(run.glob("checkpoints/step-*")) if stop else process.returncode == 0):
        raise CiteMegatronError("training failed, as said above")
    if stop and Run.open(run).finished:
        raise CiteMegatronError("the run ended before it could be stopped; raise steps")


@torch.no_grad()
def heldout_loss_in_transformers(model_folder: Path, data: Path) -> float:
    from cite_megatron.plan.rows import PackedRows

    model = AutoModelForCausalLM.from_pretrained(model_folder).to(DEVICE)
    rows = PackedRows(Dataset.open(data), "aware", heldout=True, vocabulary=model.config.vocab_size)
    losses, targets = [], []
    for row in (rows[number] for number in range(min(_HELDOUT_ROWS, len(rows)))):
        for sample in np.split(row.tokens.astype(np.int64), row.lengths.cumsum()[:-1]):
            ids = torch.as_tensor(sample, device=DEVICE)[None]
            losses.append(model(ids, labels=ids, use_cache=False).loss.item())
            targets.append(len(sample) - 1)
    return float(np.average(losses, weights=targets))


def stages(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each stage's name and figures, as it ends."""
    model, run, export = scratch / "model", scratch / "run", scratch / "export"
    write_random_model(options.model, model, options.layers)
    yield "write the model", {}

    arguments = [f"--model={model}", f"--data={options.data}", *_TRAINING, *_SMALL_DISK, *options.settings]
    arguments.append(f"heldout_rows={_HELDOUT_ROWS}")
    train(arguments, run, stop=True)
    yield "train and save", {"stopped_after_step": len(read_steps(run)), "steps": read_steps(run)}

    train(arguments, run, stop=False)
    steps = read_steps(run)
    speed = statistics.median(step["tokens_per_second"] for step in steps)
    yield "resume, train and save", {"steps": steps, "median_tokens_per_second": speed}

    export_model(run, export)
    yield "export", {}

    first, last = json.loads((run / BASELINE).read_text())["heldout_loss"], steps[-1]["heldout_loss"]
    exported = heldout_loss_in_transformers(export, options.data)
    findings = [
        Finding.of_ratio("held-out loss, of the first", last, first, 0.95),
        Finding.of_ratio("the export's, against the run's", abs(exported - last), last, 0.01),
    ]
    print_findings(findings)
    yield "check the export", {"checks": records(findings)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", required=True, metavar="NAME|DIR")
    parser.add_argument("--data", type=Path, required=True, metavar="DATASET")
    parser.add_argument("--layers", type=int, help="default: as many as the model has")
    parser.add_argument("--scratch", type=Path, metavar="DIR", help="where the files lie until the end")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here after each stage")
    options = parser.parse_intermixed_args(arguments)
    report: dict[str, Any] = {"device": f"1 x {Hardware.here().name}", "seconds": {}}
    try:
        import_megatron()
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            started = time.monotonic()
            for stage, figures in stages(options, Path(scratch)):
                report["seconds"][stage], started = time.monotonic() - started, time.monotonic()
                report |= figures
                print(f"{stage}: {report['seconds'][stage]:.0f} s")
                if options.json:
                    write_json(options.json, report)
    except CiteMegatronError as error:
        sys.exit(f"error: {error}")
    print(f"{report['median_tokens_per_second']:,.0f} tokens/s in the median step, on {report['device']}")
    if not all(finding["passed"] for finding in report["checks"]):
        sys.exit("error: a check failed")


if __name__ == "__main__":
    main()
