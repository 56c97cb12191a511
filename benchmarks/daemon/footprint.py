"""The daemon's own CPU time and resident memory at its defaults, with all cores busy.

python -m benchmarks.daemon.footprint [--seconds 60] [--model MODEL]...
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.daemon.workloads import WORKLOADS, cpu_seconds, prepare, seconds_of
from hwmon import console
from tests.daemons import own_daemon, until
from tests.guarded import FROM_MEMFD
from tests.programs import build

ALERTS = 5
_SETTLING = 5.0  # seconds, in which it reads the binaries


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--model", action="append", default=[], help="for second opinions")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, own_daemon(folder := Path(name), {}) as daemon:
        process = psutil.Process(daemon.start(*(f"--model={each}" for each in options.model)).process.pid)
        shell = daemon.spawn("sh", **prepare(folder))

        def repeat(workload: str, seconds: float) -> str:
            began, used, resident = time.monotonic(), cpu_seconds(process.pid), 0
            while (elapsed := time.monotonic() - began) < seconds:
                seconds_of(WORKLOADS[workload], shell)
                resident = max(resident, process.memory_info().rss)
            share = (cpu_seconds(process.pid) - used) / elapsed
            return f"During {workload}: {share:.2%} of a core, at most {resident / 1e6:.0f} MB resident"

        for workload, seconds in (("gzip", options.seconds), ("build", options.seconds / 3)):
            repeat(workload, _SETTLING)
            console.say(repeat(workload, seconds))
        for number in range(ALERTS):
            pid = daemon.run(build(folder, FROM_MEMFD, name=f"alarm{number}"), 2)
            until(Path(until(lambda pid=pid: daemon.alerts(pid))[0]["bundle"]).exists)
        console.say(f"After {ALERTS} alerts: {process.memory_info().rss / 1e6:.0f} MB resident")
        daemon.stop()


if __name__ == "__main__":
    main()
