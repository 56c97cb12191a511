"""Damages recordings at random and reads them: `NUMBA_BOUNDSCHECK=1 python -m tests.collectors.perf_fuzz N`.

Anything but a result or an InputError ends it. Further arguments are recordings to start from.
"""

import os
import random
import shutil
import struct
import sys
from compression import zstd
from pathlib import Path

import numpy as np

from hwmon.collectors.perf import abi
from hwmon.collectors.perf.abi import RecordType
from hwmon.collectors.schema import Kind
from hwmon.errors import InputError
from tests.collectors import perf_files as build

EDGES = [
    0,
    1,
    7,
    8,
    9,
    16,
    255,
    4096,
    2**15,
    2**16 - 1,
    2**31,
    2**32 - 1,
    2**63 - 1,
    2**63,
    2**64 - 4096,
    2**64 - 1,
]
BINARY = shutil.which("true")
FORMATS = b"".join(
    b"name: sys_%s\nID: %d\nformat:\n\tfield:long id;\toffset:8;\n" % pair
    for pair in ((b"enter", 5), (b"exit", 6))
).ljust(128)


def seeds():
    base, general = 0x5555_0000_0000, abi.X86_GENERAL_REGISTERS
    registers = [2, *[base + 0x8000] * 7, 0x7000_0100, base + 0x2500, *[0] * 9]
    variable = abi.SAMPLE_READ | abi.SAMPLE_CALLCHAIN | abi.SAMPLE_BRANCH_STACK | abi.SAMPLE_STACK_USER
    events = [
        build.attr(fields=build.BASIC | abi.SAMPLE_REGS_USER, sample_regs_user=general),
        build.attr(abi.TYPE_RAW, 0x1CD, build.MEMORY | variable, precise_ip=2, read_format=15),
        *(build.attr(abi.TYPE_TRACEPOINT, number, build.BASIC | abi.SAMPLE_RAW) for number in (5, 6)),
    ]
    tracing = build.record(RecordType.TRACING_DATA, build.words(len(FORMATS))) + FORMATS
    records = b"".join(
        [
            build.mapping(0, -(2**31), 2**24, "[kernel.kallsyms]_text", 5, pid=-1),
            build.execute(1, 7),
            build.mapping(2, base, 0x9000, BINARY, 1),
            build.mapping(3, base + 0x2000, 0x4000, BINARY, 5, offset=0x2000),
            build.mapping(4, 0x7000_0000, 0x10000),
            build.fork(5, 7, 7, tid=8),
            build.fork(6, 9, 7),
            build.sample(7, base + 0x2500, tid=8, rest=registers),
            build.ROUND,
            build.sample(
                8, event=2, rest=[0x7000_0008, 1, 0, 0, 5, 2, 1, base, 1, 0, 0, 0, 8, 0, 8, 30, 0x142]
            ),
            build.sample(9, event=3, rest=[60, 25 << 32, 0x7000_0000 << 32, 0, 0x4000 << 32, 0, 0, 0]),
            build.sample(10, event=4, rest=[28, 25 << 32, 0x6000_0000 << 32, 0]),
            build.side_band(RecordType.LOST, build.words(1, 5), 11),
            build.leave(12, 9),
            build.sample(13, -(2**31) + 5, rest=[0], misc=abi.MODE_KERNEL),
        ]
    )
    spe = build.aux_data(
        b"".join(build.spe_packets(base, 64, ticks=ticks, context=7) for ticks in range(1, 5))
    )
    yield build.piped(tracing, records, events=events)
    yield build.piped(tracing, build.compressed(zstd.compress(records, -100), 200), events=events)
    yield build.as_file(
        build.mapping(1, base, 0x9000, BINARY, 5) + build.sample(2, base, rest=registers), events[0]
    )
    yield build.spe_recording(build.side_band(RecordType.SWITCH, b"", 5, cpu=1), spe, spe)


def damage(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 4, 12])):
        at, kind = generator.randrange(8, max(len(data), 9)), generator.random()
        if kind < 0.5:
            width = generator.choice([2, 4, 8, 8])
            data[at & -width : (at & -width) + width] = struct.pack("<Q", generator.choice(EDGES))[:width]
        elif kind < 0.85:
            data[at : at + 1] = generator.randbytes(1)
        elif kind < 0.95:
            other = generator.randrange(len(data)) & -8
            data[at & -8 : (at & -8) + 8] = data[other : other + 8]
        else:
            del data[at : at + generator.choice([1, 8, len(data)])]
    return bytes(data)


def find(mapped):
    return os.open(BINARY, os.O_RDONLY) if mapped.name == BINARY else None


def check(data, generator):
    stream = build.Pipe(data, 1 + len(data) // 5) if generator.random() < 0.3 else data
    trace, events = build.load(stream, find=generator.choice([find, find, None]))
    assert (np.diff(events.time.astype(np.int64)) >= 0).all()
    assert events.function.max(initial=0) < len(trace.catalog.functions)
    assert events.target.max(initial=0) < len(trace.catalog.modules)
    assert set(events.image.tolist()) <= set(trace.catalog.images)
    assert set(events.kind.tolist()) <= set(Kind)
    assert (events.value[events.kind == Kind.SAMPLE] >= 0).all()


def main(rounds, *paths):
    starts, refused = [*seeds(), *(Path(path).read_bytes() for path in paths)], 0
    for data in starts:
        check(data, random.Random(0))
    for number in range(int(rounds)):
        generator = random.Random(number)
        try:
            check(damage(generator.choice(starts), generator), generator)
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"in round {number}")
            raise
    print(int(rounds) - refused, refused)


if __name__ == "__main__":
    main(*sys.argv[1:])
