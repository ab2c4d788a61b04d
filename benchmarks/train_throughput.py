"""Measures real tokens and pairs a second in training, beside a transformers loop and stock megatron-core.

    python benchmarks/train_throughput.py --model llama-3.2-3b --model phi-3.5-mini --json speed.json
    torchrun --nproc-per-node 8 benchmarks/train_throughput.py tensor_parallel=2 --only torch-bf16

Weights and tokens are random, and padding is not counted. KEY=VALUE takes any key of docs/training.md.
"""

import argparse
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from training.workload import ABSTRACT_TOKENS, MODELS, Workload, architecture_of

from cite_megatron.errors import CiteMegatronError, SettingsError, UnsupportedError
from cite_megatron.folders.files import write_json
from cite_megatron.hardware import Hardware, import_megatron
from cite_megatron.processes import Processes, joined_processes
from cite_megatron.run.config import TrainSettings
from cite_megatron.settings import load_config

_COLUMNS = {
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
    "pairs_per_second": ("pairs/s", "{:,.3f}"),
    "against_one_partner": ("x one partner", "{:.2f}"),
    "against_transformers": ("x transformers", "{:.2f}"),
    "against_compiled": ("x compiled", "{:.2f}"),
    "mfu": ("MFU", "{:.1%}"),
    "peak_memory_gib": ("peak GiB", "{:.1f}"),
    "data_wait_share": ("data wait", "{:.2%}"),
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--model", action="append", choices=MODELS, help="default: llama-3.2-3b, on CPU smollm2"
    )
    parser.add_argument(
        "--only", action="append", metavar="LOOP", help="a name from the table; repeat for more"
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not")
    parser.add_argument("--row-tokens", type=int, help="default: 4,096, on CPU 1,024")
    parser.add_argument("--partners", type=int, default=1, help="also run each of our loops with so many")
    parser.add_argument("--abstract-tokens", type=int, default=ABSTRACT_TOKENS, help="their mean")
    parser.add_argument("--layers", type=int, help="default: as many as the model has")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="DIR",
        help="sum each loop's time by kind of kernel, and write its trace",
    )
    options = parser.parse_intermixed_args(arguments)
    if min(options.steps, options.partners, options.abstract_tokens) < 1:
        parser.error("--steps, --partners and --abstract-tokens must be 1 or more")
    return options


def run(options: argparse.Namespace, processes: Processes) -> dict[str, Any]:
    from training.race import available_backends, contenders, measure

    hardware = Hardware.here()
    batch_rows = (32 if hardware.is_gpu else 2) * processes.count
    settings = load_config(TrainSettings, None, [f"batch_rows={batch_rows}", *options.settings])
    if settings.step_rows % processes.count:
        raise SettingsError(f"the peers need batch_rows to be a multiple of {processes.count}")
    row_tokens = options.row_tokens or (4096 if hardware.is_gpu else 1024)
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {}
    report = {
        "device": f"{processes.count} x {hardware.name}",
        "threads": torch.get_num_threads(),
        "versions": {name: metadata.version(name) for name in ("torch", "megatron-core", "transformers")},
        "row_tokens": row_tokens,
        "abstract_tokens": options.abstract_tokens,
        "batch_rows": settings.step_rows,
        "steps": options.steps,
        "layers": options.layers,
        "profiled": bool(options.profile),
        "results": results,
    }
    depth = {"num_hidden_layers": options.layers} if options.layers else {}
    for model in options.model or ["llama-3.2-3b" if hardware.is_gpu else "smollm2-135m"]:
        work = Workload(architecture_of(model, **depth), settings, row_tokens, hardware, processes)
        work = replace(work, abstract_tokens=options.abstract_tokens)
        loops, sharing = contenders(work), replace(work, partners=options.partners)
        if unknown := set(options.only or ()) - set(loops):
            raise UnsupportedError(f"{', '.join(unknown)} cannot run here; the loops are {', '.join(loops)}")
        results[model] = {}
        for name in options.only or loops:
            if processes.rank == 0:
                print(f"{model}: {name}", file=sys.stderr)
            trace = options.profile and options.profile / f"{model.replace('.', '_')}-{name}"
            results[model][name] = measure(work, loops[name], options.steps, trace)
            if options.partners > 1 and name in available_backends(work):
                shared = measure(sharing, contenders(sharing)[name], options.steps, None)
                if alone := "error" not in shared and results[model][name].get("pairs_per_second"):
                    shared["against_one_partner"] = shared["pairs_per_second"] / alone
                results[model][f"{name}, {options.partners} partners"] = shared
            _add_ratios(results[model])
            if options.json and processes.rank == 0:
                write_json(options.json, report)
    return report


def _add_ratios(loops: dict[str, dict[str, Any]]) -> None:
    for key, peer in {
        "against_transformers": "transformers",
        "against_compiled": "transformers-compiled",
    }.items():
        if reference := loops.get(peer, {}).get("tokens_per_second"):
            for figures in loops.values():
                if "error" not in figures:
                    figures[key] = figures["tokens_per_second"] / reference


def table(report: dict[str, Any]) -> str:
    lines = []
    for model, loops in report["results"].items():
        lines.append(
            f"{model} on {report['device']}".ljust(40) + "".join(f"{c[0]:>16}" for c in _COLUMNS.values())
        )
        for name, figures in loops.items():
            cells = [
                "-" if figures.get(key) is None else c[1].format(figures[key]) for key, c in _COLUMNS.items()
            ]
            lines.append(f"  {name:<38}" + (figures.get("error") or "".join(f"{cell:>16}" for cell in cells)))
            for kind, spent in figures.get("profile", {}).get("kinds", {}).items():
                lines.append(
                    f"    {kind:<36}{spent['share']:>16.1%} of the time, {spent['launches']:,} launches"
                )
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    try:
        import_megatron()
        with joined_processes() as processes:
            report = run(options, processes)
    except CiteMegatronError as error:
        sys.exit(f"error: {error}")
    if processes.rank == 0:
        print(table(report))
    if any(figures.get("raised") for loops in report["results"].values() for figures in loops.values()):
        sys.exit("error: a loop failed, as said above")


if __name__ == "__main__":
    main()
