"""The steady step of a run, and where its time goes."""

import itertools
import statistics
from dataclasses import dataclass

import numpy as np
import polars as pl

from gpupath.timeline import Activity, Track
from gpupath.timeline.tables import Timeline
from gpupath.units import NS_PER_S

_LISTED = 10
_DURATION_S = (pl.col("end_ns") - pl.col("start_ns")) / NS_PER_S


@dataclass(frozen=True)
class Breakdown:
    """Each moment of a step is in exactly one of these."""

    compute_s: float
    exposed_communication_s: float
    host_copy_s: float  # Only a copy to or from the host is running.
    host_bound_s: float  # The GPU has nothing queued, and the host is working.
    idle_s: float  # Waiting for another rank, or the script sleeps.


@dataclass(frozen=True)
class OperatorTime:
    name: str
    category: str
    count: int
    time_s: float
    basis: str  # The one behind most of its time.


@dataclass(frozen=True)
class CollectiveTime:
    op: str
    size_bytes: int
    ranks: int
    algorithm: str
    count: int
    time_s: float


def step_times_s(track: Track) -> list[float]:
    return [(end - start) / NS_PER_S for start, end in itertools.pairwise(track.step_ends_ns)]


def steady_steps(timeline: Timeline) -> list[int]:
    """The steps that only train, if any do. The first may still warm up, so it is a last resort."""
    steps = range(min(len(track.step_ends_ns) for track in timeline.tracks) - 1)
    plain = [step for step in steps if not any(step in t.unsteady_steps for t in timeline.tracks)]
    return [step for step in plain if step] or plain or list(steps[1:] or steps)


def steady_step(timeline: Timeline, since_ns: int = 0) -> int | None:
    """The index of the median of the steady steps from `since_ns` on, or else of the last."""
    first = timeline.tracks[0]
    times_s, steady = step_times_s(first), steady_steps(timeline)
    steps = [step for step in steady if first.step_ends_ns[step] >= since_ns] or steady[-1:]
    if not steps:
        return None
    median_s = statistics.median_low(times_s[step] for step in steps)
    return next(step for step in steps if times_s[step] == median_s)


def window_ns(track: Track, step: int | None) -> tuple[int, int]:
    """When a step starts and ends on a track; the whole run if there is no step."""
    if step is None:
        return 0, track.end_ns
    return track.step_ends_ns[step], track.step_ends_ns[step + 1]


def operations_of(timeline: Timeline, track: Track, step: int | None) -> pl.DataFrame:
    """The operations that end in a step, so that each belongs to just one."""
    ends_in_step = pl.col("end_ns").is_between(*window_ns(track, step), closed="right")
    return timeline.operations.filter(pl.col("track") == track.rank, ends_in_step)


def _covered_ns(operations: pl.DataFrame, start_ns: int, end_ns: int) -> int:
    spans = operations.select(pl.col("start_ns", "end_ns").clip(start_ns, end_ns)).sort("start_ns")
    starts, ends = spans["start_ns"].to_numpy(), spans["end_ns"].to_numpy()
    reached = np.maximum.accumulate(np.concatenate([[start_ns], ends]))
    return int((reached[1:] - np.maximum(starts, reached[:-1])).sum())


def break_down(timeline: Timeline, track: Track, step: int | None) -> Breakdown:
    start_ns, end_ns = window_ns(track, step)
    operations = timeline.operations.filter(pl.col("track") == track.rank)
    order = [activity.value for activity in Activity]
    covered_ns = [
        _covered_ns(operations.filter(pl.col("activity").is_in(order[:count])), start_ns, end_ns)
        for count in range(len(order) + 1)
    ]
    compute, communication, copy, idle, rest = np.diff([*covered_ns, end_ns - start_ns]) / NS_PER_S
    return Breakdown(*map(float, (compute, communication, copy, rest, idle)))


def model_flops_utilisation(timeline: Timeline, step: int) -> float:
    """Useful FLOPs of all ranks in a step, over what their peak rates allow in it."""
    done = possible = 0.0
    for track in timeline.tracks:
        done += float(operations_of(timeline, track, step)["flops"].sum()) * len(track.ranks)
        possible += track.peak_flops_per_s * step_times_s(track)[step] * len(track.ranks)
    return done / possible if possible else 0.0


def _costliest(operations: pl.DataFrame, keys: list[str], *more: pl.Expr) -> pl.DataFrame:
    totals = operations.group_by(keys).agg(pl.len(), _DURATION_S.sum().alias("time_s"), *more)
    return totals.sort(pl.col("time_s").round(9).neg(), *keys).head(_LISTED)


def costliest_operators(operations: pl.DataFrame) -> tuple[OperatorTime, ...]:
    kernels = operations.filter(pl.col("activity") == Activity.COMPUTE)
    basis = pl.col("basis").sort_by(_DURATION_S, "basis").last()
    return tuple(
        OperatorTime(*row) for row in _costliest(kernels, ["name", "category"], basis).rows()
    )


def costliest_collectives(operations: pl.DataFrame) -> tuple[CollectiveTime, ...]:
    transfers = operations.filter(pl.col("activity") == Activity.COMMUNICATION)
    totals = _costliest(transfers, ["name", "size_bytes", "group_size", "category"])
    return tuple(CollectiveTime(*row) for row in totals.rows())


def time_by_collective_s(operations: pl.DataFrame) -> dict[str, float]:
    transfers = operations.filter(pl.col("activity") == Activity.COMMUNICATION)
    totals = transfers.group_by("name").agg((pl.col("end_ns") - pl.col("start_ns")).sum())
    return {op: total_ns / NS_PER_S for op, total_ns in totals.sort("name").rows()}


def time_by_basis_s(operations: pl.DataFrame) -> dict[str, float]:
    """Kernel time by how well its cost is known."""
    kernels = operations.filter(pl.col("activity") == Activity.COMPUTE)
    totals = kernels.group_by("basis").agg((pl.col("end_ns") - pl.col("start_ns")).sum())
    return {basis: total_ns / NS_PER_S for basis, total_ns in totals.sort("basis").rows()}
