"""PEBS and IBS, against sysfs trees as the kernel's drivers lay them out. No hardware counter is opened."""

import os
import platform
import sys

import numpy as np
import pytest

from hwmon.collectors.live import LiveCollector, Recording
from hwmon.collectors.perf import abi, access, hardware
from hwmon.collectors.perf.abi import RecordType
from hwmon.collectors.perf.layouts import Layouts
from hwmon.collectors.perf.parser import Parser
from hwmon.collectors.perf.pmu import Pmu
from hwmon.collectors.schema import Access, Kind, Level, concatenate
from hwmon.collectors.sources import SOURCES, Sampling
from hwmon.collectors.targets import Command
from hwmon.errors import HostError
from tests.collectors import perf_files as build

FORMATS = {"event": "config:0-7", "umask": "config:8-15", "inv": "config:23", "ldlat": "config1:0-15"}
LOADS, STORES, AUX = "event=0xcd,umask=0x1,ldlat=3", "event=0xcd,umask=0x2", "event=0x03,umask=0x82"
E_CORE = ("event=0xd0,umask=0x5,ldlat=3", "event=0xd0,umask=0x6")


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder.parent


def intel(folder, *encodings, **files):
    events = dict(
        zip(("events/mem-loads", "events/mem-stores", "events/mem-loads-aux"), encodings, strict=False)
    )
    formats = {f"format/{name}": bits for name, bits in FORMATS.items()}
    return write_tree(folder, {"type": 4, "caps/max_precise": 3, **formats, **events, **files})


def outline(events):
    return [(e.attr.type, e.attr.config, e.attr.config1, e.attr.precise_ip, e.follows) for e in events]


@pytest.mark.parametrize(
    ("encodings", "configs"),
    [
        pytest.param(["event=0x0b,umask=0x10,ldlat=3"], [0x100B], id="Nehalem"),
        pytest.param([LOADS, STORES], [0x1CD, 0x2CD], id="Sandy Bridge, Granite Rapids, Meteor Lake P"),
        pytest.param([LOADS, "event=0xd0,umask=0x82"], [0x1CD, 0x82D0], id="Haswell to Ice Lake"),
        pytest.param(E_CORE, [0x5D0, 0x6D0], id="Gracemont"),
    ],
)
def test_pebs_without_the_aux_event(tmp_path, encodings, configs):
    events = hardware.pebs(1000, True, intel(tmp_path / "cpu", *encodings))
    assert outline(events) == [
        (4, config, ldlat, 2, False) for config, ldlat in zip(configs, (3, 0), strict=False)
    ]
    assert sum(event.attr.sample_period for event in events) == 1000
    for event, direction in zip(events, (Access.READ, Access.WRITE), strict=False):
        assert (event.attr.freq, event.attr.exclude_kernel, event.cpus) == (1, 0, None)
        assert (event.meaning.access, event.meaning.worth) == (direction, 1_000_000)


def test_on_sapphire_rapids_the_aux_event_leads_the_loads(tmp_path):
    events = hardware.pebs(1000, False, intel(tmp_path / "cpu", LOADS, STORES, AUX))
    assert outline(events) == [(4, 0x8203, 0, 0, False), (4, 0x1CD, 3, 2, True), (4, 0x2CD, 0, 2, False)]
    assert events[0].attr.sample_period == 0
    assert all(event.attr.exclude_kernel for event in events)


def test_each_kind_of_core_gets_its_own_events(tmp_path):
    intel(tmp_path / "cpu_core", LOADS, STORES, AUX, cpus="0-3")
    events = hardware.pebs(1000, True, intel(tmp_path / "cpu_atom", *E_CORE, type=10, cpus="4-5,7"))
    assert [(event.attr.type, event.attr.config, event.cpus, event.follows) for event in events] == [
        (10, 0x5D0, {4, 5, 7}, False),
        (10, 0x6D0, {4, 5, 7}, False),
        (4, 0x8203, {0, 1, 2, 3}, False),
        (4, 0x1CD, {0, 1, 2, 3}, True),
        (4, 0x2CD, {0, 1, 2, 3}, False),
    ]


def test_the_precise_level_stays_within_the_pmus(tmp_path):
    devices = intel(tmp_path / "cpu", LOADS, **{"caps/max_precise": 1})
    assert hardware.pebs(1000, True, devices)[0].attr.precise_ip == 1


@pytest.mark.parametrize(
    ("encodings", "files", "message"),
    [
        ([], {}, "no PEBS"),
        ([LOADS], {"caps/max_precise": 0}, "no PEBS"),
        (["\xff\x01"], {}, "unreadable"),
        (["event=0x1cd"], {}, "unreadable"),
        (["event=0xcd,other=1"], {}, "unreadable"),
    ],
)
def test_pebs_is_passed_over_in_a_few_words(tmp_path, encodings, files, message):
    with pytest.raises(HostError, match=message):
        hardware.pebs(1000, True, intel(tmp_path / "cpu", *encodings, **files))


