"""Runs a function on several ranks. They are forked from one helper process, which imports megatron once."""

import gc
import importlib
import io
import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any


@dataclass
class Outcome:
    exit_code: int
    value: Any = None
    error: BaseException | None = None
    log: str = ""


class Ranks:
    def __init__(self):
        self._helper = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_import_all)

    def attempt(self, count, function, *arguments, kill_survivors=True):
        """An Outcome for each rank. When one is killed so are the others, as on a lost node, unless told."""
        return self._helper.submit(_launch, count, function, arguments, kill_survivors).result()

    def run(self, count, function, *arguments):
        """Each rank's value. All must succeed."""
        return [outcome.value for outcome in self._succeed(count, function, arguments)]

    def log(self, count, function, *arguments):
        """What rank 0 logs. All must succeed."""
        return self._succeed(count, function, arguments)[0].log

    def close(self):
        self._helper.shutdown()

    def _succeed(self, count, function, arguments):
        outcomes = self.attempt(count, function, *arguments)
        for outcome in outcomes:
            assert outcome.exit_code == 0 and outcome.error is None, outcome.log
        return outcomes


def _import_all():
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET="1")
    from cite_megatron.hardware import import_megatron

    # The last two would load at their first use, in every rank anew.
    modules = ["cite_megatron.train.loop", "cite_megatron.export.stage", "tests.train.work"]
    modules += ["pyarrow.dataset", "transformers.models.auto.configuration_auto"]
    import_megatron()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or every rank would walk, and so copy, all that was imported


def _launch(count, function, arguments, kill_survivors):
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            fork.Process(target=_rank, args=(n, count, folder, function, arguments)) for n in range(count)
        ]
        for rank in ranks:
            rank.start()
        while alive := [rank for rank in ranks if rank.is_alive()]:
            hung = not wait([rank.sentinel for rank in alive], timeout=900)
            if hung or (kill_survivors and any(rank.exitcode == -signal.SIGKILL for rank in ranks)):
                for rank in alive:
                    rank.kill()
        outcomes = []
        for number, rank in enumerate(ranks):
            file = folder / f"{number}.result"
            result = pickle.loads(file.read_bytes()) if rank.exitcode == 0 else {}
            outcomes.append(Outcome(rank.exitcode, **result))
        return outcomes


def _rank(number, count, folder, function, arguments):
    import torch.distributed as dist

    from cite_megatron.progress import log

    store = dist.FileStore(f"{folder}/store", count) if count > 1 else dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=number, world_size=count)
    lines = io.StringIO()
    log.handlers, log.propagate = [logging.StreamHandler(lines)], False
    log.setLevel(logging.INFO)
    try:
        result = {"value": function(*arguments)}
    except Exception as error:
        traceback.print_exc(file=lines)
        result = {"error": error}
    (folder / f"{number}.result").write_bytes(pickle.dumps({**result, "log": lines.getvalue()}))
