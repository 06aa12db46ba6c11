"""Deadlines on what a team owes to a switch, and help for one whose members wait for each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpupath.share.credits import Part
from gpupath.share.gangs import Program
from gpupath.share.messages import Mode

_LONGEST_TROUBLE_S = 1  # Credits that are on their way may cure it.
_LONGEST_RESPITE_S = 5
_FIRST_PATIENCE_S = 0.1


@dataclass(frozen=True)
class Setback:
    reason: str
    until: float


class Watch:
    def __init__(self, deadline_s: float) -> None:
        self.spared: Setback | None = None  # It could not move out, and is left where it is.
        self.barred: Setback | None = None  # It could not move in, and others go first.
        self._deadline_s = deadline_s
        self._progress: object = None
        self._progress_at = self._trouble_at = math.inf
        self._stuck: set[Program] = set()
        self._nudge_at = math.inf
        self._patience_s = _FIRST_PATIENCE_S

    def expire(self, now: float, programs: Sequence[Program]) -> None:
        if all(program.has_answered or program.is_stopped for program in programs):
            self.spared = self.spared if self.spared and now < self.spared.until else None
            self.barred = self.barred if self.barred and now < self.barred.until else None

    def check(self, now: float, parts: Sequence[Part]) -> str | None:
        """Why the switch must be called off, if it must."""
        reports = [part.program.report for part in parts]
        debt = _debt(parts)
        progress = (debt, [(r.bytes_in, r.bytes_out, r.pinned, r.pageable) for r in reports])
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        moving = [part for part in parts if part.is_leaving or part.is_loading]
        trouble = next(filter(None, (part.program.report.trouble for part in moving)), None)
        self._trouble_at = min(self._trouble_at, now) if trouble else math.inf

        if trouble and now - self._trouble_at > _LONGEST_TROUBLE_S:
            reason = trouble
        elif debt and now - self._progress_at > self._deadline_s:
            reason = f"{debt} within {self._deadline_s:g} s"
        else:
            return None
        setback = Setback(reason, now + min(_LONGEST_RESPITE_S, self._deadline_s))
        if parts[0].is_admitted:
            self.barred = setback
        else:
            self.spared = setback
        self._progress, self._trouble_at = None, math.inf
        return reason

    def nudge(self, now: float, parts: Sequence[Part]) -> None:
        """One member's kernel may spin until another, whose gate is closed, launches its own. So
        while the same members stay undrained the others make one call after another. The wait
        before that doubles each time, in case their kernels are merely long."""
        undrained = {part.program for part in parts if not part.program.is_drained}
        if parts[0].is_admitted or not undrained:
            self._stuck, self._nudge_at, self._patience_s = set(), math.inf, _FIRST_PATIENCE_S
            return
        self._stuck &= undrained
        if not self._stuck:
            self._patience_s *= 2 if now >= self._nudge_at else 1
            self._stuck, self._nudge_at = undrained, now + self._patience_s
        for part in parts:
            program = part.program
            is_able = program.is_drained and program.resident == program.movable
            if now >= self._nudge_at and is_able and program.report.wants:
                part.order.nudges += 1


def _debt(parts: Sequence[Part]) -> str | None:
    programs = [part.program for part in parts]
    if parts[0].is_admitted:
        has_credit = all(
            part.order.credits.get(usage.gpu, 0) >= usage.movable
            for part in parts
            for usage in part.program.report.gpus
        )
        is_silent = any(program.orders[0].mode == Mode.HOLD for program in programs)
        is_closed = not all(program.report.is_open for program in programs)
        return "it did not move in" if is_silent or (has_credit and is_closed) else None
    leaving = [part for part in parts if part.is_leaving]
    if leaving and not all(program.is_drained for program in programs):
        return "its work on the GPU did not end"
    is_late = any(
        not part.is_ready_to_leave or part.program.claim(gpu) > credit
        for part in leaving
        for gpu, credit in part.order.credits.items()
    )
    return "it did not move out" if is_late else None
