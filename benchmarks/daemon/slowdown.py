"""How much a newly started daemon slows a workload, beside perf and bpftrace. It needs a quiet machine.

python -m benchmarks.daemon.slowdown [--minutes 8]

Each pair runs the workloads once with nothing attached and no tracepoint open, and once with a tool.
The order within pairs alternates. Every workload keeps all cores busy.
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.daemon.workloads import CALLS, WORKLOADS, prepare, seconds_of
from hwmon import console
from tests.daemons import Daemon, own_daemon, until

BYSTANDER = "unwatched syscalls"
DAEMON, PERF_SYSCALLS, PERF_TIMER, BPFTRACE = "hwmon", "perf raw_syscalls", "perf -F 99", "bpftrace"
PEERS = (PERF_SYSCALLS, BPFTRACE, PERF_TIMER)
Times = dict[str, float]  # by workload
Pairs = dict[str, list[tuple[Times, Times]]]  # by tool: alone, then with it


def peer_command(tool: str, cgroup: Path, shell: subprocess.Popen) -> list[str]:
    perf = ["perf", "record", "-q", "-B", "-N", "-o", "/dev/null", "-p", str(shell.pid)]
    ours = f"/cgroup == {cgroup.stat().st_ino}/"
    script = f"""tracepoint:raw_syscalls:sys_enter {ours} {{ @calls[pid] = count(); }}
                 profile:hz:99 {ours} {{ @code[reg("ip")] = count(); }}"""
    return {
        PERF_SYSCALLS: [*perf, "-e", "raw_syscalls:sys_enter"],
        PERF_TIMER: [*perf, "-e", "cpu-clock", "-F", "99", "--user-regs"],
        BPFTRACE: ["bpftrace", "-e", script],
    }[tool]


@contextmanager
def attached(tool: str, daemon: Daemon, shell: subprocess.Popen) -> Iterator[None]:
    if tool == DAEMON:
        daemon.start()
        for command in WORKLOADS.values():
            seconds_of(command, shell)
        daemon.catch_up()  # it has read the binaries, which it does once in its life
        yield
        daemon.stop()
        return
    with subprocess.Popen(peer_command(tool, daemon.cgroup, shell), stdout=subprocess.DEVNULL) as process:

        def has_events() -> bool:
            assert process.poll() is None, f"{tool} ended early"
            links = Path(f"/proc/{process.pid}/fd").iterdir()
            return any("perf_event" in os.path.realpath(link) for link in links)

        try:
            until(has_events, 30)
            time.sleep(0.5)
            yield
            assert has_events()
        finally:
            process.send_signal(signal.SIGINT)


def measure(daemon: Daemon, shell: subprocess.Popen, bystander: subprocess.Popen, seconds: float) -> Pairs:
    def run() -> Times:
        """In any order, so that the daemon's reads do not always fall on the same workload."""
        jobs = [(name, command, shell) for name, command in WORKLOADS.items()]
        jobs.append((BYSTANDER, WORKLOADS["syscalls"], bystander))
        return {name: seconds_of(command, where) for name, command, where in random.sample(jobs, len(jobs))}

    pairs: Pairs = defaultdict(list)
    began = time.monotonic()
    run()
    rounds = itertools.cycle(each for peer in PEERS for each in (DAEMON, DAEMON, peer, DAEMON))
    for tool in itertools.chain((DAEMON, *PEERS), rounds):
        before = run()
        with attached(tool, daemon, shell):
            first, second = run(), run()
        pairs[tool] += [(before, first), (run(), second)]
        if time.monotonic() - began > seconds and len(pairs) > len(PEERS):
            break
    return pairs


def report(pairs: Pairs) -> None:
    def slowdown(tool: str, name: str) -> str:
        ratios = np.array([100 * (watched[name] / alone[name] - 1) for alone, watched in pairs[tool]])
        half = stats.sem(ratios) * stats.t.ppf(0.975, len(ratios) - 1)
        return f"{ratios.mean():+.2f} ± {half:.2f} ({np.median(ratios):+.2f})"

    def added(tool: str, name: str) -> float:
        return 1e9 * float(np.median([watched[name] - alone[name] for alone, watched in pairs[tool]])) / CALLS

    names = (*WORKLOADS, BYSTANDER)
    console.say("Slowdown in %: the mean with its 95% interval, and the median")
    console.say(f"| Tool | Pairs | {' | '.join(names)} |")
    for tool, own in pairs.items():
        console.say(f"| {tool} | {len(own)} | {' | '.join(slowdown(tool, name) for name in names)} |")
    for tool in pairs:
        watched, unwatched = added(tool, "syscalls"), added(tool, BYSTANDER)
        share = watched / added(PERF_SYSCALLS, "syscalls")
        console.say(f"{tool}: {watched:.0f} ns a syscall ({share:.0%} of perf's); {unwatched:.0f} unwatched")
    alone = (f"{name} {np.median([each[name] for each, _ in pairs[DAEMON]]):.2f} s" for name in names)
    console.say(f"Alone: {', '.join(alone)}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=float, default=8, help="each tool gets two pairs at least")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, own_daemon(folder := Path(name), {}) as daemon:
        pipes = prepare(folder)
        with subprocess.Popen(["sh"], **pipes) as outside:
            report(measure(daemon, daemon.spawn("sh", **pipes), outside, 60 * options.minutes))


if __name__ == "__main__":
    main()
