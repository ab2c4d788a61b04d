"""With its state in host memory, the optimizer gives the same run, and the planner turns that on to fit."""

import re
from dataclasses import replace

import pytest
from pytest import approx

from benchmarks.training.workload import architecture_of
from cite_megatron.cli.app import main
from cite_megatron.errors import UnsupportedError
from cite_megatron.plan.job import Job
from cite_megatron.run.config import TrainSettings
from tests.train import work
from tests.train.machines import H100, LLAMA, choose
from tests.train.oracles import curve, exported_tensors, plain_loop

STEADY = {"schedule": "wsd", "wsd_decay_share": 0, "warmup_share": 0, "log_to": ()}


def test_it_trains_as_adamw_does(configure, tmp_path):
    work.train_in_small_slabs(config := configure(tmp_path / "run", "qwen2", steps=5, offload=True))
    model, losses, norms = plain_loop(config)
    assert curve(config) == approx(losses, abs=1e-5) and curve(config, "grad_norm") == approx(norms, rel=1e-4)
    name = "model.layers.1.mlp.up_proj.weight"
    assert exported_tensors(config)[name] == approx(model.state_dict()[name], abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"precision": "bf16"}, {"tensor_parallel": 2}, {"backend": "transformers"}],
    ids=["data", "tensor", "transformers"],
)
def test_a_run_resumes_with_it_and_without(configure, ranks, tmp_path, settings):
    plain, mixed = (configure(tmp_path / name, steps=6, **STEADY, **settings) for name in ("plain", "mixed"))
    legs = [replace(mixed, steps=steps, offload=steps != 4) for steps in (2, 4, 6)]
    ranks.run(2, work.train_in_small_slabs, plain, *legs)
    limit = 2e-3 if "precision" in settings else 1e-5
    assert curve(mixed) == approx(curve(plain), abs=limit)
    assert curve(mixed, "heldout_loss")[-1] == approx(curve(plain, "heldout_loss")[-1], abs=limit)


def test_the_planner_offloads_only_where_nothing_else_fits_and_counts_the_host():
    card, large = replace(H100, memory_bytes=24 * 10**9), architecture_of("llama-3.1-8b")
    assert not choose(H100).offload and not choose(card, lora={"rank": 16}).offload
    for architecture, hardware in ((LLAMA, card), (large, H100)):
        job = Job(TrainSettings(), architecture, hardware, 1, 4096)
        assert job.execution.offload and job.fits(job.execution)
    with pytest.raises(UnsupportedError, match=r"needs 89\.\d GiB of host memory .* there is 64\.0 GiB"):
        replace(job, hardware=replace(H100, host_bytes=64 << 30)).refuse_unless_it_fits()


def test_a_dry_run_plans_for_a_card_of_a_given_size(configure, tmp_path, capsys):
    config = configure(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "train",
                "--dry-run",
                "--gpu-memory=10",
                f"--model={config.model}",
                f"--data={config.data}",
                "offload=true",
            ]
        )
    assert re.search(r"(?s)of 9\.6 GiB usable: fits.*host memory", capsys.readouterr().out)
