"""Simulated annealing, guided by counters, that spends few measurements.

Beyond the paper's: a move mostly takes a feature to one of its ends, where anomalies lie. Every
measurement serves all counters, so a climb begins at the best point that any has seen. And what a
known anomaly explains of a counter is taken off, or climbs would keep returning to it.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator

import numpy as np

from gpupath.nic.judge import Trial
from gpupath.nic.search import Finding, Search
from gpupath.nic.space import CATEGORIES, FEATURES, Point

P = dict(first=12, steps=6, temp=0.2, bold=0.8, fresh=3, tire=0.7, width=2, slack=1.5, floor=0.3)
_TRIES = 2000  # For a point that is neither known nor skipped.
_DECAYS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85)


class Annealing:
    def __init__(self, search: Search, seed: int) -> None:
        self._search, self._chance = (
            search,
            random.Random(f"search {seed} {len(search.trials.all)}"),
        )
        self._starts: Counter[tuple[str, str]] = Counter()
        self._tired: Counter[tuple[str, Point]] = Counter()
        self._decays: dict[tuple[int, str], tuple[float, float]] = {}
        self._scores: dict[tuple[str, Point], float] = {}
        self._known = 0

    def points(self) -> Iterator[Point]:
        yield self._search.space.plain
        for turn in itertools.count():
            for _ in range(P["first"] if turn == 0 else P["fresh"]):
                if (point := self._fresh()) is None:
                    return
                yield point
            if guides := self._guides():
                yield from self._climb(guides[turn % len(guides)])

    def _is_open(self, point: Point) -> bool:
        return point not in self._search.trials.latest and not self._search.is_known(point)

    def _bold(self, name: str) -> object:
        values = self._search.space.values[name]
        if name not in CATEGORIES and self._chance.random() < P["bold"]:
            values = values[0], values[-1]
        return self._chance.choice(values)

    def _fresh(self) -> Point | None:
        for _ in range(_TRIES):
            point = self._search.space.plain
            for name in self._chance.sample(FEATURES, len(FEATURES)):
                point = point.with_values({name: self._bold(name)})
            if self._is_open(point):
                return point
        return None

    def _guides(self) -> list[str]:
        """The counters that vary most come first."""
        trials = [trial for trial in self._search.trials.all[:200] if not trial.unable]
        names = sorted({name for trial in trials for name in trial.pressures})
        values = {
            name: np.array([trial.pressures.get(name, 0) for trial in trials]) for name in names
        }
        return sorted(names, key=lambda name: -values[name].std() / values[name].mean())[:12]

    def _climb(self, guide: str) -> Iterator[Point]:
        search = self._search
        clean = [
            t
            for t in search.trials.latest.values()
            if not (t.unable or t.symptom or search.is_known(t.point))
        ]
        if not clean:
            return
        known = len(search.findings)
        here = max(
            clean,
            key=lambda t: self._score(guide, t) - P["tire"] * self._starts[guide, t.point.traffic],
        )
        self._starts[guide, here.point.traffic] += 1
        misses = 0
        while misses < P["steps"]:
            moves = (
                here.point.with_values(
                    {n: self._bold(n) for n in self._chance.sample(FEATURES, P["width"])}
                )
                for _ in range(100)
            )
            if (point := next(filter(self._is_open, moves), None)) is None:
                return
            yield point
            if len(search.findings) > known:
                self._starts[guide, here.point.traffic] = 0
                return
            there = search.trials.latest[point]
            gain = (
                -math.inf if there.unable else self._score(guide, there) - self._score(guide, here)
            )
            misses = 0 if gain > 0.3 else misses + 1
            if gain > 0 or self._chance.random() < math.exp(gain / P["temp"]):
                here = there

    def _score(self, guide: str, trial: Trial) -> float:
        findings = self._search.findings
        if self._known != len(findings):
            self._known, self._scores, self._decays = len(findings), {}, {}
        key = guide, trial.point
        if key not in self._scores:
            value = trial.pressures.get(guide, 0)
            explained = sum(
                self._explained(index, guide, trial.point) for index in range(len(findings))
            )
            self._scores[key] = math.log(
                1
                + max(
                    value - P["slack"] * explained,
                    P["floor"] * value * value / (value + 20 * explained + 1),
                )
            )
        return self._scores[key]

    def _explained(self, index: int, guide: str, point: Point) -> float:
        finding = self._search.findings[index]
        level = finding.witness.pressures.get(guide, 0)
        if (index, guide) not in self._decays:
            # The slowest fall from its region that the measurements bear out.
            trials = [trial for trial in self._search.trials.all if not trial.unable]
            distances = np.array([_distance(trial.point, finding) for trial in trials])
            values = np.array([trial.pressures.get(guide, 0) for trial in trials])
            pairs = np.array(list(itertools.product(_DECAYS, repeat=2)))
            guesses = level * np.exp(np.log(pairs) @ distances.T)
            fits = (guesses > 1.5 * values).mean(axis=1) < 0.03
            self._decays[index, guide] = (
                tuple(pairs[np.argmax(fits * guesses.sum(axis=1))]) if fits.any() else (0, 0)
            )
        by_kind, by_doubling = self._decays[index, guide]
        kinds, doublings = _distance(point, finding)
        return float(level * by_kind**kinds * by_doubling**doublings)


def _distance(point: Point, finding: Finding) -> tuple[float, float]:
    """From its region: the kinds that differ, and the doublings that numbers are off by."""
    kinds = doublings = 0.0
    for name, condition in (finding.conditions or {}).items():
        value = getattr(point, name)
        if condition.among:
            kinds += not condition.holds(value)
        else:
            doublings += math.log2(
                max((condition.least or 0) / value, value / (condition.most or value), 1)
            )
    return kinds, doublings
