"""Estimates an H100's time for one micro-batch from what it launches on the stand-in. It needs no GPU.

    python tools/standin python benchmarks/gpu_budget.py precision=fp8

Launches, FLOPs, bytes, memory and the host's time are counted. The GPU's time is an estimate from assumed
rates. KEY=VALUE takes any key of docs/training.md.
"""

import argparse
import json
import math
import os
import sys
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from training.workload import ABSTRACT_TOKENS, MODELS, Workload, architecture_of

from cite_megatron.errors import CiteMegatronError
from cite_megatron.hardware import Hardware, import_megatron
from cite_megatron.model.batch import Row, count_work
from cite_megatron.plan.candidates import describe
from cite_megatron.processes import Processes, joined_processes
from cite_megatron.run.config import TrainSettings
from cite_megatron.settings import load_config

# What an H100 is assumed to sustain. Its data sheet has 989 TFLOP/s in BF16, 1,979 in FP8 and 3.35 TB/s.
# An FP8 GEMM that sums in full precision, as those of the backward pass must, is reported to be 10 to 20%
# slower than one with fast accumulation (pytorch/ao issue 2377).
FLOPS_PER_SECOND = {
    "GEMM bf16": 700e12,
    "GEMM fp8, fast accumulation": 1300e12,
    "GEMM fp8": 0.85 * 1300e12,
    "GEMM fp32": 50e12,
    "attention": 350e12,
}
BYTES_PER_SECOND = 2.7e12
HOST_BYTES_PER_SECOND = 50e9  # of PCIe 5's 64 GB/s
SECONDS_BETWEEN_LAUNCHES = 1.5e-6
ATTENTION_TILE = 128


@dataclass
class Cost:
    launches: float = 0
    flops: float = 0
    bytes: float = 0
    accumulated_bytes: float = 0
    seconds: float = 0

    def add(self, other: "Cost", times: float = 1) -> None:
        for name, value in asdict(other).items():
            setattr(self, name, getattr(self, name) + times * value)


Costs = dict[tuple[str, str], Cost]  # by kind and name


