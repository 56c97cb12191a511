"""The events of the hardware samplers, Intel PEBS and AMD IBS.

They sample at a frequency, which the kernel keeps by adjusting the period. So the cost is known in
advance, and so is the CPU time that a sample stands for.
"""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwmon.collectors.perf import abi, access
from hwmon.collectors.perf.events import Event, new_attr, pointer_registers
from hwmon.collectors.perf.layouts import Meaning
from hwmon.collectors.perf.pmu import DEVICES, Pmu
from hwmon.collectors.schema import Access
from hwmon.errors import HostError

_FIELDS = abi.SAMPLE_IP | abi.SAMPLE_ADDR | abi.SAMPLE_WEIGHT | abi.SAMPLE_DATA_SRC
# Level 2 gives the exact ip. Level 3 ties the event to one counter and lengthens its period.
_PRECISE = 2
_DIRECTIONS = {"mem-loads": Access.READ, "mem-stores": Access.WRITE}
_USE_TIMER = "Use --source timer."


def pebs(rate: int, kernel: bool, devices: Path = DEVICES) -> list[Event]:
    """Loads and stores share the rate, on each kind of core."""
    with _reading_sysfs("PEBS"):
        pmus = [Pmu(folder) for folder in sorted([*devices.glob("cpu"), *devices.glob("cpu_*")])]
        if not pmus or not all(_has_pebs(pmu) for pmu in pmus):
            raise HostError(
                "no PEBS", f"It needs an Intel CPU, and most virtual machines hide it. {_USE_TIMER}"
            )
        return [event for pmu in pmus for event in _pebs_events(pmu, rate, kernel)]


def _has_pebs(pmu: Pmu) -> bool:
    return pmu.has("events/mem-loads") and pmu.capability("max_precise", _PRECISE) > 0


def _pebs_events(pmu: Pmu, rate: int, kernel: bool) -> Iterator[Event]:
    modes = {"exclude_kernel": not kernel, "exclude_hv": not kernel}
    if has_aux := pmu.has("events/mem-loads-aux"):
        # Without this ahead of them in their group, loads fail with ENODATA. It need not sample.
        yield Event(new_attr(pmu.type, period=0, **pmu.event("mem-loads-aux"), **modes), cpus=pmu.cpus)
    names = [name for name in _DIRECTIONS if pmu.has(f"events/{name}")]  # Nehalem has no stores
    frequency = _allowed(rate // len(names))
    precise = min(pmu.capability("max_precise", _PRECISE), _PRECISE)
    for name in names:
        attr = _sampling_attr(pmu, frequency, precise_ip=precise, **pmu.event(name), **modes)
        meaning = Meaning(access=_DIRECTIONS[name], worth=10**9 // (frequency * len(names)))
        yield Event(attr, meaning, pmu.cpus, follows=has_aux and name == "mem-loads")


def ibs(rate: int, kernel: bool, devices: Path = DEVICES) -> list[Event]:
    """It picks any operation, by cycles. Those that are no load or store give samples without an address."""
    if not (devices / "ibs_op").exists():
        raise HostError("no IBS", f"It needs an AMD CPU, and virtual machines hide it. {_USE_TIMER}")
    # Nothing in sysfs shows that the driver fills in addresses, which it does from 6.1 on.
    if [int(part) for part in re.findall(r"\d+", platform.release())[:2]] < [6, 1]:
        raise HostError("IBS needs Linux 6.1", _USE_TIMER)
    with _reading_sysfs("IBS"):
        pmu = Pmu(devices / "ibs_op")
        filters = not kernel and pmu.has("format/swfilt")
        fields = {**pmu.encode("swfilt"), "exclude_kernel": 1} if filters else {"config": 0}
    # Without swfilt the driver refuses every exclude_* bit, so it is we who drop the kernel's samples.
    if not kernel and not filters and (obstacle := access.obstacle(access.KERNEL)):
        raise HostError("IBS needs the right to sample the kernel", obstacle.fix)
    frequency = _allowed(rate)
    meaning = Meaning(worth=10**9 // frequency, user_only=not kernel)
    return [Event(_sampling_attr(pmu, frequency, **fields), meaning)]


def _sampling_attr(pmu: Pmu, frequency: int, config: int, **more: int) -> abi.Attr:
    return new_attr(
        pmu.type, config, frequency, _FIELDS, freq=1, sample_regs_user=pointer_registers(), **more
    )


def _allowed(frequency: int) -> int:
    """The kernel lowers this limit when its handlers are slow, and refuses a frequency above it."""
    return max(1, min(frequency, access.setting("perf_event_max_sample_rate") or frequency))


@contextmanager
def _reading_sysfs(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise HostError(f"{source} has unreadable sysfs files", f"{_USE_TIMER} The cause: {error}") from error
