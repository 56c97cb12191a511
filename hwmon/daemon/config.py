"""The daemon's configuration file. docs/configuration.md describes every key."""

import difflib
import grp
import os
import pwd
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from hwmon.alerts.settings import AlertSettings, MetricsSettings
from hwmon.errors import InputError

DEFAULT_FILE = Path("/etc/hwmon/hwmon.toml")
DEFAULT_STATE = Path("/var/lib/hwmon")
_MOST_BYTES = 1 << 20
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
_Rate = Annotated[int, Meta(ge=1, le=100_000)]
_Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Sampling(_Table, frozen=True):
    cgroup: _Text = ""
    source: str = "auto"
    rate: _Rate = 99
    suspect_rate: _Rate = 997
    budget_percent: Annotated[float, Meta(gt=0, le=100)] = 1.0
    syscalls: bool = True
    faults: bool = True
    interval_seconds: Annotated[float, Meta(ge=0.01, le=10)] = 2.0
    ring_kib: Annotated[int, Meta(ge=16, le=1 << 20)] = 2048

    def __post_init__(self) -> None:
        if self.ring_kib.bit_count() != 1:
            raise ValueError("`ring_kib` must be a power of two")


class Detection(_Table, frozen=True):
    model: _Text | tuple[_Text, ...] = ""
    false_alerts_per_day: Annotated[float, Meta(ge=1e-9, le=1e6)] = 0.1

    @property
    def models(self) -> list[Path]:
        return [Path(each) for each in ([self.model] if isinstance(self.model, str) else self.model) if each]


class Learning(_Table, frozen=True):
    min_seconds: _Seconds = 120
    min_samples: Annotated[int, Meta(ge=0)] = 3000
    idle_seconds: _Seconds = 86_400
    settle_seconds: _Seconds = 86_400
    startup_seconds: _Seconds = 10


class Trust(_Table, frozen=True):
    dpkg: _Text = "/var/lib/dpkg"
    rpm: _Text = "/var/lib/rpm"
    containers: _Text = "/"
    paths: tuple[_Text, ...] = ()


class Exclude(_Table, frozen=True):
    paths: tuple[_Text, ...] = ()
    units: tuple[_Text, ...] = ()
    users: tuple[_Text | int, ...] = ()

    def __post_init__(self) -> None:
        self.uids()

    def uids(self) -> set[int]:
        try:
            return {user if isinstance(user, int) else pwd.getpwnam(user).pw_uid for user in self.users}
        except KeyError as error:
            raise ValueError(f"no such user: {error.args[0].rpartition(': ')[2]}") from error


class StateSettings(_Table, frozen=True):
    dir: _Text = ""
    quota_mib: Annotated[float, Meta(ge=0.01, le=1e9)] = 512
    bundle_seconds: Annotated[float, Meta(ge=0.1, le=600)] = 10


class Control(_Table, frozen=True):
    group: _Text = ""

    def __post_init__(self) -> None:
        self.gid()

    def gid(self) -> int | None:
        try:
            return grp.getgrnam(self.group).gr_gid if self.group else None
        except KeyError as error:
            raise ValueError(f"no such group: '{self.group}'") from error


class Config(_Table, frozen=True):
    sampling: Sampling = field(default_factory=Sampling)
    detection: Detection = field(default_factory=Detection)
    learning: Learning = field(default_factory=Learning)
    trust: Trust = field(default_factory=Trust)
    exclude: Exclude = field(default_factory=Exclude)
    state: StateSettings = field(default_factory=StateSettings)
    control: Control = field(default_factory=Control)
    alerts: AlertSettings = field(default_factory=AlertSettings)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)

    @property
    def state_dir(self) -> Path:
        return Path(self.state.dir or os.environ.get("STATE_DIRECTORY") or DEFAULT_STATE).absolute()

    @property
    def alerts_file(self) -> Path:
        return Path(self.alerts.file) if self.alerts.file else self.state_dir / "alerts.jsonl"

    def changed(self, table: str, **values: Any) -> Config:
        return replace(self, **{table: replace(getattr(self, table), **values)})


# The keys that the command line's options set. A relative path in the file starts from the file's folder.
PATH_KEYS = {
    "model": ("detection", "model"),
    "cgroup": ("sampling", "cgroup"),
    "state_dir": ("state", "dir"),
    "alerts": ("alerts", "file"),
}
# A running daemon cannot change these.
FIXED_KEYS = (
    *(("sampling", key) for key in ("cgroup", "source", "syscalls", "faults", "ring_kib")),
    ("state", "dir"),
)


def load(file: Path | None = None, **options: Path | list[Path] | None) -> Config:
    """The file's settings, or the default file's if there is one, under `options` from PATH_KEYS."""
    file = file or (DEFAULT_FILE if os.access(DEFAULT_FILE, os.R_OK) else None)
    config = _read(file) if file else Config()
    for option, (table, key) in PATH_KEYS.items():
        value, base = getattr(getattr(config, table), key), file.parent if file else Path()
        if given := options.get(option):
            value, base = given, Path()
        is_list = isinstance(value, tuple | list)
        value = tuple(_absolute(base, each) for each in value) if is_list else _absolute(base, value)
        config = config.changed(table, **{key: value})
    return config


def _absolute(base: Path, path: str | Path) -> str:
    return str(path if str(path) in ("", "-") else (base / path).absolute())


def _read(file: Path) -> Config:
    try:
        with file.open("rb") as stream:
            if len(data := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise InputError(f"{file}: over 1 MiB, so not a configuration")
        return msgspec.convert(tomllib.loads(data.decode("utf-8-sig")), Config)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file}: not UTF-8 text, at byte {error.start}", "Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file}: not TOML: {error}") from error
    except msgspec.ValidationError as error:
        raise _refusal(file, str(error)) from error


def _refusal(file: Path, message: str) -> InputError:
    cause, _, place = message.partition(" - at `$.")
    place = place.rstrip("`")
    if not (unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL)):
        return InputError(f"{file}: {place}: {cause}", "docs/configuration.md lists the keys.")
    key = f"{place}.{unknown[1]}".lstrip(".")
    tables = msgspec.to_builtins(Config())
    known = [*tables, *(f"{table}.{name}" for table, names in tables.items() for name in names)]
    elsewhere = [name for name in known if name.endswith(f".{unknown[1].lower()}")]
    near = elsewhere or difflib.get_close_matches(key.lower(), known, 1, 0.75)
    fix = f"Did you mean `{near[0]}`?" if near else "docs/configuration.md lists the keys."
    return InputError(f"{file}: unknown key `{key}`", fix)
