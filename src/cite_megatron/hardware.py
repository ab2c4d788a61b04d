"""What this machine's device is and has."""

import functools
import importlib.util
import math
import resource
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from cite_megatron.host import free_memory_bytes, local_processes

ENGINE = "transformer_engine"
GET_ENGINE = "install it as docs/gpu.md says, which includes a newer cuBLAS, or use NVIDIA's PyTorch image"

_IMPORT_SECONDS = 300
_USABLE_SHARE = 0.96  # an allowance for fragmentation

# NVIDIA's data sheets: dense BF16 FLOP/s. The first name found in the device's own wins.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "GB200": 2500e12,
    "B200": 2250e12,
    "A100": 312e12,
    "L40S": 362e12,
}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    memory_bytes: int
    capability: tuple[int, int] = (0, 0)
    has_transformer_engine: bool = False
    has_triton: bool = False
    has_flash3: bool = False
    engine_fault: str | None = None  # why an installed Transformer Engine does not load
    host_bytes: float = math.inf  # that are free for each process

    @classmethod
    def here(cls) -> "Hardware":
        """The GPU that this process uses, or else the CPU."""
        if not gpu_count():
            memory = psutil.virtual_memory().total
            return cls(torch.device("cpu"), "CPU", memory, engine_fault=hide_broken_engine())
        device = torch.device("cuda", torch.cuda.current_device())
        gpu = torch.cuda.get_device_properties(device)
        return cls(
            device,
            gpu.name,
            gpu.total_memory,
            (gpu.major, gpu.minor),
            engine_fault=hide_broken_engine(),
            has_transformer_engine=importlib.util.find_spec(ENGINE) is not None,
            has_triton=importlib.util.find_spec("triton") is not None,
            host_bytes=free_memory_bytes() / local_processes(),
            has_flash3=importlib.util.find_spec("flash_attn_interface") is not None,
        )

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def usable_bytes(self) -> float:
        return _USABLE_SHARE * self.memory_bytes

    @property
    def peak_flops(self) -> float | None:
        """In BF16, also for FP8 runs, so that their MFU can be compared. None for a device not listed."""
        return next((flops for name, flops in _PEAK_FLOPS.items() if name in self.name), None)

    def peak_memory_bytes(self) -> int:
        if self.is_gpu:
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def gpu_count() -> int:
    """The one place that asks whether there is a GPU."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def import_megatron() -> None:
    """Call it before importing a module that needs megatron.

    As it loads, megatron warns of each optional library that is absent, where our log says what does run.
    """
    hide_broken_engine()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(not installed|not available)", UserWarning, r"megatron\.")
        import megatron.core.models.backends
        import megatron.core.optimizer  # noqa: F401


@functools.cache
def hide_broken_engine() -> str | None:
    """Makes a Transformer Engine that does not load look absent, and says why. Call it before megatron loads.

    megatron imports it wherever it is installed, and survives only an ImportError. A library that does not
    match torch's raises others, or ends the process, so the first import is made in another.
    """
    if f"{ENGINE}.pytorch" in sys.modules or importlib.util.find_spec(ENGINE) is None:
        return None
    program = f"import sys; sys.path[:] = sys.argv[1:]; import torch, {ENGINE}.pytorch"
    command = [sys.executable, "-P", "-c", program, *sys.path]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_IMPORT_SECONDS)
        if done.returncode == 0:
            return None
        last_lines = done.stderr.strip().splitlines()[-1:] if done.returncode > 0 else []
        cause = "".join(last_lines) or f"its import ends the process with status {done.returncode}"
    except subprocess.TimeoutExpired:
        cause = f"its import does not end in {_IMPORT_SECONDS} seconds"
    sys.modules[ENGINE] = None  # type: ignore[assignment]
    return f"it does not load ({cause[-300:]})"


@contextmanager
def tf32_off() -> Iterator[None]:
    """NVIDIA's images let a GEMM in fp32 round its operands to 11 bits."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
