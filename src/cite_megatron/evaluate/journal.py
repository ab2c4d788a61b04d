"""Keeps each finished job of an evaluation in its output folder, so that a killed one goes on from there."""

import json
from pathlib import Path
from typing import Any

from cite_megatron.folders.digests import checksum_of
from cite_megatron.folders.files import naming
from cite_megatron.folders.ownership import claim, remove_own
from cite_megatron.folders.results import own_files

JOURNAL = "unfinished.jsonl"
_VERSION = 1


class Journal:
    """A line is a checksum, then JSON. The caller holds the folder's lock.

    Only lines with the same `key`, a digest of the model and the settings, are used. A line that a kill cut
    short fails its checksum, and its job is done again.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._file, self._key = folder, folder / JOURNAL, key
        self._done: dict[str, list[Any]] = {}
        if JOURNAL in own_files(folder) and self._file.is_file():
            for line in self._file.read_bytes().splitlines():
                expected, _, content = line.partition(b" ")
                if checksum_of(content).encode() == expected:
                    record = json.loads(content)
                    if (record["format_version"], record["key"]) == (_VERSION, key):
                        self._done[record["job"]] = record["results"]

    def get(self, job: str) -> list[Any] | None:
        return self._done.get(job)

    def add(self, job: str, results: list[Any]) -> None:
        claim(self._folder, self._file)
        record = {"format_version": _VERSION, "key": self._key, "job": job, "results": results}
        content = json.dumps(record).encode()
        with naming(self._file), self._file.open("ab") as stream:
            stream.write(b"\n%s %s" % (checksum_of(content).encode(), content))
        self._done[job] = results

    def remove(self) -> None:
        remove_own(self._folder, self._file)
