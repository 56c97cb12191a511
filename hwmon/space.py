"""A tuning space, and the trials that each kind of search draws from it."""

import json
import math
import os
import random
import tomllib
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from hwmon.errors import InputError, UsageError

MOST_TRIALS = 1_000_000
MOST_BYTES = 1 << 20

Space = dict[str, list[Any]]


def read_space(source: str | os.PathLike[str] | Mapping[str, Any]) -> Space:
    """From a TOML file of `name = [values]` lines, or the same as a mapping. A lone value is a fixed one."""
    where, fix = "the space", "Write one line for each setting, such as: trees = [50, 100]"
    if not isinstance(source, Mapping):
        where = str(source)
        with Path(source).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"{where}: a space file may hold at most {MOST_BYTES:,} bytes")
        try:
            source = tomllib.loads(content.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: not valid TOML in UTF-8: {error}", fix) from error
    if not source:
        raise InputError(f"{where}: names no settings", fix)
    space = {}
    for name, given in source.items():
        if isinstance(given, Mapping):
            raise InputError(f"{where}: '{name}' is a table, not a list of values", fix)
        values = given if isinstance(given, list | tuple | range) else [given]
        try:
            space[name] = [json.loads(text) for text in dict.fromkeys(map(spelled, values))]
        except TypeError, ValueError, RecursionError:
            raise InputError(f"{where}: '{name}' takes text, finite numbers, booleans or lists") from None
        if not values:
            raise InputError(f"{where}: '{name}' has no values", fix)
    return space


def spelled(value: Any) -> str:
    """Tells values apart that Python holds equal, such as 1 and true."""
    return json.dumps(value, allow_nan=False, ensure_ascii=False)


def plan(
    space: Space, strength: int | None = None, grid: bool = False, count: int | None = None, seed: int = 0
) -> list[dict[str, Any]]:
    """The full `grid`, `count` distinct random trials, or a covering array (of strength 2 by default)."""
    if (strength is not None) + grid + (count is not None) > 1:
        raise UsageError("--strength, --grid and --random are different searches", "Choose one.")
    if strength not in (None, 1, 2, 3, 4):
        raise UsageError("the strength must be 1, 2, 3 or 4")
    if count is not None and count < 1:
        raise UsageError("a random search needs at least 1 trial")
    levels = [len(values) for values in space.values()]
    whole = math.prod(levels)
    if grid or count:
        wanted = min(count or whole, whole)
        if wanted > MOST_TRIALS:
            raise UsageError(f"this search has over {MOST_TRIALS:,} trials", "Use --strength.")
        rows: Any = product(*map(range, levels)) if wanted == whole else _draw(levels, wanted, seed)
    else:
        from hwmon.classifiers.covering import covering_array

        rows = covering_array(levels, strength or 2, seed).tolist()
    return [{name: space[name][index] for name, index in zip(space, row, strict=True)} for row in rows]


def _draw(levels: list[int], count: int, seed: int) -> list[tuple[int, ...]]:
    generator = random.Random(seed)
    rows: dict[tuple[int, ...], None] = {}
    while len(rows) < count:
        rows[tuple(map(generator.randrange, levels))] = None
    return list(rows)
