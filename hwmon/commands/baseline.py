from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwmon import console
from hwmon.commands import options
from hwmon.commands.daemon import StateDir
from hwmon.errors import UsageError

if TYPE_CHECKING:
    from hwmon.daemon.programs import Summary

command = typer.Typer(
    no_args_is_help=True,
    help="Inspect and change the daemon's baselines, whether it is running or not.\n\n"
    "A BASELINE is the start of an id, or an executable's path or name.",
)
Baselines = Annotated[list[str], typer.Argument(metavar="BASELINE...")]
AnyBaselines = Annotated[list[str] | None, typer.Argument(metavar="[BASELINE]...", help="All, if none.")]


def _ask(state_dir: Path | None, action: str, targets: Sequence[str] | None, kind: Any, **more: Any) -> Any:
    from hwmon.daemon.baselines import ask
    from hwmon.daemon.protocol import Request

    return ask(state_dir, Request(action, tuple(targets or ()), **more), kind)


def _say(lines: list[str]) -> None:
    for line in lines:
        console.say(line)


def _fields(summary: Summary) -> dict[str, Any]:
    import msgspec

    progress = msgspec.to_builtins(summary.progress)
    del progress["trials"], progress["retired"]
    return {
        "id": summary.id,
        **msgspec.to_builtins(summary.program),
        "generation": summary.generation,
        **progress,
    }


def _state(summary: Summary) -> str:
    progress = summary.progress
    return progress.state + ", drifting" * progress.drifting + ", changed library" * bool(progress.unvouched)


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


@command.command("list")
def list_(baselines: AnyBaselines = None, state_dir: StateDir = None, json: options.Json = False) -> None:
    """List baselines and their states."""
    from hwmon.daemon.programs import Summary

    found = _ask(state_dir, "list", baselines, list[Summary])
    if json:
        for summary in found:
            console.emit("baseline", _fields(summary))
    elif found:
        console.table(
            ("id", "state", "samples", "last seen", "within", "program"),
            (
                (
                    s.id,
                    _state(s),
                    f"{s.progress.samples:,}",
                    _date(s.progress.last_seen),
                    s.program.place,
                    s.program.path,
                )
                for s in found
            ),
        )
    else:
        console.note("there are no baselines yet")


@command.command()
def show(baselines: Baselines, state_dir: StateDir = None, json: options.Json = False) -> None:
    """Show baselines in full."""
    from hwmon.daemon.protocol import Described

    for each in _ask(state_dir, "show", baselines, list[Described]):
        summary, progress = each.summary, each.summary.progress
        if json:
            more = ("generations", "cpu_seconds", "covered", "modules", "file")
            console.emit("baseline", {**_fields(summary), **{name: getattr(each, name) for name in more}})
            continue
        console.say(f"{summary.id}  {summary.program}")
        for name, text in (
            ("state", _state(summary)),
            ("generation", f"{summary.generation} ({progress.reason}); kept: {str(each.generations)[1:-1]}"),
            ("sha256", summary.program.digest),
            ("seen", f"from {_date(progress.since)} to {_date(progress.last_seen)}"),
            ("learned", f"{progress.samples:,} samples in {progress.functions:,} functions"),
            ("rounds", f"{progress.rounds}, the last {progress.quiet_rounds} with little that was new"),
            ("covers", f"about {each.covered:.1%} of new samples"),
            ("file", each.file or "not saved yet"),
            *(("module", module) for module in each.modules),
        ):
            console.say(f"  {name:<11}{text}")


@command.command()
def accept(
    alerts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ALERT]...", help="An alert's id or bundle, or a BASELINE for its latest."),
    ] = None,
    pid: Annotated[int | None, typer.Option(min=1, max=1 << 22, help="A running process instead.")] = None,
    state_dir: StateDir = None,
) -> None:
    """Learn a false alarm as normal, or accept a change that nobody vouched for."""
    from hwmon.daemon.client import Client
    from hwmon.daemon.protocol import Request

    if bool(alerts) == bool(pid):
        raise UsageError("name either alerts or a --pid to accept")
    if pid:
        _say(Client(state_dir).ask(Request("accept-pid", number=pid), list[str]))
    else:
        _say(_ask(state_dir, "accept", alerts, list[str]))


def _add_change(action: str, text: str) -> None:
    @command.command(action, help=text)
    def change(baselines: Baselines, state_dir: StateDir = None) -> None:
        _say(_ask(state_dir, action, baselines, list[str]))


_add_change("freeze", "Monitor with baselines as they are, and let nothing change them.")
_add_change("thaw", "Undo `freeze`.")
_add_change("relearn", "Learn programs anew. The old baselines are kept for `rollback`.")
_add_change("rollback", "Undo the last accept, merge or relearning.")
_add_change("forget", "Delete baselines, with all their generations.")


@command.command()
def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    baselines: AnyBaselines = None,
    state_dir: StateDir = None,
) -> None:
    """Write baselines to a file, for `merge` on other hosts. It also serves as a MODEL."""
    from hwmon.daemon.baselines import export

    count = export(state_dir, baselines or (), output)
    console.note(f"wrote {count} baseline{'s' * (count != 1)} to {output}")


@command.command()
def merge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files from `export`.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Merge into a file instead.")
    ] = None,
    state_dir: StateDir = None,
) -> None:
    """Add exported baselines to this host's."""
    from hwmon.daemon.baselines import merge

    _say(merge(state_dir, files, output))
