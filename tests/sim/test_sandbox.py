"""Real guests, running harmless programs."""

import os
import select
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import hwmon as api
from hwmon import jit
from hwmon.collectors import linux
from hwmon.collectors.schema import Kind, Region
from hwmon.errors import HostError, InputError
from hwmon.sandboxing import sandbox
from hwmon.sim import scenarios
from hwmon.sim.sandbox import machine, runs
from hwmon.sim.sandbox.tools import find_tools
from tests.programs import Recorded, build, started
from tests.support import HWMON, ROOT, hwmon, records, require

PATIENT = {"seconds": 800, "kvm": False}
PROGRAM = r"""
WALK(walk)
static char table[1 << 12];
int main(int argc, char **argv) {
    FOR(0.2) walk(table, sizeof table);
    switch (argc > 1 ? argv[1][0] : 0) {
    case 'c': return *(volatile int *)0;
    case 'f': for (;;) write(1, table, sizeof table);
    case 's': for (;;) getppid();
    case 'h': sleep(2), write(1, "waiting\n", 8), sleep(900); break;
    case 'd': if (!fork()) { usleep(50000); FOR(0.1) walk(table, sizeof table); puts("late"); }
    }
    return 0;
}
"""


@pytest.fixture(scope="module", autouse=True)
def tools():
    try:
        return find_tools()
    except HostError as error:
        require(False, str(error))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("guest"), PROGRAM)


def test_a_loops_samples_spread_and_have_addresses(program, tmp_path):
    result = sandbox(tmp_path / "trace", [program], **PATIENT)
    assert (result.status, result.ending, result.notes) == (0, "", [])
    recorded = Recorded(tmp_path / "trace")
    assert recorded.trace.header.source == "emulated"
    _, counts = np.unique(recorded.where(function="walk").ip, return_counts=True)
    assert len(counts) >= 5 and counts.max() < counts.sum() / 2
    assert recorded.share_in(Region.OWN_DATA, "walk") > 0.95
    assert recorded.where(Kind.SYSCALL).size and recorded.where(Kind.FAULT).size
    assert api.inspect(tmp_path / "trace").images == 1
    (image,) = recorded.where(Kind.START).image
    assert recorded.catalog.modules[recorded.catalog.images[image].module].path == str(program)


def test_a_deviant_run_is_flagged_and_its_twin_is_not(tmp_path):
    scenario = scenarios.build("memory_sweep", tmp_path)

    def run(seed, variant=None, **options):
        env = scenario.environment(seed, variant, share=0.3, seconds=1)
        return sandbox(tmp_path / f"run-{seed}", [scenario.program], env=env, **PATIENT, **options)

    for seed in range(4):
        assert run(seed).status == 0
    model = api.train(sorted(tmp_path.glob("run-*")), jobs=1)
    assert [each.verdict for each in run(10, model=model).judgements] == ["benign"]
    model.save(tmp_path / "model")
    settings = [f"--env={name}={value}" for name, value in scenario.environment(10, "code", 0.3).items()]
    options = ["--no-kvm", "--seconds=800", "--json", "--model", tmp_path / "model", *settings]
    result = hwmon("sandbox", "-o", tmp_path / "deviant", *options, "--", scenario.program, status=1)
    (verdict,) = records(result, "verdict")
    assert "search" in [function["name"] for function in verdict["functions"]]

    for trace, is_flagged in ((tmp_path / "run-10", False), (tmp_path / "deviant", True)):
        assert [each.verdict.flagged for each in api.replay(model, trace)] == [is_flagged]
        assert [each.verdict.flagged for each in api.scan(model, [trace])] == [is_flagged]
        assert [each.flagged for each in api.report(trace, tmp_path / "page.html", model).verdicts] == [
            is_flagged
        ]


def test_the_guest_is_fresh_and_sees_only_its_copies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("marker").write_text("host")
    Path("it's named").write_text("sent\n")
    script = "ls; ls /sys/class/net; id -u; cat it*; echo changed >it\\'s\\ named; touch left /tmp/left"
    script = f"test -e /tmp/left && echo stale; {script}; echo odd >/dev/stderr; exit 3"
    for _ in range(2):
        result = sandbox("trace", ["sh", "-c", script], files=["it's named"], **PATIENT)
        assert result.stdout == b"it's named\nlo\n1000\nsent\n"
        assert (result.status, result.stderr) == (3, b"odd\n")
    assert not result.booted
    assert Path("it's named").read_text() == "sent\n" and not Path("left").exists()


