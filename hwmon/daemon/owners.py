"""Finds the user, systemd unit and container image that a process belongs to."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from hwmon.collectors import procfs

_CONTAINER = re.compile(r"(?:(?:docker|libpod|crio|cri-containerd|nerdctl)-)?([0-9a-f]{64})(?:\.scope)?")
_ONE_OFF = re.compile(r"run-\w[\w-]*\.service")  # from systemd-run
_PER_CONNECTION = re.compile(r"@\d+-.*(?=\.service)")
_IMAGE_ANNOTATIONS = ("io.kubernetes.cri.image-name", "nerdctl/image")


class Container(NamedTuple):
    image: str = ""  # without its tag
    version: str = ""
    created: float = 0


class Owner(NamedTuple):
    uid: int  # the real one, as the effective one may be a setuid program's
    unit: str = ""
    container: Container = Container()


def owner_of(pid: int, since: int, root: str = "/") -> Owner | None:
    """None if the process that had `pid` at `since` is gone. Container runtimes keep files in `root`."""
    try:
        cgroups = procfs.read_small(f"/proc/{pid}/cgroup")
        uid = int(procfs.read_small(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(maxsplit=1)[0])
    except OSError, IndexError:
        return None
    return Owner(uid, *place_of(cgroups, root)) if procfs.is_same_process(pid, since) else None


@lru_cache(1024)
def place_of(cgroups: bytes, root: str) -> tuple[str, Container]:
    """The unit or the container, from /proc/PID/cgroup.

    The outermost unit decides, since whoever runs in it may make and name cgroups below it.
    """
    lines = (line.split(":", 2) for line in cgroups.decode(errors="backslashreplace").splitlines())
    paths = {line[1]: line[2] for line in lines if len(line) == 3 and line[2] != "/"}
    parts = (paths.get("") or paths.get("name=systemd", "")).removesuffix(" (deleted)").split("/")
    units = [part for part in parts if part.endswith(".service")]
    if units and units[0].startswith("user@"):
        services = [unit for unit in units[1:] if not _ONE_OFF.fullmatch(unit)]
        return (f"user/{services[0]}" if services else ""), Container()
    if units:
        return ("" if _ONE_OFF.fullmatch(units[0]) else _PER_CONNECTION.sub("@", units[0])), Container()
    for part in parts:
        if found := _CONTAINER.fullmatch(part.rpartition(":")[2]):
            return "", _container(found[1], Path(root))
    return "", Container()


def _container(identity: str, root: Path) -> Container:
    for read in (_docker, _containerd, _podman):
        with suppress(OSError, ValueError, LookupError, TypeError, StopIteration):
            name, version, folder = read(identity, root)
            untagged = re.sub(r"(:[^/@]*)?(@.*)?$", "", name, count=1)
            # A runtime adds files to the folder as it starts the container, and seldom afterwards.
            created = min(entry.lstat().st_mtime for entry in (folder, *folder.iterdir()))
            return Container(name if untagged == "sha256" else untagged, version, created)
    return Container(identity[:12])


def _docker(identity: str, root: Path) -> tuple[str, str, Path]:
    folder = root / "var/lib/docker/containers" / identity
    config = msgspec.json.decode((folder / "config.v2.json").read_bytes())
    return config["Config"]["Image"], config["Image"], folder


def _containerd(identity: str, root: Path) -> tuple[str, str, Path]:
    file = next(root.glob(f"run/containerd/io.containerd.runtime.v2.task/*/{identity}/config.json"))
    annotations = msgspec.json.decode(file.read_bytes())["annotations"]
    name = next(annotations[key] for key in _IMAGE_ANNOTATIONS if key in annotations)
    return name, name, file.parent


def _podman(identity: str, root: Path) -> tuple[str, str, Path]:
    """And CRI-O, which shares its storage."""
    folder = root / "var/lib/containers/storage/overlay-containers"
    lists = (msgspec.json.decode(file.read_bytes()) for file in folder.glob("*containers.json"))
    entry = next(entry for entries in lists for entry in entries if entry["id"] == identity)
    return msgspec.json.decode(entry["metadata"])["image-name"], entry["image"], folder / identity
