"""What this machine has free, and how many of a job's processes share it. It imports no torch."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil


def local_processes() -> int:
    """As torchrun tells it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def free_disk_bytes(folder: Path) -> float:
    """`folder` need not exist yet. Some network file systems report no size at all."""
    folder = folder.absolute()
    usage = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
    return usage.free if usage.total else 2**63


def free_memory_bytes(root: Path = Path("/")) -> float:
    """The machine's, or less where a container or a Slurm job sets a limit through a control group."""
    free: float = psutil.virtual_memory().available
    mounts = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
                if controllers == "":
                    free = min(free, _left_in(mounts / group, "memory.max", ("anon", "shmem")))
                elif controllers == "memory":  # version 1
                    uses = ("total_rss", "total_shmem")
                    free = min(free, _left_in(mounts / "memory" / group, "memory.limit_in_bytes", uses))
    return free


def _left_in(group: Path, limit_file: str, uses: tuple[str, ...]) -> float:
    """Cached files are not counted as used, since the kernel drops them to make room."""
    try:
        limit = int((group / limit_file).read_text())
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group here, or a limit of "max"
        return math.inf
    return limit - sum(int(used.get(use, 0)) for use in uses)
