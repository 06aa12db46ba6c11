"""What collectives ask of the links, in the form in which the flow engine shares them.

A group is one flow, since all its hops move in step. Its rate is the share that it takes of its
busiest link. Groups that meet therefore split a link evenly, however many connections each has,
and one that its SMs hold back leaves the rest to others.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpupath.cluster.arrays import Floats
from gpupath.cluster.links import Links
from gpupath.collectives.timer import Timer
from gpupath.network.flows import Paths, fair_rates


@dataclass(frozen=True, eq=False)
class Load:
    """One entry a group. It does not depend on the size."""

    paths: Paths
    link_s_per_byte: Floats  # With all of its busiest link.
    alone_s_per_byte: Floats  # The same, unless its channels are slower.

    @staticmethod
    def of(timer: Timer, links: Links) -> "Load":
        payload = timer.traffic.paths
        wire = payload.weights / timer.efficiencies()[links.kind[payload.links]]
        busiest = np.maximum.reduceat(wire / links.bytes_per_s[payload.links], payload.offsets[:-1])
        weights = wire / np.repeat(busiest, np.diff(payload.offsets))
        alone = np.maximum(busiest, timer.least_s_per_byte())
        return Load(Paths(payload.offsets, payload.links, weights), busiest, alone)

    @staticmethod
    def join(loads: Sequence["Load"]) -> "Load":
        return Load(
            Paths.join([load.paths for load in loads]),
            np.concatenate([load.link_s_per_byte for load in loads]),
            np.concatenate([load.alone_s_per_byte for load in loads]),
        )

    @functools.cached_property
    def digest(self) -> bytes:
        """Puts loads in one order whichever came first, so that even their rounding repeats."""
        digest = hashlib.sha256()
        for array in (self.paths.offsets, self.paths.links, self.paths.weights):
            digest.update(array.data)
        digest.update(self.alone_s_per_byte.data)
        return digest.digest()

    @functools.cached_property
    def link_set(self) -> int:
        """A bit for each link that it uses."""
        used = np.bincount(self.paths.links) > 0
        return int.from_bytes(np.packbits(used, bitorder="little").tobytes(), "little")


def shared_s_per_byte(loads: Sequence[Load], links: Links) -> list[float]:
    """The pace of each load's slowest group, while all of them run."""
    together = Load.join(loads)
    limit = together.link_s_per_byte / together.alone_s_per_byte
    pace = together.link_s_per_byte / fair_rates(links.bytes_per_s, together.paths, limit=limit)
    firsts = np.cumsum([0] + [len(load.paths) for load in loads[:-1]])
    return [float(slowest) for slowest in np.maximum.reduceat(pace, firsts)]


class Contention:
    """Loads that share no link are solved apart. A pipeline's stages run in ever new combinations,
    yet those that meet on a link do so in few."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._meet = functools.cache(lambda one, other: bool(one.link_set & other.link_set))
        self._solve = functools.cache(self._solve_anew)

    def s_per_byte(self, loads: Sequence[Load]) -> dict[Load, float]:
        """The pace of each load's slowest group, while all of them run."""
        paces: dict[Load, float] = {}
        left = list(loads)
        while left:
            linked = [left.pop()]
            for load in linked:
                if met := [other for other in left if self._meet(load, other)]:
                    linked += met
                    left = [other for other in left if other not in met]
            paces |= self._solve(*sorted(linked, key=lambda load: load.digest))
        return paces

    def _solve_anew(self, *loads: Load) -> dict[Load, float]:
        return dict(zip(loads, shared_s_per_byte(loads, self._links), strict=True))
