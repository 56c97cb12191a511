"""Configuration, owners, vouching, the governor and the state folder, without a daemon."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwmon.collectors.elf import Binary, open_regular
from hwmon.collectors.live import LiveCollector, Recording
from hwmon.collectors.schema import Kind, Module, Origin, new_events
from hwmon.collectors.targets import Process
from hwmon.daemon import config, profiles
from hwmon.daemon.config import Sampling, Trust
from hwmon.daemon.governor import Governor
from hwmon.daemon.owners import place_of
from hwmon.daemon.profiles import Profiles
from hwmon.daemon.programs import Program, State
from hwmon.daemon.store import Store
from hwmon.daemon.vouching import Vouchers
from hwmon.errors import HostError, InputError
from tests.guarded import service
from tests.support import ROOT, hwmon, require, require_root, require_tool

ID = "c" * 64


@pytest.mark.parametrize(
    ("text", "message", "fix"),
    [
        ("[sampling]\nrte = 5", "unknown key `sampling.rte`", "sampling.rate"),
        ("rate = 5", "unknown key `rate`", "sampling.rate"),
        ("[Alerts]\nfile = 'x'", "unknown key `Alerts`", "`alerts`"),
        ("[sampling]\nrate = 'fast'", "sampling.rate: Expected `int`", ""),
        ("[sampling]\nring_kib = 100", "power of two", ""),
        ("[sampling]\nbudget_percent = nan", "sampling.budget_percent", ""),
        ("[exclude]\nusers = ['no such person']", "no such user", ""),
        ("[control]\ngroup = 'no such group'", "no such group", ""),
        ("[[alerts.sinks]]\ntype = 'file'\npath = 'x'\nkep = 1", "unknown key `alerts.sinks[0].kep`", ""),
        ("[sampling\n", "line 1", ""),
    ],
)
def test_a_wrong_configuration_is_named(tmp_path, text, message, fix):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError) as raised:
        config.load(tmp_path / "c.toml")
    assert message in str(raised.value) and "c.toml" in str(raised.value) and fix in raised.value.fix


def test_options_win_and_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "c.toml").write_bytes(
        b'\xef\xbb\xbf[state]\r\ndir = "state"\r\n[detection]\r\nmodel = "m"\r\n'
    )
    loaded = config.load(tmp_path / "c.toml", model=Path("other"))
    assert (loaded.state_dir, loaded.detection.model) == (tmp_path / "state", str(Path("other").absolute()))
    assert "sound" in hwmon("daemon", "--check", "--config", tmp_path / "c.toml").stderr


def test_the_documented_defaults_are_the_real_ones(tmp_path):
    (text,) = re.findall(
        r"## Defaults\n.*?```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S
    )
    (tmp_path / "c.toml").write_text(text)
    assert config.load(tmp_path / "c.toml") == config.Config()
    for table, keys in msgspec.to_builtins(config.Config()).items():
        assert f"[{table}]" in text and all(f"\n{key} = " in text for key in keys)


@pytest.mark.parametrize(
    ("path", "unit"),
    [
        ("/system.slice/nginx.service", "nginx.service"),
        ("/system.slice/system-app.slice/app@shop.service/worker", "app@shop.service"),
        ("/system.slice/system-sshd.slice/sshd@12-10.0.0.1:22-10.0.0.2:4711.service", "sshd@.service"),
        ("/system.slice/run-u12.service", ""),
        ("/user.slice/user-1000.slice/session-3.scope", ""),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/nginx.service", "user/nginx.service"),
        (f"/user.slice/user-1000.slice/user@1000.service/docker-{ID}.scope", ""),
    ],
)
def test_units(path, unit):
    for line in (f"0::{path}\n", f"1:name=systemd:{path}\n0::/\n"):
        found, container = place_of(line.encode(), "/nonexistent")
        assert (found, container.image) == (unit, "")


def test_container_runtimes(tmp_path):
    def place(root, file, content, cgroup):
        (tmp_path / root / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / root / file).write_text(json.dumps(content))
        return place_of(f"0::{cgroup}\n".encode(), str(tmp_path / root))[1][:2]

    task = f"run/containerd/io.containerd.runtime.v2.task/k8s.io/{ID}/config.json"
    spec = {"annotations": {"io.kubernetes.cri.image-name": "example.org/shop:2@sha256:ab"}}
    pod = f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{ID}.scope"
    assert place("a", task, spec, pod) == ("example.org/shop", "example.org/shop:2@sha256:ab")
    storage = "var/lib/containers/storage/overlay-containers"
    (tmp_path / "b" / storage / ID).mkdir(parents=True)
    entries = [{"id": ID, "image": "beef", "metadata": json.dumps({"image-name": "shop:latest"})}]
    assert place("b", f"{storage}/containers.json", entries, f"/machine.slice/libpod-{ID}.scope") == (
        "shop",
        "beef",
    )
    assert place("c", f"var/lib/docker/containers/{ID}/config.v2.json", [], f"/docker/{ID}") == (ID[:12], "")


@given(st.binary() | st.text("0:/@.-\nuserviceau").map(str.encode))
def test_any_cgroup_name_is_taken(text):
    assert isinstance(place_of(b"0::/" + text, "/nonexistent")[0], str)


def voucher(file, trust, path=None):
    binary = Binary(open_regular(file))
    return Vouchers(trust).of_file(Module(str(path or file), Origin.FILE, binary.digest), binary)


def test_dpkg_vouches_for_content_at_its_path(tmp_path):
    require_root()
    require(list(Path("/var/lib/dpkg/info").glob("coreutils.md5sums")), "needs dpkg")
    real, trust = Path(shutil.which("sleep")).resolve(), Trust(rpm="")
    assert voucher(real, trust) == "the package coreutils"
    copy, listed = Path(shutil.copy(real, tmp_path)), Trust(paths=(f"{tmp_path}/*",))
    assert voucher(copy, trust) == ""
    assert voucher(service(tmp_path), trust, real) == ""
    assert voucher(copy, listed) == "trust.paths"
    os.chown(copy, 4242, 0)
    assert voucher(copy, listed) == ""


def test_rpm_vouches(tmp_path):
    require_root()
    require_tool("rpm", "rpmbuild")
    program, trust = service(tmp_path), Trust(dpkg="", rpm=str(tmp_path / "db"))
    (tmp_path / "spec").write_text(
        "Name: sample\nVersion: 1\nRelease: 1\nSummary: s\nLicense: MIT\n%description\ns\n"
        f"%install\ninstall -D {program} %{{buildroot}}{program}\n%files\n{program}\n"
    )
    defines = [f"-D{each}" for each in (f"_topdir {tmp_path}", "__os_install_post %{nil}")]
    subprocess.run(["rpmbuild", "--quiet", "-bb", *defines, tmp_path / "spec"], check=True)
    only_record = ["--dbpath", trust.rpm, "-i", "--justdb", "--nodeps"]
    subprocess.run(["rpm", *only_record, *tmp_path.glob("RPMS/*/*.rpm")], check=True)
    assert voucher(program, trust) == "the package sample"
    assert voucher(service(tmp_path, 2), trust) == ""


def test_a_foreign_state_folder_is_refused(tmp_path):
    Store(tmp_path).close()
    (tmp_path / "version").write_text("2\n")
    with pytest.raises(InputError, match="newer"):
        Store(tmp_path)
    tmp_path.chmod(0o777)
    with pytest.raises(HostError, match="other users"):
        Store(tmp_path)


def test_a_damaged_baseline_falls_back_on_the_one_before(tmp_path):
    notices = []
    with closing(Store(tmp_path)) as store:
        profile = Profiles(store, print).add(Program("/bin/x", "00", "timer", 0))
        profile.relearn("second")
    file = store.file_of(profile.id, 2)
    file.write_bytes(file.read_bytes()[:-9])
    with closing(Store(tmp_path)) as store:
        (loaded,) = Profiles(store, lambda kind, *_: notices.append(kind))
    assert (loaded.generation, notices) == (1, ["damaged"])


def test_one_users_many_programs_push_out_only_their_own_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "MOST_PROFILES", 32)
    with closing(Store(tmp_path)) as store:
        known = Profiles(store, print)
        draft, stable = (known.add(Program(path, "00", "timer", uid)) for path, uid in (("/a", 0), ("/b", 7)))
        stable.progress.state = State.MONITORING
        for number in range(200):
            assert known.add(Program(f"/tmp/{number}", "00", "timer", 7))
        assert {draft, stable} <= set(known) and len(list(known)) <= 32


def test_a_host_with_many_samples_is_read_more_often():
    with LiveCollector(Process(os.getpid()), Recording("timer", 99, False, False)) as collector:
        governor = Governor(collector, Sampling(interval_seconds=10), lambda *_, **__: None)
        intervals = []
        for samples in (10, 1 << 20, 0):
            time.sleep(0.05)
            governor.update(new_events(samples, kind=Kind.SAMPLE), [], [])
            intervals.append(governor.interval)
    assert intervals == [10, 0.25, 10]
