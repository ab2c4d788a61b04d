"""Starts a study's training and scoring, and lets the trainer save when the study is told to stop."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cite_megatron.errors import StoppedError
from cite_megatron.folders.files import atomic_file
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.hardware import gpu_count
from cite_megatron.settings import to_dict
from cite_megatron.study.config import StudyConfig
from cite_megatron.workers import STOP_FILE_VARIABLE, stop_requests

_STOP_FILE = ".stop"


@dataclass(frozen=True)
class Stage:
    """One piece of work, as a command and as a call that does the same."""

    arguments: Sequence[str]
    settings: Any
    output: Path
    call: Callable[[], object]
    trains: bool = True


def run_stage(stage: Stage, config: StudyConfig) -> None:
    """The settings are saved beside the output, so that the stage can also be run by hand."""
    study, file = Path(config.output), stage.output.with_name(f"{stage.output.name}.settings.yaml")
    claim(study, file)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(file) as partial:
        partial.write_text(yaml.safe_dump(to_dict(stage.settings), sort_keys=False), encoding="utf-8")
    launcher = _launcher(config, stage.trains)
    if not (launcher or stage.trains):
        stage.call()  # scoring keeps its answers as it goes, so SIGTERM may simply end it
        return
    with stop_requests() as request:
        if launcher:
            words = ["-m", "cite_megatron", *stage.arguments, f"--output={stage.output}", f"--config={file}"]
            failed = _run_command([*launcher, *words], stage, config, request.is_set)
        else:
            stage.call()
            failed = False
        if failed or request.is_set():
            cause = "was told to stop" if request.is_set() else "failed, as said above"
            raise StoppedError(
                f"{stage.output}: {stage.arguments[0]} {cause}; the same study command goes on from here"
            )


def _launcher(config: StudyConfig, trains: bool) -> Sequence[str]:
    """What stands before `-m cite_megatron`, or nothing for work that is done in this process.

    A stage on GPUs gets a process of its own, so that it starts with their whole memory.
    """
    gpus = gpu_count()
    processes = config.processes or gpus
    if trains and config.launcher:
        return config.launcher
    if trains and processes > 1:
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={processes}"]
    return [sys.executable] if gpus else []


def _run_command(
    command: Sequence[str], stage: Stage, config: StudyConfig, must_stop: Callable[[], bool]
) -> bool:
    """Whether it failed. A trainer is asked to stop through a file, since launchers kill what they signal."""
    study = Path(config.output)
    stop_file = study / _STOP_FILE
    remove_own(study, stop_file)
    claim(study, stop_file)
    environment = {**os.environ, STOP_FILE_VARIABLE: str(stop_file.absolute())}
    if not (stage.trains and config.launcher):  # a user's launcher may import the files beside it
        environment["PYTHONSAFEPATH"] = "1"  # or a script in the working folder could shadow a library
    try:
        # A stage's own results are progress here: stdout is for the study's table.
        with subprocess.Popen(command, stdout=2, env=environment) as process:
            while process.returncode is None and not must_stop():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            if stage.trains:
                stop_file.touch()
            else:
                process.terminate()
        return process.returncode != 0
    finally:
        remove_own(study, stop_file)
