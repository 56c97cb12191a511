"""Follows processes and threads through raw records, and places each address in its mapping."""

# numba compiles a helper anew for each width of integer, hence the casts, which mypy takes for no ints.
# mypy: disable-error-code="arg-type, assignment"

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmon.collectors.attribution.spaces import apply_mapping, end_of, find, find_near, forget, place
from hwmon.collectors.attribution.tasks import (
    NOBODY,
    PROCESS,
    THREAD,
    State,
    add,
    has_room,
    inherit_space,
    keep_spare,
    remove,
    row_of,
    space_of,
)
from hwmon.collectors.records import KERNEL_PID, PROT_WRITE, Backing, What
from hwmon.collectors.schema import ANONYMOUS_MODULE, KERNEL_MODULE, NO_IMAGE, Access, Events, Kind, Region
from hwmon.jit import helper, lean

# arch_randomize_brk puts the heap within 1 GiB after the executable, or here if that is a static PIE.
_HEAP_REACH = (1 << 30) + (1 << 20)
_MMAP_AREA, _LOOSE_HEAP_FROM, _LOOSE_HEAP_TO = 0x7000_0000_0000, 0x5555_5555_4000, 0x5700_0000_0000
_THREAD_STACK_BELOW, _THREAD_STACK_ABOVE = 64 << 20, 1 << 20
_CALL_NUMBER = 0xFFF


class Output(NamedTuple):
    """Either events and images, or the codes and sites that decoding needs. The others are empty."""

    events: Events  # with the module in the `function` column
    images: NDArray  # the processes, as each new image began
    codes: NDArray[np.int32]  # by record: the decoder's handle
    sites: NDArray[np.int64]


@lean
def describe(state: State, pids: NDArray[np.int64], found: NDArray[np.int64]) -> None:
    for index in range(len(pids)):
        row = row_of(state, PROCESS, pids[index])
        found[index, 0] = -1 if row == NOBODY else state.tasks[row].module
        found[index, 1] = space_of(state, state.tasks[row])[0].start


@lean
def forget_plain_memory(state: State, pid: int) -> None:
    row = row_of(state, PROCESS, pid)
    if row != NOBODY:
        forget(space_of(state, state.tasks[row]))


@lean
def track(
    state: State, records: NDArray, first: int, modules: NDArray, is_mremap: NDArray, out: Output
) -> int:
    """Go through the records from `first` on. Returns the row at which the state or `out` needs more room."""
    counters, tasks, events = state.counters[0], state.tasks, out.events
    scouts = len(out.sites) > 0
    nobody = process = thread = tasks[NOBODY]
    pid = tid = -1  # no task is at hand
    for row in range(first, len(records)):
        record = records[row]
        has_output = counters.events + 2 <= len(events.time) and counters.new_images < len(out.images)
        if not (has_room(state) and (scouts or has_output)):
            return row
        if record.what > What.RETURN:
            if record.what < What.NOTHING:
                _change(state, record, modules, out)
            pid = -1
            continue
        if pid < 0 or record.pid != pid or record.tid != tid:
            pid, tid = np.int64(record.pid), np.int64(record.tid)
            process = tasks[row_of(state, PROCESS, pid)]
            if pid >= 0 and process.image == NO_IMAGE and not record.kernel:
                process = _process(state, pid)
                _start_image(state, process, record, out)
            if process.image == NO_IMAGE:
                process, thread, pid = nobody, nobody, -1
            else:
                thread = _thread(state, process, tid)
        stack = Region.UNKNOWN.value
        if pid >= 0:
            if record.sp:
                stack = _stack_region(state, process, thread, record.sp)
            if record.what >= What.SYSCALL:
                _follow_call(state, process, thread, record, is_mremap)
            elif record.kernel and record.user_ip == thread.call_ip:
                record.call = thread.call
        space = space_of(state, process)
        code_space = space_of(state, nobody) if record.kernel else space
        thread.near_code = find_near(code_space, record.ip, thread.near_code)
        code = code_space[thread.near_code]
        in_module = code.region == Region.CODE
        site = record.ip + record.shift - code.base if in_module else 0
        if scouts:
            out.codes[row] = modules[code.module].code if in_module and not code.was_writable else -1
            out.sites[row] = site
            continue
        at = np.uint64(counters.events)
        counters.events += 1
        events.kind[at], events.time[at], events.image[at] = record.what, record.time, process.image
        events.tid[at], events.value[at], events.flags[at] = record.tid, record.value, record.flags
        if in_module or code.region == Region.GENERATED:
            events.function[at], events.site[at] = code.module, site
        elif record.kernel:
            events.function[at] = KERNEL_MODULE
        elif code.region == Region.STACK and record.what == What.SAMPLE:  # an executable stack
            events.function[at] = ANONYMOUS_MODULE
        events.ip[at], events.stack[at], events.call[at] = record.ip, stack, record.call
        events.latency[at], events.level[at], events.access[at] = record.latency, record.level, record.access
        if record.access != Access.NONE:
            _locate(events, at, space[find(space, record.address)], record.address, code.module)
    return len(records)


