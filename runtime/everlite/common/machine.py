"""What the operating system says about this processor and this process."""

import ctypes
import mmap
import os
import platform
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path("/")  # where /proc and /sys are
_MAX_DEFAULT_THREADS = 8  # decoding is bound by memory, and every operator waits for the slowest thread
_SWEEP_SECONDS = 0.02
_CPU_FIELDS = ("vendor_id", "model name", "flags", "CPU implementer", "CPU part", "Features", "isa")
_MAC_FIELDS = ("machdep.cpu.brand_string", "hw.cpufamily", "kern.osrelease")


def _lines(path: str | Path) -> list[str]:
    try:
        return Path(path).read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """Empty unless the file holds only whole numbers. A cgroup writes "max" or -1 for no limit."""
    words = " ".join(_lines(path)).split()
    if not all(word.isdecimal() for word in words):
        return []
    return [int(word) for word in words]


def _cgroups(controller: str) -> list[Path]:
    """This process's groups, of either version, and those above them, whose limits bind it too."""
    folders = []
    for line in _lines(ROOT / "proc/self/cgroup"):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        mount = ROOT / "sys/fs/cgroup"
        if controllers:  # version 1 has a mount for each
            if controller not in controllers.split(","):
                continue
            mount /= controller
        own = Path(group.lstrip("/"))
        folders += [mount / part for part in (own, *own.parents)]
    return folders


def _sysctl(name: str) -> bytes:
    """One of macOS's facts; empty if the system lacks it."""
    value = ctypes.create_string_buffer(1024)
    size = ctypes.c_size_t(len(value))
    read = getattr(ctypes.CDLL(None), "sysctlbyname", None)
    if read is None or read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        return b""
    return value.raw[: size.value]


def _big_cores() -> int:
    """How many this process may use. Every operator would wait for a thread on a little one."""
    if hasattr(os, "sched_getaffinity"):
        cores = os.sched_getaffinity(0)
        capacities = [sum(_numbers(ROOT / f"sys/devices/system/cpu/cpu{core}/cpu_capacity")) for core in cores]
        return sum(2 * capacity >= max(capacities) for capacity in capacities)

    import psutil  # slow to import

    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if platform.system() == "Darwin":  # psutil counts efficiency cores too; level 0 is the fastest kind
        return int.from_bytes(_sysctl("hw.perflevel0.physicalcpu"), sys.byteorder) or physical
    return min(physical, len(psutil.Process().cpu_affinity()))


def default_threads() -> int:
    """The cores that this process may use, without the little ones, and within its cgroup's share of time."""
    limits = [_MAX_DEFAULT_THREADS, _big_cores()]
    for group in _cgroups("cpu"):
        share = [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers(group / name)]
        if len(share) == 2 and share[1]:  # rounded down, since the threads spin and would be throttled
            limits.append(max(1, share[0] // share[1]))
    return min(limits)


def total_memory() -> int | None:
    """Bytes: the machine's, or its cgroup's limit."""
    import psutil  # slow to import

    names = "memory.max", "memory.limit_in_bytes"
    limits = [n for group in _cgroups("memory") for name in names for n in _numbers(group / name)]
    with suppress(OSError):  # a sandbox may hide /proc
        limits.append(psutil.virtual_memory().total)
    return min(limits, default=None)


def default_budget() -> int:
    """Bytes for one model's caches: an eighth of the memory, taken as 8 GB where the machine does not say."""
    return (total_memory() or 8 << 30) // 8


def _processor_facts() -> list[str]:
    if platform.system() == "Darwin":  # a system update can reveal more of a chip's features
        return [_sysctl(name).hex() for name in _MAC_FIELDS]
    if platform.system() == "Windows":  # that gives the model but no features; the name stays until it is changed
        return [platform.processor(), platform.node()]
    facts = {line for line in _lines("/proc/cpuinfo") if line.split(":")[0].strip() in _CPU_FIELDS}
    # Where the features cannot be read, the host's name keeps a shared folder from serving two machines.
    return sorted(facts or {platform.node()})


def processor() -> str:
    """Differs between any two processors for which XNNPACK may pick different kernels."""
    return "\n".join([platform.system(), platform.machine(), *_processor_facts()])


def _advise(files: Sequence[os.stat_result], advice: str) -> None:
    """About this process's read-only mappings of the files."""
    if sys.platform != "linux":
        return
    inodes = {file.st_ino for file in files}
    mappings = []
    with suppress(OSError):  # a sandbox may hide /proc
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    for line in mappings:
        span, access, _, _, inode, *_ = line.split()
        if int(inode) in inodes and access == b"r--s":
            start, end = (int(address, 16) for address in span.split(b"-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), getattr(mmap, advice, 0))


def release_pages(*files: os.stat_result) -> None:
    """Takes mapped files out of this process's resident memory. They reload when touched."""
    _advise(files, "MADV_DONTNEED")


def trim_heap() -> None:
    """glibc keeps what has been freed, such as the tree of a parsed tokenizer."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


def drop_written_pages(descriptor: int) -> None:
    """Only pages read from the disk come huge, and not those that writing left in memory."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def use_huge_pages(file: os.stat_result) -> None:
    """Each step sweeps the whole file, and in a virtual machine small pages can cost a sixth of the time."""
    _advise([file], "MADV_HUGEPAGE")


@contextmanager
def releasing_pages(*files: os.stat_result) -> Iterator[None]:
    """For native code that makes one pass over huge mapped files, and would leave all of them resident."""
    done = threading.Event()

    def sweep() -> None:
        while not done.wait(_SWEEP_SECONDS):
            release_pages(*files)

    sweeper = threading.Thread(target=sweep, daemon=True)
    with suppress(RuntimeError):  # no threads left: the pass still works
        sweeper.start()
    try:
        yield
    finally:
        done.set()
        if sweeper.ident:
            sweeper.join()
        release_pages(*files)
