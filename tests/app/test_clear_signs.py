"""What counts against a program that has no baseline must never happen in an ordinary one."""

import subprocess
import sys

import pytest

import hwmon
from tests.daemons import own_daemon, until
from tests.programs import build
from tests.simulated import trained
from tests.support import require_root, require_tool

CALLBACK = "import ctypes; ctypes.CFUNCTYPE(None)(lambda: None)()"

ERLANG = ("erl", "-noshell", "-eval", "halt().")
# Its arguments: the memfd's name, and "shared" or "private" to map it; or else it runs its own copy there.
NAMED_MEMFD = r"""
#include <fcntl.h>
#include <sys/sendfile.h>
int main(int argc, char **argv) {
    if (argc == 1) return usleep(500000);
    int fd = memfd_create(argv[1], 0), sharing = *argv[2] == 's' ? MAP_SHARED : MAP_PRIVATE;
    if (sendfile(fd, open("/proc/self/exe", O_RDONLY), 0, 1 << 24) < 0) return 1;
    if (*argv[2] == 's' || *argv[2] == 'p') return mmap(0, 8192, PROT_EXEC, sharing, fd, 0) == MAP_FAILED;
    if (!strcmp(argv[2], "changed") && write(fd, "", 1) < 0) return 1;
    return fexecve(fd, (char *[]){"copy", 0}, environ);
}
"""
COPY = "runc_cloned:/proc/self/exe"


def flagged(*command):
    watched = hwmon.run(trained(), command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    assert watched.status == 0 and watched.judgements
    return [
        function.reason for each in watched.judgements if each.verdict.flagged for function in each.functions
    ]


@pytest.mark.parametrize(
    "command",
    [
        (sys.executable, "-c", "import numpy, scipy.linalg, pyarrow"),
        (sys.executable, "-c", "import numba; numba.njit(lambda: 1)()"),
        (sys.executable, "-c", CALLBACK),
        ("node", "-e", "for (let i = 0; i < 1e7; i++);"),
        ("java", "-version"),
        ("go", "version"),
        ("grep", "-P", "r.+t", "/etc/passwd"),
        ERLANG,
        ("sbcl", "--non-interactive"),
    ],
    ids=["wheels", "numba", "callback", "node", "java", "go", "pcre", "erlang", "lisp"],
)
def test_stock_programs_give_none(command):
    require_tool(command[0])
    assert flagged(*command) == []


@pytest.mark.parametrize("linking", ["-pie", "-no-pie", "-static", "-static-pie"])
def test_a_program_whose_first_segment_is_code_gives_one_only_by_unlocking_it(tmp_path, linking):
    source = """int main(int argc, char **argv) {
        return argc > 1 && mprotect((void *)((long)main & -4096), 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
    }"""
    program = build(tmp_path, source, linking, "-Wl,-z,noseparate-code")
    assert flagged(program) == []
    assert "code was made writable" in flagged(program, "unlock")[0]


@pytest.mark.parametrize(
    ("program", "memfd", "use", "is_sign"),
    [
        ("runtime", "doublemapper", "shared", False),
        ("runtime", "doublemapper", "private", True),
        ("runtime", "doublemapper", "run", True),
        ("runtime", "doublemapper2", "shared", True),
        ("runc", COPY, "run", False),
        ("runc", COPY, "changed", True),
        ("runc", COPY, "private", True),
        ("other", COPY, "run", True),
    ],
)
def test_a_memfds_name_alone_excuses_nothing(tmp_path, program, memfd, use, is_sign):
    reasons = flagged(build(tmp_path, NAMED_MEMFD, name=program), memfd, use)
    assert any(f"/memfd:{memfd}" in reason for reason in reasons) == bool(reasons) == is_sign


def test_a_container_runtime_may_run_its_own_copy():
    require_root()
    require_tool("crun")
    # Without the right to mount, it copies itself before it finds that there is no such container.
    command = ["setpriv", "--reuid=65534", "crun", "--root", "/nonexistent", "exec", "none", "true"]
    watched = hwmon.run(trained(), command, stderr=subprocess.DEVNULL)
    assert any(each.exe.startswith("/memfd:crun") for each in watched.judgements)
    assert not any(each.verdict.flagged for each in watched.judgements)


def test_a_daemon_that_finds_a_runtime_already_running_learns_it(tmp_path):
    require_tool("erl")
    loop = 'io:format("up~n"), (fun Loop() -> lists:sort(lists:seq(1, 999)), Loop() end)().'
    with own_daemon(tmp_path) as daemon:
        with daemon.spawn(*ERLANG[:-1], loop, stdout=subprocess.PIPE).stdout as output:
            assert output.readline() == b"up\n"
        daemon.start()
        until(
            lambda: any("beam" in each.program.path and each.progress.samples for each in daemon.baselines())
        )
        assert not any("memfd" in str(alert["functions"]) for alert in daemon.alerts())
