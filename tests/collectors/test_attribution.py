"""Address spaces and the tracker, against naive models and on the cases that the kernel makes hard."""

import hashlib
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwmon.collectors.attribution.attributor import Attributor
from hwmon.collectors.attribution.modules import Mapped
from hwmon.collectors.attribution.spaces import MAX_MAPPINGS
from hwmon.collectors.elf import Binary, open_regular
from hwmon.collectors.perf.parser import parse_mappings
from hwmon.collectors.records import RECORD, Backing, What
from hwmon.collectors.schema import NO_IMAGE, Access, Catalog, Kind, Region, concatenate
from hwmon.collectors.syscalls import call_named
from tests.support import compile_c

PAGE, BASE = 4096, 0x5600_0000_0000
REGIONS = {
    (Backing.FILE, 1): Region.FILE,
    (Backing.ANONYMOUS, 1): Region.ANONYMOUS,
    (Backing.ANONYMOUS, 5): Region.GENERATED,
    (Backing.STACK, 3): Region.STACK,
    (Backing.HEAP, 3): Region.HEAP,
}


def raw(what, pid=7, **fields):
    record = np.zeros(1, RECORD)
    for name, value in {"what": what, "pid": pid, "tid": pid, "at": -1, **fields}.items():
        record[name] = value
    return record


def touch(address, pid=7, **fields):
    return raw(What.SAMPLE, pid, address=address, access=Access.READ, **fields)


def mapped(start, length, backing=Backing.ANONYMOUS, flags=3, pid=7):
    return raw(What.MAP, pid, address=start, value=length, backing=backing, flags=flags, file=99)


class Follower:
    def __init__(self):
        self.catalog = Catalog.new()
        self.attributor = Attributor(self.catalog, lambda mapped: os.open(mapped.path, os.O_RDONLY), False)

    def feed(self, *records, step=1 << 20):
        joined = np.concatenate([np.zeros(0, RECORD), *records])
        return concatenate(
            [self.attributor.attribute(joined[at : at + step]) for at in range(0, len(joined), step)]
        )

    def regions(self, *records):
        events = self.feed(*records)
        return events.region[events.kind == Kind.SAMPLE].tolist()

    def file(self, path, start, length, offset, protection):
        return self.attributor.identify(
            parse_mappings([(Mapped(7, start, length, offset, bytes(path)), protection)])
        )

    def load(self, path, base=BASE):
        """The records of a loader: all of the file for reading, then its code."""
        self.binary = Binary(open_regular(path))
        code = next(segment for segment in self.binary.segments if segment.executable)
        self.code = (base + code.address, code.memory_size + PAGE - 1 & -PAGE, code.offset)
        return self.file(path, base, 4 * PAGE, 0, 1), self.file(path, *self.code, 5)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(0, 12), st.sampled_from(list(REGIONS))), max_size=80)
)
def test_a_newer_mapping_replaces_what_it_overlaps(mappings):
    pages = [Region.UNKNOWN] * 80
    for first, count, kind in mappings:
        pages[first : first + count] = [REGIONS[kind]] * count
    records = [mapped(first * PAGE, count * PAGE, *kind) for first, count, kind in mappings]
    edges = [touch(page * PAGE + inside) for page in range(80) for inside in (0, PAGE - 1)]
    assert Follower().regions(*records, *edges) == np.repeat(pages, 2).tolist()


def random_life(generator, pids, count):
    """Records of many processes, and for each sample the pid, image and region that it must get."""
    spaces, images, started, records, expected = {}, {}, 0, [], []
    for _ in range(count):
        pid, other, page = generator.choice(pids), generator.choice(pids), generator.randrange(1, 200)
        action = generator.choice(["map"] * 6 + ["touch"] * 6 + ["fork", "fork", "exec", "exit"])
        if action == "map":
            records.append(mapped(page * PAGE, PAGE, *(kind := generator.choice(list(REGIONS))), pid))
            spaces.setdefault(pid, {})[page] = REGIONS[kind]
        elif action == "touch":
            page = generator.choice([page, *spaces.setdefault(pid, {})])
            records.append(touch(page * PAGE, pid))
            if pid not in images:
                images[pid] = started = started + 1
            expected.append((pid, images[pid], spaces[pid].get(page, Region.UNKNOWN)))
        elif action != "fork" or other != pid:
            records.append(raw(What[action.upper()], pid, value=other))
            spaces.pop(pid, None), images.pop(pid, None)
            if action == "fork" and other in images:
                spaces[pid], images[pid] = dict(spaces[other]), (started := started + 1)
    return records, expected


