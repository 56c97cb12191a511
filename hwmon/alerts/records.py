"""The records that sinks receive: verdicts and notices, as plain JSON values."""

import math
import os
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec

from hwmon.console import plain

if TYPE_CHECKING:
    from hwmon.classifiers.memory.judgement import Judgement

Record = dict[str, Any]
VERSION = 1
LONGEST_TEXT = 4096  # PATH_MAX, so that only a symbol or a command line is ever cut


def new_record(kind: str, fields: Mapping[str, Any], now: float) -> Record:
    own = {
        "type": kind,
        "version": VERSION,
        "id": str(uuid.uuid4()),
        "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds"),
        "host": os.uname().nodename,
    }
    return _portable({**own, "count": 1, **fields, **own})


def verdict_fields(judgement: Judgement) -> Record:
    fields = msgspec.to_builtins(judgement)
    for private in ("image", "alert_time", "why"):  # they mean nothing outside the daemon
        del fields[private]
    for function in fields["functions"]:
        function["address"] = f"{function['module'].rpartition('/')[2]}+{function['offset']:#x}"
    return fields


def _portable(value: Any) -> Any:
    """Strict JSON readers refuse NaN and the lone surrogates that stand for undecodable bytes."""
    if isinstance(value, Mapping):
        return {_portable(str(key)): _portable(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_portable(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    return str(value)[:LONGEST_TEXT].encode(errors="surrogateescape").decode(errors="backslashreplace")


def level(record: Record) -> str:
    """One of malicious, suspicious, warning and notice."""
    if record["type"] == "notice":
        return "warning" if record["warning"] else "notice"
    return "malicious" if record["verdict"] == "malicious" else "suspicious"


def headline(record: Record) -> str:
    """One printable line."""
    if record["type"] == "notice":
        text = record["message"]
    else:
        text = f"{record['exe']} (pid {record['pid']}) is {record['verdict']}"
        for function in record["functions"][:1]:
            text += f": {function['name']}: {function['reason']}"
    return plain(text) + (f" (repeats: {record['count']:,})" if "repeat_of" in record else "")
