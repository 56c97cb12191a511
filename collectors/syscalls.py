"""Syscall names, and which of their arguments a trace keeps."""

from functools import cache
from typing import NamedTuple

from hwmon.collectors.schema import Abi, call_code, split_call

ABI_OF_MACHINE = {
    "x86_64": Abi.X86_64,
    "i686": Abi.I386,
    "aarch64": Abi.ARM64,
    "armv7l": Abi.ARM,
    "riscv64": Abi.RISCV64,
}

COMPAT_ABI = {Abi.X86_64: Abi.I386, Abi.ARM64: Abi.ARM}

NOT_KEPT = -1
OPENS = ("open", "openat")
WRITES_OR_CREATES = 0o1103  # among their flags: O_ACCMODE, O_CREAT and O_TRUNC


class Kept(NamedTuple):
    """Which argument goes to each column. Only scalars and buffer addresses: never what they point to."""

    address: int = NOT_KEPT
    value: int = NOT_KEPT  # a size
    flags: int = NOT_KEPT  # selects what the call does


ARGUMENTS = {
    **dict.fromkeys(("read", "write", "pread64", "pwrite64", "sendto", "recvfrom"), Kept(address=1, value=2)),
    **dict.fromkeys(("mmap", "mmap2"), Kept(value=1, flags=2)),
    **dict.fromkeys(("mprotect", "pkey_mprotect"), Kept(address=0, value=1, flags=2)),
    "mremap": Kept(address=0, value=2),
    "munmap": Kept(address=0, value=1),
    "open": Kept(flags=1),
    "openat": Kept(flags=2),
    **dict.fromkeys(("socket", "ptrace", "prctl", "bpf", "unshare", "personality"), Kept(flags=0)),
    **dict.fromkeys(("kill", "memfd_create", "setns"), Kept(flags=1)),
}


@cache
def numbers(abi: Abi) -> dict[str, int]:
    import system_calls

    if abi == Abi.UNKNOWN:
        return {}
    return system_calls.syscalls().load_arch_table(abi.name.lower())


@cache
def _names(abi: Abi) -> dict[int, str]:
    return {number: name for name, number in numbers(abi).items()}


def call_name(code: int) -> str:
    abi, number = split_call(code)
    return _names(abi).get(number, f"syscall_{number}")


@cache
def codes_of(names: tuple[str, ...]) -> list[int]:
    tables = {abi: numbers(abi) for abi in Abi}
    return [call_code(abi, table[name]) for abi, table in tables.items() for name in names if name in table]


def call_named(name: str, abi: Abi = Abi.X86_64) -> int:
    return call_code(abi, numbers(abi)[name])
