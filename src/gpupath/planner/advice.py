"""For jobs on real NCCL: an order of hosts, and where NCCL's own choice is worth overruling."""

import functools

import msgspec

from gpupath.cluster import cluster_from_spec
from gpupath.collectives import NcclSettings
from gpupath.collectives.sweep import sweep
from gpupath.planner.layouts import rank_order
from gpupath.planner.messages import Request
from gpupath.planner.plan import Layout
from gpupath.planner.site import Site

_SIZES = [4**power for power in range(5, 17)]
_CLEAR_GAIN = 1.25  # More than the model's mean error.


class Rule(msgspec.Struct, frozen=True):
    """For all-reduces of a communicator of this shape, from `least_bytes` to below `most_bytes`."""

    ranks: int
    nodes: int
    least_bytes: int
    most_bytes: int
    algorithm: str


class Advice(msgspec.Struct, frozen=True):
    order: tuple[int, ...]  # Of the request's seats, which are hosts. The first stays first.
    rules: tuple[Rule, ...] = ()


def advise(site: Site, request: Request) -> Advice:
    """It depends on the topology alone, so every host of a job is told the same."""
    gpus = site.seat(request.ranks)
    hosts = site.cluster.ranks.host[gpus].tolist()
    places = tuple(zip(site.rack_of(gpus).tolist(), hosts, strict=True))
    ranks = sum(len(site.cluster.ranks_on(host)) for host in set(hosts))
    order = tuple(rank_order(Layout("ring", places)).tolist())
    return Advice(order, _rules(site, ranks, len(set(hosts))))


@functools.lru_cache(64)
def _rules(site: Site, ranks: int, nodes: int) -> tuple[Rule, ...]:
    """Modelled for a job of this size on the cluster's first hosts."""
    if nodes < 2:
        return ()
    cluster = cluster_from_spec(site.cluster.spec, gpus=ranks)

    def times_s(environment: dict[str, str]) -> list[float]:
        settings = NcclSettings.from_environment(environment)
        return [row.time_s for row in sweep("all_reduce", cluster, settings, sizes=_SIZES).rows]

    own = times_s({})
    forced = {algorithm: times_s({"NCCL_ALGO": algorithm}) for algorithm in ("Ring", "Tree")}
    rules = []
    for place, size in enumerate(_SIZES):
        time_s, algorithm = min((times[place], name) for name, times in forced.items())
        if time_s * _CLEAR_GAIN < own[place]:
            rules.append(Rule(ranks, nodes, size // 2, size * 2, algorithm))
    return tuple(rules)
