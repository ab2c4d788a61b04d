"""The real Transformer Engine on the stand-in. It is on the path only under `tools/standin --engine`."""

import importlib.util
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from cite_megatron.errors import StoppedError
from cite_megatron.export.stage import export_model
from cite_megatron.run.record import read_steps
from cite_megatron.train import loop, selfcheck
from tests.cuda.runs import SMALL, TWO_LAYERS, train_on_two_gpus
from tests.cuda.watch import WatchedRun, try_here

assert importlib.util.find_spec("transformer_engine"), "start this with tools/test_cuda.sh -k engine"

ENGINE = {"backend": "transformer_engine"}
PRECISIONS = {
    "bf16": {"precision": "bf16"},
    "tensorwise": {"precision": "fp8"},
    "blockwise": {"precision": "fp8", "fp8_recipe": "blockwise"},
}


def assert_on_the_engine(run):
    assert run.faults == []
    assert run.execution.backend == "transformer_engine"
    in_fp8 = any(event.name.startswith("fp8") for event in run.steps[-1] if event.kind == "gemm")
    assert in_fp8 == (run.config.precision == "fp8")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_two_layers_train_and_the_log_names_the_attention_kernel(model, configure, precision, caplog):
    config = configure(model("llama-3.2-3b", **TWO_LAYERS), micro_rows=1, **ENGINE, **PRECISIONS[precision])
    with caplog.at_level(logging.INFO, "cite_megatron"):
        run = WatchedRun(config, steps=3, real_trials=precision == "bf16")
    assert_on_the_engine(run)
    assert any(event.name == "cudnn" for event in run.steps[-1])
    assert "Transformer Engine layers with cuDNN attention" in caplog.text


def test_partners_attend_through_torchs_flash_kernel(model, configure, partners):
    config = configure(model("llama-3.2-3b", **TWO_LAYERS), micro_rows=1, precision="fp8", **ENGINE)
    assert_on_the_engine(run := WatchedRun(replace(config, data=partners), steps=3))
    assert any("flash" in event.name for event in run.steps[-1])


def test_phi_trains_with_recomputation(model, configure):
    config = configure(model("phi-3.5-mini", **SMALL), precision="fp8", micro_rows=2, recompute_layers=1)
    assert_on_the_engine(WatchedRun(replace(config, **ENGINE), steps=3))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_whole_model_trains_in_80_gb(model, configure, precision):
    config = configure(model("llama-3.2-3b"), batch_rows=4, **ENGINE, **PRECISIONS[precision])
    assert_on_the_engine(WatchedRun(config, steps=3))


def test_a_run_resumes_from_either_backend_on_the_other_and_exports(model, configure, monkeypatch):
    config = configure(model("llama-3.2-3b", **SMALL), precision="fp8", micro_rows=1, steps=4)
    step, backends = loop.Trainer.step, []

    def stopped_step(trainer, *arguments, **options):
        backends.append(trainer.execution.backend)
        os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *arguments, **options)

    for backend in ("transformer_engine", "torch"):
        with monkeypatch.context() as patch, pytest.raises(StoppedError):
            patch.setattr(loop.Trainer, "step", stopped_step)
            patch.setattr(selfcheck, "try_candidate", try_here)
            loop.train_model(replace(config, backend=backend))
    assert backends == ["transformer_engine", "torch"]
    assert_on_the_engine(WatchedRun(replace(config, **ENGINE)))
    assert [record["step"] for record in read_steps(Path(config.output))] == [1, 2, 3, 4]
    exported = export_model(config.output, Path(config.output).with_name("model"))
    assert (exported / "model.safetensors").is_file()


def test_each_parallel_layout_trains_and_saves(model, configure, tmp_path):
    layouts = {
        "data": PRECISIONS["tensorwise"],
        "tensor": {"tensor_parallel": 2},
        "sequence": {"tensor_parallel": 2, "sequence_parallel": True, **PRECISIONS["blockwise"]},
        "pipeline": {"pipeline_parallel": 2},
    }
    train_on_two_gpus(model, configure, tmp_path, {name: each | ENGINE for name, each in layouts.items()})
