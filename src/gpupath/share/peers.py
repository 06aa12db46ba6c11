"""The daemon's socket, and those who have connected to it."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpupath.share.gangs import Gang, Program
from gpupath.share.messages import Hello, Report, Request

SOCKET = "socket"
_LONGEST_LINE = 1 << 20
_CREDENTIALS = struct.Struct("iII")
_decode = msgspec.json.Decoder(Hello | Report | Request).decode


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """By way of a descriptor, since an address holds only 107 bytes."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


def listen(folder: Path) -> socket.socket:
    (folder / SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(folder) as address:
        listener.bind(address)
    (folder / SOCKET).chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    return listener


class Peer:
    """A program or a command."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        link.setblocking(False)
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid, self.uid, _ = _CREDENTIALS.unpack(credentials)
        self.hello: Hello | None = None
        self.member: tuple[Gang, Program] | None = None
        self.descriptors: list[int] = []  # That it has sent.
        self._unread = b""

    def receive(self) -> list[Hello | Report | Request]:
        """Raises OSError if it has hung up, and ValueError if it talks nonsense."""
        data, descriptors, _, _ = socket.recv_fds(self.link, 1 << 16, 1)
        self.descriptors += descriptors
        if not data:
            raise ConnectionResetError
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _LONGEST_LINE:
            raise ValueError("its line does not end")
        return [_decode(line) for line in lines]

    def close(self) -> None:
        self.link.close()
        for descriptor in self.descriptors:
            os.close(descriptor)
