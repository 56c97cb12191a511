"""Syscalls that libc or Python may not wrap. A Python built for old systems has no pidfds or memfds."""

import ctypes
import fcntl
import os
import platform
import select
from typing import BinaryIO

from hwmon.collectors import syscalls

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _ALL_SEALS = 1033, 0xF  # against more seals, shrinking, growing and writing


def system_call(name: str, *arguments: object) -> int:
    number = syscalls.numbers(syscalls.ABI_OF_MACHINE[platform.machine()])[name]
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    if (result := _libc.syscall(ctypes.c_long(number), *words)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def pidfd_open(pid: int) -> int:
    if ctypes.c_int(pid).value != pid:  # the kernel would take its low bits, which name another process
        raise ProcessLookupError(f"there is no process {pid}")
    return system_call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    system_call("pidfd_send_signal", pidfd, number, None, 0)


def has_ended(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))


def sealed_file(data: bytes) -> BinaryIO:
    """A file in memory, which nobody can change."""
    file = os.fdopen(system_call("memfd_create", b"hwmon", _MFD_CLOEXEC | _MFD_ALLOW_SEALING), "wb")
    file.write(data)
    file.flush()
    fcntl.fcntl(file, _F_ADD_SEALS, _ALL_SEALS)
    return file
