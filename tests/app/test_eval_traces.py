"""scan, eval and tune with the memory detector, on simulated traces."""

import gc
from pathlib import Path

import psutil
import pytest

from hwmon import api
from hwmon.classifiers.verdict import Verdict
from hwmon.collectors.tracefile import write_trace
from hwmon.detectors.memory import DETECTOR
from hwmon.evaluation import evaluate
from hwmon.scanning import Scanned, scan
from hwmon.sim.simulator import simulate
from hwmon.tuning import tune
from tests.app.dask_cluster import running_cluster
from tests.support import hwmon

DEVIANT = ["anonymous_code", "sweep"]


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (name, count) in enumerate({"benign": 12, **dict.fromkeys(DEVIANT, 3)}.items()):
        (tmp_path / name).mkdir()
        for run in range(count):
            trace = simulate(1, 100 * number + run, 20_000, name if name in DEVIANT else None)
            write_trace(tmp_path / name / f"{run}.hwt", trace)


def test_eval_and_tune(traces, tmp_path):
    found = evaluate("benign", DEVIANT, folds=3, jobs=1)
    assert "benign examples only" in found.method
    flagged = {family.name: family.flagged for family in found.result.families}
    assert flagged == {"benign": 0, "anonymous_code": 3, "sweep": 3}
    assert found.result.time_to_verdict.runs == 6
    with running_cluster(tmp_path / "dask", count=1) as (address, _):  # whose worker stands elsewhere
        assert evaluate("benign", DEVIANT, folds=3, cluster=address).result == found.result
    space = {"false_alerts_per_day": [0.01, 1]}
    tuning = tune(space, "benign", DEVIANT, folds=2, state="state", jobs=1)
    assert [trial.status for trial in tuning.trials] == ["complete"] * 2
    assert tuning.evaluation.result.metrics.recall.value == 1


def test_scan(traces, tmp_path):
    api.train([f"benign/{run}.hwt" for run in range(5)]).save(tmp_path / "model")
    (tmp_path / "sweep/1.hwt").write_bytes((tmp_path / "sweep/1.hwt").read_bytes()[:100])
    results = list(scan("model", ["benign/9.hwt", "sweep"], jobs=1))
    verdicts = {each.input: each.verdict for each in results if isinstance(each, Scanned)}
    assert list(verdicts) == ["benign/9.hwt", "sweep/0.hwt", "sweep/2.hwt"] and len(results) == 4
    assert verdicts.pop("benign/9.hwt") == Verdict.BENIGN and all(each.flagged for each in verdicts.values())
    write_trace(tmp_path / "stranger.hwt", simulate(2, 1, 5000))
    with (tmp_path / "stranger.hwt").open("rb") as stream:
        assert "unprofiled" in hwmon("scan", "-m", "model", "/dev/stdin", stdin=stream, status=3).stdout


def test_loading_traces_leaves_none_open(traces):
    before = psutil.Process().num_fds()
    gc.disable()
    try:
        loaded = DETECTOR.load([Path("benign")], api.read_options(None, None, 1))
        assert len(loaded.examples) == 12 and psutil.Process().num_fds() <= before
    finally:
        gc.enable()
