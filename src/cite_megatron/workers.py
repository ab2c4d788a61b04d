"""One `concurrent.futures` interface for all shared work: this process, local processes, or a Dask cluster.

A task must be a module-level function that gives the same result wherever and however often it runs, since
Dask runs it again if a worker is lost. Workers must see the same files under the same absolute paths.
"""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import loky

from cite_megatron.errors import InputError, StoppedError, UnsupportedError
from cite_megatron.progress import progress
from cite_megatron.settings import PositiveCount, checked

Item = TypeVar("Item")
Result = TypeVar("Result")

# Names a file whose appearance counts as SIGTERM. A launcher cannot be trusted with the signal itself:
# torchrun kills its workers 30 seconds after it, and srun at once.
STOP_FILE_VARIABLE = "CITE_MEGATRON_STOP_FILE"
_CONNECT_SECONDS = 30


def worker_count(workers: int | None) -> int:
    """`workers`, or by default the cores that this process may use."""
    return checked("workers", workers, PositiveCount | None) or loky.cpu_count()


@contextmanager
def open_executor(workers: int | None = None, scheduler: str | None = None) -> Iterator[Executor]:
    """The Dask cluster at `scheduler`, or else local processes. One worker means this process."""
    count = worker_count(workers)
    if scheduler:
        with _cluster(scheduler) as executor:
            yield executor
    elif count == 1:
        yield _ThisProcess()
    else:
        with open_processes(count) as executor:
            yield executor


@contextmanager
def open_threads(count: int) -> Iterator[Executor]:
    """For work that releases the GIL. After an error, no further task is begun."""
    pool = ThreadPoolExecutor(count) if count > 1 else _ThisProcess()
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def open_dedicated(setup: Callable[..., object], arguments: Sequence[tuple[Any, ...]]) -> Iterator[Executor]:
    """A local process for each of `arguments`, which first calls `setup(*each)`, say to take its own GPU."""
    threads = _Dispatcher(len(arguments))
    try:
        with ExitStack() as pools:
            for each in arguments:
                threads.idle.put(pools.enter_context(open_processes(1, setup, each)))
            yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def run_tasks(
    executor: Executor, task: Callable[..., Result], arguments: Iterable[tuple[Any, ...]], what: str
) -> list[Result]:
    """`task(*each)` for each of `arguments`, with progress. Results are in the order of `arguments`."""
    calls = list(arguments)
    with progress(what, len(calls)) as advance:
        futures, pending = [], []
        for call in calls:
            futures.append(executor.submit(task, *call))
            if futures[-1].done():
                futures[-1].result()
                advance(1)
            else:
                pending.append(futures[-1])
        for future in as_completed(pending):
            future.result()
            advance(1)
    return [future.result() for future in futures]


def read_ahead(make: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`make(item)` for each. A thread makes the next one, and no more, while the caller works on this one."""
    with ThreadPoolExecutor(1) as thread:
        pending = []
        for item in items:
            pending.append(thread.submit(make, item))
            if len(pending) > 1:
                yield pending.pop(0).result()
        if pending:
            yield pending.pop().result()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """While the block runs, SIGTERM does not end the process. Ask the event's `is_set` now and then."""
    outer = signal.getsignal(signal.SIGTERM)
    requested = outer if isinstance(outer, _StopRequest) else _StopRequest()  # nested blocks share a request
    if threading.current_thread() is not threading.main_thread():
        yield requested  # Python delivers signals to the main thread only
        return
    previous = signal.signal(signal.SIGTERM, requested)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGTERM, previous)


class _StopRequest(threading.Event):
    def is_set(self) -> bool:
        return super().is_set() or os.path.exists(os.environ.get(STOP_FILE_VARIABLE, ""))

    def __call__(self, *_: object) -> None:
        self.set()


class _ThisProcess(Executor):
    def submit(self, task: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        future: Future[Result] = Future()
        try:
            future.set_result(task(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


class _Dispatcher(ThreadPoolExecutor):
    """Hands each task to whichever pool is idle."""

    def __init__(self, pools: int) -> None:
        super().__init__(pools)
        self.idle: queue.SimpleQueue[Executor] = queue.SimpleQueue()

    def submit(self, task: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        def run() -> Result:
            pool = self.idle.get()
            try:
                return pool.submit(task, *arguments, **options).result()
            finally:
                self.idle.put(pool)

        return super().submit(run)


@contextmanager
def open_processes(
    count: int, setup: Callable[..., object] | None = None, arguments: tuple[Any, ...] = ()
) -> Iterator[Executor]:
    with _safe_import_path():
        # loky neither forks a process that has threads nor imports the user's script again.
        pool = loky.ProcessPoolExecutor(count, initializer=_start, initargs=(os.getpid(), setup, arguments))
        try:
            yield pool
        except BrokenExecutor:
            raise StoppedError(
                "a worker process died, perhaps for lack of memory; "
                "run the command again with fewer --workers"
            ) from None
        finally:
            pool.shutdown(kill_workers=True)


@contextmanager
def _safe_import_path() -> Iterator[None]:
    """A user's `tokenize.py` in the working folder must not shadow a library as a process starts.

    loky's `env` argument would reach its workers, but not its resource tracker.
    """
    with ExitStack() as undo:
        if "PYTHONSAFEPATH" not in os.environ:
            os.environ["PYTHONSAFEPATH"] = "1"
            undo.callback(os.environ.pop, "PYTHONSAFEPATH", None)
        yield


def _start(parent: int, setup: Callable[..., object] | None, arguments: tuple[Any, ...]) -> None:
    """A worker that outlived a killed command would write on into a folder that is no longer locked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if setup:
        setup(*arguments)


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise UnsupportedError("--scheduler needs Dask; pip install 'dask[distributed]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{address}: no Dask scheduler answers ({error}); give the address that `dask scheduler` printed"
        ) from None
    with client:
        try:
            yield client.get_executor(pure=False)
        except KilledWorker:
            raise StoppedError(
                f"{address}: one task killed several workers, perhaps for lack of memory; give each more"
            ) from None
