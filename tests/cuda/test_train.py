"""The real `train` on the stand-in: no exception, no late compilation, one wait a step, memory as planned."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from cite_megatron.errors import StoppedError
from cite_megatron.export.stage import export_model
from cite_megatron.hardware import Hardware
from cite_megatron.run.record import read_steps
from cite_megatron.settings import to_dict
from cite_megatron.train import loop, selfcheck
from tests.cuda.runs import SMALL, TWO_LAYERS, train_on_two_gpus, watch_two_gpus
from tests.cuda.watch import WatchedRun, try_here

MODELS = pytest.mark.parametrize("name", ["llama-3.2-3b", "phi-3.5-mini"])
PRECISIONS = pytest.mark.parametrize("precision", ["bf16", "fp8"])


def assert_on_the_tuned_path(run):
    """A candidate that raises is dropped, and the run would go on with a slower one."""
    assert run.execution.fused and run.execution.cublaslt
    in_fp8 = any(event.name.startswith("fp8") for event in run.steps[-1] if event.kind == "gemm")
    assert in_fp8 == (run.config.precision == "fp8")


@MODELS
@PRECISIONS
@pytest.mark.parametrize(
    "settings",
    [{"micro_rows": 1}, {"micro_rows": 2}, {"micro_rows": 1, "recompute_layers": 1}],
    ids=["one_row", "two_rows", "recomputation"],
)
def test_two_layers_train(model, configure, name, precision, settings):
    run = WatchedRun(configure(model(name, **TWO_LAYERS), precision=precision, **settings), steps=4)
    assert run.faults == []
    assert_on_the_tuned_path(run)
    assert all(getattr(run.execution, key) == value for key, value in settings.items())


@MODELS
@PRECISIONS
@pytest.mark.parametrize("micro_rows", [None, 1, 2])
def test_whole_model_trains_in_80_gb(model, configure, name, precision, micro_rows):
    config = configure(model(name), precision=precision, micro_rows=micro_rows, batch_rows=4)
    run = WatchedRun(config, steps=3)
    assert run.faults == []
    assert_on_the_tuned_path(run)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp8", "fp8_output_layer": True},
        {"attention": "sdpa"},
        {"precision": "fp8", "compile": False},
    ],
    ids=["fp8_output_layer", "sdpa", "unfused"],
)
def test_other_settings_train(model, configure, settings):
    run = WatchedRun(configure(model("llama-3.2-3b", **TWO_LAYERS), micro_rows=1, **settings), steps=3)
    assert run.faults == []


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("llama-3.2-3b", {}, {"precision": "fp8"}),
        ("phi-3.5-mini", {}, {}),
        ("llama-3.2-3b", TWO_LAYERS, {"attention": "sdpa", "micro_rows": 2}),
    ],
)
def test_partners_train_in_the_planned_memory(model, configure, partners, name, shape, settings):
    run = WatchedRun(replace(configure(model(name, **shape), **settings), data=partners), steps=3)
    assert run.faults == []
    assert_on_the_tuned_path(run)


def test_whole_8b_model_trains_with_lora_in_24_gb(model, configure, monkeypatch):
    here = Hardware.here
    monkeypatch.setattr(Hardware, "here", lambda: replace(here(), memory_bytes=24 * 10**9))
    run = WatchedRun(configure(model("llama-3.1-8b"), lora={"rank": 16}, batch_rows=2), steps=2)
    assert run.faults == []
    assert run.peak_bytes < 24 * 10**9


@pytest.mark.parametrize(("name", "gigabytes"), [("llama-3.2-3b", 24), ("llama-3.1-8b", 85)])
def test_whole_model_trains_with_its_optimizer_in_host_memory(model, configure, monkeypatch, name, gigabytes):
    """The stand-in keeps no memory for host pages that nothing writes, so the weights are not loaded."""
    card = replace(Hardware.here(), memory_bytes=gigabytes * 10**9, host_bytes=2**37)
    monkeypatch.setattr(Hardware, "here", lambda: card)
    monkeypatch.setattr(loop.Trainer, "load", lambda *_: None)
    run = WatchedRun(configure(model(name), batch_rows=2), steps=2)
    print(f"{run.peak_bytes / 2**30:.1f} GiB at the peak, with {run.execution}")
    assert run.faults == [] and run.execution.offload and run.peak_bytes < card.usable_bytes
    assert_on_the_tuned_path(run)


@pytest.mark.parametrize("settings", [{}, {"recompute_layers": 2, "offload": True}], ids=["plain", "frugal"])
def test_transformers_own_layers_train(model, configure, settings):
    config = configure(model("llama-3.2-3b", **TWO_LAYERS), backend="transformers", micro_rows=1, **settings)
    run = WatchedRun(config, steps=3)
    assert run.faults == [] and run.execution.is_stock
    assert sum("flash" in event.name for event in run.steps[-1]) >= 3 * 2 * 2  # rows, layers, passes


def test_whole_width_gemma_trains_on_plain_layers(model, configure):
    layers = TWO_LAYERS | {"sliding_window_pattern": 2}
    assert WatchedRun(configure(model("gemma-3-4b", **layers), micro_rows=1), steps=3).faults == []


@pytest.mark.parametrize(("name", "precision"), [("llama-3.2-3b", "fp8"), ("phi-3.5-mini", "bf16")])
def test_a_stopped_run_saves_resumes_and_exports(model, configure, monkeypatch, name, precision):
    config = configure(model(name, **SMALL), precision=precision, micro_rows=1, steps=5, save_every=3)
    step = loop.Trainer.step

    def stopped_step(*arguments, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return step(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="after step 1 "):
        patch.setattr(loop.Trainer, "step", stopped_step)
        patch.setattr(selfcheck, "try_candidate", try_here)
        loop.train_model(config)
    resumed = WatchedRun(config)
    assert resumed.faults == []
    assert len(resumed.steps) == 4
    assert [record["step"] for record in read_steps(Path(config.output))] == [1, 2, 3, 4, 5]
    exported = export_model(config.output, Path(config.output).with_name("model"))
    assert (exported / "model.safetensors").is_file()


def test_two_gpus_train_and_save_without_a_warning_from_a_library(model, configure, tmp_path):
    layouts = {
        "data": {},
        "tensor": {"tensor_parallel": 2, "sequence_parallel": True, "precision": "fp8"},
        "pipeline": {"pipeline_parallel": 2},
        "transformers": {"backend": "transformers", "offload": True},
    }
    train_on_two_gpus(model, configure, tmp_path, layouts)


def test_every_gather_of_weights_but_the_first_has_gemms_beside_it(model, configure, tmp_path):
    """`WatchedRun.faults` looks for that. The layers have their real size, which decides the buckets."""
    config = configure(model("llama-3.2-3b", num_hidden_layers=7), micro_rows=1)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(to_dict(config)))
    gathers = int(watch_two_gpus("--steps=2", tmp_path / "run.yaml"))
    assert gathers >= 4
