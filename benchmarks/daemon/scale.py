"""Projects the daemon's own cost on a host with many CPUs, from simulated rings.

python -m benchmarks.daemon.scale [--cpus 128] [--turns 30]

One real, busy process runs for each simulated CPU. The real CPUs are sampled so fast that they give as many
records as that host would at the default rate, and those are dealt out to as many rings as it would have.
"""

import argparse
import mmap
import struct
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

from hwmon import console
from hwmon.collectors.perf.ring import Ring
from hwmon.daemon import config, footprint, service
from tests.daemons import own_daemon

_SETTLING_TURNS = 24  # in which it reads the binaries, and begins to learn
WORK = (
    ("gzip", "-c", "/dev/urandom", "-f"),
    ("sha256sum", "/dev/zero"),
    ("perl", "-e", "my %h; for (;;) { $h{int rand 20000} .= 'x'; %h = () if rand() < 1e-5 }"),
    ("awk", "BEGIN { for (;;) seen[int(rand() * 20000)]++ }"),
)


class SimulatedRings:
    def __init__(self, count: int, size: int) -> None:
        self._memories = [mmap.mmap(-1, mmap.PAGESIZE + size) for _ in range(count)]
        for memory in self._memories:
            memory.write(bytes(len(memory)))  # the kernel's are resident too
        self.rings, self._size, self._heads = list(map(Ring, self._memories)), size, [0] * count

    def deal(self, data: bytes) -> None:
        at = turn = 0
        while at < len(data):
            (length,), turn = struct.unpack_from("<H", data, at + 6), (turn + 1) % len(self.rings)
            memory, start = self._memories[turn], self._heads[turn] % self._size
            fits = min(length, self._size - start)
            memory[mmap.PAGESIZE + start : mmap.PAGESIZE + start + fits] = data[at : at + fits]
            memory[mmap.PAGESIZE : mmap.PAGESIZE + length - fits] = data[at + fits : at + length]
            self._heads[turn] += length
            struct.pack_into("<Q", memory, 1024, self._heads[turn])
            at += length


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--cpus", type=int, default=128)
    parser.add_argument("--turns", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, own_daemon(Path(name), {}) as own, ExitStack() as stack:
        real = psutil.cpu_count()
        rate = config.Sampling().rate * options.cpus // real
        own.configure(sampling={"rate": rate, "budget_percent": 100})
        daemon = service.Daemon(
            lambda: config.load(own.config, cgroup=own.cgroup, state_dir=own.state), False, stack
        )
        footprint.drop_compiler()
        session = daemon.collector.session
        simulated = SimulatedRings(options.cpus, min(session.ring_bytes, service.ALL_RINGS // options.cpus))
        real_rings, session._rings = session._rings, simulated.rings
        turns = []

        def deal() -> None:
            """Often, since each real ring gets the records of many CPUs."""
            for ring in real_rings:
                simulated.deal(ring.drain().tobytes())

        for number in range(options.cpus):
            own.spawn(
                "nice", "-n19", *WORK[number % len(WORK)], within=f"unit{number // 8}.service", stdout=-3
            )
            deal()
        for _ in range(_SETTLING_TURNS + options.turns):
            due = time.monotonic() + daemon.governor.interval
            while time.monotonic() < due:
                time.sleep(0.05)
                deal()
            began = time.thread_time()
            events = daemon.monitor.turn()
            turns.append((events.size, time.thread_time() - began))
        sizes, seconds = np.array(turns[_SETTLING_TURNS:]).sum(axis=0)
        each, wanted = seconds / sizes, config.Sampling().rate * options.cpus
        footprint.trim_heap()
        resident = psutil.Process().memory_info().rss - real * session.ring_bytes
        per_cpu = (len(session._open) + len(daemon._cpus.clocks)) // real
        console.say(f"{sizes / options.turns:,.0f} events a turn, {each * 1e6:.2f} µs each")
        console.say(
            f"{options.cpus} busy CPUs: {each * wanted:.1%} of a core, {daemon.collector.lost} records lost, "
            f"{resident / 1e6:.0f} MB resident, {per_cpu * options.cpus:,} descriptors"
        )


if __name__ == "__main__":
    main()
