"""Fetches PubMed's baseline and update files. Only a file that matches its MD5 gets its final name."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import requests
import tenacity
import urllib3

from cite_megatron.errors import CiteMegatronError, DownloadError, InputError, SettingsError
from cite_megatron.folders.digests import fingerprint
from cite_megatron.folders.files import naming
from cite_megatron.folders.ownership import claim
from cite_megatron.folders.results import MANIFEST, locked, write_manifest
from cite_megatron.progress import log
from cite_megatron.workers import run_tasks, worker_count

Result = TypeVar("Result")

NLM = "https://ftp.ncbi.nlm.nih.gov/pubmed"
FIRST_WAIT_SECONDS = 1.0  # doubles with each retry

_SECTIONS = ("baseline", "updatefiles")
_TIMEOUT_SECONDS = 60
_MAX_FAULTS_IN_A_ROW = 8  # files; waiting out the retries of all PubMed on a dead server would take hours
_BLOCK_BYTES = 1 << 16
_MAX_PAGE_BYTES = 16 << 20
_MAX_FILE_BYTES = 4 << 30
_FILE_NAME = re.compile(rb"pubmed\d\dn\d{4,}\.xml\.gz")
_MD5 = re.compile(rb"\s*(?:MD5 ?\(.*\) ?= ?)?([0-9a-fA-F]{32})\b")
_CONNECTION_FAULTS = (requests.RequestException, urllib3.exceptions.HTTPError)


class _Passing(Exception):
    """A fault that another try may not meet."""


def download(
    output: str | Path,
    *,
    mirror: str = NLM,
    updates: bool = True,
    limit: int | None = None,
    workers: int = 4,
    retries: int = 6,
) -> dict[str, Any]:
    """Fills `output`/baseline and `output`/updatefiles, and returns counts. A second run fetches what is new.

    `mirror` serves those two folders, with listings, over HTTP. `limit` keeps to the first so many files.
    """
    if not re.match("https?://", mirror, re.IGNORECASE):
        raise SettingsError(f"{mirror}: give the mirror as an http:// or https:// address")
    if retries < 0 or limit is not None and limit < 1:
        raise SettingsError("retries must be 0 or more, and limit 1 or more")
    folder, client = Path(output), _Client(mirror.rstrip("/"), retries)
    with locked(folder, "download", replace=True, released=_released_files):
        sections = _SECTIONS if updates else _SECTIONS[:1]
        names = [name for section in sections for name in client.listing(section)][:limit]
        _refuse_other_years(folder, names)
        log.info("PubMed is courtesy of the U.S. National Library of Medicine; abstracts may be copyright")
        (folder / MANIFEST).unlink(missing_ok=True)
        with ThreadPoolExecutor(worker_count(workers)) as threads:
            try:
                results = run_tasks(threads, client.fetch, [(name, folder) for name in names], "downloading")
            finally:
                client.stopped.set()
                threads.shutdown(cancel_futures=True)
        faults = [result for result in results if isinstance(result, CiteMegatronError)]
        for fault in faults[1:]:
            log.warning("%s", fault)
        if faults:
            raise DownloadError(f"{faults[0]} ({len(names) - len(faults)} of {len(names)} files are whole)")
        files = {name: client.md5s[name] for name in names}
        write_manifest(folder, "download", {"fingerprint": fingerprint(files), "files": files})
    size = sum((folder / name).stat().st_size for name in names)
    return {"files": len(names), "fetched": results.count(True), "bytes": size}


def _released_files(folder: Path) -> list[Path]:
    """Release 0.1 wrote each file's .md5 before it touched the file."""
    md5s = [file for section in _SECTIONS for file in folder.glob(f"{section}/pubmed*.xml.gz.md5")]
    return [*md5s, *(file.with_suffix("") for file in md5s)]


def _refuse_other_years(folder: Path, names: list[str]) -> None:
    years = {Path(name).name[:8] for name in names}
    for file in sorted(folder.glob("*/pubmed*.xml.gz")):
        if file.name[:8] not in years:
            raise InputError(
                f"{file}: is of another year's baseline, which this year's replaces; give a new folder"
            )


def _md5_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.md5")


def _parse_md5(text: bytes) -> str | None:
    found = _MD5.match(text)
    return found[1].decode().lower() if found else None


def _kept_md5(file: Path) -> str | None:
    return _parse_md5(_md5_file(file).read_bytes()) if _md5_file(file).exists() else None


