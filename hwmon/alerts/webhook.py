"""Posts each record as JSON."""

import socket
import threading
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from hwmon import __version__
from hwmon.alerts.delivery import BusyError, RefusedError, Sink
from hwmon.alerts.settings import WebhookSettings
from hwmon.errors import InputError

if TYPE_CHECKING:
    import ssl

_WORTH_RETRYING = (408, 425, 429)  # and every server error


class WebhookSink(Sink):
    """It follows no redirect, which would hand the alert and the headers to another host."""

    def __init__(self, settings: WebhookSettings) -> None:
        self.settings, self.name, self.retries = settings, "webhook", settings.retries
        self._url = urlsplit(settings.url)
        self.place = (self._url, settings.format)  # a new token or timeout serves what is queued too

    def check(self) -> None:
        try:
            if self.settings.ca_file:
                _ = self._trust
        except (OSError, ValueError) as error:
            raise InputError(f"{self.settings.ca_file}: cannot read certificates: {error}") from error

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        import ssl

        return ssl.create_default_context(cafile=self.settings.ca_file or None)

    def send(self, message: bytes) -> None:
        status, retry_after = self._post(message)
        if status >= 500 or status in _WORTH_RETRYING:
            raise BusyError(f"HTTP {status}", float(retry_after) if retry_after.isdecimal() else 0)
        if not 200 <= status < 300:
            raise RefusedError(f"HTTP {status}")

    def _post(self, body: bytes) -> tuple[int, str]:
        from http.client import HTTPConnection, HTTPException, HTTPSConnection

        url, timeout = self._url, self.settings.timeout_seconds
        connection = (
            HTTPSConnection(url.netloc, timeout=timeout, context=self._trust)
            if url.scheme == "https"
            else HTTPConnection(url.netloc, timeout=timeout)
        )
        headers = {"Content-Type": "application/json", "User-Agent": f"hwmon/{__version__}"}
        headers.update({name.title(): value for name, value in self.settings.headers.items()})
        late = threading.Event()

        def hang_up() -> None:
            late.set()
            with suppress(OSError, TypeError):  # closed meanwhile
                socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)  # beneath TLS, which is in use

        # A socket's timeout starts anew with each byte, so a server that trickles would never reach it.
        timer = threading.Timer(timeout, hang_up)
        timer.daemon = True
        try:
            connection.connect()
            timer.start()
            connection.request("POST", (url.path or "/") + f"?{url.query}" * bool(url.query), body, headers)
            with connection.getresponse() as response:
                return response.status, response.getheader("Retry-After", "")
        except HTTPException as error:
            raise BusyError("timed out" if late.is_set() else "no valid HTTP answer") from error
        finally:
            timer.cancel()
            connection.close()
