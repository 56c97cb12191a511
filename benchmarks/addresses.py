"""The share of timer samples that give a data address, and what decoding those samples costs."""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import iced_x86
import numpy as np

from hwmon import api, console
from hwmon.collectors.elf import Binary, open_regular
from hwmon.collectors.schema import Kind, concatenate
from hwmon.collectors.x86.decoder import AddressDecoder

BATCH = 100  # a quarter of a second at 400 samples/s
PROGRAMS = ("gzip", "xz", "bzip2", "perl", "sqlite3", "python", "openssl")


def workloads(folder: Path) -> dict[str, list[str]]:
    """A command for each program that keeps it busy for a second or more."""
    rng, text = random.Random(0), folder / "words.txt"
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9))) for _ in range(20_000)]
    text.write_text("".join(" ".join(rng.choices(words, k=10)) + "\n" for _ in range(50_000)))
    texts = [str(text)] * 6
    query = (
        "create table t as with recursive n(i) as (select 1 union all select i + 1 from n limit 700000) "
        "select i, hex(i * 2654435761 % 1000003) as h from n; create index by_h on t(h); "
        "select count(distinct substr(h, 1, 8)) from t where h like '%33%'"
    )
    count = (
        "import collections, fileinput, re\n"
        "print(collections.Counter(word for line in fileinput.input() for word in re.split(' +', line)))"
    )
    return {
        "gzip": ["gzip", "-c", *texts],
        "xz": ["xz", "-T1", "-c", str(text)],
        "bzip2": ["bzip2", "-c", *texts],
        "perl": ["perl", "-ne", r"$seen{$_}++ for /\w+/g; END { print sort keys %seen }", *texts],
        "sqlite3": ["sqlite3", ":memory:", query],
        "python": [sys.executable, "-c", count, *texts],
        "openssl": ["openssl", "dgst", "-sha256", *texts * 60],
    }


def shares(trace: Path) -> tuple[int, float, float]:
    """The number of samples, and the share with an address: of those in user mode, and of all."""
    events = concatenate(list(api.open_trace(trace)))
    samples = events.select(events.kind == Kind.SAMPLE)
    resolved = samples.access != 0
    return samples.size, resolved[samples.ip < 1 << 63].mean(), resolved.mean()


def costs(added: mock.Mock, resolved: mock.Mock) -> tuple[float, float, float]:
    """Microseconds for a sample: in small batches from an empty cache, in those again, and in bulk."""
    decoder = AddressDecoder()
    for call in added.call_args_list:
        decoder.add(call.args[1])
    columns = [
        np.concatenate(parts) for parts in zip(*(c.args[1:] for c in resolved.call_args_list), strict=True)
    ]
    columns = [column[columns[0] >= 0] for column in columns]
    small = [[column[at : at + BATCH] for column in columns] for at in range(0, len(columns[0]), BATCH)]
    large = [[column[np.arange(100_000) % len(column)] for column in columns]]
    seconds = []
    for batches in (small, small, large):
        start = time.process_time()
        size = sum(len(decoder.resolve(*batch).site) for batch in batches)
        seconds.append((time.process_time() - start) / size)
    return seconds[0] * 1e6, seconds[1] * 1e6, seconds[2] * 1e6


def cold_cost() -> float:
    """Microseconds for a sample when each lands on code of perl that was never seen."""
    binary, decoder, rng = (
        Binary(open_regular(str(shutil.which("perl")))),
        AddressDecoder(),
        np.random.default_rng(0),
    )
    text = next(segment for segment in binary.segments if segment.executable)
    instructions = iced_x86.Decoder(64, binary.read(text.address, text.file_size), ip=text.address)
    sites = rng.choice([instruction.ip for instruction in instructions], (50, BATCH), replace=False)
    code, registers = np.full(BATCH, decoder.add(binary)), rng.integers(0, 1 << 47, (BATCH, 18), np.uint64)
    start = time.process_time()
    for batch in sites:
        decoder.resolve(code, batch, registers)
    return (time.process_time() - start) / sites.size * 1e6


def spy(name: str) -> Any:
    return mock.patch.object(AddressDecoder, name, autospec=True, side_effect=getattr(AddressDecoder, name))


def main() -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        for name, command in workloads(Path(folder)).items():
            with spy("add") as added, spy("resolve") as resolved:
                if api.record(trace, command, source="timer", syscalls=False, stdout=subprocess.DEVNULL):
                    sys.exit(f"{name} failed")
            rows[name] = (*shares(trace), *costs(added, resolved))
    rows["mean"] = tuple(np.mean(list(rows.values()), axis=0))
    styles = (".0f", ".1%", ".1%", ".2f", ".2f", ".3f")
    console.table(
        ["program", "samples", "of user mode", "of all", "first µs", "again µs", "bulk µs"],
        [[name, *map(format, row, styles, strict=True)] for name, row in rows.items()],
    )
    console.say(f"A sample in code never seen: {cold_cost():.0f} µs")


if __name__ == "__main__":
    main()
