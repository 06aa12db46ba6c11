"""Which ranks a live rank stands for, and which sibling groups act when its own group does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpupath.cluster import Cluster

Ranks = tuple[int, ...]


def first_of_each_kind(cluster: Cluster) -> Ranks:
    """The fewest ranks to run live: another kind of GPU has other costs and capacity."""
    firsts: dict[str, int] = {}
    for rank in range(cluster.world_size):
        firsts.setdefault(cluster.gpu_of(rank).name, rank)
    return tuple(firsts.values())


def _shape(group: Ranks) -> Ranks:
    return tuple(rank - group[0] for rank in group)


@dataclass
class Cohort:
    """Ranks that share one program and one clock: those of `rank`."""

    rank: int
    ranks: list[int] = field(default_factory=list)
    # Groups with no live member that start with one of `ranks`, by shape.
    _silent_groups: dict[Ranks, dict[Ranks, None]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    _siblings: dict[Ranks, tuple[Ranks, ...]] = field(default_factory=dict)

    def add_silent_group(self, group: Ranks) -> None:
        self._silent_groups[_shape(group)][group] = None
        self._siblings.clear()

    def siblings_of(self, group: Ranks) -> tuple[Ranks, ...]:
        """The groups in which this cohort's other ranks do what its live rank does in `group`."""
        if group not in self._siblings:
            taken = set(group)
            found = []
            for other in self._silent_groups[_shape(group)]:
                if taken.isdisjoint(other):
                    taken.update(other)
                    found.append(other)
            self._siblings[group] = tuple(found)
        return self._siblings[group]


def form_cohorts(cluster: Cluster, live_ranks: Sequence[int]) -> list[Cohort]:
    """Each rank's cohort: that of the nearest live rank below it with its kind of GPU."""
    cohorts = {rank: Cohort(rank) for rank in sorted(live_ranks)}
    latest = {cluster.gpu_of(rank).name: cohorts[rank] for rank in reversed(cohorts)}
    cohort_of = []
    for rank in range(cluster.world_size):
        kind = cluster.gpu_of(rank).name
        cohort = latest[kind] = cohorts.get(rank) or latest[kind]
        cohort.ranks.append(rank)
        cohort_of.append(cohort)
    return cohort_of
