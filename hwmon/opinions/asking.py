"""Asks an adviser from a background thread, so that nothing waits for its worker."""

import tempfile
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from hwmon.classifiers.verdict import Opinion, Verdict
from hwmon.collectors.capped import Caps, run_capped
from hwmon.collectors.schema import Module, Trace
from hwmon.errors import HwmonError
from hwmon.opinions.models import Adviser

CAPS = Caps(cpu_seconds=45, memory_bytes=2 << 30, wall_seconds=90, task="its work")
_MOST_REMEMBERED = 4096

_turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)  # each adviser does one job at a time
_remembered: defaultdict[str, dict[str, Opinion]] = defaultdict(dict)  # by adviser and content hash


@dataclass(frozen=True)
class Question:
    trace: Trace  # the suspect's last seconds
    files: list[Module]  # its executable, then any code that is foreign to it
    pid: int | None  # while it may be running here


def ask(adviser: Adviser, question: Question) -> Future[Opinion]:
    future, turn = Future[Opinion](), _turns[adviser.id]

    def answer() -> None:
        with turn:
            try:
                future.set_result(_opinion(adviser, question))
            except Exception as error:  # such as a full disk; someone may be waiting
                future.set_result(none_from(adviser, str(error)))

    threading.Thread(target=answer, name="opinion", daemon=True).start()
    return future


def none_from(adviser: Adviser, cause: str) -> Opinion:
    return Opinion(adviser.detector, adviser.id, Verdict.UNDECIDED, 0.0, (cause,))


def _opinion(adviser: Adviser, question: Question) -> Opinion:
    if adviser.detector != "static":
        found = [_in_worker(adviser, question.files[0], question.trace, question.pid)]
    else:
        found = [_on_file(adviser, module, question.pid) for module in question.files]
    missing = none_from(adviser, f"{question.files[0].path} is gone, or no longer the file that ran")
    return max(filter(None, found), key=lambda opinion: opinion.score, default=missing)


def _on_file(adviser: Adviser, module: Module, pid: int | None) -> Opinion | None:
    """Failures are remembered too, or one bad file could keep the worker busy for ever."""
    known = _remembered[adviser.id]
    if module.digest in known:
        return known[module.digest].about(module.path)
    if opinion := _in_worker(adviser, module, None, pid):
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[module.digest] = opinion
    return opinion


def _in_worker(adviser: Adviser, module: Module, trace: Trace | None, pid: int | None) -> Opinion | None:
    with tempfile.TemporaryDirectory(prefix="hwmon-opinion-") as folder:
        try:
            return run_capped(_judge, adviser, module, trace, pid, Path(folder), caps=CAPS)
        except HwmonError as error:
            return none_from(adviser, str(error))


def _judge(
    adviser: Adviser, module: Module, trace: Trace | None, pid: int | None, folder: Path
) -> Opinion | None:
    from hwmon.opinions import worker  # only the child pays for its imports

    return worker.judge(adviser, module, trace, pid, folder)