def test_the_guest_has_no_network_card_and_no_disk(tmp_path):
    """A card would not show as an interface, as the guest has no driver for one."""
    result = sandbox(
        tmp_path / "trace", ["sh", "-c", "ls /sys/block; cat /sys/bus/pci/devices/*/class"], **PATIENT
    )
    classes = {line[:6] for line in bytes(result.stdout).split()}
    assert b"0x0780" in classes  # the serial ports
    assert classes <= {b"0x0780", b"0x0600", b"0x0601", b"0x0680", b"0x0101"}  # and the chipset


def test_a_file_that_was_not_named_is_pointed_out(tmp_path):
    (tmp_path / "marker").write_text("host")
    result = sandbox(tmp_path / "trace", ["cat", tmp_path / "marker"], **PATIENT)
    assert result.status == 1 and not result.stdout and "marker; --file" in result.notes[-1]


def test_libraries_that_no_header_names_come_too(tmp_path):
    preloaded = build(tmp_path, "int getpid() { return 7; }", "-shared", "-fPIC", name="libseven.so")
    program = build(tmp_path, 'int main() { printf("%d", getpid()); pthread_exit(0); }')
    result = sandbox(tmp_path / "trace", [program], env={"LD_PRELOAD": str(preloaded)}, **PATIENT)
    assert (result.status, result.stdout, result.stderr) == (0, b"7", b"")


def test_it_emulates_where_kvm_does_not_work(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "may_use_kvm", lambda: True)
    monkeypatch.setattr(machine, "_KVM", tmp_path)
    monkeypatch.setattr(machine, "_ACCELERATED", ("-accel", "absent"))
    result = sandbox(tmp_path / "trace", ["echo", "once"], seconds=800)
    assert (result.source, result.stdout) == ("emulated", b"once\n")
    assert "KVM does not work" in result.notes[0] and "absent" in result.notes[0]


def test_a_path_in_the_guest_opens_nothing_on_the_host(program, tmp_path):
    """The guest runs its own file at a path where the host has a program that was not sent."""
    other = build(tmp_path, "int main() {}", name="other")
    (tmp_path / "anchor").touch()
    script = f"! mv {program} /tmp/moved && cp {program} {other} && chmod 111 {other} && exec {other}"
    result = sandbox(
        tmp_path / "trace", ["sh", "-c", script], files=[program, tmp_path / "anchor"], **PATIENT
    )
    assert result.status == 0
    recorded = Recorded(tmp_path / "trace")
    assert [module.digest for module in recorded.catalog.modules if module.path == str(other)] == [""]
    assert recorded.where().size > 150


@pytest.mark.parametrize(
    ("mode", "limits", "status", "words"),
    [
        ("crash", {}, 128 + signal.SIGSEGV, "SIGSEGV"),
        ("flood", {"max_output": 0.25}, 124, "its output passed 0.25 MiB"),
        ("syscalls", {"max_trace": 1}, 124, "its recording passed 1 MiB"),
    ],
)
def test_a_wild_program_ends_with_a_message_and_its_trace(program, tmp_path, mode, limits, status, words):
    result = sandbox(tmp_path / "trace", [program, mode], **PATIENT, **limits)
    assert result.status == status and words in result.ending
    assert len(result.stdout) == limits.get("max_output", 0) * 2**20
    recorded = Recorded(tmp_path / "trace")
    assert recorded.where(function="walk").size > 100 and result.ending in recorded.trace.notes


def test_a_hanging_program_is_stopped(tmp_path):
    command = ["sandbox", "-o", tmp_path / "trace", "--no-kvm", "--seconds=6", "--"]
    result = hwmon(*command, "sh", "-c", r"printf 'benign\033[2J\n'; exec sleep 900", status=124)
    assert "still running after 6 s" in result.stderr
    assert not result.stdout and "hwmon: stdout| benign\\x1b[2J\n" in result.stderr
    assert Recorded(tmp_path / "trace").where(Kind.SYSCALL).size