def _md5(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


class _Client:
    def __init__(self, mirror: str, retries: int):
        self._mirror, self._retries = mirror, retries
        self._faults_in_a_row: list[CiteMegatronError] = []
        self.stopped = threading.Event()
        self.md5s: dict[str, str] = {}  # of the files that are whole

    def listing(self, section: str) -> list[str]:
        def attempt() -> list[str]:
            page = self._page(f"{section}/")
            names = sorted(set(_FILE_NAME.findall(page)))
            # A new baseline has no updates at first, but a true listing still names its folder.
            if not names and (section == "baseline" or section.encode() not in page):
                raise _Passing("it lists no PubMed files")
            return [f"{section}/{name.decode()}" for name in names]

        return self._with_retries(f"{section}/", attempt)

    def fetch(self, name: str, folder: Path) -> bool | CiteMegatronError:
        """Whether the file had to be fetched. A fault is returned, so that the other files are finished."""
        if len(faults := self._faults_in_a_row) >= _MAX_FAULTS_IN_A_ROW:
            raise faults[-1]
        file = folder / name
        if file.exists() and (found := _md5(file)) == _kept_md5(file):
            self.md5s[name] = found
            return False
        file.parent.mkdir(exist_ok=True)
        try:
            fetched = self._with_retries(name, lambda: self._attempt(name, folder))
        except CiteMegatronError as error:
            self._faults_in_a_row.append(error)
            return error
        self._faults_in_a_row = []
        return fetched

    def _attempt(self, name: str, folder: Path) -> bool:
        file, page = folder / name, self._page(f"{name}.md5")
        if not (expected := _parse_md5(page)):
            raise _Passing("its .md5 holds no checksum")
        self.md5s[name] = expected
        # A sound copy that the user put here is used, and stays theirs.
        is_whole = file.exists() and _md5(file) == expected
        if not is_whole:
            claim(folder, file)
        if _kept_md5(file) != expected:
            claim(folder, _md5_file(file))
            with naming(_md5_file(file)):
                _md5_file(file).write_bytes(page)
        if is_whole:
            return False
        file.unlink(missing_ok=True)
        partial = file.with_name(f".{file.name}.partial")
        partial.touch()
        while True:
            had_bytes = partial.stat().st_size
            try:
                with naming(file):
                    self._append_rest(name, partial)
                break
            except _CONNECTION_FAULTS:
                # A connection that brought new bytes before it dropped does not use up a try.
                if partial.stat().st_size <= had_bytes:
                    raise
        if _md5(partial) != expected:
            partial.unlink()
            raise _Passing("its bytes do not match its .md5")
        partial.replace(file)
        return True

    def _append_rest(self, name: str, partial: Path) -> None:
        with partial.open("ab") as sink, self._get(name, first_byte=sink.tell()) as response:
            if response.status_code == requests.codes.range_not_satisfiable:  # nothing is left to fetch
                return
            if response.status_code != requests.codes.partial_content:  # the server ignored the range
                sink.seek(0)
                sink.truncate()
            sink.writelines(self._blocks(response, _MAX_FILE_BYTES - sink.tell()))
            sink.flush()
            os.fsync(sink.fileno())

    def _page(self, name: str) -> bytes:
        with self._get(name) as response:
            return b"".join(self._blocks(response, _MAX_PAGE_BYTES))

    @contextmanager
    def _get(self, name: str, first_byte: int = 0) -> Iterator[requests.Response]:
        url = f"{self._mirror}/{name}"
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={first_byte}-"} if first_byte else {})
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            status = response.status_code
            if status in (408, 429) or status >= 500:
                raise _Passing(f"HTTP {status}")
            if status >= 400 and status != requests.codes.range_not_satisfiable:
                raise DownloadError(f"{url}: HTTP {status}; check --mirror")
            yield response

    def _blocks(self, response: requests.Response, max_bytes: int) -> Iterator[bytes]:
        # Not decoded: some servers call a .gz file's own compression a content encoding.
        while block := response.raw.read1(_BLOCK_BYTES, decode_content=False):
            max_bytes -= len(block)
            if self.stopped.is_set():
                raise _Passing("interrupted")
            if max_bytes < 0:
                raise DownloadError(f"{response.url}: far larger than any PubMed file; check --mirror")
            yield block

    def _with_retries(self, name: str, attempt: Callable[[], Result]) -> Result:
        passing = (_Passing, *_CONNECTION_FAULTS)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(passing),
            stop=tenacity.stop_after_attempt(self._retries + 1) | tenacity.stop_when_event_set(self.stopped),
            wait=tenacity.wait_exponential(FIRST_WAIT_SECONDS, 60)
            + tenacity.wait_random(0, FIRST_WAIT_SECONDS),
            sleep=self.stopped.wait,  # type: ignore[arg-type]
            reraise=True,
        )
        try:
            return retrying(attempt)
        except passing as error:
            cause = (
                error if isinstance(error, _Passing) else f"the connection failed ({type(error).__name__})"
            )
            raise DownloadError(
                f"{self._mirror}/{name}: {cause}, after {self._retries + 1} tries; "
                "run the command again later, or give another --mirror"
            ) from None
