"""`cite-megatron cache`, on what real builds leave there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cite_megatron.cli.app import main
from cite_megatron.folders.results import staged, write_manifest
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.train.tiny import write_tiny_tokenizer

pytestmark = pytest.mark.quick


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code or capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def built(tmp_path_factory, cli):
    folder = tmp_path_factory.mktemp("built")
    write_synthetic_pubmed(folder / "papers", 100, words=10)
    write_tiny_tokenizer(folder / "tokenizer")
    arguments = "build papers --tokenizer tokenizer --pairs 10 --workers 1 --output data cache=cache"
    cli(*arguments.split(), cwd=folder)
    return folder / "cache"


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def write_entry(cache, number, size):
    folder = cache / "blend" / f"{number:032x}"
    with staged(folder, "blend-cache") as partial:
        (partial / "tokens.bin").write_bytes(bytes(size))
        write_manifest(partial, "blend-cache", {})
    os.utime(folder, (number, number))
    return folder


def test_it_shows_every_byte_that_a_build_left(built, command, monkeypatch):
    monkeypatch.setenv("CITE_MEGATRON_CACHE", str(built))
    shown = json.loads(command("cache", "--json"))
    assert shown["bytes"] == sum(file.stat().st_size for file in files(built))
    kinds = {kind for kind, held in shown["kinds"].items() if held["entries"]}
    assert kinds == {"corpora", "tokens", "tokenizers"}
    assert "papers' tokens" in command("cache")


def test_clearing_removes_all_our_files_and_none_of_the_users(built, command, tmp_path):
    cache = shutil.copytree(built, tmp_path / "cache")
    mine = {folder / "notes.txt" for folder in [cache, *cache.rglob("*")] if folder.is_dir()}
    mine |= {cache / "tokens" / ("0" * 32) / "thesis.tex", cache / "corpora/mine/manifest.json"}
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (cache / "corpora" / ("f" * 32)).symlink_to(next(built.glob("corpora/*/")))
    before = files(built)
    command("cache", cache, "--clear")
    assert (files(cache), files(built)) == (mine, before)


@pytest.mark.parametrize(
    ("size", "kept"), [("1GB", 3), ("0.21 mb", 2), ("100KiB", 1), ("100kB", 0), ("0", 0)]
)
def test_the_entries_used_last_are_kept(command, tmp_path, size, kept):
    entries = [write_entry(tmp_path, number, 100_000) for number in (1, 2, 3)]
    command("cache", tmp_path, "--keep", size)
    assert sorted((tmp_path / "blend").iterdir()) == entries[3 - kept :]


def test_an_entry_that_a_running_command_uses_is_kept(command, tmp_path):
    used, idle = write_entry(tmp_path, 1, 10), write_entry(tmp_path, 2, 10)
    program = (
        f"import cite_megatron.folders.cache as c; c.cache_entry('blend', {used.name!r}, {str(tmp_path)!r})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", f"{program}; input('ready\\n')"], **pipes) as user:
        user.stdout.readline()
        command("cache", tmp_path, "--clear")
        assert (used / "tokens.bin").exists() and not idle.exists()
        user.communicate(b"\n")
    command("cache", tmp_path, "--clear")
    assert not used.exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [("--keep 20", "with its unit"), ("--keep -1GB", "with its unit"), ("--keep 1GB --clear", "either")],
)
def test_an_unclear_request_removes_nothing(command, tmp_path, arguments, said):
    entry = write_entry(tmp_path, 1, 100)
    assert said in command("cache", tmp_path, *arguments.split())
    assert (entry / "tokens.bin").exists()


def test_the_version_is_the_one_to_cite(command):
    citation = yaml.safe_load((Path(__file__).parents[1] / "CITATION.cff").read_text())
    assert command("--version") == f"cite-megatron {citation['version']}\n"
