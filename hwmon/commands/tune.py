from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwmon import console
from hwmon.commands import measuring, options
from hwmon.commands.cluster_option import Cluster
from hwmon.errors import UsageError

if TYPE_CHECKING:
    from hwmon.tuning import Trial, Tuning


def command(
    space: Annotated[Path, typer.Option(metavar="FILE", help="TOML, with lines of name = [values].")],
    inputs: Annotated[list[Path] | None, typer.Argument(metavar="INPUT...", help="Files or folders.")] = None,
    malicious: options.Malicious = None,
    detector: options.DetectorName = "memory",
    strength: Annotated[
        int | None,
        typer.Option(metavar="T", help="Try every combination of any T settings, 1 to 4. [default: 2]"),
    ] = None,
    grid: Annotated[bool, typer.Option("--grid", help="Try every combination.")] = False,
    random: Annotated[int | None, typer.Option(metavar="N", help="Try N random combinations.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the trials.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="MODEL", help="Write the best model.")
    ] = None,
    metric: Annotated[str, typer.Option(metavar="accuracy|f1|auc", help="What to maximise.")] = "accuracy",
    folds: Annotated[int, typer.Option(metavar="N", min=2, help="Folds inside the training data.")] = 3,
    early_stopping: Annotated[
        bool, typer.Option(help="Stop trials that are clearly worse after one fold.")
    ] = True,
    holdout: measuring.Holdout = None,
    test: measuring.Test = None,
    test_malicious: measuring.TestMalicious = None,
    split: measuring.SplitKind = "duplicates",
    benign_only: measuring.BenignOnly = None,
    state: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to keep the progress.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Do not resume.")] = False,
    algorithm: options.Algorithm = None,
    settings: options.Settings = None,
    label: options.Label = None,
    binary: options.Binary = None,
    seed: options.Seed = None,
    device: options.Device = None,
    json: options.Json = False,
    jobs: options.Jobs = None,
    cluster: Cluster = None,
) -> None:
    """Find a detector's best settings with a covering array, a grid or at random.

    A fifth of the inputs is kept for the final figure. The same command resumes an interrupted search.
    """
    if dry_run:
        from hwmon.space import plan, read_space

        _show_plan(plan(read_space(space), strength, grid, random, seed or 0), json)
        return
    if not inputs:
        raise UsageError("there are no inputs to tune on", "Name some, or add --dry-run to see the trials.")
    if output:
        _check_writable(output)
    from hwmon.tuning import tune

    tuning = tune(
        space,
        inputs,
        malicious or (),
        detector,
        strength=strength,
        grid=grid,
        random=random,
        metric=metric,
        folds=folds,
        early_stopping=early_stopping,
        holdout=holdout,
        test=test or (),
        test_malicious=test_malicious or (),
        split=split,
        benign_only=benign_only,
        state=state,
        restart=restart,
        label=label,
        binary=binary,
        seed=seed or 0,
        jobs=jobs,
        cluster=cluster,
        settings=options.setting_values(settings, algorithm=algorithm, device=device),
        on_trial=_emit_trial if json else _show_trial,
    )
    (_emit if json else _show)(tuning)
    if output and tuning.model:
        tuning.model.save(output)
        console.note(f"wrote {output} (model {tuning.model.id})")
    raise typer.Exit(2 if tuning.evaluation.unreadable else 0)


def _check_writable(path: Path) -> None:
    """Now, and not after hours of trials."""
    from hwmon.files import open_draft

    with open_draft(path) as draft:
        Path(draft.name).unlink()


def _text(value: Any) -> str:
    from hwmon.space import spelled

    return value if isinstance(value, str) else spelled(value)


def _pairs(params: dict[str, Any]) -> str:
    return "  ".join(f"{name}={_text(value)}" for name, value in params.items())


def _show_plan(trials: list[dict[str, Any]], json: bool) -> None:
    for number, params in enumerate(trials):
        if json:
            console.emit("trial", {"trial": number, "params": params})
        else:
            console.say(f"{number:>4}  {_pairs(params)}")
    console.note(f"{len(trials):,} trials")


def _emit_trial(trial: Trial) -> None:
    fields = {name: value for name, value in asdict(trial).items() if value is not None}
    print(console.json_line("trial", fields), flush=True)


def _show_trial(trial: Trial) -> None:
    score = "-" if trial.score is None else f"{trial.score:.4f}"
    error = f"  ({trial.error})" if trial.error else ""
    console.say(f"{trial.trial:>4}  {trial.status:<8}  {score:<6}  {_pairs(trial.params)}{error}")


def _emit(tuning: Tuning) -> None:
    for effect in tuning.effects:
        console.emit("effect", effect)
    best = {"trial": tuning.best.trial, "params": tuning.best.params, "score": tuning.best.score}
    console.emit("best", best | {"metric": tuning.metric, "method": tuning.method})
    measuring.emit_evaluation(tuning.evaluation)


def _show(tuning: Tuning) -> None:
    console.say()
    rows = []
    for row in tuning.effects:
        figures = ("-", "-") if row.mean is None else (f"{row.mean:.4f}", f"{row.effect:+.4f}")
        rows.append([row.setting, _text(row.value), row.trials, row.failed, *figures])
    console.table(["setting", "value", "trials", "failed", f"mean {tuning.metric}", "effect"], rows)
    console.say()
    console.say(f"Best: {_pairs(tuning.best.params)}")
    console.say(
        f"Its {tuning.metric} was {tuning.best.score:.4f} in {tuning.method}. On untouched test data:"
    )
    console.say()
    measuring.show_evaluation(tuning.evaluation)
