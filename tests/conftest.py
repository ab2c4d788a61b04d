"""Fixtures for the whole suite."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

REPOSITORY = Path(__file__).resolve().parent.parent
REAL_DATA = Path(os.environ.get("CITE_MEGATRON_TEST_DATA", REPOSITORY.parent / "shared" / "data"))


@pytest.fixture(scope="session")
def real_data():
    """Real public files, which the project does not contain."""
    if not REAL_DATA.is_dir():
        pytest.skip("no real data; set CITE_MEGATRON_TEST_DATA")
    return REAL_DATA


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CITE_MEGATRON_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def cli():
    """Runs the command in a new process. With `fails=True` it must end in one error line and no traceback."""

    def run(*arguments, fails=False, **options):
        command = [sys.executable, "-m", "cite_megatron", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode != 0) == fails, result.stderr
        if fails:
            assert result.stderr.splitlines()[-1].startswith("error: "), result.stderr
        return result

    return run


def pytest_collection_finish():
    gc.freeze()  # every run ends in a collection, which would walk all that was imported


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


def pytest_collection_modifyitems(items):
    """The files with the longest tests start first, or one worker would end the run alone."""
    longest = ("test_released_models.py", "test_readme.py")
    items.sort(key=lambda item: item.path.name not in longest)
