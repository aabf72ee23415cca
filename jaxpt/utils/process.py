"""Keeps compiled programs in the cache, so that a second command does not compile them again.

JAX's own limit on the size reads the whole folder at every write, so the folder is trimmed here.
"""

import contextlib
import ctypes
import hashlib
import os
import pathlib
import platform
import re
import warnings
from typing import Any

from jaxpt.utils import hosts
from jaxpt.utils.files import cache_dir

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_MAX_BYTES = 2 * 2**30
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def keep_compiled_programs() -> None:
    """For a process that is ours alone, before it imports JAX. Its children inherit the folder.

    Hosts that found different programs in their own folders could wait for each other for ever.
    """
    folder = _own_folder()
    if os.environ.get(_VARIABLE, str(folder)) != str(folder) or hosts.are_named():
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():  # a program is code, and a cache may be shared
            return
        trim(folder, _MAX_BYTES)
    except OSError:  # a read-only cache is only slower
        return
    os.environ[_VARIABLE] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _repair_quietly(folder)


def _own_folder() -> pathlib.Path:
    """One for each user and kind of processor, since a program uses every instruction it can."""
    features = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        features += next((line for line in lines if line.startswith(("flags", "Features"))), "")
    digest = hashlib.sha256(features.encode()).hexdigest()[:12]
    return cache_dir() / "compiled-v1" / f"{os.getuid()}-{digest}"


def trim(folder: pathlib.Path, most_bytes: int) -> None:
    """Removes the programs that were used longest ago."""
    programs = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another command is trimming too
            status = entry.stat()
            programs.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    for _, size, path in sorted(programs, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            pathlib.Path(path).unlink(missing_ok=True)


def _repair_quietly(folder: pathlib.Path) -> None:
    """JAX only warns of a damaged program, at every use, and never writes over it."""
    show = warnings.showwarning

    def repair(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if found := _UNREADABLE.match(str(message)):
            with contextlib.suppress(OSError):
                for program in folder.glob(f"{found[1]}-*"):
                    program.unlink(missing_ok=True)
        else:
            show(message, *arguments, **options)

    warnings.showwarning = repair
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")


# Has glibc keep a CPU step's scratch memory for the next step.
#
# XLA allocates that memory anew for every step, and glibc hands so large a block back to the
# system. Faulting it in again takes about a fifth of a small model's step.


_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_LARGEST_SETTING = 2**31 - 1
_MAX_CORES = 4  # with more, threads would queue for the one heap

_has_one_heap = False


def share_one_heap() -> None:
    """For the start of a process that is ours alone. A thread's own heap holds no large block."""
    global _has_one_heap
    if platform.libc_ver()[0] == "glibc" and len(os.sched_getaffinity(0)) <= _MAX_CORES:
        _has_one_heap = bool(ctypes.CDLL(None).mallopt(_ARENA_MAX, 1))


def keep_freed_blocks(largest: int) -> None:
    """Up to so many bytes each. It does nothing without `share_one_heap`."""
    largest = min(largest, _LARGEST_SETTING)
    if _has_one_heap and ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, largest):
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, min(2 * largest, _LARGEST_SETTING))