@helper
def _locate(events: Events, at: Any, mapping: Any, address: int, own_module: int) -> None:
    events.address[at], events.region[at] = address, mapping.region
    if mapping.module > ANONYMOUS_MODULE:
        events.target[at], events.offset[at] = mapping.module, address - mapping.base
        if mapping.region == Region.OWN_DATA and mapping.module != own_module:
            events.region[at] = Region.OTHER_DATA.value
    elif address < 0:
        events.region[at] = Region.KERNEL.value


@helper
def _stack_region(state: State, process: Any, thread: Any, sp: int) -> int:
    """A thread's stack is anonymous memory like any other, until the thread is first seen running on it."""
    space = space_of(state, process)
    thread.near_stack = find_near(space, sp, thread.near_stack)
    mapping = space[thread.near_stack]
    if mapping.region != Region.ANONYMOUS:
        thread.stack_to = thread.stack_to or 1  # only a thread's first stack counts as its own
        return mapping.region
    if thread.stack_to == 0:
        thread.stack_from = sp - min(sp - mapping.start, _THREAD_STACK_BELOW)
        thread.stack_to = sp + min(mapping.end - sp, _THREAD_STACK_ABOVE)
    if not thread.stack_from <= sp < thread.stack_to:
        return Region.ANONYMOUS.value
    place(space, thread.stack_from, thread.stack_to, Region.STACK.value)
    keep_spare(state, process)
    return Region.STACK.value


@helper
def _follow_call(state: State, process: Any, thread: Any, record: Any, is_mremap: NDArray) -> None:
    if record.what == What.SYSCALL:
        thread.call, thread.call_ip = record.call, record.user_ip
        thread.call_address, thread.call_size = record.address, record.value
        return
    call, thread.call = thread.call, 0
    if call == 0 or (call ^ record.call) & _CALL_NUMBER:
        return
    record.call = call  # only the entry shows the ABI
    if is_mremap[call] and record.value > 0:  # it writes no mapping record
        space = space_of(state, process)
        old, end = space[find(space, thread.call_address)], end_of(record.value, thread.call_size)
        region, module, file = old.region, old.module, old.file
        if module <= ANONYMOUS_MODULE and end > record.value:
            moved = place(space, record.value, end, np.int64(region))
            moved.module, moved.file, moved.was_writable = module, file, True
            keep_spare(state, process)


@helper
def _emit(state: State, events: Events, kind: int, record: Any, image: int) -> int:
    """An event that is no sample. Returns its row, or -1 to a scout."""
    if len(events.time) == 0:
        return -1
    at = state.counters[0].events
    state.counters[0].events += 1
    events.kind[at], events.time[at], events.image[at], events.tid[at] = kind, record.time, image, record.tid
    if kind != Kind.START and kind != Kind.EXIT:
        events.value[at], events.flags[at] = record.value, record.flags
    return at


