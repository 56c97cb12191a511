"""Links each image to its owner and its profile, and weighs the libraries that it loads."""

import os
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from hwmon.classifiers.memory.baseline import Baseline
from hwmon.classifiers.memory.expected import Standing
from hwmon.classifiers.memory.judgement import Watch
from hwmon.collectors import capped
from hwmon.collectors.elf import Binary
from hwmon.collectors.live import LiveCollector
from hwmon.collectors.schema import Events, Image, Kind, Module, Origin
from hwmon.collectors.syscalls import codes_of
from hwmon.daemon.config import Config
from hwmon.daemon.owners import Owner, owner_of
from hwmon.daemon.profile import Profile
from hwmon.daemon.profiles import Profiles
from hwmon.daemon.programs import Program, State
from hwmon.daemon.vouching import Vouchers

_CHANGE_USER = ("setuid", "setreuid", "setresuid")
_MOST_REPORTED = 64


@dataclass(slots=True, eq=False)
class Tracked:
    number: int
    image: Image
    owner: Owner | None  # unknown if the process ended before we could look, and its parent cannot tell
    heir: Owner | None  # the owner of what it starts, if that ends as fast
    profile: Profile | None = None
    excluded: bool = False
    own: bool = False  # the daemon itself, or something that it started
    tainted: bool = False  # nothing is learned from it, or from what it starts
    ended: bool = False
    grace: int = 0  # until this time it is starting up, which its baseline has never seen
    starting: bool = False  # and is still judged without that baseline
    first_batch: int = 0  # since its judging last began afresh
    alerted: float = 0  # monotonic time
    bundles: tuple[Path, ...] = ()


