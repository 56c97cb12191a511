"""The public Python API. docs/python-api.md describes it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwmon import console
from hwmon.classifiers.modelfile import Model
from hwmon.collectors import formats
from hwmon.collectors.schema import Trace
from hwmon.detectors import detector_named
from hwmon.detectors.base import ReadOptions, load_labelled, settings_from
from hwmon.errors import InputError, UsageError

if TYPE_CHECKING:
    from hwmon.classifiers.memory.judgement import Judgement
    from hwmon.opinions.models import Adviser
    from hwmon.pipeline import OnAlert
    from hwmon.running import Watched
    from hwmon.summary import Summary

PathLike = str | os.PathLike[str]
Models = PathLike | Model | Iterable[PathLike | Model]  # a memory model, and any others for second opinions


def load_model(model: PathLike | Model) -> Model:
    return model if isinstance(model, Model) else Model.load(Path(model))


def load_models(models: Models) -> tuple[Model, list["Adviser"]]:
    from hwmon.opinions.models import sort_models

    loaded = list(map(load_model, [models] if isinstance(models, str | os.PathLike | Model) else models))
    memory, advisers = sort_models(loaded)
    if not memory:
        what = f"{loaded[0].name}: a {loaded[0].detector} model" if loaded else "no model"
        raise UsageError(
            f"{what}, not a memory model", "Add a memory model for it to advise, or use `hwmon scan`."
        )
    return memory, advisers


def open_trace(trace: PathLike | Trace, *, binary: PathLike | None = None) -> Trace:
    """Open a trace of any supported format, to read its batches of events."""
    if isinstance(trace, Trace):
        return trace
    return formats.open_trace(Path(trace), Path(binary) if binary else None)


def inspect(trace: PathLike | Trace, *, binary: PathLike | None = None) -> "Summary":
    """Count a trace's events and list its functions."""
    from hwmon.summary import summarise

    return summarise(open_trace(trace, binary=binary))


def record(
    output: PathLike,
    command: Sequence[PathLike] | None = None,
    *,
    pid: int | None = None,
    cgroup: PathLike | None = None,
    everything: bool = False,
    source: str = "auto",
    rate: int = 1000,
    syscalls: bool = True,
    seconds: float | None = None,
    quiet: bool = True,
    **popen_options: Any,
) -> int:
    """Record one target to a trace file. Returns the command's exit status, or 0 for other targets."""
    from hwmon.collectors import targets
    from hwmon.collectors.live import Recording
    from hwmon.recording import record_target

    if sum(map(bool, (command, pid is not None, cgroup, everything))) != 1:
        raise UsageError("name exactly one thing to record", "Give -- CMD..., -p PID, --cgroup DIR or -a.")
    target = targets.Target()
    if command:
        target = targets.Command(command, **popen_options)
    elif pid is not None:
        target = targets.Process(pid)
    elif cgroup:
        target = targets.Cgroup(Path(cgroup))
    return record_target(target, Path(output), Recording(source, rate, syscalls), seconds, quiet)


def train(
    inputs: PathLike | Iterable[PathLike],
    malicious: PathLike | Iterable[PathLike] = (),
    detector: str = "memory",
    *,
    update: PathLike | Model | None = None,
    label: str | None = None,
    binary: PathLike | None = None,
    jobs: int | None = None,
    **settings: Any,
) -> Model:
    """Learn a model. `model.meta["report"]` says in words what it covers."""
    learner = detector_named(detector)
    chosen = settings_from(learner, settings)
    start = load_model(update) if update else None
    if start and start.detector != detector:
        raise UsageError(f"{start.name} is a {start.detector} model", f"Add --detector {start.detector}.")
    options = read_options(label, binary, jobs)
    loaded = load_labelled(learner, paths(inputs), paths(malicious), options)
    if loaded.failures:
        raise loaded.failures[0]
    if not loaded.examples:
        raise InputError("the inputs hold nothing to learn from")
    for text in loaded.notes:
        console.note(text)
    return learner.fit(loaded.examples, chosen, start)


def replay(model: Models, trace: PathLike | Trace, *, binary: PathLike | None = None) -> list["Judgement"]:
    """The verdict on each program image in a trace, in the order in which they ended."""
    from hwmon.classifiers.memory.model import MemoryModel
    from hwmon.pipeline import judgements

    memory, advisers = load_models(model)
    return list(judgements(open_trace(trace, binary=binary), MemoryModel.of(memory), advisers=advisers))


def run(
    model: Models,
    command: Sequence[PathLike],
    *,
    on_alert: "OnAlert | None" = None,
    output: PathLike | None = None,
    source: str = "auto",
    rate: int = 1000,
    syscalls: bool = True,
    quiet: bool = True,
    **popen_options: Any,
) -> "Watched":
    """Run a command under watch. `on_alert` is called while it runs, for each image that is flagged."""
    from hwmon.classifiers.memory.model import MemoryModel
    from hwmon.collectors.live import Recording
    from hwmon.collectors.targets import Command
    from hwmon.running import run_command

    memory, advisers = load_models(model)
    loaded, target = MemoryModel.of(memory), Command(command, **popen_options)
    recording = Recording(source, rate, syscalls)
    return run_command(target, loaded, advisers, recording, on_alert, Path(output) if output else None, quiet)


def read_options(label: str | None, binary: PathLike | None, jobs: int | None) -> ReadOptions:
    from hwmon.jobs import cores

    return ReadOptions(label, Path(binary) if binary else None, jobs or cores())


def paths(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [Path(path) for path in inputs]
