"""The perf.data reader, on recordings built here: hardware that is not at hand, and damage."""

import os
import struct
import subprocess
import sys
import tracemalloc
from compression import zstd

import pytest

from hwmon.collectors.attribution import tasks
from hwmon.collectors.perf import abi, datafile, filerecords
from hwmon.collectors.perf.abi import RecordType
from hwmon.collectors.schema import Access, Kind, Level, Region
from hwmon.errors import InputError
from tests.collectors import perf_files as build
from tests.collectors.perf_files import MEMORY, ROUND, Pipe, attr, load, piped, sample, words
from tests.support import ROOT, require_tool

NOT_AN_ACCESS, LOAD, STORE = 1, 2, 4
L1_HIT, RAM_HIT = 0x0A << 5, 0x82 << 5


def samples_of(data):
    trace, events = load(data)
    return trace, events.select(events.kind == Kind.SAMPLE)


def test_ibs_samples_that_the_file_calls_cycles_are_accesses():
    rows = [(0x5000, 300, LOAD | RAM_HIT), (0x5008, 0, STORE | L1_HIT), (0, 0, LOAD), (0, 0, NOT_AN_ACCESS)]
    data = piped(
        build.feature(build.CPUID, build.string("AuthenticAMD,25,17,1")),
        *(sample(time, rest=row) for time, row in enumerate(rows, 1)),
        events=[attr(abi.TYPE_HARDWARE, 0, MEMORY, precise_ip=2, freq=1, sample_period=4000)],
    )
    trace, events = samples_of(data)
    assert trace.header.source == "ibs"
    assert events.access.tolist() == [Access.READ, Access.WRITE, Access.NONE, Access.NONE]
    assert (events.latency[0], *events.level[:2]) == (300, Level.MEMORY, Level.L1)
    assert set(events.value) == {250_000}


def test_the_ibs_pmu_is_known_by_its_name():
    pmus = build.feature(build.PMU_MAPPINGS, struct.pack("<II", 1, 11) + build.string("ibs_op"))
    event = attr(11, 0, build.BASIC | abi.SAMPLE_ADDR)
    trace, events = samples_of(piped(pmus, sample(1, rest=[0x5000]), events=[event]))
    assert (trace.header.source, events.access.tolist()) == ("ibs", [Access.UNDIRECTED])


def test_an_address_on_intel_cycles_is_no_access():
    event = attr(abi.TYPE_HARDWARE, 0, MEMORY, precise_ip=3)
    trace, events = samples_of(piped(sample(1, rest=(0x5000, 0, NOT_AN_ACCESS)), events=[event]))
    assert (trace.header.source, events.access[0], events.address[0]) == ("counter-ip", Access.NONE, 0)


def test_a_pebs_group_with_its_aux_event_and_stores():
    options = {"precise_ip": 2, "freq": 1, "sample_period": 500}
    events = [attr(abi.TYPE_RAW, config, MEMORY, **options) for config in (0x8203, 0x1CD, 0x2CD)]
    rows = [(2, 0x5000, LOAD | L1_HIT), (3, 0x5008, NOT_AN_ACCESS), (3, 0, STORE)]
    records = [
        sample(n + 1, rest=(address, 9, source), event=event)
        for n, (event, address, source) in enumerate(rows)
    ]
    trace, found = samples_of(piped(*records, events=events))
    assert trace.header.source == "pebs"
    assert found.access.tolist() == [Access.READ, Access.WRITE, Access.NONE]
    assert set(found.value) == {1_000_000}  # loads and stores cover the same CPU time


SPE = build.spe_recording(
    build.execute(1000, 7, cpu=0),
    build.mapping(1001, 0x40_0000, 0x1000, "/opt/arm", 5, cpu=0),
    build.mapping(1002, 0x50_0000, 0x1000, "[heap]", cpu=0),
    build.fork(1003, 7, 7, tid=8, cpu=0),
    build.side_band(RecordType.SWITCH, b"", 1004, 7, 8, cpu=1),
    build.leave(5000, 7, 8, cpu=1),
    build.leave(5001, 7, cpu=0),
    *[ROUND] * 3,
    build.aux_data(
        build.spe_packets(0x40_0010, 0x2A << 56 | 0x50_0008, False, 100, 7, latency=41, events=0x304 | 8)
        + bytes(5)
        + build.spe_packets(0x40_0014, None, False, 300, 7)
        + build.spe_packets(0xFFFF_8000_0800_0000, 0x00FF_0000_0000_0040, False, 400, 7, level=2, events=4)
    ),
    build.aux_data(build.spe_packets(0x40_0020, 0x50_0010, True, 200), cpu=1),
)


