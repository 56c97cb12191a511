"""Holds the CPU budget: spends what is saved at rest on suspects, and records less when there is too much."""

import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from math import inf

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.live import LiveCollector
from hwmon.collectors.schema import Events, Kind
from hwmon.collectors.syscalls import OPENS, WRITES_OR_CREATES, call_name, codes_of
from hwmon.daemon.config import Sampling
from hwmon.daemon.profiles import Notice

# Roughly what the kernel's part costs the watched program, in seconds.
SAMPLE_COST, EVENT_COST = 20e-6, 1.5e-6
LOWEST_RATE = 19
SAVINGS = 30.0  # seconds of budget that can be saved up
_FOR_SUSPECTS = 5.0  # of those, what no glance may spend
WINDOW = 3.0  # seconds between decisions
MOST_GLANCES, MOST_SUSPECTS, MOST_32_BIT = 2, 4, 32
_WORTH_SHEDDING = 0.2  # of the budget: less is not the cause, and shedding it would only blind us
_GLANCE_SECONDS, _SUSPECT_SECONDS, _REST_SECONDS = 3.0, 10.0, 60.0
_FIRST_RETRY, _LAST_RETRY = 15.0, 600.0
_SUSPECT_INTERVAL, _GLANCE_INTERVAL = 0.25, 0.5
_BATCH_SAMPLES = 8192  # larger batches take more memory, and save no time
_UNCOUNTED = 0.25  # of the budget: room for the syscalls that we slow without seeing them
_RATE, _FAULTS = "", "page faults"  # among the names of what was shed
_THINNINGS = (1, 17, 257, 4099)  # primes, so that no loop of a few opens keeps one of them out of sight


@cache
def _is_open() -> NDArray[np.bool_]:
    """By call code."""
    return np.isin(np.arange(1 << 16), codes_of(OPENS))


