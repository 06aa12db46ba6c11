"""The commands' side of the daemon's socket."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpupath.errors import InputError
from gpupath.share import processes
from gpupath.share.messages import Adjust, Launch, Look, Request, Stop
from gpupath.share.peers import socket_address
from gpupath.share.settings import Settings, check_private
from gpupath.share.start import LOG
from gpupath.share.status import Answer, Status

_TIMEOUT_S = 30
_RESTART_S = 3  # For programs to replace a daemon that has died.


def ask(folder: Path, request: Request) -> Status:
    """The status after the request. Its `daemon_pid` is None if no daemon runs."""
    check_private(folder)
    try:
        with socket.socket(socket.AF_UNIX) as link, socket_address(folder) as address:
            link.settimeout(_TIMEOUT_S)
            link.connect(address)
            link.sendall(msgspec.json.encode(request) + b"\n")
            answer = msgspec.json.decode(link.makefile("rb").read(), type=Answer)
    except TimeoutError as error:
        raise InputError(
            f"waited {_TIMEOUT_S} s for the daemon in {folder}; kill it, which loses nothing"
        ) from error
    except (FileNotFoundError, ConnectionError, msgspec.DecodeError):
        return Status()
    if answer.error:
        raise InputError(answer.error)
    return answer.status


def ask_patiently(folder: Path, request: Request) -> Status:
    """Bridges the moment in which programs have no daemon."""
    for _ in _tries(_RESTART_S):
        status = ask(folder, request)
        if status.daemon_pid or not processes.has_members(folder):
            break
    return status


def look(folder: Path) -> Status:
    return ask_patiently(folder, Look())


def adjust(folder: Path, change: Adjust) -> Status:
    status = ask_patiently(folder, change)
    if not status.daemon_pid:
        raise InputError("no daemon runs; start programs with `gpupath share run`")
    return status


def stop(folder: Path) -> Status:
    """Returns when the daemon has gone, or at once if programs keep it."""
    status = ask_patiently(folder, Stop())
    if status.daemon_pid is None or status.apps:
        return status
    for _ in _tries(_TIMEOUT_S):
        if not processes.is_alive(status.daemon_pid):
            return status
    raise InputError(f"waited {_TIMEOUT_S} s for the daemon, process {status.daemon_pid}, to end")


def enter(folder: Path, launch: Launch) -> Settings:
    """Announces a gang, to a new daemon if need be. Returns the settings that hold."""
    started_at = 0.0
    for _ in _tries(_TIMEOUT_S):
        status = ask_patiently(folder, launch) if not started_at else ask(folder, launch)
        if status.settings and not status.is_ending:
            return status.settings
        if not status.daemon_pid and time.monotonic() - started_at > 1:
            started_at = time.monotonic()
            _start(folder, launch.settings)
    raise InputError(f"waited {_TIMEOUT_S} s for the daemon to start; see {folder / LOG}")


def _start(folder: Path, settings: Settings) -> None:
    # As in native/share/link.cpp.
    arguments = [str(folder), msgspec.json.encode(settings).decode()]
    words = [sys.executable, "-EPm", "gpupath.share.start", *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(words, env=environment, stdin=subprocess.DEVNULL, timeout=_TIMEOUT_S)


def _tries(timeout_s: float) -> Iterator[None]:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        yield
        time.sleep(0.02)