@pytest.mark.parametrize("stream", [SPE, Pipe(SPE, 7)], ids=["whole", "trickle"])
def test_spe_packets_become_samples_of_the_right_threads(stream):
    trace, events = samples_of(stream)
    assert (trace.header.source, trace.header.machine) == ("spe", "aarch64")
    assert events.time.tolist() == [1250, 1500, 1750, 2000]
    assert events.tid.tolist() == [7, 8, 7, 7]
    assert {trace.catalog.images[image].pid for image in events.image.tolist()} == {7}
    assert events.ip.tolist() == [0x40_0010, 0x40_0020, 0x40_0014, 0xFFFF_8000_0800_0000]
    assert events.address.tolist() == [0x50_0008, 0x50_0010, 0, 0xFFFF_0000_0000_0040]
    assert events.access.tolist() == [Access.READ, Access.WRITE, Access.NONE, Access.READ]
    assert events.region.tolist() == [Region.HEAP, Region.HEAP, Region.UNKNOWN, Region.KERNEL]
    assert events.level.tolist() == [Level.MEMORY, Level.UNKNOWN, Level.UNKNOWN, Level.L1]
    assert (events.latency[0], set(events.value)) == (41, {0})


def test_perf_decodes_the_same_spe_packets():
    require_tool("perf")
    command = ["perf", "script", "--itrace=M", "--ns", "-F", "time,ip,addr", "-i", "-"]
    lines = subprocess.run(command, input=SPE, capture_output=True, check=True).stdout.decode().splitlines()
    theirs = {
        (round(float(time[:-1]) * 1e9), int(address, 16), int(ip, 16))
        for time, address, ip in map(str.split, lines)
    }
    events = samples_of(SPE)[1]
    events = events.select(events.access != Access.NONE)
    assert set(zip(events.time.tolist(), events.address.tolist(), events.ip.tolist(), strict=True)) == theirs


def test_spe_without_time_stamps_still_has_its_mappings():
    records = [build.mapping(1, 0x50_0000, 0x1000, "[heap]", cpu=0), build.leave(2, 7, cpu=0)]
    packets = build.spe_packets(0x40_0000, 0x50_0008) * 20_000  # more than is read at a time
    events = samples_of(build.spe_recording(*records, build.aux_data(packets, owner=7)))[1]
    assert (events.size, set(events.region), set(events.tid)) == (20_000, {Region.HEAP}, {7})


@pytest.mark.parametrize("attr_bytes", [64, 72, 80, 96, 112, 136, 256])
def test_attributes_of_any_size(attr_bytes):
    assert samples_of(build.as_file(sample(5, 0x1234), attr(), attr_bytes))[1].ip.tolist() == [0x1234]


@pytest.mark.parametrize(("closing", "lost"), [(0, 7), (5, 7), (1027, 1027)])
def test_perfs_closing_total_adds_only_what_the_kernel_did_not_report(closing, lost):
    data = piped(
        build.side_band(RecordType.LOST, words(1, 5), 10),
        build.side_band(RecordType.LOST_SAMPLES, words(2), 11),
        build.side_band(RecordType.LOST_SAMPLES, words(closing), 0),
        build.side_band(RecordType.LOST_SAMPLES, words(99), 0, misc=abi.MISC_LOST_TO_FILTER),
    )
    events = load(data)[1]
    assert events.value[events.kind == Kind.LOST].sum() == lost


def test_a_process_that_was_already_running_is_no_copy_of_its_parent():
    made_up = {"misc": abi.MISC_FORK_EXEC}
    data = piped(
        build.mapping(0, 0x1000, 0x1000, "/bin/parent", 5, pid=1),
        build.fork(0, 7, 1, **made_up),
        build.mapping(0, 0x1000, 0x1000, "/bin/child", 5),
    )
    catalog = load(data)[0].catalog
    assert [(catalog.modules[image.module].name, image.attached) for image in catalog.images.values()][
        1:
    ] == [
        ("parent", True),
        ("child", True),
    ]


