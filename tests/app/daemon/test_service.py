"""The daemon as a process: starts, stops, reloads, and surroundings that fail."""

import fcntl
import gc
import grp
import os
import random
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import hwmon as api
from hwmon.classifiers.modelfile import Model
from hwmon.collectors.perf import abi
from hwmon.collectors.perf.hotplug import CpuWatch
from hwmon.daemon import config
from hwmon.daemon.learning import Learner
from hwmon.daemon.protocol import Request
from hwmon.daemon.service import Daemon
from tests.daemons import until
from tests.guarded import FROM_MEMFD, GROWING, service
from tests.programs import build
from tests.support import hwmon, require_root, require_tool


def test_baselines_outlast_a_restart_and_one_daemon_holds_a_folder(unstarted, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        daemon = unstarted.start(env={"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "60000000"})
        assert [systemd.recv(999).partition(b"\n")[0] for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]
    daemon.learn(program := service(tmp_path))
    second = hwmon("daemon", "--cgroup", daemon.cgroup, "--state-dir", daemon.state, status=2)
    assert f"pid {daemon.process.pid}" in second.stderr
    daemon.stop()
    assert "no daemon is running" in hwmon("status", "--state-dir", daemon.state, status=2).stderr
    assert "monitoring" in hwmon("baseline", "list", program, "--state-dir", daemon.state).stdout
    daemon.start()
    daemon.run(program)
    assert not daemon.flagged()
    daemon.run(program, 0.4, 50)
    assert daemon.flagged()


def test_a_trained_model_works_at_another_rate_with_fewer_syscalls(unstarted, tmp_path):
    program = service(tmp_path)
    for run in range(3):
        api.record(tmp_path / f"{run}.hwt", [program, "0.3"], rate=4000)
    hwmon("train", "-o", tmp_path / "model", *tmp_path.glob("*.hwt"))
    daemon = unstarted.start("--model", tmp_path / "model", sampling={"rate": 199})
    daemon.run(program, 1)
    assert daemon.states(program) == ["monitoring"] and not daemon.flagged()
    pid = daemon.run(program, 1, 50)
    assert until(lambda: daemon.alerts(pid))[0]["model_id"] == Model.load(tmp_path / "model").id


def test_reload_exclusions_metrics_and_stopping(unstarted, tmp_path):
    daemon, program = unstarted.start(), build(tmp_path, FROM_MEMFD)
    group = next(group for group in grp.getgrall() if group.gr_gid)
    daemon.reload(
        exclude={"paths": [f"{tmp_path}/pro*"], "units": ["quiet*.service"]},
        metrics={"listen": "127.0.0.1:0"},
        control={"group": group.gr_name},
        sampling={"rate": 499},
    )
    copy = build(tmp_path, FROM_MEMFD, name="copy")
    daemon.run(program, 1)
    daemon.run(copy, 1, within="quiet-one.service")
    assert not daemon.flagged() and not daemon.baselines(program)
    control = (daemon.state / "control.sock").stat()
    assert (control.st_gid, control.st_mode & 0o777) == (group.gr_gid, 0o660)
    assert daemon.state.stat().st_mode & 0o777 == 0o710
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = f"http://{daemon.client.status().metrics}"
    assert "hwmon_sampling_rate_hertz 499" in opener.open(f"{address}/metrics").read().decode()
    assert opener.open(f"{address}/healthz").status == 200

    (notice,) = daemon.reload(sampling={"rte": 5})
    assert "unknown key `sampling.rte`" in notice["message"]
    assert "last reload failed" in hwmon("status", "--state-dir", daemon.state, status=1).stdout
    assert daemon.client.status().rate == 499

    notices = daemon.reload(alerts={"stop": "kill"}, sampling={"faults": False})
    assert "sampling.faults changes only at a restart" in notices[0]["message"]
    assert not daemon.client.status().problems
    assert daemon.spawn(program, 60).wait(30) == -signal.SIGKILL

    daemon.reload(exclude={"users": ["root"]})
    before = daemon.flagged()
    daemon.run(copy, 1)
    assert daemon.flagged() == before


def test_the_daemon_never_flags_itself(unstarted, tmp_path):
    enter = ["sh", "-c", 'echo 0 > "$0" && exec "$@"', unstarted.cgroup / "cgroup.procs"]
    daemon = unstarted.start(prefix=enter)
    daemon.learn(service(tmp_path))
    pid = daemon.run(build(tmp_path, FROM_MEMFD))  # an alert makes it load more libraries
    until(lambda: daemon.alerts(pid) and Path(daemon.alerts(pid)[0]["bundle"]).exists())
    assert daemon.flagged() == 1
    assert not [each for each in daemon.baselines() if "python" in each.program.path]
    assert daemon.process.pid not in [row.pid for row in daemon.client.overview().processes]


def test_in_a_pid_namespace_it_sees_only_that_namespace(unstarted, tmp_path):
    require_tool("unshare", "nsenter")
    program, alone = build(tmp_path, FROM_MEMFD), ["unshare", "--pid", "--fork", "--kill-child"]
    unstarted.launch(prefix=alone)
    assert unstarted.process.wait(600) == 2 and "another pid namespace" in unstarted.log.read_text()
    daemon = unstarted.start(prefix=[*alone, "--mount-proc"])
    daemon.run(program)
    assert not daemon.flagged() and daemon.client.status().pid == 1
    daemon.run("nsenter", f"--pid=/proc/{daemon.process.pid}/ns/pid_for_children", program, 1)
    (alert,) = until(daemon.alerts)
    assert alert["exe"] == str(program) and 1 < alert["pid"] < 100


def test_a_stalled_sink_and_a_full_disk_stop_nothing(unstarted, tmp_path):
    require_tool("unshare", "mount")
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m,mode=700 none "$0" && exec "$@"', disk]
    daemon, program = unstarted, build(tmp_path, FROM_MEMFD)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        hook = {
            "type": "webhook",
            "url": f"http://127.0.0.1:{deaf.getsockname()[1]}/",
            "timeout_seconds": 600,
        }
        spare = {"type": "file", "path": tmp_path / "spare.jsonl"}
        daemon.state = disk
        daemon.launch(prefix=mounted, alerts={"sinks": [hook, spare], "fold_seconds": 0})
        daemon.state = daemon.client.state_dir = Path(f"/proc/{daemon.process.pid}/root{disk}")
        until(daemon.answers, 900)
        with pytest.raises(OSError, match="No space"):
            (daemon.state / "filler").write_bytes(bytes(2 << 20))
        pid = daemon.run(program)
        until(lambda: f'"pid": {pid}' in (tmp_path / "spare.jsonl").read_text())
        until(lambda: sum("No space" in problem for problem in daemon.client.status().problems) == 2)
        daemon.learn(learned := service(tmp_path))

        (daemon.state / "filler").unlink()
        until(lambda: daemon.alerts(pid))
        daemon.reload(alerts={"sinks": [hook, spare]})
        until(lambda: list(daemon.state.glob(f"baselines/{daemon.baselines(learned)[0].id}.*")))
        until(lambda: not daemon.client.status().problems)
        assert not list(daemon.state.glob("b*/.hwmon-*"))
        daemon.stop()


def test_kill_9_at_random_moments_leaves_the_state_whole(unstarted, tmp_path):
    daemon, chance = unstarted.start(alerts={"fold_seconds": 0}), random.Random(7)
    daemon.learn(program := service(tmp_path))
    alarm, (learned,) = build(tmp_path, FROM_MEMFD), daemon.baselines(program)
    daemon.spawn("sh", "-c", 'while "$0"; do sleep 0.05; done', alarm)
    exported = daemon.client.ask(Request("export", (learned.id,)), dict)
    for _ in range(4):
        killer = subprocess.Popen(
            ["sh", "-c", f"sleep {chance.uniform(0.4, 1)}; kill -9 {daemon.process.pid}"]
        )
        merges = 0
        with pytest.raises(api.HostError):
            while True:  # each writes a generation
                daemon.client.ask(Request("merge", models=(exported,)), list[str])
                merges += 1
        killer.wait(), daemon.process.wait()
        for file in daemon.state.glob("baselines/*.model"):
            Model.load(file)
        for bundle in daemon.state.glob("bundles/2*"):
            assert api.replay(bundle / "baseline.model", bundle / "trace.hwt")[0].verdict.flagged
        before, (learned,) = learned, daemon.start(alerts={"fold_seconds": 0}).baselines(program)
        assert learned.generation - before.generation in (merges, merges + 1)
        assert learned.progress.state == "monitoring"
    assert daemon.records() and not daemon.notices("damaged")


def opening(flags):
    return rf"""
    #include <fcntl.h>
    int main(void) {{ FOR(60) for (int i = 0; i < 1000; i++) close(open("/dev/null", {flags})); }}"""


def test_the_governor_thins_opens_for_reading_until_they_calm_down(unstarted, tmp_path):
    daemon = unstarted.start(sampling={"rate": 99, "budget_percent": 10 / os.cpu_count()})
    flood = daemon.spawn(build(tmp_path, opening("O_RDONLY")))
    assert until(lambda: daemon.client.status().muted_syscalls, pause=0.5) == ["most opens for reading"]
    before = daemon.catch_up()
    assert daemon.catch_up().events["syscall"] > before.events["syscall"]
    assert "opens for reading" in daemon.notices("budget")[0]["message"]
    flood.kill()
    until(lambda: not daemon.client.status().muted_syscalls, pause=0.5)


def test_the_governor_sheds_a_flood_of_syscalls(unstarted, tmp_path):
    daemon = unstarted.start(sampling={"rate": 99, "budget_percent": 0.2 / os.cpu_count()})
    flood = daemon.spawn(build(tmp_path, opening("O_WRONLY")))
    assert until(lambda: daemon.client.status().muted_syscalls, pause=0.5) == ["openat"]
    before = daemon.catch_up()
    time.sleep(0.5)
    after = daemon.catch_up()
    assert flood.poll() is None and after.events["syscall"] == before.events["syscall"]
    assert "openat" in daemon.notices("budget")[0]["message"]
    flood.kill()
    daemon.run(build(tmp_path, FROM_MEMFD, name="alarm"))
    assert daemon.flagged() == 1


def test_the_governor_sheds_a_flood_of_page_faults_for_a_while(unstarted, tmp_path):
    daemon = unstarted.start(sampling={"rate": 19, "budget_percent": 0.2 / os.cpu_count()})
    flood = daemon.spawn(build(tmp_path, GROWING), 60)
    assert until(lambda: daemon.client.status().muted_syscalls, pause=0.5) == ["page faults"]
    before = daemon.catch_up().events["fault"]
    assert before == daemon.catch_up().events["fault"] > 0
    daemon.reload(sampling={"rate": 19})
    until(lambda: daemon.client.status().events["fault"] > before, pause=0.5)
    assert flood.poll() is None


def test_the_quota_takes_the_oldest_bundles(unstarted, tmp_path):
    daemon = unstarted.start(state={"quota_mib": 0.15}, alerts={"fold_seconds": 0})
    program = build(tmp_path, FROM_MEMFD)
    pids = [daemon.run(program) for _ in range(12) if daemon.catch_up()]
    last = until(lambda: daemon.alerts(pids[-1]))[0]
    until(Path(last["bundle"]).exists)
    assert not Path(daemon.alerts(pids[0])[0]["bundle"]).exists()
    daemon.stop()
    used = int(subprocess.check_output(["du", "-sB1", daemon.state]).split()[0])
    assert used <= 0.15 * 2**20 + 4096


def test_a_cpu_that_comes_online_is_watched(unstarted, tmp_path):
    require_tool("unshare", "mount", "taskset")
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        pytest.skip("needs two CPUs")
    (online := tmp_path / "online").write_text(f"{first}\n")
    mounted = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" /sys/devices/system/cpu/online && exec "$@"']
    daemon, program = unstarted.start(prefix=[*mounted, online]), build(tmp_path, FROM_MEMFD)
    before = daemon.client.status().descriptors

    def change_to(*cpus):
        with online.open("r+") as file:  # so that it is never empty
            file.write(",".join(map(str, cpus)).ljust(20))
        until(lambda: any(f"watching {len(cpus)}" in each["message"] for each in daemon.notices("cpus")))

    daemon.run("taskset", "-c", others[0], program)
    assert not daemon.flagged()
    change_to(first, others[0])
    pid = daemon.run("taskset", "-c", others[0], program)
    until(lambda: daemon.alerts(pid))
    change_to(first)
    status = daemon.client.status()
    assert not status.problems and status.descriptors < before + 30
    daemon.stop()


def test_a_cpu_whose_events_have_ended_is_noticed():
    require_root()
    with closing(CpuWatch()) as cpus:
        assert not cpus.has_changed() and not cpus.has_changed()
        fcntl.ioctl(next(iter(cpus.clocks)), abi.IOC_DISABLE)  # as going offline does
        cpus.has_changed()
        assert cpus.has_changed()


def test_the_rings_are_emptied_while_a_renewal_learns_what_is_left(unstarted, monkeypatch):
    unstarted.configure(state={"bundle_seconds": 600})
    settings = config.load(unstarted.config, cgroup=unstarted.cgroup, state_dir=unstarted.state)
    with ExitStack() as stack:
        stack.callback(gc.unfreeze)
        daemon, feed, waiting = Daemon(lambda: settings, False, stack), Learner.feed, []

        def feed_while_a_program_runs(*arguments):
            waiting.append(sum(ring.waiting for ring in daemon.collector.session._rings))
            feed(*arguments)
            pids.append(unstarted.run("true"))
            time.sleep(0.05)

        pids = [unstarted.run("true")]
        time.sleep(0.05)
        daemon.monitor.turn()
        monkeypatch.setattr(Learner, "feed", feed_while_a_program_runs)
        daemon._renew()
        assert len(waiting) >= 2 and not any(waiting)
        daemon.monitor.turn()
        assert set(pids[1:]) <= {image.pid for image in daemon.collector.catalog.images.values()}
