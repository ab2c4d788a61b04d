"""Sizes of models, and runs on two GPUs, that the stand-in's tests share.

Under torchrun it takes configuration files, and exits with the faults of the first run that has any.
It prints how many all-gathers the last step had.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import yaml

from cite_megatron.hardware import import_megatron
from cite_megatron.processes import joined_processes
from cite_megatron.run.config import TrainConfig
from cite_megatron.run.record import read_steps
from cite_megatron.settings import load_config, to_dict

TWO_LAYERS = {"num_hidden_layers": 2}
# A checkpoint takes 12 bytes a parameter, so the runs that save have few ids and a narrow MLP.
SMALL = TWO_LAYERS | {"vocab_size": 2000, "intermediate_size": 1024}


def train_on_two_gpus(model, configure, tmp_path, layouts):
    for name, layout in layouts.items():
        config = configure(model("llama-3.2-3b", **SMALL), name, micro_rows=1, steps=3, **layout)
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(to_dict(config)))
    watch_two_gpus(*tmp_path.glob("*.yaml"))
    assert [len(read_steps(tmp_path / "runs" / name)) for name in layouts] == [3] * len(layouts)


def watch_two_gpus(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "tests.cuda.runs", *arguments],
        env=os.environ
        | {"STANDIN_GPUS": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert not result.stderr, result.stderr
    return result.stdout


if __name__ == "__main__":
    import_megatron()  # first, as the command does
    from tests.cuda.watch import WatchedRun

    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    with joined_processes() as processes:
        for file in options.files:
            run = WatchedRun(load_config(TrainConfig, file), options.steps)
            if run.faults:
                sys.exit(f"{file}: {'; '.join(run.faults)}")
        if processes.rank == 0:
            print(sum(event[:2] == ("collective", "all-gather") for event in run.steps[-1]))
