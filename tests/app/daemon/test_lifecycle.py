"""Learning, alerts, changes and `hwmon baseline`, on one running daemon."""

import json
import os
import socket
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import hwmon as api
from hwmon.daemon import control, protocol
from hwmon.daemon.protocol import Request
from tests.daemons import own_daemon, until
from tests.guarded import FROM_MEMFD, GROWING, library, package, service
from tests.programs import build
from tests.support import hwmon, records


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    with own_daemon(folder) as daemon:
        yield daemon.start(trust={"dpkg": folder / "dpkg", "containers": folder})
        daemon.stop()


@pytest.fixture
def public():
    """A folder whose programs any user can run."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def baseline(daemon, *arguments, **options):
    return hwmon("baseline", *arguments, "--state-dir", daemon.state, **options)


def is_flagged(daemon, *argv, **options):
    before = daemon.flagged()
    daemon.run(*argv, **options)
    return daemon.flagged() > before


def bundle_of(alert):
    until(Path(alert["bundle"]).exists)
    return Path(alert["bundle"])


def test_a_sudden_appetite_for_memory_is_seen_in_thinned_faults(daemon, tmp_path):
    program = build(tmp_path, GROWING)
    daemon.learn(program)
    assert not is_flagged(daemon, program)
    pid = daemon.run(program, 0.5)
    alert = until(lambda: daemon.alerts(pid))[0]
    assert "growth" in alert["evidence"]
    bundle = bundle_of(alert)
    assert "growth" in api.replay(bundle / "baseline.model", bundle / "trace.hwt")[0].evidence


def test_a_program_is_learned_guarded_and_corrected(daemon, tmp_path):
    program = service(tmp_path)
    daemon.learn(program)
    assert until(lambda: daemon.notices("monitoring", program))
    assert not is_flagged(daemon, program)

    pid = daemon.run(program, 0.5, 50)
    alert = until(lambda: daemon.alerts(pid))[0]
    assert alert["functions"][0]["name"] == "checksum"
    assert "libc" in alert["functions"][0]["reason"]
    assert alert["build_id"] and alert["model_id"] and alert["uid"] == 0
    bundle = bundle_of(alert)
    replayed = hwmon("replay", "--json", "--model", bundle / "baseline.model", bundle / "trace.hwt", status=1)
    (verdict,) = records(replayed, "verdict")
    assert (verdict["pid"], verdict["verdict"]) == (pid, alert["verdict"])
    assert verdict["functions"][0]["name"] == "checksum"
    assert all(not path.stat().st_mode & 0o077 for path in (daemon.state, *daemon.state.rglob("*")))

    assert "normal" in baseline(daemon, "accept", alert["id"]).stdout
    assert not is_flagged(daemon, program, 0.4, 50)
    (shown,) = records(baseline(daemon, "show", "--json", program), "baseline")
    assert (shown["generations"], shown["accepted"]) == ([1, 2], 1)
    baseline(daemon, "rollback", shown["id"][:6])
    assert is_flagged(daemon, program, 0.4, 50)

    baseline(daemon, "freeze", program)
    assert "is frozen" in baseline(daemon, "accept", bundle, status=2).stderr
    assert "frozen" in baseline(daemon, "list", program).stdout
    daemon.client.ask(Request("thaw", (str(program),)), list[str])
    assert daemon.states(program) == ["monitoring"]
    baseline(daemon, "forget", program)
    assert not daemon.baselines(program)
    assert not list(daemon.state.glob(f"baselines/{shown['id']}*"))
    assert "there is no baseline" in baseline(daemon, "show", program, status=2).stderr


def test_a_bundle_resumes_evidence_that_is_older_than_its_events(daemon, tmp_path):
    source = r"""
    #include <sys/socket.h>
    WALK(work) static char table[4096];
    int main(int argc, char **argv) {
        fclose(fopen("/dev/null", "r"));
        if (argc > 1) close(socket(AF_UNIX, SOCK_STREAM, 0));
        FOR(0.3) work(table, 4096);
        if (argc > 1) sleep(2), setuid(getuid()), sleep(1);
        return 0;
    }"""
    daemon.learn(program := build(tmp_path, source))
    escalations = daemon.catch_up().escalations
    pid = daemon.run(program, "odd")
    alert = until(lambda: daemon.alerts(pid))[0]
    assert daemon.catch_up().escalations == escalations + 1
    bundle = bundle_of(alert)
    model = api.load_model(bundle / "baseline.model")
    (replayed,) = api.replay(model, bundle / "trace.hwt")
    assert replayed.score == pytest.approx(alert["score"], abs=0.01)
    del model.meta["resume"]
    assert not api.replay(model, bundle / "trace.hwt")[0].verdict.flagged


def test_flagged_activity_is_never_learned(daemon, tmp_path):
    daemon.reload(learning={"settle_seconds": 600})
    daemon.learn(program := service(tmp_path))
    learned = daemon.baselines(program)[0].progress.samples
    until(lambda: daemon.run(program) and daemon.baselines(program)[0].progress.samples > learned)
    assert [is_flagged(daemon, program, 0.4, 50) for _ in range(4)] == [True] * 4
    daemon.reload(trust={"dpkg": daemon.folder / "dpkg", "containers": daemon.folder})


def test_units_and_users_have_baselines_of_their_own(daemon, public):
    program = service(public)
    daemon.learn(program, within="web.service")
    for place in ({"within": "jobs.service"}, {"within": "web.service", "user": 4242}):
        assert not is_flagged(daemon, program, 0.4, 50, **place)
    found = {(b.program.unit, b.program.uid): b.progress.state for b in daemon.baselines(program)}
    assert found == {
        ("web.service", 0): "monitoring",
        ("jobs.service", 0): "learning",
        ("web.service", 4242): "learning",
    }
    assert is_flagged(daemon, program, 0.4, 50, within="web.service/named/by/itself.service")


def test_a_brief_child_that_changed_user_does_not_count_for_its_parents(daemon, public):
    source = r"""int main(int argc, char **argv) {
        FOR(0.02); usleep(400000);
        for (int i = 0; i < 20; i++) {
            if (!fork()) _exit(i % 2 && setuid(4242) ? 1 : execl(argv[1 + i % 2], "", "0", NULL));
            wait(0);
        }
        return 0;
    }"""
    own, others = service(public, name="own"), service(public, name="others")
    daemon.run(build(public, source), own, others)
    daemon.catch_up()
    assert {b.program.uid for b in daemon.baselines(own)} == {0}
    assert {b.program.uid for b in daemon.baselines(others)} <= {4242}


def test_a_clear_sign_counts_without_a_baseline_until_it_is_accepted(daemon, tmp_path):
    program = build(tmp_path, FROM_MEMFD)
    process = daemon.spawn(program, 60)
    (alert,) = until(lambda: daemon.alerts(process.pid))
    assert alert["verdict"] == "malicious" and "memfd" in alert["functions"][0]["reason"]
    assert str(program) in (bundle_of(alert) / "maps.txt").read_text()
    assert is_flagged(daemon, program, 1)
    assert len([each for each in daemon.alerts() if each["exe"] == str(program)]) == 1  # folded
    assert daemon.baselines(program)[0].progress.samples == 0
    (row,) = [row for row in daemon.client.overview().processes if row.pid == process.pid and not row.ended]
    assert daemon.client.detail(row.image).process.verdict == "malicious"
    assert "normal" in daemon.client.accept(row.image)
    assert not is_flagged(daemon, program, 1)
    process.kill()


def test_a_changed_program_is_relearned_only_if_someone_vouches(daemon, tmp_path):
    daemon.learn(program := service(tmp_path))
    package(daemon.folder / "dpkg", service(tmp_path, 2))
    daemon.run(program)
    assert "the package sample" in until(lambda: daemon.notices("relearning", program))[0]["message"]
    assert daemon.states(program) == ["monitoring", "learning"]

    service(tmp_path, 3)
    for _ in range(3):
        daemon.run(program)
    (notice,) = until(lambda: daemon.notices("unvouched-change", program))
    held = daemon.baselines(program)[-1]
    assert (held.progress.state, held.progress.samples, notice["warning"]) == ("held", 0, True)
    baseline(daemon, "accept", held.id)
    assert daemon.states(program)[-1] == "learning"


def test_libraries_are_weighed_by_who_put_them_there(daemon, tmp_path):
    def preloading(*files):
        return ["env", f"LD_PRELOAD={':'.join(map(str, files))}"]

    extra = library(tmp_path)
    program = service(tmp_path, 1, f"-Wl,--no-as-needed,{extra}")
    daemon.learn(program)
    package(daemon.folder / "dpkg", plugin := library(tmp_path, 7, "libplugin.so"), "plugin")
    assert not is_flagged(daemon, *preloading(plugin), program)
    assert is_flagged(daemon, *preloading(library(tmp_path, 8, "libstranger.so")), program)

    library(tmp_path, 2)
    daemon.run(program)
    assert "libextra.so" in until(lambda: daemon.notices("unvouched-change", program))[0]["message"]
    assert daemon.states(program) == ["monitoring"]
    package(daemon.folder / "dpkg", library(tmp_path, 3))
    daemon.run(program)
    until(lambda: daemon.notices("relearning", program))
    (relearning,) = daemon.baselines(program)
    assert (relearning.progress.state, relearning.generation) == ("learning", 2)
    assert (daemon.state / f"baselines/{relearning.id}.1.model").exists()


def test_a_new_image_vouches_for_its_files_and_a_running_container_does_not(daemon, tmp_path):
    def container(digit, version):
        time.sleep(0.02)  # file times are coarse
        folder = daemon.folder / "var/lib/docker/containers" / (digit * 64)
        folder.mkdir(parents=True)
        config = {"Image": f"sha256:{version}", "Config": {"Image": f"registry:5000/shop:{version}"}}
        (folder / "config.v2.json").write_text(json.dumps(config))
        time.sleep(0.02)
        return f"docker-{digit * 64}.scope"

    program = service(tmp_path)
    daemon.learn(program, within=container("a", 1))
    assert is_flagged(daemon, program, 0.4, 50, within=container("b", 1))
    service(tmp_path, 2)
    daemon.run(program, within=(newer := container("c", 2)))
    assert (
        "the image registry:5000/shop" in until(lambda: daemon.notices("relearning", program))[0]["message"]
    )
    service(tmp_path, 3)
    daemon.run(program, within=newer)
    until(lambda: daemon.notices("unvouched-change", program))


def test_a_service_that_was_learned_while_running_may_start_up(daemon, tmp_path):
    source = r"""
    #include <sys/personality.h>
    #include <sys/socket.h>
    WALK(work) static char table[4096];
    int main(int argc, char **argv) {
        personality(0xffffffff), close(socket(AF_UNIX, SOCK_STREAM, 0));
        puts("up"), fflush(stdout);
        FOR(atof(argv[1])) work(table, 4096);
        if (argc > 2) FOR(0.2) work((char *)stdin, 128);
        return 0;
    }"""
    program = build(tmp_path, source)
    with subprocess.Popen([program, "60"], stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        (daemon.cgroup / "cgroup.procs").write_text(str(running.pid))
        until(lambda: daemon.states(program) == ["monitoring"])
        running.kill()
    assert not is_flagged(daemon, program, 0.8)
    until(lambda: daemon.baselines(program)[0].progress.has_start)
    assert not is_flagged(daemon, program, 0.2)
    assert is_flagged(daemon, program, 0.1, "odd")


def test_drift_is_noticed_without_an_alert(daemon, tmp_path):
    source = r"""
    WALK(usual) WALK(newer) static char table[4096];
    int main(int argc, char **argv) {
        int round = 0;
        FOR(atof(argv[1])) (argc > 2 && round++ % 50 == 0 ? newer : usual)(table, 4096);
        return 0;
    }"""
    daemon.learn(program := build(tmp_path, source), 3)
    before = daemon.flagged()
    daemon.run(program, 3.5)
    assert not daemon.catch_up().drifting
    process = daemon.spawn(program, 60, "changed")
    assert "function" in until(lambda: daemon.notices("drift", program))[0]["message"]
    process.kill()
    assert daemon.baselines(program)[0].progress.drifting
    assert daemon.flagged() == before


def test_a_fleet_shares_baselines(daemon, tmp_path):
    daemon.learn(program := service(tmp_path))
    (learned,) = daemon.baselines(program)
    for name in ("one", "two"):
        baseline(daemon, "export", program, "-o", tmp_path / name)
    hwmon("baseline", "merge", tmp_path / "one", tmp_path / "two", "-o", tmp_path / "both")
    hwmon("baseline", "merge", tmp_path / "both", "--state-dir", tmp_path / "other-host")
    (copy,) = records(hwmon("baseline", "list", "--json", "--state-dir", tmp_path / "other-host"), "baseline")
    assert (copy["id"], copy["state"]) == (learned.id, "monitoring")
    assert copy["samples"] == 2 * learned.progress.samples

    baseline(daemon, "forget", program)
    baseline(daemon, "merge", tmp_path / "both")
    assert is_flagged(daemon, program, 0.4, 50)
    assert "not a hwmon model" in baseline(daemon, "merge", program, status=2).stderr


def test_stuck_and_garbled_clients_hold_up_nothing(daemon):
    links = [socket.socket(socket.AF_UNIX) for _ in range(control.MOST_CLIENTS + 8)]
    with protocol.address(daemon.state) as address:
        for link in links:
            link.connect(address)
    links[-1].sendall(os.urandom(100))
    links[-1].shutdown(socket.SHUT_WR)
    assert b"could not do that" in protocol.receive(links[-1])
    result = hwmon("status", "--json", "--state-dir", daemon.state)
    assert records(result, "status")[0]["pid"] == daemon.process.pid
    assert stat.S_IMODE((daemon.state / protocol.SOCKET).stat().st_mode) == 0o600
    for link in links:
        link.close()
