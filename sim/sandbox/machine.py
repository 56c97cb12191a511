"""One QEMU process: unprivileged, with no device but serial ports, and tied to our own life."""

import os
import pwd
import selectors
import socket
import stat
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hwmon.collectors import linux
from hwmon.errors import HostError
from hwmon.sim.sandbox import guest
from hwmon.sim.sandbox.tools import Tools

_KVM = Path("/dev/kvm")
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_KERNEL_OPTIONS = f"console=ttyS0 quiet panic=-1 no5lvl cryptomgr.notests rdinit={guest.INIT}"
# Without icount, a timer interrupts only between translated blocks, and all samples fall on their starts.
# At a fixed 4 ns an instruction, the host's load has no effect on what is sampled.
# QEMU 7.2 gathers from the wrong addresses when the index is in ymm4, so AVX2 is not offered.
_EMULATED = ("-accel", "tcg,tb-size=256", "-cpu", "max,avx2=off", "-icount", "shift=2")
_ACCELERATED = ("-accel", "kvm", "-cpu", "host,pmu=off")
# The death signal is set after the fork, so a parent that died in between must be noticed.
_UNLESS_ORPHANED = 'ulimit -c 0; [ "$PPID" = "$0" ] && exec "$@"'
_KEPT_BYTES = 4096


@dataclass(frozen=True)
class Hardware:
    tools: Tools
    memory: int  # MiB
    kvm: bool

    @property
    def options(self) -> list[str]:
        ports = (f"virtserialport,chardev={name},nr={at}" for at, name in enumerate(guest.PORTS, 1))
        return [
            *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
            *("-sandbox", _SECCOMP, "-machine", "pc,vmport=off,smm=off", "-m", str(self.memory)),
            *(_ACCELERATED if self.kvm else _EMULATED),
            *("-append", _KERNEL_OPTIONS, "-serial", "chardev:console"),
            *("-device", f"virtio-serial-pci,max_ports={len(guest.PORTS) + 1}"),
            *(word for port in ports for word in ("-device", port)),
        ]


def may_use_kvm() -> bool:
    """Root's guests run as nobody, who gets there through the device's group or not at all."""
    if os.geteuid():
        return os.access(_KVM, os.R_OK | os.W_OK)
    with suppress(OSError):
        status = _KVM.stat()
        return bool(status.st_mode & stat.S_IWOTH or (status.st_gid and status.st_mode & stat.S_IWGRP))
    return False


class Ended(HostError):
    """QEMU, or what it runs, has given up."""


class Machine:
    """Moves bytes to and from a guest. Whatever the guest sends, only a bounded amount is kept here."""

    def __init__(self, sockets: dict[str, socket.socket], selector: selectors.BaseSelector) -> None:
        self.sockets, self._selector = sockets, selector
        self.sinks: dict[str, Callable[[bytes], object]] = {}
        self.received = dict.fromkeys(sockets, 0)
        self._tails = dict.fromkeys(sockets, b"")
        self._unsent = memoryview(b"")
        for name in sockets.keys() - {"monitor"}:
            sockets[name].setblocking(False)
            selector.register(sockets[name], selectors.EVENT_READ, name)

    def send(self, data: bytes) -> None:
        self._unsent = memoryview(bytes(self._unsent) + data)

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether the condition came true in time."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if self.said("failed") is not None:
                raise self.failure("the guest could not record")
            if len(self._selector.get_map() or ()) < len(self.sockets) - ("monitor" in self.sockets):
                raise self.failure("QEMU ended")
            wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._selector.modify(self.sockets["control"], wanted, "control")
            for key, events in self._selector.select(min(left, 0.2)):
                self._serve(key.data, events)
        return True

    def said(self, word: str) -> list[int] | None:
        """The numbers on the guest's line that starts with this word, if that has come."""
        for line in self._tails["control"].split(b"\n")[:-1]:
            first, *rest = line.split(b" ")
            if first == word.encode() and all(each.isdigit() and len(each) < 20 for each in rest):
                return [int(each) for each in rest]
        return None

    def has_delivered(self, word: str, before: int = 0) -> bool:
        """Whether the line has come, and all that was sent ahead of it. A snapshot holds `before` bytes."""
        counts = (self.said(word) or [])[-3:]
        got = (self.received["perf"] + before, self.received["stdout"], self.received["stderr"])
        return len(counts) == len(got) and all(have >= sent for have, sent in zip(got, counts, strict=True))

    def failure(self, what: str) -> Ended:
        for name in ("console", "qemu"):
            self._serve(name, selectors.EVENT_READ)
        # A panic's call trace says less than the lines before it.
        console = self._tails["console"].partition(b"Kernel panic")[0]
        lines = (self._tails["qemu"] or console).decode(errors="replace").strip().splitlines()
        return Ended(f"{what}: {' / '.join(lines[-4:])}" if lines else what)

    def _serve(self, name: str, events: int) -> None:
        channel = self.sockets[name]
        if events & selectors.EVENT_WRITE:
            with suppress(BlockingIOError, ConnectionError):
                self._unsent = self._unsent[channel.send(self._unsent[: 1 << 20]) :]
        try:
            data = channel.recv(1 << 20)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self.received[name] += len(data)
        if not data:
            with suppress(KeyError):
                self._selector.unregister(channel)
        elif name in self.sinks:
            self.sinks[name](data)
        else:
            self._tails[name] = (self._tails[name] + data)[-_KEPT_BYTES:]


@contextmanager
def started(hardware: Hardware, *, initramfs: bytes = b"", state: int | None = None) -> Iterator[Machine]:
    """Boot an initramfs, or resume from the state at a descriptor. QEMU gets no path of the user's."""
    with ExitStack() as ours, ExitStack() as theirs:

        def in_memory(data: bytes) -> str:
            file = theirs.enter_context(linux.sealed_file(data))
            passed.append(file.fileno())
            return f"/proc/self/fd/{file.fileno()}"

        sockets, ends = {}, {}
        for name in (*guest.PORTS, "console", "qemu", *["monitor"] * (state is None)):
            near, far = socket.socketpair()
            sockets[name], ends[name] = ours.enter_context(near), theirs.enter_context(far).fileno()
        log, passed = ends.pop("qemu"), list(ends.values())
        options = [word for name, fd in ends.items() for word in ("-chardev", f"socket,id={name},fd={fd}")]
        options += ["-kernel", in_memory(hardware.tools.kernel.read_bytes())]
        if state is None:
            options += ["-initrd", in_memory(initramfs), "-mon", "chardev=monitor,mode=control"]
        else:
            options += ["-incoming", f"fd:{state}"]
            passed.append(state)
        process = subprocess.Popen(
            [*_confined(hardware), hardware.tools.qemu, *hardware.options, *options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=passed,
            cwd="/",
            env={},
            start_new_session=True,
        )
        ours.callback(process.wait)
        ours.callback(process.kill)
        theirs.close()
        yield Machine(sockets, ours.enter_context(selectors.DefaultSelector()))


def _confined(hardware: Hardware) -> Sequence[str | Path]:
    options = ["--no-new-privs", "--pdeathsig=KILL"]
    if not os.geteuid():
        nobody = pwd.getpwnam("nobody")
        group = _KVM.stat().st_gid if hardware.kvm else 0
        options += [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"]
        options += [f"--groups={group}" if group else "--clear-groups"]
    return [hardware.tools.setpriv, *options, "/bin/sh", "-c", _UNLESS_ORPHANED, str(os.getpid())]
