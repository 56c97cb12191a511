"""The daemon as a process: its loop, signals, reload, status and clean stop."""

import gc
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from hwmon import __version__, console
from hwmon.alerts.alerter import Alerter
from hwmon.alerts.delivery import complain
from hwmon.alerts.metrics import Metric, MetricsServer
from hwmon.alerts.settings import MetricsSettings
from hwmon.alerts.systemd import Notifier
from hwmon.classifiers.memory.calls import TELLING
from hwmon.classifiers.memory.model import MemoryModel
from hwmon.classifiers.modelfile import Model
from hwmon.collectors.live import LiveCollector, Recording
from hwmon.collectors.perf import access
from hwmon.collectors.perf.hotplug import CpuWatch
from hwmon.collectors.schema import Kind
from hwmon.collectors.targets import Cgroup, Target
from hwmon.daemon import footprint, warmup
from hwmon.daemon.config import FIXED_KEYS, Config, Sampling
from hwmon.daemon.control import ControlServer
from hwmon.daemon.governor import Governor
from hwmon.daemon.monitor import Monitor
from hwmon.daemon.profiles import Profiles
from hwmon.daemon.programs import State
from hwmon.daemon.protocol import Request, Status
from hwmon.daemon.requests import answer
from hwmon.daemon.status import metrics_of
from hwmon.daemon.store import Store
from hwmon.errors import HostError, HwmonError
from hwmon.opinions.models import Adviser, sort_models

_CHORES_SECONDS, _CPUS_SECONDS = 60.0, 4.0
_STALLED_SECONDS = 30.0
_FAULT_THINNING = 61  # a prime, so that no loop keeps one of its faults out of sight
ALL_RINGS = 32 << 20


def resting(sampling: Sampling) -> Recording:
    return Recording(
        sampling.source,
        sampling.rate,
        TELLING if sampling.syscalls else False,
        sampling.faults,
        _FAULT_THINNING,
        hashes_late=True,
        ring_bytes=sampling.ring_kib << 10,
        all_rings=ALL_RINGS if sampling.ring_kib == Sampling().ring_kib else 1 << 40,
    )


def run_daemon(load_config: Callable[[], Config], may_restart: bool = False) -> None:
    """Watch until SIGTERM or SIGINT. `may_restart` lets it replace the process after a first compilation."""
    with ExitStack() as stack:
        Daemon(load_config, may_restart, stack).run()


