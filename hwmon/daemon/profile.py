"""One program's baseline through its life: learning, monitoring, and the changes that people make."""

import copy
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec

from hwmon.classifiers.memory.baseline import About, Baseline, Calibration, from_model, merge, to_model
from hwmon.classifiers.memory.facets import PRIORS, Channel
from hwmon.classifiers.modelfile import Model
from hwmon.collectors.schema import Module, Origin
from hwmon.daemon.config import Learning
from hwmon.daemon.programs import Program, Progress, State, Summary
from hwmon.daemon.store import Store
from hwmon.errors import InputError

QUIET = 0.5  # in thresholds: a round that stays under it would have raised no alert, with room to spare
_FEWEST_QUIET_ROUNDS, _MOST_QUIET_ROUNDS, _QUIET_ROUNDS_IF_IDLE = 3, 30, 10
_KEPT_TRIALS, _KEPT_DIGESTS = 32, 256
# Minutes of one process show less variety than separate runs do, so a quiet trial earns no strictness.
_LEAST = Calibration(tuple(PRIORS[channel].usual for channel in Channel))

Entry = tuple[Program, Progress, Baseline]


def pack(entries: Sequence[Entry]) -> Model:
    """A memory model like any other, which also says whose each baseline is."""
    owners = msgspec.to_builtins([entry[:2] for entry in entries])
    return to_model([entry[2] for entry in entries], programs=owners)


def unpack(model: Model) -> list[Entry]:
    baselines = from_model(model)
    if "programs" not in model.meta:
        fix = "Give a model from `hwmon train` to `hwmon daemon --model`."
        raise InputError(f"{model.name}: not from `hwmon baseline export`", fix)
    try:
        owners = msgspec.convert(model.meta["programs"], list[tuple[Program, Progress]])
        for _, progress in owners:
            for trial in progress.trials:
                Calibration(*trial)
        return [(*owner, baseline) for owner, baseline in zip(owners, baselines, strict=True)]
    except ValueError as error:
        raise InputError(f"{model.name}: its baselines are damaged: {error}") from error


class Profile:
    """Its baseline stays on disk while the program is not running."""

    def __init__(self, store: Store, program: Program, progress: Progress, generation: int = 1) -> None:
        self.program, self.progress, self.generation, self.id = program, progress, generation, program.id
        self.is_saved = False
        self.used = 0.0  # monotonic time
        self._store = store
        self._baseline: Baseline | None = self._empty()
        self._saving: Future[bool] | None = None

    @classmethod
    def load(cls, store: Store, identity: str, generation: int) -> Profile:
        program, progress, _ = _read(store.file_of(identity, generation), identity)
        profile = cls(store, program, progress, generation)
        profile.is_saved, profile._baseline = True, None
        return profile

    @property
    def baseline(self) -> Baseline:
        self.used = time.monotonic()
        if self._baseline is None:
            try:
                self._baseline = _read(self._store.file_of(self.id, self.generation), self.id)[2]
            except InputError, OSError:
                self._baseline = self._empty()
                self.relearn("its file was lost or damaged")
        return self._baseline

    @baseline.setter
    def baseline(self, baseline: Baseline) -> None:
        self._baseline, self.is_saved = baseline, False
        self.progress.samples, self.progress.functions = baseline.samples, baseline.functions

    @property
    def guard(self) -> Baseline | None:
        """What the program is judged against."""
        return self.baseline if self.progress.state.guards else None

    @property
    def learns(self) -> bool:
        state = self.progress.state
        return state == State.LEARNING or (
            state == State.MONITORING and time.time() < self.progress.learns_until
        )

    @property
    def is_settled(self) -> bool:
        return self.progress.state.guards and not self.learns

    @property
    def entry(self) -> Entry:
        return self.program, copy.deepcopy(self.progress), self.baseline

    @property
    def summary(self) -> Summary:
        return Summary(self.id, self.program, self.progress, self.generation)

    def add_round(self, run: Baseline, trial: Calibration | None, peak: float, settings: Learning) -> None:
        """`trial` and `peak` tell how the round's activity looked to the baseline before it had any of it."""
        progress, now = self.progress, time.time()
        progress.rounds += 1
        self.add(run)
        if trial:
            progress.trials = [*progress.trials, (trial.highs, trial.offsets)][-_KEPT_TRIALS:]
            progress.quiet_rounds = progress.quiet_rounds + 1 if peak < QUIET else 0
            # Early rounds met a baseline that knew little, and would allow far too much.
            recent = progress.trials[-max(progress.rounds // 2, _FEWEST_QUIET_ROUNDS) :]
            calibration = reduce(or_, (Calibration(*each) for each in recent), _LEAST)
            self.baseline = self.baseline.with_about(calibration=calibration)
        if progress.state == State.LEARNING and self._is_stable(now - progress.since, settings):
            progress.state, progress.learns_until = State.MONITORING, now + settings.settle_seconds

    def add(self, run: Baseline) -> None:
        self.baseline = merge([self.baseline, run])

    def branch(self, reason: str) -> None:
        """Keep the present generation to roll back to, and go on in a new one."""
        baseline = self.baseline
        self.save()
        self.generation += 1
        self.progress.reason, self.progress.drifting, self.baseline = reason, False, baseline

    def relearn(self, reason: str) -> None:
        before = self.progress
        digests = [*before.retired, *(module.digest for module in self.baseline.about.modules)]
        self.branch(reason)
        self.progress = Progress(
            reason=reason,
            since=time.time(),
            last_seen=before.last_seen,
            model_id=before.model_id,
            container_version=before.container_version,
            retired=list(dict.fromkeys(digests))[-_KEPT_DIGESTS:],
        )
        self.baseline = self._empty()
        self.save()

    def become(self, earlier: Profile) -> None:
        self.progress, self.generation = earlier.progress, earlier.generation
        self._baseline, self._saving, self.is_saved = earlier.baseline, None, True

    def save(self) -> None:
        """Also tries again where the last write failed."""
        failed = self._saving and self._saving.done() and not self._saving.result()
        if failed or not self.is_saved:
            entry, file = self.entry, self._store.file_of(self.id, self.generation)
            self._saving, self.is_saved = self._store.later(lambda: pack([entry]).save(file)), True

    def unload(self) -> None:
        if self.is_saved and (not self._saving or (self._saving.done() and self._saving.result())):
            self._baseline = self._saving = None

    def _is_stable(self, age: float, settings: Learning) -> bool:
        """The longer a program kept doing new things, the longer it must go without."""
        progress = self.progress
        needed = min(max(progress.rounds // 3, _FEWEST_QUIET_ROUNDS), _MOST_QUIET_ROUNDS)
        is_idle = age >= settings.idle_seconds and progress.quiet_rounds >= _QUIET_ROUNDS_IF_IDLE
        enough = progress.samples >= settings.min_samples or is_idle
        return age >= settings.min_seconds and progress.quiet_rounds >= needed and enough

    def _empty(self) -> Baseline:
        program = Module(self.program.path, Origin.FILE, self.program.digest)
        return Baseline(About(self.program.source, program, runs=0))


def _read(file: Path, identity: str) -> Entry:
    entries = unpack(Model.load(file))
    if len(entries) != 1 or entries[0][0].id != identity:
        raise InputError(f"{file}: it holds another program's baseline")
    return entries[0]
