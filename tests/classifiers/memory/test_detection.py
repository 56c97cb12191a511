"""Both levels together, on simulated runs."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwmon.classifiers.classical import ALGORITHMS
from hwmon.classifiers.memory import level_two
from hwmon.classifiers.memory.baseline import from_model
from hwmon.classifiers.memory.facets import Facet
from hwmon.classifiers.memory.model import MemoryModel, Settings, fit
from hwmon.classifiers.memory.training import scorer_for, steps
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.schema import Kind, Region
from hwmon.errors import InputError
from hwmon.sim.simulator import DEVIATIONS, Sampler, simulate
from tests.simulated import EVENTS, rebatched, runs, trained, verdict, verdicts

REASONS = {
    "anonymous_code": "ran code in anonymous memory",
    "memfd_code": "/memfd:code",
    "new_library": "libextra.so",
    "redirected_pointer": "of the program's recent samples",
    "unusual_data": "read libc.so's data; 0 of",
    "sweep": "read libc.so's",
    "heap_spray": "write the heap",
    "moved_stack": "stack pointer in the heap",
    "code_write": "write program-1's code",
    "code_patch": "code was made writable",
    "odd_syscall_site": "called write itself",
    "hooked_syscall": "the kernel's samples during read",
    "file_activity": "calls of openat",
}


@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_flags_each_deviation_after_its_onset_and_says_why(deviation):
    trace = simulate(1, 50, 2 * EVENTS, deviation, share=0.25)
    judged = verdict(trained(), trace)
    assert judged.verdict.flagged
    assert judged.score >= 0.5
    assert judged.alert_time >= trace.onset_time
    assert any(REASONS[deviation] in function.reason for function in judged.functions), judged.functions


@pytest.mark.parametrize("program", range(1, 5))
def test_unseen_benign_runs_are_benign(program):
    assert {verdict(trained(program), run()).verdict for run in runs(range(10, 20), program)} == {
        Verdict.BENIGN
    }


@settings(max_examples=12)
@given(st.sampled_from([None, *DEVIATIONS]), st.integers(17, 3000), st.integers(1, 4))
def test_batch_size_changes_nothing(deviation, size, processes):
    def trace():
        return simulate(1, 7, 6000, deviation, processes=processes, threads=2, sampler=Sampler(loss=0.02))

    assert verdicts(trained(), rebatched(trace(), size)) == verdicts(trained(), rebatched(trace()))


def test_one_event_at_a_time_changes_nothing():
    whole, single = (rebatched(simulate(1, 7, 1500, "unusual_data", share=0.3), size) for size in (None, 1))
    assert verdicts(trained(), single) == verdicts(trained(), whole)


def test_the_layout_of_memory_changes_nothing():
    def slide(events):
        events.address[events.address > 0] += 0x7B3000
        events.ip[:] += 0x1F000

    plain, slid = (rebatched(simulate(1, 7, EVENTS, "unusual_data"), edit=edit) for edit in (None, slide))
    assert verdict(trained(), plain) == verdict(trained(), slid)


def test_an_unknown_region_is_no_evidence():
    def forget(events):
        events.region[np.isin(events.region, (Region.HEAP, Region.ANONYMOUS))] = Region.UNKNOWN

    assert verdict(trained(), rebatched(simulate(1, 7, EVENTS), edit=forget)).verdict == Verdict.BENIGN


@pytest.mark.parametrize("period", [250_000, 10_000_000])
def test_a_model_works_at_another_rate(period):
    sampler = Sampler(period=period)
    assert verdict(trained(), simulate(1, 7, EVENTS, sampler=sampler)).verdict == Verdict.BENIGN
    assert verdict(trained(), simulate(1, 7, EVENTS, "unusual_data", sampler=sampler)).verdict.flagged


def test_only_what_both_model_and_trace_recorded_is_scored():
    unprivileged = Sampler(syscalls=False, kernel=False)
    blind = trained(sampler=unprivileged)
    assert verdict(blind, simulate(1, 7, EVENTS, "odd_syscall_site")).verdict == Verdict.BENIGN
    assert verdict(blind, simulate(1, 7, EVENTS, "unusual_data")).verdict.flagged
    assert verdict(trained(), simulate(1, 7, EVENTS, sampler=unprivileged)).verdict == Verdict.BENIGN


def test_a_program_that_generates_code_may_do_so():
    model = trained(generates_code=True)
    assert verdict(model, simulate(1, 7, EVENTS, generates_code=True)).verdict == Verdict.BENIGN
    assert verdict(model, simulate(1, 7, EVENTS, "unusual_data", generates_code=True)).verdict.flagged


def test_a_long_life_neither_drifts_into_an_alert_nor_hides_one_write_to_code():
    events = 4_000_000  # over two hours of CPU time
    assert verdict(trained(), simulate(1, 7, events)).verdict == Verdict.BENIGN
    assert verdict(trained(), simulate(1, 7, events, "code_write", onset=0.9)).verdict == Verdict.MALICIOUS


def test_only_the_deviant_process_is_flagged():
    trace = simulate(1, 7, 10 * EVENTS, "unusual_data", processes=20, threads=3)
    judged = verdicts(trained(), trace)
    assert [each.pid for each in judged if each.verdict.flagged] == trace.deviant_pids
    assert len(judged) == 20


def test_what_cannot_be_judged_is_never_benign():
    assert verdict(trained(), simulate(2, 7, EVENTS)).verdict == Verdict.UNPROFILED
    assert verdict(trained(), simulate(1, 7, 20)).verdict == Verdict.UNDECIDED
    lossy = verdicts(trained(), simulate(1, 7, 5 * EVENTS, sampler=Sampler(loss=0.8)))
    assert [(each.verdict, "lost" in each.why) for each in lossy] == [(Verdict.UNDECIDED, True)]
    other_source = simulate(1, 7, EVENTS)
    other_source.header = msgspec.structs.replace(other_source.header, source="pebs")
    assert verdict(trained(), other_source).verdict == Verdict.UNPROFILED


def test_a_changed_library_leaves_a_run_undecided():
    trace = simulate(1, 7, EVENTS)
    at = next(at for at, module in enumerate(trace.catalog.modules) if module.name == "libc.so")
    trace.catalog.modules[at] = msgspec.structs.replace(trace.catalog.modules[at], digest="ab" * 32)
    judged = verdict(trained(), trace)
    assert judged.verdict == Verdict.UNDECIDED
    assert "libc.so is not the file" in judged.why


def test_code_from_a_memfd_counts_even_without_a_baseline():
    assert verdict(trained(), simulate(2, 7, EVENTS, "memfd_code")).verdict == Verdict.MALICIOUS


def test_fewer_false_alerts_take_more_evidence():
    assert level_two.threshold(0.001) == pytest.approx(level_two.threshold(0.1) + np.log(100))
    delays = []
    for alerts in (10, 1e-6):
        model = fit(runs(range(5)), [], Settings(false_alerts_per_day=alerts))
        delays.append(verdict(model, simulate(1, 7, EVENTS, "redirected_pointer")).alert_cpu_seconds)
    assert delays[0] < delays[1]


def test_calibration_allows_what_left_out_runs_do():
    """Here every run has a hot function that no other run has, as an interpreter's scripts do."""

    def restless(seed):
        trace = simulate(1, seed, EVENTS)
        own = [at for at, each in enumerate(trace.catalog.functions) if each.name.startswith("work_")]
        trace.catalog.functions.append(
            msgspec.structs.replace(trace.catalog.functions[own[0]], start=seed + 1)
        )

        def move(events):
            chosen = (
                (events.kind == Kind.SAMPLE)
                & np.isin(events.function, own)
                & (np.arange(events.size) % 4 == 0)
            )
            events.function[chosen] = len(trace.catalog.functions) - 1

        return rebatched(trace, edit=move)

    model = fit([lambda seed=seed: restless(seed) for seed in range(5)], [], Settings())
    assert verdict(model, restless(9)).verdict == Verdict.BENIGN
    assert verdict(trained(), restless(9)).verdict.flagged
    assert from_model(model)[0].covered < 0.95 < from_model(trained())[0].covered


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_supervised_mode_learns_from_malicious_runs(algorithm):
    malicious = runs(range(20, 23), deviation="unusual_data", onset=0.1, share=0.2)
    model = fit(runs(range(5)), malicious, Settings(algorithm=algorithm, channels="learned", select=12))
    judged = verdict(model, simulate(1, 7, EVENTS, "unusual_data", share=0.2))
    assert judged.verdict.flagged
    assert "resemble the malicious runs" in judged.functions[0].reason
    assert verdict(model, simulate(1, 8, EVENTS)).verdict == Verdict.BENIGN


