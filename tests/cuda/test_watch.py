"""Each fault that test_train.py looks for is planted in a step here, and must be found."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from cite_megatron.train import loop
from tests.cuda.runs import SMALL
from tests.cuda.watch import WatchedRun


@pytest.fixture
def faults_with(model, configure, monkeypatch):
    def faults_with(planted):
        step, numbers = loop.Trainer.step, itertools.count(1)

        def faulty_step(*arguments, **options):
            planted(next(numbers))
            return step(*arguments, **options)

        monkeypatch.setattr(loop.Trainer, "step", faulty_step)
        config = configure(model("llama-3.2-3b", **SMALL), precision="fp8", micro_rows=1)
        return WatchedRun(config, steps=2).faults

    return faults_with


@triton.jit
def _store(target, value: tl.constexpr):
    tl.store(target, value)


def test_a_kernel_that_is_compiled_for_each_step_is_found(faults_with):
    faults = faults_with(lambda step: _store[(1,)](torch.empty(1, device="cuda"), step))
    assert faults == ["step 2 compiles 1 more kernels"]


def test_a_second_wait_is_found(faults_with):
    assert faults_with(lambda _: torch.ones(1, device="cuda").item()) == ["step 2 waits for the GPU 2 times"]


def test_memory_past_the_plan_is_found(faults_with):
    [fault] = faults_with(lambda _: torch.empty(4 << 30, dtype=torch.uint8, device="cuda"))
    assert "past the plan" in fault


def test_a_kernel_that_is_given_host_memory_raises(faults_with):
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        faults_with(lambda _: _store[(1,)](torch.empty(1), 0))
