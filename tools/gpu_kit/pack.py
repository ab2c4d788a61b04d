"""Packs a kit: our wheel, the small wheels that training needs, a model without weights, and a dataset."""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cite_megatron.dataset.build import build_dataset
from cite_megatron.dataset.config import BuildConfig
from cite_megatron.errors import CiteMegatronError
from cite_megatron.pretrained.files import Pretrained
from gpu_kit.kit import DATASET, MANIFEST, MODEL, TREE, WHEELS, description, pip

MOST_BYTES = 64 << 20  # of the kit and the tree together

# Too large to carry, so the GPU machine must have them, and with them all that they need.
ON_THE_MACHINE = ("torch", "transformers", "pyarrow")
NOT_FOR_TRAINING = (
    *("accelerate", "datasets", "lm-eval", "matplotlib", "peft"),
    *("scikit-learn", "scipy", "tensorboard"),
)


def pack_kit(kit: Path, papers: list[str], model: str, pairs: int, row_tokens: int) -> None:
    if kit.exists():
        sys.exit(f"error: {kit}: exists already; remove it, or give another --kit")
    tree_bytes = _bytes(_tree_files())
    kit.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kit.parent, prefix=f".{kit.name}-") as scratch:
        partial = Path(scratch, "kit")
        try:
            _write_data(partial, papers, model, pairs, row_tokens)
        except CiteMegatronError as error:
            sys.exit(f"error: {error}")
        options = ["--quiet", "--no-deps"]
        pip("download", *options, "--only-binary=:all:", f"--dest={partial / WHEELS}", *carried_packages())
        pip("wheel", *options, f"--wheel-dir={partial / WHEELS}", TREE)
        (partial / MANIFEST).write_text(json.dumps(description()) + "\n")

        sizes = {"the tree": tree_bytes}
        sizes |= {name: _bytes((partial / name).rglob("*")) for name in (WHEELS, MODEL, DATASET)}
        parts = ", ".join(f"{name} {size / 2**20:.1f}" for name, size in sizes.items())
        summary = f"{sum(sizes.values()) / 2**20:.1f} MiB ({parts})"
        if sum(sizes.values()) > MOST_BYTES:
            sys.exit(f"error: {kit}: would take {summary}, over {MOST_BYTES >> 20} MiB; lower --pairs")
        partial.rename(kit)
    print(f"{kit}: {summary}")


def carried_packages() -> list[str]:
    """At the versions installed here, which are those that were tested."""
    declared = tomllib.loads((TREE / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = _with_needs(_names(declared) - set(NOT_FOR_TRAINING)) - _with_needs(ON_THE_MACHINE)
    return [f"{name}=={metadata.version(name)}" for name in sorted(wanted)]


def _write_data(kit: Path, papers: list[str], model: str, pairs: int, row_tokens: int) -> None:
    source = Pretrained.open(model)
    for file in source.companion_files():
        copy = kit / MODEL / file.relative_to(source.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    config = BuildConfig(
        tokenizer=model, pairs=pairs, row_tokens=row_tokens, arms=("aware",), heldout_pairs=pairs // 30
    )
    build_dataset(papers, kit / DATASET, config)


def _names(requirements: Iterable[str]) -> set[str]:
    parsed = map(Requirement, requirements)
    return {canonicalize_name(each.name) for each in parsed if not each.marker or each.marker.evaluate()}


def _with_needs(names: Iterable[str]) -> set[str]:
    found, waiting = set(), set(names)
    while waiting:
        found.add(name := waiting.pop())
        waiting |= _names(metadata.requires(name) or ()) - found
    return found


def _tree_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=TREE, capture_output=True, text=True, check=False)
    if listed.returncode:
        sys.exit(f"error: {TREE}: not a git clone, so the tree's size is not known")
    return [TREE / name for name in listed.stdout.split("\0")]


def _bytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())
