"""A folder is whole or has no manifest, and keeps its user's files, whatever happens to its writer."""

import errno
import itertools
import json
import os
import resource
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cite_megatron.errors import DamagedError, InputError, InUseError, NewerFormatError
from cite_megatron.folders.files import atomic_file
from cite_megatron.folders.ownership import LEDGER, claim, place, remove_own, scratch
from cite_megatron.folders.results import (
    FORMAT_VERSIONS,
    locked,
    read_manifest,
    read_sealed,
    staged,
    write_manifest,
    write_sealed,
)
from cite_megatron.study.synthetic import write_synthetic_pubmed
from tests.train.tiny import write_tiny_tokenizer

OLD = {"a.bin": "old", "only-old.bin": "old", "parts/1": "old", "turns": "a file"}
NEW = {"a.bin": "new", "only-new.bin": "new", "parts/2": "new", "turns/into": "a folder"}
MINE = {"notes.txt": "mine", "parts/draft.txt": "mine", "parts/deep/er.txt": "mine"}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(folder, files):
    with staged(folder, "report") as partial:
        put(partial, files)
        write_sealed(partial, "report", {"content": files})


def contents(folder):
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    shown = (name for name in names if not name.parts[0].startswith(".") and name.name != "manifest.json")
    return {str(name): (folder / name).read_text() for name in shown}


def stored(folder):
    return read_sealed(folder, "report", "write it again")["content"]


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def is_tree(names):
    return not any(other.startswith(f"{name}/") for name in names for other in names)


TREES = st.sets(st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join), max_size=3).filter(
    is_tree
)


@pytest.mark.quick
@given(st.lists(st.tuples(TREES, TREES), min_size=1, max_size=3))
def test_no_sequence_of_results_touches_a_users_file(tmp_path_factory, turns):
    folder, ours, mine = tmp_path_factory.mktemp("result"), {}, {}
    write(folder, ours)
    for number, (saved, wanted) in enumerate(turns):
        for name in saved:
            if name not in ours and is_tree({name, *ours, *mine}):
                mine[name] = "mine"
        put(folder, mine)
        result = dict.fromkeys(wanted, str(number))
        if set(mine) & wanted or not is_tree({*mine, *wanted}):
            with pytest.raises(InputError, match="is not a file of cite-megatron's"):
                write(folder, result)
        else:
            write(folder, ours := result)
        assert (stored(folder), contents(folder)) == (ours, ours | mine)


def test_a_failed_write_leaves_the_old_result_or_nothing(tmp_path):
    write(tmp_path / "old", OLD)
    (tmp_path / "empty").mkdir()
    for name in ("old", "new", "empty"):
        with pytest.raises(OSError), staged(tmp_path / name, "report") as partial:
            (partial / "a.bin").write_text("half")
            raise OSError("disk full")
    assert contents(tmp_path / "old") == stored(tmp_path / "old") == OLD
    assert not (tmp_path / "new").exists()
    assert list((tmp_path / "empty").iterdir()) == []


