"""Kills a stage at seeded moments, or fills its disk, in forked processes, which need import nothing."""

import multiprocessing
import random
import resource
import signal
import time

import torch

from cite_megatron.folders.ownership import LEDGER


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def assert_survives_faults(stage, folder):
    """`stage(output)` writes a folder."""

    def child(output, disk_bytes):
        torch.set_num_threads(1)  # the parent's OpenMP threads do not survive the fork
        if disk_bytes:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (disk_bytes, disk_bytes))
        stage(output)

    def run(output, seconds=300, disk_bytes=None):
        process = multiprocessing.get_context("fork").Process(target=child, args=(output, disk_bytes))
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        return process.exitcode

    stage(folder / "warm")
    started = time.monotonic()
    assert run(folder / "unbroken") == 0
    seconds, draw = time.monotonic() - started, random.Random(0)
    broken, expected = folder / "broken", contents(folder / "unbroken")
    assert run(broken, disk_bytes=400) == 1
    assert not (broken / "manifest.json").exists()
    for _ in range(6):
        run(broken, seconds * draw.random())
        # The list of own files is tidied after the manifest arrives.
        present = contents(broken) | {LEDGER: expected[LEDGER]}
        assert "manifest.json" not in present or expected.items() <= present.items()
    assert run(broken) == 0
    assert contents(broken) == expected
