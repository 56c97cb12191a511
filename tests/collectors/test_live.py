"""The live collector, on real perf events."""

import os
import platform
import re
import signal
import subprocess
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import hwmon
from hwmon.collectors.live import LiveCollector, Recording
from hwmon.collectors.schema import (
    ANONYMOUS_FUNCTION,
    Abi,
    Access,
    Kind,
    Origin,
    Region,
    concatenate,
    split_call,
)
from hwmon.collectors.syscalls import call_name, call_named
from hwmon.collectors.targets import Command
from tests.programs import Recorded, build, own_cgroup, record, started
from tests.support import HWMON, ROOT, require, require_root, require_tool

REGIONS = r"""
WALK(on_stack) WALK(on_heap) WALK(on_grown_heap) WALK(on_mapping) WALK(on_data) WALK(on_bss) WALK(on_file)
WALK(on_code) WALK(on_thread_stack)
char data[1 << 16] = {1}, bss[1 << 20];
void *thread(void *_) { char local[4096] = {0}; FOR(0.08) on_thread_stack(local, sizeof local); return 0; }
int main(int argc, char **argv) {
    char local[1 << 12] = {0}, *first = calloc(1, 1 << 12), *later;
    FOR(0.08) on_stack(local, sizeof local);
    FOR(0.08) on_heap(first, 1 << 12);
    for (int i = 0; i < 300; i++) later = calloc(1, 1 << 14);
    FOR(0.08) on_grown_heap(later, 1 << 14);
    char *mapping = mmap(0, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FOR(0.08) on_mapping(mapping, 1 << 20);
    FOR(0.08) on_data(data, sizeof data);
    FOR(0.08) on_bss(bss + sizeof bss / 2, sizeof bss / 2);
    char *file = mmap(0, 4096, PROT_READ, MAP_PRIVATE, fileno(fopen(argv[0], "r")), 0);
    FOR(0.08) on_file(file, 4096);
    FOR(0.08) on_code((char *)on_stack, 128);
    pthread_t id;
    pthread_create(&id, 0, thread, 0);
    return pthread_join(id, 0);
}
"""
EXPECTED_REGIONS = {
    "on_stack": Region.STACK,
    "on_heap": Region.HEAP,
    "on_grown_heap": Region.HEAP,
    "on_mapping": Region.ANONYMOUS,
    "on_data": Region.OWN_DATA,
    "on_bss": Region.OWN_DATA,
    "on_file": Region.FILE,
    "on_code": Region.CODE,
    "on_thread_stack": Region.STACK,
}


@pytest.fixture(autouse=True)
def _x86_64():
    require(platform.machine() == "x86_64", "needs x86-64")


@pytest.mark.parametrize("flags", [("-pie", "-fPIE"), ("-no-pie",), ("-static",), ("-static-pie", "-fPIE")])
def test_each_address_gets_its_region(tmp_path, flags):
    recorded = record(tmp_path, build(tmp_path, REGIONS, *flags), rate=2000)
    for function, region in EXPECTED_REGIONS.items():
        assert recorded.share_in(region, function) > 0.9, function
    assert set(recorded.where(function="on_thread_stack").stack) == {Region.STACK}
    assert (np.diff(recorded.events.time.astype(np.int64)) >= 0).all()


@pytest.mark.parametrize("syscalls", [True, False])
def test_memory_that_realloc_moved_is_still_placed(tmp_path, syscalls):
    source = """WALK(walk) int main() {
        char *data = realloc(calloc(1, 1 << 20), 1 << 28);
        FOR(0.8) walk(data + (1 << 27), 1 << 20);
    }"""
    recorded = record(tmp_path, build(tmp_path, source), syscalls=syscalls)
    followed = syscalls and recorded.catalog.coverage[0].all_syscalls
    assert recorded.share_in(Region.ANONYMOUS, "walk") > (0.99 if followed else 0.7)


def test_follows_forks_and_execs(tmp_path):
    program = build(tmp_path, "WALK(walk) int main() { char d[128] = {0}; FOR(0.05) walk(d, 128); }")
    recorded = record(tmp_path, "sh", "-c", f"{program}; {program} & wait")
    images = list(recorded.catalog.images.values())[1:]
    runs = [image for image in images if recorded.catalog.modules[image.module].path == str(program)]
    assert len({image.pid for image in runs}) == 2
    assert all(recorded.catalog.images[image.parent].forked for image in runs)
    assert len(recorded.where(Kind.START).time) == len(recorded.where(Kind.EXIT).time) == len(images) == 5


