"""What the kernel tells about programs, which holds even if they are stopped."""

import contextlib
import ctypes
import fcntl
import os
import signal
import struct
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")
_TOKENS = 1 << 32


class Members:
    """Each program locks the byte at its token in this file, for as long as it lives."""

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / "members", os.O_RDWR | os.O_CREAT, 0o600)

    def pids(self) -> dict[int, int]:
        """By token."""
        found, ranges = {}, [(0, _TOKENS)]
        while ranges:
            start, end = ranges.pop()
            if start < end and (lock := self._some_lock(start, end)):
                token, pid = lock
                found[token] = pid
                ranges += [(start, token), (token + 1, end)]
        return found

    def close(self) -> None:
        os.close(self._descriptor)

    def __contains__(self, token: int) -> bool:
        return self._some_lock(token, token + 1) is not None

    def _some_lock(self, start: int, end: int) -> tuple[int, int] | None:
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, token, _, pid = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_GETLK, query))
        return None if kind == fcntl.F_UNLCK else (token, pid)


def has_members(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), contextlib.closing(Members(folder)) as members:
        return bool(members.pids())
    return False


def read(pid: int, name: str) -> str:
    """One of its files in /proc. Empty if it has gone, or is not ours to read."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def _stat(pid: int) -> list[str]:
    """From the state on."""
    return read(pid, "stat").rpartition(")")[2].split()


def is_alive(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields) and (fields[0] not in "ZX" or int(fields[17]) > 1)  # Its threads.


def is_stopped(pid: int) -> bool:
    """By a signal. A debugger's stops are brief as a rule, and cannot be undone from here."""
    return _stat(pid)[:1] == ["T"]


def command_of(pid: int) -> list[str]:
    return read(pid, "cmdline").split("\0")[:-1]


def leader_of(pid: int, gang: str) -> int:
    """The process that `share run` became."""
    while fields := _stat(pid):
        parent = int(fields[1])
        if f"GPUPATH_SHARE_GANG={gang}" not in read(parent, "environ").split("\0"):
            break
        pid = parent
    return pid


def wake(pid: int) -> None:
    """Continues a stopped program in a way that it can tell from its user's, by sigqueue."""
    if is_stopped(pid):
        ctypes.CDLL(None).sigqueue(pid, signal.SIGCONT, None)


def available_bytes() -> int:
    """Of the host's memory, and within the limit of a container."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    sizes = [1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable:")]
    with contextlib.suppress(OSError, ValueError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)
