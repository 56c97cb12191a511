import os
import select
import signal
import subprocess

import pytest

from hwmon.collectors import linux


def test_a_pidfd_signals_its_process_and_tells_when_that_has_ended():
    with subprocess.Popen(["sleep", "60"]) as process, os.fdopen(linux.pidfd_open(process.pid)) as handle:
        assert not linux.has_ended(handle.fileno()) and not os.get_inheritable(handle.fileno())
        linux.pidfd_send_signal(handle.fileno(), signal.SIGTERM)
        assert select.select([handle], [], [], 60)[0] and linux.has_ended(handle.fileno())
        assert process.wait() == -signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            linux.pidfd_send_signal(handle.fileno(), 0)


@pytest.mark.parametrize("beyond", [1 << 32, 1 << 64])
def test_a_pid_too_large_names_no_other_process(beyond):
    with pytest.raises(ProcessLookupError):
        linux.pidfd_open(os.getpid() + beyond)


def test_a_sealed_file_keeps_its_bytes():
    with linux.sealed_file(b"kept") as file:
        with pytest.raises(PermissionError):
            os.pwrite(file.fileno(), b"x", 0)
        with pytest.raises(PermissionError):
            os.ftruncate(file.fileno(), 0)
        assert os.pread(file.fileno(), 9, 0) == b"kept" and not os.get_inheritable(file.fileno())
