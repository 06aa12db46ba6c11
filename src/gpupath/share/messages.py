"""What passes over the daemon's socket, a line each. Sizes are in bytes, and GPUs go by UUID.

A program's report and the daemon's order each hold the whole state, so a new daemon needs only the
next report. native/share/messages.cpp is the other end of these two.
"""

from enum import IntEnum

from msgspec import Struct

from gpupath.share.settings import Settings

PROTOCOL_VERSION = 1


class Mode(IntEnum):
    HOLD = 0  # Close the gate and drain.
    LOAD = 1  # Load, with the gate closed.
    RUN = 2  # Load, and then open the gate.


class Order(Struct):
    epoch: int = 0
    mode: Mode = Mode.HOLD
    nudges: int = 0  # Each rise lets one call through a closed gate.
    refused: int = 0  # The ask that gets CUDA's out-of-memory error.
    answered: int = 0  # The query that `shown` is fresh for.
    is_contended: bool = False  # Keep little work queued, and tell idleness exactly.
    prefetch: bool = False
    stop_again: bool = False
    # The program only remembers these three, for the next daemon.
    priority: int = 0
    is_paused: bool = False
    is_ending: bool = False
    away: int = 0  # For how much to secure room on the host.
    # How much the program may keep in each tier.
    pinned: int = 0
    pageable: int = 0
    disk: int = 0
    credits: dict[str, int] = {}
    timeout_s: int = 0
    shown: dict[str, int] = {}  # What the program is told is free, before its own use.
    reason: str = ""  # Why it waits.

    def line(self) -> bytes:
        numbers = (
            *(self.epoch, self.mode, self.nudges, self.refused, self.answered, self.is_contended),
            *(self.prefetch, self.stop_again, self.priority, self.is_paused, self.is_ending),
            *(self.away, self.pinned, self.pageable, self.disk, self.timeout_s, len(self.shown)),
        )
        grants = (f"{gpu} {self.credits.get(gpu, 0)} {shown}" for gpu, shown in self.shown.items())
        words = [*(str(int(number)) for number in numbers), *grants, *self.reason.split()]
        return " ".join(words).encode() + b"\n"


class Message(Struct, array_like=True, tag=str.lower):
    """From a program or a command, as JSON."""


class Hello(Message):
    version: int
    token: int  # Marks the program's blocks in the pool, and its lock in the file of members.
    gang: str


class Usage(Struct, array_like=True, frozen=True):
    gpu: str = ""
    movable: int = 0
    resident: int = 0  # Of the movable, with what is on its way in or out.
    fixed: int = 0
    asked: int = 0  # For an allocation that waits.
    credit: int = 0


class Report(Message):
    # Of the order in force. A program that has just connected gives the epoch 0.
    epoch: int = 0
    mode: Mode = Mode.HOLD
    priority: int = 0
    is_paused: bool = False
    is_ending: bool = False

    is_open: bool = False
    is_drained: bool = True
    wants: bool = False  # It has work on the GPU, or waits at the gate.
    must_run: bool = False  # It asks for memory within a graph's capture, which cannot be drained.
    is_woken: bool = False  # It was stopped, and the daemon has continued it.
    asks: int = 0
    queries: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    largest_chunk: int = 0
    secured: int = 0
    # What lies in each tier, and what is set aside there.
    pinned: int = 0
    pageable: int = 0
    pageable_held: int = 0
    disk: int = 0
    disk_held: int = 0
    gpus: list[Usage] = []
    trouble: str = ""  # What keeps its memory from moving.
    notes: list[str] = []


class Launch(Message):
    gang: str
    priority: int
    settings: Settings
    given: list[str]  # The other settings yield to those of a daemon that has programs.


class Adjust(Message):
    pid: int
    priority: int | None = None
    is_paused: bool | None = None


class Look(Message):
    pass


class Stop(Message):
    pass


Request = Launch | Adjust | Look | Stop
