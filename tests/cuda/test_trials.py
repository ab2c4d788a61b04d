"""No trial can end the run: a candidate that kills the CUDA context, crashes or hangs is dropped."""

import ctypes
import logging
import time
from dataclasses import replace

import pytest
import torch
from standin.events import library

from cite_megatron.errors import UnsupportedError
from cite_megatron.hardware import Hardware
from cite_megatron.train import loop, selfcheck, trials
from tests.cuda.runs import SMALL
from tests.cuda.watch import WatchedRun


def attempt_with_a_fault_in_each_fast_path():
    """This runs in the trial's process."""
    execution = trials._bench.candidate
    if execution.cublaslt:
        library().standin_kill_context()
    elif execution.fused:
        ctypes.string_at(0)
    elif execution.attention == "flash2":
        time.sleep(3600)
    return trials.Trial(execution, *trials._bench.attempt())


def test_the_run_survives_all_three_and_trains_on_what_is_left(model, configure, monkeypatch, caplog):
    outcome, limit = trials._outcome, trials.LIMIT_SECONDS

    def impatient(child, task, arguments, execution, output):
        hangs = task is trials._attempt and not execution.fused and execution.attention == "flash2"
        monkeypatch.setattr(trials, "LIMIT_SECONDS", 1 if hangs else limit)
        return outcome(child, task, arguments, execution, output)

    monkeypatch.setattr(trials, "_attempt", attempt_with_a_fault_in_each_fast_path)
    monkeypatch.setattr(trials, "_outcome", impatient)
    with caplog.at_level(logging.WARNING, "cite_megatron"):
        run = WatchedRun(configure(model("llama-3.2-3b", **SMALL), micro_rows=1), steps=2, real_trials=True)
    assert run.execution.is_plain and run.faults == []
    context, crash, hang = (message for message in caplog.messages if "is dropped" in message)
    assert "illegal memory access" in context
    assert "it crashed its process (SIGSEGV)" in crash
    assert "it gave no answer in 1 seconds" in hang


def test_a_plan_that_does_not_fit_is_refused_before_anything_is_tried_or_loaded(
    model, configure, monkeypatch
):
    here = Hardware.here
    monkeypatch.setattr(Hardware, "here", lambda: replace(here(), memory_bytes=16 * 10**9))
    monkeypatch.setattr(selfcheck, "try_candidate", lambda *_: pytest.fail("a candidate was tried"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(
        UnsupportedError, match=r"does not fit.* use 1 GPU with lora.rank=16 .*, or \d GPUs with"
    ):
        loop.train_model(configure(model("llama-3.2-3b"), steps=1))
    assert torch.cuda.max_memory_allocated() - before < 2**20
