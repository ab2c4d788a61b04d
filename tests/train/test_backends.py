"""Which backends a GPU may try, what the doctor says of them, and the kernels that torch.compile makes."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import yaml
from pytest import approx
from torch._dynamo.testing import CompileCounterWithBackend

from benchmarks.training.workload import architecture_of
from cite_megatron.cli.app import main
from cite_megatron.errors import UnsupportedError
from cite_megatron.hardware import tf32_off
from cite_megatron.model import execution
from cite_megatron.model.batch import Row
from cite_megatron.plan.candidates import candidates, name_of
from cite_megatron.processes import joined_processes
from cite_megatron.run.config import TrainSettings
from cite_megatron.run.record import read_steps
from cite_megatron.settings import to_dict
from cite_megatron.train.doctor import missing_parts
from cite_megatron.train.entry import set_cuda_connections
from tests.train import work
from tests.train.conftest import random_samples
from tests.train.machines import A100, H100, LLAMA, WITH_ENGINE, choose


def names(hardware, architecture=LLAMA, **settings):
    return [name_of(each) for each in candidates(TrainSettings(**settings), architecture, hardware, 1)]


def test_auto_lists_the_tuned_backends_first_and_plain_torch_last():
    forms = ("fused torch layers on cuBLASLt", "fused torch layers", "torch layers")
    assert names(replace(WITH_ENGINE, has_flash3=True), precision="fp8") == [
        "Transformer Engine layers, FP8 (tensorwise)",
        *(
            f"{form} with {kernel}, FP8 (tensorwise)"
            for form in forms
            for kernel in ("FlashAttention-2", "FlashAttention-3")
        ),
        "torch layers with attention per sample, FP8 (tensorwise)",
    ]
    assert names(replace(A100, has_triton=False), backend="torch") == [
        "torch layers with FlashAttention-2, BF16",
        "torch layers with attention per sample, BF16",
    ]
    assert choose(WITH_ENGINE, precision="fp32").backend == "torch"


def test_what_is_asked_for_by_name_is_the_only_candidate():
    assert names(WITH_ENGINE, backend="transformer_engine") == ["Transformer Engine layers, BF16"]
    assert names(WITH_ENGINE, attention="flash2", compile=False) == [
        "torch layers with FlashAttention-2, BF16"
    ]
    assert all("fused" in name for name in names(H100, compile=True))


def test_a_kernel_that_is_named_and_absent_is_refused():
    with pytest.raises(
        UnsupportedError, match="FlashAttention-3, BF16 cannot run: it needs a Hopper GPU, and"
    ):
        names(H100, attention="flash3")


@pytest.mark.parametrize(
    ("message", "hardware", "changes", "settings"),
    [
        ("compute capability 8.9", A100, {}, {}),
        ("compute capability 10.0", WITH_ENGINE, {}, {"fp8_recipe": "mxfp8"}),
        ("blockwise. cannot run: it needs Transformer Engine", H100, {}, {"fp8_recipe": "blockwise"}),
        ("multiples of 16, and the MLP width on each rank is 4104", H100, {"intermediate_size": 8208}, {}),
        ("multiples of 128", WITH_ENGINE, {"intermediate_size": 8256}, {"fp8_recipe": "blockwise"}),
    ],
)
def test_fp8_where_it_cannot_run_is_refused(message, hardware, changes, settings):
    with pytest.raises(UnsupportedError, match=message):
        choose(
            hardware,
            architecture_of("llama-3.2-3b", **changes),
            2,
            precision="fp8",
            tensor_parallel=2,
            **settings,
        )


def test_the_doctor_names_what_each_machine_lacks(capsys):
    def lacking(hardware):
        return {name.removeprefix("Transformer ") for name, lack in missing_parts(hardware).items() if lack}

    assert lacking(replace(WITH_ENGINE, has_flash3=True)) == {"Engine, FP8 mxfp8"}
    assert {name for name in lacking(A100) if "FP8" not in name} == {"FlashAttention-3"}
    assert (
        sum("FP8" in name for name in lacking(A100)) == sum("Engine" in name for name in lacking(H100)) == 4
    )
    with pytest.raises(SystemExit, match="0"):
        main(["doctor"])
    assert re.search(r"torch, BF16 +no: needs an NVIDIA GPU", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raise OSError('undefined symbol: cublasLtGrouped')", "undefined symbol"),
        ("__import__('os').abort()", "status -6"),
    ],
)
def test_a_transformer_engine_that_does_not_load_costs_only_that_backend(fault, said, configure, tmp_path):
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine" / "__init__.py").write_text(fault)
    config = configure(tmp_path / "run", steps=1, log_to=())
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(to_dict(config)))
    program = (
        "import cite_megatron as cm; from cite_megatron.cli.app import main; "
        "cm.train_model(cm.load_config(cm.TrainConfig, 'run.yaml')); main(['doctor'])"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(read_steps(tmp_path / "run")) == 1
    assert re.search(f"Transformer Engine, BF16 +no: .*does not load .*{said}", done.stdout)


@pytest.mark.parametrize(
    ("capability", "tensor_parallel", "present", "expected"),
    [
        ("9.0", 2, None, "1"),
        ("9.0", 1, None, "8"),
        ("10.0", 2, None, "32"),
        (None, 2, None, "1"),
        ("9.0", 2, "4", "4"),
    ],
)
def test_cuda_gets_megatron_bridges_number_of_queues(
    capability, tensor_parallel, present, expected, tmp_path
):
    if capability:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {capability}; echo {capability}")
        (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": str(tmp_path)} | ({"CUDA_DEVICE_MAX_CONNECTIONS": present} if present else {})
    with patch.dict(os.environ, variables, clear=True):
        set_cuda_connections(tensor_parallel)
        assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == expected


def test_tf32_is_off_while_the_processes_are_joined():
    with tf32_off():  # which puts this process's own setting back
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with joined_processes():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_kernels_compile_whole_and_once(precision, models, monkeypatch):
    """`fullgraph` makes a graph break an error. The graphs are run as traced, which needs no C++ compiler."""
    counter, compile_graph = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_graph(function, backend=counter, **options)
    )
    monkeypatch.setattr(execution, "_compiled", execution.functools.cache(execution._compiled.__wrapped__))
    batches = [[Row.of(random_samples(2 + step, seed=step))] for step in range(3)]
    losses, graphs = {}, []
    for compiled in (False, True):
        settings = {"settings": TrainSettings(lr=1e-3), "precision": precision, "compile": compiled}
        with work.loaded_trainer(models["qwen3"], **settings) as trainer:
            for rows in batches:
                losses.setdefault(compiled, []).append(trainer.step(rows).loss)
                graphs.append(counter.frame_count)
    assert losses[True] == approx(losses[False], rel=1e-5 if precision == "fp32" else 1e-2)
    assert graphs[2] == 0 and graphs[3] == graphs[5] >= 5
