"""Alerts for a syslog daemon, here or elsewhere, and for systemd's journal."""

import errno
import os
import socket
import syslog
from typing import Any
from urllib.parse import urlsplit

from hwmon.alerts.delivery import Sink
from hwmon.alerts.records import Record, headline, level
from hwmon.alerts.settings import JournalSettings, SyslogSettings
from hwmon.collectors import linux
from hwmon.console import plain

LONGEST_SYSLOG = 7800  # rsyslog cuts a message at 8 KiB, header included
_TIMEOUT = 10.0
_PRIORITIES = {
    "malicious": syslog.LOG_CRIT,
    "suspicious": syslog.LOG_WARNING,
    "warning": syslog.LOG_WARNING,
    "notice": syslog.LOG_NOTICE,
}
_JOURNAL_FIELDS = ("type", "id", "verdict", "kind", "pid", "exe", "score", "count", "baseline", "bundle")


def _connect(path: str, kind: int) -> socket.socket:
    link = socket.socket(socket.AF_UNIX, kind)
    try:
        link.settimeout(_TIMEOUT)
        link.connect(path)
    except OSError:
        link.close()
        raise
    return link


class SyslogSink(Sink):
    """It connects for each record, so a restart of the receiver loses none."""

    def __init__(self, settings: SyslogSettings) -> None:
        self.settings, self.name, self.place = settings, "syslog", settings
        self._local = settings.address.startswith("/")

    def encode(self, record: Record) -> bytes:
        priority = getattr(syslog, f"LOG_{self.settings.facility.upper()}") | _PRIORITIES[level(record)]
        if self._local:
            header = f"<{priority}>hwmon[{os.getpid()}]: "
        else:  # RFC 5424
            host = "".join(char for char in record["host"] if "!" <= char <= "~") or "-"
            header = f"<{priority}>1 {record['time']} {host} hwmon {os.getpid()} {record['type']} - "
        return (header + self._fitting(record)).encode()

    def _fitting(self, record: Record) -> str:
        """Shorten lists and strings, not the JSON, so that it still parses."""
        text, most = self.json(record), 32
        while len(text) > LONGEST_SYSLOG and most:
            text, most = self.json({**_shortened(record, most), "truncated": True}), most // 2
        return text

    def send(self, message: bytes) -> None:
        with self._connect() as link:
            link.sendall(message + b"\n" * (link.type == socket.SOCK_STREAM))

    def _connect(self) -> socket.socket:
        if self._local:
            try:
                return _connect(self.settings.address, socket.SOCK_DGRAM)
            except OSError as error:
                if error.errno != errno.EPROTOTYPE:
                    raise
                return _connect(self.settings.address, socket.SOCK_STREAM)
        url = urlsplit(self.settings.address)
        if url.scheme == "tcp":
            return socket.create_connection((url.hostname, url.port or 514), _TIMEOUT)
        family, kind, _, _, address = socket.getaddrinfo(url.hostname, url.port or 514, 0, socket.SOCK_DGRAM)[
            0
        ]
        link = socket.socket(family, kind)
        link.connect(address)
        return link


def _shortened(value: Any, most: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(each, most) for key, each in value.items()}
    if isinstance(value, list):
        return [_shortened(each, most) for each in value[:most]]
    return value[: 40 * most] if isinstance(value, str) else value


class JournalSink(Sink):
    def __init__(self, settings: JournalSettings) -> None:
        self.settings, self.name, self.place = settings, "journal", settings

    def encode(self, record: Record) -> bytes:
        fields = {
            "MESSAGE": headline(record),
            "PRIORITY": _PRIORITIES[level(record)],
            "SYSLOG_FACILITY": syslog.LOG_AUTHPRIV >> 3,
            "SYSLOG_IDENTIFIER": "hwmon",
            **{f"HWMON_{key.upper()}": record[key] for key in _JOURNAL_FIELDS if record.get(key)},
            "HWMON_JSON": self.json(record),
        }
        return "".join(f"{name}={plain(value)}\n" for name, value in fields.items()).encode()

    def send(self, message: bytes) -> None:
        with _connect(self.settings.address, socket.SOCK_DGRAM) as link:
            try:
                link.send(message)
            except OSError as error:
                if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                    raise
                # The journal takes a large entry as a sealed memfd in an empty datagram.
                with linux.sealed_file(message) as file:
                    socket.send_fds(link, [b""], [file.fileno()])
