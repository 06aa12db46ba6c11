"""The preloaded virtual GPU, through the C interface of native/vgpu/control.h."""

import contextlib
import contextvars
import ctypes
import json
from collections.abc import Iterator, Sequence

_library = ctypes.CDLL(None)
_library.gpupath_ask.restype = ctypes.c_char_p
_library.gpupath_hold.restype = ctypes.c_bool
_library.gpupath_clock_ns.restype = ctypes.c_int64

_is_sleep_free = contextvars.ContextVar("is_sleep_free", default=False)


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


def submit(stream: int, tag: str, *fields: object) -> None:
    """Queue a command on a stream."""
    _library.gpupath_submit(
        ctypes.c_void_p(stream), tag.encode(), json.dumps(fields)[1:-1].encode()
    )


def hold(holder: str, size_bytes: int) -> bool:
    """Count more device memory, or less. False if it does not fit."""
    return bool(_library.gpupath_hold(holder.encode(), ctypes.c_int64(size_bytes)))


def announce_communicator(ranks: Sequence[int], rank: int) -> None:
    """Name the members of the communicator that this thread makes next."""
    members = (ctypes.c_int * len(ranks))(*ranks)
    _library.gpupath_announce_communicator(members, len(ranks), ranks.index(rank))


def clock_ns() -> int:
    return int(_library.gpupath_clock_ns())


def sleep_ns(duration_ns: int) -> None:
    if not _is_sleep_free.get():
        _library.gpupath_sleep_ns(ctypes.c_int64(duration_ns))


@contextlib.contextmanager
def sleeping_for_free() -> Iterator[None]:
    token = _is_sleep_free.set(True)
    try:
        yield
    finally:
        _is_sleep_free.reset(token)


def finish_profile() -> None:
    """End the log of NCCL's profiler plugin, if there is one. No GPU work may follow."""
    _library.gpupath_finish_profile()


def settle() -> None:
    _library.gpupath_settle()
