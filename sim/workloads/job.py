"""What a workload gets to set up one run with."""

import math
import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hwmon.errors import HostError

TRAINING_SEEDS = 5
_PILOT_SECONDS, _PILOT_ROUNDS = 0.06, 1000


def _search_path() -> str:
    """The distribution's programs come first, ahead of shims and virtual environments."""
    return "/usr/bin:/bin:/usr/sbin:" + os.environ.get("PATH", os.defpath)


def find_tool(name: str) -> str | None:
    return shutil.which(name, path=_search_path())


class Job:
    def __init__(self, folder: Path, seed: int, seconds: float, cleanup: ExitStack) -> None:
        self.folder, self.seed, self.cleanup = folder, seed, cleanup
        self.random = np.random.default_rng(seed)
        self.seconds = seconds * self.random.uniform(0.95, 1.12)
        self.environment = {
            "PATH": _search_path(),
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "LANG": "C.UTF-8",
        }

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high, endpoint=True))

    def option[Choice](self, *choices: Choice) -> Choice:
        """Options that select other code take turns, so that any five seeds in a row use them all."""
        assert len(choices) <= TRAINING_SEEDS
        return choices[self.seed % len(choices)]

    def write(self, name: str, content: bytes | str) -> str:
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def run(self, argv: list[str], stdin: str | None = None) -> float:
        """Run a command to its end, and return its CPU time."""
        with (
            (self.folder / (stdin or os.devnull)).open("rb") as source,
            subprocess.Popen(
                argv,
                cwd=self.folder,
                env=self.environment,
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            ) as process,
        ):
            assert process.stderr
            complaint = process.stderr.read().decode(errors="replace").strip()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise HostError(f"{argv[0]} failed with status {process.returncode}: {complaint}")
        return usage.ru_utime + usage.ru_stime

    def scaled(self, command: Callable[[int], list[str]], startup: float = 0.001) -> list[str]:
        """The command for as many rounds as fill the job's time, going by a short pilot run."""
        rounds, pilot = 1, min(_PILOT_SECONDS, self.seconds / 4)
        while (used := max(self.run(command(rounds)) - startup, 0.001)) < pilot and rounds < _PILOT_ROUNDS:
            rounds = math.ceil(rounds * 1.4 * pilot / used)
        return command(max(1, round(rounds * self.seconds / used)))

    def repeated(self, argv: list[str], content: bytes, startup: float = 0.003) -> list[str]:
        """For programs that take many files: name one input often enough."""
        name = self.write("input", content)
        return self.scaled(lambda rounds: [*argv, *[name] * rounds], startup)
