"""Leave the terminal as it was found whenever the view is stopped or told to end, and take it back after."""

import asyncio
import os
import signal
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from textual.app import App


class Signals:
    """Replaces Textual's handlers.

    After a SIGSTOP, those take the terminal without having let go of it. Two threads then read keys,
    and the one that loses a key blocks the exit. They also run between any two bytecodes, locks held.
    """

    def __init__(self, app: App[None]) -> None:
        self._app = app
        self._handlers: dict[int, Callable[[], None]] = {
            signal.SIGTSTP: self.pause,
            signal.SIGCONT: self._retake,
            signal.SIGTERM: app.exit,
        }

    def install(self) -> None:
        for number, handler in self._handlers.items():
            asyncio.get_running_loop().add_signal_handler(number, handler)

    def remove(self) -> None:
        for number in self._handlers:
            asyncio.get_running_loop().remove_signal_handler(number)

    def pause(self) -> None:
        with self._away():
            os.kill(os.getpid(), signal.SIGSTOP)

    def _retake(self) -> None:
        with self._away():
            pass  # a shell that had the terminal meanwhile has changed its modes

    @contextmanager
    def _away(self) -> Iterator[None]:
        self.remove()  # so that `kill` ends a stopped view at once
        with self._app.suspend():
            yield
            termios.tcdrain(sys.stdin)  # after `bg`, the kernel stops the caller here until `fg`
        self.install()
