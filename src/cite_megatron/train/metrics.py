"""Reports each step to metrics.jsonl, the terminal, and TensorBoard or Weights & Biases."""

import importlib.util
import json
import math
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from cite_megatron.errors import CiteMegatronError, UnsupportedError, one_line
from cite_megatron.folders.files import atomic_file, naming, sync, write_json
from cite_megatron.folders.ownership import claim
from cite_megatron.processes import Processes
from cite_megatron.progress import log
from cite_megatron.run.config import TrainConfig
from cite_megatron.run.record import BASELINE, BLEND_LOSS, METRICS, read_steps
from cite_megatron.settings import to_dict

_LINE_EVERY_SECONDS = 5
_SHOWN = {
    "loss": "loss {:.4f}",
    "balancing_loss": "balancing loss {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "heldout_loss": "held-out loss {:.4f}",
    "label_accuracy": "label accuracy {:.1%}",
}


class Metrics:
    """Every rank calls each method, and rank 0 writes. `report` never waits for the other ranks: it keeps a
    fault to itself, for `has_failed` to tell of and for `flush` to raise on all."""

    def __init__(self, config: TrainConfig, step: int, processes: Processes) -> None:
        """Drops what an earlier attempt reported after `step`, since those steps are taken again."""
        self._run, self._processes = Path(config.output), processes
        self._dashboards: list[_TensorBoard | _WeightsAndBiases] = []
        self._fault: Exception | None = None
        self._last_line = -math.inf
        processes.first(lambda: self._open(config, step))

    def report(self, record: dict[str, Any]) -> None:
        if self._processes.rank == 0 and not self._fault:
            try:
                self._write(record)
            except (CiteMegatronError, OSError) as error:
                self._fault = error

    def has_failed(self) -> bool:
        return self._fault is not None

    def flush(self) -> None:
        """Before a checkpoint, so that no step that it covers can lose its line."""
        self._processes.first(self._flush)

    def close(self) -> None:
        for dashboard in self._dashboards:
            dashboard.close()

    def _open(self, config: TrainConfig, step: int) -> None:
        kept = [record for record in read_steps(self._run) if record["step"] <= step] if step else []
        with atomic_file(self._run / METRICS) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in kept))
        if "wandb" in config.log_to:
            self._dashboards.append(_WeightsAndBiases(config))
        if "tensorboard" in config.log_to:
            self._dashboards.append(_TensorBoard(self._run, step))

    def _write(self, record: dict[str, Any]) -> None:
        step = record["step"]
        if step == 0:
            claim(self._run, self._run / BASELINE)
            write_json(self._run / BASELINE, record)
        else:
            with naming(self._run / METRICS), (self._run / METRICS).open("a") as file:
                file.write(json.dumps(record) + "\n")
        figures = {name: value for name, value in record.items() if name != "step" and value is not None}
        for dashboard in self._dashboards:
            dashboard.add(step, figures)

        blends = [f"{name} {value:.4f}" for name, value in figures.items() if name.startswith(BLEND_LOSS)]
        measured = blends or "heldout_loss" in figures or "label_accuracy" in figures
        if measured or time.monotonic() - self._last_line > _LINE_EVERY_SECONDS:
            self._last_line = time.monotonic() if step else -math.inf
            shown = [form.format(figures[name]) for name, form in _SHOWN.items() if name in figures]
            log.info("step %d: %s", step, ", ".join(shown + blends))

    def _flush(self) -> None:
        if self._fault:
            raise self._fault
        for dashboard in self._dashboards:
            dashboard.flush()
        sync(self._run / METRICS)


def require_loggers(config: TrainConfig) -> None:
    for name in config.log_to:
        if importlib.util.find_spec(name) is None:
            raise UnsupportedError(f"log_to names {name}, which is not installed; run `pip install {name}`")


class _TensorBoard:
    """Each start adds a file of a new name, and removes none.

    The libraries' writers use a thread, which answers a full disk with a traceback. This one raises.
    """

    def __init__(self, run: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._path = run / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._path.parent.mkdir(exist_ok=True)
        self._records = RecordWriter(self._path.open("xb"))
        first_step = step + 1 if step else 0
        self._write(step=first_step, file_version="brain.Event:2")
        # TensorBoard then hides what an earlier start wrote from this step on.
        self._write(step=first_step, session_log={"status": SessionLog.START})

    def add(self, step: int, figures: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        self._write(step=step, summary={"value": values})

    def flush(self) -> None:
        """Each event is written as it comes."""

    def close(self) -> None:
        with suppress(OSError):  # only a write that has failed, and was reported, can be waiting
            self._records.close()

    def _write(self, **event: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        with naming(self._path):
            self._records.write(Event(wall_time=time.time(), **event).SerializeToString())
            self._records.flush()


class _WeightsAndBiases:
    """W&B cannot take a step back, as resuming may. So each start is one of its runs, all in one group."""

    def __init__(self, config: TrainConfig) -> None:
        import wandb

        name = Path(config.output).resolve().name
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "cite-megatron"),
                group=os.environ.get("WANDB_RUN_GROUP", name),
                name=os.environ.get("WANDB_NAME", name),
                dir=config.output,
                config=to_dict(config),
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise UnsupportedError(
                f"log_to names wandb, which did not start ({one_line(error)}); "
                "run `wandb login`, or set WANDB_MODE=offline"
            ) from None

    def add(self, step: int, figures: dict[str, float]) -> None:
        self._run.log(figures, step=step, commit=True)

    def flush(self) -> None:
        """W&B's own process writes as the figures come."""

    def close(self) -> None:
        self._run.finish()