def attended_pairs(rows: list[Row]) -> float:
    """Pairs of a query and a key in a mean row, in the whole tiles that a causal kernel computes."""
    tiles = 0
    for row in rows:
        for own, whole in zip(row.lengths, row.whole_lengths, strict=True):
            last_keys = np.minimum(np.arange(0, own, ATTENTION_TILE) + ATTENTION_TILE + whole - own, whole)
            tiles += int((-(-last_keys // ATTENTION_TILE)).sum())
    return tiles * ATTENTION_TILE**2 / len(rows)


def price(calls: list[Any], pairs: float) -> Costs:
    """`pairs` is for one micro-batch. A GEMM takes as long as the slower of its FLOPs and its bytes."""
    costs: Costs = defaultdict(Cost)
    for call in calls:
        for event in call.events:
            if event.kind == "gemm":
                kind = f"GEMM {event.name.split()[0]}" + ", fast accumulation" * event.name.endswith("fast")
                seconds = max(event.flops / FLOPS_PER_SECOND[kind], event.bytes / BYTES_PER_SECOND)
                costs[kind, event.name].add(
                    Cost(1, event.flops, event.bytes, event.accumulated_bytes, seconds)
                )
            elif event.name in ("to the device", "to the host"):
                seconds = event.bytes / HOST_BYTES_PER_SECOND
                costs["copies over PCIe", event.name].add(Cost(bytes=event.bytes, seconds=seconds))
            elif event.kind == "collective":
                costs["collectives, not timed", event.name].add(Cost(1, bytes=event.bytes))
        kernels = sum(event.kind == "kernel" for event in call.events)
        if call.query_shape:
            # Two GEMMs in the forward pass and five in the backward pass, for each head.
            flops = (
                (10 if "backward" in call.name else 4) * pairs * call.query_shape[-2] * call.query_shape[-1]
            )
            seconds = flops / FLOPS_PER_SECOND["attention"] + call.bytes / BYTES_PER_SECOND
            costs["attention", call.name].add(Cost(kernels, flops, call.bytes, 0, seconds))
        elif kernels or any(event.name in ("on the device", "memset") for event in call.events):
            cost = Cost(kernels, bytes=call.bytes, seconds=call.bytes / BYTES_PER_SECOND)
            costs["other kernels", call.name].add(cost)
    return costs


def combined(*parts: tuple[Costs, float]) -> Costs:
    costs: Costs = defaultdict(Cost)
    for part, times in parts:
        for key, cost in part.items():
            costs[key].add(cost, times)
    return {key: cost for key, cost in costs.items() if cost.launches > 0 or cost.bytes > 1}


def total(costs: Costs, kind: str | None = None) -> Cost:
    result = Cost()
    for (its_kind, _), cost in costs.items():
        if kind in (None, its_kind):
            result.add(cost)
    return result


def measure(options: argparse.Namespace, processes: Processes) -> dict[str, Any]:
    from standin.traffic import traced_calls

    from cite_megatron.train.trainer import start_trainer

    settings, hardware = load_config(TrainSettings, None, options.settings), Hardware.here()
    row_tokens = options.row_tokens
    shape = architecture_of(
        options.model, **({"num_hidden_layers": options.layers} if options.layers else {})
    )
    work = Workload(
        shape, settings, row_tokens, hardware, processes, options.partners, options.abstract_tokens
    )
    execution = (job := work.job(settings)).execution
    micro_rows = execution.micro_rows
    replicas = processes.count // (execution.tensor_parallel * execution.pipeline_parallel)
    typical = work.rows(0, 512)
    keys = np.array([row.whole_lengths.sum() for row in typical])
    middling = typical[int(np.abs(keys - keys.mean()).argmin())] if options.partners > 1 else typical[0]
    torch.cuda.reset_peak_memory_stats()
    with start_trainer(job.architecture, execution, settings, row_tokens, steps=1000) as trainer:
        if execution.is_stock:
            trainer.model.settle(trainer.readable(typical[:1])[0], row_tokens)

        def batch(micro_batches: int) -> Any:
            return trainer.prepare([middling] * micro_batches * micro_rows * replicas)  # all of one shape

        def host_seconds(micro_batches: int) -> float:
            prepared, started = batch(micro_batches), time.process_time()
            trainer.step(prepared)
            return time.process_time() - started

        def step_costs(micro_batches: int) -> Costs:
            prepared = batch(micro_batches)
            with traced_calls() as calls:
                trainer.step(prepared)
            return price(calls, micro_rows * attended_pairs(typical))

        host_seconds(6)  # compiles
        short, long = (min(host_seconds(count) for _ in range(3)) for count in (2, 6))
        one, five = step_costs(1), step_costs(5)

    each, once = combined((five, 1 / 4), (one, -1 / 4)), combined((one, 5 / 4), (five, -1 / 4))
    summed, per_step = total(each), total(once)
    share_of_step = micro_rows * replicas / settings.step_rows
    seconds = summed.seconds + summed.launches * SECONDS_BETWEEN_LAUNCHES + per_step.seconds * share_of_step
    tokens = micro_rows * replicas * float(np.mean([len(row.tokens) for row in typical]))
    typical_tokens, typical_flops = count_work(shape, typical, frozen=bool(execution.adapters))
    flops_per_token = typical_flops / typical_tokens
    peak_flops = (hardware.peak_flops or math.nan) * processes.count
    return {
        "setup": f"{options.model}, {shape.layers} layers: {describe(execution, hardware, processes.count)}",
        "micro_rows": micro_rows,
        "row_tokens": row_tokens,
        "launches": round(summed.launches),
        "host_seconds": (long - short) / 4,
        "peak_allocated_gib": torch.cuda.max_memory_allocated() / 2**30,
        "peak_reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        "planned_gib": job.bytes_of(execution) / 2**30,
        "estimated_seconds": seconds,
        "estimated_tokens_per_second": tokens / seconds,
        "estimated_pairs_per_second": tokens / seconds * work.pairs_in_a_token(),
        "estimated_mfu": tokens / seconds * flops_per_token / peak_flops,
        "if_accumulation_is_not_hidden": tokens / (seconds + summed.accumulated_bytes / BYTES_PER_SECOND),
        "host_allows_tokens_per_second": tokens / ((long - short) / 4),
        "tables": {"each micro-batch": each, "once a step": once},
    }


def table(title: str, costs: Costs, by_kernel: bool) -> list[str]:
    def line(name: str, cost: Cost) -> str:
        figures = (cost.flops / 1e12, cost.bytes / 1e9, cost.accumulated_bytes / 1e9, cost.seconds * 1e3)
        return f"{name[:53]:<54}{cost.launches:>8.0f}" + "".join(f"{figure:>12.2f}" for figure in figures)

    heads = ("TFLOP", "GB", "accum. GB", "est. ms")
    lines = [f"\n{title:<54}launches" + "".join(f"{head:>12}" for head in heads)]
    for kind in sorted({kind for kind, _ in costs}):
        lines.append(line(f"  {kind}", total(costs, kind)))
        if by_kernel:
            ranked = sorted(costs.items(), key=lambda item: -item[1].seconds)
            lines += [line(f"    {name}", cost) for (its_kind, name), cost in ranked if its_kind == kind]
    return [*lines, line("  total", total(costs))]


_SUMMARY = """
Counted, for a micro-batch of {micro_rows} x {row_tokens:,} tokens
  launches: {launches:,} kernels and GEMMs
  host: {host_seconds:.3f} CPU s without the driver, enough for {host_allows_tokens_per_second:,.0f} tokens/s
  peak GiB: {peak_allocated_gib:.1f} allocated, {peak_reserved_gib:.1f} reserved, {planned_gib:.1f} planned
Estimated, not measured, with the gaps between launches and a share of the optimizer's step
  GPU: {estimated_seconds:.4f} s, {estimated_tokens_per_second:,.0f} tokens/s, {estimated_mfu:.1%} MFU
  pairs: {estimated_pairs_per_second:.1f} a second
  if GEMMs hide none of their accumulation's bytes: {if_accumulation_is_not_hidden:,.0f} tokens/s"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", choices=MODELS, default="llama-3.2-3b")
    parser.add_argument("--layers", type=int, help="default: as many as the model has")
    parser.add_argument("--row-tokens", type=int, default=4096)
    parser.add_argument("--partners", type=int, default=1, help="for each first paper")
    parser.add_argument("--abstract-tokens", type=int, default=ABSTRACT_TOKENS, help="their mean")
    parser.add_argument("--kernels", action="store_true", help="list each kernel and each shape of GEMM")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the summary here")
    options = parser.parse_intermixed_args()
    if "STANDIN_LIBRARY" not in os.environ:
        parser.error("it runs on the stand-in: python tools/standin python benchmarks/gpu_budget.py")
    try:
        import_megatron()
        with joined_processes() as processes:
            report = measure(options, processes)
    except CiteMegatronError as error:
        sys.exit(f"error: {error}")
    if processes.rank == 0:
        print(report["setup"])
        for title, costs in report.pop("tables").items():
            print("\n".join(table(title, costs, options.kernels)))
        print(_SUMMARY.format(**report))
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