def test_syscalls_have_their_site_arguments_result_and_abi(tmp_path):
    require_root()
    source = r"""KEEP long direct(long pid) {
        long result; asm volatile("syscall" : "=a"(result) : "a"(SYS_getpid) : "rcx", "r11"); return result; }
    KEEP long legacy(void) { long result; asm volatile("int $0x80" : "=a"(result) : "a"(20)); return result; }
    int main() { for (int i = 0; i < 100; i++) direct(0); legacy(); mprotect(0, 8192, PROT_EXEC); }"""
    recorded = record(tmp_path, build(tmp_path, source))
    direct, legacy = (recorded.where(Kind.SYSCALL, name) for name in ("direct", "legacy"))
    assert Counter(map(call_name, direct.call.tolist())) == {"getpid": 100}
    assert set(recorded.where(Kind.RETURN, "direct").value) == {recorded.catalog.images[1].pid}
    assert [split_call(code) for code in legacy.call.tolist()] == [(Abi.I386, 20)]
    calls = recorded.where(Kind.SYSCALL)
    last = np.flatnonzero(calls.call == call_named("mprotect"))[-1]
    assert (calls.value[last], calls.flags[last]) == (8192, 4)


def test_faults_have_their_address(tmp_path):
    source = """KEEP void touch(volatile char *p) { for (int i = 0; i < 50; i++) p[i * 4096 + 8] = 1; }
    int main() { touch(mmap((void *)0x10000000, 50 * 4096, 3, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0)); }
    """
    faults = record(tmp_path, build(tmp_path, source)).where(Kind.FAULT, "touch")
    assert faults.address.tolist() == list(range(0x10000008, 0x10000000 + 50 * 4096, 4096))


def test_code_that_may_differ_from_its_file_gives_no_address(tmp_path):
    source = r"""WALK(before) WALK(after)
    int main() {
        static char data[128];
        FOR(0.08) before(data, 128);
        char *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(page, "\x8a\x07\xff\xce\x75\xfa\xc3", 7); /* mov al, [rdi]; dec esi; jnz; ret */
        mprotect(page, 4096, PROT_READ | PROT_EXEC);
        FOR(0.08) ((void (*)(char *, int))page)(data, 100000);
        void *own = (void *)((long)after & -4096);
        mprotect(own, 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
        mprotect(own, 4096, PROT_READ | PROT_EXEC);
        FOR(0.08) after(data, 128);
    }"""
    recorded = record(tmp_path, build(tmp_path, source))
    assert recorded.share_in(Region.OWN_DATA, "before") > 0.9
    samples = recorded.where()
    for unsure in (recorded.where(function="after"), samples.select(samples.function == ANONYMOUS_FUNCTION)):
        assert unsure.size > 30
        assert set(unsure.access) == {Access.NONE}


def test_names_cxx_functions_and_the_vdso(tmp_path):
    require_tool("c++")
    source = """#include <ctime>
    namespace shop { __attribute__((noinline)) void spin(int n) { for (volatile int i = 0; i < n; i++); } }
    int main() {
        timespec t;
        for (int i = 0; i < 2000000; i++) clock_gettime(CLOCK_MONOTONIC, &t), shop::spin(9);
    }"""
    subprocess.run(
        ["c++", "-O1", "-xc++", "-", "-o", tmp_path / "program"], input=source, text=True, check=True
    )
    recorded = record(tmp_path, tmp_path / "program")
    functions = [recorded.catalog.functions[number] for number in set(recorded.where().function)]
    assert any(function.name.startswith("shop::spin") for function in functions)
    assert Origin.VDSO in {recorded.catalog.modules[function.module].origin for function in functions}


def test_a_stripped_copy_has_the_same_functions_and_a_forged_build_id_another_identity(tmp_path):
    source = "WALK(a) WALK(b) int main() { char d[128] = {0}; FOR(0.2) a(d, 128), b(d, %d); }"
    found = []
    for size, flags in ((128, ()), (64, ("-s",))):
        recorded = record(tmp_path, build(tmp_path, source % size, "-Wl,--build-id=0x1234abcd", *flags))
        busiest = [number for number, _ in Counter(recorded.where().function.tolist()).most_common(2)]
        module = recorded.catalog.modules[recorded.catalog.images[1].module]
        found.append(({recorded.catalog.functions[number].start for number in busiest}, module))
    (starts, module), (stripped_starts, forged) = found
    assert starts == stripped_starts
    assert module.build_id == forged.build_id == "1234abcd"
    assert module.identity != forged.identity


def test_every_lost_record_is_counted_the_last_burst_too(tmp_path):
    pages = 20_000
    source = f"""int main() {{
        char *p = mmap(0, {pages}L * 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        madvise(p, {pages}L * 4096, MADV_NOHUGEPAGE);
        for (long i = 0; i < {pages}; i++) p[i * 4096] = 1; }}"""
    command = Command([build(tmp_path, source)])
    with LiveCollector(command, Recording(rate=1, syscalls=False, ring_bytes=1 << 14)) as collector:
        command.process.wait()  # nothing is read, so the kernel never gets to write a LOST record
        events = concatenate(list(collector.trace))
    lost, faults = events.value[events.kind == Kind.LOST].sum(), np.count_nonzero(events.kind == Kind.FAULT)
    assert lost > pages / 2
    assert pages <= lost + faults < pages + 200


