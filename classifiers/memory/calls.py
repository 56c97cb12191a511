"""What each syscall means as evidence."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.schema import Abi, call_code
from hwmon.collectors.syscalls import OPENS, WRITES_OR_CREATES, codes_of

CALL = np.dtype(
    [
        ("weight", "f4"),  # in nats, when a program first makes it
        ("flags", "u4"),  # the bits that select what it does
        ("paced", "?"),  # file or network activity, whose rate is evidence too
        ("ends_epoch", "?"),
    ],
    align=True,
)

_WEIGHTS = {
    # They come and go with memory pressure, timing and signals.
    0.0: "brk mmap mmap2 munmap mremap madvise mprotect futex sched_yield rt_sigreturn restart_syscall "
    "clock_gettime gettimeofday time getrandom nanosleep clock_nanosleep exit exit_group rt_sigprocmask",
    5.0: "rename renameat renameat2 unlink unlinkat rmdir chmod fchmod fchmodat chown fchown fchownat link "
    "linkat symlink symlinkat truncate kill fork vfork",
    9.0: "socket connect bind listen accept accept4 execve setuid setreuid setresuid capset chroot",
    14.0: "ptrace process_vm_readv process_vm_writev memfd_create execveat bpf init_module finit_module "
    "delete_module kexec_load setns unshare mount pivot_root userfaultfd personality",
}
_ANY_OTHER = 1.5
_PACED = (
    "open openat creat rename renameat renameat2 unlink unlinkat truncate ftruncate chmod fchmodat "
    "socket connect accept accept4 sendto execve"
)
_FLAGS = {**dict.fromkeys(OPENS, WRITES_OR_CREATES), "socket": 0xFF, "ptrace": 0xFFFF}

# Rare in most programs and rich in evidence, so worth recording at all times.
TELLING = tuple(sorted({"mremap", *OPENS, *" ".join(names for w, names in _WEIGHTS.items() if w).split()}))


@cache
def call_table() -> NDArray:
    """A row for each call code."""
    table = np.zeros(call_code(Abi.UNKNOWN + 1, 0), CALL)
    table["weight"], table["ends_epoch"] = _ANY_OTHER, True
    for weight, names in _WEIGHTS.items():
        table["weight"][codes_of(tuple(names.split()))] = weight
    table["paced"][codes_of(tuple(_PACED.split()))] = True
    for name, bits in _FLAGS.items():
        table["flags"][codes_of((name,))] = bits
    table["ends_epoch"][codes_of(("mremap",))] = False  # its results are recorded when no others are
    return table
