"""The daemon's loop. It holds no program's bytes, and nothing that their reports cannot rebuild."""

import contextlib
import math
import os
import selectors
import socket
import sys
import time
from pathlib import Path

import msgspec

from gpupath.share import processes
from gpupath.share.budget import Budget
from gpupath.share.commands import Refusal, obey
from gpupath.share.credits import BLOCK_BYTES, Part
from gpupath.share.director import Director, HostLimits
from gpupath.share.emulation import BOARD
from gpupath.share.gangs import Gang, Program
from gpupath.share.gpus import Nvml
from gpupath.share.history import History
from gpupath.share.messages import PROTOCOL_VERSION, Hello, Report, Request
from gpupath.share.peers import SOCKET, Peer, listen
from gpupath.share.pool import MOST_BYTES, Pool
from gpupath.share.settings import Settings
from gpupath.share.status import Answer, Status, describe_app, describe_gpus
from gpupath.units import MIB

_HEADROOM_BYTES = 512 * MIB
_BUSY_TICK_S, _QUIET_TICK_S, _ROUNDS_OF_PROCESSES_S = 0.02, 0.5, 0.1
# For the programs of a daemon before it to report, and for a dead one's memory to be freed.
_GATHERING_S, _DYING_S = 3, 2
_MOST_UNANSWERED = 8  # So a stopped program's socket never fills.


