"""Which ranks a live rank stands for, and which sibling groups act when its own group does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpupath.cluster import Cluster

Ranks = tuple[int, ...]


class RanksNeededError(Exception):
    """A live rank sends to or receives from one that is not, whose program must differ."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks


def first_of_each_kind(cluster: Cluster) -> Ranks:
    """The fewest ranks to run live: another kind of GPU has other costs and capacity."""
    firsts: dict[str, int] = {}
    for rank in range(cluster.world_size):
        firsts.setdefault(cluster.gpu_of(rank).name, rank)
    return tuple(firsts.values())


def _shape(group: Ranks) -> Ranks:
    return tuple(rank - group[0] for rank in group)


@dataclass(eq=False)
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

    def peer_pairs(self, group: Ranks, member: int, pulls: bool) -> tuple[Ranks, ...]:
        """The source and destination of the live rank's copy with `member`, then of the same copy
        by the cohort's other ranks, each with the member as far on in its own group."""
        shift = member - group.index(self.rank)
        ours = set(self.ranks)
        pairs = sorted(
            (rank != self.rank, rank, each[(place + shift) % len(each)])
            for each in (group, *self.siblings_of(group))
            for place, rank in enumerate(each)
            if rank in ours
        )
        return tuple((peer, rank) if pulls else (rank, peer) for _, rank, peer in pairs)


def _by_shifts(cluster: Cluster, live_ranks: Ranks) -> list[int] | None:
    """If shifted copies of the live ranks tile the world, as a pipeline's do, each rank's twin."""
    twins = [-1] * cluster.world_size
    for first in range(cluster.world_size):
        if twins[first] >= 0:
            continue
        for live in live_ranks:
            rank = first + live
            if (
                rank >= len(twins)
                or twins[rank] >= 0
                or cluster.gpu_of(rank) != cluster.gpu_of(live)
            ):
                return None
            twins[rank] = live
    return twins


def _by_nearness(cluster: Cluster, live_ranks: Ranks) -> list[int]:
    """For each rank, the nearest live rank below it with its kind of GPU."""
    latest = {cluster.gpu_of(rank).name: rank for rank in reversed(live_ranks)}
    twins = []
    for rank in range(cluster.world_size):
        if rank in live_ranks:
            latest[cluster.gpu_of(rank).name] = rank
        twins.append(latest[cluster.gpu_of(rank).name])
    return twins


def form_cohorts(cluster: Cluster, live_ranks: Sequence[int]) -> list[Cohort]:
    """Each rank's cohort."""
    live = tuple(sorted(live_ranks))
    cohorts = {rank: Cohort(rank) for rank in live}
    cohort_of = [cohorts[twin] for twin in _by_shifts(cluster, live) or _by_nearness(cluster, live)]
    for rank, cohort in enumerate(cohort_of):
        cohort.ranks.append(rank)
    return cohort_of


def sibling_pairs(source: Cohort, destination: Cohort) -> tuple[Ranks, ...]:
    """The other sends that happen when one live rank sends to another: the same, shifted."""
    shift = destination.rank - source.rank
    receivers = set(destination.ranks)
    senders = (rank for rank in source.ranks if rank != source.rank)
    return tuple((rank, rank + shift) for rank in senders if rank + shift in receivers)
