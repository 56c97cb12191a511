"""What a collector needs in order to run for months."""

import os
import signal
import subprocess
import time
from contextlib import nullcontext
from io import BytesIO
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

import hwmon
from hwmon.collectors import snapshots
from hwmon.collectors.arrowlimits import messages
from hwmon.collectors.live import LiveCollector, Recording
from hwmon.collectors.schema import Access, Kind, Region, concatenate
from hwmon.collectors.syscalls import call_named
from hwmon.collectors.targets import Cgroup, Process
from hwmon.collectors.tracefile import write_trace
from hwmon.errors import InputError
from hwmon.sim.simulator import simulate
from tests.programs import build, own_cgroup, started
from tests.simulated import rebatched

# For each line that it reads: 100 calls of each of four kinds, and 0.3 s of work, in a new thread.
ON_DEMAND = r"""
#include <fcntl.h>
#include <signal.h>
WALK(work) static char table[4096];
void *serve(void *unused) {
    for (int i = 0; i < 100; i++) kill(getpid(), 0);
    for (int i = 0; i < 200; i++) close(open("/dev/null", i % 2 ? O_WRONLY : O_RDONLY));
    FOR(0.3) work(table, 4096);
    return 0;
}
int main(void) {
    for (pthread_t thread; puts(""), fflush(stdout), getchar() > 0; pthread_join(thread, 0))
        pthread_create(&thread, 0, serve, 0);
    return 0;
}
"""


