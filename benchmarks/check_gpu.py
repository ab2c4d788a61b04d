"""Checks every backend that this machine has, and then measures their speed. It needs no network.

    python benchmarks/check_gpu.py --json check.json

The exit status is 1 if a check fails. Without a GPU the same checks run on a tiny model, FP8 included.
"""

import argparse
import gc
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import train_throughput
from training.findings import Finding, print_findings, records
from training.workload import Workload, architecture_of

from cite_megatron.folders.files import write_json
from cite_megatron.hardware import Hardware, import_megatron
from cite_megatron.model.execution import Execution
from cite_megatron.plan.candidates import name_of
from cite_megatron.processes import Processes, joined_processes
from cite_megatron.run.config import TrainSettings
from cite_megatron.train.doctor import examine_machine


def check_backends(
    processes: Processes, only: list[str] | None, dropped: dict[str, str | None]
) -> Iterator[tuple[str, list[Finding]]]:
    """What the self-check drops is never trained on, so it goes to `dropped` and fails no check."""
    from training.checks import Checker
    from training.race import available_backends

    from cite_megatron.train.selfcheck import Selection

    hardware = Hardware.here()
    if hardware.is_gpu:
        # Layers of the real size, with a smaller vocabulary, which keeps the checkpoints at 4 GB.
        shape = architecture_of("llama-3.2-3b", num_hidden_layers=2, vocab_size=32_011)
        work = Workload(shape, TrainSettings(batch_rows=2, lr=3e-5), 4096, hardware, processes)
        backends = available_backends(work)
    else:
        shape = architecture_of("tiny")
        work = Workload(shape, TrainSettings(batch_rows=2, lr=3e-3), 128, hardware, processes)
        precisions: list[Any] = ["fp32", "bf16", "fp8"]
        backends = {f"torch-{each}": replace(work.settings, precision=each) for each in precisions}
    if unknown := set(only or ()) - set(backends):
        sys.exit(f"error: {', '.join(unknown)} cannot run here; the backends are {', '.join(backends)}")
    checker, with_partners = Checker(work), Checker(replace(work, partners=4))

    def check(name: str, settings: Any) -> Iterator[tuple[str, list[Finding]]]:
        if not hardware.is_gpu:
            yield name, checker.check(plain := Execution(hardware.device, settings.precision))
            yield f"{name}, partners", with_partners.compare(plain)
            return
        selection = Selection.of(work.job(settings), processes)
        chosen, trials = selection.fastest().execution, selection.trials
        dropped.update({name_of(trial.execution): trial.failure for trial in trials if trial.failure})
        yield name, checker.check(chosen)
        yield f"{name}, partners", with_partners.compare(chosen)
        for other in (each.execution for each in trials if not each.failure and each.execution != chosen):
            yield name_of(other), checker.compare(other)

    for name in only or backends:
        try:
            yield from check(name, backends[name])
        except Exception:  # one broken backend must not hide the state of the others
            traceback.print_exc()
            yield f"{name}, errors", [Finding("errors raised", 1, 0)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument(
        "--only", action="append", metavar="BACKEND", help="such as torch-fp8; repeat for more"
    )
    parser.add_argument("--no-benchmark", action="store_true", help="stop after the checks")
    options = parser.parse_args(arguments)
    import_megatron()
    with joined_processes() as processes:
        if processes.count > 1:
            parser.error("start it with python, not torchrun; train_throughput.py measures layouts")
        if not options.only:
            print(examine_machine())
        device = f"1 x {Hardware.here().name}"
        report: dict[str, Any] = {"device": device, "checks": {}, "dropped": {}}
        for name, findings in check_backends(processes, options.only, report["dropped"]):
            print(f"\n{name}")
            print_findings(findings)
            report["checks"][name] = records(findings)
            if options.json:
                write_json(options.json, report)
        for name, reason in report["dropped"].items():
            print(f"\ndropped by the self-check: {name}: {reason}")
        if not options.no_benchmark:
            gc.collect()  # or the fp32 reference model would count in the first loop's peak memory
            size = ["batch_rows=16"] if torch.cuda.is_available() else ["--model=tiny", "--only=torch-fp32"]
            report["benchmark"] = train_throughput.run(
                train_throughput.parse(["--steps=2", "--partners=8", *size]), processes
            )
            print(f"\n{train_throughput.table(report['benchmark'])}")
            if options.json:
                write_json(options.json, report)
    if not all(finding["passed"] for findings in report["checks"].values() for finding in findings):
        sys.exit("error: a check failed; do not train on that backend")


if __name__ == "__main__":
    main()
