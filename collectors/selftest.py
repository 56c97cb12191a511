"""Samples a program whose accesses are known, and checks the addresses that a source reports."""

import operator
import platform
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from hwmon.collectors.live import LiveCollector, Recording
from hwmon.collectors.schema import Access, Events, Kind, Level, concatenate
from hwmon.collectors.sources import SOURCES
from hwmon.collectors.targets import Command
from hwmon.errors import HostError

SIZE, STRIDE, READ_AT, WRITE_AT = 96 << 10, 24, 5, 14
_RATE, _CPU_SECONDS, _ENOUGH = 4000, 0.75, 10
_MOST_RUNS = 8  # on some CPUs, few samples land before the loop's accesses
# CPython copies a strided slice of an mmap byte by byte, so it touches those bytes and no others.
_PROGRAM = f"""
import ctypes, mmap, os, time
memory = mmap.mmap(-1, {SIZE})
print(ctypes.addressof(ctypes.c_char.from_buffer(memory)), time.monotonic_ns(), flush=True)
while time.process_time() < {_CPU_SECONDS}:
    for _ in range(100):
        memory[{WRITE_AT}::{STRIDE}] = memory[{READ_AT}::{STRIDE}]
os._exit(0)
"""


class Tally(NamedTuple):
    """Of the samples whose address lies in the program's buffer."""

    reads: int
    writes: int
    wrong: int  # a byte that it never touches, or the wrong direction
    with_level: int

    def is_too_few(self, has_stores: bool) -> bool:
        return self.reads < _ENOUGH or (has_stores and self.writes < _ENOUGH)


def tally(events: Events, start: int, since: int) -> Tally:
    offsets = events.address - np.uint64(start)
    inside = (events.kind == Kind.SAMPLE) & (events.access != Access.NONE) & (offsets < SIZE)
    inside &= events.time >= since  # something else may have been mapped there before
    places, access = offsets[inside] % STRIDE, events.access[inside]
    reads = int(np.sum((places == READ_AT) & (access == Access.READ)))
    writes = int(np.sum((places == WRITE_AT) & (access == Access.WRITE)))
    return Tally(
        reads, writes, len(places) - reads - writes, int(np.sum(events.level[inside] != Level.UNKNOWN))
    )


def judge(found: Tally, has_stores: bool, has_levels: bool) -> str:
    """Say what was seen, or raise HostError."""
    seen = f"{found.reads:,} reads and {found.writes:,} writes at the right bytes, {found.wrong:,} wrong"
    seen += f"; {found.with_level:,} with a cache level" * has_levels
    if found.wrong or found.is_too_few(has_stores) or (has_levels and not found.with_level):
        raise HostError(
            seen, "Use another --source, and report this with the output of `lscpu` and `uname -r`."
        )
    return seen


def check_addresses(source: str) -> str:
    if source == "timer" and platform.machine() != "x86_64":
        return "nothing to check: timer samples have no addresses on this architecture"
    directions = {event.meaning.access for event in SOURCES[source](_RATE, False).events}
    only_loads = Access.READ in directions and Access.WRITE not in directions
    found = Tally(0, 0, 0, 0)
    for _ in range(_MOST_RUNS):
        found = Tally(*map(operator.add, found, _sample_once(source), strict=True))
        if found.wrong or not found.is_too_few(not only_loads):
            break
    return judge(found, not only_loads, source != "timer")


def _sample_once(source: str) -> Tally:
    target = Command([sys.executable, "-I", "-S", "-c", _PROGRAM], stdout=subprocess.PIPE)
    with LiveCollector(
        target, Recording(source, _RATE, syscalls=False, faults=False, kernel=False)
    ) as collector:
        events = concatenate(list(collector.trace))
        assert target.process
        printed = target.process.communicate()[0].split()
    if target.status or len(printed) != 2:
        raise HostError(f"the test program ended with status {target.status}")
    return tally(events, *map(int, printed))
