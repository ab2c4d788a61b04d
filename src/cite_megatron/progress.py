"""Progress and log lines, all on stderr, so that stdout holds results alone."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("cite_megatron")
outline = log.getChild("outline")  # the few lines that say how far a long job is

# Paths and model names are users' text, so square brackets in them must not be read as styles.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LINE_EVERY_SECONDS = 15
# Also what is unseen, breaks a line or turns its direction, and the halves of characters.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _console.print(prefix + record.getMessage())


def counted(count: float, noun: str) -> str:
    """An integer is given in full, and a float to three significant digits."""
    number = f"{count:.3g}" if isinstance(count, float) else f"{count:,}"
    return f"{number} {noun}{'' if number == '1' else 's'}"


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters other than `keep`, which would be commands to a terminal."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def show_log() -> None:
    """Prints the package's log. The command line calls this; a program may set up `logging` itself."""
    log.handlers = [_Handler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def outline_only() -> Iterator[None]:
    """Meanwhile the log has only the outline and the warnings, and a bar goes when it is full."""
    level = log.level
    outline.setLevel(log.getEffectiveLevel())
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
        outline.setLevel(logging.NOTSET)


@contextmanager
def progress(what: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(count)`. A terminal gets a bar with the time left, and a file a line now and then."""
    shown = outline.isEnabledFor(logging.INFO)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        console=_console,
        disable=not (shown and _console.is_terminal),
        transient=not log.isEnabledFor(logging.INFO),
        redirect_stdout=False,
        speed_estimate_period=600,
    )
    task = bar.add_task(what, total=total, completed=done)
    last_line = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and time.monotonic() - last_line > _LINE_EVERY_SECONDS:
            last_line = time.monotonic()
            state = bar.tasks[0]
            left = f", {state.time_remaining:,.0f} s left" if state.time_remaining else ""
            outline.info("%s: %s of %s%s", what, f"{state.completed:,.0f}", f"{total:,}", left)

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
