"""Each module here joins a detector's readers to its classifier, behind the interface in `base`."""

from importlib import import_module
from typing import TYPE_CHECKING

from hwmon.errors import UsageError

if TYPE_CHECKING:
    from hwmon.detectors.base import Detector

NAMES = (
    "memory",
    "sequence",
    "static",
    "graph",
)


def detector_named(name: str) -> Detector:
    if name not in NAMES:
        raise UsageError(f"there is no detector '{name}'", f"Choose from: {', '.join(NAMES)}.")
    return import_module(f"hwmon.detectors.{name}").DETECTOR
