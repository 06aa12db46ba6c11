"""The switches so far, pieced together from the rounds of planning."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from gpupath.share.credits import Part
from gpupath.share.gangs import Program

MOST_SWITCHES = 1000
_RECENT = 4


class Switch(Struct, frozen=True):
    began_at: float  # Seconds since 1970.
    from_pids: list[int]
    to_pids: list[int]
    drain_s: float  # Until memory began to move.
    total_s: float
    bytes_out: int
    bytes_in: int
    cancelled: str | None = None  # Why.


@dataclass
class _UnderWay:
    began_at: float
    is_hand_over: bool  # Or else the holder just grows.
    moving_at: float | None = None
    from_pids: set[int] = field(default_factory=set)
    to_pids: set[int] = field(default_factory=set)
    first_counts: dict[Program, tuple[int, int]] = field(default_factory=dict)


class History:
    def __init__(self, clock_zero: float) -> None:
        """`clock_zero` is the date at which the rounds' clock read 0."""
        self.count = 0
        self.switches: deque[Switch] = deque(maxlen=MOST_SWITCHES)
        self._clock_zero = clock_zero
        self._copy_times_s: deque[float] = deque(maxlen=_RECENT)
        self._under_way: _UnderWay | None = None

    @property
    def is_switching(self) -> bool:
        return self._under_way is not None

    @property
    def recent_switch_s(self) -> float:
        return statistics.fmean(self._copy_times_s or [0])

    def observe(self, now: float, parts: Sequence[Part], cancelled: str | None) -> None:
        leaving = [part for part in parts if part.is_leaving]
        coming = [part for part in parts if part.is_loading or part.program.is_short]
        if not (leaving or any(part.is_loading for part in coming) or (coming and self._under_way)):
            self._end(now, None)
            return
        switch = self._under_way = self._under_way or _UnderWay(now, is_hand_over=False)
        switch.is_hand_over |= any(part.program.report.is_open for part in leaving)
        switch.is_hand_over |= any(not part.program.report.is_open for part in coming)
        switch.from_pids |= {part.team.gang.pid for part in leaving}
        switch.to_pids |= {part.team.gang.pid for part in coming}
        for part in [*leaving, *coming]:
            report = part.program.report
            switch.first_counts.setdefault(part.program, (report.bytes_out, report.bytes_in))
        if switch.moving_at is None and all(part.is_ready_to_leave for part in leaving):
            switch.moving_at = now
        if cancelled:
            self._end(now, cancelled)

    def _end(self, now: float, cancelled: str | None) -> None:
        switch, self._under_way = self._under_way, None
        if switch is None:
            return
        counts = switch.first_counts.items()
        bytes_out = sum(program.report.bytes_out - first for program, (first, _) in counts)
        bytes_in = sum(program.report.bytes_in - first for program, (_, first) in counts)
        is_done = switch.is_hand_over and switch.to_pids and bytes_out + bytes_in and not cancelled
        moving_at = now if switch.moving_at is None else switch.moving_at
        if is_done:
            self.count += 1
            self._copy_times_s.append(now - moving_at)
        if is_done or cancelled:
            self.switches.append(
                Switch(
                    self._clock_zero + switch.began_at,
                    sorted(switch.from_pids),
                    sorted(switch.to_pids),
                    moving_at - switch.began_at,
                    now - switch.began_at,
                    bytes_out,
                    bytes_in,
                    cancelled,
                )
            )
