"""`nic isolate`: whether a neighbour takes more than is fair, and by what resource."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from gpupath.nic.husky import NEIGHBOURS, RESOURCES, VICTIMS, Role
from gpupath.nic.trials import Budget, OutOfBudget
from gpupath.nic.workload import Bench, Nic, Rate, Unable

PASSING_SHARE = 0.8
_FULL = 0.9


class Case(Struct, frozen=True):
    victim: str
    neighbour: str
    resource: str  # That the neighbour presses.
    verdict: Literal["pass", "fail", "skipped"]
    share_of_solo: float | None = None  # Husky's rule asks for 0.8 of this.
    fair_share: float | None = None
    solo_gbps: float | None = None
    blamed: str | None = None
    reason: str | None = None  # Why it was skipped.


class Verdict(Struct, frozen=True):
    resource: str
    verdict: Literal["pass", "fail", "untested"]
    cases: int
    failures: int  # That it is blamed for.
    worst_share_of_fair: float | None


class Isolation(Struct, frozen=True):
    nic: Nic
    resources: list[Verdict]
    cases: list[Case]
    all_cases: int
    was_interrupted: bool


@dataclass(frozen=True)
class _Outcome:
    victim: Role
    neighbour: Role
    solo: Rate
    together: tuple[Rate, Rate]


def _in_order() -> Iterator[tuple[Role, Role]]:
    """All pairs, so that any first part of them has each resource, and unlike victims."""

    def pairs(resource: str) -> list[tuple[Role, Role]]:
        own = [role for role in NEIGHBOURS if role.resource == resource]
        places = itertools.product(range(len(VICTIMS)), enumerate(own))
        return [(VICTIMS[(lap + place) % len(VICTIMS)], role) for lap, (place, role) in places]

    return filter(None, itertools.chain(*itertools.zip_longest(*map(pairs, RESOURCES))))


class Suite:
    def __init__(self, bench: Bench, budget: Budget) -> None:
        self._bench, self._budget, self._nic = bench, budget, bench.nic
        self._solos: dict[Role, Rate] = {}
        self._outcomes: list[_Outcome] = []
        self._skipped: list[Case] = []

    def run(self, progress: Callable[[str], None]) -> None:
        pairs = list(_in_order())
        with contextlib.suppress(OutOfBudget):
            for done, (victim, neighbour) in enumerate(pairs):
                progress(f"{done} of {len(pairs)} pairs")
                try:
                    self._try(victim, neighbour)
                except Unable as cause:
                    self._skipped.append(
                        Case(
                            victim.name,
                            neighbour.name,
                            neighbour.resource,
                            "skipped",
                            reason=str(cause),
                        )
                    )

    def result(self, *, was_interrupted: bool) -> Isolation:
        failing = [each for each in self._outcomes if self._share_of_fair(each) < PASSING_SHARE]
        # A neighbour presses more than its own resource. So a resource that has failed by its own
        # neighbours, and is full, takes the blame from those that come after it.
        guilty: set[str] = set()
        blamed: dict[_Outcome, str] = {}
        for resource in RESOURCES:
            for each in (each for each in failing if each.neighbour.resource == resource):
                blamed[each] = next(
                    (r for r in RESOURCES if r in guilty and self._use(r, *each.together) > _FULL),
                    resource,
                )
            guilty.update(blamed.values())
        cases = [
            Case(
                each.victim.name,
                each.neighbour.name,
                each.neighbour.resource,
                "fail" if each in blamed else "pass",
                each.together[0].messages / each.solo.messages,
                self._fair_share(each),
                each.solo.bits / 1e9,
                blamed.get(each),
            )
            for each in self._outcomes
        ]
        verdicts = []
        for resource in RESOURCES:
            own = [
                each
                for each in self._outcomes
                if blamed.get(each, each.neighbour.resource) == resource
            ]
            failures = sum(each in blamed for each in own)
            worst = min(map(self._share_of_fair, own), default=None)
            verdicts.append(
                Verdict(
                    resource,
                    "fail" if failures else "pass" if own else "untested",
                    len(own),
                    failures,
                    worst,
                )
            )
        return Isolation(
            self._nic,
            verdicts,
            cases + self._skipped,
            len(VICTIMS) * len(NEIGHBOURS),
            was_interrupted,
        )

    def _try(self, victim: Role, neighbour: Role) -> None:
        if victim not in self._solos:
            [self._solos[victim]] = self._measure(victim)
        if not self._solos[victim].messages:
            raise Unable("the victim carries nothing even alone")
        for _ in range(2):  # A second look tells a failure from a moment's trouble.
            ours, theirs = self._measure(victim, neighbour)
            outcome = _Outcome(victim, neighbour, self._solos[victim], (ours, theirs))
            if self._share_of_fair(outcome) >= PASSING_SHARE:
                break
        self._outcomes.append(outcome)

    def _measure(self, *roles: Role) -> list[Rate]:
        self._budget.spend()
        measured = self._bench.measure(*([role.on(self._nic)] for role in roles))
        return [rate for [rate] in measured.rates]

    def _use(self, resource: str, *rates: Rate) -> float:
        """As far as rates show it."""
        if resource == "link" and self._nic.bits_per_s:
            return sum(rate.wire_bits for rate in rates) / self._nic.bits_per_s
        if resource == "units" and self._nic.packets_per_s:
            most = max(self._nic.packets_per_s, *(solo.packets for solo in self._solos.values()))
            return sum(rate.packets for rate in rates) / most
        return 0

    def _fair_share(self, outcome: _Outcome) -> float:
        """Of its rate alone. A neighbour that carries data has a right to half of everything, and
        so has any where the NIC's limits are not known."""
        if not self._nic.bits_per_s:
            return 0.5
        if not outcome.neighbour.flow.carries_data:
            return 1
        return 0.5 / max(
            0.5, *(min(self._use(resource, outcome.solo), 1) for resource in RESOURCES)
        )

    def _share_of_fair(self, outcome: _Outcome) -> float:
        return outcome.together[0].messages / outcome.solo.messages / self._fair_share(outcome)
