"""Draws a prediction from a timed run."""

from collections import Counter

from gpupath.analysis import steps
from gpupath.analysis.memory import memory_use
from gpupath.analysis.traffic import traffic_of
from gpupath.cluster import Cluster
from gpupath.engine import accuracy, cautions
from gpupath.engine.advice import memory_advice
from gpupath.engine.costs import Basis
from gpupath.engine.host import Host
from gpupath.engine.memory import MemoryHistory, follow_memory
from gpupath.engine.prediction import LiveRank, Prediction, Run
from gpupath.engine.profile import profile_notes
from gpupath.engine.recording import Recording
from gpupath.engine.timing import Engine
from gpupath.timeline import Track
from gpupath.timeline.tables import Timeline


def predict(recording: Recording, engine: Engine, since_ns: int = 0) -> Run:
    """`engine` has been given all the events of `recording`. Steps from `since_ns` on count."""
    engine.finish()
    cluster = engine.cluster
    histories = {rank: host.history for rank, host in engine.hosts.items()}
    out_rank = recording.outcome.rank if recording.outcome.status == "out_of_memory" else None
    memories = {
        rank: follow_memory(rank, history, ran_out=rank == out_rank)
        for rank, history in histories.items()
    }
    timeline = Timeline.from_rows(
        [track_of(cluster, host) for host in engine.hosts.values()],
        [operation for history in histories.values() for operation in history.operations],
        [memory.changes for memory in memories.values()],
    )
    step = steps.steady_step(timeline, since_ns)
    remarks = cautions.from_ranks(list(histories.values()))
    prediction = _predict(recording, cluster, timeline, step, memories, out_rank, remarks)
    return Run(prediction, timeline, step)


def track_of(cluster: Cluster, host: Host) -> Track:
    gpu, history = cluster.gpu_of(host.cohort.rank), host.history
    return Track(
        rank=host.cohort.rank,
        ranks=tuple(host.cohort.ranks),
        gpu=gpu.name,
        capacity_bytes=gpu.memory_bytes,
        peak_flops_per_s=gpu.bf16_tflops * 1e12,
        step_ends_ns=tuple(host.step_ends_ns),
        end_ns=max([host.clock_ns, *(operation.end_ns for operation in history.operations)]),
        unsteady_steps=history.steps_with_asides(),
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
    by_rank = tuple(
        LiveRank(
            track.rank,
            len(track.ranks),
            track.gpu,
            steps.break_down(timeline, track, step),
            memories[track.rank].peak_reserved_bytes,
            use.headroom_bytes,
        )
        for track, use in zip(timeline.tracks, uses, strict=True)
    )
    breakdown = by_rank[0].breakdown
    gpus: Counter[str] = Counter()
    for track in timeline.tracks:
        gpus[track.gpu] += len(track.ranks)

    weak_share = weak_s / sum(by_basis_s.values()) if weak_s else 0.0
    step_time_range = None
    if step_time_s:
        shares = accuracy.Shares.of(breakdown, weak_share, step_time_s)
        step_time_range = accuracy.error_range(step_time_s, shares, gpus, cluster.world_size)

    warnings = [
        *recording.outcome.notes,
        *remarks,
        *profile_notes(recording.setting.profiles, recording.torch_version),
        *cautions.about_model(cluster, timeline, traffic),
    ]
    if recording.outcome.status == "ok":
        warnings += cautions.about_result(timeline, step, breakdown)
    if caught := sum(len(memories[rank].failures) for rank in memories if rank != out_rank):
        warnings.append(f"The script caught an out-of-memory error and went on ({caught} in all).")
    return Prediction(
        status=recording.outcome.status,
        error=recording.outcome.error,
        world_size=cluster.world_size,
        step_time_s=step_time_s,
        step_time_range=step_time_range,
        mfu=None if step is None else steps.model_flops_utilisation(timeline, step),
        peak_allocated_bytes=max(memory.peak_allocated_bytes for memory in memories.values()),
        peak_reserved_bytes=max(memory.peak_reserved_bytes for memory in memories.values()),
        exposed_communication_s=breakdown.exposed_communication_s,
        memory=memory,
        advice=() if out_rank is None else memory_advice(memory),
        breakdown=breakdown,
        weakly_known_share=weak_share,
        kernel_time_by_basis_s=by_basis_s,
        collective_time_s=steps.time_by_collective_s(operations),
        costliest_ops=steps.costliest_operators(operations),
        costliest_collectives=steps.costliest_collectives(operations),
        step_times_s=tuple(step_times_s),
        cluster=cluster.name,
        gpus=dict(gpus),
        live_ranks=tuple(track.rank for track in timeline.tracks),
        by_rank=by_rank,
        command=recording.command,
        torch_version=recording.torch_version,
        warnings=tuple(warnings),
        ops=traffic.ops,
        pairs=traffic.pairs,
    )
