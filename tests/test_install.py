"""Preparing data works with no package but those that docs/install.md lists, and what they need."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.train.tiny import write_tiny_tokenizer

REPOSITORY = Path(__file__).parent.parent


def listed_with_their_needs():
    page = (REPOSITORY / "docs/install.md").read_text().replace("\\\n", "")
    waiting = [*map(Requirement, shlex.split(re.search(r"--no-deps \.\npip install (.*)", page)[1]))]
    found = {}
    while waiting:
        package = metadata.distribution(waiting.pop().name)
        if found.setdefault(package.name, package) is package:
            needs = map(Requirement, package.requires or ())
            waiting += [need for need in needs if not need.marker or need.marker.evaluate()]
    return found.values()


@pytest.fixture
def run(tmp_path):
    """An environment of links to those packages alone."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [site] = tmp_path.glob("env/lib/python*/site-packages")
    ours = Path(sys.modules["cite_megatron"].__file__).parent
    entries = {ours.name: ours}
    for package in listed_with_their_needs():
        tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        entries |= {top: package.locate_file(top) for top in tops}
    for name, target in entries.items():
        (site / name).symlink_to(target)

    def run(*arguments):
        command = [tmp_path / "env/bin/python", "-m", "cite_megatron", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_data_is_prepared_without_torch(run, tmp_path):
    write_synthetic_pubmed(tmp_path / "papers", 200)
    tokenizer = write_tiny_tokenizer(tmp_path / "tokenizer")
    for arguments in (
        ["download", "--help"],
        ["ingest", "papers", "-o", "corpus"],
        ["build", "corpus", "--tokenizer", tokenizer, "-o", "dataset", "--pairs=20", "--negatives=matched"],
        ["verify", "dataset", "corpus"],
        ["show", "dataset"],
        ["show", "corpus"],
        ["cache"],
    ):
        result = run(*arguments)
        assert result.returncode == 0, result.stderr
    refused = run("train", "--model", tokenizer, "--data", "dataset", "-o", "run")
    assert refused.returncode == 1 and re.fullmatch(r"error: .*torch.*pip install.*\n", refused.stderr)