class Tracking:
    def __init__(self, collector: LiveCollector, profiles: Profiles, config: Config) -> None:
        self.images: dict[int, Tracked] = {}
        self.excluded: set[int] = set()
        self._collector, self._catalog, self._profiles = collector, collector.catalog, profiles
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config, self._vouchers = config, Vouchers(config.trust)
        self._excluded_uids = config.exclude.uids()
        for tracked in self.running():
            self.assign(tracked)

    def running(self) -> list[Tracked]:
        return [tracked for tracked in self.images.values() if not tracked.ended]

    def binary(self, module: int) -> Binary | None:
        return self._collector.attributor.modules.binary(module)

    def is_32_bit(self, tracked: Tracked) -> bool:
        binary = self.binary(tracked.image.module)
        return bool(binary and binary.layout.word == 4)

    def take(self, events: Events, lossy: bool) -> tuple[list[Tracked], list[Tracked]]:
        """Follow a batch. Returns the images that began in it, and those that ended."""
        begun, ended = (events.image[events.kind == kind].tolist() for kind in (Kind.START, Kind.EXIT))
        calls = np.flatnonzero(events.kind == Kind.SYSCALL)
        switches = calls[np.isin(events.call[calls], codes_of(_CHANGE_USER))] if len(calls) else calls
        switched, gone = set(events.image[switches].tolist()), set(ended)
        for number in switched & self.images.keys():
            tracked = self.images[number]
            tracked.heir = None if number in gone else self._look_up(tracked.image)
        sees_switches = bool(begun) and set(_CHANGE_USER) <= set(self._collector.coverage.syscalls)
        for number in begun:
            tracked = self._begin(number, number in gone, number in switched, lossy)
            if not sees_switches or self.is_32_bit(tracked):
                tracked.heir = None
        for number in ended:
            self.images[number].ended = True
        return [self.images[number] for number in begun], [self.images[number] for number in ended]

    def taint(self, flagged: Tracked) -> None:
        """With all that it started lately, which may have been on its orders."""
        family, flagged.tainted = {flagged.number}, True
        lately = self._collector.seen_until - int(2e9 * self._config.state.bundle_seconds)
        for number, tracked in self.images.items():  # parents come before their children
            if tracked.image.parent in family and tracked.image.time > lately:
                family.add(number)
                tracked.tainted = True

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            del self.images[number], self._catalog.images[number]
        self.excluded.difference_update(numbers)

    def assign(self, tracked: Tracked) -> None:
        module, owner = self._catalog.modules[tracked.image.module], tracked.owner
        tracked.excluded, tracked.profile = self._is_excluded(tracked, module), None
        (self.excluded.add if tracked.excluded else self.excluded.discard)(tracked.number)
        if owner and module.digest and not tracked.excluded:
            container = owner.container
            program = Program(
                module.path, module.digest, self._collector.source, owner.uid, owner.unit, container.image
            )
            binary = self.binary(tracked.image.module)
            tracked.profile = self._profiles.meet(
                program,
                container.version,
                lambda old: self._vouchers.of_change(module, binary, container, old),
            )

    def baseline_of(self, number: int) -> Baseline | None:
        tracked = self.images[number]
        return tracked.profile.guard if tracked.profile and not tracked.starting else None

    def review(self, watch: Watch, number: int, standing: Standing) -> Standing:
        """What a library is to a baseline depends on who put it there, and not only on its folder."""
        if standing == Standing.KNOWN or not watch.baseline:
            return standing
        module, binary, tracked = self._catalog.modules[number], self.binary(number), self.images[watch.image]
        if not (module.origin == Origin.FILE and binary and tracked.profile and tracked.owner):
            return standing
        if standing == Standing.CHANGED:
            if any(known.digest and known.path == module.path for known in watch.baseline.about.modules):
                self._changed_library(tracked, tracked.profile, tracked.owner, module, binary)
            return standing
        there_since = max(tracked.profile.progress.since, tracked.owner.container.created)
        was_there = standing == Standing.INSTALLED and binary.status.st_ctime < there_since
        return Standing.INSTALLED if was_there or self._vouchers.of_file(module, binary) else Standing.FOREIGN

    def _changed_library(
        self, tracked: Tracked, profile: Profile, owner: Owner, module: Module, binary: Binary
    ) -> None:
        progress, container = profile.progress, owner.container
        if module.digest in progress.retired or not progress.state.guards:
            return
        who = self._vouchers.of_change(module, binary, container, progress.container_version)
        if who and progress.state == State.MONITORING:
            profile.relearn(f"{module.name} was updated by {who}")
            profile.progress.container_version = container.version
            self._profiles.replaced.add(profile)
            message = f"is being learned anew: {module.path} was updated by {who}. The old baseline is kept"
            self._profiles.tell(profile, "relearning", message)
            return
        tracked.tainted = True
        if module.digest not in progress.unvouched:
            progress.unvouched = [*progress.unvouched, module.digest][-_MOST_REPORTED:]
            profile.is_saved = False
            if who:
                message = f"is frozen, so it does not learn {module.path}, which {who} updated"
                self._profiles.tell(profile, "frozen-change", message, True)
            else:
                message = f"loaded a changed {module.path}, for which nobody vouches"
                advice = f"If you changed it, run `hwmon baseline accept {profile.id}`"
                self._profiles.tell(profile, "unvouched-change", f"{message}. {advice}", True)

    def _begin(self, number: int, is_gone: bool, switched: bool, lossy: bool) -> Tracked:
        image = self._catalog.images[number]
        parent = self.images.get(image.parent)
        # Init moves its children to their units before they run anything.
        inherited = parent.heir if parent and parent.image.pid != 1 else None
        seen = None if is_gone else self._look_up(image)
        owner = seen or inherited
        if seen and switched and inherited and inherited.uid != 0:  # else sudo's user would train root's
            owner = seen._replace(uid=inherited.uid)
        tracked = self.images[number] = Tracked(number, image, owner, seen if switched else owner)
        tracked.tainted = bool(parent and parent.tainted) or (lossy and not seen)
        tracked.own = image.pid == os.getpid() or capped.is_child(image.pid) or bool(parent and parent.own)
        self.assign(tracked)
        profile = tracked.profile
        if profile and profile.progress.state == State.MONITORING and not image.attached:
            if image.forked:
                tracked.grace = parent.grace if parent and parent.grace > image.time else 0
            elif not profile.progress.has_start:
                tracked.grace = image.time + int(self._config.learning.startup_seconds * 1e9)
        tracked.starting = tracked.grace > image.time
        return tracked

    def _look_up(self, image: Image) -> Owner | None:
        return owner_of(image.pid, image.time, self._config.trust.containers)

    def _is_excluded(self, tracked: Tracked, module: Module) -> bool:
        exclude, owner = self._config.exclude, tracked.owner
        if tracked.own or (owner and owner.uid in self._excluded_uids):
            return True
        if owner and owner.unit and any(fnmatchcase(owner.unit, pattern) for pattern in exclude.units):
            return True
        if module.origin != Origin.FILE or not any(fnmatchcase(module.path, p) for p in exclude.paths):
            return False
        # In a mount namespace of their own, anyone can put any file at an excluded path.
        if (owner and owner.container.image) or tracked.excluded:
            return True
        with suppress(OSError):
            if Path(f"/proc/{tracked.image.pid}/ns/mnt").samefile("/proc/1/ns/mnt"):
                return True
        binary = self.binary(tracked.image.module)
        with suppress(OSError):
            return bool(binary and os.path.samestat(Path(module.path).stat(), binary.status))
        return False