class Daemon:
    def __init__(self, folder: Path, settings: Settings) -> None:
        """The caller holds the folder's lock."""
        self._folder, self._settings = folder, settings
        self._nvml = Nvml(settings, folder)
        headroom = _chosen(settings.headroom, 0 if settings.emulate else _HEADROOM_BYTES)
        self.director = Director(
            settings,
            [Budget(gpu.uuid, gpu.total_bytes, headroom) for gpu in self._nvml.gpus],
            _host_limits(settings, sum(gpu.total_bytes for gpu in self._nvml.gpus)),
            History(time.time() - time.monotonic()),
        )
        self._members = processes.Members(folder)
        self._pool: Pool | None = None
        self._peers: set[Peer] = set()
        self._lost_at: dict[Program, float] = {}
        self._gathers_until = time.monotonic() + _GATHERING_S
        self._looked_at = -math.inf
        self._selector = selectors.DefaultSelector()
        self._listener = listen(folder)
        self._socket_file = os.open(folder / SOCKET, os.O_PATH)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def serve(self) -> None:
        """Returns once there are no programs, if it was told to stop or its socket was removed."""
        director = self.director
        while os.fstat(self._socket_file).st_nlink or director.gangs:
            is_busy = director.is_contended or director.history.is_switching or director.lost
            tick_s = _BUSY_TICK_S if is_busy or not director.knows_all else _QUIET_TICK_S
            requests = []
            for key, _ in self._selector.select(tick_s):
                if key.data is None:
                    self._accept()
                else:
                    requests += self._hear(key.data)
            now = time.monotonic()
            if requests or now - self._looked_at > _ROUNDS_OF_PROCESSES_S or not director.knows_all:
                self._look_at_processes(now)
            for peer, request in requests:
                self._answer(peer, request)
            self._direct()
            if director.is_ending and not director.gangs and director.knows_all:
                for name in (SOCKET, BOARD):
                    (self._folder / name).unlink(missing_ok=True)

    def _accept(self) -> None:
        peer = Peer(self._listener.accept()[0])
        if peer.uid != os.geteuid():
            return peer.close()
        self._peers.add(peer)
        self._selector.register(peer.link, selectors.EVENT_READ, peer)
        return None

    def _hear(self, peer: Peer) -> list[tuple[Peer, Request]]:
        try:
            for message in peer.receive():
                if isinstance(message, Hello):
                    self._greet(peer, message)
                elif not isinstance(message, Report):
                    return [(peer, message)]
                elif peer.member:
                    peer.member[1].hear(message)
                elif peer.hello:
                    self._enlist(peer, peer.hello, message)
        except (OSError, ValueError) as error:
            if not isinstance(error, OSError):
                print(f"cannot understand process {peer.pid}: {error}", file=sys.stderr)
            self._drop(peer)
        return []

    def _greet(self, peer: Peer, hello: Hello) -> None:
        if hello.version != PROTOCOL_VERSION:
            raise ValueError(f"it speaks version {hello.version}")
        peer.hello = hello
        # Only a member's pool has blocks whose owners can be told from the dead.
        if peer.descriptors and self._pool is None and hello.token in self._members:
            self._pool = Pool(peer.descriptors.pop())

    def _enlist(self, peer: Peer, hello: Hello, report: Report) -> None:
        director = self.director
        if hello.gang not in director.gangs:
            leader = processes.leader_of(peer.pid, hello.gang)
            director.gangs[hello.gang] = Gang(leader, report.priority, report.is_paused)
            director.is_ending |= report.is_ending
        director.lost = [program for program in director.lost if program.token != hello.token]
        gang, program = director.gangs[hello.gang], Program(peer.pid, hello.token, report)
        gang.programs.append(program)
        peer.member = gang, program

    def _drop(self, peer: Peer) -> None:
        self._peers.remove(peer)
        self._selector.unregister(peer.link)
        peer.close()
        if peer.member:
            gang, program = peer.member
            gang.programs.remove(program)
            self.director.lost.append(program)
            self._lost_at[program] = time.monotonic()

    def _look_at_processes(self, now: float) -> None:
        self._looked_at = now
        director, living = self.director, self._members.pids()
        for program in director.programs:
            program.is_stopped = processes.is_stopped(program.pid)
        heard = {program.token for program in director.programs}
        director.knows_all = living.keys() <= heard
        if director.knows_all:
            self._gathers_until = now
        for token in living.keys() - heard:
            processes.wake(living[token])

        self._lost_at = {
            program: self._lost_at[program]
            for program in director.lost
            if program.token in living
            or (now - self._lost_at[program] < _DYING_S and processes.is_alive(program.pid))
        }
        director.lost = list(self._lost_at)
        director.gangs = {
            name: gang
            for name, gang in director.gangs.items()
            if gang.programs or processes.is_alive(gang.pid)
        }
        if self._pool:
            # A copy that a dying program began may still land in its blocks.
            known = heard | {program.token for program in director.lost}
            self._pool.sweep(lambda token: token in known or token in self._members)
            if not (known or living):
                self._pool.close()
                self._pool = None

    def _direct(self) -> None:
        director, now = self.director, time.monotonic()
        if now < self._gathers_until:
            return
        for gpu, budget in zip(self._nvml.gpus, director.budgets, strict=True):
            budget.measure(self._nvml.used_bytes(gpu), director.programs, director.lost)
        peers = {peer.member[1]: peer for peer in self._peers if peer.member}
        for part in director.plan(now):
            self._send(peers[part.program], part)
            if part.is_leaving and part.program.is_stopped:
                processes.wake(part.program.pid)

    def _send(self, peer: Peer, part: Part) -> None:
        program, order = part.program, part.order
        if order == program.order or len(program.orders) > _MOST_UNANSWERED:
            return
        order.epoch += 1
        program.orders.append(order)
        self._pool = self._pool or Pool.create(self.director.limits.pinned)
        try:
            if order.epoch == 1:
                socket.send_fds(peer.link, [order.line()], [self._pool.descriptor])
            else:
                peer.link.sendall(order.line())
        except OSError:
            self._drop(peer)

    def _answer(self, peer: Peer, request: Request) -> None:
        error = None
        try:
            obey(request, peer.pid, self.director, self._settings)
        except Refusal as refusal:
            error = str(refusal)
        self._direct()
        with contextlib.suppress(OSError):
            peer.link.settimeout(1)
            peer.link.sendall(msgspec.json.encode(Answer(self._status(), error)))
        self._drop(peer)

    def _status(self) -> Status:
        director = self.director
        return Status(
            daemon_pid=os.getpid(),
            switches=director.history.count,
            apps=[describe_app(director, gang) for gang in director.gangs.values()],
            gpus=describe_gpus(director, {gpu.uuid: gpu.name for gpu in self._nvml.gpus}),
            pool_bytes=director.limits.pinned,
            pool_used_bytes=self._pool.used_bytes if self._pool else 0,
            is_ending=director.is_ending,
            settings=self._settings,
            history=list(director.history.switches),
        )


def _chosen(setting: int | None, otherwise: int) -> int:
    return otherwise if setting is None else setting


def _host_limits(settings: Settings, gpu_bytes: int) -> HostLimits:
    available = processes.available_bytes()
    pinned = _chosen(settings.pinned, min(available // 4, gpu_bytes // 2))
    return HostLimits(
        pinned=min(pinned, MOST_BYTES) // BLOCK_BYTES * BLOCK_BYTES,
        pageable=_chosen(settings.pageable, available // 2),
        disk=_chosen(settings.disk, sys.maxsize // 2),
    )
