"""Figures as Plotly takes them. The page's script draws them at the width of the reader's screen.

Plotly reads tags in its labels, so no text from outside goes into a figure: names stay in the HTML.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers.memory.judgement import score_of
from hwmon.classifiers.memory.level_two import MALICIOUS
from hwmon.classifiers.metrics import Confusion
from hwmon.collectors.schema import Access, Region
from hwmon.overview import Detail
from hwmon.reports.timelines import ACCESSES, NO_ADDRESS, SYSCALLS, Timeline

Figure = dict[str, Any]

_BLUE, _RED, _GREY, _AMBER = "#1f5fa8", "#b42318", "#7a8494", "#a15c00"
_HEAT = [[0, "#dbe8f6"], [0.5, "#5b9bd5"], [1, "#0b2f5e"]]
_EVENTS_PER_SLICE, _FEWEST_SLICES = 24, 20
_REGIONS = {"OWN_DATA": "own data", "OTHER_DATA": "others' data", "GENERATED": "generated code"}
_ACCESSES = {
    Access.NONE: "faults",
    Access.READ: "reads",
    Access.WRITE: "writes",
    Access.UNDIRECTED: "touches",
}
_FAULTS = slice(0, NO_ADDRESS, ACCESSES)


class Clock(NamedTuple):
    unit: str
    size: float  # in nanoseconds

    @classmethod
    def of(cls, timeline: Timeline) -> Clock:
        if not timeline.has_clock:
            return cls("events", 1)
        units = (("s", 1e9), ("ms", 1e6), ("µs", 1e3))
        return next((cls(*unit) for unit in units if timeline.span >= unit[1] / 2), cls("ns", 1))

    def text(self, nanoseconds: int) -> str:
        return f"{nanoseconds / self.size:,.{0 if self.size == 1 else 2}f} {self.unit}"


def score_over_time(detail: Detail, timeline: Timeline) -> Figure:
    clock = Clock.of(timeline)
    times, scores = (timeline.level_times / clock.size).tolist(), list(map(score_of, timeline.levels))
    line = {"x": times, "y": scores, "mode": "lines" if len(times) > 2 else "lines+markers"}
    hover = f"score %{{y:.2f}} at %{{x:,.4~r}} {clock.unit}<extra></extra>"
    layout = _over_time(detail, timeline, 220)
    layout["yaxis"] = {"range": [-0.02, 1], "fixedrange": True, "dtick": 0.5, "title": {"text": "score"}}
    for name, level, colour in (("suspicious", 1, _AMBER), ("malicious", MALICIOUS, _RED)):
        across = {"xref": "paper", "x0": 0, "x1": 1, "y0": score_of(level), "y1": score_of(level)}
        label = {"text": name, "textposition": "start", "font": {"color": colour, "size": 11}}
        layout["shapes"].append({"type": "line", **across, "line": _line(colour, 1, "dot"), "label": label})
    return {"data": [{**line, "line": _line(_BLUE, 2), "hovertemplate": hover}], "layout": layout}


def regions_over_time(detail: Detail, timeline: Timeline) -> Figure:
    clock, counts = Clock.of(timeline), timeline.counts
    # Slices with a few samples each would show only noise.
    sampled = max(int(counts.sum() - counts[:, SYSCALLS].sum() - counts[:, _FAULTS].sum()), 1)
    joined = max(min(_EVENTS_PER_SLICE * len(counts) // sampled, len(counts) // _FEWEST_SLICES), 1)
    counts = np.add.reduceat(counts, np.arange(0, len(counts), joined))
    lanes = _lanes(counts)
    shown = np.array(list(lanes.values()))
    edges = np.minimum(np.arange(len(counts) + 1) * float(timeline.width) * joined, timeline.span + 1)
    heat = _heat(shown) | {
        "x": (edges / clock.size).tolist(),
        "y": list(lanes),
        "ygap": 2,
        "hovertemplate": f"%{{y}}<br>%{{customdata:,}} near %{{x:,.3~r}} {clock.unit}<extra></extra>",
    }
    layout = _over_time(detail, timeline, 120 + 20 * len(lanes))
    layout["yaxis"] = {"autorange": "reversed", "fixedrange": True, "showgrid": False, "dtick": 1}
    layout["xaxis"]["showgrid"], layout["margin"]["b"] = False, 96
    return {"data": [heat], "layout": layout}


def roc_curves(curves: dict[str, list[tuple[float, float]]]) -> Figure:
    """The first is the model's."""
    data = []
    for number, (name, points) in enumerate(curves.items()):
        x, y = _thinned(np.array(points)).T.tolist()
        line = _line(_GREY, 1.5) if number else _line(_BLUE, 2.5)
        hover = "recall %{y:.3f} at a false-positive rate of %{x:.3f}<extra></extra>"
        data.append({"x": x, "y": y, "name": name, "mode": "lines", "line": line, "hovertemplate": hover})
    chance = {"x": [0, 1], "y": [0, 1], "name": "chance", "mode": "lines", "line": _line(_GREY, 1, "dot")}
    layout = {
        "height": 380,
        "margin": {"l": 52, "r": 12, "t": 12, "b": 48},
        "xaxis": {"range": [-0.01, 1.01], "title": {"text": "false-positive rate"}},
        "yaxis": {"range": [-0.01, 1.01], "title": {"text": "recall"}},
        "legend": {"x": 0.98, "y": 0.04, "xanchor": "right"},
    }
    return {"data": [*data, chance], "layout": layout}