@pytest.mark.parametrize("source", [hardware.pebs, hardware.ibs])
def test_a_host_without_a_pmu(tmp_path, source):
    with pytest.raises(HostError, match=r"^no \w+$"):
        source(1000, True, tmp_path)


def test_a_field_may_lie_in_pieces(tmp_path):
    write_tree(tmp_path / "cpu", {"type": 4, "format/event": "config:0-7,32-35", "format/edge": "config:18"})
    assert Pmu(tmp_path / "cpu").encode("event=0x1c2,edge")["config"] == 1 << 32 | 1 << 18 | 0xC2


@pytest.fixture
def amd(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.12.0")
    monkeypatch.setattr(access, "standing", lambda: access.Standing(2, access.CAP_PERFMON))
    return write_tree(tmp_path / "ibs_op", {"type": 11, "format/cnt_ctl": "config:19"})


@pytest.mark.parametrize(
    ("swfilt", "kernel", "filters"), [(0, True, 0), (0, False, 0), (1, True, 0), (1, False, 1)]
)
def test_ibs_sets_an_exclude_bit_only_with_swfilt(amd, swfilt, kernel, filters):
    write_tree(amd / "ibs_op", {"format/swfilt": "config2:0"} if swfilt else {})
    ((attr, meaning, *_),) = hardware.ibs(1000, kernel, amd)
    assert (attr.type, attr.config, attr.precise_ip, attr.freq, attr.sample_period) == (11, 0, 0, 1, 1000)
    assert (attr.config2, attr.exclude_kernel, meaning.user_only) == (filters, filters, not kernel)
    assert not any(getattr(attr, f"exclude_{mode}") for mode in ("user", "hv", "idle", "host", "guest"))


def test_ibs_without_swfilt_needs_privilege(amd, monkeypatch):
    monkeypatch.setattr(access, "standing", lambda: access.Standing(2))
    with pytest.raises(HostError, match="right to sample the kernel") as refusal:
        hardware.ibs(1000, False, amd)
    assert "perf_event_paranoid=1" in refusal.value.fix


def test_ibs_is_passed_over_where_it_gives_no_addresses(amd, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.0-91-generic")
    with pytest.raises(HostError, match=r"Linux 6\.1"):
        hardware.ibs(1000, True, amd)


@pytest.mark.parametrize("source", [hardware.pebs, hardware.ibs])
def test_a_sample_of_our_events_parses_with_latency_level_and_time(amd, source):
    event = source(2000, True, intel(amd / "cpu", LOADS, STORES))[0]
    layouts = Layouts(platform.machine())
    layouts.add(event.attr, [1], event.meaning)
    registers = [2, *[0x7000] * event.attr.sample_regs_user.bit_count()]
    body = build.words(1, 0x4010, 7, 5, 0x9000, *registers, 212, 2 | 0x42 << 5)
    parser = Parser(layouts)
    parser.push(np.frombuffer(bytearray(build.record(RecordType.SAMPLE, body, abi.MODE_USER)), np.uint8))
    found = parser.release().records[["address", "access", "latency", "level", "value", "sp"]].tolist()
    assert found == [(0x9000, Access.READ, 212, Level.L3, 500_000, 0x7000)]


def test_the_kernel_takes_our_groups_and_cpus_with_software_clocks_standing_in(tmp_path, monkeypatch):
    """Only the one CPU that the made-up PMU serves gives samples, from both of its events."""
    cpus = sorted(os.sched_getaffinity(0))
    stand_ins = (f"event={config}" for config in (abi.SW_CPU_CLOCK, abi.SW_TASK_CLOCK, abi.SW_DUMMY))
    devices = intel(tmp_path / "cpu_core", *stand_ins, type=abi.TYPE_SOFTWARE, cpus=cpus[0])
    monkeypatch.setitem(SOURCES, "pebs", lambda *asked: Sampling(hardware.pebs(*asked, devices), 10**6))
    work = (
        "import os, time\nfor cpu in {}:\n os.sched_setaffinity(0, [cpu]); end = time.process_time() + 0.3\n"
    )
    work += " while time.process_time() < end: sum(range(9999))"
    target = Command([sys.executable, "-S", "-c", work.format({cpus[0], cpus[-1]})])
    with LiveCollector(target, Recording(syscalls=False, faults=False)) as collector:
        events = concatenate(list(collector.trace))
    assert (collector.trace.header.source, collector.passed_over, len(collector.sampler)) == ("pebs", [], 3)
    assert 220 < np.count_nonzero(events.kind == Kind.SAMPLE) < 420
