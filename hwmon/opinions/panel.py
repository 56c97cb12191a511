"""Follows the scorer, asks the advisers about each suspect, and hands their answers to level two.

What they see is cut by event time, and their evidence is added to the suspect's highest level since it came
under suspicion. So a score depends neither on the size of batches nor on when an answer arrives.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.expected import Standing
from hwmon.classifiers.memory.facets import CHANNELS, Channel
from hwmon.classifiers.memory.level_two import SUSPICION
from hwmon.classifiers.memory.scorer import Scorer, Step
from hwmon.classifiers.verdict import Opinion
from hwmon.collectors.capped import stop_children
from hwmon.collectors.excerpts import excerpt
from hwmon.collectors.schema import NO_IMAGE, Events, Header, Kind, concatenate
from hwmon.opinions.asking import Question, ask
from hwmon.opinions.models import Adviser

# Nanoseconds around the first suspicion. After it, the daemon records all of a suspect's syscalls.
BEFORE, AFTER = 4 * 10**9, 10**9
LIFE = 600 * 10**9  # then an opinion lapses, so that none weighs on a process for months
MOST_ROWS = 1 << 18
MOST_WAITING = 16  # suspects; a live stream does not wait, so further ones get no second opinion
_MOST_FILES = 4
_WORKERS_LINGER = 60 * 10**9


@dataclass
class _Case:
    since: int
    highest: NDArray = field(default_factory=lambda: np.zeros(CHANNELS))  # evidence, by channel
    answers: list[Future[Opinion]] | None = None
    weighed: int = 0  # how many of them

    @property
    def is_waiting(self) -> bool:
        return self.answers is not None and self.weighed < len(self.answers)


class Panel:
    def __init__(self, advisers: Sequence[Adviser], header: Header, scorer: Scorer, live: bool) -> None:
        """Unless the stream is `live`, it waits for each answer."""
        self.held: dict[int, None] = {}  # images that have ended, and whose answers are still to come
        self._advisers, self._header, self._scorer, self._live = advisers, header, scorer, live
        self._cases: dict[int, _Case] = {}
        self._recent: deque[Events] = deque()
        self._rows = self._now = self._last_asked = 0

    def consult(self, step: Step, now: int = 0) -> None:
        """Adds to the step's raised images, and moves a suspect's end to the step that has its answers.

        `now` is the time up to which a live stream has given all its events.
        """
        self._keep(step.events, now)
        self._follow(step)
        ended = set(step.ended)
        for image, case in list(self._cases.items()):
            watch = self._scorer.watches.get(image)
            if not watch or not watch.suspected:  # it was excluded, or has started afresh
                del self._cases[image]
                continue
            if case.answers is None and (image in ended or self._now > case.since + AFTER):
                self._ask(image, case, step.events)
            if case.answers and (step.is_last or not self._live):
                wait(case.answers)
            if self._weigh(image, case) and image not in step.raised:
                step.raised.append(image)
            if image in ended:
                self.held[image] = None
            elif not case.is_waiting and self._now > case.since + LIFE and image not in self.held:
                self._scorer.withdraw_opinions(image)
                del self._cases[image]
        self._release(step)
        if self._last_asked and self._now > self._last_asked + _WORKERS_LINGER and not self._waiting():
            stop_children()
            self._last_asked = 0

    def _release(self, step: Step) -> None:
        due = [image for image in self.held if image not in self._cases or not self._cases[image].is_waiting]
        for image in due:
            del self.held[image]
            self._cases.pop(image, None)
        ended = dict.fromkeys([*step.ended, *due])
        step.ended[:] = [image for image in ended if image not in self.held and image in self._scorer.watches]

    def _keep(self, events: Events, now: int) -> None:
        recent = self._recent
        while recent and (
            self._rows - recent[0].size >= MOST_ROWS or int(recent[0].time[-1]) < self._now - BEFORE - AFTER
        ):
            self._rows -= recent.popleft().size
        if events.size:
            recent.append(events)
            self._rows += events.size
        self._now = max(self._now, now, int(events.time[-1]) if events.size else 0)

    def _follow(self, step: Step) -> None:
        evidence = step.evidence * self._scorer.weights
        evidence[:, Channel.OPINION] = 0
        levels = evidence.sum(axis=1)
        rows = np.flatnonzero(levels > SUSPICION)
        slots = step.epochs["slot"][rows]
        for slot in np.unique(slots).tolist():
            own, watch = rows[slots == slot], self._scorer.watch_in(slot)
            if not watch:
                continue
            if not watch.suspected or watch.image not in self._cases:
                watch.suspected, self._cases[watch.image] = True, _Case(int(step.epochs["time"][own[0]]))
            case, best = self._cases[watch.image], own[levels[own].argmax()]
            if levels[best] > case.highest.sum():
                case.highest = evidence[best]

    def _waiting(self) -> int:
        return sum(case.is_waiting for case in self._cases.values())

    def _ask(self, image: int, case: _Case, latest: Events) -> None:
        case.answers = []
        if self._waiting() < MOST_WAITING:
            question = self._question(image, case.since, latest)
            case.answers, self._last_asked = [ask(each, question) for each in self._advisers], self._now

    def _question(self, number: int, since: int, latest: Events) -> Question:
        catalog = self._scorer.histograms.catalog
        exits = np.flatnonzero((latest.image == number) & (latest.kind == Kind.EXIT)) + 1
        end = min([int(np.count_nonzero(latest.time <= since + AFTER)), *exits.tolist()])
        skipped, parts = self._rows - latest.size + end - MOST_ROWS, []
        for batch in self._recent:
            part = batch.select(slice(max(skipped, 0), end if batch is latest else None))
            parts.append(
                part.select(np.isin(part.image, (number, NO_IMAGE)) & (part.time >= max(since - BEFORE, 0)))
            )
            skipped -= batch.size
        events = concatenate(parts)
        trace, image = excerpt(events, number, self._header, catalog), catalog.images[number]
        if not (events.kind == Kind.START).any():
            trace.catalog.images[number] = msgspec.structs.replace(
                trace.catalog.images[number], attached=True
            )
        standings = self._scorer.watches[number].standings.items()
        foreign = [catalog.modules[module] for module, standing in standings if standing == Standing.FOREIGN]
        executable = catalog.modules[image.module]
        seen = [module for module in foreign if module in trace.catalog.modules and module != executable]
        return Question(trace, [executable, *seen][:_MOST_FILES], image.pid if self._live else None)

    def _weigh(self, image: int, case: _Case) -> bool:
        opinions = [answer.result() for answer in case.answers or () if answer.done()]
        if len(opinions) == case.weighed:
            return False
        case.weighed = len(opinions)
        return self._scorer.set_opinions(image, opinions, case.highest)
