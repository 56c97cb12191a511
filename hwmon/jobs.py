"""Runs many tasks in this process, in worker processes or on a Dask cluster, behind one function."""

import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

from hwmon.errors import HostError, HwmonError, InputError

Task = Callable[[Any], Any]  # takes the shared data

AHEAD = 4  # results per worker that may wait for an earlier one; this bounds memory
ATTEMPTS = 2  # a task that loses its worker this often is taken to be the cause
SOLO_SECONDS = 1.5
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


@dataclass(frozen=True)
class Failed:
    """Takes the place of the result of a task that raised, or that killed its workers."""

    error: HwmonError


class Pool(Protocol):
    size: int  # how many tasks it takes at once

    def submit(self, task: Task) -> Future: ...

    def check(self) -> None:
        """Raise if waiting has become hopeless."""

    def close(self) -> None: ...


def cores() -> int:
    return len(os.sched_getaffinity(0))


def ordered_map[Item, Result](
    function: Callable[[Any, Item], Result],
    items: Iterable[Item],
    shared: Any = None,
    *,
    jobs: int | None = None,
    cluster: str | None = None,
    solo: bool = False,
) -> Generator[Result | Failed]:
    """Yield `function(shared, item)` for each item, in order, taking items only as they are needed.

    `shared` travels once to each worker. `jobs` defaults to the number of cores. With one job or one item,
    and no cluster, nothing leaves this process. A task may run twice, if its worker dies.

    `solo` is for work that may be over before workers could start: without `jobs`, it begins in this process.
    """
    tasks: Iterable[Task] = (partial(attempt, function, item=item) for item in items)
    pool: Pool
    if cluster:
        from hwmon.cluster import DaskPool

        pool = DaskPool(cluster, shared)
    else:
        deadline = time.monotonic() + SOLO_SECONDS
        for task in tasks if solo and not jobs else ():
            yield task(shared)
            if time.monotonic() > deadline:
                break
        jobs = jobs or cores()
        first = list(islice(tasks, jobs))
        tasks = chain(first, tasks)
        if len(first) < 2:
            yield from (task(shared) for task in tasks)
            return
        pool = _ProcessPool(len(first), shared)
    with closing(pool):
        yield from _in_order(pool, tasks)


def attempt[Item, Result](
    function: Callable[[Any, Item], Result], shared: Any, item: Item
) -> Result | Failed:
    try:
        return function(shared, item)
    except Exception as error:
        return Failed(_explained(error))


def _explained(error: BaseException) -> HwmonError:
    if isinstance(error, HwmonError):
        return error
    if isinstance(error, OSError) and error.filename:
        return InputError(f"{error.filename}: {error.strerror}")
    return HwmonError(f"{type(error).__name__}: {error}")


@dataclass
class _Pending:
    task: Task
    attempts: int = 0
    done: bool = False
    result: Any = None


def _in_order(pool: Pool, tasks: Iterable[Task]) -> Generator[Any]:
    waiting = map(_Pending, tasks)
    queue: deque[_Pending] = deque()
    running: dict[Future, _Pending] = {}
    while True:
        room = min(pool.size - len(running), AHEAD * pool.size - len(queue))
        for pending in islice(waiting, max(room, 0)):
            queue.append(pending)
            running[pool.submit(pending.task)] = pending
        if not queue:
            return
        if queue[0].done:
            yield queue.popleft().result
            continue
        finished = wait(running, timeout=5, return_when=FIRST_COMPLETED).done
        if not finished or any(future.cancelled() for future in finished):
            pool.check()
        for future in finished:
            pending = running.pop(future)
            pending.attempts += 1
            error = BrokenExecutor() if future.cancelled() else future.exception()
            if isinstance(error, BrokenExecutor):
                if pending.attempts < ATTEMPTS:
                    running[pool.submit(pending.task)] = pending
                    continue
                error = HostError("its worker process died", "If memory ran out, lower --jobs.")
            pending.done, pending.result = True, Failed(_explained(error)) if error else future.result()


class _ProcessPool:
    """One executor for each worker, so that a death takes only its own task with it.

    loky starts fresh interpreters without running the caller's script again, as multiprocessing would.
    """

    def __init__(self, size: int, shared: Any) -> None:
        import cloudpickle

        self.size = size
        self._shared = cloudpickle.dumps(shared)
        self._workers: dict[Any, Future] = {}  # each with its latest task

    def submit(self, task: Task) -> Future:
        from loky import ProcessPoolExecutor

        for worker in [worker for worker, latest in self._workers.items() if latest.done()]:
            try:
                self._workers[worker] = worker.submit(_run, task)
                return self._workers[worker]
            except BrokenExecutor:
                del self._workers[worker]
                worker.shutdown(kill_workers=True)
        threads = str(max(1, cores() // self.size))
        limits = {name: threads for name in _THREAD_LIMITS if name not in os.environ}
        worker = ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(), self._shared), env=limits)
        self._workers[worker] = worker.submit(_run, task)
        return self._workers[worker]

    def check(self) -> None:
        pass

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown(kill_workers=True)


_worker_shared: Any = None


def _start(parent: int, shared: bytes) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    import signal
    import threading

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
    global _worker_shared
    _worker_shared = pickle.loads(shared)


def _run(task: Task) -> Any:
    return task(_worker_shared)
