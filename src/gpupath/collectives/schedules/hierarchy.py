"""Trees that follow a fabric's levels, so that each piece leaves a host or a rack only once."""

import itertools
from collections.abc import Sequence

import numpy as np

from gpupath.cluster.arrays import Ints
from gpupath.collectives.schedules.tree import NO_PARENT

Place = tuple[int, ...]  # Where a rank is, from the outermost level in: rack, then host.

_Nest = tuple[list[int], list["_Nest"]]  # Its ranks, and its parts.


def nested_trees(places: Sequence[Place]) -> Ints:
    """Parents for `Trees`, in which tree r ends at rank r.

    A sum runs along a chain inside each part, and then along a chain of the parts. Each tree leaves
    a part through another of its ranks, so all their NICs share the work. Across two racks that
    moves two thirds of what a ring of four does, and half of what a long one does.
    """
    ranks = sorted(range(len(places)), key=places.__getitem__)
    whole = _nest(ranks, places, 0)
    parents = np.empty((len(ranks), len(ranks)), dtype=np.int64)
    for root in ranks:
        row = [NO_PARENT] * len(ranks)
        _chain(whole, root, row)
        parents[root] = row
    return parents


def _nest(ranks: list[int], places: Sequence[Place], level: int) -> _Nest:
    if len(ranks) == 1:
        return ranks, []
    parts = itertools.groupby(ranks, lambda rank: (*places[rank], rank)[level])
    return ranks, [_nest(list(part), places, level + 1) for _, part in parts]


def _chain(nest: _Nest, end: int, parents: list[int]) -> None:
    ranks, parts = nest
    if not parts:
        return
    home = next(number for number, (inside, _) in enumerate(parts) if end in inside)
    turn = ranks.index(end)
    ordered = parts[home + 1 :] + parts[:home]
    ends = [inside[turn % len(inside)] for inside, _ in ordered] + [end]
    for child, parent in itertools.pairwise(ends):
        parents[child] = parent
    for part, its_end in zip([*ordered, parts[home]], ends, strict=True):
        _chain(part, its_end, parents)
