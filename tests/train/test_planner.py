"""What a run is planned to hold, and how it is fitted into a GPU's memory."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.training.workload import architecture_of
from cite_megatron.cli.app import main
from cite_megatron.errors import UnsupportedError
from cite_megatron.plan.dry_run import ESTIMATED_MFU, plan_run
from cite_megatron.plan.job import Job
from cite_megatron.plan.memory import estimate_memory
from cite_megatron.run.config import TrainConfig, TrainSettings
from cite_megatron.settings import load_config
from tests.train import work
from tests.train.conftest import edit_config
from tests.train.machines import H100, LLAMA, choose
from tests.train.tiny import write_tiny_model


def planned(architecture, execution, processes=1):
    return estimate_memory(architecture, execution, TrainSettings(), processes, 4096)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_llama_fits_one_h100_with_no_recomputation(precision):
    architecture = architecture_of("llama-3.2-3b")
    execution = choose(H100, architecture, precision=precision)
    assert planned(architecture, execution).fits(H100)
    assert execution.recompute_layers == 0


def test_fp8_weight_caches_force_no_layer_of_phi_into_recomputation():
    """Its weights and optimizer alone take 64 GiB, so even BF16 recomputes some layers."""
    architecture = architecture_of("phi-3.5-mini")
    bf16, fp8 = (choose(H100, architecture, precision=precision) for precision in ("bf16", "fp8"))
    assert planned(architecture, fp8).fits(H100)
    assert fp8.recompute_layers <= bf16.recompute_layers < 10


@pytest.mark.quick
def test_micro_batches_grow_while_they_fit():
    sizes = []
    for gib in (79, 139):
        hardware = replace(H100, memory_bytes=gib << 30)
        execution = choose(hardware, batch_rows=840)  # which every size up to 8 divides
        assert planned(LLAMA, execution).fits(hardware)
        assert not planned(LLAMA, replace(execution, micro_rows=execution.micro_rows + 1)).fits(hardware)
        sizes.append(execution.micro_rows)
    assert sizes[0] < sizes[1]
    assert choose(hardware, micro_rows=2).micro_rows == 2
    assert choose(hardware, processes=8, batch_rows=8).micro_rows == 1  # or replicas would stand idle


def test_the_planned_state_is_what_a_trainer_holds(models):
    with work.loaded_trainer(models["mistral"], precision="bf16") as trainer:
        planned = estimate_memory(trainer.architecture, trainer.execution, TrainSettings(), 1, 256)
        parameters, optimizer = list(trainer.model.parameters()), trainer.optimizer
        assert planned.weights == sum(parameter.nbytes for parameter in parameters)
        assert planned.gradients == sum(parameter.main_grad.nbytes for parameter in parameters)
        assert planned.optimizer == sum(
            t.nbytes for s in optimizer.shards for t in optimizer.state(s).values()
        )


def test_a_dry_run_suggests_a_layout_that_fits_and_writes_nothing(configure, tmp_path, capsys):
    model = write_tiny_model(tmp_path / "model")
    edit_config(model, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    config = configure(tmp_path / "run", model=model, batch_rows=64)
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "train",
                "--dry-run",
                "--model",
                config.model,
                "--data",
                config.data,
                "offload=false",
                "--steps",
                "7",
                "--output",
                config.output,
            ]
        )
    plan = capsys.readouterr().out
    assert "7 of 1 row" in plan and "DOES NOT FIT" in plan and "estimated, not measured" in plan
    assert not (tmp_path / "run").exists()

    gpus, words = re.search(r"(\d+) GPUs? with (.*) \(about", plan).groups()
    places = {key: getattr(config, key) for key in ("model", "data", "output")}
    assert ": fits" in plan_run(load_config(TrainConfig, None, words.split(), places), int(gpus))


@pytest.mark.parametrize(
    ("name", "gigabytes", "settings"),
    [
        ("llama-3.2-3b", 16, {}),
        ("llama-3.2-3b", 24, {"offload": False}),
        ("llama-3.2-3b", 85, {"micro_rows": 16, "recompute_layers": 0}),
        ("llama-3.1-8b", 85, {"distributed_optimizer": False, "offload": False}),
    ],
)
def test_every_way_that_a_refusal_names_fits(name, gigabytes, settings):
    def job(*words, gpus=1):
        card = replace(H100, memory_bytes=gigabytes * 10**9)
        return Job(
            load_config(TrainSettings, None, [*given, *words]), architecture_of(name), card, gpus, 4096
        )

    given = [f"{key}={value}" for key, value in settings.items()]
    with pytest.raises(UnsupportedError, match="the run does not fit") as refusal:
        job().refuse_unless_it_fits()
    ways = re.findall(r"(\d+) GPUs? with (.*?) \(about", str(refusal.value))
    assert ways and ways[0][0] == "1"
    for gpus, words in ways:
        advised = job(*words.split(), gpus=int(gpus))
        assert advised.fits(advised.execution)


def test_advice_after_running_out_of_memory_never_names_a_setting_that_is_at_its_limit():
    job = Job(TrainSettings(), LLAMA, H100, 1, 4096)
    roomy = replace(choose(H100), micro_rows=4)
    assert job.smaller_than(roomy) == "set micro_rows=2"
    assert job.smaller_than(replace(roomy, micro_rows=1)) == "set micro_rows=1 recompute_layers=28"
    tight = replace(roomy, micro_rows=1, recompute_layers=28)
    assert job.smaller_than(tight) == "set offload=true"
    assert "1 GPU with lora.rank=16" in job.smaller_than(replace(tight, offload=True))


def test_the_planner_the_readme_and_the_manual_have_one_estimate():
    root = Path(__file__).parents[2]
    table = (root / "docs/benchmarks.md").read_text()
    mfu, speeds = (re.search(f"Estimated {row}(.*)", table)[1] for row in ("MFU", "tokens a second"))
    assert [int(each) / 100 for each in re.findall(r"\d+", mfu)[:3]] == list(ESTIMATED_MFU.values())
    bf16, fp8, _, with_output, _ = re.findall(r"[\d,]+", speeds)
    said = f"of {bf16} tokens a second in BF16 and {fp8} in FP8, or {with_output} with the output layer"
    assert said in " ".join((root / "README.md").read_text().split())
