"""Builds the stand-in for an H100 and runs a command on it. No kernel runs, and every value read is zero.

    python tools/standin python benchmarks/gpu_budget.py precision=fp8
    python tools/standin --gpus 2 torchrun --nproc-per-node 2 examples/pretrain_llama_cite.sh

It needs Linux, g++ and torch's build for CUDA 13, and neither a GPU nor a driver.
"""

import argparse
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "standin"
ENGINE = Path(sys.prefix, "engine")  # where tools/install_engine.sh puts Transformer Engine


def header_folders() -> list[Path]:
    """NVIDIA's wheels bring the headers, apart from a few that only Triton's has."""
    wanted = {
        "nvidia.cu13": "include",
        "nvidia.cudnn": "include",
        "nvidia.nccl": "include",
        "triton": "backends/nvidia/include",
    }
    folders = []
    for package, folder in wanted.items():
        spec = importlib.util.find_spec(package.partition(".")[0]) and importlib.util.find_spec(package)
        if not (spec and spec.submodule_search_locations):
            sys.exit(f"error: the stand-in needs torch's build for CUDA 13, and {package} is not installed")
        folders.append(Path(next(iter(spec.submodule_search_locations)), folder))
    return folders


def built_library() -> Path:
    headers, sources = header_folders(), sorted((HERE / "csrc").iterdir())
    digest = hashlib.sha256(repr([headers, *(file.read_bytes() for file in sources)]).encode())
    library = BUILD / digest.hexdigest()[:12] / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(f"partial-{os.getpid()}")
        options = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        options += [f"-isystem{folder}" for folder in headers]
        units = [str(file) for file in sources if file.suffix == ".cpp"]
        if subprocess.run(["g++", *options, *units, "-o", partial], check=False).returncode:
            sys.exit("error: the stand-in could not be compiled")
        partial.rename(library)
    return library


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python tools/standin", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--gpus", type=int, default=1, help="how many H100s to claim")
    parser.add_argument("--engine", action="store_true", help="put Transformer Engine on the path")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    if not options.command:
        parser.error("give a command to run")
    library = built_library()
    in_front = {
        "LD_PRELOAD": [library],
        "PYTHONPATH": [HERE / "site", HERE.parent],
        "PATH": [Path(sys.executable).parent],
    }
    if options.engine:
        if not (ENGINE / ".installed").exists():
            parser.error("--engine needs tools/install_engine.sh first")
        in_front["PYTHONPATH"].append(ENGINE / "site")
        in_front["LD_PRELOAD"] += [ENGINE / "cublas" / f"lib{name}.so.13" for name in ("cublasLt", "cublas")]
        # cuDNN's front end opens CUDA's runtime by name, and would so pass the stand-in by.
        os.environ |= {"CUDNN_FRONTEND_CUDART_LIB_NAME": library.name, "CUDA_CACHE_DISABLE": "1"}
    for name, paths in in_front.items():
        os.environ[name] = os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
    os.environ |= {
        "STANDIN_LIBRARY": str(library),
        "STANDIN_GPUS": str(options.gpus),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Autotuning sees made-up times here, so its choices are kept from the caches of real runs.
        "TRITON_CACHE_DIR": str(BUILD / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
    }
    try:
        os.execvp(options.command[0], options.command)
    except OSError as error:
        sys.exit(f"error: {options.command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
