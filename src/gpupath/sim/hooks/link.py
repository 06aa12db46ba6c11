"""The preloaded virtual GPU, through the C interface of native/vgpu/control.h."""

import ctypes
import json
from collections.abc import Sequence

_library = ctypes.CDLL(None)
_library.gpupath_ask.restype = ctypes.c_char_p
_library.gpupath_clock_ns.restype = ctypes.c_int64


def attach(socket: int) -> None:
    _library.gpupath_attach(socket)


def emit(*event: object) -> None:
    _library.gpupath_emit(json.dumps(event).encode())


def notice(text: str) -> None:
    """Put a warning in the report, once."""
    _library.gpupath_notice(text.encode(errors="replace"))


def ask(*event: object) -> bytes:
    answer: bytes = _library.gpupath_ask(json.dumps(event).encode())
    return answer


def mark_step(stream: int) -> None:
    _library.gpupath_submit(ctypes.c_void_p(stream), b"step", b"")


def announce_communicator(ranks: Sequence[int], rank: int) -> None:
    """Name the members of the communicator that this thread makes next."""
    members = (ctypes.c_int * len(ranks))(*ranks)
    _library.gpupath_announce_communicator(members, len(ranks), ranks.index(rank))


def clock_ns() -> int:
    return int(_library.gpupath_clock_ns())


def sleep_ns(duration_ns: int) -> None:
    _library.gpupath_sleep_ns(ctypes.c_int64(duration_ns))


def settle() -> None:
    _library.gpupath_settle()