@pytest.fixture
def watched(tmp_path):
    """A collector, a process in its cgroup, and a function that makes that work and returns the events."""
    program = build(tmp_path, ON_DEMAND)
    with (
        own_cgroup() as cgroup,
        LiveCollector(Cgroup(cgroup), Recording("timer", 200, ("kill", "openat"), False)) as collector,
        started(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process,
    ):
        process.stdout.readline()
        (cgroup / "cgroup.procs").write_text(str(process.pid))

        def work():
            process.stdin.write(b"\n")
            process.stdout.readline()
            time.sleep(0.03)
            return collector.read()

        yield collector, process, work


def open_files():
    return [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]


def perf_descriptors():
    return sum("perf_event" in name for name in open_files())


def measure(events):
    calls, samples = events.call[events.kind == Kind.SYSCALL], events.value[events.kind == Kind.SAMPLE]
    kills, getpids = (np.count_nonzero(calls == call_named(name)) for name in ("kill", "getpid"))
    assert samples.sum() / 1e9 == pytest.approx(0.3, rel=0.25)
    return kills, getpids, pytest.approx(len(samples), rel=0.25)


def test_an_escalation_counts_no_syscall_and_no_cpu_time_twice(watched):
    collector, _, work = watched
    events = work()
    assert measure(events) == (100, 0, 60)
    image, descriptors = int(events.image.max()), perf_descriptors()
    assert collector.escalations.begin(image, 1000, all_syscalls=True)
    assert measure(work()) == (100, 100, 300)
    collector.escalations.end(image)
    assert perf_descriptors() == descriptors
    collector.set_rate(400)
    collector.switch_syscall("kill", on=False)
    assert measure(work()) == (0, 0, 120)
    own = [(part.period, part.all_syscalls) for part in collector.catalog.coverage if part.image == image]
    assert own == [(10**6, True), (0, False)]
    assert (collector.coverage.period, collector.coverage.syscalls) == (2_500_000, ("openat",))


def test_thinning_spares_opens_that_write_and_escalated_processes(watched):
    collector, _, work = watched

    def opens():
        events = work()
        flags = events.flags[(events.kind == Kind.SYSCALL) & (events.call == call_named("openat"))]
        return [np.count_nonzero(flags == each) for each in (os.O_RDONLY, os.O_WRONLY)]

    assert opens() == [100, 100]
    collector.thin_reading_opens(17)
    assert opens() == [pytest.approx(6, abs=2), 100]
    assert collector.coverage.syscalls == ("kill",)
    assert collector.escalations.begin(max(collector.catalog.images), all_syscalls=True)
    assert opens() == [100, 100]
    collector.escalations.end_all()
    collector.thin_reading_opens(1)
    assert opens() == [100, 100]
    assert collector.coverage.syscalls == ("kill", "openat")


def test_a_wait_ends_early_only_for_a_ring_that_is_filling(tmp_path):
    recording = Recording("timer", 1000, False, False, ring_bytes=1 << 17)
    with (
        started(build(tmp_path, "int main(void) { FOR(30); }")) as process,
        LiveCollector(Process(process.pid), recording) as collector,
    ):
        for _ in range(4):
            collector.session.wait(0.1)  # so that the kernel's count of bytes is out of step with our reads
            collector.read()
            collector.session.wait(20)
            collector.read()
            assert collector.session.fullest >= 0.25
        process.kill()


def test_memory_that_was_unmapped_is_forgotten_and_the_rest_is_not(tmp_path):
    source = r"""
    WALK(work)
    int main(void) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS;
        char *kept = mmap(0, 1 << 16, PROT_READ, flags, -1, 0), *next = (char *)(1L << 40);
        for (; puts(""), fflush(stdout), getchar() > 0;) {
            for (int i = 0; i < 1000; i++) munmap(mmap(next += 8192, 4096, PROT_READ, flags, -1, 0), 4096);
            FOR(0.03) work(kept, 1 << 16);
        }
    }"""
    sizes, batches = [], []
    with started(
        build(tmp_path, source), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdout.readline()
        with LiveCollector(Process(process.pid), Recording("timer", 1000, False, False)) as collector:
            for _ in range(20):
                process.stdin.write(b"\n"), process.stdout.readline(), time.sleep(0.03)
                batches.append(collector.read())
                sizes.append(collector.attributor.describe(np.array([process.pid]))[0, 1])
    assert 4000 < max(sizes) < 6000
    events = concatenate(batches)
    reads = events.region[(events.kind == Kind.SAMPLE) & (events.access == Access.READ)]
    assert Region.UNKNOWN not in reads and np.count_nonzero(reads == Region.ANONYMOUS) > 100
    assert np.count_nonzero(events.kind == Kind.START) == 1


def test_a_process_whose_exit_record_never_comes_is_ended(watched, monkeypatch):
    collector, process, work = watched
    image = int(work().image.max())
    (collector.target.folder.parent / "cgroup.procs").write_text(str(process.pid))
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    time.sleep(0.03)
    assert Kind.EXIT not in collector.read().kind
    later = time.monotonic() + snapshots._SWEEP_SECONDS
    monkeypatch.setattr(snapshots.time, "monotonic", lambda: later)
    events = concatenate([time.sleep(0.03) or collector.read() for _ in range(4)])
    assert events.image[events.kind == Kind.EXIT].tolist() == [image]


def test_binaries_are_closed_once_unused_and_tables_can_be_renewed(watched, tmp_path):
    def is_open(file):
        return any(str(file) in name for name in open_files())

    def busiest(events):
        return collector.catalog.functions[np.bincount(events.function).argmax()].name

    collector, _, work = watched
    brief = build(tmp_path, "WALK(walk) char t[64]; int main(void) { FOR(0.2) walk(t, 64); }", name="brief")
    for _ in range(2):
        subprocess.run(
            ["sh", "-c", 'echo 0 > "$0"; exec "$1"', collector.target.folder / "cgroup.procs", brief]
        )
        time.sleep(0.03)
        events = collector.read()
        assert busiest(events) == "walk" and events.access[events.kind == Kind.SAMPLE].mean() > 0.5
        work()
        collector.attributor.release()
        assert is_open(brief)
        collector.attributor.release()
        assert not is_open(brief) and is_open(tmp_path / "program")
    collector.renew()
    events = work()
    assert busiest(events.select(events.kind == Kind.SAMPLE)) == "work"
    assert not any(module.name == "brief" for module in collector.catalog.modules)


@pytest.mark.parametrize("is_cut", [False, True])
def test_damage_late_in_a_long_trace_is_told_from_a_cut(tmp_path, is_cut):
    """By then, batches are read ahead and joined."""
    write_trace(path := tmp_path / "trace", rebatched(simulate(events=2000), 20))
    data, read = bytearray(path.read_bytes()), []
    starts = list(accumulate(map(len, messages(BytesIO(data), ""))))[1:-1:2]  # of the batches
    data[starts[-3] : None if is_cut else starts[-3] + 4] = b"????"
    path.write_bytes(data)
    trace = hwmon.open_trace(path)
    with nullcontext() if is_cut else pytest.raises(InputError, match=f"damaged in batch {len(starts) - 2}:"):
        read.extend(events.size for events in trace)
    assert sum(read) == 20 * (len(starts) - 3) > 1500 and bool(trace.notes) == is_cut
