"""The processes of a job, one under plain Python or many under torchrun, and how they agree."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from cite_megatron.errors import CiteMegatronError, SettingsError
from cite_megatron.hardware import gpu_count, tf32_off
from cite_megatron.host import local_processes
from cite_megatron.progress import log

Value = TypeVar("Value")


@dataclass(frozen=True)
class Processes:
    rank: int
    count: int
    device: torch.device
    group: Any = None  # torch's default one, unless given

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """Every rank's result. If any fails all do, so that none is left waiting for it."""
        outcome: Any
        try:
            outcome = work()
        except (CiteMegatronError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], Value]) -> Value:
        """Runs `work` on rank 0 alone, and gives its result or its error to all."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    @contextmanager
    def second_group(self) -> Iterator["Processes"]:
        """The same ranks over gloo, for another thread: NCCL's collectives must all keep one order."""
        if self.count == 1:
            yield self
            return
        group = dist.new_group(backend="gloo")
        try:
            yield replace(self, group=group)
        finally:
            dist.destroy_process_group(group)


@contextmanager
def joined_processes() -> Iterator[Processes]:
    """Starts torch's process group, unless the caller has one. Only rank 0 logs."""
    device = _own_device()
    ours = not dist.is_initialized()
    if ours:
        options: dict[str, Any] = {}
        if "RANK" not in os.environ:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a lone process listens to no network
            options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **options)
    level = log.level
    if dist.get_rank() > 0:
        log.setLevel(logging.ERROR)
    try:
        with tf32_off():
            yield Processes(dist.get_rank(), dist.get_world_size(), device)
    except BaseException:
        # Closing NCCL would wait for ranks that are waiting for this one. Exiting lets torchrun end them.
        ours = ours and not (device.type == "cuda" and dist.get_world_size() > 1)
        raise
    finally:
        log.setLevel(level)
        if ours:
            dist.destroy_process_group()


def warn_of_idle_gpus() -> None:
    used, present = local_processes(), gpu_count()
    if used < present:
        log.warning(
            "%d of %d GPUs are idle; start with torchrun --nproc-per-node gpu", present - used, present
        )


def _own_device() -> torch.device:
    if not gpu_count():
        return torch.device("cpu")
    index, present = int(os.environ.get("LOCAL_RANK", "0")), gpu_count()
    wanted = local_processes()
    if wanted > present:
        raise SettingsError(f"{wanted} processes share {present} GPUs; use --nproc-per-node {present}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