@helper
def _change(state: State, record: Any, modules: NDArray, out: Output) -> None:
    pid, tasks = np.int64(record.pid), state.tasks
    row = row_of(state, PROCESS, pid)
    if record.what == What.LOST:
        _emit(state, out.events, Kind.LOST.value, record, np.int64(NO_IMAGE))
    elif record.what == What.MAP and pid == KERNEL_PID:
        apply_mapping(space_of(state, tasks[NOBODY]), record, modules)
        keep_spare(state, tasks[NOBODY])
    elif pid < 0:
        return
    elif record.what == What.MAP:
        _map(state, record, modules, out)
    elif record.what == What.EXEC:
        replaced = _end(state, record, out)
        process = _process(state, pid)
        process.parent, process.attached = replaced, record.flags
    elif record.what == What.FORK and record.value != pid:
        _end(state, record, out)  # its exit record was lost, and the pid is in use again
        parent = tasks[row_of(state, PROCESS, record.value)]
        if parent.image != NO_IMAGE:
            child = _process(state, pid)
            child.module, child.parent, child.forked, child.attached = parent.module, parent.image, 1, 0
            child.heap_from, child.heap_to = parent.heap_from, parent.heap_to
            inherit_space(state, child, parent)
            _start_image(state, child, record, out)
    elif row == NOBODY:
        remove(state, THREAD, np.int64(record.tid))
    else:
        _thread(state, tasks[row], np.int64(record.tid))
        if record.what == What.EXIT:
            remove(state, THREAD, np.int64(record.tid))
            tasks[row].threads -= 1
            if tasks[row].threads == 0 or record.flags:  # flags: the whole process is known to be gone
                _end(state, record, out)


@helper
def _map(state: State, record: Any, modules: NDArray, out: Output) -> None:
    process, events = _process(state, np.int64(record.pid)), out.events
    space = space_of(state, process)
    if process.image == NO_IMAGE and record.module > ANONYMOUS_MODULE:  # exec maps the executable first
        process.module = record.module
        end = max(
            end_of(record.base, modules[record.module].memory_end), end_of(record.address, record.value)
        )
        loose = end > _MMAP_AREA
        process.heap_from = _LOOSE_HEAP_FROM if loose else end
        process.heap_to = _LOOSE_HEAP_TO if loose else end + _HEAP_REACH
        _start_image(state, process, record, out)
    if record.backing == Backing.HEAP:
        process.heap_to = 0
    elif record.backing == Backing.ANONYMOUS and record.flags & PROT_WRITE:
        # The kernel reports the first brk heap before it has moved the break, so as anonymous memory.
        last = end_of(record.address, record.value) - 1
        in_reach = process.heap_from <= last and record.address < process.heap_to
        if in_reach and not space[find(space, last)].is_bss:
            record.backing, process.heap_to = Backing.HEAP.value, 0
    apply_mapping(space, record, modules)
    if process.image != NO_IMAGE and len(events.time):
        at = _emit(state, events, Kind.MAP.value, record, process.image)
        _locate(events, at, space[find(space, record.address)], record.address, process.module)
    keep_spare(state, process)


@helper
def _process(state: State, pid: int) -> Any:
    row = row_of(state, PROCESS, pid)
    if row == NOBODY:
        row = add(state, PROCESS, pid)
        state.counters[0].lives += 1
        process = state.tasks[row]
        process.pid, process.life, process.attached = pid, state.counters[0].lives, True
        _thread(state, process, pid)
    return state.tasks[row]


@helper
def _thread(state: State, process: Any, tid: int) -> Any:
    row = row_of(state, THREAD, tid)
    if state.tasks[row].life != process.life:
        remove(state, THREAD, tid)
        row = add(state, THREAD, tid)
        state.tasks[row].life = process.life
        process.threads += 1
    return state.tasks[row]


@helper
def _start_image(state: State, process: Any, record: Any, out: Output) -> None:
    counters = state.counters[0]
    counters.images += 1
    process.image, process.time = counters.images, record.time
    if _emit(state, out.events, Kind.START.value, record, process.image) >= 0:
        out.images[counters.new_images] = process
        counters.new_images += 1


@helper
def _end(state: State, record: Any, out: Output) -> int:
    """Forget the record's process. Returns the image that it had."""
    pid = np.int64(record.pid)
    image = state.tasks[row_of(state, PROCESS, pid)].image
    if image != NO_IMAGE:
        _emit(state, out.events, Kind.EXIT.value, record, image)
    remove(state, PROCESS, pid)
    remove(state, THREAD, pid)
    return image