class Governor:
    def __init__(self, collector: LiveCollector, settings: Sampling, notice: Notice) -> None:
        self._collector, self._notice, self.settings = collector, notice, settings
        self.suspects: dict[int, float] = {}  # by image: when its escalation ends
        self.shed: dict[str, float] = {}  # a syscall, _FAULTS or _RATE, and when to try it again
        self.load = 0.0  # in the last window, as a share of the host
        self.escalated = self.glanced = 0
        self._narrow: dict[int, float] = {}  # by 32-bit image: when to open its syscalls, if they are not
        self._rested: dict[int, float] = {}  # by image: when it may be a suspect again
        self._glances: dict[int, float] = {}  # by image: when its last one began
        self._retries: dict[str, tuple[float, float]] = {}  # the last pause, and when it ended
        self._credit = SAVINGS * self._income
        self._at = self._window_began = time.monotonic()
        self._cpu = time.process_time()
        self._spent = self._reading = 0.0  # the second is the part of opens for reading
        self._thinned_until = 0.0
        self._batch_seconds = inf  # in which _BATCH_SAMPLES have come lately
        self._costs: defaultdict[str, float] = defaultdict(float)

    @property
    def interval(self) -> float:
        seconds = min(self.settings.interval_seconds, max(self._batch_seconds, _SUSPECT_INTERVAL))
        if self.suspects:
            return min(seconds, _SUSPECT_INTERVAL)
        return min(seconds, _GLANCE_INTERVAL) if self._glancing() else seconds

    @property
    def muted(self) -> list[str]:
        thinned = ["most opens for reading"] if self._collector.open_thinning > 1 else []
        return sorted(set(self.shed) - {_RATE}) + thinned

    @property
    def _income(self) -> float:
        """CPU seconds for each second."""
        return self.settings.budget_percent / 100 * len(self._collector.session.cpus)

    def configure(self, settings: Sampling) -> None:
        self.settings = settings
        self.shed.pop(_RATE, None)
        if settings.rate != self._collector.rate:
            self._set_rate(settings.rate)

    def successor(self, collector: LiveCollector) -> Governor:
        """For a new collector, of which nothing is shed yet."""
        new = Governor(collector, self.settings, self._notice)
        new.escalated, new.glanced = self.escalated, self.glanced
        return new

    def add_32_bit(self, image: int) -> None:
        """The tracepoints of single syscalls miss its calls."""
        if self.settings.syscalls:
            self._narrow[image] = 0

    def forget(self, images: Iterable[int]) -> None:
        for image in images:
            self._collector.escalations.end(image)
            for table in (self.suspects, self._narrow, self._rested, self._glances):
                table.pop(image, None)

    def update(self, events: Events, suspects: list[int], noted: list[int], lost: int = 0) -> None:
        """Charge for a batch. `suspects` come worst first. The `noted` had samples in it that looked odd."""
        now, escalations = time.monotonic(), self._collector.escalations
        extra = self._charge(events, lost, now)
        for image in list(escalations.active):
            too_dear = self._credit <= 0 and extra.get(image, 0) > _WORTH_SHEDDING * self._income
            until = self.suspects.get(image, self._glances.get(image, 0) + _GLANCE_SECONDS)
            if too_dear or (now >= until and (image in self.suspects or image not in self._narrow)):
                escalations.end(image)
                if self.suspects.pop(image, None):
                    self._rested[image] = now + _REST_SECONDS
                if image in self._narrow:
                    self._narrow[image] = now + _FIRST_RETRY * too_dear
        for image in suspects:
            if len(self.suspects) < MOST_SUSPECTS and self._credit > 0 and image not in self.suspects:
                self._escalate(image, now)
        for image in noted:
            self._glance(image, now)
        for image, when in self._narrow.items():
            has_room = len(escalations.active) < MOST_32_BIT and image not in escalations.active
            if has_room and now >= when and not escalations.begin(image, all_syscalls=True):
                self._narrow[image] = now + _REST_SECONDS
        if now - self._window_began >= WINDOW:
            self._decide(now)

    def _glance(self, image: int, now: float) -> None:
        """The higher rate alone, and briefly. At rest a small deviation takes long to make a suspect."""
        escalations = self._collector.escalations
        if (
            self._credit <= _FOR_SUSPECTS * self._income
            or image in escalations.active
            or image in self._narrow
        ):
            return
        is_rested = now >= max(self._glances.get(image, -inf) + _REST_SECONDS, self._rested.get(image, 0))
        if is_rested and self._glancing() < MOST_GLANCES:
            self._glances[image] = now
            self.glanced += escalations.begin(image, self.settings.suspect_rate)

    def _glancing(self) -> int:
        return len(self._collector.escalations.active.keys() - self.suspects.keys() - self._narrow.keys())

    def _escalate(self, image: int, now: float) -> None:
        if now >= self._rested.get(image, 0):
            settings = self.settings
            if self._collector.escalations.begin(
                image, settings.suspect_rate, settings.syscalls, faults=True
            ):
                self.suspects[image] = now + _SUSPECT_SECONDS
                self.escalated += 1
            else:
                self._rested[image] = now + _REST_SECONDS

    def _charge(self, events: Events, lost: int, now: float) -> dict[int, float]:
        """Returns what each escalated image costs a second."""
        cpu, seconds = time.process_time(), max(now - self._at, 1e-3)
        is_sample = events.kind == Kind.SAMPLE
        # Our own work is shared out among the events, as fewer of them would mean less of it.
        each = EVENT_COST + min((cpu - self._cpu) / max(events.size, 1), EVENT_COST)
        costs = np.where(is_sample, SAMPLE_COST, each)
        samples = int(np.count_nonzero(is_sample))
        self._batch_seconds = seconds * _BATCH_SAMPLES / samples if samples else inf
        spent = cpu - self._cpu + samples * SAMPLE_COST + (events.size - samples + lost) * EVENT_COST
        self._credit = min(max(self._credit + seconds * self._income - spent, 0), SAVINGS * self._income)
        self._spent, self._at, self._cpu = self._spent + spent, now, cpu
        costs *= 1 + lost / max(events.size, 1)
        extra = {}
        for image in self._collector.escalations.active:
            own = events.image == image
            extra[image], costs[own] = float(costs[own].sum()) / seconds, 0
        is_reading = (events.kind == Kind.SYSCALL) & (events.flags & WRITES_OR_CREATES == 0)
        is_reading &= _is_open()[events.call]
        self._reading += float(costs[is_reading].sum())
        if self._credit < SAVINGS * self._income / 2:
            self._costs[_RATE] += float(costs[is_sample].sum())
            self._costs[_FAULTS] += float(costs[events.kind == Kind.FAULT].sum())
            is_call = (events.kind == Kind.SYSCALL) & ~is_reading
            by_call = np.bincount(events.call[is_call], costs[is_call])
            for code in np.flatnonzero(by_call).tolist():
                self._costs[call_name(code)] += float(by_call[code])
        return extra

    def _decide(self, now: float) -> None:
        seconds, collector = now - self._window_began, self._collector
        allowed, over = seconds * self._income, self._spent - seconds * self._income
        self.load = self._spent / seconds / len(collector.session.cpus)
        over -= self._thin(over, allowed, now)
        for name, cost in sorted(self._costs.items(), key=lambda item: -item[1]) if self._credit <= 0 else ():
            if over <= 0 or cost < _WORTH_SHEDDING * allowed:
                break
            over -= cost if self._shed(name, cost > allowed / 2, now) else 0
        if over < 0 and (due := [name for name, when in self.shed.items() if now >= when]):
            self._restore(due[0], now)
        self._window_began, self._spent, self._reading, self._costs = now, 0, 0, defaultdict(float)

    def _thin(self, over: float, allowed: float, now: float) -> float:
        """Opens for reading tell least, so no savings are spent on them. Returns what is saved."""
        before = self._collector.open_thinning
        in_full, room = self._reading * before, self._reading - over - _UNCOUNTED * allowed
        room = max(room, _WORTH_SHEDDING * allowed)
        thinning = next((each for each in _THINNINGS if in_full <= each * room), _THINNINGS[-1])
        if thinning >= before:
            self._thinned_until = now + _FIRST_RETRY
        if thinning == before or (thinning < before and now < self._thinned_until):
            return 0
        self._collector.thin_reading_opens(thinning)
        if before == 1:
            self._notice("budget", "recording only some opens for reading for now, to hold the CPU budget")
        return self._reading - in_full / thinning

    def _shed(self, name: str, is_most: bool, now: float) -> bool:
        collector = self._collector
        if name == _RATE and is_most and collector.rate > LOWEST_RATE:
            self._set_rate(max(collector.rate // 2, LOWEST_RATE))
        elif name == _FAULTS and collector.coverage.faults:
            collector.switch_faults(on=False)
        elif collector.has_syscall(name):
            collector.switch_syscall(name, on=False)
        else:
            return False
        pause, ended = self._retries.get(name, (0.0, 0.0))
        pause = min(2 * pause, _LAST_RETRY) if now < ended + _REST_SECONDS else 0
        self.shed[name] = now + (pause := pause or _FIRST_RETRY)
        self._retries[name] = pause, now + pause
        what = f"not recording {name}" if name else "sampling at a lower rate"
        self._notice("budget", f"{what} for now, to hold the CPU budget")
        return True

    def _restore(self, name: str, now: float) -> None:
        del self.shed[name]
        self._retries[name] = self._retries[name][0], now
        if name == _FAULTS:
            self._end_escalations()  # they record faults of their own
            self._collector.switch_faults(on=True)
        elif name == _RATE:
            self._set_rate(min(2 * self._collector.rate + 1, self.settings.rate))
            if self._collector.rate < self.settings.rate:
                self.shed[name] = now + _FIRST_RETRY
        else:
            self._collector.switch_syscall(name, on=True)

    def _end_escalations(self) -> None:
        self._collector.escalations.end_all()
        self.suspects.clear()

    def _set_rate(self, rate: int) -> None:
        self._end_escalations()  # their second samplers add to the old rate
        try:
            self._collector.set_rate(rate)
        except OSError as error:
            self._notice("budget", f"the sampling rate cannot be changed: {error.strerror}", warning=True)
