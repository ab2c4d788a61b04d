"""The self-check keeps a path that is right, and drops one that is wrong, in a trial or on the real weights.

tests/cuda/test_trials.py has the candidates that end their process.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from pytest import approx

from benchmarks.training.workload import architecture_of
from cite_megatron.errors import UnsupportedError
from cite_megatron.model import gemm
from cite_megatron.model.batch import Row
from cite_megatron.model.execution import Adapters, Execution
from cite_megatron.plan.job import Job
from cite_megatron.processes import joined_processes
from cite_megatron.train import bench, selfcheck
from cite_megatron.train.loop import train_model
from cite_megatron.train.megatron import megatron_started
from cite_megatron.train.selfcheck import Selection
from cite_megatron.train.trials import Trial
from tests.model.emulation import emulated_gpu
from tests.train import work
from tests.train.conftest import random_samples
from tests.train.oracles import curve
from tests.train.tiny import write_tiny_model

PLAIN = Execution(torch.device("cpu"), "bf16")
FUSED = replace(PLAIN, fused=True)
ENGINE = replace(PLAIN, backend="transformer_engine")
_accumulate = gemm.Gemms.accumulate


def without_rope():
    from cite_megatron.model.tuned.heads import split_heads

    def split(groups, rotation, *rest):
        no_angle = torch.stack([torch.ones_like(rotation[0]), torch.zeros_like(rotation[1])])
        return split_heads(groups, no_angle, *rest)

    return patch("cite_megatron.model.tuned.layer.split_heads", split)


def not_a_number():
    return patch(
        "cite_megatron.model.tuned.layer.swiglu_gradient",
        lambda _, inputs, __: torch.full_like(inputs, math.nan),
    )


def overwriting():
    """The reference's GEMMs have this fault too."""

    def accumulate(gemms, weight, left, right):
        weight.main_grad.zero_()
        _accumulate(gemms, weight, left, right)

    return patch.object(gemm.Gemms, "accumulate", accumulate)


def reading_8192_logits():
    from cite_megatron.model.tuned import vocabulary

    score = vocabulary.score
    return patch.object(
        vocabulary, "score", lambda logits, *rest: score(logits[:, :8192].contiguous(), *rest)
    )


def fp8_gradients_times(factor=0.7):
    def accumulate(gemms, weight, left, right):
        scaled = replace(left, scale=left.scale * factor) if gemms.input_cast else left
        _accumulate(gemms, weight, scaled, right)

    return patch.object(gemm.Gemms, "accumulate", accumulate)


def fp8_gradients_a_tenth_short():
    return fp8_gradients_times(0.9)


def verdict(execution, fault=nullcontext, shares=False, **changes):
    """In Triton's interpreter. A CPU has no CUDA events."""
    with (
        joined_processes(),
        emulated_gpu(),
        megatron_started(PLAIN) as groups,
        patch.object(bench, "_best_milliseconds", lambda work: work() is None or 1.0),
        fault(),
    ):
        return Trial(
            execution,
            *bench.Bench(architecture_of("tiny", **changes), execution, groups, 32, shares).attempt(),
        ).verdict


@pytest.mark.parametrize(
    "execution",
    [
        replace(FUSED, cublaslt=True, tensor_parallel=2),
        replace(PLAIN, precision="fp8", micro_rows=2, recompute_layers=2, recast_layers=1),
        replace(PLAIN, adapters=Adapters(4, 2.0, ("q_proj", "down_proj"))),
    ],
)
def test_a_path_that_is_right_passes(execution, ranks):
    assert ranks.run(1, verdict, execution)[0].startswith("yes")


@pytest.mark.parametrize(
    ("execution", "fault", "reason"),
    [
        (FUSED, without_rope, "no: the gradient of model.layers.0.self_attn"),
        (FUSED, not_a_number, "is nan% from fp32"),
        (PLAIN, overwriting, "no: the gradient of"),
        (replace(PLAIN, precision="fp8"), fp8_gradients_times, "from fp32"),
        (replace(PLAIN, precision="fp8"), fp8_gradients_a_tenth_short, "no: the scale of model.layers.0."),
    ],
)
def test_a_planted_fault_is_found(execution, fault, reason, ranks):
    assert reason in ranks.run(1, verdict, execution, fault)[0]


