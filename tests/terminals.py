"""`hwmon top` on a real pseudo-terminal, with an emulator that shows what a person would see."""

import os
import pty
import select
import subprocess
import termios
import time
from contextlib import contextmanager, suppress

import psutil
import pyte

from tests.support import HWMON, ROOT

UP, DOWN, END, PAGE_DOWN, ENTER, ESCAPE = "\x1b[A", "\x1b[B", "\x1b[F", "\x1b[6~", "\r", "\x1b"
CTRL_Z = "\x1a"


class Terminal:
    def __init__(self, process, master, columns, rows):
        self.process, self.written, self.screen = process, b"", pyte.Screen(columns, rows)
        self._master, self._stream = master, pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(self.screen.display)

    def line_with(self, text):
        return next(line for line in self.screen.display if text in line)

    def read(self, seconds=0.05):
        if select.select([self._master], [], [], seconds)[0]:
            with suppress(OSError):  # the other end has closed
                data = os.read(self._master, 1 << 20)
                self.written += data
                self._stream.feed(data)

    def clear(self):
        while self.process.poll() is None and select.select([self._master], [], [], 0.1)[0]:
            self.read()
        self.screen.reset()

    def until(self, condition, seconds=300):
        """A first run compiles."""
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline and self.process.poll() is None, self.text
            self.read()

    def expect(self, *texts, without=None, seconds=30):
        def is_shown():
            text = self.text
            return all(each in text for each in texts) and not (without and without in text)

        self.until(is_shown, seconds)

    def press(self, keys, *texts, without=None):
        os.write(self._master, keys.encode())
        self.expect(*texts, without=without)

    def status(self):
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            self.read()
        self.read(0)
        return self.process.poll()

    @property
    def modes(self):
        return termios.tcgetattr(self._master)


@contextmanager
def on_a_terminal(command, columns, rows):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (rows, columns))
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
    env |= {"PYTHONPATH": str(ROOT), "TERM": "xterm-256color", "COLORTERM": "truecolor"}
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env) as process:
        os.close(slave)
        try:
            terminal = Terminal(process, master, columns, rows)
            yield terminal
            assert b"Traceback" not in terminal.written
        finally:
            if process.poll() is None:  # else the id may be another's by now
                for child in psutil.Process(process.pid).children():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()
            os.close(master)


@contextmanager
def top(*arguments, columns=110, rows=32):
    with on_a_terminal([*HWMON, "top", *map(str, arguments)], columns, rows) as terminal:
        terminal.expect("PID", seconds=600)
        yield terminal


def shell():
    """With job control."""
    command = ["setsid", "--ctty", "env", "HISTFILE=/dev/null", "bash", "--norc", "--noprofile", "-i"]
    return on_a_terminal(command, 110, 32)
