"""The graph detector, on real programs."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import hwmon as api
from hwmon.classifiers import neural
from hwmon.classifiers.graph.encoding import Vocabulary, encode
from hwmon.classifiers.graph.inference import answer
from hwmon.classifiers.graph.settings import Settings
from hwmon.classifiers.graph.training import views
from hwmon.collectors.graphs.programs import read_program
from tests.programs import build
from tests.support import ROOT, hwmon, records, require_root

pytest.importorskip("torch_geometric")

SOURCE = r"""
#include <sys/socket.h>
WALK(parse)
KEEP long extra(volatile long *data) {
#if ODD
    close(socket(AF_UNIX, SOCK_STREAM, 0));
    for (int i = 0; i < 100000; i++) data[8] += __builtin_bswap64(((volatile long *)stdin)[i & 7]);
#else
    for (int i = 0; i < 100000; i++) data[8] += data[i & 7];
#endif
    return 0;
}
int main(int argc, char **argv) {
    char *buffer = calloc(1, SIZE);
    FOR(0.1) parse(buffer, SIZE), extra((long *)buffer), getppid();
    if (argc > 1) syscall(SYS_mprotect, (long)main & -4096, 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
    if (argc > 1) madvise((void *)((long)main & -4096), 4096, MADV_WILLNEED);
    return 0;
}
"""
TRAIN = ["train", "--detector", "graph"]


def make(folder, odd, number):
    """A build of its own, and a run of it."""
    (folder / "programs").mkdir(exist_ok=True)
    flags = f"-DODD={odd}", f"-DSIZE={4096 << number % 7}", f"-O{'12s'[number % 3]}"
    program = build(folder / "programs", SOURCE, *flags, name=f"{odd}-{number}")
    trace = folder / ("odd" if odd else "plain") / str(number)
    trace.parent.mkdir(exist_ok=True)
    api.record(trace, [program], rate=2000)
    return program, trace


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_root()
    folder = tmp_path_factory.mktemp("graph")
    for number in range(24):
        make(folder, number % 2, number // 2)
    said = hwmon(*TRAIN, "-o", folder / "model", folder / "plain", "--malicious", folder / "odd").stderr
    assert all(line.startswith("hwmon: ") for line in said.splitlines()), said  # no library's warnings
    return folder


def test_it_judges_new_builds_by_either_side_or_both_without_pytorch(folder, tmp_path):
    inputs = [*make(tmp_path, 0, 12), *make(tmp_path, 1, 12)]
    script = "import sys; sys.modules['torch'] = None; from hwmon.cli import main; main()"
    command = [sys.executable, "-c", script, "scan", "--json", "--model", folder / "model", *inputs]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    scores = records(result, "score")
    assert [each["verdict"] == "malicious" for each in scores] == [False, False, True, True], result.stderr
    assert any(name in " ".join(scores[3]["reasons"]) for name in ("extra: ", "socket", "close"))
    shutil.rmtree(tmp_path / "programs")
    plain, odd = api.scan(folder / "model", inputs[1::2])
    assert (plain.verdict == "malicious", odd.verdict) == (False, "malicious")
    assert "without its executable" in odd.reasons[-1]


def test_numpy_computes_what_pytorch_does(folder):
    import torch

    from hwmon.classifiers.graph.network import Network

    programs = [read_program(folder / name / "0") for name in ("plain", "odd")]
    words = [Vocabulary.of(getattr(each, side) for each in programs) for side in ("static", "dynamic")]
    shown = [view for each in programs for view in views(encode(each, *words))]
    with neural.seeded(0), torch.no_grad():
        network = Network(*(len(each.tokens) for each in words), Settings())
        torch.nn.init.normal_(network.join.weight, std=0.2)
        network(shown)  # moves the batch norms' statistics
        expected = network.eval()(shown).numpy()
    weights = neural.weights(network) | {"usual": np.zeros((2, 2, Settings().hidden))}
    assert len(set(expected.tolist())) == 6
    assert [answer(weights, each).logit for each in shown] == pytest.approx(expected, abs=1e-4)


def test_benign_runs_alone_give_a_model(folder, tmp_path):
    model, program = api.train(folder / "plain", detector="graph", false_alarms=0.3), folder / "programs/0-0"
    api.record(tmp_path / "unlocking", [program, "unlock"], rate=2000)
    api.record(tmp_path / "stranger", ["gzip", "-c", shutil.which("bash")], stdout=subprocess.DEVNULL)
    normal, unlocking, stranger = api.scan(
        model, [folder / "plain/0", tmp_path / "unlocking", tmp_path / "stranger"]
    )
    assert [each.verdict for each in (normal, unlocking, stranger)] == ["benign", "suspicious", "unprofiled"]
    assert unlocking.reasons[0].startswith(("madvise(): unlike any benign run", "mprotect(): unlike"))


def test_a_seed_repeats(folder):
    ids = [api.train(folder / "plain", folder / "odd", "graph", epochs=2, seed=seed).id for seed in (1, 1, 2)]
    assert ids[0] == ids[1] != ids[2]


def test_eval_and_tune_take_traces(folder, tmp_path):
    data = ["--detector", "graph", "--json", "--folds", "2", folder / "plain", "--malicious", folder / "odd"]
    result = hwmon("eval", *data, "--set", "epochs=15")
    assert records(result, "evaluation")[0]["auc"] > 0.9
    (tmp_path / "space.toml").write_text("hidden = [8, 16]\nepochs = [2]")
    trials = records(
        hwmon("tune", "--space", tmp_path / "space.toml", "--grid", *data, cwd=tmp_path), "trial"
    )
    assert sorted(each["params"]["hidden"] for each in trials if each["score"] is not None) == [8, 16]


def test_it_gives_a_second_opinion(folder):
    (judged,) = api.replay([api.train(folder / "plain/0"), folder / "model"], folder / "odd/0")
    assert judged.verdict == "unprofiled"  # another build, so nothing makes it a suspect
    program, trace = folder / "programs/1-0", folder / "unlocking"
    api.record(trace, [program, "unlock"], rate=2000)
    (judged,) = api.replay([api.train(folder / "odd/0"), folder / "model"], trace)
    (opinion,) = judged.opinions
    assert (opinion.detector, opinion.verdict) == ("graph", "malicious") and opinion.part > 0


def test_what_cannot_be_learned_or_loaded(folder, tmp_path):
    result = hwmon(*TRAIN, "-o", tmp_path / "model", folder / "plain/0", status=2)
    assert "5 distinct runs" in result.stderr and not (tmp_path / "model").exists()
    model = api.load_model(folder / "model")
    model.arrays["network/fusion.weight"] = np.zeros((3, 3), np.float32)
    model.save(tmp_path / "broken")
    result = hwmon("scan", "--model", tmp_path / "broken", folder / "plain/0", status=2)
    assert "broken: the model is malformed" in result.stderr
