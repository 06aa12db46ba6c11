"""How much each program may keep in each tier. Every function takes the programs in line, from
the one that is needed soonest, and fills in their next orders."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpupath.share.budget import Budget
from gpupath.share.gangs import Program, Team
from gpupath.share.messages import Mode, Order
from gpupath.units import MIB

BLOCK_BYTES = 2 * MIB
# Of the pool, for each program that copies. It keeps a program's four threads busy.
_WINDOW_CHUNKS = 4
_SMALLEST_WINDOW_BYTES = 16 * MIB


@dataclass(eq=False)
class Part:
    """A program's part in one round of planning."""

    team: Team
    program: Program
    order: Order
    is_admitted: bool
    is_spared: bool
    keeps: dict[str, int] = field(default_factory=dict)  # By GPU, if it is not admitted.

    def holds(self, gpu: str) -> int:
        # A stopped program cannot even give back credit that it has not used.
        program = self.program
        return program.claim(gpu) if program.is_halted else program.usage(gpu).resident

    def leaves(self, gpu: str) -> bool:
        return not self.is_admitted and self.keeps[gpu] < self.holds(gpu)

    @property
    def is_leaving(self) -> bool:
        return any(self.leaves(gpu) for gpu in self.keeps)

    @property
    def is_loading(self) -> bool:
        report = self.program.report
        return self.is_admitted and report.pinned + report.pageable + report.disk > 0

    @property
    def is_ready_to_leave(self) -> bool:
        is_drained = all(program.is_drained for program in self.team.programs)
        return is_drained and self.program.report.secured >= self.order.away


def choose_evictions(parts: Sequence[Part], budgets: Sequence[Budget]) -> None:
    """Only what the admitted lack goes, and it is taken from the end of the line."""
    held = [part for part in parts if not part.is_admitted]
    for budget in budgets:
        gpu = budget.gpu
        room = budget.size - sum(part.program.need(gpu) for part in parts if part.is_admitted)
        for part in sorted(held, key=lambda part: not part.is_spared):
            most = 0 if part.team.gang.is_paused else max(room, 0)
            part.keeps[gpu] = part.holds(gpu) if part.is_spared else min(part.holds(gpu), most)
            room -= part.keeps[gpu]

    for part in parts:
        program, report = part.program, part.program.report
        # A stopped program gives up everything, so that it is woken only once.
        is_emptying = report.is_woken and not any(program.order.credits.values())
        if program.is_halted and not part.is_spared and (part.is_leaving or is_emptying):
            part.keeps = dict.fromkeys(part.keeps, 0)
        staying = sum(min(u.resident, part.keeps.get(u.gpu, u.resident)) for u in report.gpus)
        overshoot = report.largest_chunk * sum(map(part.leaves, part.keeps))
        part.order.away = min(program.movable, program.movable - staying + overshoot)


def grant_gpu(parts: Sequence[Part], lost: Sequence[Program], budget: Budget) -> None:
    """Nothing leaves until everything can, so a switch that is called off has moved no byte. The
    admitted then get each piece of room as it is given up, so both directions copy at once."""
    gpu = budget.gpu
    admitted = [part for part in parts if part.is_admitted]
    # Credit for a program that does not answer could never be taken back.
    answering = [part for part in admitted if part.program.orders[0].mode != Mode.HOLD]
    is_ready = all(part.is_ready_to_leave for part in parts if part.leaves(gpu)) and all(
        part in answering for part in admitted if part.program.need(gpu) > part.program.claim(gpu)
    )
    for part in parts:
        program = part.program
        if part.is_admitted:
            credit = min(program.need(gpu), program.claim(gpu))
        else:
            so_far = min(program.order.credits.get(gpu, 0), program.usage(gpu).resident)
            credit = part.keeps[gpu] if is_ready else max(part.keeps[gpu], so_far)
        part.order.credits[gpu] = credit

    needed = sum(part.program.need(gpu) for part in admitted)
    claimed = sum(program.claim(gpu) for program in [*(part.program for part in parts), *lost])
    free = max(0, min(max(budget.size, needed), budget.limit) - claimed)
    loads = [(part, part.program.usage(gpu).movable) for part in answering]
    asks = [(part, part.program.need(gpu)) for part in answering]
    for part, wanted in [*loads, *asks]:
        more = max(0, min(wanted - part.order.credits[gpu], free))
        part.order.credits[gpu] += more
        free -= more


def grant_pool(parts: Sequence[Part], pool_bytes: int) -> None:
    """Each program that copies has a window, so neither direction can wait for the other. Between
    switches the rest goes to the gang that is next in line."""
    moving = [part for part in parts if part.is_leaving or part.is_loading]
    chunk_bytes = max((part.program.report.largest_chunk for part in parts), default=0)
    fair_share = pool_bytes // max(2, len(moving)) // BLOCK_BYTES * BLOCK_BYTES
    window = min(max(_WINDOW_CHUNKS * chunk_bytes, _SMALLEST_WINDOW_BYTES), fair_share)
    staying = [part for part in parts if not (part.team.is_halted or part.team.gang.is_paused)]
    next_up = next((p.team for p in staying if p.order.away and not p.is_admitted), None)

    room = pool_bytes - window * max(1, len(moving))
    room -= sum(part.program.report.pinned for part in parts if part not in [*staying, *moving])
    for part in parts:
        part.order.pinned = window if part in moving else 0
        part.order.prefetch = part.is_loading or (part.team == next_up and not moving)
    for part in sorted(staying, key=lambda part: (not part.is_loading, part.is_leaving)):
        grows = part.is_leaving or (part.order.prefetch and not part.is_loading)
        wanted = part.order.away if grows else part.program.report.pinned
        more = max(0, min(wanted - part.order.pinned, room))
        part.order.pinned += more
        room -= more


def grant_host(parts: Sequence[Part], pageable_bytes: int, disk_bytes: int) -> None:
    """Pageable memory goes to the front of the line, and the disk takes the rest."""
    wishes, unwished = [], pageable_bytes
    for part in parts:
        wishes.append(min(part.order.away, unwished))
        unwished -= wishes[-1]
    programs = [part.program for part in parts]
    claims = [max(p.report.pageable_held, *(o.pageable for o in p.orders)) for p in programs]
    for part, credit in zip(parts, _within(pageable_bytes, claims, wishes), strict=True):
        part.order.pageable = credit

    wishes = [part.order.away - part.order.pageable for part in parts]
    claims = [max(p.report.disk_held, *(o.disk for o in p.orders)) for p in programs]
    for part, credit in zip(parts, _within(disk_bytes, claims, wishes), strict=True):
        part.order.disk = credit


def _within(limit: int, claims: Sequence[int], wishes: Sequence[int]) -> list[int]:
    """What one gives up is another's only once it has said so."""
    free = max(0, limit - sum(claims))
    credits = []
    for claim, wish in zip(claims, wishes, strict=True):
        credits.append(min(wish, claim + free) // BLOCK_BYTES * BLOCK_BYTES)
        free -= max(0, credits[-1] - claim)
    return credits
