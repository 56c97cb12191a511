"""record, inspect, train, replay and run, as a user calls them."""

import inspect
import os
import signal
import subprocess
import sys
import time

import pyarrow as pa
import pytest

import hwmon as api
from hwmon.classifiers import modelfile
from hwmon.collectors import tracefile
from tests.programs import WORKER, build, started
from tests.support import HWMON, ROOT, compile_c, hwmon, records


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A folder with `program`, `model`, `benign/*`, `normal` and `deviant`."""
    folder = tmp_path_factory.mktemp("learned")
    program = build(folder, WORKER)
    (folder / "benign").mkdir()
    for name in ("benign/1", "benign/2", "benign/3", "normal"):
        api.record(folder / name, [program])
    hwmon("record", "-o", folder / "deviant", "--", program, "deviate")
    trained = hwmon("train", "-o", folder / "model", folder / "benign")
    assert "3 runs" in trained.stdout
    return folder


def test_inspect_counts_add_up(learned):
    (summary,) = records(hwmon("inspect", "--json", learned / "normal"), "summary")
    assert summary["format"] == "hwmon"
    assert summary["events"] == summary["samples"] + summary["faults"] + summary["syscalls"]
    assert summary["samples"] == sum(function["samples"] for function in summary["functions"])
    assert summary["accesses"] == summary["reads"] + summary["writes"] > 0.8 * summary["samples"]
    assert {function["name"] for function in summary["functions"][:2]} == {"checksum", "parse"}
    assert "checksum" in hwmon("inspect", learned / "normal").stdout


def test_replay_names_the_function_and_the_reason(learned):
    result = hwmon(
        "replay", "--model", learned / "model", "--json", learned / "normal", learned / "deviant", status=1
    )
    normal, deviant = records(result, "verdict")
    assert (normal["verdict"], normal["exe"]) == ("benign", str(learned / "program"))
    assert deviant["verdict"] in ("suspicious", "malicious")
    assert 0 <= normal["score"] < 0.5 <= deviant["score"] <= 1
    assert deviant["functions"][0]["name"] == "checksum"
    assert "libc.so.6's data; 0 of" in deviant["functions"][0]["reason"]


def test_exit_codes(learned, tmp_path):
    replay = ("replay", "--model", learned / "model")
    api.record(tmp_path / "other", ["true"])
    hwmon(*replay, learned / "normal", tmp_path / "other", status=0)
    hwmon(*replay, learned / "deviant", tmp_path / "missing", status=1)
    hwmon(*replay, learned / "normal", tmp_path / "missing", status=2)
    assert "unprofiled" in hwmon(*replay, tmp_path / "other", status=3).stdout
    hwmon("record", "-o", tmp_path / "trace", "sh", "-c", "exit 7", status=7)
    hwmon("record", "-o", tmp_path / "trace", "--", "sh", "-c", "kill -9 $$", status=137)
    hwmon("run", "--model", learned / "model", "--", "sh", "-c", "exit 7", status=7)


def test_workers_give_the_same_verdicts(learned):
    replay = ("replay", "--model", learned / "model", "--json", learned / "benign", learned / "deviant")
    assert hwmon(*replay, "--jobs", 2, status=1).stdout == hwmon(*replay, status=1).stdout


def test_run_and_replay_agree(learned, tmp_path):
    model, trace = ("--model", learned / "model", "--json"), tmp_path / "trace"
    live = hwmon("run", *model, "-o", trace, "--", learned / "program", "deviate", status=1)
    assert "ALERT" in live.stderr
    (replayed,) = records(hwmon("replay", *model, trace, status=1), "verdict")
    assert [{**each, "input": str(trace)} for each in records(live, "verdict")] == [replayed]


def test_the_alert_comes_while_the_program_runs(learned, tmp_path):
    """It would deviate for a minute, unless the alert ends it."""
    states = []

    def on_alert(judgement):
        states.append(judgement.verdict)
        os.kill(judgement.pid, signal.SIGKILL)

    program = build(tmp_path, WORKER.replace("FOR(0.3)", "FOR(half && argc > 1 ? 60 : 0.3)"))
    for run in range(2):
        api.record(tmp_path / f"run-{run}", [program])
    watched = api.run(api.train(sorted(tmp_path.glob("run-*"))), [program, "deviate"], on_alert=on_alert)
    assert (watched.flagged, watched.status, len(states)) == (True, 128 + signal.SIGKILL, 1)


def test_a_trace_replays_without_the_binaries_and_aslr_changes_nothing(learned, tmp_path):
    moved = tmp_path / "elsewhere"
    moved.write_bytes((learned / "program").read_bytes())
    moved.chmod(0o755)
    api.record(tmp_path / "trace", ["setarch", "-R", moved])
    moved.unlink()
    assert [each.verdict for each in api.replay(learned / "model", tmp_path / "trace")] == [
        "unprofiled",
        "benign",
    ]


def test_the_command_keeps_its_streams_and_gets_our_signals(tmp_path):
    assert hwmon("record", "-o", tmp_path / "trace", "--", "cat", input="hello").stdout == "hello"
    command = (*HWMON, "record", "-o", tmp_path / "ended", "--", "sh", "-c", "echo up; exec sleep 60")
    with started(*command, env={**os.environ, "PYTHONPATH": str(ROOT)}, stdout=subprocess.PIPE) as recorder:
        recorder.stdout.readline()
        while not (tmp_path / "ended").exists():
            time.sleep(0.02)
        recorder.terminate()
        assert recorder.wait() == 128 + signal.SIGTERM
    assert api.inspect(tmp_path / "ended").notes == []


def one_message(*arguments, **options):
    result = hwmon(*arguments, status=2, **options)
    assert result.stderr.count("hwmon: ") == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("kind", ["trace", "model"])
def test_bad_files_get_one_clear_message(learned, tmp_path, monkeypatch, kind):
    good = (learned / ("normal" if kind == "trace" else "model")).read_bytes()
    for name, content in {"empty": b"", "cut": good[:300], "foreign": b"\x89PNG\r\n" + bytes(99)}.items():
        (tmp_path / name).write_bytes(content)
    model, trace = api.load_model(learned / "model"), api.open_trace(learned / "normal")
    with monkeypatch.context() as patch:
        patch.setattr(modelfile, "VERSION", 99)
        patch.setattr(tracefile, "VERSION", 99)
        tracefile.write_trace(tmp_path / "newer", trace) if kind == "trace" else model.save(
            tmp_path / "newer"
        )
    causes = {
        "missing": "No such file",
        "empty": "empty",
        "cut": "cut short",
        "foreign": "not a",
        "newer": "Upgrade",
    }
    for name, cause in causes.items():
        files = (
            (learned / "model", tmp_path / name) if kind == "trace" else (tmp_path / name, learned / "normal")
        )
        message = one_message("replay", "--model", *files)
        assert str(tmp_path / name) in message
        assert cause in message.replace(str(tmp_path / name), "")


def test_a_failed_start_keeps_the_older_trace(tmp_path):
    (trace := tmp_path / "trace").write_text("precious")
    assert "no-such-program: command not found" in one_message("record", "-o", trace, "--", "no-such-program")
    assert "exactly one" in one_message("record", "-o", trace)
    assert "not a cgroup v2" in one_message("record", "-o", trace, "--cgroup", tmp_path)
    assert "no process" in one_message("record", "-o", trace, "-p", 2**22 + 1)
    assert "rate" in one_message("record", "-o", trace, "--rate", 0, "--", "true")
    assert "cannot write" in one_message("record", "-o", tmp_path / "no/folder", "--", "true")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(trace, "precious")]


NO_PERF = r"""
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int argc, char **argv) { /* as a container does it */
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps});
    return execv(argv[1], argv + 1);
}"""


def test_a_refused_perf_call_gives_the_fix_and_the_demo_goes_on(tmp_path):
    def confined(*arguments):
        command = [compile_c(NO_PERF, tmp_path / "confine"), *HWMON, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)

    refused = confined("record", "-o", tmp_path / "trace", "--", "true")
    assert refused.returncode == 2
    assert "seccomp" in refused.stderr
    assert "fix:" in refused.stderr
    demo = confined("demo")
    assert demo.returncode == 0
    assert all(words in demo.stdout for words in ("seccomp", "come with hwmon", "benign", "checksum"))


def test_the_demo_goes_on_without_a_compiler():
    demo = hwmon("demo", env={**os.environ, "PATH": "/nowhere", "PYTHONPATH": str(ROOT)})
    assert all(
        words in demo.stdout for words in ("need a C compiler", "come with hwmon", "benign", "checksum")
    )


def test_help_imports_nothing_heavy():
    code = "import sys, hwmon.cli; hwmon.cli.build_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert not {"numpy", "numba", "pyarrow", "rich", "msgspec"} & set(loaded)


def test_a_hostile_name_stays_text(learned, tmp_path):
    program = tmp_path / os.fsdecode(b"\x1b[31m[bold]\xff\n<b>")
    program.write_bytes((learned / "program").read_bytes())
    program.chmod(0o755)
    api.record(tmp_path / "trace", [program, "deviate"])
    replay = ("replay", "--model", learned / "model", tmp_path / "trace")
    for output in (
        hwmon("inspect", tmp_path / "trace"),
        hwmon(*replay, status=1),
        hwmon(*replay, "--json", status=1),
    ):
        assert "\x1b" not in output.stdout
        assert "[31m[bold]" in output.stdout


def test_any_arrow_reader_opens_a_trace(learned):
    table = pa.ipc.open_stream(learned / "normal").read_all()
    assert table["kind"].to_pylist().count(0) == api.inspect(learned / "normal").samples


def test_the_signatures_of_the_api_can_be_read():
    functions = filter(inspect.isfunction, (getattr(api, name) for name in api.__all__))
    signatures = {function.__name__: inspect.signature(function) for function in functions}
    assert "on_alert" in signatures["run"].parameters


def test_a_cgroup_that_is_closed_to_the_user_is_not_called_missing(tmp_path):
    (tmp_path / "closed").mkdir(0)
    powerless = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    command = [*powerless, *HWMON, "record", "-o", tmp_path / "trace", "--cgroup", tmp_path / "closed/group"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 2 and "Permission denied" in result.stderr and "closed/group" in result.stderr
