"""Turns the programs' reports into their next orders. Like the scheduler, it has no clock and does
no input or output."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpupath.share import credits
from gpupath.share.budget import Budget
from gpupath.share.credits import Part
from gpupath.share.gangs import Gang, Program, Team
from gpupath.share.history import History
from gpupath.share.messages import Mode, Order
from gpupath.share.scheduler import Demand, Scheduler
from gpupath.share.settings import Settings
from gpupath.share.watch import Watch
from gpupath.units import format_bytes


@dataclass(frozen=True)
class HostLimits:
    pinned: int
    pageable: int
    disk: int


class Director:
    def __init__(
        self, settings: Settings, budgets: Sequence[Budget], limits: HostLimits, history: History
    ) -> None:
        self.budgets, self.limits, self.history = budgets, limits, history
        self.gangs: dict[str, Gang] = {}
        self.lost: list[Program] = []  # They have hung up, and may still hold memory.
        self.knows_all = True  # Or else what looks unmanaged may be a program's.
        self.is_ending = False
        self.is_contended = False
        self.scheduler: Scheduler[Team] = Scheduler(settings.slice)
        self.parts: list[Part] = []  # Of the last round.
        self._settings = settings
        self._watches: dict[Team, Watch] = {}

    @property
    def programs(self) -> list[Program]:
        return [program for gang in self.gangs.values() for program in gang.programs]

    def plan(self, now: float) -> list[Part]:
        """One round. The caller sends the orders that differ, and adds them to the programs'."""
        teams = [Team(gang, halted) for gang in self.gangs.values() for halted in (False, True)]
        self._watches = {
            team: self._watches.get(team) or Watch(self._settings.drain_timeout)
            for team in teams
            if team.programs
        }
        for team, watch in self._watches.items():
            watch.expire(now, team.programs)
        for gang in self.gangs.values():
            self._refuse_excess(gang)
        demands = {team: self._demand(team) for team in self._watches}
        sizes = {budget.gpu: budget.size for budget in self.budgets}
        decision = self.scheduler.decide(now, demands, sizes, self.history.recent_switch_s)
        self.is_contended = any(
            sum(demand.needs[gpu] for team, demand in demands.items() if not team.gang.is_paused)
            > size
            for gpu, size in sizes.items()
        )

        self.parts = parts = [
            self._part(team, program, team in decision.admitted)
            for team in decision.line
            for program in team.programs
        ]
        self.grant(parts)
        cancelled = None
        for team, watch in self._watches.items():
            own = [part for part in parts if part.team == team]
            watch.nudge(now, own)
            if reason := watch.check(now, own):
                cancelled = f"{team.gang.pid}: {reason}"
        for part in parts:
            self._conclude(part)
        self.history.observe(now, parts, cancelled)
        return parts

    def grant(self, parts: Sequence[Part]) -> None:
        credits.choose_evictions(parts, self.budgets)
        for budget in self.budgets:
            credits.grant_gpu(parts, self.lost, budget)
        credits.grant_pool(parts, self.limits.pinned)
        credits.grant_host(parts, self.limits.pageable, self.limits.disk)

    def _refuse_excess(self, gang: Gang) -> None:
        """Of the asks, those that the gang could not hold even with the GPU to itself."""
        room = {
            b.gpu: b.size - sum(p.usage(b.gpu).movable for p in gang.programs) for b in self.budgets
        }
        for program in gang.programs:
            for usage in program.report.gpus:
                need, left = program.need(usage.gpu), room.get(usage.gpu, 0)
                asked = need - usage.movable
                if asked > max(left, 0) and need > program.claim(usage.gpu) and self.knows_all:
                    program.refused = program.report.asks
                else:
                    room[usage.gpu] = left - asked

    def _demand(self, team: Team) -> Demand:
        programs, watch = team.programs, self._watches[team]
        is_running = any(p.report.is_open and p.order.mode == Mode.RUN for p in programs)
        is_capturing = any(program.report.must_run for program in programs)
        # A switch is not turned around, or two gangs could move back and forth and never run.
        is_coming = any(
            p.order.mode != Mode.HOLD and (p.is_short or not is_running) for p in programs
        )
        is_paused = team.gang.is_paused and not is_capturing
        return Demand(
            needs={b.gpu: b.counted(sum(p.need(b.gpu) for p in programs)) for b in self.budgets},
            wants=not team.is_halted and any(program.report.wants for program in programs),
            is_running=is_running,
            is_resident=all(program.resident == program.movable for program in programs),
            priority=team.gang.priority,
            urgency=2 if is_capturing else int(is_coming),
            may_run=not (team.is_halted or is_paused or watch.barred),
            keeps={
                b.gpu: b.counted(sum(p.claim(b.gpu) for p in programs))
                for b in self.budgets
                if watch.spared
            },
        )

    def _part(self, team: Team, program: Program, is_admitted: bool) -> Part:
        last, report = program.order, program.report
        # No member starts before the others can, since its kernels may wait for theirs.
        others = [other for other in team.programs if other is not program]
        may_open = report.is_open or all(other.resident == other.movable for other in others)
        # Spare credit hides what the driver took beside it, such as a new context.
        is_measured = all(program.claim(b.gpu) <= program.need(b.gpu) for b in self.budgets)
        order = Order(
            epoch=last.epoch,
            mode=(Mode.RUN if may_open else Mode.LOAD) if is_admitted else Mode.HOLD,
            nudges=last.nudges,
            refused=program.refused,
            answered=report.queries if is_measured else last.answered,
            is_contended=self.is_contended,
            priority=team.gang.priority,
            is_paused=team.gang.is_paused,
            is_ending=self.is_ending,
            timeout_s=self._settings.timeout,
            shown=last.shown,
        )
        if order.answered != last.answered or not last.shown:
            kin = [other for other in team.gang.programs if other is not program]
            order.shown = {
                b.gpu: max(0, b.size - sum(other.usage(b.gpu).movable for other in kin))
                for b in self.budgets
            }
        return Part(team, program, order, is_admitted, bool(self._watches[team].spared))

    def _conclude(self, part: Part) -> None:
        program, order = part.program, part.order
        program.is_short = part.is_admitted and any(
            credit < program.need(gpu) for gpu, credit in order.credits.items()
        )
        is_out = not part.is_leaving and (part.is_spared or not program.report.pinned)
        order.stop_again = program.report.is_woken and not program.is_stopped and is_out
        order.reason = self._reason(part)

    def _reason(self, part: Part) -> str:
        team = part.team
        if part.is_admitted:
            is_moving = part.is_loading or part.program.is_short
            return "memory is being moved for it" if is_moving else ""
        if team.is_halted or team.gang.is_paused:
            return "it is stopped" if team.is_halted else "it is paused"
        if barred := self._watches[team].barred:
            return barred.reason
        needs = {b.gpu: sum(p.need(b.gpu) for p in team.programs) for b in self.budgets}
        for budget in self.budgets:
            if needs[budget.gpu] > budget.limit:
                size = format_bytes(needs[budget.gpu])
                return f"memory outside gpupath share leaves no room for its {size}"
        rivals = [
            other
            for other in self.parts
            if other.team != team and any(needs[gpu] and other.program.need(gpu) for gpu in needs)
        ]
        for rival in rivals:
            if spared := self._watches[rival.team].spared:
                return f"{rival.team.gang.pid} cannot move out: {spared.reason}"
        holder = next((rival.team for rival in rivals if rival.is_admitted), None)
        if holder is None:
            return ""
        if holder.gang.priority > team.gang.priority:
            return f"{holder.gang.pid} has a higher priority"
        if self.scheduler.level(holder) < self.scheduler.level(team):
            return f"{holder.gang.pid} has used the GPU less of late"
        return f"{holder.gang.pid} has its turn"
