"""JSON reports of the Cuckoo and CAPE sandboxes. Only `behavior.processes` is decoded."""

import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from hwmon.collectors.calls import Call
from hwmon.errors import InputError


class _Name(msgspec.Struct, gc=False):
    api: str = ""  # empty in CAPE's anomaly records
    tid: int | None = None  # Cuckoo 2
    thread_id: int | None = None  # Cuckoo 1 and CAPE, which quotes it


class _Full(_Name, gc=False):
    time: float | None = None
    timestamp: str = ""
    status: bool = True
    return_value: Any = None
    returned: Any = msgspec.field(default="", name="return")
    arguments: dict[str, Any] | list[dict[str, Any]] = {}


class _Process[Entry: _Name](msgspec.Struct):
    calls: list[Entry] = []
    pid: int | None = None
    process_id: int | None = None


class _Behavior[Entry: _Name](msgspec.Struct):
    processes: list[_Process[Entry]] = []


class _Report[Entry: _Name](msgspec.Struct):
    behavior: _Behavior[Entry] | None = None
    info: Any = None


def recognises(head: bytes) -> bool:
    return head.lstrip().startswith(b"{")


def threads(report: bytes, name: str) -> list[list[str]]:
    """The names of each thread's calls. What CAPE folded into `repeated` counts once."""
    found: defaultdict[tuple[int, int | None], list[str]] = defaultdict(list)
    for index, process in enumerate(_processes(report, name, _Report[_Name])):
        for call in process.calls:
            if call.api:
                found[index, call.tid or call.thread_id].append(call.api)
    return list(found.values())


def calls(report: bytes, name: str) -> Iterator[Call]:
    """Every call, one process after another."""
    for process in _processes(report, name, _Report[_Full]):
        for call in process.calls:
            if not call.api:
                continue
            given = call.arguments
            pairs = (
                given.items()
                if isinstance(given, dict)
                else [(each.get("name"), each.get("value")) for each in given]
            )
            yield Call(
                call.api,
                process.pid or process.process_id or 0,
                call.tid or call.thread_id or 0,
                _seconds(call.timestamp) if call.time is None else call.time,
                str(call.returned if call.return_value is None else call.return_value),
                not call.status,
                {str(key): str(value) for key, value in pairs},
            )


def _processes(data: bytes, name: str, kind: type[_Report]) -> list[_Process]:
    try:
        try:
            report = msgspec.json.decode(data, type=kind, strict=False)
        except msgspec.DecodeError:  # the sandboxes write with Python's json, which allows NaN and more
            report = msgspec.convert(json.loads(data), kind, strict=False)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: not a sound Cuckoo or CAPE report: {error}") from error
    if report.behavior is None and not report.info:
        raise InputError(f"{name}: JSON, but not a Cuckoo or CAPE report: it has no 'behavior'")
    return report.behavior.processes if report.behavior else []


def _seconds(timestamp: str) -> float | None:
    try:
        return datetime.fromisoformat(timestamp).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
