"""A tuning's trials and finished folds, kept as JSON Lines so that an interrupted search resumes."""

import os
from pathlib import Path
from typing import Any

import msgspec

from hwmon.classifiers.metrics import Estimate
from hwmon.errors import InputError
from hwmon.files import atomic_write

VERSION = 1


class Fold(msgspec.Struct, frozen=True):
    trial: int
    fold: int
    score: Estimate | None  # None where the fold's examples do not define the metric
    auc: float | None
    seconds: float


class _Header(msgspec.Struct):
    hwmon_tuning: int
    key: str  # a digest of everything that the scores depend on
    trials: list[dict[str, Any]]


class Journal:
    def __init__(
        self, path: Path | None, key: str, trials: list[dict[str, Any]], restart: bool = False
    ) -> None:
        """Resume from `path` if it exists, or store `trials` there. A stored array outranks `trials`."""
        self.path = path or _default_folder() / f"{key}.jsonl"
        self.folds: dict[tuple[int, int], Fold] = {}
        header = _Header(VERSION, key, trials)
        if self.path.is_file() and (lines := self.path.read_bytes().splitlines()):
            stored = self._header(lines[0])  # even on a restart: never replace a file of another kind
            if not restart:
                if (stored.hwmon_tuning, stored.key) != (VERSION, key):
                    message = f"{self.path}: holds a tuning of other data, settings or options"
                    raise InputError(message, "Name another file, or add --restart to replace it.")
                header = stored
                self._read_folds(lines[1:])
        self.trials = header.trials
        with atomic_write(self.path) as file:
            file.write(msgspec.json.Encoder().encode_lines([header, *self.folds.values()]))

    def add(self, fold: Fold) -> None:
        self.folds[fold.trial, fold.fold] = fold
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(fold) + b"\n")

    def _header(self, line: bytes) -> _Header:
        try:
            return msgspec.json.decode(line, type=_Header)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(f"{self.path}: not the state of a tuning", "Name another file.") from error

    def _read_folds(self, lines: list[bytes]) -> None:
        for line in lines:
            try:
                fold = msgspec.json.decode(line, type=Fold)
            except msgspec.DecodeError, ValueError, RecursionError:
                continue  # cut off by a crash, so this fold runs again
            self.folds[fold.trial, fold.fold] = fold


def _default_folder() -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "hwmon", "tuning")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}", "Name a file with --state.") from error
    return folder
