"""How much a daemon that has settled down slows a workload, at its defaults. It needs a quiet machine.

python -m benchmarks.daemon.steady [--seconds 120] [WORKLOAD...]

A shared host's speed drifts by several percent within the seconds that a daemon takes to start or stop.
So the slowdown is measured as two factors, each from brief runs that alternate:
watching, against an unwatched run with the daemon paused; and an open tracepoint, against none anywhere.
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.daemon.workloads import COMPILE, WORKLOADS, cpu_seconds, prepare, seconds_of
from hwmon import console
from hwmon.collectors.perf import events
from hwmon.collectors.perf.session import Session
from hwmon.collectors.targets import Cgroup
from tests.daemons import Daemon, own_daemon

BRIEF = {"arithmetic": WORKLOADS["arithmetic"], "gzip": WORKLOADS["gzip"], "build": COMPILE}
WATCHED_RUNS = 4  # for each unwatched one, so that the governor sees nearly the full load
_BLOCKS = 20
Pair = tuple[float, float]  # seconds without, and with


def repeat(pair: Callable[[], Pair], seconds: float) -> list[Pair]:
    deadline, pairs = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        pairs.append(pair())
    return pairs


def watching(daemon: Daemon, command: str, inside: subprocess.Popen, outside: subprocess.Popen) -> Pair:
    place, watched = random.randint(0, WATCHED_RUNS), []
    for run in range(WATCHED_RUNS + 1):
        if run == place:
            daemon.process.send_signal(signal.SIGSTOP)
            alone = seconds_of(command, outside)
            daemon.process.send_signal(signal.SIGCONT)
        else:
            watched.append(seconds_of(command, inside))
    return alone, float(np.mean(watched))


def tracepoint(cgroup: Path, command: str, outside: subprocess.Popen) -> Pair:
    """One puts all syscalls on the slow path, as the daemon's do. Those take two seconds to close."""
    before = seconds_of(command, outside)
    with closing(Session(1 << 16)) as session:
        Cgroup(cgroup).attach(lambda scope: session.open(events.reading_opens(["openat"]), scope))
        seconds_of(command, outside)  # the first run after a wait is slower, in either arm
        both = seconds_of(command, outside) + seconds_of(command, outside)
    seconds_of(command, outside)
    return (before + seconds_of(command, outside)) / 2, both / 2


def slowdown(pairs: list[Pair]) -> tuple[float, float]:
    """In %, with half of its 95% interval. Neighbouring pairs are alike, so that comes from blocks."""
    blocks = np.array_split(np.array(pairs), min(_BLOCKS, len(pairs)))
    ratios = [100 * (block[:, 1].sum() / block[:, 0].sum() - 1) for block in blocks]
    return float(np.mean(ratios)), stats.sem(ratios) * stats.t.ppf(0.975, len(ratios) - 1)


def measure(name: str, folder: Path, seconds: float, settling: float) -> str:
    command, pipes = BRIEF[name], prepare(folder)
    with own_daemon(folder, {}) as daemon, subprocess.Popen(["sh"], **pipes) as outside:
        inside = daemon.start().spawn("sh", **pipes)
        repeat(lambda: (0, seconds_of(command, inside)), settling)
        before = cpu_seconds(daemon.process.pid)
        pairs = repeat(lambda: watching(daemon, command, inside, outside), seconds)
        own = (cpu_seconds(daemon.process.pid) - before) / seconds
        status = daemon.client.status()
        daemon.stop()
        others = repeat(lambda: tracepoint(daemon.cgroup, command, outside), seconds / 2)
    first, second = slowdown(pairs), slowdown(others)
    total = first[0] + second[0] + first[0] * second[0] / 100, np.hypot(first[1], second[1])
    cells = itertools.starmap("{:.2f} ± {:.2f}".format, (total, first, second))
    state = [
        f"{own:.2%} of a core",
        f"{status.baselines['monitoring']} monitored",
        f"{status.glances} glances",
    ]
    state.append(f"{status.rate} Hz")
    notes = ", ".join([*state, *(f"without {each}" for each in status.muted_syscalls)])
    return f"| {name} | {' | '.join(cells)} | {len(pairs)} and {len(others)} | {notes} |"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(BRIEF))
    parser.add_argument("--seconds", type=float, default=120, help="of watching; half as long for the rest")
    parser.add_argument("--settling", type=float, default=60, help="seconds of work before that")
    options = parser.parse_args()
    console.say(f"Slowdown in % with its 95% interval, on {os.cpu_count()} cores")
    console.say("| Workload | In all | Watching | An open tracepoint | Pairs | The daemon |")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            console.say(measure(name, Path(folder), options.seconds, options.settling))


if __name__ == "__main__":
    main()
