"""Model files: named arrays and a JSON description, in a safetensors container. Loading runs no code."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from hwmon.errors import InputError
from hwmon.files import atomic_write

VERSION = 1


@dataclass
class Model:
    detector: str
    meta: dict[str, Any]
    arrays: dict[str, NDArray]
    name: str = "model"  # for messages: the file that it came from

    @cached_property
    def id(self) -> str:
        """A digest of the content. It detects damage, not forgery: detectors still check their arrays."""
        digest = hashlib.sha256(msgspec.json.encode([self.detector, self.meta], order="sorted"))
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def save(self, path: Path) -> None:
        meta = msgspec.json.encode(self.meta)
        # The id must be that of the model as it loads, with its tuples turned to lists and so on.
        stored = Model(self.detector, msgspec.json.decode(meta), self.arrays)
        metadata = {
            "hwmon.model": str(VERSION),
            "detector": self.detector,
            "id": stored.id,
            "meta": meta.decode(),
        }
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        with atomic_write(path) as file:
            file.write(safetensors.numpy.save(arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> Model:
        with path.open("rb") as probe:
            if not probe.read(1):
                raise InputError(f"{path}: the file is empty")
        fix = "Make one with `hwmon train`."
        try:
            with safetensors.safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                version = int(metadata["hwmon.model"])
                if version > VERSION:
                    message = f"{path}: model format {version} is newer than this hwmon reads ({VERSION})"
                    raise InputError(message, "Upgrade hwmon.")
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            model = cls(
                metadata["detector"], msgspec.json.decode(metadata["meta"], type=dict), arrays, str(path)
            )
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path}: not a hwmon model, or one that was cut short", fix) from error
        if model.id != metadata.get("id"):
            raise InputError(f"{path}: damaged: its content does not match its checksum", fix)
        return model
