"""NCCL's debug log: finds each record and its process, and reads calls and their algorithms."""

import functools
import re
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpupath.timeline.observed import RECEIVE, SEND, UNKNOWN, Call, Choice, Source
from gpupath.trace.gathered import CallRows, Gathered, Process, Seat, Unreadable, check_ranks
from gpupath.trace.readers import nccl_setup, nccl_warnings
from gpupath.trace.readers.names import NCCL_TYPES, nccl_call, op_named
from gpupath.trace.readers.text import refuse_folded
from gpupath.units import NS_PER_S

ADVICE = (
    "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL,TUNING,GRAPH,ENV NCCL_DEBUG_FILE=nccl.%h.%p.log"
)
_ALGORITHMS = ("TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT")
_LONGEST_HEADER = 300
_MOST_GROUPED_CALLS = 2048  # NCCL's own limit, before 2.13.

_HEADER = re.compile(r"(?<![\w.-])([\w.-]+):(\d{1,10}):(\d{1,10}) \[(-?\d{1,4})\]$")
_WARNING = re.compile(r"(?<![\w.-])([\w.-]+:\d+:\d+ \[-?\d+\]) \S+(?: \S+)? NCCL WARN ")
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(\.\d+)?\]$")
_RANK_PREFIX = re.compile(r"\[rank(\d{1,6})\]: ?\S*$")
_CALL = re.compile(
    r"(\w+): opCount ([0-9a-f]{1,15}) sendbuff \S+ recvbuff \S+ (?:acc \S+ )?"
    r"(count \d+ datatype \d+ op -?\d+ root -?\d+) comm (\S+) \[nranks=(\d+)\]"
)
_TUNING = re.compile(
    r"(?:(\w+): )?(\d+) Bytes -> Algo (\w+) proto \w+(?: channel\{Lo\.\.Hi\}=\{(\d+)\.\.(\d+)\})?"
)


@dataclass(eq=False)
class _Thread:
    setup: nccl_setup.ProcessSetup
    tid: int
    device: int
    # Of the first member of each communicator: the calls that no TUNING line has named yet.
    untuned: deque[tuple[Seat, int, Call]]


@dataclass(eq=False)
class _ProcessLog:
    setup: nccl_setup.ProcessSetup
    untuned: deque[tuple[Seat, int, Call]] = field(
        default_factory=lambda: deque(maxlen=_MOST_GROUPED_CALLS)
    )