def test_a_child_is_followed_after_its_parent_ends(program, tmp_path):
    assert sandbox(tmp_path / "trace", [program, "detach"], **PATIENT).stdout == b"late\n"
    assert len(set(Recorded(tmp_path / "trace").where(function="walk").image)) == 2


def test_a_program_that_cannot_start_leaves_no_trace(tmp_path):
    broken = build(tmp_path, "int main() {}", "-c")
    with pytest.raises(InputError, match="neither a program nor a library"):
        sandbox(tmp_path / "trace", [broken], **PATIENT)
    assert not (tmp_path / "trace").exists()


def qemu_of(process):
    while not (found := [each for each in psutil.Process(process.pid).children() if "qemu" in each.name()]):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
    return found[0]


@pytest.mark.parametrize(("victim", "words"), [("hwmon", "got SIGINT"), ("qemu", "broke off: QEMU ended")])
def test_an_interrupted_run_keeps_its_trace(program, tmp_path, monkeypatch, victim, words):
    def strike_once_it_waits(guest, name, events):
        before = guest.received["stdout"]
        serve(guest, name, events)
        if guest.received["stdout"] > before == 0:
            if victim == "hwmon":
                signal.raise_signal(signal.SIGINT)
            else:
                next(each for each in psutil.Process().children() if "qemu" in each.name()).kill()

    serve = machine.Machine._serve
    monkeypatch.setattr(machine.Machine, "_serve", strike_once_it_waits)
    result = sandbox(tmp_path / "trace", [program, "hang"], **PATIENT)
    assert result.status == 124 and words in result.ending
    assert Recorded(tmp_path / "trace").where(function="walk").size > 100


def test_qemu_is_confined_and_dies_with_hwmon(program, tmp_path):
    command = ["sandbox", "-o", tmp_path / "trace", "--no-kvm", "--seconds=800", "--", program, "hang"]
    sandbox(tmp_path / "first", ["true"], **PATIENT)  # so that the only QEMU is the one that runs the job
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with started(*HWMON, *command, env=env) as process:
        qemu = qemu_of(process)
        handle = linux.pidfd_open(qemu.pid)
        while "Seccomp:\t2" not in (status := Path(f"/proc/{qemu.pid}/status").read_text()):
            assert not select.select([handle], [], [], 0.05)[0]
        assert "NoNewPrivs:\t1" in status and 0 not in (*qemu.uids(), *qemu.gids())
        process.kill()
        assert select.select([handle], [], [], 60)[0]
        os.close(handle)


def test_a_damaged_snapshot_is_taken_again(tmp_path, monkeypatch):
    sandbox(tmp_path / "trace", ["true"], **PATIENT)
    (tmp_path / "snapshots").mkdir()
    for kept in (jit.cache_root() / "snapshots").glob("[!.]*"):
        with kept.open("rb") as file:
            (tmp_path / "snapshots" / kept.name).write_bytes(file.read(1 << 20))
    monkeypatch.setattr(runs, "jit", SimpleNamespace(cache_root=lambda: tmp_path))
    result = sandbox(tmp_path / "trace", ["echo", "again"], **PATIENT)
    assert (result.booted, result.stdout) == (True, b"again\n")


# As a library does, it uses a vector instruction only if the processor offers that.
GATHERS = r"""
int main(void) {
    long table[] = {10, 11, 12, 13}, places[] = {3, 2, 1, 0}, got[4];
    if (!__builtin_cpu_supports("avx2")) for (int i = 0; i < 4; i++) got[i] = table[places[i]];
    else __asm__("vmovdqu (%1), %%ymm4; vpcmpeqd %%ymm1, %%ymm1, %%ymm1;"
                 "vpgatherqq %%ymm1, (%0, %%ymm4, 8), %%ymm0; vmovdqu %%ymm0, (%2)"
                 : : "r"(table), "r"(places), "r"(got) : "xmm0", "xmm1", "xmm4", "memory");
    printf("%ld %ld %ld %ld", got[0], got[1], got[2], got[3]);
    return 0;
}
"""


def test_a_program_computes_in_a_guest_what_it_does_on_the_host(tmp_path):
    program = build(tmp_path, GATHERS)
    result = sandbox(tmp_path / "trace", [program], **PATIENT)
    assert result.stdout == subprocess.check_output(program) == b"13 12 11 10"
