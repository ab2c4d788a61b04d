"""Reads the stand-in's log of what the device was asked to do."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple


class Event(NamedTuple):
    # kernel, gemm, copy, collective, join (another stream waits for a collective), wait (of the host), or
    # load (of a compiled kernel)
    kind: str
    name: str
    bytes: int  # read and written; 0 for a kernel, whose arguments the library cannot size
    flops: int
    accumulated_bytes: int  # the part of a GEMM's bytes that adds to an earlier result


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(os.environ["STANDIN_LIBRARY"])
    loaded.standin_take_events.restype = ctypes.c_char_p
    return loaded


@contextmanager
def recording() -> Iterator[None]:
    take_events()
    library().standin_set_recording(True)
    try:
        yield
    finally:
        library().standin_set_recording(False)


def take_events() -> list[Event]:
    """Those of every thread since the last call."""
    lines = (line.split("\t") for line in library().standin_take_events().decode().splitlines())
    return [Event(kind, name, *map(int, counts)) for kind, name, *counts in lines]
