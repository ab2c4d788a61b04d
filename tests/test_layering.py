"""Imports run one way, and the heavy libraries load only where they are needed."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.train.tiny import write_tiny_tokenizer

PACKAGE = Path(__file__).parent.parent / "src" / "cite_megatron"
# A part imports only parts that stand on an earlier line.
LAYERS = [
    {"errors", "progress", "host", "_native"},
    {"spelling", "hardware"},
    {"settings", "processes"},
    {"folders"},
    {"workers", "tables", "hub"},
    {"corpus", "pretrained"},
    {"dataset", "model"},
    {"reading"},
    {"run"},
    {"export"},
    {"plan"},
    {"train"},
    {"evaluate"},
    {"report"},
    {"study"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imports():
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file}: a relative import"
                start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from ((file, part, start + alias.name.split(".")) for alias in node.names)


def test_imports_run_one_way():
    upward = [
        (file.name, names)
        for file, part, names in imports()
        if names[0] == "cite_megatron" and names[1:2] not in ([], [part]) and LEVEL[names[1]] >= LEVEL[part]
    ]
    assert upward == []


def test_no_file_imports_itself_by_any_way_round():
    """Imports inside functions and those for type checking count too."""
    needs = defaultdict(set)
    for file, _, names in imports():
        if names[0] == "cite_megatron":
            modules = (PACKAGE.joinpath(*names[1:end]).with_suffix(".py") for end in (-1, None))
            needs[file].update(module for module in modules if module.exists())
    graphlib.TopologicalSorter(needs).prepare()
    assert PACKAGE / "train/trainer.py" in needs[PACKAGE / "train/loop.py"]


def test_a_folder_can_be_taken_in_at_a_glance():
    modules = Counter(file.parent for file in PACKAGE.rglob("[!_]*.py"))
    assert {folder: count for folder, count in modules.items() if count > 15} == {}


@pytest.mark.parametrize(
    ("library", "users"), [("megatron", {"hardware", "model", "plan", "train"}), ("lm_eval", {"evaluate"})]
)
def test_a_library_is_used_only_by_its_own_stage(library, users):
    assert {part for _, part, names in imports() if names[0] == library} == users


def loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cite_megatron", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}


def test_help_loads_no_numerical_library():
    assert loaded_by("--help") & {"typer", "numpy", "pyarrow", "torch"} == {"typer"}


def test_preparing_data_never_imports_torch(tmp_path):
    write_synthetic_pubmed(tmp_path / "papers", 200)
    corpus, dataset = tmp_path / "corpus", tmp_path / "dataset"
    tokenizer = write_tiny_tokenizer(tmp_path / "tokenizer")
    for arguments in (
        ["ingest", tmp_path / "papers", "--output", corpus],
        ["build", corpus, "--tokenizer", tokenizer, "--output", dataset, "--pairs=20", "--negatives=matched"],
        ["verify", dataset, corpus],
        ["show", dataset],
    ):
        assert loaded_by(*arguments) & {"pyarrow", "torch"} == {"pyarrow"}
