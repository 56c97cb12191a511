import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

from hwmon import checks
from hwmon.collectors import selftest
from hwmon.collectors.perf import access
from hwmon.collectors.perf.access import CAP_PERFMON, CAP_SYS_ADMIN, Standing
from hwmon.collectors.perf.pmu import DEVICES
from hwmon.collectors.schema import Access, new_events
from hwmon.errors import HostError
from tests.support import HWMON, ROOT, compile_c, hwmon, records, require, require_root, require_tool

# Imports come first, as Python itself may lie in root's home.
AS_NOBODY = """
import json, os, psutil, resource
from hwmon import checks
from hwmon.commands.doctor import command
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
os.setuid(65534)
command(json=True)
"""
# As a container's default profile does.
FILTER = r"""
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **arguments) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {4, rules};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) || execv(arguments[1], arguments + 1);
}
"""


def findings(result):
    return {found["name"]: found for found in records(result, "check")}


def test_root_can_sample_everything_and_the_self_test_passes():
    require_root()
    result = hwmon("doctor", "--json", "--self-test")
    found, (host,) = findings(result), records(result, "host")
    assert all(
        found[name]["ok"] for name in ("timer", "syscalls", "whole host", "kernel samples", "self-test timer")
    )
    assert all(check["fix"] for check in found.values() if not check["ok"])
    assert host["sources"][-1] == "timer"
    assert platform.machine() != "x86_64" or re.search(
        r"\d\d+ reads .* 0 wrong", found["self-test timer"]["detail"]
    )


def test_an_ordinary_user_is_told_each_remedy():
    require_root()
    require(access.setting("perf_event_paranoid") == 2, "needs perf_event_paranoid to be 2")
    result = subprocess.run([sys.executable, "-c", AS_NOBODY], capture_output=True, text=True, cwd=ROOT)
    found = findings(result)
    assert found["timer"]["ok"]
    assert found["page faults"]["ok"]
    assert "perf_event_paranoid=1" in found["kernel samples"]["fix"]
    assert "perf_event_paranoid=0" in found["whole host"]["fix"]
    assert found["syscalls"]["fix"] == "Run as root."
    assert re.search(r"`ulimit -l \d+`", found["locked memory"]["fix"])


def run_under(*wrapper):
    command = [*wrapper, *HWMON, "doctor", "--json"]
    return subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )


def test_a_seccomp_filter_is_named(tmp_path):
    result = run_under(compile_c(FILTER, tmp_path / "filtered"))
    assert (result.returncode, records(result, "host")[0]["source"]) == (1, None)
    assert "seccomp" in findings(result)["timer"]["detail"]
    assert "--cap-add" in findings(result)["timer"]["fix"]


def test_root_of_a_user_namespace_is_not_told_to_become_root_alone():
    require_root()
    require_tool("unshare")
    require(access.setting("perf_event_paranoid") == 2, "needs perf_event_paranoid to be 2")
    assert "perf_event_paranoid=0" in findings(run_under("unshare", "-r"))["whole host"]["fix"]


@pytest.mark.parametrize(
    ("here", "needed", "words"),
    [
        (Standing(None), 2, ["CONFIG_PERF_EVENTS"]),
        (Standing(-1), 0, None),
        (Standing(0), 0, None),
        (Standing(1), 0, ["is 1", "CAP_PERFMON", "paranoid=0"]),
        (Standing(2), 2, None),
        (Standing(2), 1, ["is 2", "CAP_PERFMON", "paranoid=1"]),
        (Standing(2, CAP_PERFMON), 0, None),
        (Standing(3, CAP_PERFMON), 2, ["is 3", "CAP_SYS_ADMIN", "paranoid=2"]),
        (Standing(4), 2, ["is 4", "CAP_SYS_ADMIN", "paranoid=2"]),
        (Standing(4, CAP_SYS_ADMIN), 0, None),
        (Standing(2, 0, True), 2, ["seccomp", "--cap-add PERFMON"]),
        (Standing(4, 0, True), 2, ["seccomp", "--cap-add SYS_ADMIN", "paranoid=2"]),
    ],
)
def test_the_remedy_for_each_level(here, needed, words):
    found = access.obstacle(needed, here)
    assert found is None if words is None else all(word in " ".join(found) for word in words)


def test_a_source_asked_for_by_name_never_falls_back(tmp_path):
    missing = "pebs" if (DEVICES / "ibs_op").exists() else "ibs"
    result = hwmon("record", "-o", tmp_path / "trace", "--source", missing, "--", "true", status=2)
    assert f"no {missing.upper()}" in result.stderr
    assert not (tmp_path / "trace").exists()


def test_a_missing_program_names_its_package():
    found = checks.finding("x", checks.program("no-such-program", "its-package", "tests"))
    assert (found.ok, found.fix) == (False, "Run `sudo apt-get install its-package`.")


@pytest.mark.parametrize(
    ("offset", "direction", "count"),
    [(selftest.READ_AT + 1, Access.READ, 1), (selftest.READ_AT, Access.WRITE, 1), (0, Access.READ, 0)],
    ids=["one byte off", "wrong direction", "no stores"],
)
def test_the_self_test_can_fail(offset, direction, count):
    start = 1 << 20
    rows = [(selftest.READ_AT, Access.READ)] * 50 + [(selftest.WRITE_AT, Access.WRITE)] * 50 * count
    offsets, directions = np.array(rows + [(offset, direction)] * count).T
    found = selftest.tally(new_events(len(offsets), address=start + offsets, access=directions), start, 0)
    assert found == (50, 50 * count, count, 0)
    with pytest.raises(HostError):
        selftest.judge(found, has_stores=True, has_levels=False)


def test_the_self_test_runs_again_where_samples_are_few(monkeypatch):
    counts = iter([(39, 7, 0, 0), (41, 6, 0, 0)])
    monkeypatch.setattr(selftest, "_sample_once", lambda _: selftest.Tally(*next(counts)))
    assert selftest.check_addresses("timer").startswith("80 reads and 13 writes")