def test_updating_a_model_adds_to_it():
    model = fit(runs(range(5, 7)) + runs(range(2), program=2), [], Settings(), trained())
    assert sorted(baseline.about.runs for baseline in from_model(model)) == [2, 7]


def test_ended_images_leave_nothing_behind():
    trace = simulate(1, 7, 300)
    (events,) = rebatched(simulate(1, 7, 300))
    trace.catalog.images.update(dict.fromkeys(range(2, 3000), trace.catalog.images[1]))
    trace.batches = (events._replace(image=np.full_like(events.image, image)) for image in range(1, 3000))
    scorer = MemoryModel.of(trained()).scorer(trace)
    assert max(len(scorer.histograms.cells) for _ in steps(trace, scorer)) <= 1 << 13
    assert len(scorer.tests) <= 2048


def test_a_damaged_model_is_refused():
    model = fit(runs(range(1)), [], Settings())
    model.meta["baselines"][0]["calibration"]["highs"] = [0.5]
    with pytest.raises(InputError, match="damaged"):
        MemoryModel.of(model)


@pytest.mark.parametrize("thinning", [7, 61])
def test_thinned_faults_weigh_as_all_would(thinning):
    def thinned(events):
        faults = events.kind == Kind.FAULT
        assert not events.value[faults].any()
        events.value[faults] = thinning
        return events.select(~faults | (np.cumsum(faults) % thinning == 0))

    def flooded(events):
        return events.select(np.repeat(np.arange(events.size), np.where(events.kind == Kind.FAULT, 25, 1)))

    def growth(edit):
        trace = rebatched(simulate(1, 50, EVENTS, "heap_spray", share=0.25), edit=edit)
        scorer = scorer_for(trace, MemoryModel.of(trained()).baselines)
        scorer.feed(next(iter(trace)))
        cells = scorer.histograms.used[scorer.histograms.used["facet"] == Facet.FAULT]
        return cells["total"].sum(), cells["flagged"].sum()

    faults, nats = growth(flooded)
    assert nats > 50
    assert growth(lambda events: thinned(flooded(events))) == pytest.approx((faults, nats), rel=0.05)


def test_a_deviation_is_hinted_at_before_any_sample_is_flagged():
    trace = rebatched(simulate(1, 50, EVENTS, "redirected_pointer", share=0.1), 8)
    scorer = scorer_for(trace, MemoryModel.of(trained()).baselines)
    hints, flags = [], []
    for step in steps(trace, scorer):
        hints.append(bool(step.hinted))
        flags.append(scorer.histograms.used["flagged"].any())
    assert np.mean(hints[: len(hints) // 4]) < 0.01
    assert len(hints) // 4 < hints.index(True) < flags.index(True)
