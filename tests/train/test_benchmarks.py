"""The GPU check and the benchmark, on a tiny model."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from pytest import approx

from cite_megatron.model import attend, attention


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_the_check_passes_on_every_precision(script, tmp_path):
    script("check_gpu").main(["--json", str(tmp_path / "check.json")])
    report = json.loads((tmp_path / "check.json").read_text())
    assert list(report["checks"]) == [
        f"torch-{each}{form}" for each in ("fp32", "bf16", "fp8") for form in ("", ", partners")
    ]
    assert all(finding["passed"] for findings in report["checks"].values() for finding in findings)
    alone, shared = report["benchmark"]["results"]["tiny"].values()
    assert alone["tokens_per_second"] / alone["pairs_per_second"] == approx(2 * 329 + 17)
    assert shared["against_one_partner"] == approx(shared["pairs_per_second"] / alone["pairs_per_second"])


def test_the_check_fails_if_samples_see_each_other(script, monkeypatch, capsys):
    def leaky(self, query, key, value, *_, **__):
        return attend._attend((query, key, value), None, None)

    monkeypatch.setattr(attention.TorchAttention, "forward", leaky)
    monkeypatch.setattr(script("training.checks"), "TRACKED_STEPS", 1)
    with pytest.raises(SystemExit, match="a check failed"):
        script("check_gpu").main(["--no-benchmark"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith("FAILED") for line in lines if "worst gradient" in line] == [True] * 6
    assert [line.endswith("FAILED") for line in lines if "neighbour" in line][:4] == [True] * 4


def test_every_loop_trains_and_is_reported(script, tmp_path):
    loops = ["torch-fp32", "transformers", "megatron-core"]
    options = ["--model=tiny", "--steps=1", "--row-tokens=64", f"--json={tmp_path}/speed.json"]
    script("train_throughput").main(
        [*options, f"--profile={tmp_path}", *(f"--only={loop}" for loop in loops)]
    )
    results = json.loads((tmp_path / "speed.json").read_text())["results"]["tiny"]
    for loop in loops:
        # Random tokens cannot be predicted, so a loop that works stays near the log of the vocabulary.
        assert results[loop]["last_loss"] == approx(torch.tensor(512).log().item(), abs=0.1)
        assert "aten::mm" in (tmp_path / f"tiny-{loop}.txt").read_text()
    assert results["transformers"]["against_transformers"] == 1


def test_the_benchmark_takes_a_layout(script, ranks, tmp_path):
    ranks.run(2, _benchmark, ["tensor_parallel=2", "--only=torch-fp32", "--only=transformers"], tmp_path)
    report = json.loads((tmp_path / "speed.json").read_text())
    assert "tensor 2" in report["results"]["tiny"]["torch-fp32"]["setup"]
    assert report["results"]["tiny"]["torch-fp32"]["against_transformers"] > 0


def _benchmark(arguments, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        options = ["--model=tiny", "--steps=1", "--row-tokens=64", f"--json={folder}/speed.json"]
        importlib.import_module("train_throughput").main([*options, *arguments])
