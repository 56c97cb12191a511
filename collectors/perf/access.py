"""Why the kernel refuses perf events here, and the remedy."""

import errno
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hwmon.collectors import linux
from hwmon.errors import HostError

CAP_SYS_ADMIN, CAP_PERFMON = 1 << 21, 1 << 38
OWN_PROGRAMS, KERNEL, WHOLE_HOST = 2, 1, 0  # the highest perf_event_paranoid that allows each


class Standing(NamedTuple):
    """What decides whether this process may open perf events."""

    paranoid: int | None  # None if the kernel was built without them
    capabilities: int = 0
    is_filtered: bool = False  # seccomp stops the call before the kernel sees it


class Obstacle(NamedTuple):
    cause: str
    fix: str


def setting(name: str) -> int | None:
    with suppress(OSError):
        return int(Path("/proc/sys/kernel", name).read_text())
    return None


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def standing() -> Standing:
    status = dict(re.findall(rb"^(CapEff|Seccomp):\s*(\w+)", Path("/proc/self/status").read_bytes(), re.M))
    # perf asks for capabilities in the first user namespace, where root of another has none.
    users = Path("/proc/self/uid_map")
    counts = not users.exists() or users.read_text().split() == ["0", "0", str(2**32 - 1)]
    is_filtered = False
    if int(status.get(b"Seccomp", 0)):
        try:
            linux.system_call("perf_event_open", None, 0, -1, -1, 0)
        except OSError as error:  # the kernel itself answers a null attr with one of these two
            is_filtered = error.errno not in (errno.EFAULT, errno.EACCES)
    return Standing(setting("perf_event_paranoid"), int(status[b"CapEff"], 16) * counts, is_filtered)


def obstacle(needed: int, here: Standing | None = None) -> Obstacle | None:
    """What keeps us from something that the level `needed` allows to anyone, if anything does."""
    level, capabilities, is_filtered = here or standing()
    if level is None:
        return Obstacle("this kernel has no perf events", "Use a kernel built with CONFIG_PERF_EVENTS.")
    # Above 2, Debian's and Ubuntu's kernels accept only CAP_SYS_ADMIN.
    name, enough = ("PERFMON", CAP_PERFMON) if level <= OWN_PROGRAMS else ("SYS_ADMIN", 0)
    is_too_high = level > needed and not capabilities & (CAP_SYS_ADMIN | enough)
    sysctl = f"`sudo sysctl kernel.perf_event_paranoid={needed}`"
    if is_filtered:
        fix = f"Start the container with `--cap-add {name}`, or allow perf_event_open in its seccomp profile"
        fix += f" and run {sysctl} on its host." if is_too_high else "."
        return Obstacle("a seccomp filter blocks perf_event_open", fix)
    if is_too_high:
        aside = "" if enough else " (CAP_PERFMON is not enough)"
        return Obstacle(
            f"kernel.perf_event_paranoid is {level}",
            f"Run as root or with CAP_{name}{aside}, or run {sysctl}.",
        )
    return None


def explain(error: OSError, needed: int = OWN_PROGRAMS) -> Obstacle:
    """Why perf_event_open failed."""
    if error.errno in (errno.EACCES, errno.EPERM, errno.ENOSYS) and (found := obstacle(needed)):
        return found
    if isinstance(error, PermissionError):
        return Obstacle("the target belongs to another user, or a security module forbids it", "Run as root.")
    if error.errno == errno.EMFILE:
        return Obstacle("too many open files", "Raise `ulimit -n`, or watch a cgroup instead.")
    return Obstacle(f"perf_event_open: {error.strerror}", "Run `hwmon doctor`.")


def refusal(error: OSError, what: str, needed: int = OWN_PROGRAMS) -> HostError:
    cause, fix = explain(error, needed)
    return HostError(f"cannot sample {what}: {cause}", fix)
