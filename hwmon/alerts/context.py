"""Who ran a flagged process, what started it, and what it talks to."""

import shlex
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hwmon.alerts.records import Record
from hwmon.alerts.sockets import open_sockets
from hwmon.collectors.procfs import is_same_process

if TYPE_CHECKING:
    import psutil

MOST_PARENTS = 16
PATIENCE = 3.0  # seconds
_slots = threading.Semaphore(8)  # for readers that never came back


def gather(pid: int, since: int, command_lines: bool) -> Record:
    """What can be found in time. `context` says whether that is complete or partial, or the process gone."""
    if not is_same_process(pid, since):
        return {"context": "gone"}
    found: Record = {"context": "partial"}
    if _slots.acquire(blocking=False):
        # A thread of its own: a directory server or the process's memory lock can hold it for ever,
        # and it ends up in the process's network namespace.
        arguments = (found, pid, since, command_lines)
        reader = threading.Thread(target=_read, args=arguments, name="alert context", daemon=True)
        reader.start()
        reader.join(PATIENCE)
    return found.copy() if len(found) > 1 or is_same_process(pid, since) else {"context": "gone"}


def _read(found: Record, pid: int, since: int, command_lines: bool) -> None:
    try:
        with suppress(OSError):  # out of descriptors, even an import fails
            _fill(found, pid, since, command_lines)
    finally:
        _slots.release()


def _fill(found: Record, pid: int, since: int, command_lines: bool) -> None:
    import psutil

    def keep(**fields: object) -> None:
        if not is_same_process(pid, since):
            raise psutil.NoSuchProcess(pid)
        found.update(fields)

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        uids = process.uids()
        keep(uid=uids.real, euid=uids.effective, cgroup=_cgroup(pid))
        keep(parents=_parents(process, command_lines))
        if command_lines:
            keep(command_line=shlex.join(process.cmdline()))
        keep(user=process.username())
        sockets, count = open_sockets(pid)
        keep(sockets=sockets, socket_count=count, context="complete")


def _cgroup(pid: int) -> str:
    text = "\n" + Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape")
    return text.partition("\n0::")[2].partition("\n")[0]


def _parents(process: psutil.Process, command_lines: bool) -> list[Record]:
    import psutil

    parents: list[Record] = []
    with suppress(psutil.Error):
        while len(parents) < MOST_PARENTS and (parent := process.parent()):
            entry: Record = {"pid": parent.pid}
            # psutil's name() and exe() fall back on the command line, which can hold secrets.
            with suppress(OSError):
                entry["name"] = Path(f"/proc/{parent.pid}/comm").read_text(errors="surrogateescape")[:-1]
                entry["exe"] = str(Path(f"/proc/{parent.pid}/exe").readlink())
            entry["uid"] = parent.uids().real
            if command_lines:
                entry["command_line"] = shlex.join(parent.cmdline())
            parents.append(entry)
            process = parent
    return parents