@pytest.mark.parametrize("separator", [ROUND, b""], ids=["rounds", "no rounds"])
def test_time_order_across_cpus_and_batches(monkeypatch, separator):
    monkeypatch.setattr(filerecords, "BATCH_RECORDS", 50)
    monkeypatch.setattr(filerecords, "MAX_HELD_RECORDS", 600)
    # The second CPU's ring is read a whole round late.
    passes = [[*range(n + 100, n + 200, 2), *range(n + 1, n + 100, 2)] for n in range(0, 4000, 100)]
    data = piped(*(b"".join(map(sample, times)) + separator for times in passes))
    batches = list(datafile.read(Pipe(data, 999), "x"))
    assert len(batches) > 20
    times = [time for batch in batches for time in batch.time[batch.kind == Kind.SAMPLE].tolist()]
    assert times == sorted(time for times in passes for time in times)


RECORDS = b"".join(map(sample, range(1, 11)))


@pytest.mark.parametrize(
    "data",
    [
        piped(RECORDS)[:-3],
        piped(RECORDS)[:-37],
        build.as_file(RECORDS, attr())[:-40],
        piped(build.compressed(zstd.compress(RECORDS[:-3]))),
    ],
)
def test_a_cut_recording_gives_its_whole_records_and_says_so(data):
    trace, events = samples_of(data)
    assert events.size == 9
    assert "cut short" in trace.notes[0]


def test_a_file_whose_perf_was_killed_is_read_to_its_end():
    data = bytearray(build.as_file(RECORDS, attr()))
    data[48:56] = bytes(8)
    assert samples_of(Pipe(bytes(data)))[1].size == samples_of(bytes(data))[1].size == 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"2ELIFREP" + bytes(200), "big-endian"),
        (b"PERFILE2", "damaged in its header"),
        (build.PIPE + RECORDS, "before it describes any event"),
        (build.as_file(RECORDS, attr())[:150], "the file ends before its events, at byte 112"),
        (b"PERFILE2" + words(104, 128, 104, 2**50) + bytes(64), "the limit is"),
        (piped(RECORDS, bytes(64)), "damaged by byte 632: a record of type 0 and 0 bytes"),
        (piped(RECORDS, b"some other text"), "damaged by byte 632"),
        (piped(sample(3), events=[attr(fields=MEMORY)]), "the record at time 3 is too short"),
        (piped(build.record(RecordType.TRACING_DATA, words(2**31))), "the limit is"),
        (piped(build.compressed(b"not zstd at all")), "compressed data"),
        (piped(RECORDS, build.describe(attr(), 2)), "after the recording has begun"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, message):
    with pytest.raises(InputError, match=f"^x.data: .*{message}"):
        load(data)


def test_a_compressed_bomb_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(filerecords, "MAX_HELD_BYTES", 4 << 20)
    compressor, large = zstd.ZstdCompressor(1), sample(1, rest=[0] * 8000) * 100
    bomb = piped(
        build.compressed(b"".join(compressor.compress(large) for _ in range(50)) + compressor.flush(), 60_000)
    )
    load(piped(RECORDS))  # compiles
    tracemalloc.start()
    events = samples_of(bomb)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert events.size == 5000
    assert len(bomb) < 100_000 < 300_000_000 < 50 * len(large)
    assert peak < 100_000_000


def test_forks_of_a_large_process_are_refused_before_they_fill_memory():
    maps = [build.mapping(1, 0x1000, 0x1000, "/bin/x", 5)]
    maps += [build.mapping(2, (2**20 - 2 * number) << 12, 0x1000) for number in range(20_000)]
    forks = [build.fork(3, pid, 7) for pid in range(100, 100 + 20 * tasks.MAX_ROOM // 20_000)]
    with pytest.raises(InputError, match="more tasks and mappings"):
        load(piped(*maps, *forks))


def test_fuzzing_with_bounds_checks():
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "tests.collectors.perf_fuzz", "1500"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    read, refused = map(int, done.stdout.split())
    assert min(read, refused) > 100


@pytest.mark.parametrize("step", [1, 7, 4000])
def test_compressed_records_go_on_across_the_ends_of_frames(step):
    frames = b"".join(map(zstd.compress, (RECORDS[:33], b"", RECORDS[33:])))
    trace, events = samples_of(piped(build.compressed(frames, step)))
    assert events.size == 10 and not any("cut short" in note for note in trace.notes)
