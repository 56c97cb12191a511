"""The perf events that hwmon opens."""

import platform
import time
from collections.abc import Iterable
from typing import NamedTuple

from hwmon.collectors.perf import abi
from hwmon.collectors.perf.layouts import Meaning
from hwmon.collectors.perf.tracefs import tracepoint_id
from hwmon.collectors.records import What
from hwmon.collectors.syscalls import OPENS, WRITES_OR_CREATES

_EVERY_RECORD = abi.SAMPLE_IDENTIFIER | abi.SAMPLE_TID | abi.SAMPLE_TIME
MARK = abi.SAMPLE_STREAM_ID
_WRITING = f"flags & {WRITES_OR_CREATES}"


class Event(NamedTuple):
    attr: abi.Attr
    meaning: Meaning = Meaning()
    cpus: frozenset[int] | None = None  # all, unless its PMU serves only some
    follows: bool = False  # it joins the group of the event before it
    condition: str = ""  # on a tracepoint's fields; the kernel records only the hits that meet it


def new_attr(kind: int, config: int, period: int, fields: int = 0, **more: int) -> abi.Attr:
    """What all events that share a ring must agree on."""
    attr = abi.Attr(
        type=kind, config=config, sample_period=period, sample_type=_EVERY_RECORD | fields, **more
    )
    attr.sample_id_all = attr.use_clockid = 1
    attr.clockid = time.CLOCK_MONOTONIC
    if attr.sample_regs_user:
        attr.sample_type |= abi.SAMPLE_REGS_USER
    return attr


def pointer_registers() -> int:
    return sum(1 << bit for bit in abi.POINTER_REGISTERS.get(platform.machine(), ()))


def side_band() -> Event:
    """Counts nothing, and reports mappings, execs, forks and exits."""
    reports = dict.fromkeys(("mmap", "mmap2", "mmap_data", "comm", "comm_exec", "task"), 1)
    return Event(new_attr(abi.TYPE_SOFTWARE, abi.SW_DUMMY, 1, exclude_kernel=1, exclude_hv=1, **reports))


def timer(rate: int, kernel: bool) -> Event:
    registers = abi.X86_GENERAL_REGISTERS if platform.machine() == "x86_64" else pointer_registers()
    attr = new_attr(
        abi.TYPE_SOFTWARE,
        abi.SW_CPU_CLOCK,
        10**9 // rate,
        abi.SAMPLE_IP | abi.SAMPLE_PERIOD,
        sample_regs_user=registers,
        exclude_kernel=not kernel,
        exclude_idle=1,
    )
    return Event(attr)


def faults(thinning: int = 1) -> Event:
    """User-mode faults only, so that root and an ordinary user record the same ones."""
    fields = abi.SAMPLE_IP | abi.SAMPLE_ADDR
    attr = new_attr(
        abi.TYPE_SOFTWARE,
        abi.SW_PAGE_FAULTS,
        thinning,
        fields,
        sample_regs_user=pointer_registers(),
        exclude_kernel=1,
    )
    return Event(attr, Meaning(What.FAULT, worth=thinning if thinning > 1 else 0))


def all_syscalls() -> list[Event]:
    """Every entry and return, of 32-bit calls too. Empty if tracepoints are closed to us."""
    wanted = (("raw_syscalls/sys_enter", What.SYSCALL), ("raw_syscalls/sys_exit", What.RETURN))
    return [event for name, what in wanted if (event := _tracepoint(name, what))]


def marked(wanted: Iterable[Event]) -> list[Event]:
    """Give events a field that no others have, so that their records can be told apart."""
    wanted = list(wanted)
    for event in wanted:
        event.attr.sample_type |= MARK
    return wanted


def chosen_syscalls(names: Iterable[str]) -> dict[str, list[Event]]:
    """Each call's own tracepoint, which costs other calls least. Those that the kernel lacks are left out.

    Opens need `reading_opens` as well.
    """
    chosen = {name: [entry] for name in names if (entry := _entry(name, _WRITING * (name in OPENS)))}
    if "mremap" in chosen and (result := _tracepoint("syscalls/sys_exit_mremap", What.RETURN)):
        chosen["mremap"].append(result)
    return chosen


def reading_opens(names: Iterable[str]) -> list[Event]:
    """They far outnumber the other telling calls, so they are events that can be thinned on their own."""
    return [entry for name in names if name in OPENS and (entry := _entry(name, f"!({_WRITING})"))]


def _entry(name: str, condition: str) -> Event | None:
    event = _tracepoint(f"syscalls/sys_enter_{name}", What.SYSCALL)
    return event and event._replace(condition=condition)


def _tracepoint(name: str, what: What) -> Event | None:
    if (config := tracepoint_id(name)) is None:
        return None
    registers = pointer_registers() | (1 << abi.X86_CX if platform.machine() == "x86_64" else 0)
    return Event(
        new_attr(abi.TYPE_TRACEPOINT, config, 1, abi.SAMPLE_RAW, sample_regs_user=registers), Meaning(what)
    )
