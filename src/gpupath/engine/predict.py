"""Draws a prediction from a timed run."""

from collections import Counter
from collections.abc import Iterator

import polars as pl

from gpupath.analysis import steps
from gpupath.analysis.memory import memory_use
from gpupath.analysis.traffic import Traffic, traffic_of
from gpupath.cluster import Cluster
from gpupath.collectives import unmeasured_parts
from gpupath.engine import events as ev
from gpupath.engine.advice import memory_advice
from gpupath.engine.costs import Basis
from gpupath.engine.history import History
from gpupath.engine.host import Host
from gpupath.engine.memory import MemoryHistory, follow_memory
from gpupath.engine.prediction import Prediction, Run
from gpupath.engine.recording import Recording
from gpupath.engine.timing import Engine
from gpupath.timeline import Track
from gpupath.timeline.tables import Timeline
from gpupath.units import format_names

_HOST_BOUND_SHARE = 0.2


def predict(recording: Recording, engine: Engine) -> Run:
    """`engine` has been given all the events of `recording`."""
    engine.finish()
    cluster = engine.cluster
    histories = {rank: host.history for rank, host in engine.hosts.items()}
    out_rank = recording.outcome.rank if recording.outcome.status == "out_of_memory" else None
    memories = {
        rank: follow_memory(rank, history, ran_out=rank == out_rank)
        for rank, history in histories.items()
    }
    timeline = Timeline.from_rows(
        [_track(cluster, host, histories[rank]) for rank, host in engine.hosts.items()],
        [operation for history in histories.values() for operation in history.operations],
        [change for memory in memories.values() for change in memory.changes],
    )
    step = steps.steady_step(timeline)
    remarks = _remarks(list(histories.values()))
    prediction = _predict(recording, cluster, timeline, step, memories, out_rank, remarks)
    return Run(prediction, timeline, step)


def _track(cluster: Cluster, host: Host, history: History) -> Track:
    gpu = cluster.gpu_of(host.cohort.rank)
    return Track(
        rank=host.cohort.rank,
        ranks=tuple(host.cohort.ranks),
        gpu=gpu.name,
        capacity_bytes=gpu.memory_bytes,
        peak_flops_per_s=gpu.bf16_tflops * 1e12,
        step_ends_ns=tuple(host.step_ends_ns),
        end_ns=max([host.clock_ns, *(operation.end_ns for operation in history.operations)]),
    )


def _predict(
    recording: Recording,
    cluster: Cluster,
    timeline: Timeline,
    step: int | None,
    memories: dict[int, MemoryHistory],
    out_rank: int | None,
    remarks: list[str],
) -> Prediction:
    first = timeline.tracks[0]
    operations = steps.operations_of(timeline, first, step)
    breakdown = steps.break_down(timeline, first, step)
    traffic = traffic_of(timeline, step)
    by_basis_s = steps.time_by_basis_s(operations)
    weak_s = by_basis_s.get(Basis.WEAK, 0) + by_basis_s.get(Basis.UNPRICED, 0)
    step_times_s = steps.step_times_s(first)
    step_time_s = None if step is None else step_times_s[step]

    failed_bytes = (
        {} if out_rank is None else {out_rank: memories[out_rank].failures[-1].wanted_bytes}
    )
    uses = [memory_use(timeline, track, failed_bytes.get(track.rank)) for track in timeline.tracks]
    memory = min(uses, key=lambda use: (use.rank != out_rank, use.headroom_bytes))
    gpus: Counter[str] = Counter()
    for track in timeline.tracks:
        gpus[track.gpu] += len(track.ranks)

    warnings = [*recording.outcome.notes, *remarks, *_doubts(cluster, timeline, traffic)]
    if recording.outcome.status == "ok":
        warnings += _caveats(step_time_s, breakdown, memories)
    return Prediction(
        status=recording.outcome.status,
        error=recording.outcome.error,
        world_size=cluster.world_size,
        step_time_s=step_time_s,
        mfu=None if step is None else steps.model_flops_utilisation(timeline, step),
        peak_allocated_bytes=max(memory.peak_allocated_bytes for memory in memories.values()),
        peak_reserved_bytes=max(memory.peak_reserved_bytes for memory in memories.values()),
        exposed_communication_s=breakdown.exposed_communication_s,
        memory=memory,
        advice=() if out_rank is None else memory_advice(memory),
        breakdown=breakdown,
        weakly_known_share=weak_s / sum(by_basis_s.values()) if weak_s else 0.0,
        kernel_time_by_basis_s=by_basis_s,
        costliest_ops=steps.costliest_operators(operations),
        costliest_collectives=steps.costliest_collectives(operations),
        step_times_s=tuple(step_times_s),
        cluster=cluster.name,
        gpus=dict(gpus),
        live_ranks=tuple(track.rank for track in timeline.tracks),
        command=recording.command,
        torch_version=recording.torch_version,
        warnings=tuple(warnings),
        ops=traffic.ops,
        pairs=traffic.pairs,
    )


def _remarks(histories: list[History]) -> list[str]:
    """What the ranks themselves reported."""
    remarks = [remark for history in histories for remark in history.remarks]
    lines = list(dict.fromkeys(r.text for r in remarks if isinstance(r, ev.Notice)))
    if refused := sorted({r.call for r in remarks if isinstance(r, ev.Refused)}):
        lines.append(f"The virtual GPU does not emulate, and so refused: {format_names(refused)}.")
    return lines


def _doubts(cluster: Cluster, timeline: Timeline, traffic: Traffic) -> Iterator[str]:
    """What the model itself does not know."""
    unpriced = timeline.operations.filter(pl.col("basis") == Basis.UNPRICED)["name"]
    if len(unpriced):
        yield (
            f"No cost model knows {format_names(unpriced.unique().sort().to_list())}. They were "
            "charged only their launches and any bytes seen, so the time is too low."
        )
    gpus = (cluster.gpu_of(track.rank) for track in timeline.tracks)
    for name in sorted({gpu.name for gpu in gpus if gpu.from_data_sheet}):
        yield f"{name} is known only from its data sheet, so its costs are weakly known."
    if cluster.world_size > 1 and not timeline.transfers and len(timeline.operations):
        yield "The script ran no collective, so this is one GPU's work, whatever --gpus says."
    if traffic.ops:
        yield from (f"Communication: {part}." for part in unmeasured_parts(cluster))
    if traffic.unlisted:
        yield f"`pairs` leaves out {format_names(traffic.unlisted)}, which has too many to list."


def _caveats(
    step_time_s: float | None, breakdown: steps.Breakdown, memories: dict[int, MemoryHistory]
) -> Iterator[str]:
    """How to read a run that ended well."""
    if step_time_s is None:
        yield (
            "There is no step time, since a step runs from one optimizer update to the next and "
            "the script made fewer than two. The times cover the whole run."
        )
    elif breakdown.host_bound_s > _HOST_BOUND_SHARE * step_time_s:
        yield (
            f"The GPU waits for the host for {breakdown.host_bound_s / step_time_s:.0%} of a step. "
            "Host time is a rough model, so trust this step time less."
        )
    if failures := sum(len(memory.failures) for memory in memories.values()):
        yield f"The script caught an out-of-memory error and went on ({failures} in all)."
