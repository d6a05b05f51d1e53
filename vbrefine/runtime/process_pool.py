"""Worker processes that apply one function to many items.

`multiprocessing` would import the user's script again in each worker, which fails unless it has a `__main__`
guard. Here a worker is forked where that is safe, and is otherwise a new interpreter that imports only this.
"""

import logging
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn, Self

import cloudpickle

logger = logging.getLogger(__name__)

# The worker's connection is its standard input. The arguments are the parent's module search path.
WORKER_SCRIPT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    f"import {__name__} as pool; pool.serve_requests(pool.Connection(0))"
)
NEEDS_FUNCTION = Ellipsis  # a new interpreter's first message. Every worker sends None once it is ready


class PoolConfig(NamedTuple):
    """The fewest items for each worker. Both are empirical, for items of a few hundredths of a second."""

    min_items_per_fork: int = 8
    min_items_per_interpreter: int = 64  # which takes seconds to import its libraries


POOL = PoolConfig()


def select_worker_count(item_count: int, core_count: int) -> int:
    """Return the number of workers that pays for `item_count` items, or 0 if none does."""
    if os.name != "posix" or not sys.executable:
        return 0
    min_item_count = POOL.min_items_per_fork if _can_fork() else POOL.min_items_per_interpreter
    worker_count = min(core_count, item_count // min_item_count)
    return worker_count if worker_count > 1 else 0


def _can_fork() -> bool:
    """A forked child would wait forever for a lock that another thread held."""
    return sys.platform == "linux" and threading.active_count() == 1 and not _has_jax_threads()


def _has_jax_threads() -> bool:
    """JAX starts native threads at its first computation. ArviZ may import it, which starts none."""
    if "jaxlib" not in sys.modules:  # "jax" may be ArviZ's lazy module
        return False
    is_initialized = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    return is_initialized is None or is_initialized()


class ProcessPool[T, R]:
    """A context manager that starts `worker_count` workers. With none, everything runs in this process."""

    def __init__(self, function: Callable[[T], R], worker_count: int) -> None:
        self._function, self._worker_count = function, worker_count
        self._process_ids: dict[Connection, int] = {}
        self._is_forked, self._pickled_function = _can_fork(), b""

    def __enter__(self) -> Self:
        try:
            if self._worker_count and not self._is_forked:
                self._pickled_function = cloudpickle.dumps(self._function)
            for _ in range(self._worker_count):
                self._start_worker()
        except Exception as error:  # an object's own pickling can raise anything
            logger.debug("Started only %d workers: %r", len(self._process_ids), error)
        return self

    def __exit__(self, *exception: object) -> None:
        for connection in list(self._process_ids):
            self._stop_worker(connection)

    def map_items[K](self, items: Mapping[K, T]) -> Generator[tuple[K, R | Exception]]:
        """Yield each key with its result or its exception, as they complete.

        This process takes the items while new interpreters start, and those that cannot be pickled.
        """
        pending, idle, running = deque(items), list[Connection](), dict[Connection, K]()
        while pending or running:
            is_worker_due = bool(running or (self._is_forked and self._process_ids))
            must_wait = is_worker_due and not (pending and idle)
            if not must_wait:
                key = pending.popleft()
                if idle and self._try_send(idle[-1], items[key]):
                    running[idle.pop()] = key
                else:
                    yield key, _call_function(self._function, items[key])
            connections = list(self._process_ids)
            ready: list[Any] = wait(connections, None if must_wait else 0) if connections else []
            for connection in ready:
                is_running, outcome = connection in running, self._receive_outcome(connection)
                idle = [other for other in (*idle, connection) if other in self._process_ids]
                if is_running:
                    yield running.pop(connection), outcome
                elif outcome is NEEDS_FUNCTION:
                    idle.pop()
                    with suppress(OSError):  # the next read reports that the worker has died
                        connection.send_bytes(self._pickled_function)

    def _start_worker(self) -> None:
        connection, worker_end = Pipe()
        with worker_end:
            if not self._is_forked:
                arguments = [sys.executable, "-c", WORKER_SCRIPT, *map(str, sys.path)]
                actions = [(os.POSIX_SPAWN_DUP2, worker_end.fileno(), 0)]
                process_id = os.posix_spawn(sys.executable, arguments, os.environ, file_actions=actions)
            elif not (process_id := _fork_process()):
                for inherited in (connection, *self._process_ids):
                    inherited.close()
                serve_requests(worker_end, self._function)
        self._process_ids[connection] = process_id

    def _stop_worker(self, connection: Connection) -> None:
        process_id = self._process_ids.pop(connection)
        connection.close()
        with suppress(ProcessLookupError, ChildProcessError):  # the application may reap its children itself
            os.kill(process_id, signal.SIGTERM)
            os.waitpid(process_id, 0)

    @staticmethod
    def _try_send(connection: Connection, item: T) -> bool:
        try:
            connection.send_bytes(cloudpickle.dumps(item))
        except Exception:  # as in `__enter__`, or the worker has died
            return False
        return True

    def _receive_outcome(self, connection: Connection) -> Any:
        """Return the worker's next outcome, and repeat its warnings. If it has died, return an exception."""
        try:
            message = connection.recv_bytes()
        except EOFError, OSError:
            self._stop_worker(connection)
            return ChildProcessError("The worker process died. To run in this process, pass cores=1.")
        try:
            outcome, caught_warnings = cloudpickle.loads(message)
            for arguments in caught_warnings:
                warnings.warn_explicit(*arguments)
        except Exception as error:  # an exception may not unpickle, and a filter may make a warning an error
            return error
        return outcome


def serve_requests(connection: Connection, function: Callable[[Any], Any] | None = None) -> NoReturn:
    """Answer each item until the parent closes `connection`. Without a `function`, request it first."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that locks and partial files are removed
        if function is None:
            connection.send((NEEDS_FUNCTION, []))
            function = cloudpickle.loads(connection.recv_bytes())
        connection.send((None, []))
        while True:
            item = cloudpickle.loads(connection.recv_bytes())
            with warnings.catch_warnings(record=True) as records:
                outcome = _call_function(function, item)
            caught = [(str(each.message), each.category, each.filename, each.lineno) for each in records]
            try:
                message = cloudpickle.dumps((outcome, caught))
            except Exception as error:
                message = cloudpickle.dumps((RuntimeError(f"Cannot return {outcome!r}: {error!r}"), []))
            connection.send_bytes(message)
    finally:
        os._exit(0)  # a forked worker must not return to its parent's code, or run its exit handlers


def _fork_process() -> int:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # or the child could write the buffered text again
    with warnings.catch_warnings():  # BLAS has idle native threads, which it restarts in the child
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        return os.fork()


def _call_function[T, R](function: Callable[[T], R], item: T) -> R | Exception:
    try:
        return function(item)
    except Exception as error:  # a model can raise anything, and the other items must still finish
        return error
