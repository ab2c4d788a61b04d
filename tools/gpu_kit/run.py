"""Runs each part in a process of its own, so that a crash, a hang or a cut-off loses nothing else."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpu_kit.kit import TREE, install
from gpu_kit.parts import PARTS, Part

RESULTS, LOG = "results.json", "log.txt"
_LEAST_SECONDS = 15  # with less time left, a part would end before torch has loaded
_PEER = "transformers-compiled"


def run_kit(kit: Path, output: Path, minutes: float, only: list[str] | None, layers: int | None) -> None:
    deadline = time.monotonic() + 60 * minutes
    if (output / RESULTS).exists() or (output / LOG).exists():
        sys.exit(f"error: {output}: holds results already; give another --output")
    parts = [part for part in PARTS if (part.name in only if only else importlib.util.find_spec(part.needs))]
    with tempfile.TemporaryDirectory() as site:
        install(kit, Path(site))
        sys.path.insert(0, site)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        os.environ |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        # A longer run than the usual ten minutes is for a slower machine, so each limit grows with it.
        outcomes = run_parts(parts, kit.resolve(), output, deadline, max(minutes / 10, 1), layers)
    print("\n".join(summary(outcomes)))
    if bad := [name for name, outcome in outcomes.items() if outcome["status"] not in ("ok", "not started")]:
        sys.exit(f"error: {', '.join(bad)} did not pass; {output / LOG} says why")
    if not any(outcome["status"] == "ok" for outcome in outcomes.values()):
        sys.exit("error: there was no time for any part; raise --minutes")


def run_parts(
    parts: Sequence[Part], kit: Path, output: Path, deadline: float, patience: float, layers: int | None
) -> dict[str, dict[str, Any]]:
    """All parts share one file of results, which is replaced whole as each of them ends."""
    from cite_megatron.folders.files import write_json

    output.mkdir(parents=True, exist_ok=True)
    outcomes: dict[str, dict[str, Any]] = {part.name: {"status": "not started"} for part in parts}
    for part in parts:
        seconds_left = deadline - time.monotonic()
        if seconds_left >= _LEAST_SECONDS:
            limit = min(part.seconds * patience, seconds_left)
            outcomes[part.name] = _run_part(part, kit, output / LOG, limit, layers)
        write_json(output / RESULTS, {"version": 1, "parts": outcomes, "speeds": speeds(outcomes)})
        print(f"{part.name}: {outcomes[part.name]['status']}", file=sys.stderr)
    return outcomes


def speeds(outcomes: dict[str, dict[str, Any]]) -> dict[str, dict[str, dict[str, float]]]:
    """By model and loop: tokens a second, and their ratio to compiled transformers in this same run."""
    models: dict[str, dict[str, dict[str, float]]] = {}
    for report in _reports(outcomes):
        for model, loops in {} if report.get("profiled") else report.get("results", {}).items():
            for loop, figures in loops.items():
                if speed := figures.get("tokens_per_second"):
                    models.setdefault(model, {})[loop] = {"tokens_per_second": speed}
    for loops in models.values():
        for figures in loops.values() if _PEER in loops else ():
            ratio = figures["tokens_per_second"] / loops[_PEER]["tokens_per_second"]
            figures["against_compiled_transformers"] = ratio
    return models


def summary(outcomes: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield from sorted({f"On {report['device']}" for report in _reports(outcomes) if "device" in report})
    for name, outcome in outcomes.items():
        seconds = f"{outcome['seconds']:.0f} s" if "seconds" in outcome else ""
        yield f"  {name:<28}{outcome['status']:<14}{seconds:>8}"
    for model, loops in speeds(outcomes).items():
        yield model
        for loop, figures in loops.items():
            ratio = figures.get("against_compiled_transformers")
            against = f", {ratio:.2f} times compiled transformers" if ratio else ""
            yield f"  {loop:<28}{figures['tokens_per_second']:,.0f} tokens/s{against}"


def _reports(outcomes: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    return [outcome["report"] for outcome in outcomes.values() if "report" in outcome]


def _run_part(part: Part, kit: Path, log_file: Path, limit: float, layers: int | None) -> dict[str, Any]:
    """A script writes its report as it goes, so what it had done before a crash is kept."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, log_file.open("a") as log:
        report = Path(scratch, "report.json")
        script, *arguments = (word.format(kit=kit, scratch=scratch) for word in part.command.split())
        arguments += [f"--json={report}", *([f"--layers={layers}"] if layers and part.takes_layers else [])]
        print(f"\n===== {part.name}: {script} {' '.join(arguments)}", file=log, flush=True)
        command = [sys.executable, str(TREE / "benchmarks" / script), *arguments]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            try:
                status = "failed" if process.wait(limit) else "ok"
            except subprocess.TimeoutExpired:
                status = "timed out"
            finally:
                _kill_with_children(process)
        outcome = {"status": status, "exit_status": process.returncode, "seconds": time.monotonic() - started}
        return outcome | ({"report": json.loads(report.read_text())} if report.exists() else {})


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """torchrun gives each worker a session of its own, which a signal to the group would miss."""
    import psutil

    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=5)  # until then they hold the GPU's memory
