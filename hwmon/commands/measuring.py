"""The options and the output that `eval` and `tune` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwmon import console

if TYPE_CHECKING:
    from hwmon.results import Evaluation, Result

Test = Annotated[
    list[Path] | None, typer.Option("--test", metavar="INPUT", help="A separate test input. Repeatable.")
]
TestMalicious = Annotated[
    list[Path] | None, typer.Option(metavar="INPUT", help="A malicious test input. Repeatable.")
]
Holdout = Annotated[float | None, typer.Option(metavar="SHARE", help="Test on this share, such as 0.2.")]
SplitKind = Annotated[
    str, typer.Option("--split", metavar="duplicates|family|random", help="What stays on one side.")
]
BenignOnly = Annotated[
    bool | None,
    typer.Option(
        "--benign-only/--supervised",
        help="Whether training leaves malicious examples out. By default only the memory detector's does.",
    ),
]

_COLUMNS = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "auc": "AUC",
    "false_positive_rate": "false-positive rate",
    "false_negative_rate": "false-negative rate",
}


def emit_evaluation(evaluation: Evaluation) -> None:
    fields = {
        "detector": evaluation.detector,
        "method": evaluation.method,
        **_figures(evaluation.result),
        "time_to_verdict": evaluation.result.time_to_verdict,
        "training_seconds": evaluation.training_seconds,
        "scoring_seconds": evaluation.scoring_seconds,
        "trivial": _figures(evaluation.trivial),
        "shuffled": _figures(evaluation.shuffled) | {"labels": evaluation.shuffled_labels},
        "unreadable": evaluation.unreadable,
        "roc": evaluation.result.roc,
    }
    console.emit("evaluation", fields)
    for family in evaluation.result.families:
        console.emit("family", family)


def _figures(result: Result) -> dict[str, Any]:
    estimates = {name: getattr(result.metrics, name) for name in _COLUMNS}
    return {
        **{name: estimate and estimate.value for name, estimate in estimates.items()},
        "intervals": {
            name: estimate and (estimate.low, estimate.high) for name, estimate in estimates.items()
        },
        "confusion": result.metrics.confusion,
    }


def show_evaluation(evaluation: Evaluation) -> None:
    result, counts = evaluation.result, evaluation.result.metrics.confusion
    console.say(f"{evaluation.detector} detector: {evaluation.method}")
    console.say(f"Tested on {counts.benign:,} benign and {counts.malicious:,} malicious; 95% intervals.")
    console.say()
    columns = [each.metrics for each in (result, evaluation.trivial, evaluation.shuffled)]
    console.table(
        ["", "model", "larger class", f"shuffled {evaluation.shuffled_labels} labels"],
        [[title, *(getattr(each, name) or "-" for each in columns)] for name, title in _COLUMNS.items()],
    )
    console.say()
    console.table(
        ["", "flagged", "cleared", "abstained"],
        [
            ["benign", counts.false_positives, counts.true_negatives, counts.abstained_benign],
            ["malicious", counts.true_positives, counts.false_negatives, counts.abstained_malicious],
        ],
    )
    console.say()
    _show_families(result)
    console.say()
    if delay := result.time_to_verdict:
        spread = f"95th percentile {delay.p95:.2f} s, longest {delay.longest:.2f} s"
        console.say(f"Time to verdict, in CPU time: median {delay.median:.2f} s, {spread}.")
    if evaluation.training_seconds is not None:
        console.say(f"Training: {evaluation.training_seconds:.2f} s per model.")
    each = 1000 * evaluation.scoring_seconds / (counts.benign + counts.malicious)
    console.say(f"Scoring: {evaluation.scoring_seconds:.2f} s, {each:.3g} ms per example.")
    if evaluation.unreadable:
        console.say(f"Left out as unreadable: {len(evaluation.unreadable):,}.")


def _show_families(result: Result) -> None:
    headings = ["family", "label", "examples", "flagged", "share flagged", "abstained"]
    headings += ["median s to verdict"] * bool(result.time_to_verdict)
    rows = []
    for family in result.families:
        label = "malicious" if family.malicious else "benign"
        delay = f"{family.time_to_verdict.median:.2f}" if family.time_to_verdict else "-"
        row = [family.name, label, family.examples, family.flagged, family.flagged_share, family.abstained]
        rows.append([*row, delay][: len(headings)])
    console.table(headings, rows)