def confusion_matrix(counts: Confusion) -> Figure:
    cells = np.array(
        [
            [counts.false_positives, counts.true_negatives, counts.abstained_benign],
            [counts.true_positives, counts.false_negatives, counts.abstained_malicious],
        ]
    )
    heat = {
        "type": "heatmap",
        "x": ["flagged", "cleared", "abstained"],
        "y": ["benign", "malicious"],
        "z": (cells / np.maximum(cells.sum(axis=1, keepdims=True), 1)).tolist(),
        "text": [[f"{count:,}" for count in row] for row in cells.tolist()],
        "texttemplate": "%{text}",
        "hovertemplate": "%{z:.1%} of %{y} examples<extra></extra>",
        **{"zmin": 0, "zmax": 1, "colorscale": _HEAT, "showscale": False, "xgap": 2, "ygap": 2},
    }
    layout = {
        "height": 150,
        "margin": {"l": 72, "r": 8, "t": 28, "b": 4},
        "xaxis": {"side": "top", "fixedrange": True, "showgrid": False},
        "yaxis": {"autorange": "reversed", "fixedrange": True, "showgrid": False},
    }
    return {"data": [heat], "layout": layout}


def _lanes(counts: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    """Page faults share one row, unless they are all that tells of memory."""
    by_region = counts[:, :NO_ADDRESS].reshape(len(counts), len(Region), ACCESSES)
    has_accesses, lanes = by_region[:, :, 1:].any(), {}
    for region in Region:
        name = _REGIONS.get(region.name, region.name.lower())
        for access in list(Access)[1:] if has_accesses else [Access.NONE]:
            lanes[f"{name}: {_ACCESSES[access]}"] = by_region[:, region, access]
    lanes["no data address"] = counts[:, NO_ADDRESS]
    if has_accesses:
        lanes["page faults"] = counts[:, _FAULTS].sum(axis=1)
    lanes["syscalls"] = counts[:, SYSCALLS]
    return {name: lane for name, lane in lanes.items() if lane.any()}


def _line(colour: str, width: float, dash: str = "solid") -> Figure:
    return {"color": colour, "width": width, "dash": dash}


def _over_time(detail: Detail, timeline: Timeline, height: int) -> Figure:
    """Equal margins line up the charts of one process."""
    clock, shapes, notes = Clock.of(timeline), [], []
    if detail.alert_time is not None:
        elapsed = timeline.elapsed(detail.alert_time)
        at, side = elapsed / clock.size, ("left", "center", "right")[3 * elapsed // (timeline.span + 1)]
        shapes.append(
            {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": _line(_RED, 2)}
        )
        place = {"x": at, "xanchor": side, "yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
        notes.append({"text": f"alert at {clock.text(elapsed)}", "font": {"color": _RED}, **place})
    title = f"elapsed time ({clock.unit})" if timeline.has_clock else "events (the trace has no clock)"
    return {
        "height": height,
        "margin": {"l": 128, "r": 10, "t": 24, "b": 44},
        "xaxis": {"range": [0, (timeline.span + 1) / clock.size], "title": {"text": title, "standoff": 4}},
        "shapes": shapes,
        "annotations": notes,
    }


def _heat(counts: NDArray[np.int64]) -> Figure:
    """On a logarithmic scale, so that a small new activity shows beside a large old one."""
    most = max(math.log10(counts.max(initial=1)), 1)
    powers = list(range(0, int(most) + 1, 1 + int(most) // 4))
    ticks = {"tickvals": powers, "ticktext": [f"{10**power:,}" for power in powers], "outlinewidth": 0}
    place = {"orientation": "h", "thickness": 8, "len": 180, "lenmode": "pixels", "yref": "container", "y": 0}
    return {
        "type": "heatmap",
        "z": [[round(math.log10(count), 2) if count else None for count in row] for row in counts.tolist()],
        "customdata": counts.tolist(),
        "colorbar": {**ticks, **place, "yanchor": "bottom"},
        **{"zmin": 0, "zmax": most, "colorscale": _HEAT, "hoverongaps": False},
    }


def _thinned(points: NDArray) -> NDArray:
    """The points that a screen can tell apart."""
    return points[np.sort(np.unique(np.round(points * 1000), axis=0, return_index=True)[1])]
