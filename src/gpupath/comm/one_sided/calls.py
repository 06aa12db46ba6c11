"""The record of native/onesided/kernels.h that holds one operation of the host."""

import enum
import operator

from gpupath.comm.one_sided.runners import words

NONE = (1 << 32) - 1
ALL = -1


class Action(enum.IntEnum):
    PUT = 0
    PUT_VALUE = enum.auto()
    GET = enum.auto()
    SIGNAL = enum.auto()
    FLUSH = enum.auto()
    WAIT_SIGNAL = enum.auto()
    WAIT_COUNTER = enum.auto()
    READ_SIGNAL = enum.auto()
    READ_COUNTER = enum.auto()
    RESET_SIGNAL = enum.auto()
    RESET_COUNTER = enum.auto()
    BARRIER = enum.auto()


def signed(value: int) -> int:
    """Signals wrap, so only the low 64 bits count."""
    return (operator.index(value) + (1 << 63)) % (1 << 64) - (1 << 63)


def call_words(
    action: Action,
    *,
    context: int = 0,
    peer: int = 0,
    remote_offset: int = 0,
    local_offset: int = 0,
    size_bytes: int = 0,
    value: int = 0,
    index: int = NONE,
    add: int = 1,
    strong: bool = True,
    counter: int = NONE,
) -> bytes:
    place = remote_offset, local_offset, size_bytes
    return words(action, context, peer, *place, signed(value), index, signed(add), strong, counter)