@pytest.mark.parametrize(("processes", "step"), [(2, 1), (5, 7), (300, 100), (1500, 1 << 20)])
def test_forks_execs_and_exits_against_a_naive_model(processes, step):
    generator, follower = random.Random(processes), Follower()
    records, expected = random_life(
        generator, generator.sample(range(1, 2**22), processes), 2000 + 6 * processes
    )
    events = follower.feed(*records, step=step)
    found = events.select(events.kind == Kind.SAMPLE)
    pids = [follower.catalog.images[image].pid for image in found.image.tolist()]
    assert list(zip(pids, found.image.tolist(), found.region.tolist(), strict=True)) == expected
    for image in set(found.image.tolist()):
        kinds = events.kind[events.image == image].tolist()
        assert kinds[0] == Kind.START
        assert not {Kind.START, Kind.EXIT} & set(kinds[1:-1])


def test_a_process_ends_with_its_last_thread():
    records = [
        touch(1),
        raw(What.FORK, tid=8, value=7),
        raw(What.EXIT),
        touch(1, tid=8),
        raw(What.EXIT, tid=8),
    ]
    events = Follower().feed(*records)
    assert events.kind.tolist() == [Kind.START, Kind.SAMPLE, Kind.SAMPLE, Kind.EXIT]


def test_kernel_threads_and_nameless_tasks_start_no_image():
    follower = Follower()
    events = follower.feed(raw(What.SAMPLE, 0, kernel=1), raw(What.SAMPLE, -1), raw(What.SYSCALL, -1))
    assert (set(events.image), len(follower.catalog.images)) == ({NO_IMAGE}, 1)


def test_only_a_threads_first_stack_is_its_own():
    first, second = 1 << 30, 2 << 30
    follower = Follower()
    follower.feed(mapped(first, 8 * PAGE), mapped(second, 8 * PAGE))
    events = follower.feed(
        touch(first + 8, tid=8, sp=first + PAGE), touch(second + 8, tid=8, sp=second + PAGE)
    )
    assert events.stack[1:].tolist() == events.region[1:].tolist() == [Region.STACK, Region.ANONYMOUS]


def test_mremap_moves_a_region_without_a_mapping_record():
    call = call_named("mremap")
    move = (
        raw(What.SYSCALL, call=call, address=1 << 30, value=64 * PAGE),
        raw(What.RETURN, call=call, value=2 << 30),
    )
    touches = touch((2 << 30) + 63 * PAGE), touch((2 << 30) + 64 * PAGE)
    assert Follower().regions(mapped(1 << 30, PAGE), *move, *touches) == [Region.ANONYMOUS, Region.UNKNOWN]


def test_ranges_that_wrap_around_are_passed_over():
    records = (
        mapped(PAGE, PAGE),
        mapped(2**63 - PAGE, 2**62, Backing.HEAP),
        mapped(2 * PAGE, -PAGE, Backing.HEAP),
    )
    assert Follower().regions(*records, touch(PAGE), touch(2**63 - 1)) == [Region.ANONYMOUS, Region.UNKNOWN]


def test_a_space_that_only_ever_grows_forgets_plain_memory_and_keeps_the_rest():
    many = np.repeat(mapped(0, PAGE), MAX_MAPPINGS + 10)
    many["address"] = (1 << 40) - 2 * PAGE * np.arange(len(many))
    touches = touch(1 << 41), touch(1 << 40), touch(many["address"][-1])
    regions = Follower().regions(mapped(1 << 41, PAGE, Backing.STACK), many, *touches)
    assert regions == [Region.STACK, Region.UNKNOWN, Region.ANONYMOUS]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = "char bss[1 << 16]; int first(int x) { return bss[x]; } int main(int n) { return first(n); }"
    return compile_c(source, tmp_path_factory.mktemp("attribution") / "program", "-w", "-fPIE", "-pie")


