"""Stops the process that was judged, and never a later one with its pid."""

import os
import signal

from hwmon.collectors import linux, procfs
from hwmon.errors import HostError

_KERNEL_THREAD = 0x200000  # PF_KTHREAD


def stop(pid: int, since: int, dry_run: bool) -> str:
    """Kill one process. Returns killed, would-kill, gone, protected or failed."""
    if pid <= 1 or pid == os.getpid():
        return "protected"
    try:
        procfs.check_pid_namespace()
        # Open first, check second: the descriptor then names the checked process, or one that has ended.
        pidfd = linux.pidfd_open(pid)
        try:
            if not procfs.is_same_process(pid, since):
                return "gone"
            if int(procfs.stat_fields(pid)[6]) & _KERNEL_THREAD:
                return "protected"
            if linux.has_ended(pidfd):
                return "gone"
            linux.pidfd_send_signal(pidfd, 0 if dry_run else signal.SIGKILL)
        finally:
            os.close(pidfd)
    except ProcessLookupError, FileNotFoundError:
        return "gone"
    except OSError, HostError:
        return "failed"
    return "would-kill" if dry_run else "killed"