class Daemon:
    def __init__(self, load_config: Callable[[], Config], may_restart: bool, stack: ExitStack) -> None:
        self._load_config = load_config
        self.config = config = load_config()
        target = Cgroup(Path(config.sampling.cgroup)) if config.sampling.cgroup else Target()
        self._model, trained, self._advisers = _load_models(config)
        self._stopping = self._reloading = False
        self._notifier, self._process = Notifier(), psutil.Process()
        self._waker = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Until it watches, there is nothing to save, and the default action of the others is right.
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, self._on_signal))
        self.store = stack.enter_context(closing(Store(config.state_dir, config.state.quota_mib * 2**20)))
        self.alerter = stack.enter_context(closing(Alerter(config.alerts, config.alerts_file)))
        if warmup.warm_up(trained) and may_restart:
            warmup.start_afresh()
        self.profiles = Profiles(self.store, self.alerter.notice)
        self.profiles.use_model(trained, self._model.id if self._model else "")
        self._cpus, self.collector, self._sampling = self._open_sampling(target)
        stack.callback(lambda: self._sampling.close())
        self.governor = Governor(self.collector, config.sampling, self.alerter.notice)
        self.monitor = self._new_monitor()
        self._events = np.zeros(len(Kind), np.int64)
        self._began = self._turned = time.monotonic()
        self._renewals, self._config_error, self._cpu_error = 0, "", ""
        self._lost_before = 0  # by earlier collectors
        self._metrics = stack.enter_context(
            closing(MetricsServer(MetricsSettings(""), self._metrics_now, self.problems))
        )
        self._serve_metrics(config)
        self._control = stack.enter_context(
            closing(ControlServer(self.store, config.control.gid(), self._wake))
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def run(self) -> None:
        self._announce()
        gc.freeze()
        footprint.map_large_blocks()
        footprint.drop_compiler()
        next_chores = next_look = 0.0
        while not self._stopping:
            self.collector.session.wait(self.governor.interval, [self._waker])
            with suppress(BlockingIOError):
                os.eventfd_read(self._waker)
            self._turn()
            self._control.serve(self._answer)
            if self._reloading:
                self._reload()
            self._turned = time.monotonic()
            if self._turned >= next_chores:
                next_chores = self._turned + _CHORES_SECONDS
                self._do_chores()
            if self._turned >= next_look:
                next_look = self._turned + _CPUS_SECONDS
                if self._cpus.has_changed():
                    self._follow_cpus()
            if self.collector.is_cluttered():
                self._renew()
            self._notifier.alive()
        self._notifier.stopping()
        self._turn(last=True)
        self.monitor.learn(last=True)
        self.profiles.save(last=True)

    def status(self) -> Status:
        """Any thread may ask."""
        collector, governor, process = self.collector, self.governor, self._process
        address = self._metrics.address
        return Status(
            version=__version__,
            pid=process.pid,
            uptime_seconds=round(time.monotonic() - self._began, 1),
            target=collector.target.name,
            source=collector.source,
            rate=collector.rate,
            lacks=collector.lacks,
            model_id=self.profiles.model_id,
            processes=len(self.monitor.scorer.watches),
            suspects=len(governor.suspects),
            **self._count_baselines(),
            events={kind.name.lower(): int(self._events[kind]) for kind in Kind if kind != Kind.LOST},
            lost=self._lost_before + collector.lost,
            glances=governor.glanced,
            escalations=governor.escalated,
            muted_syscalls=governor.muted,
            load_percent=round(100 * governor.load, 3),
            budget_percent=governor.settings.budget_percent,
            cpu_seconds=round(time.process_time(), 3),
            resident_bytes=process.memory_info().rss,
            descriptors=process.num_fds(),
            state_bytes=self.store.used,
            renewals=self._renewals,
            alerts=self.alerter.stats()["raised"],
            alerts_file=str(self.config.alerts_file),
            metrics=f"{address[0]}:{address[1]}" if address else "",
            problems=self.problems(),
        )

    def problems(self) -> list[str]:
        """Any local user can read these, so they name no program."""
        idle, target, store = time.monotonic() - self._turned, self.collector.target, self.store
        found = [
            f"the sampling loop has not run for {idle:.0f} s" * (idle > _STALLED_SECONDS),
            "the watched cgroup was removed" * (isinstance(target, Cgroup) and target.is_gone()),
            "the baselines alone exceed the state folder's quota" * (store.used > store.quota),
            store.error,
            self._config_error,
            self._cpu_error,
        ]
        return [*filter(None, found), *self.alerter.problems()]

    def _count_baselines(self) -> dict:
        progress = [profile.progress for profile in self.profiles]
        states = Counter(each.state for each in progress)
        return {
            "baselines": {str(state): states[state] for state in State},
            "drifting": sum(each.drifting for each in progress),
        }

    def _metrics_now(self) -> list[Metric]:
        return [*metrics_of(self.status()), *self.alerter.metrics()]

    def _answer(self, request: Request) -> object:
        if request.action == "status":
            return self.status()
        return answer(request, self.monitor, self.config, int(self._events[: Kind.MAP].sum()))

    def _new_monitor(self) -> Monitor:
        return Monitor(
            self.collector,
            self.profiles,
            self.governor,
            self.alerter,
            self.config,
            self._model,
            self._advisers,
        )

    def _open_sampling(self, target: Target) -> tuple[CpuWatch, LiveCollector, ExitStack]:
        with ExitStack() as opened:
            try:
                cpus = opened.enter_context(closing(CpuWatch()))
            except OSError as error:
                raise access.refusal(error, target.name, target.paranoid_needed) from error
            collector = opened.enter_context(LiveCollector(target, resting(self.config.sampling)))
            collector.ignored_pid = os.getpid()
            return cpus, collector, opened.pop_all()

    def _follow_cpus(self) -> None:
        try:
            cpus, collector, opened = self._open_sampling(self.collector.target)
        except (HostError, OSError) as error:
            self._cpu_error = "the CPUs have changed, and not all of them are watched"
            self.alerter.notice("cpus", f"{self._cpu_error}: {error}", warning=True)
            return
        self._turn(last=True)
        self._renew(collector)
        self._sampling.close()
        self._cpus, self._sampling, self._cpu_error = cpus, opened, ""
        self.alerter.notice("cpus", f"the CPUs have changed; now watching {len(collector.session.cpus)}")

    def _turn(self, last: bool = False) -> None:
        self._events += np.bincount(self.monitor.turn(last).kind, minlength=len(Kind))

    def _renew(self, collector: LiveCollector | None = None) -> None:
        """Start on empty tables, so that they hold only what runs now."""
        before = self.monitor
        before.learn(last=True)
        self.governor.forget(list(before.tracking.images))
        if collector:
            self._lost_before += self.collector.lost
            self.collector, self.governor = collector, self.governor.successor(collector)
        else:
            self.collector.renew()
        self.monitor = self._new_monitor()
        self.monitor.take_over(before)
        self._renewals += 1
        del before
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        footprint.trim_heap()

    def _do_chores(self) -> None:
        self.monitor.tidy()
        self.collector.attributor.release()
        self.profiles.save(
            {tracked.profile for tracked in self.monitor.tracking.running() if tracked.profile}
        )
        footprint.trim_heap()

    def _reload(self) -> None:
        """All of the new configuration or, if any of it is wrong, none."""
        self._reloading, old = False, self.config
        self._notifier.reloading()
        try:
            new = self._load_config()
            for table, key in FIXED_KEYS:
                if getattr(getattr(new, table), key) != (kept := getattr(getattr(old, table), key)):
                    self.alerter.notice("reload", f"{table}.{key} changes only at a restart", warning=True)
                    new = new.changed(table, **{key: kept})
            model, trained, advisers = _load_models(new)
            with ExitStack() as undo:
                undo.callback(self._serve_metrics, old)
                self._serve_metrics(new)
                undo.callback(self._control.admit, old.control.gid())
                self._control.admit(new.control.gid())
                self.alerter.reconfigure(new.alerts, new.alerts_file)
                undo.pop_all()
        except (HwmonError, OSError) as error:
            self._config_error = "the last reload failed, so the configuration before it is in force"
            self.alerter.notice("reload", f"the configuration was not reloaded: {error}", warning=True)
            complain(f"the configuration was not reloaded: {error}")
        else:
            self.config, self._config_error = new, ""
            self.store.quota = new.state.quota_mib * 2**20
            self.governor.configure(new.sampling)
            self.monitor.configure(new)
            is_new = (model_id := model.id if model else "") != self.profiles.model_id
            if is_new:
                self._model = model
                self.profiles.use_model(trained, model_id)
            if is_new or advisers != self._advisers:
                self._advisers = advisers
                self._renew()
            self._do_chores()
            self.alerter.notice("reload", "the configuration was reloaded")
        self._notifier.ready()

    def _serve_metrics(self, config: Config) -> None:
        try:
            self._metrics.reconfigure(config.metrics)
        except HostError as error:
            if config.metrics != MetricsSettings():
                raise
            complain(f"{error}; going on without")  # nobody asked for that port, and watching matters more

    def _announce(self) -> None:
        collector = self.collector
        text = f"watching {collector.target.name} with {collector.source} at {collector.rate} Hz"
        console.note(
            f"{text}; {len(self.profiles.by_program)} baselines; alerts go to {self.config.alerts_file}"
        )
        if collector.lacks:
            console.note(f"recording without {' or '.join(collector.lacks)}; `hwmon doctor` says why")
        self._notifier.ready(text)

    def _on_signal(self, number: int, _: object) -> None:
        self._reloading |= number == signal.SIGHUP
        self._stopping |= number != signal.SIGHUP
        self._wake()

    def _wake(self) -> None:
        os.eventfd_write(self._waker, 1)


def _load_models(config: Config) -> tuple[Model | None, MemoryModel | None, list[Adviser]]:
    """Advisers are only checked here. Their workers load them from the files."""
    loaded = {path: Model.load(path) for path in config.detection.models}
    model, advisers = sort_models(loaded.values())
    files = {each.id: path for path, each in loaded.items()}
    advisers = [replace(adviser, source=files[adviser.id]) for adviser in advisers]
    return model, MemoryModel.of(model) if model else None, advisers
