"""Looks up the ids of tracepoints."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from hwmon.collectors.linux import system_call

_USUAL_PLACES = ("/sys/kernel/tracing", "/sys/kernel/debug/tracing")
_CLOSE_ON_EXEC, _FSCONFIG_CMD_CREATE, _MOUNT_ATTR_RDONLY = 1, 6, 1


@cache
def _events_folder() -> Path | None:
    for place in _USUAL_PLACES:
        with suppress(OSError):
            if Path(place, "events").is_dir():
                return Path(place, "events")
    # Containers and small VMs often leave it unmounted. A detached mount changes nothing for anyone else.
    with suppress(OSError):
        context = system_call("fsopen", b"tracefs", _CLOSE_ON_EXEC)
        system_call("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return Path(
            f"/proc/self/fd/{system_call('fsmount', context, _CLOSE_ON_EXEC, _MOUNT_ATTR_RDONLY)}/events"
        )
    return None


@cache
def tracepoint_id(name: str) -> int | None:
    """The id of, say, `raw_syscalls/sys_enter`. None if the kernel lacks it or tracefs is closed to us."""
    with suppress(OSError):
        if folder := _events_folder():
            return int((folder / name / "id").read_text())
    return None