class NcclLog:
    markers = (" NCCL INFO ", " NCCL WARN ")

    def __init__(self, gathered: Gathered) -> None:
        self._gathered = gathered
        self._file = UNKNOWN
        self._threads: dict[str, _Thread | None] = {}  # By the text of a record's header.
        self._logs: dict[int, list[_ProcessLog]] = {}  # Of this file, by pid.
        self._setups: list[nccl_setup.ProcessSetup] = []
        self._calls: dict[tuple[str, str, str], tuple[int, Call] | None] = {}
        self._just_tuned: set[nccl_setup.ProcessSetup] = set()

    def is_midway(self, file: int) -> bool:
        return False

    def read(self, file: int, number: int, line: str) -> None:
        if file != self._file:
            self._file, self._threads, self._logs = file, {}, {}
        # Records get glued behind other output, and behind each other.
        before, *records = line.split(" NCCL INFO ")
        if " NCCL WARN " in line:
            self._read_warning(number, line)
        for record in records:
            words = before.rsplit(" ", 2)
            header = " ".join(words[-2:])[-_LONGEST_HEADER:]
            thread = self._threads.get(header) or self._thread(header, before)
            if thread is None:
                raise Unreadable("a record of NCCL's has lost its start")
            if call := _CALL.match(record):
                self._read_call(thread, call, number, words[0])
            elif "opCount" in record and op_named(record.partition(":")[0]):
                raise Unreadable("a call's record is cut short")
            elif tuning := _TUNING.match(record):
                self._read_tuning(thread, tuning)
            elif record.startswith("NET/IB") and " Got " in record:
                nccl_warnings.read_warning(thread.setup, file, number, record, self._gathered)
            else:
                thread.setup.read(record, thread.tid)
            if "[repeated " in record and ("opCount" in record or "- Init " in record):
                refuse_folded(self._gathered.files[self._file], number)
            before = record

    def finish(self) -> None:
        self._gathered.seats += nccl_setup.seats_of(self._setups)

    def _thread(self, header: str, before: str) -> _Thread | None:
        if not (parts := _HEADER.search(header)):
            return None
        self._gathered.sources[Source.NCCL_LOG].add(self._file)
        log = self._log_of(Process(parts[1], int(parts[2])))
        if stated := _RANK_PREFIX.search(before.rpartition(" ")[0][-_LONGEST_HEADER:]):
            log.setup.prefix_rank = int(stated[1])
        thread = _Thread(log.setup, int(parts[3]), int(parts[4]), log.untuned)
        if len(self._threads) > 1 << 18:  # Glued text makes ever new headers.
            self._threads.clear()
        self._threads[header] = thread
        return thread

    def _log_of(self, process: Process) -> _ProcessLog:
        """Text glued to a record runs into its host's name, so the shorter of two is true."""
        logs = self._logs.setdefault(process.pid, [])
        for log in sorted(logs, key=lambda log: -len(log.setup.process.host)):
            if process.host.endswith(log.setup.process.host):
                return log
        for log in logs:
            if log.setup.process.host.endswith(process.host) and not log.setup.is_named_often:
                log.setup.process = process
                return log
        logs.append(_ProcessLog(nccl_setup.ProcessSetup(process, self._file, self._gathered)))
        self._setups.append(logs[-1].setup)
        return logs[-1]

    def _read_warning(self, number: int, line: str) -> None:
        for found in _WARNING.finditer(line[: 8 * _LONGEST_HEADER]):
            if thread := self._threads.get(found[1]) or self._thread(found[1], ""):
                text = line[found.start() :]
                nccl_warnings.read_warning(thread.setup, self._file, number, text, self._gathered)

    def _read_call(self, thread: _Thread, found: re.Match[str], number: int, before: str) -> None:
        name, launches, arguments, address, ranks = found.groups()
        key = (name, arguments, ranks)
        if key not in self._calls:
            self._calls[key] = self._call(name, arguments, int(ranks))
        if not (known := self._calls[key]):
            return
        index, call = known
        seat = thread.setup.seat_at(address, int(ranks), thread.device)
        rows: CallRows = seat.rows
        rows.call.append(index)
        rows.line.append(number)
        rows.number.append(int(launches, 16))
        if before.endswith("]") and (stamp := _STAMP.search(before[-40:])):
            rows.start_ns.append(_time_ns(stamp[1]) + round(float(stamp[2] or 0) * NS_PER_S))
        if seat.place <= 0 and seat.size > 1 and call.op not in (SEND, RECEIVE):
            if thread.setup in self._just_tuned:  # A new group of calls begins.
                self._just_tuned.remove(thread.setup)
                thread.untuned.clear()
            thread.untuned.append((seat, index, call))

    def _call(self, name: str, arguments: str, ranks: int) -> tuple[int, Call] | None:
        count, dtype, _, root = map(int, arguments.split()[1::2])
        if not (op := op_named(name)) or not check_ranks(ranks):
            return None
        call = nccl_call(
            op, count, NCCL_TYPES[dtype] if dtype < len(NCCL_TYPES) else "", root, ranks
        )
        return self._gathered.index_of(call), call

    def _read_tuning(self, thread: _Thread, found: re.Match[str]) -> None:
        """It names no communicator, and its size is a member's share in some versions."""
        name, size, algorithm, low, high = found.groups()
        if algorithm.isdecimal() and int(algorithm) < len(_ALGORITHMS):
            algorithm = _ALGORITHMS[int(algorithm)]
        self._just_tuned.add(thread.setup)
        for waiting in thread.untuned:
            seat, index, call = waiting
            is_sized = call.size_bytes in (int(size), int(size) * seat.size)
            if is_sized and (not name or op_named(name) == call.op):
                channels = range(int(low), int(high) + 1) if low else None
                seat.choices[index][Choice(algorithm.upper(), channels)] += 1
                thread.untuned.remove(waiting)
                return


@functools.lru_cache(16)
def _time_ns(stamp: str) -> int:
    return int(datetime.fromisoformat(stamp).replace(tzinfo=UTC).timestamp()) * NS_PER_S