BUSY = """WALK(main_loop) WALK(thread_loop)
static char data[128];
void *thread(void *unused) { FOR(20) thread_loop(data, 128); return 0; }
int main() {
    pthread_t id;
    pthread_create(&id, 0, thread, 0), puts("up"), fflush(stdout);
    FOR(20) main_loop(data, 128);
}"""


def test_attaches_to_all_threads_of_a_running_process(tmp_path):
    with started(build(tmp_path, BUSY), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        hwmon.record(tmp_path / "trace", pid=process.pid, seconds=1, rate=4000)
    recorded = Recorded(tmp_path / "trace")
    assert recorded.share_in(Region.OWN_DATA, "main_loop") > 0.9
    assert recorded.share_in(Region.OWN_DATA, "thread_loop") > 0.9
    assert set(recorded.where(function="thread_loop").stack) == {Region.STACK}
    assert [(image.pid, image.attached) for image in recorded.catalog.images.values()][1:] == [
        (process.pid, True)
    ]


def test_a_cgroup_holds_only_its_own_processes(tmp_path):
    program = build(tmp_path, BUSY)
    quiet = {"stdout": subprocess.PIPE}
    with own_cgroup() as cgroup, started(program, **quiet) as inside, started(program, **quiet):
        (cgroup / "cgroup.procs").write_text(str(inside.pid))
        hwmon.record(tmp_path / "trace", cgroup=cgroup, seconds=1, rate=4000)
    recorded = Recorded(tmp_path / "trace")
    assert {image.pid for image in recorded.catalog.images.values()} == {0, inside.pid}
    assert recorded.share_in(Region.OWN_DATA, "main_loop") > 0.9


def test_shares_agree_with_perf_report(tmp_path):
    require_tool("perf")
    source = """WALK(half) WALK(third) WALK(sixth) int main() { char d[128] = {0};
        FOR(1) { half(d, 128); half(d, 128); half(d, 128); third(d, 128); third(d, 128); sixth(d, 128); } }"""
    perf = ["perf", "record", "-q", "-N", "-e", "cpu-clock", "-F", "1999", "-o", tmp_path / "perf.data"]
    program = build(tmp_path, source, "-falign-functions=64")  # or the same loop runs at three speeds
    recorded = record(tmp_path, *perf, program, rate=2003, syscalls=False)  # one run, seen by both
    report = ["perf", "report", "--stdio", "-n", "--sort", "symbol", "-i", tmp_path / "perf.data"]
    text = subprocess.run(report, capture_output=True, text=True, check=True).stdout
    theirs = {name: int(count) for count, name in re.findall(r"(\d+) +\[\.\] (\w+)", text)[:3]}
    assert list(theirs) == ["half", "third", "sixth"]
    ours = {name: recorded.where(function=name).size for name in theirs}
    for name in theirs:
        assert ours[name] / sum(ours.values()) == pytest.approx(theirs[name] / sum(theirs.values()), abs=0.05)


def test_a_killed_recording_opens_up_to_its_last_batch(tmp_path):
    trace, environment = tmp_path / "trace", {**os.environ, "PYTHONPATH": str(ROOT)}
    with (
        started(build(tmp_path, BUSY), stdout=subprocess.PIPE) as process,
        started(*HWMON, "record", "-o", trace, "-p", str(process.pid), env=environment) as recorder,
    ):
        while recorder.poll() is None and not (trace.exists() and trace.stat().st_size > 20_000):
            time.sleep(0.05)
        recorder.send_signal(signal.SIGKILL)
    summary = hwmon.inspect(trace)
    assert summary.samples > 0
    assert "cut short" in summary.notes[0]


def test_a_trace_is_private_and_holds_no_secret(tmp_path):
    secret = "hunter2-" * 4
    source = """int main(int argc, char **argv) { long word = *(long *)argv[1];
        FOR(0.1) for (int i = 0; i < 100000; i++) asm volatile("" : : "r"(word), "b"(word));
        write(1, argv[1], 8); }"""
    recorded = record(
        tmp_path, build(tmp_path, source), secret, env={"TOKEN": secret}, stdout=subprocess.DEVNULL
    )
    assert (tmp_path / "trace").stat().st_mode & 0o777 == 0o600
    stored = b"".join(column.tobytes() for column in recorded.events) + repr(recorded.catalog).encode()
    assert b"hunter2" not in stored


def test_no_syscall_tracepoint_is_open_unless_asked_for():
    """Any open one slows every process on the host."""
    require_root()
    opened = {}
    for syscalls in (False, ("socket",), True):
        before = psutil.Process().num_fds()
        with LiveCollector(Command(["true"]), Recording(syscalls=syscalls)) as collector:
            layouts = collector.session.layouts.tables.layouts
            opened[syscalls] = sorted(set(layouts["what"].tolist()) & {Kind.SYSCALL, Kind.RETURN})
        assert psutil.Process().num_fds() <= before + 2  # tracefs stays
    assert opened == {False: [], ("socket",): [Kind.SYSCALL], True: [Kind.SYSCALL, Kind.RETURN]}