def killed(fatal_call, work, *arguments):
    """Does the work in a child process that dies just before its `fatal_call`-th change to a name."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    calls, status = itertools.count(), 1

    def mortal(change):
        return lambda *args, **kwargs: os._exit(9) if next(calls) == fatal_call else change(*args, **kwargs)

    for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
        setattr(os, name, mortal(getattr(os, name)))
    try:
        work(*arguments)
        status = 0
    finally:
        os._exit(status)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("earlier", [OLD, None], ids=["replacing", "first"])
def test_a_kill_at_any_step_leaves_one_whole_result(tmp_path, earlier):
    outcomes, mine = [], MINE if earlier else {}
    for fatal_call in itertools.count():
        folder = tmp_path / str(fatal_call)
        if earlier:
            write(folder, earlier)
        put(folder, mine)
        if not killed(fatal_call, write, folder, NEW):
            break
        if (folder / "manifest.json").exists():
            assert contents(folder) == stored(folder) | mine
        with locked(folder, "report"):
            outcomes.append(stored(folder) if (folder / "manifest.json").exists() else None)
            assert contents(folder) == (outcomes[-1] or {}) | mine
        write(folder, {"last": "last"})
        assert contents(folder) == {"last": "last"} | mine
        assert {path.name for path in folder.glob(".*")} <= {LEDGER, ".report.lock"}
    assert {json.dumps(each) for each in outcomes} == {json.dumps(earlier), json.dumps(NEW)}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_while_writing_in_place_leaves_no_file_unrecorded(tmp_path):
    def work(folder, files):
        with locked(folder, "run"):
            claim(folder, folder / "log")
            (folder / "log").write_text("ours")
            with scratch(folder, folder / ".saving") as saving:
                put(saving / "step", files)
                place(folder, saving / "step", folder / "parts")

    for fatal_call in itertools.count():
        folder = tmp_path / str(fatal_call)
        work(folder, {"1": "old", "2": "old"})
        put(folder, MINE)
        if not killed(fatal_call, work, folder, {"2": "new", "3": "new"}):
            break
        with locked(folder, "run"):
            remove_own(folder, folder)
        assert contents(folder) == MINE
    assert fatal_call > 10
    assert contents(folder) == {"log": "ours", "parts/2": "new", "parts/3": "new", **MINE}


def test_a_file_that_is_not_ours_cannot_be_claimed_or_used_as_scratch(tmp_path):
    with locked(tmp_path, "run"):
        put(tmp_path, MINE)
        with pytest.raises(InputError, match="notes.txt: is not a file of cite-megatron's"):
            claim(tmp_path, tmp_path / "notes.txt")
        with pytest.raises(InputError, match="parts: is not a file"), scratch(tmp_path, tmp_path / "parts"):
            pass
    assert contents(tmp_path) == MINE


def test_a_lock_that_a_killed_command_left_makes_no_file_ours(tmp_path):
    put(tmp_path, {".report.lock": "", **MINE})
    write(tmp_path, NEW)
    write(tmp_path, {})
    assert contents(tmp_path) == MINE


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_manifest_cut_anywhere_is_named_and_can_be_replaced(tmp_path, has_ledger):
    write(tmp_path / "whole", OLD)
    put(tmp_path / "whole", MINE)
    for length in range(0, (tmp_path / "whole/manifest.json").stat().st_size - 1, 11):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(length))
        os.truncate(folder / "manifest.json", length)
        if not has_ledger:
            (folder / LEDGER).unlink()
        with pytest.raises(DamagedError, match=r"manifest\.json: damaged or edited; write it again"):
            stored(folder)
        write(folder, NEW)
        # With no record left, what stood in the way is set aside, and the rest is left where it is.
        unproven = {"set-aside-1/a.bin": "old", "set-aside-1/turns": "a file", "only-old.bin": "old"}
        assert contents(folder) == NEW | MINE | ({} if has_ledger else unproven | {"parts/1": "old"})


def test_another_tools_manifest_is_never_replaced(tmp_path):
    put(tmp_path, {"manifest.json": '{"name": "a web app"}'})
    with pytest.raises(DamagedError, match="not written by cite-megatron"):
        write(tmp_path, NEW)
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_an_edited_manifest_is_refused(tmp_path):
    write(tmp_path, OLD)
    (tmp_path / "manifest.json").write_text((tmp_path / "manifest.json").read_text().replace('"old"', '"x"'))
    with pytest.raises(DamagedError, match="damaged or edited"):
        stored(tmp_path)


def test_a_folder_with_no_ledger_loses_only_the_files_that_its_manifest_names(tmp_path):
    write(tmp_path, OLD)
    put(tmp_path, MINE)
    (tmp_path / LEDGER).unlink()
    write(tmp_path, {"a.bin": "new"})
    assert contents(tmp_path) == {"a.bin": "new", "parts/1": "old", **MINE}


def test_a_ledger_cannot_name_a_file_outside_its_folder(tmp_path):
    put(tmp_path, MINE)
    write(tmp_path / "result", OLD)
    names = ["../notes.txt", str(tmp_path / "parts/draft.txt"), "manifest.json", *OLD]
    ledger = {"format_version": 1, "result": names, "scratch": ["..", ".", "../parts"]}
    (tmp_path / "result" / LEDGER).write_text(json.dumps(ledger))
    write(tmp_path / "result", {})
    assert contents(tmp_path / "parts") and all((tmp_path / name).exists() for name in MINE)


def test_a_linked_folder_is_not_written_through(tmp_path):
    write(tmp_path / "result", OLD)
    shutil.move(tmp_path / "result/parts", tmp_path / "elsewhere")
    (tmp_path / "result/parts").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="is a link to a folder"):
        write(tmp_path / "result", NEW)
    assert contents(tmp_path / "elsewhere") == {"1": "old"}


def test_a_second_writer_is_refused(tmp_path):
    with locked(tmp_path, "report"), pytest.raises(InUseError, match="another command is writing"):
        write(tmp_path, NEW)


def test_a_folder_that_holds_something_else_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        write(tmp_path, NEW)
    write_manifest(tmp_path, "corpus", {})
    with pytest.raises(InputError, match="holds a corpus, not a report"):
        write(tmp_path, NEW)


@pytest.mark.parametrize("kind", FORMAT_VERSIONS)
def test_a_newer_format_is_neither_read_nor_overwritten(tmp_path, kind):
    (tmp_path / "manifest.json").write_text(json.dumps({"kind": kind, "format_version": 99}))
    with pytest.raises(NewerFormatError, match="version 99"):
        read_manifest(tmp_path, kind)
    with pytest.raises(NewerFormatError, match="version 99"), locked(tmp_path, kind, replace=True):
        pass


@pytest.mark.parametrize("text", ["", "{", "[]", '{"kind": "corpus"}', '{"kind": [], "format_version": 1}'])
def test_a_damaged_manifest_is_named(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(DamagedError, match=r"manifest\.json: damaged"):
        read_manifest(tmp_path)


def test_a_failed_write_names_its_file(tmp_path):
    with pytest.raises(OSError) as caught, atomic_file(tmp_path / "table.csv") as partial:
        partial.write_text("half")
        raise OSError(errno.EFBIG, "File too large")
    assert caught.value.filename == str(tmp_path / "table.csv")
    assert os.listdir(tmp_path) == []


def test_a_file_past_the_systems_limit_is_named_and_the_same_command_then_succeeds(tmp_path, cli):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    write_synthetic_pubmed(tmp_path / "papers", 400)
    tokenizer = write_tiny_tokenizer(tmp_path / "tokenizer")
    environment = {**os.environ, "CITE_MEGATRON_CACHE": str(tmp_path / "cache")}
    for command in (
        ["ingest", tmp_path / "papers", "-o", tmp_path / "corpus"],
        ["build", tmp_path / "corpus", "--tokenizer", tokenizer, "--pairs=99", "--output", tmp_path / "data"],
    ):
        said = cli(*command, "--workers=1", fails=True, preexec_fn=limited, env=environment).stderr
        place, _, cause = said.splitlines()[-1].removeprefix("error: ").partition(": ")
        assert place.startswith(str(tmp_path)) and "File too large" in cause and "ulimit" in cause
        assert not (command[-1] / "manifest.json").exists()
        cli(*command, "--workers=1", env=environment)