def test_a_modules_code_data_bss_and_first_heap(program):
    follower = Follower()
    loaded, heap = follower.load(program), BASE + (1 << 24)
    ip = follower.code[0]
    places = (ip, BASE, BASE + 8 * PAGE, heap, heap + (1 << 20))
    records = (
        *loaded,
        mapped(BASE + 5 * PAGE, 16 * PAGE),
        mapped(heap, PAGE),
        mapped(heap + (1 << 20), PAGE),
    )
    regions = follower.regions(*records, *(touch(place, ip=ip) for place in places), touch(BASE, ip=8))
    assert regions == [
        Region.CODE,
        Region.OWN_DATA,
        Region.OWN_DATA,
        Region.HEAP,
        Region.ANONYMOUS,
        Region.OTHER_DATA,
    ]


@pytest.mark.parametrize("base", [BASE, 0x7F12_3456_7000])
def test_every_byte_of_code_gets_its_function_wherever_it_is_loaded(program, base):
    follower = Follower()
    loaded = follower.load(program, base)
    records = np.repeat(raw(What.SAMPLE), 2 * follower.code[1])
    records["ip"] = follower.code[0] + np.arange(len(records)) % follower.code[1]
    events = follower.feed(*loaded, records)
    functions = [follower.catalog.functions[number] for number in events.function[events.kind == Kind.SAMPLE]]
    starts = follower.binary.function_starts
    assert [f.start for f in functions] == starts[
        starts.searchsorted(records["ip"] - base, "right") - 1
    ].tolist()
    assert {"first", "main"} <= {function.name for function in functions}


@pytest.mark.parametrize("is_readable", [True, False])
def test_a_loader_that_maps_all_of_a_module_as_code_makes_no_code_writable(tmp_path, is_readable):
    flags = "-shared", "-fPIC", "-Wl,-z,noseparate-code,-z,max-page-size=0x10000"
    path = compile_c("int data = 1; int get(void) { return data; }", tmp_path / "old.so", *flags)
    data, follower = Binary(open_regular(path)).segments[1], Follower()
    start, offset = BASE + (data.address & -PAGE), data.offset & -PAGE
    if not is_readable:
        path.write_bytes(b"")
    loading = [(BASE, start + 2 * PAGE - BASE, 0, 5), (start, 2 * PAGE, offset, 3), (BASE, PAGE, 0, 3)]
    events = follower.feed(*(follower.file(path, *each) for each in loading), touch(start), touch(BASE))
    assert events.region[events.kind == Kind.MAP].tolist() == [Region.CODE, Region.OWN_DATA, Region.CODE]
    assert events.region[events.kind == Kind.SAMPLE].tolist() == [Region.OTHER_DATA, Region.CODE]


@settings(max_examples=100)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 4, st.sampled_from([b"/a", b"/b", b"/ab"])), max_size=30))
def test_mappings_are_alike_only_in_the_same_part_of_the_same_file(kinds):
    mappings = [
        (Mapped(pid, high << 40 | pid * PAGE, PAGE, page * PAGE, path, (8, minor), inode), 5)
        for pid, (high, page, minor, inode, path) in enumerate(kinds, 1)
    ]
    firsts = parse_mappings(mappings).first_alike(np.arange(len(kinds))).tolist()
    assert all(first in (row, kinds.index(kinds[row])) for row, first in enumerate(firsts))
    if len(set(kinds)) <= 8:  # past that, it may give up on some
        assert firsts == [kinds.index(kind) for kind in kinds]


def test_a_file_is_opened_again_only_when_it_has_changed(program, tmp_path):
    file, opened = Path(shutil.copy(program, tmp_path / "copy")), []
    catalog, status = Catalog.new(), file.stat()
    attributor = Attributor(catalog, lambda each: opened.append(each) or os.open(file, os.O_RDONLY), False)
    code = next(segment for segment in Binary(open_regular(file)).segments if segment.executable)
    identity = bytes(file), (os.major(status.st_dev), os.minor(status.st_dev)), status.st_ino
    bases = [BASE, 2 * BASE, BASE + PAGE]

    def digest():
        mappings = [(Mapped(7, base + code.address, PAGE, code.offset, *identity), 5) for base in bases]
        records = attributor.identify(parse_mappings(mappings))
        assert records["base"].tolist() == bases
        (module,) = set(records["module"].tolist())
        return catalog.modules[module].digest

    assert digest() == digest() == hashlib.sha256(file.read_bytes()).hexdigest()
    assert len(opened) == 1
    with file.open("ab") as stream:
        stream.write(b"more")
    assert digest() == hashlib.sha256(file.read_bytes()).hexdigest()
