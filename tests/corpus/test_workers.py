"""Local processes and a Dask cluster give the bytes of one process, whoever finishes first or dies."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cite_megatron import workers as executor
from cite_megatron.corpus import ingest as ingest_module
from cite_megatron.corpus.ingest import ingest
from cite_megatron.errors import CiteMegatronError
from cite_megatron.study.synthetic import write_synthetic_pubmed
from cite_megatron.workers import open_executor, run_tasks
from tests.conftest import REPOSITORY
from tests.corpus.made_files import article, deletion, pubmed, retracted, write
from tests.corpus.stored import Stored, contents


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Inputs whose last file changes the first, and their corpus as one process makes it."""
    folder = tmp_path_factory.mktemp("job")
    write_synthetic_pubmed(folder / "in", 600, papers_per_file=200)
    changes = pubmed(article(900000010, "Revised."), retracted(900000011), deletion(900000012))
    write(folder / "in/update.xml", changes)
    ingest(folder / "in", folder / "expected", workers=1)
    assert Stored(folder / "expected").dropped("records") == {"retracted": 1, "replaced": 2, "deleted": 1}
    return folder / "in", contents(folder / "expected")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_local_processes(job, tmp_path):
    ingest(job[0], tmp_path, workers=2)
    assert contents(tmp_path) == job[1]


def test_file_order_wins_when_the_first_file_finishes_last(job, tmp_path, monkeypatch):
    read_file = ingest_module.read_file

    def first_file_last(path, edges_only):
        if path.name == "synthetic0001.xml.gz":
            wait_until(lambda: len(list(tmp_path.glob("parts/[!.]*"))) == 3)
        return read_file(path, edges_only)

    monkeypatch.setattr(ingest_module, "read_file", first_file_last)
    monkeypatch.setattr(executor, "open_processes", ThreadPoolExecutor)
    ingest(job[0], tmp_path, workers=2)
    assert contents(tmp_path) == job[1]


def test_a_dask_worker_is_killed_midway(job, tmp_path):
    distributed = pytest.importorskip("distributed")
    killed = tmp_path / "killed"

    def die_once_with_a_part_half_written():
        from cite_megatron.corpus import files

        write_papers = files.write_papers

        def writing(papers, path):
            if len(papers) > 1 and len(list(path.parents[3].glob("parts/*"))) and not killed.exists():
                killed.write_text(str(path))
                os.kill(os.getpid(), signal.SIGKILL)
            return write_papers(papers, path)

        files.write_papers = writing

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, local_directory=tmp_path / "dask") as cluster:
        with distributed.Client(cluster, set_as_default=False) as client:
            client.run(die_once_with_a_part_half_written)
        ingest(job[0], tmp_path / "corpus", scheduler=cluster.scheduler_address)
    assert Path(killed.read_text()).is_relative_to(tmp_path / "corpus/.reading")
    assert contents(tmp_path / "corpus") == job[1]


def test_an_address_with_no_scheduler(job, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(executor, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(CiteMegatronError, match="no Dask scheduler answers"):
            ingest(job[0], tmp_path / "corpus", scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert not (tmp_path / "corpus").exists()


def test_a_local_worker_that_dies_is_one_line():
    with pytest.raises(CiteMegatronError, match="a worker process died"), open_executor(2) as pool:
        run_tasks(pool, os._exit, [(1,)], "dying")


def test_workers_end_with_a_killed_command():
    script = (
        "import os, time\nfrom cite_megatron.workers import open_executor\n"
        "with open_executor(2) as pool:\n"
        "    print(pool.submit(os.getpid).result(), flush=True)\n    time.sleep(600)"
    )
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY, **streams) as command:
        worker = psutil.Process(int(command.stdout.readline()))
        command.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_workers_import_nothing_from_the_working_folder(job, tmp_path):
    (tmp_path / "tokenize.py").write_text("raise SystemExit('the script was imported')")
    command = [sys.executable, "-P", "-m", "cite_megatron", "ingest", job[0], "--output=out", "--workers=2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "the script was imported" not in result.stderr, result.stderr
    assert contents(tmp_path / "out") == job[1]


def test_a_pool_leaves_the_environment_as_it_was(monkeypatch):
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    with open_executor(2) as pool:
        assert pool.submit(os.getenv, "PYTHONSAFEPATH").result()
    assert "PYTHONSAFEPATH" not in os.environ
