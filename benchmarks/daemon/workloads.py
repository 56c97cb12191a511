"""Commands that keep all cores busy, and shells to time them in."""

import os
import subprocess
import time
from pathlib import Path
from typing import Any

from tests.programs import PRELUDE, build
from tests.support import ROOT

CALLS = 600_000  # of each copy of dd
_TEXT_BYTES = 8 << 20
_CHAIN = """int main(void) {
    volatile unsigned long seed = 1; unsigned long x = seed;
    for (long i = 0; i < 300000000; i++) x = x * x + 12345;
    seed = x;
}"""
COMPILE = "cc -O2 -c unit.c -o /dev/null"
WORKLOADS = {
    "arithmetic": "./chain",
    "gzip": "gzip -6 < text > /dev/null",
    "build": f"for i in 1 2 3 4; do {COMPILE}; done",
    "syscalls": f"dd if=/dev/zero of=/dev/null bs=1 count={CALLS // 2} status=none",
}


def prepare(folder: Path) -> dict[str, Any]:
    """Write the workloads' inputs. Returns the options with which to start a shell for them."""
    build(folder, _CHAIN, name="chain")
    (folder / "unit.c").write_text(PRELUDE + "".join(f"WALK(walk{number})\n" for number in range(20)))
    text = b"".join(file.read_bytes() for file in sorted(ROOT.glob("c*/**/*.py")))
    (folder / "text").write_bytes((text * (1 + _TEXT_BYTES // len(text)))[:_TEXT_BYTES])
    return {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "cwd": folder}


def cpu_seconds(pid: int) -> float:
    """Of all threads, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid(3) makes it


def seconds_of(command: str, shell: subprocess.Popen) -> float:
    """Run one copy for each core. The shell stays, so that a tool can attach to it and all that it starts."""
    assert shell.stdin and shell.stdout
    copies = f"({command} || echo failed) & " * (os.cpu_count() or 1)
    began = time.perf_counter()
    shell.stdin.write(f"{copies} wait; echo\n".encode())
    assert shell.stdout.readline() == b"\n", f"`{command}` failed"
    return time.perf_counter() - began