def aligned_with_the_first_key():
    """As torch's own `is_causal` is. It changes nothing unless a sample borrows."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return patch.object(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, key, value, _mask, **options: attend(
            query, key, value, **options | {"is_causal": True}
        ),
    )


def test_the_check_covers_partners(ranks):
    assert ranks.run(1, verdict, FUSED, nullcontext, True)[0].startswith("yes")
    assert ranks.run(1, verdict, PLAIN, aligned_with_the_first_key, False)[0].startswith("yes")
    assert ranks.run(1, verdict, PLAIN, aligned_with_the_first_key, True)[0].startswith("no: the")


def verdict_with_9000_ids(fault):
    return verdict(FUSED, fault, vocab_size=9000)


def test_a_loss_that_reads_part_of_the_vocabulary_is_found(ranks):
    assert ranks.run(1, verdict_with_9000_ids, reading_8192_logits)[0].startswith("no: the loss is")


def selection(candidates, outcomes):
    """`outcomes` has a time or a failure for each candidate that may be tried."""

    def attempt(execution):
        outcome = outcomes[execution]
        if isinstance(outcome, Trial):
            return outcome
        return Trial(execution, outcome) if isinstance(outcome, str) else Trial(execution, None, 0, outcome)

    return Selection(candidates, attempt)


@pytest.fixture
def logged():
    with patch.object(selfcheck, "log") as log:
        yield lambda level: [call.args[0] % call.args[1:] for call in getattr(log, level).call_args_list]


def test_the_fastest_wins_and_a_slower_form_is_tried_only_when_it_is_needed(logged):
    chosen = selection([ENGINE, FUSED, PLAIN], {ENGINE: 3, FUSED: 2, PLAIN: 4})
    best = chosen.fastest()
    assert best.execution == FUSED and len(chosen.trials) == 2 and logged("warning") == []
    assert logged("info") == [
        "passed over Transformer Engine layers, BF16: 3.0 ms a micro-batch, against 2.0"
    ]
    for expected in (ENGINE, PLAIN):
        chosen.drop(best, "its loss is wrong")
        best = chosen.fastest()
        assert best.execution == expected
    chosen.drop(best, "its loss is wrong too")
    with pytest.raises(UnsupportedError, match="Transformer Engine layers, BF16: its loss is wrong;"):
        chosen.fastest()


@pytest.mark.parametrize(
    "failure",
    [
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable",
        "CalledProcessError: Command '['/usr/bin/gcc', 'cuda_utils.c']' returned non-zero exit status 1.",
    ],
)
def test_falling_back_is_a_warning_with_the_cause_and_the_cure(failure, logged):
    assert selection([FUSED, PLAIN], {FUSED: failure, PLAIN: 4}).fastest().execution == PLAIN
    [warning] = logged("warning")
    assert failure in warning and "Triton needs a C compiler and Python's headers" in warning


def test_a_gpu_that_admits_no_second_process_runs_what_torch_ships_or_what_was_named(logged):
    tuned = replace(FUSED, compile=True)
    outcomes = {each: Trial(each, "the device is busy", took_place=False) for each in (ENGINE, tuned, PLAIN)}
    assert selection([ENGINE, tuned, PLAIN], outcomes).fastest().execution == PLAIN
    assert all("Default compute mode" in warning for warning in logged("warning"))
    assert selection([ENGINE], outcomes).fastest().execution == ENGINE


def train_with_an_fp8_path_first(config, fault):
    """The fault is on the last rank alone. A CPU has no trials, so only the real weights can show it."""
    fp8 = replace(PLAIN, precision="fp8", tensor_parallel=config.tensor_parallel)
    planted = fault if torch.distributed.get_rank() == 1 else nullcontext
    with patch.object(Job, "candidates", [fp8, replace(fp8, precision="fp32")]), planted():
        train_model(config)


def fp8_gradients_reversed():
    return fp8_gradients_times(-3.0)


def test_a_path_that_is_wrong_on_the_real_weights_gives_way_before_the_first_step(configure, ranks, tmp_path):
    settings = {"steps": 2, "tensor_parallel": 2}
    right, wrong, plain = (configure(tmp_path / name, **settings) for name in ("right", "wrong", "plain"))
    log = ranks.log(2, train_with_an_fp8_path_first, right, nullcontext)
    assert "the price of FP8: on the first rows its loss is" in log and "dropped" not in log
    log = ranks.log(2, train_with_an_fp8_path_first, wrong, fp8_gradients_reversed)
    assert "FP8 (tensorwise) is dropped: on the first rows" in log
    ranks.run(2, train_model, plain)
    assert curve(wrong) == curve(plain) != curve(right)


def fp8_figures(model, samples, execution):
    """After a step, so that sharded weights have yet to be gathered."""
    rows = [Row.of(samples)] * 2
    with work.loaded_trainer(model, precision="fp8", **execution) as trainer:
        loss, plain_loss, gap = trainer.compare_with_plain(rows)
        first = trainer.step(rows).loss
        measured, as_trained = (trainer.sample_losses(rows[:1], flag).sum() for flag in (False, True))
        weights = [(block, view.numpy().copy()) for block, view in trainer.weights()]
    return (loss, plain_loss, gap.error, first, measured, as_trained), weights


@pytest.mark.parametrize("execution", [{}, {"pipeline_parallel": 2}])
def test_fp8_tells_its_gap_and_measures_held_out_losses_in_bf16(execution, ranks, tmp_path):
    from transformers import AutoModelForCausalLM

    folder = write_tiny_model(tmp_path, "llama", head_dim=16, dtype="bfloat16")
    model, samples = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), random_samples(3, 1)

    def summed_loss():
        ids = [torch.tensor([sample]) for sample in samples]
        return sum(model(each, labels=each).loss.item() * (each.shape[1] - 1) for each in ids)

    results = ranks.run(2, fp8_figures, folder, samples, execution)
    loss, plain_loss, error, first, measured, as_trained = results[0][0]
    assert loss == approx(first, rel=1e-6) and 0.02 < error < 0.35
    assert plain_loss == approx(summed_loss() / sum(len(sample) - 1 for sample in samples), rel=5e-4)
    for block, values in (pair for _, weights in results for pair in weights):
        model.state_dict()[block.tensor][block.region] = torch.from_numpy(values).bfloat16()
    assert abs(measured - summed_loss()) < abs(as_trained - summed_loss()) / 3


@pytest.mark.parametrize("name", ["llama-3.2-3b", "gemma-3-4b"])
def test_right_fp8_passes_with_room_to_spare_in_a_trial_of_two_layers(name):
    """If the second compounded the first one's rounding, a run that needs recomputation would be refused."""
    narrow = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    shape = architecture_of(name, **narrow, head_dim=64, vocab_size=512)
    with joined_processes(), megatron_started(PLAIN) as groups, patch.object(bench.Bench, "_time"):
        trial = bench.Bench(shape, replace(PLAIN, precision="fp8", recompute_layers=1), groups, 128)
        failure, error, *_ = trial.attempt()
    assert failure is None and error < 0.25
