import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwmon.collectors import tracefile
from hwmon.collectors.schema import ANONYMOUS_FUNCTION, KERNEL_MODULE, Access, Kind, Region, concatenate
from hwmon.collectors.syscalls import call_name
from hwmon.errors import UsageError
from hwmon.sim.simulator import DEVIATIONS, Sampler, simulate
from hwmon.sim.textformats import write_gem5, write_pin


def everything(*arguments, **options):
    trace = simulate(*arguments, **options)
    return trace, concatenate(list(trace))


def of_kind(events, *kinds):
    return events.select(np.isin(events.kind, kinds))


def same(first, second):
    return all(map(np.array_equal, first, second, strict=True))


def test_seeds_fix_the_program_and_the_run():
    (trace, events), (_, again), (other_run, moved) = (everything(3, run, 5000) for run in (1, 1, 2))
    assert same(events, again)
    assert trace.catalog == other_run.catalog
    assert not set(of_kind(events, Kind.MAP).address) & set(of_kind(moved, Kind.MAP).address)
    digests = [[module.digest for module in t.catalog.modules[3:5]] for t in (trace, simulate(4))]
    assert [a == b for a, b in zip(*digests, strict=True)] == [False, True]  # the executable, and libc


@settings(max_examples=40)
@given(
    st.integers(0, 99),
    st.integers(10, 4000),
    st.sampled_from([None, *DEVIATIONS]),
    st.integers(1, 4),
    st.integers(1, 3),
    st.builds(
        Sampler, skid=st.integers(0, 200), faults=st.booleans(), syscalls=st.booleans(), latency=st.booleans()
    ),
)
def test_invariants(seed, count, deviation, processes, threads, sampler):
    options = {
        "processes": processes,
        "threads": threads,
        "sampler": sampler,
        "generates_code": seed % 3 == 0,
    }
    trace, events = everything(seed, seed, count, deviation, **options)
    assert of_kind(events, Kind.SAMPLE, Kind.FAULT, Kind.SYSCALL).size == count
    assert (events.time[1:] > events.time[:-1]).all()
    assert sampler.faults or Kind.FAULT not in events.kind
    assert sampler.syscalls or not events.call.any()
    assert sampler.latency or not events.latency.any()
    assert np.array_equal(of_kind(events, Kind.SYSCALL).call, of_kind(events, Kind.RETURN).call)
    samples = of_kind(events, Kind.SAMPLE)
    assert np.array_equal(samples.access == Access.NONE, samples.address == 0)
    assert np.array_equal(samples.access == Access.NONE, samples.region == Region.UNKNOWN)
    modules, starts = np.array([(f.module, f.start) for f in trace.catalog.functions])[samples.function].T
    assert np.array_equal(modules == KERNEL_MODULE, samples.call != 0)
    assert ((samples.site >= starts) & (samples.site < starts + 512)).all()
    for image in range(1, processes + 1):
        own = events.select(events.image == image)
        assert (own.kind[0], own.kind[-1]) == (Kind.START, Kind.EXIT)
        assert set(own.tid - trace.catalog.images[image].pid) <= set(range(threads))
        maps = of_kind(own, Kind.MAP)
        used = own.select((own.access != Access.NONE) & ~np.isin(own.region, (Region.KERNEL, Region.STACK)))
        for addresses in (used.address, used.ip):
            assert (addresses[:, None] - maps.address < maps.value.astype(np.uint64)).any(axis=1).all()


@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_only_the_deviant_process_changes_and_only_after_the_onset(deviation):
    trace, events = everything(2, 1, 60_000, deviation, processes=2, share=0.3)
    events = of_kind(events, Kind.SAMPLE, Kind.FAULT, Kind.SYSCALL)
    columns = (events.kind, events.function, events.region, events.stack, events.call, events.flags)
    habits = np.unique(np.stack(columns), axis=1, return_inverse=True)[1].ravel()
    late = events.time > trace.onset_time
    deviant = events.tid == trace.deviant_pids[0]
    inside, outside = (
        np.bincount(habits[rows], minlength=habits.max() + 1) for rows in (late & deviant, ~(late & deviant))
    )
    if deviation in ("code_write", "code_patch"):
        assert (events.region[~(late & deviant)] != Region.CODE).all()
        assert ((events.region == Region.CODE) & (events.access != Access.NONE)).sum() == 1
    else:
        assert (inside > 20 + 10 * outside).any()


def test_share_loss_and_missing_addresses_are_as_asked():
    _, events = everything(
        deviation="anonymous_code", onset=0, share=0.2, sampler=Sampler(kernel=False, loss=0.1)
    )
    samples = of_kind(events, Kind.SAMPLE)
    anonymous = samples.function == ANONYMOUS_FUNCTION
    assert anonymous.mean() == pytest.approx(0.2, abs=0.01)
    assert (samples.address[~anonymous] == 0).mean() == pytest.approx(0.3, abs=0.01)
    lost = of_kind(events, Kind.LOST).value.sum()
    assert lost / (lost + events.size) == pytest.approx(0.1, abs=0.01)


def test_a_hook_runs_during_one_syscall():
    trace, events = everything(deviation="hooked_syscall")
    hook = [function.name for function in trace.catalog.functions].index("hook")
    assert {call_name(int(call)) for call in events.call[events.function == hook]} == {"read"}


def test_a_short_run_misses_rare_functions():
    short, long = (set(everything(events=count)[1].function) for count in (2000, 500_000))
    assert len(long - short) > 40


def test_all_three_formats_hold_the_same_accesses(tmp_path):
    options = {"events": 3000, "threads": 2, "deviation": "memfd_code"}
    trace, events = everything(**options)
    tracefile.write_trace(tmp_path / "own", simulate(**options))
    with (tmp_path / "own").open("rb") as file:
        stored = tracefile.read(file, "own")
        assert same(concatenate(list(stored)), events)
    assert stored.catalog == trace.catalog
    accesses = events.select(np.isin(events.access, (Access.READ, Access.WRITE)))
    expected = list(zip(accesses.ip, accesses.access == Access.WRITE, accesses.address, strict=True))
    for write, pattern in (
        (write_pin, r"^0x(\w+): ([RW]) 0x(\w+)$"),
        (write_gem5, r"^\d+: system.cpu: T[01] : 0x(\w+) @.* : Mem([RW]).* A=0x(\w+)$"),
    ):
        write(tmp_path / "text", simulate(**options))
        rows = re.findall(pattern, (tmp_path / "text").read_text(), re.MULTILINE)
        assert [(int(ip, 16), way == "W", int(address, 16)) for ip, way, address in rows] == expected


@pytest.mark.parametrize(
    "options", [{"deviation": "x"}, {"share": 2}, {"threads": 0}, {"run": -1}, {"deviants": 2}]
)
def test_bad_arguments(options):
    with pytest.raises(UsageError):
        simulate(**options)
