"""Constants and structures of include/uapi/linux/perf_event.h, and the call that takes them."""

import ctypes
from enum import IntEnum

from hwmon.collectors.linux import system_call

TYPE_HARDWARE, TYPE_SOFTWARE, TYPE_TRACEPOINT, TYPE_CACHE, TYPE_RAW, TYPE_BREAKPOINT = range(6)
SW_CPU_CLOCK, SW_TASK_CLOCK, SW_PAGE_FAULTS, SW_DUMMY = 0, 1, 2, 9
SW_MINOR_FAULTS, SW_MAJOR_FAULTS = 5, 6

SAMPLE_IP = 1 << 0
SAMPLE_TID = 1 << 1
SAMPLE_TIME = 1 << 2
SAMPLE_ADDR = 1 << 3
SAMPLE_READ = 1 << 4
SAMPLE_CALLCHAIN = 1 << 5
SAMPLE_ID = 1 << 6
SAMPLE_CPU = 1 << 7
SAMPLE_PERIOD = 1 << 8
SAMPLE_STREAM_ID = 1 << 9
SAMPLE_RAW = 1 << 10
SAMPLE_BRANCH_STACK = 1 << 11
SAMPLE_REGS_USER = 1 << 12
SAMPLE_STACK_USER = 1 << 13
SAMPLE_WEIGHT = 1 << 14
SAMPLE_DATA_SRC = 1 << 15
SAMPLE_IDENTIFIER = 1 << 16
SAMPLE_TRANSACTION = 1 << 17
SAMPLE_REGS_INTR = 1 << 18
SAMPLE_WEIGHT_STRUCT = 1 << 24

FORMAT_TIME_ENABLED, FORMAT_TIME_RUNNING, FORMAT_ID, FORMAT_GROUP, FORMAT_LOST = 1, 2, 4, 8, 16
BRANCH_HW_INDEX, BRANCH_COUNTERS = 1 << 17, 1 << 19

MISC_MODE, MODE_KERNEL, MODE_USER, MODE_GUEST_USER = 7, 1, 2, 5
MISC_MMAP_DATA = MISC_COMM_EXEC = MISC_FORK_EXEC = MISC_SWITCH_OUT = 1 << 13
MISC_MMAP_BUILD_ID = 1 << 14
MISC_BUILD_ID_SIZE = MISC_LOST_TO_FILTER = 1 << 15
REGS_ABI_32 = 1
CONTEXT_USER = -512  # in a callchain, comes before the user's frames

IOC_ENABLE, IOC_DISABLE, IOC_SET_OUTPUT = 0x2400, 0x2401, 0x2405
IOC_PERIOD, IOC_SET_FILTER, IOC_ID = 0x40082404, 0x40082406, 0x80082407
FLAG_PID_CGROUP, FLAG_FD_CLOEXEC = 4, 8

# Bits of sample_regs_user for the stack pointer and the instruction pointer, from asm/perf_regs.h.
POINTER_REGISTERS = {
    "x86_64": (7, 8),
    "i686": (7, 8),
    "aarch64": (31, 32),
    "armv7l": (13, 15),
    "riscv64": (2, 0),
}
X86_CX = 2
X86_GENERAL_REGISTERS = 0xFF03FF


class RecordType(IntEnum):
    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    ITRACE_START = 12
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    # The perf tool's own, from tools/lib/perf/include/perf/event.h. They have no trailer.
    ATTR = 64
    TRACING_DATA = 66
    BUILD_ID = 67
    FINISHED_ROUND = 68
    AUXTRACE_INFO = 70
    AUXTRACE = 71
    TIME_CONV = 79
    FEATURE = 80
    COMPRESSED = 81
    COMPRESSED2 = 83


_FLAGS_BEFORE_PRECISE = (
    "disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle mmap comm freq "
    "inherit_stat enable_on_exec task watermark"
)
_FLAGS_AFTER_PRECISE = (
    "mmap_data sample_id_all exclude_host exclude_guest exclude_callchain_kernel exclude_callchain_user "
    "mmap2 comm_exec use_clockid"
)


class Attr(ctypes.Structure):
    """struct perf_event_attr, as far as every kernel since 4.1 knows it."""

    _fields_ = (
        ("type", ctypes.c_uint32),
        ("size", ctypes.c_uint32),
        ("config", ctypes.c_uint64),
        ("sample_period", ctypes.c_uint64),
        ("sample_type", ctypes.c_uint64),
        ("read_format", ctypes.c_uint64),
        *((name, ctypes.c_uint64, 1) for name in _FLAGS_BEFORE_PRECISE.split()),
        ("precise_ip", ctypes.c_uint64, 2),
        *((name, ctypes.c_uint64, 1) for name in _FLAGS_AFTER_PRECISE.split()),
        ("later_flags", ctypes.c_uint64, 38),
        ("wakeup_watermark", ctypes.c_uint32),
        ("bp_type", ctypes.c_uint32),
        ("config1", ctypes.c_uint64),
        ("config2", ctypes.c_uint64),
        ("branch_sample_type", ctypes.c_uint64),
        ("sample_regs_user", ctypes.c_uint64),
        ("sample_stack_user", ctypes.c_uint32),
        ("clockid", ctypes.c_int32),
        ("sample_regs_intr", ctypes.c_uint64),
        ("aux_watermark", ctypes.c_uint32),
        ("sample_max_stack", ctypes.c_uint32),
    )


def perf_event_open(attr: Attr, pid: int, cpu: int, group: int = -1, flags: int = 0) -> int:
    attr.size = ctypes.sizeof(attr)
    return system_call("perf_event_open", ctypes.byref(attr), pid, cpu, group, flags | FLAG_FD_CLOEXEC)
