import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hwmon import console
from hwmon.commands import options
from hwmon.commands.daemon import StateDir
from hwmon.errors import UsageError

if TYPE_CHECKING:
    from hwmon.overview import Overview
    from hwmon.top.replay import Replay


def command(
    trace: Annotated[
        Path | None, typer.Argument(metavar="[TRACE]", help="Replay this trace, or an alert's bundle.")
    ] = None,
    state_dir: StateDir = None,
    model: Annotated[
        Path | None, typer.Option("--model", "-m", metavar="MODEL", help="Judge the replay by this model.")
    ] = None,
    speed: Annotated[
        float, typer.Option(metavar="TIMES", min=0, max=1e6, help="Of the replay; 0 is as fast as it goes.")
    ] = 1,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=3600, help="Between two looks.")
    ] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print the list and exit, as in a pipe.")] = False,
    json: options.Json = False,
    binary: options.Binary = None,
) -> None:
    """Watch the daemon's processes by score, and open one to see why. Press ? for the keys."""
    if trace and state_dir:
        raise UsageError("a trace and --state-dir are two things to show", "Choose one.")
    if not trace and (model or binary):
        raise UsageError("--model and --binary belong to a replay", "Name a trace, or leave them out.")
    once = once or json or not (sys.stdin.isatty() and sys.stdout.isatty())
    if trace:
        replay = _open_replay(trace, model, binary, 0 if once else speed)
        if once:
            _print(replay.final_overview(), json)
        else:
            from hwmon.top.app import show

            show(replay, interval, replay.hurry)
        if replay.failure:
            raise replay.failure
        return
    from hwmon.daemon.client import Client

    client = Client(state_dir)
    overview = client.overview()  # with no daemon, a message helps more than an empty view
    if once:
        _print(overview, json)
    else:
        from hwmon.top.app import show

        show(client, interval)


def _open_replay(trace: Path, model: Path | None, binary: Path | None, speed: float) -> Replay:
    from hwmon import api
    from hwmon.reports.inputs import load_judges, unbundled
    from hwmon.top.replay import Replay

    trace, own_model = unbundled(trace)
    return Replay(api.open_trace(trace, binary=binary), load_judges(model or own_model)[0], speed)


def _print(overview: Overview, json: bool) -> None:
    from msgspec.structs import asdict

    from hwmon.top import table

    rows = table.arranged(overview.processes, "SCORE", "")
    if json:
        console.emit("overview", asdict(overview) | {"processes": len(rows)})
        for process in rows:
            console.emit("process", asdict(process))
        return
    console.say(" · ".join(filter(None, (table.status(overview), overview.note))))
    for cells in [list(table.COLUMNS), *map(table.cells, rows)]:
        padded = table.padded(cells)
        console.say(
            "".join(text for text, name in zip(padded, table.COLUMNS, strict=True) if name != "TREND")
        )
