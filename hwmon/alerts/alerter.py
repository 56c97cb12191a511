"""Takes verdicts and notices from the sampling loop, and does all the slow work on other threads."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwmon.alerts import context, process
from hwmon.alerts.delivery import Delivery, Sink, complain
from hwmon.alerts.folding import Fold, Folds
from hwmon.alerts.logfile import STREAMS, FileSink
from hwmon.alerts.metrics import Metric
from hwmon.alerts.records import Record, new_record, verdict_fields
from hwmon.alerts.settings import AlertSettings, FileSettings, SinkSettings
from hwmon.alerts.syslog import JournalSink, SyslogSink
from hwmon.alerts.webhook import WebhookSink
from hwmon.classifiers.verdict import Verdict
from hwmon.errors import InputError

if TYPE_CHECKING:
    from hwmon.classifiers.memory.judgement import Judgement

MOST_WAITING = 1024
_CONTEXT_LAG = 10.0  # seconds behind, past which alerts go out without context in order to catch up
_ASKED_FOR = ("reload", "baseline")  # notices that answer an operator, who waits for each
_SINKS: dict[object, Any] = {
    "file": FileSink,
    "syslog": SyslogSink,
    "journal": JournalSink,
    "webhook": WebhookSink,
}


@dataclass
class _Event:
    fields: Record
    judgement: Judgement | None = None
    since: int = 0
    time: float = 0

    def record(self, **more: object) -> Record:
        if not self.judgement:
            return new_record("notice", {**self.fields, **more}, self.time)
        return new_record("verdict", {**verdict_fields(self.judgement), **more, **self.fields}, self.time)


def _key(judgement: Judgement, baseline: str) -> Hashable:
    """A worse verdict or another leading function is news. Another pid is not."""
    leading = [(function.module, function.offset) for function in judgement.functions[:1]]
    return judgement.exe, baseline, judgement.verdict, *leading


class Alerter:
    def __init__(self, settings: AlertSettings, file: Path) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[tuple[_Event, Fold, float]] = deque()
        self._to_stop: deque[tuple[_Event, Fold]] = deque()  # folded, so they need nothing else
        self._folds = Folds(settings.fold_seconds)
        self._deliveries: list[Delivery] = []
        self._retired: list[Delivery] = []  # removed by a reload, and still sending
        self._recent: deque[Record] = deque(maxlen=100)
        self._raised = Counter({str(Verdict.SUSPICIOUS): 0, str(Verdict.MALICIOUS): 0, "notice": 0})
        self._actions: Counter[str] = Counter()
        self._folded = self._dropped = 0
        self._closing, self._hurry_at = False, float("inf")
        self.reconfigure(settings, file)
        self._thread = threading.Thread(target=self._run, name="alerts", daemon=True)
        self._thread.start()

    def is_repeat(self, judgement: Judgement, baseline: str = "") -> bool:
        with self._changed:
            return bool(self._folds.find(_key(judgement, baseline), time.monotonic()))

    def alert(
        self,
        judgement: Judgement,
        *,
        since: int,
        model_id: str = "",
        build_id: str = "",
        baseline: str = "",
        bundle: Path | str | None = None,
        **more: object,
    ) -> None:
        """`since` is a CLOCK_MONOTONIC time at which the judged process held its pid: the earliest known."""
        fields = {"model_id": model_id, "build_id": build_id, "baseline": baseline, "bundle": bundle, **more}
        self._submit(_key(judgement, baseline), _Event(fields, judgement, since, time.time()))

    def notice(
        self,
        kind: str,
        message: str,
        exe: str = "",
        baseline: str = "",
        warning: bool = False,
        **more: object,
    ) -> None:
        fields = {"kind": kind, "message": message, "exe": exe, "baseline": baseline, "warning": warning}
        key = object() if kind in _ASKED_FOR else (kind, exe, baseline, message)
        self._submit(key, _Event({**fields, **more}, time=time.time()))

    def _submit(self, key: Hashable, event: _Event) -> None:
        now, judgement = time.monotonic(), event.judgement
        with self._changed:
            self._raised[str(judgement.verdict) if judgement else "notice"] += 1
            if fold := self._folds.find(key, now):
                self._folded += 1
                fold.add(event, judgement.pid if judgement else None)
            elif len(self._waiting) < (MOST_WAITING if self._is_malicious(event) else MOST_WAITING // 2):
                self._waiting.append((event, self._folds.open(key, now), now))
                self._changed.notify()
                return
            else:
                self._dropped += 1
            if self._should_stop(event):
                if len(self._to_stop) < MOST_WAITING:
                    self._to_stop.append((event, fold or Fold(now)))
                    self._changed.notify()
                else:
                    self._actions["dropped"] += 1

    def reconfigure(self, settings: AlertSettings, file: Path) -> None:
        """A sink whose place is unchanged keeps its queue. If this raises, nothing has changed."""
        main = FileSettings(str(file), max_bytes=settings.max_bytes, keep=settings.keep)
        sinks = _make_sinks([main, *settings.sinks])
        with self._changed:
            old, new = list(self._deliveries), []
            for sink in sinks:
                if kept := next((each for each in old if each.sink.place == sink.place), None):
                    old.remove(kept)
                    kept.sink = sink
                new.append(kept or Delivery(sink))
            self._deliveries, self._retired = new, [each for each in self._retired + old if each.queued]
            self._settings, self._folds.seconds = settings, settings.fold_seconds
            self._changed.notify()
        for delivery in old:
            delivery.finish()

    def close(self, timeout: float = 5.0) -> None:
        """Write the pending counts, and flush for at most `timeout` seconds."""
        start = time.monotonic()
        with self._changed:
            self._closing, self._hurry_at = True, start + timeout / 4
            self._changed.notify()
        self._thread.join(0.8 * timeout)
        dropped = {delivery: delivery.dropped for delivery in self._deliveries + self._retired}
        for delivery in dropped:
            delivery.finish()
        for delivery, before in dropped.items():
            delivery.join(start + timeout - time.monotonic())
            if unsent := delivery.queued + delivery.dropped - before + len(self._waiting):
                complain(f"alerts to {delivery.sink.name}: stopped with {unsent} unsent")

    def recent(self) -> list[Record]:
        with self._changed:
            return list(self._recent)

    def stats(self) -> Record:
        with self._changed:
            return {
                "raised": dict(self._raised),
                "folded": self._folded,
                "dropped": self._dropped,
                "actions": dict(self._actions),
                "sinks": {
                    each.sink.name: {
                        key: getattr(each, key) for key in ("sent", "dropped", "queued", "error")
                    }
                    for each in self._deliveries
                },
            }

    def metrics(self) -> list[Metric]:
        stats = self.stats()

        def by_sink(name: str, meaning: str, key: str, kind: type = int) -> Metric:
            return Metric(name, meaning, {sink: kind(of[key]) for sink, of in stats["sinks"].items()}, "sink")

        return [
            Metric(
                "alerts_total", "Alerts and notices raised, repeats included.", stats["raised"], "verdict"
            ),
            Metric("alerts_folded_total", "Repeats that were only counted.", stats["folded"]),
            Metric("alerts_dropped_total", "Alerts lost before any sink.", stats["dropped"]),
            Metric("stops_total", "Attempts to stop a process.", stats["actions"], "action"),
            by_sink("sink_sent_total", "Records that a sink took.", "sent"),
            by_sink("sink_dropped_total", "Records that a sink will never get.", "dropped"),
            by_sink("sink_queued", "Records that wait for a sink.", "queued"),
            by_sink("sink_failing", "1 if the last attempt to reach a sink failed.", "error", bool),
        ]

    def problems(self) -> list[str]:
        return [f"alerts to {each.sink.name}: {each.error}" for each in self._deliveries if each.error]

    def _run(self) -> None:
        while True:
            with self._changed:
                now = time.monotonic()
                idle = not self._waiting and not self._to_stop
                last = idle and self._closing
                stops, self._to_stop = self._to_stop, deque()
                first = self._waiting.popleft() if self._waiting else None
                # A count follows the alert that it repeats, so none is taken while that may still wait.
                due = self._folds.take_due(self._waiting[0][2] if self._waiting else now, everything=last)
                if idle and not due and not last:
                    wake = self._folds.next_due()
                    self._changed.wait(None if wake is None else wake - now)
                    continue
            for event, fold in stops:
                fold.actions[self._stop(event)] += 1
            if first:
                self._publish(self._first_record, *first)
            for fold in due:
                self._publish(_count_record, fold)
            if last:
                return

    def _first_record(self, event: _Event, fold: Fold, raised: float) -> Record:
        more: Record = {}
        if event.judgement and time.monotonic() > min(raised + _CONTEXT_LAG, self._hurry_at):
            more = {"context": "skipped"}
        elif event.judgement:
            more = context.gather(event.judgement.pid, event.since, self._settings.command_lines)
        if self._should_stop(event):
            more["action"] = self._stop(event)
        return {**event.record(**more), "id": fold.first_id}

    def _publish(self, make: Callable[..., Record], *arguments: object) -> None:
        try:
            record = make(*arguments)
            with self._changed:
                self._recent.append(record)
                deliveries = self._deliveries
            for delivery in deliveries:
                delivery.put(record)
        except Exception as error:  # one bad record must not end all alerting
            with self._changed:
                self._dropped += 1
            complain(f"an alert was lost: {error!r}")

    @staticmethod
    def _is_malicious(event: _Event) -> bool:
        return event.judgement is not None and event.judgement.verdict == Verdict.MALICIOUS

    def _should_stop(self, event: _Event) -> bool:
        return self._settings.stop != "off" and self._is_malicious(event)

    def _stop(self, event: _Event) -> str:
        assert event.judgement
        action = process.stop(event.judgement.pid, event.since, dry_run=self._settings.stop != "kill")
        with self._changed:
            self._actions[action] += 1
        return action


def _count_record(fold: Fold) -> Record:
    more: Record = {"pids": list(fold.pids)} if fold.pids else {}
    if fold.actions:
        more["actions"] = fold.actions
    return fold.latest.record(count=fold.count, repeat_of=fold.first_id, **more)


def _make_sinks(all_settings: list[SinkSettings]) -> list[Sink]:
    sinks: list[Sink] = [_SINKS[each.__struct_config__.tag](each) for each in all_settings]
    kinds: Counter[str] = Counter()
    paths = [
        each.path for each in all_settings if isinstance(each, FileSettings) and each.path not in STREAMS
    ]
    for path, uses in Counter(map(os.path.realpath, paths)).items():
        if uses > 1:
            raise InputError(f"{path}: two sinks name this file", "Give each its own.")
    for sink in sinks:
        sink.check()
        kinds[sink.name] += 1
        if kinds[sink.name] > 1:
            sink.name += f"-{kinds[sink.name]}"
    return sinks
