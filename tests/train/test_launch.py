"""The example scripts, started as they say, train what one plain process trains, and save on SIGTERM."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

from cite_megatron.run.checkpoints import Checkpoints
from cite_megatron.run.config import TrainConfig
from cite_megatron.run.record import read_steps
from cite_megatron.settings import load_config
from cite_megatron.train.loop import train_model
from tests.train.oracles import curve

EXAMPLES = Path(__file__).parents[2] / "examples"

# Slurm's two commands, for a cluster whose two nodes are both this machine.
SLURM = {
    "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
    "srun": 'shift; "$@" & other=$!; "$@" && wait $other',
}


@pytest.fixture
def launch(models, datasets, tmp_path):
    def run(command, family, example, stopping=False, **variables):
        settings = [
            f"model={models[family]}",
            f"data={datasets[family]}",
            "steps=3",
            "batch_rows=3",
            "lr=3e-3",
        ]
        path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
        variables |= {"PATH": path, "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
        options = {"env": os.environ | variables, "cwd": EXAMPLES.parent}
        if stopping:
            stopped = tmp_path / "stopped"
            stop_after_the_first_step(
                [*command, "--output", stopped, *settings, "save_every=0"], stopped, **options
            )
        command = [*command, "--output", tmp_path / "run", *settings]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        launched, plain = (
            load_config(TrainConfig, EXAMPLES / example, settings, {"output": tmp_path / name})
            for name in ("run", "plain")
        )
        train_model(plain)
        assert load_config(TrainConfig, tmp_path / "run" / "config.yaml") == launched
        assert curve(launched) == approx(curve(plain), abs=1e-4)
        return result.stderr

    return run


def test_bash_starts_the_llama_script(launch):
    command = ["bash", "examples/pretrain_llama_cite.sh"]
    assert "backend: 1 x CPU" in launch(
        command, "llama", "pretrain_llama_cite.yaml", stopping=True, NPROC_PER_NODE="1"
    )


def test_torchrun_starts_the_phi_script(launch):
    command = ["torchrun", "--nproc-per-node", "2", "examples/pretrain_phi_cite.sh"]
    assert "backend: 2 x CPU" in launch(command, "phi3", "pretrain_phi_cite.yaml")


def test_the_two_scripts_differ_in_their_comments_alone():
    llama, phi = (
        [line for line in (EXAMPLES / f"pretrain_{name}_cite.sh").read_text().splitlines() if line[:1] != "#"]
        for name in ("llama", "phi")
    )
    assert llama == phi


def stop_after_the_first_step(command, run, **options):
    """The signal goes to the script alone, as Slurm's does. torchrun must never learn of it."""
    with subprocess.Popen([*command, "steps=100000"], stderr=subprocess.PIPE, text=True, **options) as script:
        while script.poll() is None and not read_steps(run):
            time.sleep(0.05)
        script.terminate()
        log = script.communicate()[1]
    assert script.returncode == 1 and "stopped by SIGTERM" in log and "death signal" not in log, log
    assert Checkpoints(run).steps() == [read_steps(run)[-1]["step"]]


def test_two_torchrun_nodes_train_together_from_the_slurm_script(launch, tmp_path):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    log = launch(
        ["bash", "examples/pretrain_multinode.slurm"],
        "llama",
        "pretrain_llama_cite.yaml",
        stopping=True,
        SLURM_JOB_ID="1",
        SLURM_JOB_NUM_NODES="2",
        SLURM_JOB_NODELIST="node[1-2]",
        NPROC_PER_NODE="1",
        RENDEZVOUS_PORT=str(port),
    )
    assert log.count("backend: 2 x CPU") == log.count("step 3: ") == 1
